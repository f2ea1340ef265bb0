"""Writes to a range of streams, and the writers that own such ranges."""

import copy
import pickle
import time

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbuf
from tests.runtime.test_model import SAMPLERS, VIEWS
from tests.stateful.test_actors import LONG, in_thread, paced, until_blocked
from tests.support.devices import mesh_of
from tests.support.disk_rig import WORK, assert_same

STREAMS = 6
RANGES = [range(2), range(2, 4), range(1, 3), range(1, 6, 4)]  # Two of them span both shards.
STORAGES = {
    "device": jaxbuf.Device(),
    "host": jaxbuf.Host(device_steps=0, compress="obs"),
    "disk": jaxbuf.Disk(WORK, device_steps=0, resident="reward"),
}
GRID = [
    ("two_steps", "online_by_episode", "device", AxisType.Explicit),
    ("windows", "prioritized", "disk", None),
    ("crossing_strided", "online_prioritized", "host", AxisType.Auto),
    ("crossing_strided", "by_episode", "device", None),
    ("steps", "prioritized", "device", AxisType.Auto),
    ("steps_stacked", "epochs", "disk", None),
    ("slices_padded", "prioritized", "host", AxisType.Explicit),
    ("episodes", "online", "device", None),
]


@pytest.mark.parametrize(
    ("view", "sampler", "storage", "mesh"), GRID, ids=[x[0] + "-" + x[1] for x in GRID]
)
@pytest.mark.quick_cases("two_steps-online_by_episode")
def test_calls_for_a_range_equal_masked_calls(view, sampler, storage, mesh, effort):
    if mesh and jax.device_count() < 2:
        pytest.skip("needs two devices")
    buffer = jaxbuf.Buffer(
        24 * STREAMS,
        streams=STREAMS,
        view=VIEWS[view][0],
        sampler=SAMPLERS[sampler],
        storage=STORAGES[storage],
        sharding=mesh and NamedSharding(mesh_of(mesh), P("data")),
    )
    rng = np.random.default_rng(0)
    counts = effort(quick=[0, 0, 5], full=[0, 0, 0, 5, 40])  # 0 is `add`.

    def widened(values, streams):
        wide = np.zeros((*values.shape[:-1], STREAMS), values.dtype)
        wide[..., streams] = values
        return wide

    with jaxbuf.ReplayBuffer(buffer) as ours, jaxbuf.ReplayBuffer(buffer) as masked:
        for call in range(200):
            streams, count = RANGES[rng.integers(len(RANGES))], rng.choice(counts)
            shape = (count, 2) if count else (2,)
            obs = rng.integers(1, 10**6, shape, np.int32)
            step = {"obs": obs, "reward": rng.random(shape, np.float32)}
            more = {
                "terminated": rng.random(shape) < 0.1,
                "truncated": rng.random(shape) < 0.1,
                "final": None if view.startswith("steps") else {"obs": -obs},
                "priority": np.float32(1 + obs % 3),
                "mask": rng.random(shape) < 0.9,
            }
            (ours.extend if count else ours.add)(step, stream=streams, **more)
            step, more = jax.tree.map(lambda x, at=streams: widened(x, at), (step, more))
            (masked.extend if count else masked.add)(step, **more)
            if call % 30 == 29:
                ours.truncate(stream=streams)
                masked.truncate(np.isin(np.arange(STREAMS), streams))
            if call % 20 == 19:
                assert_same(ours.stats()["num_items"], masked.stats()["num_items"])
                assert_same(batch := ours.sample(256), masked.sample(256))
        assert batch.mask.any() and ours.size(per_stream=True).tolist() == [24] * 4 + [0, 24]


def episodes(replay, stream):
    """Each episode's steps, and whether it has ended as truncated."""
    return [(x.data.tolist(), x.truncated[-1]) for x in replay.iter_episodes(stream=stream)]


def four_streams():
    return jaxbuf.ReplayBuffer(jaxbuf.Buffer(2000, streams=4))


def test_waiting_steps_of_streams_and_ranges_that_overlap_keep_their_order():
    replay, expected = four_streams(), [[] for _ in range(4)]
    choices = [0, 3, range(1), range(2), range(1, 3), range(2, 4), range(0, 4, 2), range(4)]
    rng = np.random.default_rng(0)
    for number in range(400):
        stream = choices[rng.integers(len(choices))]
        replay.add(np.full(np.shape(stream), number), stream=stream)
        for own in np.ravel(stream):
            expected[own].append(number)
    assert [episodes(replay, stream)[0][0] for stream in range(4)] == expected


