"""`ReplayBuffer`'s positions, other views, priorities with steps, and passes over all rows."""

import numpy as np
import pytest

import jaxbuf
from jaxbuf._runtime import iterating
from tests.support.numbered import steps

BUFFER = jaxbuf.Buffer(16, sampler=jaxbuf.Prioritized(1.0, eps=0.0))


def holding(numbers, **options):
    replay = jaxbuf.ReplayBuffer(BUFFER, **options)
    add(replay, numbers)
    return replay


def add(replay, numbers):
    for number in numbers:
        replay.add(steps(number), priority=number)


def column(batches, name="number"):
    return [x for batch in batches for x in batch.data[name].tolist()]


def test_before_the_first_step():
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(16, streams=2))
    replay.relabel(lambda steps: 1 / 0)
    assert [*replay.iter_rows(), *replay.iter_episodes()] == []
    assert replay.size(per_stream=True).tolist() == [0, 0]
    assert replay.num_items(per_stream=True).tolist() == [0, 0]


def test_staged_and_padded_steps_keep_their_priorities():
    replay = holding([1, 2, 3])
    for numbers in ([4], [5, 6], [7, 8, 9]):  # The third length is padded.
        replay.extend(steps(numbers), priority=numbers)
    batch = replay.sample(64)
    np.testing.assert_allclose(batch.probability, np.asarray(batch.data["number"]) / 45, rtol=1e-6)
    replay.update_priorities(replay.index(0, np.arange(9)), 2)
    np.testing.assert_allclose(replay.sample(64).probability, 1 / 9, rtol=1e-6)


def test_a_view_sees_staged_steps_and_no_transform():
    replay = holding([1, 2, 3, 4], transform=lambda data: -data["number"])
    index, pairs = replay.index(0, [-2, -1]), jaxbuf.Slices(2, cross_episodes=True)
    assert replay.read(index).data.tolist() == [-3, -4]
    replay.update(index, {"number": np.int32([[7, 8], [9, 9]])}, view=pairs)
    assert replay.read(index, view=pairs).data["number"].tolist() == [[7, 8], [0, 0]]
    assert column(replay.iter_episodes()) == [1, 2, 7, 8]


def test_rows_that_are_lost_during_an_iteration_are_left_out():
    replay = holding(range(1, 11))
    earlier = replay.get_state()
    add(replay, range(11, 17))
    rows = replay.iter_rows(max_rows=4)
    replay.set_state(earlier)
    assert column(rows) == [*range(1, 11)]
    rows = replay.iter_rows(max_rows=4)
    add(replay, range(11, 22))
    assert column(rows) == [*range(6, 11)]


def test_a_failed_relabel_loses_no_step(monkeypatch):
    monkeypatch.setattr(iterating, "_PIECE_ROWS", 4)
    replay, results = holding(range(1, 7)), [{"reward": np.zeros(4, np.float32)}]
    with pytest.raises(IndexError):
        replay.relabel(lambda steps: results.pop())
    add(replay, [7, 8])
    replay.relabel(lambda steps: {"reward": steps["reward"] + 1})
    assert column(replay.iter_rows(), "reward") == [1] * 4 + [2] * 4
