"""`Host` and `Disk` give what `Device` gives, within bounded resources."""

import ctypes
import mmap
import os
import resource
import shutil
import sys
import threading
import time
import tracemalloc

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf._files import mapping
from jaxbuf._offload import plan
from jaxbuf._offload.host import receiving, workers
from jaxbuf._offload.host.raw import RawGroup
from tests.support.disk_rig import (
    CAPACITY,
    DEVICE,
    DISK,
    EXAMPLE,
    HOST,
    ROW_BYTES,
    ROWS,
    SHARE,
    STREAMS,
    WORK,
    Run,
    assert_equal_to_the_device_at_every_chunk_edge,
    assert_same,
    make,
    output_of,
    steps_named,
)  # fmt: skip
from tests.support.disk_scenarios import laps

both = pytest.mark.parametrize("buffer", [HOST, DISK], ids=["host", "disk"])


@pytest.mark.parametrize(
    "storage",
    [jaxbuf.Host(device_steps=32), jaxbuf.Disk(WORK, device_steps=32)],
    ids=["host", "disk"],
)
@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.quick_cases("30-disk")
@pytest.mark.optimized(quick=False)
def test_many_laps_in_one_program_equal_the_device(storage, count):
    assert laps(storage, count).mask.any()
    assert_same(laps(storage, count), laps(jaxbuf.Device(), count))


