"""jaxbuf in fresh processes, with other builds of its dependencies and on other systems."""

import json
import os
import re
import sys

import jax
import pytest

import jaxbuf
from tests.support import ROOT
from tests.support.disk_rig import ROWS, SHARE, WORK, Run, make, output_of

PACKED = make(jaxbuf.Disk(WORK, device_steps=SHARE, compress="obs", writable="half"))


@pytest.mark.full
def test_zstandard_without_its_experimental_methods(monkeypatch):
    monkeypatch.setenv("PYTHON_ZSTANDARD_IMPORT_POLICY", "cffi")
    program = """
import zstandard
from tests.offload.test_encodings import compressed, decoded, game, noise
assert zstandard.backend == "cffi"
for rows, step_bytes in ((game(70, 517), 517), (noise(999, 40) & 1, 40), (noise(999, 4), 9999)):
    file = compressed(rows, step_bytes)
    print(file.encoding.has_deltas, (decoded(file, rows.shape[1], range(len(rows))) == rows).all())
"""
    assert output_of("-c", program).split()[-6:] == [
        "True",
        "True",
        "False",
        "True",
        "False",
        "True",
    ]


def test_without_posix_a_checkpoint_opens_into_memory_and_nothing_warns(tmp_path):
    saved = Run(PACKED).advance(ROWS + 9).save(tmp_path / "saved")
    program = """
import tests.machines.without_posix
import logging, shutil, sys, warnings
import numpy as np, pytest, jaxbuf
logging.getLogger("jaxbuf").addHandler(logging.StreamHandler(sys.stdout))
warnings.simplefilter("error", UserWarning)
buffer, state = jaxbuf.open(sys.argv[1])
shutil.rmtree(sys.argv[1])
jaxbuf.save(sys.argv[1], buffer, state)
names = np.concatenate([rows.data["name"] for rows in buffer.iter_rows(state)])
print(type(buffer.storage).__name__, np.sort(names).tolist())
with pytest.raises(Exception, match="Disk needs a POSIX system"):
    jaxbuf.Buffer(99, storage=jaxbuf.Disk(sys.argv[1], device_steps=8)).init(0)
"""
    lines = output_of("-c", program, saved.path).splitlines()
    assert f"Host {saved.expected().tolist()}" in lines and not any("slower" in x for x in lines)
    saved.restore().check()


@pytest.mark.skipif(sys.platform != "linux", reason="sets the CPUs of a process")
def test_a_job_on_one_core_of_a_large_node_starts_few_threads():
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.cpu_count = lambda: 128
from jaxbuf._offload import cpus
from jaxbuf._offload.host import workers
print(cpus.usable(), workers.WRITING._size)
"""
    # One of the two writers is mostly waiting for the disk. test_pool.py counts the threads in C.
    assert output_of("-c", program).splitlines()[-1] == "1 2"


@pytest.mark.parametrize("native", ["1", "0"], ids=["native", "portable"])
@pytest.mark.quick_cases("portable")
def test_a_second_process_with_jaxs_compilation_cache(native, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXBUF_NATIVE", native)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    program = """
import json, sys, jax, numpy as np, jaxbuf
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
buffer = jaxbuf.Buffer(64, storage=jaxbuf.Disk(sys.argv[1], device_steps=8))
empty = buffer.init(np.int32(0))

@jax.jit
def run(state, steps, key):
    return buffer.sample(buffer.extend(state, steps), key, 99)[1]

arguments = empty, np.arange(64, dtype=np.int32) + int(sys.argv[2]), jax.random.key(0)
hits.clear()
batch = jax.device_get(run(*arguments))
print(json.dumps([any(hits), np.unique(batch.data - batch.index.slot).tolist()]))
"""
    first, second = (
        json.loads(output_of("-c", program, tmp_path / f"run-{x}", x).splitlines()[-1])
        for x in (100, 200)
    )
    caches_callbacks = jax.__version_info__ >= (0, 11)
    assert (first, second) == ([False, [100]], [native == "1" or caches_callbacks, [200]])


def test_no_notebook_names_a_version_of_the_wheel():
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        wheels = re.findall(r"jaxbuf-\S*whl", path.read_text(encoding="utf-8"))
        assert wheels == ["jaxbuf-*.whl"], os.path.basename(path)