def test_opening_and_closing_truncate_only_the_writers_own_streams():
    replay = four_streams()
    replay.add(np.full(4, 1))
    with replay.writer(range(1, 3)) as writer:
        assert writer.streams == range(1, 3) and not writer.takes_final
        writer.add(np.full(2, 2))
        writer.truncate([True, False])
        writer.extend(np.full((2, 2), 3))
        assert replay.size() == 10  # Its steps need no flush.
    assert episodes(replay, 0) == episodes(replay, 3) == [([1], False)]
    assert episodes(replay, 1) == [([1], True), ([2], True), ([3, 3], True)]
    assert episodes(replay, 2) == [([1], True), ([2, 3, 3], True)]
    writer.close()
    with pytest.raises(RuntimeError, match="writer is closed"):
        writer.add(np.full(2, 4))


def test_a_new_writer_takes_over_and_the_old_one_raises():
    replay = four_streams()
    old, other = replay.writer(range(2)), replay.writer(range(3, 4))
    old.add(np.full(2, 1))
    other.add(np.full(1, 1))
    new = replay.writer(range(1, 3))
    new.add(np.full(2, 2))
    calls = (lambda: old.add(np.full(2, 9)), lambda: old.extend(np.full((2, 2), 9)))
    for call in (*calls, old.flush, old.truncate):
        with pytest.raises(RuntimeError, match=r"taken over by a newer writer of range\(1, 3\)"):
            call()
    old.close()
    other.flush()
    assert episodes(replay, 0) == [([1], True)]
    assert episodes(replay, 1) == [([1], True), ([2], False)]
    assert episodes(replay, 3) == [([1], False)]


def test_a_writer_that_is_taken_over_while_it_waits_adds_nothing():
    with paced(streams=2) as replay:
        old = replay.writer(range(2))
        until_blocked(lambda timeout: old.add(np.int32([1, 1]), timeout=timeout))
        size = replay.size()
        waiting = in_thread(lambda: old.add(np.int32([9, 9]), timeout=LONG))
        while len(replay._pace._threads["add"]) < 2:
            time.sleep(0.01)
        replay.writer(range(2))
        until_blocked(replay.sample)
        with pytest.raises(RuntimeError, match="taken over"):
            waiting.result(LONG)
        assert replay.size() == size


def test_a_restore_does_not_join_a_writers_steps_to_the_saved_ones():
    replay = four_streams()
    writer = replay.writer(range(2))
    writer.add(np.full(2, 1))
    replay.add(1, stream=3)
    saved = replay.get_state()
    writer.add(np.full(2, 2))
    replay.set_state(saved)
    writer.add(np.full(2, 3))
    assert episodes(replay, 0) == [([1], True), ([3], False)]
    assert episodes(replay, 3) == [([1], False)]
    twin = copy.deepcopy(replay)
    twin.writer(range(4))  # A copy has no writers, and its own take nothing from the original's.
    writer.flush()


def test_a_buffer_without_streams_has_one_for_a_writer():
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(10))
    with replay.writer(range(1)) as writer:
        for number in range(3):
            writer.add(np.array([number]))
    assert episodes(replay, 0) == [([0, 1, 2], True)]


def test_bad_arguments_are_named_and_harm_nothing():
    replay = four_streams()
    for streams in (range(0), range(3, 5), range(-1, 1), range(2, 0, -1)):
        with pytest.raises(ValueError, match=r"rising range.*range\(4\)"):
            replay.writer(streams)
        with pytest.raises(ValueError, match="rising range"):
            replay.truncate(stream=streams)
    with pytest.raises(TypeError, match=r"must be a range, such as range\(8, 16\)"):
        replay.writer([0, 1])
    with pytest.raises(ValueError, match="got both"):
        replay.truncate(np.ones(4, bool), stream=1)
    writer = replay.writer(range(2))
    with pytest.raises(ValueError, match=r"add takes \[2, \.\.\.\]"):
        writer.add({"obs": np.zeros(4)})
    for _ in range(2):
        writer.add(np.full(2, 1))
    with pytest.raises(ValueError, match=r"has shape \(3,\), but \(2,\) was expected"):
        writer.add(np.full(3, 9))
    with pytest.raises(ValueError, match="does not fit"):
        writer.add(np.full(2, 2**40))
    with pytest.raises(ValueError, match="the writer has 2 streams"):
        writer.truncate(np.ones(4, bool))
    with pytest.raises(TypeError, match=r"jaxbuf\.ray\.Hub"):
        pickle.dumps(writer)
    assert episodes(replay, 0) == [([1, 1], False)]
    replay.close()
    with pytest.raises(ValueError, match="ReplayBuffer is closed"):
        writer.flush()
    writer.close()
