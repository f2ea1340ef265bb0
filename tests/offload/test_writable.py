"""`update` on leaves that have left the device: seen at once, and never by a checkpoint."""

import concurrent.futures
import contextlib
import pickle
import resource
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding

import jaxbuf
from jaxbuf.__main__ import main
from jaxbuf._checkpoint import snapshot
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._files import mapping
from jaxbuf._offload import plan
from jaxbuf._offload.host import chunk_file
from tests.support.disk_rig import (
    DEVICE,
    DISK,
    EXAMPLE,
    ROWS,
    SHARE,
    STREAMS,
    WORK,
    Run,
    assert_same,
    files_in,
    make,
    steps_named,
)

ON_HOST = make(jaxbuf.Host(device_steps=SHARE, writable=["obs", "half"]))
ON_DISK = make(jaxbuf.Disk(WORK, device_steps=SHARE, compress="name", writable=["obs", "half"]))
both = pytest.mark.parametrize("buffer", [ON_HOST, ON_DISK], ids=["host", "disk"])
crossed = pytest.mark.parametrize(
    ("buffer", "path"),
    [
        pytest.param(ON_DISK, "native", id="disk-native"),
        pytest.param(ON_HOST, "portable", id="host-portable"),
        pytest.param(ON_HOST, "native", id="host-native", marks=pytest.mark.full),
        pytest.param(ON_DISK, "portable", id="disk-portable", marks=pytest.mark.full),
    ],
    indirect=["path"],
)
MANY = 2048


def key(seed):
    return np.array([1, seed], np.uint32)


def seen(run, seed=0):
    """A batch that has nearly every row."""
    run.state, batch = run.buffer.sample(run.state, key(seed), MANY)
    return jax.device_get(batch.data)


def write(run, seed, count=MANY, leaves=("obs", "half")):
    """Gives new values to the first `count` rows of a batch."""
    run.state, batch = run.buffer.sample(run.state, key(seed), MANY)
    new = steps_named(np.arange(MANY, dtype=np.int32) + 1000 * seed)
    fields, mask = {x: new[x] for x in leaves}, np.arange(MANY) < count
    run.state = jax.block_until_ready(run.buffer.update(run.state, batch.index, fields, mask=mask))
    return run


def branch(run):
    return run.copy(state=jax.tree.map(lambda x: x.copy(), run.state))


def pair(buffer, count=ROWS + 6):
    """A run, and the same on the device."""
    return Run(buffer).advance(count), Run(DEVICE).advance(count)


def contents(path):
    return {x: x.read_bytes() for x in files_in(path)}


