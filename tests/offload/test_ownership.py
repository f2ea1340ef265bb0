"""Who frees which chunks: `close`, a call that fails, and the end of the process."""

import contextlib
import dataclasses
import pickle
import resource
import subprocess
import threading

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf import datasets
from jaxbuf._offload.host import registry, run_folder
from jaxbuf._runtime import iterating
from jaxbuf.datasets import _loader
from tests.support.devices import broadcast, lane, mesh_of
from tests.support.disk_rig import WORK, flip, start
from tests.support.leaks import Resources

pytestmark = pytest.mark.filterwarnings("ignore:Cannot write the chunk")
DONATING = jaxbuf.Buffer(1024, storage=jaxbuf.Disk(WORK, device_steps=64, writable="reward"))
KEEPING = dataclasses.replace(DONATING, donate=False)
PIECE = 100
both = pytest.mark.parametrize("buffer", [DONATING, KEEPING], ids=["donating", "keeping"])


def steps(numbers):
    numbers = np.asarray(numbers, np.int32)
    return {"obs": numbers, "action": numbers, "reward": numbers.astype(np.float32)}


EXAMPLE = steps(0)


def extended(buffer, state, end, begin=0):
    for first in range(begin, end, PIECE):
        numbers = np.arange(first, first + PIECE)
        state = buffer.extend(state, steps(numbers), mask=numbers < end)
    return jax.block_until_ready(state)


def held(buffer, state, leaf="obs"):
    return [x for rows in buffer.iter_rows(state) for x in rows.data[leaf].tolist()]


def dataset(begin, end):
    data = steps(range(begin, end))
    never = np.zeros(end - begin, bool)
    arrays = {"observations": data["obs"], "actions": data["action"], "rewards": data["reward"]}
    return arrays | {"terminals": never, "timeouts": never}


@contextlib.contextmanager
def full_disk(room=16):
    """No file of this process can grow beyond `room` bytes."""
    registry.drain()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


WRITES = {
    "few steps": lambda x: extended(KEEPING, x, 20),
    "many steps": lambda x: extended(KEEPING, x, 200),
    "all masked": lambda x: KEEPING.add(x, EXAMPLE, mask=False),
    "no steps": lambda x: KEEPING.extend(x, steps([])),
    "truncate": KEEPING.truncate,
    "clear": KEEPING.clear,
    "update": lambda x: KEEPING.update(x, KEEPING.index(x, 0, 0), {"reward": 1.0}),
}


@pytest.mark.parametrize("write", WRITES)
def test_closing_a_state_that_a_write_has_led_to_spares_its_siblings(write):
    empty = KEEPING.init(EXAMPLE)
    training = extended(KEEPING, empty, 700)
    KEEPING.close(WRITES[write](empty))
    assert held(KEEPING, training) == list(range(700))
    KEEPING.close(training)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("few", [0, 20])
def test_closing_a_lane_of_a_pmap_spares_the_others(few):
    numbers = np.arange(700)
    fill = jax.pmap(lambda x, count: KEEPING.extend(x, steps(numbers), mask=numbers < count))
    state = fill(broadcast(KEEPING.init(EXAMPLE), 2), np.array([700, few]))
    KEEPING.close(lane(state, 1))
    assert held(KEEPING, lane(state, 0)) == list(range(700))
    KEEPING.close(state)


def test_closing_a_restored_state_spares_its_continuations(tmp_path):
    jaxbuf.save(tmp_path / "saved", KEEPING, extended(KEEPING, KEEPING.init(EXAMPLE), 20))
    restored = jaxbuf.restore(tmp_path / "saved", KEEPING)
    later = extended(KEEPING, restored, 700, begin=20)
    KEEPING.close(restored)
    assert held(KEEPING, later) == list(range(700))
    KEEPING.close(later)


