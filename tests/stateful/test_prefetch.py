"""`ReplayBuffer(prefetch=True)`, and its `draw` and `read`."""

import itertools

import numpy as np
import pytest

import jaxbuf
from tests.support.devices import assert_same


def replay_of(sampler, directory=None, **options):
    storage = jaxbuf.Disk(directory, device_steps=8) if directory else jaxbuf.Device()
    buffer = jaxbuf.Buffer(64, sampler=sampler, storage=storage)
    replay = jaxbuf.ReplayBuffer(buffer, batch_size=8, transform=lambda x: x + 100, **options)
    replay.extend(np.arange(44))
    return replay


def values(batches, count=None):
    return [x for y in itertools.islice(batches, count) for x in np.array(y.data)[y.mask].tolist()]


@pytest.mark.parametrize("sampler", [jaxbuf.Uniform(), jaxbuf.WithoutReplacement()], ids=repr)
def test_prefetching_yields_the_same_batches(sampler, tmp_path):
    ahead, plain = replay_of(sampler, tmp_path, prefetch=True), replay_of(sampler)
    for count in (2, 20, 20):  # Leaving a loop early loses no batch.
        assert values(ahead, count) == values(plain, count)
    ahead.close()


def test_prefetching_draws_one_batch_ahead_and_a_queue_loses_nothing():
    replay = replay_of(jaxbuf.Online(None), prefetch=True)
    assert values(replay, 1) == list(range(100, 108)) and len(replay) == 44 - 16
    replay.truncate()
    other = replay_of(jaxbuf.Online(None))
    other.set_state(replay.get_state())
    assert values(replay, 5) == values(other, 5) == list(range(108, 144))
    with pytest.raises(ValueError, match="no item"):
        next(iter(replay))


def test_clear_forgets_the_batch_that_was_drawn_ahead():
    replay = replay_of(jaxbuf.Uniform(), prefetch=True)
    values(replay, 1)
    replay.clear()
    replay.add(np.int32(7))
    assert values(replay, 1) == [107] * 8


def test_a_replay_buffers_sample_is_its_draw_and_read():
    one, other = replay_of(jaxbuf.Prioritized()), replay_of(jaxbuf.Prioritized())
    for _ in range(2):
        assert_same(one.read(one.draw(5)), other.sample(5))