@contextlib.contextmanager
def files_limited_to(size):
    """Makes every write beyond that byte of a file fail, in C as in Python."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@crossed
@pytest.mark.quick_cases("host-portable")
def test_batches_equal_the_devices_at_every_chunk_edge(buffer, path):
    # Rows are written while they are on the device, on the host, and in both places. The last
    # stretch makes streams lag, so that written rows are compacted.
    runs = ours, theirs = pair(buffer, 28)
    for seed, count in enumerate([[1, 1, 1, 1]] * 10 + [[31] * 4] * 4 + [[32, 5, 1, 0]] * 12):
        for run in runs:
            write(run.advance(count), seed, 40, ["obs", "half"][seed % 2 :])
        assert_same(seen(ours), seen(theirs))
    ours.close()


@both
def test_a_row_in_both_places_keeps_its_value_when_it_leaves_the_device(buffer):
    runs = ours, theirs = pair(buffer, SHARE // STREAMS + 1)
    assert (np.asarray(ours.state._contents.storage["fresh"]) < SHARE // STREAMS).all()
    for count in (0, SHARE // STREAMS):
        assert_same(*(seen((x if count else write(x, 1)).advance(count)) for x in runs))
    assert_same(seen(write(ours, 2)), seen(write(theirs, 2)))
    ours.close()


@crossed
@pytest.mark.optimized(quick=False)
@pytest.mark.quick_cases("disk-native")
def test_a_compiled_loop_reads_what_was_written_after_the_draw(buffer, path):
    def batches(buffer):
        def iteration(carry, turn):
            (state, drawn), name = carry, turn * STREAMS + jnp.arange(STREAMS, dtype=np.int32)
            state, following = buffer.draw(state, jax.random.key(turn), 256)
            state, batch = buffer.read(state, drawn)
            state = buffer.update(state, batch.index, {"obs": batch.data["obs"] + np.uint8(1)})
            obs = jnp.zeros((STREAMS, 300), np.uint8)
            state = buffer.add(state, {"name": name, "obs": obs, "half": name.astype(jnp.bfloat16)})
            return (state, following), (batch.data["name"], batch.data["obs"][:, ::100])

        carry = buffer.draw(buffer.init(EXAMPLE), key(0), 256)
        (state, _), found = jax.lax.scan(iteration, carry, np.arange(2 * ROWS, dtype=np.int32))
        buffer.close(state)
        return found

    expected = batches(DEVICE)
    assert expected[1][-1].max() > 30
    assert_same(batches(buffer), expected)


@both
def test_large_updates_are_shared_among_threads(buffer):
    runs = [Run(make(x.storage, capacity=8192)).advance(2048, 256) for x in (buffer, DEVICE)]
    for seed in range(10):
        assert_same(*(seen(write(x.advance(9, 256), seed)) for x in runs))
    runs[0].close()


def test_an_update_waits_for_the_file_that_is_being_written(monkeypatch):
    began, go, write_file = threading.Event(), threading.Event(), chunk_file.write

    def slowly(*arguments, **options):
        file = write_file(*arguments, **options)
        if file.path.stem.endswith("-2"):  # The last writable part.
            began.set(), go.wait(60)
        return file

    ours, theirs = (write(x, 0) for x in pair(ON_DISK, 32))
    monkeypatch.setattr(chunk_file, "write", slowly)
    ours.advance(8)
    assert began.wait(60)
    threading.Timer(0.2, go.set).start()
    write(ours, 1).advance(40).chunks()
    assert_same(seen(ours), seen(write(theirs.advance(8), 1).advance(40)))
    ours.close()


@both
def test_a_checkpoint_never_changes(buffer, tmp_path):
    ours, theirs = (write(x, 1) for x in pair(buffer))
    saved, expected = ours.save(tmp_path / "saved"), seen(theirs)
    before, later = contents(saved.path), seen(write(theirs, 2))
    write(ours, 2).advance(2 * ROWS).close()
    for target in (ON_HOST, ON_DISK, DEVICE):
        restored = saved.restore(target)
        assert_same(seen(restored), expected)
        assert_same(seen(write(restored, 2)), later)
        restored.advance(2 * ROWS).check().close()
    assert contents(saved.path) == before
    assert main(["verify", str(saved.path)]) == 0


def test_chunks_that_were_linked_as_fixed_are_not_written(tmp_path):
    run = Run(DISK).advance(ROWS)
    saved, everything = run.save(tmp_path / "saved"), list(EXAMPLE)
    before = contents(saved.path)
    write(
        saved.restore(make(jaxbuf.Disk(WORK, device_steps=SHARE, writable=everything))), 1
    ).close()
    assert contents(saved.path) == before
    run.check().close()


@both
def test_an_asynchronous_checkpoint_holds_the_values_at_its_call(buffer, tmp_path, monkeypatch):
    go, write_file = threading.Event(), snapshot._write_file
    monkeypatch.setattr(snapshot, "_write_file", lambda *x: go.wait(60) and write_file(*x))
    ours, theirs = (write(x, 1) for x in pair(buffer))
    with ocp.CheckpointManager(tmp_path) as manager:
        try:
            manager.save(0, args=jaxbuf.SaveArgs(buffer, ours.state))
            for seed in range(2, 12):  # The pinned chunks are written, compacted and dropped.
                write(ours, seed).advance([32, 8, 1, 0])
        finally:
            go.set()
        manager.wait_until_finished()
        restored = ours.copy(state=manager.restore(0, args=jaxbuf.RestoreArgs(buffer)))
    assert_same(seen(restored), seen(theirs))
    ours.close(), restored.close()


@both
@pytest.mark.parametrize("saves", [4, pytest.param(100, marks=pytest.mark.full)])
def test_saves_that_race_with_updates(buffer, saves, tmp_path):
    ours, theirs = pair(buffer)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for number in range(saves):
            held, expected = snapshot.Snapshot(buffer, ours.state), seen(theirs)
            folder = Directory(path := tmp_path / str(number))
            saving, seed = pool.submit(held.write, folder), 0
            while not saving.done() or not seed:
                seed += 1
                for run in (ours, theirs):
                    write(run, seed, 200).advance([5, 3, 1, 1])
            saving.result()
            assert_same(seen(restored := ours.restore(path=path)), expected)
            restored.close()
    ours.close()


@both
def test_a_superseded_state_never_shows_a_later_value(buffer, path, tmp_path):
    run = Run(buffer).advance(ROWS)
    old = branch(run)
    run.advance(8)
    old.check()
    write(run, 1, 1)
    for _ in range(2):
        with pytest.raises(Exception, match=r"superseded.*writable leaves"):
            seen(branch(old))
        with pytest.raises(RuntimeError, match="superseded"):
            old.save(tmp_path / "saved")
        run.advance(8)
    run.close()


@both
def test_of_two_updates_of_one_state_only_the_first_goes_on(buffer):
    ours, theirs = pair(buffer, 8)  # All rows are on the device, so the old state can be read.
    other = branch(ours.with_store())
    write(ours, 1)
    other.check()
    with pytest.raises(Exception, match="superseded"):
        write(other, 2)
    assert_same(seen(ours.advance(60)), seen(write(theirs, 1).advance(60)))
    ours.close()


@pytest.mark.filterwarnings("ignore:Cannot write the chunk")
def test_a_file_that_is_half_written_in_place_is_written_anew(path):
    ours, theirs = (write(x, 0) for x in pair(ON_DISK))
    count = len(ours.chunks())
    with files_limited_to(4000):
        write(ours, 1, 7)
    assert_same(seen(ours), seen(write(theirs, 1, 7)))
    assert_same(seen(write(ours, 2, 50)), seen(write(theirs, 2, 50)))
    deadline = time.monotonic() + 60
    while len(ours.chunks()) != count:
        assert time.monotonic() < deadline
    assert_same(seen(ours), seen(theirs))
    ours.close()


def test_updated_chunks_wait_out_a_full_disk(tmp_path):
    ours, theirs = (write(x, 0) for x in pair(ON_DISK))
    ours.chunks()
    with files_limited_to(0), pytest.warns(UserWarning, match="File too large"):
        assert_same(seen(write(ours, 1, 5)), expected := seen(write(theirs, 1, 5)))
        ours.store.drain()
    assert_same(seen(ours.save(tmp_path / "saved").restore(DEVICE)), expected)
    assert_same(seen(ours.advance(40)), seen(theirs.advance(40)))
    ours.close()


@pytest.mark.filterwarnings("ignore:Cannot write the chunk")
def test_on_a_full_disk_an_update_copies_no_chunk_and_the_next_is_refused():
    ours, theirs = (write(x, 0) for x in pair(ON_DISK))
    ours.chunks()
    with files_limited_to(0):
        write(ours, 1)
        waiting = ours.store.writer.waiting
        assert len(waiting) > plan.BACKLOG + 2
        assert all(is_mapped(chunk.bodies[max(chunk.bodies)].blocks) for chunk in waiting)
        with pytest.raises(OSError, match=r"chunk-.*File too large.*backlog.*no step is lost"):
            write(ours, 2)
        assert_same(seen(ours), seen(write(theirs, 1)))
    assert_same(*(seen(write(x, 2).advance(40)) for x in (ours, theirs)))
    ours.close()


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mapping._Mapping)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_sharded_buffer():
    sharding = NamedSharding(Mesh(jax.devices()[:2], "x"), jax.P("x"))
    runs = [Run(make(x.storage, sharding=sharding)).advance(ROWS) for x in (ON_DISK, DEVICE)]
    assert_same(*(seen(write(x, 1, 1500).advance(40)) for x in runs))
    runs[0].close()


def odd_steps(name):
    return {
        "flag": name % 3 == 0,
        "nibbles": np.stack([name % 7] * 3, -1).astype(jnp.int4),
        "none": np.zeros((*name.shape, 0), np.float32),
        "complex": (name + 1j).astype(np.complex64),
        "nested": {
            "short": name.astype(np.int16),
            "wide": name[..., None] + np.zeros(99, np.int32),
        },
    }


@pytest.mark.parametrize(
    "path", ["native", pytest.param("portable", marks=pytest.mark.full)], indirect=True
)
@pytest.mark.parametrize("option", ["compress", "writable"])
def test_odd_leaves_in_a_replay_buffer_that_is_pickled(option, path):
    name, batches = np.arange(150, dtype=np.int32), []
    steps = odd_steps(name)
    for storage in (jaxbuf.Device(), jaxbuf.Disk(WORK, device_steps=16, **{option: list(steps)})):
        replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(128, storage=storage))
        replay.extend(steps)
        if option == "writable":
            replay.update(replay.sample(150).index, odd_steps(name + 1000))
        copy = pickle.loads(pickle.dumps(replay))
        batches.append(jax.device_get([x.sample(150).data for x in (replay, copy)]))
        replay.close(), copy.close()
    assert_same(*batches)


def test_other_leaves_are_refused():
    run = Run(ON_DISK).advance(8)
    with pytest.raises(ValueError, match=r"writable=\['name'\]"):
        write(run, 1, leaves=["name"])
    run.close()