def test_closing_an_unwritten_state_frees_all_that_stems_from_it_and_nothing_else():
    other = extended(KEEPING, KEEPING.init(EXAMPLE), 200)
    before = registry.names()
    empty = KEEPING.init(EXAMPLE)
    extended(KEEPING, empty, 200)
    jax.vmap(lambda x: KEEPING.extend(empty, steps(range(200)), mask=x))(np.ones((2, 200), bool))
    datasets.load_arrays(KEEPING, dataset(0, 200), empty)
    replay = jaxbuf.ReplayBuffer(KEEPING)
    replay.state = empty
    replay.extend(steps(range(200)))
    assert len(replay) == 200 and len(registry.names() - before) == 5
    KEEPING.close(KEEPING.sample(jax.tree.map(np.array, empty), jax.random.key(0), 1)[0])
    assert len(registry.names() - before) == 2  # This copy could be one lane of the `vmap`.
    KEEPING.close(empty)
    assert registry.names() == before
    assert held(KEEPING, other) == list(range(200))
    KEEPING.close(other)


def test_the_state_from_init_can_be_closed_after_it_was_donated():
    weights = np.eye(300, dtype=np.float32)

    @jax.jit(donate_argnums=0)
    def slowly(state, weights):
        product = jax.lax.fori_loop(0, 50, lambda _, x: x @ weights, weights)
        return DONATING.extend(
            state, steps(range(200)), mask=jax.numpy.full(200, product[0, 0] > 0)
        )

    for write in (lambda x: DONATING.extend(x, steps(range(200))), lambda x: slowly(x, weights)):
        empty = DONATING.init(EXAMPLE)
        later = write(empty)
        DONATING.close(empty)  # The program may not have made its store yet.
        jax.block_until_ready(later)
        assert not registry.names()


def test_closing_any_other_donated_state_says_which_one_to_close():
    empty = DONATING.init(EXAMPLE)
    state = extended(DONATING, empty, 200)
    later = extended(DONATING, state, 300, begin=200)
    with pytest.raises(RuntimeError, match=r"donated.*newest state, or the one that init"):
        DONATING.close(state)
    assert held(DONATING, later) == list(range(300))
    DONATING.close(empty)


def test_closing_an_unwritten_lane_of_a_vmap_spares_the_others():
    empty = jax.vmap(lambda _: KEEPING.init(EXAMPLE))(np.arange(2))
    state = jax.vmap(lambda x: KEEPING.extend(x, steps(range(200))))(empty)
    KEEPING.close(lane(empty, 0))
    assert held(KEEPING, lane(state, 1)) == list(range(200))
    KEEPING.close(empty)


def test_closing_an_unwritten_state_of_another_process_frees_nothing():
    empty = KEEPING.init(EXAMPLE)
    state = extended(KEEPING, empty, 200)
    foreign = jax.tree.map(np.array, empty)
    foreign._contents.storage["handle"][0, 1] += 1
    KEEPING.close(foreign)
    assert held(KEEPING, state) == list(range(200))
    KEEPING.close(state)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_the_state_from_init_can_be_closed_under_a_mesh_or_a_vmap():
    empty = KEEPING.init(EXAMPLE)
    extended(KEEPING, empty, 200)
    with jax.set_mesh(mesh_of()):
        KEEPING.close(empty)
    assert not registry.names()
    extended(KEEPING, empty, 200)
    jax.vmap(lambda _: KEEPING.close(empty))(np.arange(2))
    assert not registry.names()


@pytest.mark.parametrize("rows", [20, 200])
def test_a_restored_or_loaded_state_can_be_closed_after_it_was_donated(rows, tmp_path):
    loaded = datasets.load_arrays(DONATING, dataset(0, rows))
    jaxbuf.save(tmp_path / "saved", DONATING, loaded)
    for first in (loaded, jaxbuf.restore(tmp_path / "saved", DONATING)):
        extended(DONATING, first, 200)
        DONATING.close(first)
    assert not registry.names()


@both
def test_a_load_into_a_superseded_state_spares_the_later_one(buffer):
    state = extended(buffer, buffer.init(EXAMPLE), 200)
    old = jax.tree.map(jax.numpy.copy, state)
    state = extended(buffer, state, 400, begin=200)
    with pytest.raises(Exception, match="superseded"):
        datasets.load_arrays(buffer, dataset(0, 200), old)
    assert held(buffer, state) == list(range(400))
    buffer.close(state)


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_process_that_can_start_no_more_threads_loses_nothing(allowed, monkeypatch):
    start_thread = threading.Thread.start
    left = iter(range(allowed))

    def start_if_allowed(thread):
        if thread.name == "jaxbuf-writer" and next(left, None) is None:
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_if_allowed)
        state = extended(KEEPING, KEEPING.init(EXAMPLE), 600)
        if not allowed:
            with pytest.raises(OSError, match=r"Cannot start a thread.*no step is lost"):
                extended(KEEPING, state, 700, begin=600)
    state = extended(KEEPING, state, 1000, begin=600)
    assert held(KEEPING, state) == list(range(1000))
    KEEPING.close(state)


