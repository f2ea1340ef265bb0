"""What each view makes of the ends of episodes, on inputs small enough to check by eye."""

from typing import NamedTuple

import numpy as np
import pytest

import jaxbuf
from tests.support.numbered import distinct, draw, key, steps, write

SLICES = jaxbuf.Buffer(8, view=jaxbuf.Slices(3))
EPISODES = jaxbuf.Buffer(8, view=jaxbuf.Episodes(6))
FIVE_STEPS = jaxbuf.Buffer(16, view=jaxbuf.Transitions(5, gamma=0.5))


def items(buffer, state):
    return distinct(draw(buffer, state).data["number"])


def transitions(state):
    """Each item's first step, next row, reward, discount and steps."""
    first, following, *rest = draw(FIVE_STEPS, state).data
    return distinct(np.stack([first["number"], following["number"], *rest], 1))


def test_an_episodes_last_step_is_drawn():
    state = write(SLICES, None, range(5), terminated=[4])
    assert items(SLICES, state) == [[0, 1, 2], [1, 2, 3], [2, 3, 4]]


def test_an_episode_that_wraps_round_the_ring_is_one_episode():
    state = write(EPISODES, None, range(11), terminated=[5, 10])
    assert items(EPISODES, state) == [[6, 7, 8, 9, 10, 0]]
    state = write(SLICES, None, range(11), terminated=[5, 10])
    assert items(SLICES, state) == [[3, 4, 5], [6, 7, 8], [7, 8, 9], [8, 9, 10]]


def test_an_episode_that_lost_its_first_steps_gives_slices_but_no_whole_episode():
    state = write(SLICES, None, range(10), terminated=[5, 7, 9])
    assert items(SLICES, state) == [[2, 3, 4], [3, 4, 5]]
    state = write(EPISODES, None, range(10), terminated=[5, 7, 9])
    assert items(EPISODES, state) == [[6, 7, 0, 0, 0, 0], [8, 9, 0, 0, 0, 0]]


def test_episodes_shorter_than_the_slice_give_nothing():
    state = write(SLICES, None, range(20), terminated=range(1, 20, 2))
    assert SLICES.num_items(state) == 0 and not SLICES.can_sample(state)
    assert not draw(SLICES, state).mask.any()


def test_no_priority_makes_a_slice_cross():
    buffer = jaxbuf.Buffer(16, view=jaxbuf.Slices(3), sampler=jaxbuf.Prioritized(1.0))
    state = write(buffer, None, range(10), terminated=[4])
    batch = draw(buffer, state)
    state = buffer.update_priorities(state, batch.index, 1 + 99 * (batch.data["number"][:, 0] == 2))
    state, goals = buffer.sample_future(state, key(), batch.index)  # Steps 3 and 4 among them.
    late = np.isin(goals.data["number"], [3, 4])
    state = buffer.update_priorities(state, goals.index, np.where(late, 1e6, np.nan))
    assert late.any()
    assert items(buffer, state) == [[n, n + 1, n + 2] for n in (0, 1, 2, 5, 6, 7)]


@pytest.mark.parametrize("flag, bootstraps", [("truncated", 1), ("terminated", 0)])
def test_n_steps_stop_at_the_final_observation(flag, bootstraps):
    state = write(FIVE_STEPS, None, range(5), **{flag: [2]}, final=True)
    assert transitions(state) == [
        [0, 102, 1.75, 0.125 * bootstraps, 3],
        [1, 102, 1.5, 0.25 * bootstraps, 2],
        [2, 102, 1.0, 0.5 * bootstraps, 1],
    ]


def test_a_truncated_step_without_a_closing_row_starts_no_transition():
    state = FIVE_STEPS.truncate(write(FIVE_STEPS, None, range(3), final=True))
    assert transitions(state) == [[0, 2, 1.5, 0.25, 2], [1, 2, 1.0, 0.5, 1]]


def test_a_stack_holds_no_frame_of_the_episode_before():
    buffer = jaxbuf.Buffer(16, view=jaxbuf.Steps(stack={"number": 4}))
    state = write(buffer, None, range(1, 5), terminated=[2])
    assert items(buffer, state) == [[1, 1, 1, 1], [1, 1, 1, 2], [3, 3, 3, 3], [3, 3, 3, 4]]


def test_no_item_joins_steps_from_before_and_after_truncate():
    state = write(SLICES, SLICES.truncate(write(SLICES, None, range(4))), range(4, 8))
    assert items(SLICES, state) == [[0, 1, 2], [1, 2, 3], [4, 5, 6], [5, 6, 7]]


class Step(NamedTuple):
    obs: dict
    pay: dict


@pytest.mark.parametrize(
    "reward, expected",
    [
        ("pay", {"ann": 2.0, "bob": [20.0, 40.0]}),
        (("pay", "ann"), 2.0),
        (lambda step: step.pay["ann"] * 2 + step.obs["x"], 4.0 + 4 + 5 / 2),
    ],
    ids=["pytree", "path", "function"],
)
def test_the_reward_can_be_a_pytree_or_a_function(reward, expected):
    view = jaxbuf.Transitions(2, gamma=0.9, reward=reward, stack={("obs", "x"): 2})
    buffer = jaxbuf.Buffer(8, view=view)
    state = buffer.init(Step({"x": 0}, {"ann": 0, "bob": np.zeros(2)}))
    t = np.arange(1, 4)
    added = Step({"x": t + 3}, {"ann": t, "bob": np.outer(t, [10.0, 20.0])})
    state = buffer.extend(state, added, terminated=False)
    data = buffer.sample(state, key(), 1, gamma=0.5)[1].data
    if isinstance(expected, dict):
        assert {name: x[0].tolist() for name, x in data.reward.items()} == expected
    else:
        assert data.reward.tolist() == [expected]
    assert (data.first.obs["x"].tolist(), data.next.obs["x"].tolist()) == ([[4, 4]], [[5, 6]])


def test_one_episode_after_another_is_told_apart_for_ever():
    """More episodes than a row's mark has numbers for."""
    buffer = jaxbuf.Buffer(20_000, view=jaxbuf.Slices(1))
    numbers = np.arange(25_000)
    state = buffer.extend(buffer.init(steps(0)), steps(numbers), terminated=numbers % 2)
    batch = draw(buffer, state)
    goals, start = buffer.sample_future(state, key(), batch.index)[1], batch.data["number"][:, 0]
    np.testing.assert_array_equal(goals.data["number"], np.where(start % 2, 0, start + 1))