@pytest.mark.parametrize("laps", [0, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.quick_cases("portable-0")
def test_large_operands_on_one_core(laps, path, monkeypatch):
    if path == "portable":
        monkeypatch.setenv("JAXBUF_NATIVE", "0")
    output_of("-m", "tests.support.disk_scenarios", "one_core", laps)


@both
@pytest.mark.quick_cases("native-disk", "portable-host")
def test_a_python_loop_equals_the_device_at_every_chunk_edge(buffer, path):
    assert_equal_to_the_device_at_every_chunk_edge(buffer)


@both
def test_stats_count_the_rows_of_each_tier(buffer):
    run = Run(buffer).advance([3 * ROWS, ROWS, 40, 5])
    stats, near = jax.device_get(buffer.stats(run.state)), 3 * SHARE // STREAMS + 5
    far, other = ("disk_rows", "host_rows") if buffer is DISK else ("host_rows", "disk_rows")
    assert (stats["device_rows"], stats[far], stats[other]) == (near, 2 * ROWS + 45 - near, 0)


def test_planning_touches_no_disk(tmp_path):
    buffer = make(jaxbuf.Disk(tmp_path / "new", device_steps=SHARE))
    jax.eval_shape(buffer.init, EXAMPLE)
    jax.eval_shape(lambda: buffer.init(EXAMPLE))
    assert buffer.memory(EXAMPLE).disk > 0
    assert not list(tmp_path.iterdir())


def test_numpy_opens_the_chunks_and_a_large_leaf_has_files_of_its_own():
    arrays = [np.load(path, mmap_mode="r") for path in Run().advance(ROWS).chunks()]
    large = np.concatenate(arrays[0::2])
    small = np.concatenate(arrays[1::2])
    assert large.dtype.names == ("obs",) and set(small.dtype.names) == {"name", "half"}
    assert len(set(small["name"])) == len(small) >= CAPACITY - SHARE - 32
    expected = steps_named(small["name"])
    np.testing.assert_array_equal(large["obs"], expected["obs"])
    np.testing.assert_array_equal(small["half"], expected["half"].view(np.uint16))


@pytest.mark.parametrize(
    ("rates", "bound"),
    [([8, 8, 8, 8], 1.03), ([32, 1, 1, 2], 1.5), ([32, 32, 1, 0], 1.5), ([8, 0, 0, 0], 1.5)],
    ids=["together", "lagging", "lagging_and_stopped", "stopped"],
)
def test_disk_use_is_bounded(rates, bound):
    run, most = Run().advance(ROWS), 0
    for _ in range(40):
        most = max(most, sum(x.stat().st_size for x in run.advance(rates).chunks()))
    assert 0.7 < most / (CAPACITY * ROW_BYTES) <= bound
    if len(set(rates)) == 1:
        assert most == pytest.approx(DISK.memory(EXAMPLE).disk, rel=0.1)
    run.check().close()


@pytest.mark.quick_cases("native")
@pytest.mark.optimized(quick=False)
def test_a_write_drops_no_block_that_the_sample_before_it_needs(path):
    steps = steps_named(np.arange(1, 28 * STREAMS + 1, dtype=np.int32).reshape(28, STREAMS))

    def batches(buffer):
        def body(state, key):
            state, batch = buffer.sample(state, key, 512)
            return buffer.extend(state, steps), batch.data["name"]

        keys = jax.random.split(jax.random.key(0), 40)
        state, names = jax.jit(lambda x: jax.lax.scan(body, x, keys))(buffer.init(EXAMPLE))
        buffer.close(state)
        return names

    ours = batches(make(jaxbuf.Disk(WORK, device_steps=SHARE)))
    assert_same(ours, batches(DEVICE))


def test_long_extends_stay_within_the_planned_disk_use():
    buffer = make(jaxbuf.Disk(WORK, device_steps=CAPACITY * 3 // 4))
    run = Run(buffer).with_store()
    for _ in range(6):
        used = sum(x.stat().st_size for x in run.advance(80, stride=80).chunks())
        assert used <= 1.1 * buffer.memory(EXAMPLE).disk
    assert used > 0
    run.check().close()


def test_host_memory_is_bounded_when_streams_lag():
    run = Run(HOST).advance(ROWS)
    for _ in range(40):
        chunks = run.advance([32, 1, 1, 2]).store.chunks.values()
        used = sum(body.blocks.nbytes for chunk in chunks for body in chunk.bodies.values())
        assert used <= 1.5 * CAPACITY * ROW_BYTES
    run.check().close()


@pytest.mark.full
def test_4096_streams_take_few_files_no_descriptors_and_little_memory():
    buffer = make(jaxbuf.Disk(WORK, device_steps=4096 * 8), capacity=4096 * 64, streams=4096)
    run = Run(buffer).with_store().advance(4)
    run.draw()
    before = len(os.listdir("/dev/fd"))
    tracemalloc.start()
    try:
        run.advance(64).advance(np.arange(4096) % 8).draw()
        files, (kept, _) = run.chunks(), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(os.listdir("/dev/fd")) <= before
    assert 16 <= len(files) / 2 <= 48  # The large leaf has files of its own.
    assert kept <= buffer.memory(EXAMPLE).host < buffer.memory(EXAMPLE).disk / 4
    run.close()


def test_sealing_does_not_hold_up_the_loop_and_its_memory_is_bounded(monkeypatch):
    run = Run().with_store().advance(SHARE // STREAMS)
    gate, write = threading.Event(), RawGroup.seal
    monkeypatch.setattr(RawGroup, "seal", lambda *x: gate.wait(300) and write(*x))
    store, folder = run.store, run.folder
    loop = threading.Thread(target=run.advance, args=[ROWS])
    try:
        run.advance(8 * plan.IN_FLIGHT).check()  # Eight steps make a chunk.
        loop.start()
        loop.join(0.5)
        assert loop.is_alive() and not list(folder.glob("chunk-*"))
        assert len(store.chunks) == plan.IN_FLIGHT + 1  # One is being filled.
    finally:
        gate.set()
    loop.join()
    run.check().close()


@pytest.mark.parametrize("rows", [1, 20, SHARE // STREAMS])
@both
@pytest.mark.quick_cases("native-disk-32", "portable-host-20")
@pytest.mark.optimized(quick=False)
def test_a_write_after_a_sample_whose_state_was_dropped(buffer, rows, path):
    steps = steps_named(np.full((rows, STREAMS), -1, np.int32))

    def last_batch(buffer):
        @jax.jit
        def program(state, key):
            later = buffer.extend(state, steps)
            key = jax.random.fold_in(key, buffer.size(later))  # The worst order: the write first.
            handle = later._contents.storage.get("handle", np.ones((1, 1), np.uint32))
            key = jax.random.fold_in(key, (handle[0, 0] == 0).astype(np.int32))
            return later, buffer.sample(state, key, 2048)[1]

        run, batches = Run(buffer).advance(2 * ROWS + 3), []
        for seed in range(5):
            run.state, batch = program(run.state, jax.random.key(seed))
            batches.append(batch)
        run.close()
        return batches

    assert_same(last_batch(buffer), last_batch(DEVICE))


def test_a_larger_write_after_a_dropped_state_names_that_cause():
    run = Run(HOST).advance(ROWS)
    old = run.copy(state=jax.tree.map(lambda x: x.copy(), run.state))
    run.advance(SHARE // STREAMS + 8)
    with pytest.raises(Exception, match=r"sample or read returned is dropped.*device_steps"):
        old.draw()
    run.close()


def test_a_file_is_overwritten_only_if_nobody_else_has_had_it(tmp_path):
    run = Run().advance(2 * ROWS)
    run.chunks()
    run.save(tmp_path / "saved")
    held = [np.load(x, mmap_mode="r") for x in (tmp_path / "saved").rglob("steps-*.npy")]
    shutil.rmtree(tmp_path / "saved")
    os.link(run.advance(16).chunks()[-1], tmp_path / "link.npy")
    held.append(np.load(tmp_path / "link.npy", mmap_mode="r"))
    before = [x.copy() for x in held]
    assert_same(run.advance(2 * ROWS).check().chunks() and held, before)
    run.close()


def evicted(run):
    """Drops a run's chunks from the page cache, and gives a function: the share that is cached."""
    maps = []
    for path in run.chunks():
        with path.open("rb") as file:
            maps.append(mapping.map_file(file.fileno(), path.stat().st_size))
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def cached():
        pages = [np.zeros(-(-len(x) // mmap.PAGESIZE), np.uint8) for x in maps]
        for x, into in zip(maps, pages, strict=True):
            mapping._libc().mincore(
                *map(ctypes.c_void_p, (x.ctypes.data, len(x), into.ctypes.data))
            )
        return (np.concatenate(pages) & 1).mean()

    if cached() > 0.1:
        pytest.skip("this filesystem keeps its files in memory")
    return cached


LARGE = make(jaxbuf.Disk(WORK, device_steps=2048), capacity=32_768)
linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into Linux's page cache")


@linux
def test_rows_that_are_not_cached_are_requested_together(path):
    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_majflt

    run = Run(LARGE).advance(8192, stride=1024)
    run.copy(state=LARGE.init(EXAMPLE)).advance(1024, stride=1024).draw()  # Compiles.
    cached, before = evicted(run), faults()
    run.draw()
    assert cached() > 0.4 and faults() - before < 200  # One by one, it takes over 1,000.
    run.close()


@linux
def test_a_draw_fetches_its_rows_in_the_background(path):
    run = Run(LARGE).advance(8192, stride=1024)
    cached, deadline = evicted(run), time.monotonic() + 60
    run.state, _ = LARGE.draw(run.state, jax.random.key(0), 2048)
    while cached() < 0.4:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert cached() < 0.8
    run.close()


def test_draws_that_are_never_read_take_bounded_memory(path, monkeypatch):
    run = Run().advance(ROWS)
    run.chunks()
    asked = []

    def never_served(work):
        asked.append(workers.Future())
        return asked[-1]

    monkeypatch.setattr(workers.FETCHING, "submit", never_served)
    for seed in range(50):
        run.state, _ = jax.block_until_ready(DISK.draw(run.state, jax.random.key(seed), 64))
    assert 0 < sum(not x.cancelled() for x in asked) <= 4
    run.check().close()


def test_rows_on_the_device_are_not_read_from_chunks(path):
    run = Run(HOST).advance(ROWS)
    for chunk in run.store.chunks.values():
        for body in chunk.bodies.values():
            body.blocks[:] = 0
    names = np.unique(HOST.sample(run.state, jax.random.key(0), 8192)[1].data["name"])
    assert names.tolist() == [0, *run.expected()[-SHARE:]]
    run.close()


@pytest.mark.quick_cases("native")
def test_an_extend_hands_over_several_blocks_in_one_call(path, monkeypatch):
    buffer = make(jaxbuf.Disk(WORK, device_steps=SHARE))
    given, receive = [], receiving.receive
    monkeypatch.setattr(
        receiving, "receive", lambda *x: given.append(x[2].counts[0].tolist()) or receive(*x)
    )
    ours, theirs, generator = Run(buffer), Run(DEVICE), np.random.default_rng(0)
    for seed in range(60):  # The streams drift apart, and each ring comes round.
        count = generator.integers(1, 33, STREAMS) * (generator.random(STREAMS) < 0.8) + (seed < 1)
        assert_same(*(x.advance(count, stride=32).draw(seed) for x in (ours, theirs)))
    assert ours.taken.min() > ROWS
    counts = {blocks for call in given for blocks in call}  # C serves the smallest by itself.
    assert set(range(2, 8)) <= counts <= set(range(8))
    ours.check().close()


@both
@pytest.mark.parametrize("start", [2**31 - 20, -20])
@pytest.mark.quick_cases("native-2147483628-disk", "portable--20-host")
def test_block_numbers_wrap(buffer, start, path, tmp_path):
    run = Run(buffer).with_store()
    storage = run.state._contents.storage
    run.store.table.next[:] = start
    storage["handed"] = storage["handed"] + np.int32(start)
    run.advance([ROWS + 30, ROWS, 90, 3]).check().save(tmp_path / "saved").restore().check()
    for _ in range(20):
        run.advance([32, 1, 8, 2])
    run.check().close()


@both
def test_clear_frees_the_chunks_and_starts_afresh(buffer):
    run = Run(buffer).advance(ROWS + 6)
    run = run.copy(state=buffer.clear(run.state), taken=run.taken * 0, tag=1)
    assert len(run.store.chunks) <= 1
    assert buffer is HOST or not run.chunks()
    run.advance([2, 7, 40, 0]).check().advance(ROWS - 20).check().advance(ROWS).check().close()


def test_close_deletes_its_own_files_only():
    run, other = Run().advance(ROWS), Run(tag=1).advance(ROWS)
    folder, others = run.folder, other.folder
    (folder / "notes.txt").write_text("mine")
    run.close()
    run.close()
    assert os.listdir(folder) == ["notes.txt"]
    with pytest.raises(Exception, match="it was closed"):
        run.draw()
    other.check().close()
    assert not others.exists()
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: jaxbuf.Disk("", device_steps=8), ValueError, "local filesystem"),
        (lambda: jaxbuf.Disk("scheme://replay", device_steps=8), ValueError, "local filesystem"),
        (lambda: jaxbuf.Disk(None, device_steps=8), TypeError, "must be a path"),
        (lambda: jaxbuf.Host(device_steps=-1), ValueError, "device_steps"),
        (lambda: jaxbuf.Host(device_steps=8, resident=3), TypeError, "resident lists leaves"),
        (lambda: Run(make(jaxbuf.Host(device_steps=8, resident="ob"))), ValueError, "resident"),
        (lambda: Run(make(jaxbuf.Disk(__file__, device_steps=8))), OSError, "cannot write to"),
    ],
)
def test_bad_arguments_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()