def test_a_full_disk_at_the_first_block_loses_nothing():
    with jaxbuf.ReplayBuffer(DONATING, EXAMPLE) as replay:
        with full_disk():
            replay.extend(steps(range(100)))
            assert set(replay.sample(4096).data["obs"].tolist()) == set(range(100))
        replay.extend(steps(range(100, 200)))
        assert held(DONATING, replay.state) == list(range(200))
        registry.drain()
        assert list(WORK.glob("*/chunk-*.npy"))


def test_a_replay_buffer_outlasts_a_full_backlog(tmp_path):
    with jaxbuf.ReplayBuffer(DONATING, EXAMPLE) as replay:
        added = 0
        with full_disk():
            with pytest.raises(OSError, match=r"File too large.*backlog.*no step is lost"):
                while added < 10_000:
                    replay.add(steps(added))
                    added += 1
                    if added % 50 == 0:
                        replay.sample(8)  # It writes the waiting steps, and is never refused.
            expected = list(range(added))[-1024:]
            assert held(DONATING, replay.state) == expected
            assert len(pickle.dumps(replay)) > 12 * len(expected)
        replay.add(steps(added))
        assert held(DONATING, replay.state) == list(range(added + 1))[-1024:]


def test_a_compiled_loop_that_fills_the_backlog_says_how_to_free_its_chunks():
    def add(number, state):
        return DONATING.add(state, {"obs": number, "action": number, "reward": 0.0})

    empty = DONATING.init(EXAMPLE)
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, add, x), donate_argnums=0).lower(empty)
    loop = loop.compile()
    with full_disk(), pytest.raises(Exception, match=r"backlog.*close the state that init"):
        jax.block_until_ready(loop(empty))
    DONATING.close(empty)


@both
def test_relabel_on_a_full_disk_leaves_a_usable_state(buffer, monkeypatch):
    monkeypatch.setattr(iterating, "_PIECE_ROWS", 256)
    state = extended(buffer, buffer.init(EXAMPLE), 1024)

    def negative(rows):
        return {"reward": -abs(rows["reward"])}

    with full_disk(), pytest.raises(OSError, match="backlog") as refusal:
        buffer.relabel(state, negative, progress=False)
    assert "is usable, and partly relabelled" in refusal.value.__notes__[0]
    rewards = np.array(held(buffer, state, "reward"))
    assert abs(rewards).tolist() == list(range(1024)) and 0 < (rewards < 0).sum() < 1023
    state = buffer.relabel(state, negative, progress=False)
    assert held(buffer, state, "reward") == [-x for x in range(1024)]
    buffer.close(state)


@both
@pytest.mark.parametrize("before", [None, 0, 20, 200])
def test_a_load_onto_a_full_disk_frees_what_it_made_or_hands_it_on(buffer, before, monkeypatch):
    monkeypatch.setattr(_loader, "_PIECE_STEPS", PIECE)
    empty = buffer.init(EXAMPLE)
    sibling = extended(buffer, jax.tree.map(np.array, empty), 200)
    given = None if before is None else extended(buffer, empty, before)
    stores = registry.names()
    # There is room for a folder's lock, but not for a chunk.
    with full_disk(room=150), pytest.raises(OSError, match="backlog") as refusal:
        datasets.load_arrays(buffer, dataset(before or 0, 1000), given, progress=False)
    if given is not None:
        (note,) = refusal.value.__notes__
        numbers = held(buffer, given)
        assert "is usable" in note and numbers == list(range(len(numbers)))
        assert len(numbers) == before if "unchanged" in note else len(numbers) > before
    if given is None or (not buffer.donate and before <= 20):
        assert registry.names() == stores
    assert held(buffer, sibling) == list(range(200))
    buffer.close(sibling)
    if given is not None:
        buffer.close(given)


