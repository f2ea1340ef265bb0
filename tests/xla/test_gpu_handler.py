"""What XLA's GPU compiler makes of a loop with `JAXBUF_CUDA=1`, and what `cuda.h` declares.

The programs are compiled for an H100 and never run. `make test-gpu-compiler` runs these tests.
"""

import functools
import importlib.util
import itertools
import pathlib
import subprocess

import jax
import pytest
from jax.sharding import PartitionSpec as P

from benchmarks import gpu_compiler
from jaxbuf._offload import opt_in
from jaxbuf._offload.program import callback, handing
from jaxbuf._runtime import core
from tests.support import cuda, large
from tests.support.large import ADD_FIRST, SAMPLE_FIRST, VIEWS
from tests.xla.test_gpu_compiler import (  # noqa: F401
    LANES,
    SHARDS,
    cases,
    directory,
    in_lanes,
    make,
    small_blocks,
)

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.optimized]

AHEAD = "add ahead update"
ORDERS = (ADD_FIRST, SAMPLE_FIRST, AHEAD, "sample add", "extend truncate ahead clear")
LOOPS = list(
    itertools.product(VIEWS, ("host", "packed disk"), ("plain", "vmap", "sharded"), ORDERS)
)
QUICK = [
    ("steps", "host", "plain", "sample add"),
    ("transitions", "packed disk", "plain", AHEAD),
    ("slices", "packed disk", "vmap", SAMPLE_FIRST),
    ("stacked", "host", "sharded", AHEAD),
]
WAITING = {"conditional", "xla_ffi_python_gpu_callback"}


def opt(setting, monkeypatch):
    monkeypatch.setenv("JAXBUF_CUDA", setting)
    monkeypatch.setattr(opt_in, "_decide", functools.cache(opt_in._decide.__wrapped__))
    monkeypatch.setattr(core, "_programs", functools.cache(core._programs.__wrapped__))


def findings(folder, view, storage, layout, order):
    """A donated loop's operations, and its extra memory in copies of the smallest large array."""
    sampler = "prioritized" if "prioritize" in order else "uniform"
    buffer = make(folder, view, sampler, storage, layout)
    scan, *arguments = large.loop(buffer, *order.split())
    if layout == "vmap":
        scan, arguments = jax.vmap(scan), in_lanes(arguments)
    shardings = buffer.sharding and (buffer.sharding, buffer.sharding.update(spec=P()))
    program = gpu_compiler.compiled(scan, *arguments, shardings=shardings, donate_argnums=0)
    memory = program.memory_analysis()
    extra = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    share = {"plain": 1, "vmap": LANES, "sharded": 1 / SHARDS}[layout]
    return gpu_compiler.operations(program), extra / (share * large.smallest_copy(buffer))


@pytest.mark.parametrize("case", cases(LOOPS, QUICK))
def test_a_loop_has_no_callback_no_conditional_and_no_copy(case, directory, monkeypatch):  # noqa: F811
    opt("1", monkeypatch)
    operations, copies = findings(directory, *case)
    assert callback.CARD_TARGET in operations and not operations & WAITING and copies < 1


def test_nor_has_one_that_packs_the_blocks_of_many_streams(directory, monkeypatch):  # noqa: F811
    opt("1", monkeypatch)
    monkeypatch.setattr(handing, "MOST_STREAMS_COPIED_APART", 0)
    operations, copies = findings(directory, *QUICK[0])
    assert not operations & WAITING and copies < 1


def test_without_the_handler_it_has_both(directory, monkeypatch):  # noqa: F811
    opt("0", monkeypatch)
    operations, _ = findings(directory, *QUICK[0])
    assert operations >= WAITING and callback.CARD_TARGET not in operations


def differences_from_cuda_h(folder, header):
    (folder / "driver.h").write_text(header)
    (package,) = importlib.util.find_spec("nvidia.cuda_runtime").submodule_search_locations
    source = folder / "prototypes.c"
    source.write_text((cuda.HERE / source.name).read_text())
    built = cuda.compile_c(
        f"-I{pathlib.Path(package, 'include')}", source, "-o", folder / "compare"
    )
    assert built.returncode == 0, built.stderr
    *differences, last = subprocess.check_output(folder / "compare", text=True).splitlines()
    assert last == "compared"
    return differences


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ("", "", None),
        ('cuMemAlloc, "_v2"', 'cuMemAlloc, ""', "has another symbol"),
        ("(CUdeviceptr *, size_t)", "(CUdeviceptr *, unsigned int)", "has another type"),
        ("unsigned long long CUdeviceptr", "unsigned int CUdeviceptr", "has another type"),
        ("OUT_OF_MEMORY = 2", "OUT_OF_MEMORY = 3", "has another value"),
    ],
    ids=["as_they_are", "symbol", "parameter", "type", "value"],
)
def test_the_prototypes_are_nvidias_and_a_mistake_is_seen(right, wrong, expected, tmp_path):
    header = (cuda.SOURCES / "driver.h").read_text()
    differences = differences_from_cuda_h(tmp_path, header.replace(right, wrong))
    assert [expected in line for line in differences] == ([True] if expected else [])
