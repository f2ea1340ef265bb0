"""The native library is used where it can be, is safe, and changes nothing but the speed."""

import subprocess
import threading

import jax
import numpy as np
import pytest

from jaxbuf._offload.host import reading
from jaxbuf._offload.plan import RAW
from jaxbuf._offload.program import callback
from tests.support.bare_store import BareStore
from tests.support.disk_rig import DISK, EXAMPLE, HOST, ROWS, Run, start
from tests.support.native import needs_library, on_cpu

pytestmark = needs_library


def lowered(platform, **shardings):
    def program(state, key):
        state = DISK.extend(
            state, jax.tree.map(lambda x: np.tile(x, (9, 4) + (1,) * x.ndim), EXAMPLE)
        )
        state, drawn = DISK.draw(state, key, 4)
        return DISK.read(DISK.clear(state), drawn)

    traced = jax.jit(program, **shardings).trace(
        jax.eval_shape(DISK.init, EXAMPLE), jax.random.key(0)
    )
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_program_for_the_cpu_has_no_callback_whatever_the_default_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    text = lowered("cpu")
    assert text.count(callback.TARGET) == 4 and "callback" not in text


def test_a_program_for_a_gpu_takes_the_portable_callback(monkeypatch):
    def stand_in(function, shapes, *operands):  # A real one cannot be lowered without a card.
        return jax.ffi.ffi_call("a_callback", shapes)(*operands)

    monkeypatch.setattr(jax, "pure_callback", stand_in)
    text = lowered("cuda")
    assert text.count("a_callback") == 4 and callback.TARGET not in text


@on_cpu
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_program_that_xla_partitions_calls_the_host_once_and_gathers_natively(monkeypatch):
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P())
    assert callback.TARGET not in lowered("cpu", in_shardings=everywhere)
    monkeypatch.delattr(reading.StoreReader, "_copy")
    run = Run()
    run.state = jax.device_put(run.state, everywhere)
    run.advance(ROWS + 9).check().close()


def two_groups(directory):
    """A store whose 2 streams have each handed over rows 0 to 39, and have 8 more on the device."""
    numbers = np.arange(80, dtype=np.uint8).reshape(2, 40, 1)
    return BareStore({"a": numbers, "b": np.tile(numbers + 100, 3)}, RAW, directory, chunk_blocks=4)


def test_each_group_of_leaves_has_files_of_its_own(path, tmp_path):
    with two_groups(tmp_path) as bare:
        assert {np.load(x).dtype.names for x in tmp_path.rglob("*.npy")} == {("a",), ("b",)}
        a, b = bare.gather(bare.wanted([0, 1, 1, -1], [48, 9, 8, 9]))
        assert (a[:, 0].tolist(), b[:, 2].tolist()) == ([0, 79, 0, 0], [100, 179, 0, 0])
    assert not list(tmp_path.iterdir())


def test_any_numbers_give_the_right_row_or_an_error(path, tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    wild = [-(2**31), -70, -1, 0, 1, 2, 8, 9, 20, 30, 48, 49, 84, 2**31 - 1]
    with two_groups(tmp_path) as bare:
        for _ in range(3000):
            stream, age, head, fresh, handed = (int(x) for x in rng.choice(wild, 5))
            try:
                found = bare.gather(bare.wanted([stream], [age], head, fresh, handed))[0].item()
            except RuntimeError as error:
                assert "superseded" in str(error)
                outcomes.add("error")
            else:
                if not (stream in (0, 1) and age > 8):
                    assert found == 0
                elif max(abs(x) for x in (age, fresh, handed)) < 100:
                    assert found == 40 * stream + 2 * handed + fresh - age
                    outcomes.add("row")
    assert outcomes == {"error", "row"}


@pytest.mark.parametrize("buffer", [HOST, DISK], ids=["host", "disk"])
@pytest.mark.quick_cases("disk")
def test_readers_of_old_states_race_the_writer_compaction_and_close(buffer):
    run, failures, outcomes = Run(buffer).advance(ROWS), [], set()

    def snapshot():
        return run.copy(state=jax.block_until_ready(jax.tree.map(lambda x: x.copy(), run.state)))

    def read():
        for seed in range(100_000):
            try:
                old = latest.copy()
                old.state, _ = buffer.draw(old.state, np.array([0, seed], np.uint32), 2048)
                old.draw(seed)
                outcomes.add("rows")
            except (RuntimeError, ValueError) as error:
                if "it was closed" in str(error):
                    return outcomes.add("closed")
                if "superseded" not in str(error):
                    return failures.append(error)
            except BaseException as error:
                return failures.append(error)

    latest = snapshot()
    latest.draw()
    threads = [threading.Thread(target=read) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(60):
            run.advance([32, 1, 8, 2])
            latest = snapshot()
        while not failures and "rows" not in outcomes:
            threads[0].join(0.01)
    finally:
        run.close()
        for thread in threads:
            thread.join()
    assert not failures and outcomes == {"rows", "closed"}


@pytest.mark.full
def test_python_can_end_while_a_program_runs():
    program = """
import jax, numpy as np
from tests.support.disk_rig import *
run = Run(HOST).advance(ROWS)
step = steps_named(np.arange(4, dtype=np.int32))
body = lambda i, x: HOST.sample(HOST.add(x[0], step), jax.random.key(i), 8)
big = np.ones((300, 300), np.float32)
first = HOST.sample(run.state, jax.random.key(0), 8)
jax.jit(lambda x, y: (jax.lax.fori_loop(0, 20_000, body, x), y @ y))(first, big)
"""
    with start("-c", program, stderr=subprocess.STDOUT) as process:
        output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output


@pytest.mark.full
def test_a_forked_child_gets_an_error_and_an_exit_handler_its_rows():
    program = """
import atexit, os
atexit.register(lambda: print(run.advance(ROWS).check() and "handled"))
from tests.support.disk_rig import *
from tests.offload.test_native import two_groups
run, bare = Run(HOST).advance(ROWS), two_groups(None)

def gathers():
    try:
        return bare.gather(bare.wanted_rows([5]))[0].item() == 5
    except RuntimeError as error:
        return "not in this process" not in str(error)

if not (child := os.fork()):
    os._exit(gathers())
print(os.waitpid(child, 0)[1], gathers())
"""
    with start("-c", program) as process:
        assert process.communicate(timeout=300)[0].split() == ["0", "True", "handled"]
