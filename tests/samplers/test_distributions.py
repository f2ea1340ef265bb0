"""Seeded chi-square tests, each with enough draws to expose a 10% bias in its rarest outcome."""

import itertools

import numpy as np
import pytest

import jaxbuf
from jaxbuf import Online, Prioritized, Uniform, WithoutReplacement
from tests.support.numbered import EXAMPLE, assert_frequencies, draw, key, rows, steps

# The starts of slices of 2, by episode, that `uneven` leaves.
STARTS = [[3], [5, 6, 7], [100, 101, 102, 103], [200], [202]]
BY_EPISODE = {start: 1 / len(episode) for episode in STARTS for start in episode}
EVEN = dict.fromkeys(BY_EPISODE, 1)
RANKED = {start: 1 + rank / 3 for rank, start in enumerate(EVEN)}


def uneven(sampler):
    """Three streams of different lengths, of which one has wrapped."""
    buffer = jaxbuf.Buffer(18, streams=3, view=jaxbuf.Slices(2), sampler=sampler)
    time = np.arange(9)[:, None]
    numbers = time + np.array([[0, 100, 200]])
    ends, mask = np.isin(numbers, [4, 201]), time < np.array([[9, 5, 4]])
    return buffer, buffer.extend(buffer.init(EXAMPLE), steps(numbers), terminated=ends, mask=mask)


def starts(batch):
    return batch.data["number"][..., 0]


@pytest.mark.parametrize(
    "sampler, chances",
    [
        (Uniform(), EVEN),
        (Uniform(over="episodes"), BY_EPISODE),
        (Prioritized(0.5), RANKED),
        (Online(), EVEN),
        pytest.param(Online(Uniform(over="episodes")), BY_EPISODE, marks=pytest.mark.full),
        (Online(Prioritized(0.5)), RANKED),
    ],
    ids=lambda x: "" if isinstance(x, dict) else repr(x),
)
def test_items_come_as_often_as_their_probability_says(sampler, chances):
    buffer, state = uneven(sampler)
    shape = (60_000, 3)  # Small batches, so that stratification hides nothing.
    state, batch = buffer.sample(state, key(1), shape)  # This empties a queue.
    if chances is RANKED:
        priorities = np.vectorize(RANKED.get)(starts(batch)) ** 2
        state = buffer.update_priorities(state, batch.index, priorities)
    batch = draw(buffer, state, shape)
    assert_frequencies(starts(batch), chances)
    expected = np.vectorize(chances.get, [float])(starts(batch)) / sum(chances.values())
    np.testing.assert_allclose(batch.probability, expected, rtol=1e-4)


def test_level_streams_and_successive_draws_are_independent():
    buffer = jaxbuf.Buffer(4, streams=2)
    state = buffer.extend(buffer.init(0), np.arange(4).reshape(2, 2))
    pairs = dict.fromkeys(range(16), 1)
    drawn = draw(buffer, state, (400, 800)).data
    assert_frequencies(drawn[:, ::2] * 4 + drawn[:, 1::2], pairs)
    assert_frequencies(drawn[::2] * 4 + drawn[1::2], pairs)
    assert_frequencies(drawn * 4 + draw(buffer, state, (400, 800), seed=1).data, pairs)


def test_priorities_hold_across_a_deep_tree():
    buffer = jaxbuf.Buffer(90_000, streams=3, sampler=Prioritized(1.0))
    state = buffer.extend(buffer.init(0), np.arange(120_000).reshape(-1, 3))

    def group(number):
        return number // 30_000 * 3 + number % 3 - 2

    everything = draw(buffer, state, 200_000)  # Strata this narrow miss no item.
    state = buffer.update_priorities(state, everything.index, group(everything.data))
    drawn = draw(buffer, state, (200_000, 2)).data
    assert_frequencies(group(drawn), {n: n for n in range(1, 10)})


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.quick_cases("3")
def test_every_order_of_an_epoch_is_equally_likely(count):
    buffer = jaxbuf.Buffer(4, streams=2, sampler=WithoutReplacement())
    numbers = np.arange(1, 5).reshape(2, 2)
    state = buffer.extend(buffer.init(0), numbers, mask=numbers <= count)
    digits = 10 ** np.arange(4)
    orders = itertools.permutations(range(1, count + 1))
    chances = {int(order @ digits[:count]): 1 for order in map(np.array, orders)}
    assert_frequencies(draw(buffer, state, (250_000, 4)).data @ digits, chances)


def test_an_epoch_opens_with_any_item():
    buffer, state = uneven(WithoutReplacement())
    assert_frequencies(starts(draw(buffer, state, (80_000, 10)))[:, 0], EVEN)


LONG = jaxbuf.Buffer(14_000, sampler=Online(None), view=jaxbuf.Slices(1))
LONG_EPISODES = [2000, 9000, 5, 4500]  # The ring wraps in the last, which is still running.


@pytest.fixture(scope="module")
def long_episodes():
    """A state, and a batch of all its rows in order."""
    numbers = np.arange(sum(LONG_EPISODES))
    ends = np.isin(numbers + 1, np.cumsum(LONG_EPISODES[:-1]))
    state = LONG.extend(LONG.init(0), numbers, terminated=ends)
    return state, draw(LONG, state, 14_000)


@pytest.mark.parametrize(
    "start, later, gamma",
    [
        (11_000, 4, None),
        (11_000, 4, 0.6),
        (11_000, 4, 1.0),
        (2000, 8999, None),
        (2003, 8996, 0.9998),
        (11_005, 4499, None),
    ],
)
def test_goals_are_uniform_or_geometric(long_episodes, start, later, gamma):
    state, batch = long_episodes
    index = rows(batch, np.repeat(np.flatnonzero(batch.data == start), 200_000))
    goals = LONG.sample_future(state, key(), index, gamma=gamma)[1]
    distance = np.asarray(goals.data) - start
    assert (distance.min(), distance.max()) == (1, later)
    chances = (gamma or 1.0) ** np.arange(later)
    np.testing.assert_allclose(goals.probability, chances[distance - 1] / chances.sum(), rtol=2e-3)
    quarters = np.bincount(np.arange(later) * 4 // later, chances)
    assert_frequencies((distance - 1) * 4 // later, dict(enumerate(quarters)))


def test_each_row_knows_how_much_of_its_episode_is_left(long_episodes):
    state, batch = long_episodes
    ends, number = np.cumsum(LONG_EPISODES), batch.data[:, 0]
    later = ends[np.searchsorted(ends, number, "right")] - 1 - number
    goals = LONG.sample_future(state, key(), batch.index)[1]
    np.testing.assert_allclose(goals.probability, (later > 0) / np.maximum(later, 1), rtol=1e-6)
    nearest = LONG.sample_future(state, key(), batch.index, gamma=0.0)[1]
    np.testing.assert_array_equal(nearest.data, np.where(later > 0, number + 1, 0))