def seeds(count, rows=200):
    mask = np.ones((count, rows), bool)
    return jax.vmap(lambda x: KEEPING.extend(KEEPING.init(EXAMPLE), steps(range(rows)), mask=x))(
        mask
    )


def test_a_restore_that_fails_in_its_last_lane_leaves_nothing(tmp_path):
    state = seeds(3)
    jaxbuf.save(tmp_path / "saved", KEEPING, state)
    KEEPING.close(state)
    flip(tmp_path / "saved/shard-00002/steps-00000.npy")
    resources = Resources(WORK)
    with pytest.raises(ValueError, match="damaged"):
        jaxbuf.restore(tmp_path / "saved", KEEPING)
    assert not resources.left()


def test_many_lanes_share_a_few_threads_and_one_scan_of_the_directory(tmp_path, monkeypatch):
    def ours():
        return sum(thread.name.startswith("jaxbuf") for thread in threading.enumerate())

    state = seeds(40, rows=100)
    jaxbuf.save(tmp_path / "saved", KEEPING, state)
    most = ours()
    KEEPING.close(state)
    scans, leftovers = [], run_folder.leftovers
    monkeypatch.setattr(run_folder, "leftovers", lambda x: scans.append(x) or leftovers(x))
    state = jaxbuf.restore(tmp_path / "saved", KEEPING)
    assert len(scans) == 1
    jax.block_until_ready(jax.vmap(lambda x: KEEPING.draw(x, jax.random.key(0), 64))(state))
    assert 0 < ours() <= 12 and most <= 8
    KEEPING.close(state)


def test_a_replay_buffer_whose_state_was_taken_frees_only_its_own_chunks():
    empty = DONATING.init(EXAMPLE)
    sibling = extended(DONATING, jax.tree.map(np.array, empty), 200)
    stores = registry.names()
    with jaxbuf.ReplayBuffer(DONATING) as replay:
        replay.state = extended(DONATING, empty, 20)
        replay.extend(steps(range(200)))
        extended(DONATING, replay.state, 20)  # It is donated, and the result is not given back.
    assert registry.names() == stores
    assert held(DONATING, sibling) == list(range(200))
    DONATING.close(sibling)


PROGRAM = """
import multiprocessing, os, sys
import jax, numpy as np
import jaxbuf

def main(folder, ending):
    buffer = jaxbuf.Buffer(256, storage=jaxbuf.Disk(folder + "/run", device_steps=16))
    state = jax.block_until_ready(buffer.extend(buffer.init(0), np.arange(300)))
    print(len(os.listdir(folder + "/run")), flush=True)
    if ending == "exception":
        raise KeyError
    if ending == "running":
        jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda i, x: buffer.add(x, i), x))(state)
    if ending == "saved":
        jaxbuf.save(folder + "/saved", buffer, state)
        main.never_written = jaxbuf.SaveArgs(buffer, state)._snapshot()

if sys.argv[2] == "forked":
    child = multiprocessing.get_context("fork").Process(target=main, args=sys.argv[1:])
    child.start(), child.join()
else:
    main(*sys.argv[1:])
"""


@pytest.mark.parametrize("ending", ["saved", "exception", "running", "forked"])
@pytest.mark.quick_cases("exception")
def test_a_process_that_ends_frees_its_chunks(ending, tmp_path):
    with start("-c", PROGRAM, tmp_path, ending, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate(timeout=300)
    assert (output.strip(), process.returncode) == ("1", ending == "exception"), errors
    assert not list((tmp_path / "run").iterdir())
    if ending == "saved":
        buffer, state = jaxbuf.open(tmp_path / "saved")
        assert np.concatenate([x.data for x in buffer.iter_rows(state)]).tolist() == [
            *range(44, 300)
        ]
        buffer.close(state)


def test_a_pickle_that_names_the_storages_former_module_loads():
    pickled = pickle.dumps(DONATING, protocol=0)
    former = pickled.replace(jaxbuf.Disk.__module__.encode(), b"jaxbuf._storage.offload")
    assert former != pickled and pickle.loads(former) == DONATING
