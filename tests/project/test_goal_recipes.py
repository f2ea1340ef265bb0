"""The recipes of docs/how-to/goals.md give OGBench's batches, as plain NumPy works them out.

Each observation is a number that tells its stream and its row, so a batch shows what was read.
"""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbuf
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("lenient")

PAGE = (ROOT / "docs/how-to/goals.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
BATCH = 20_000
DISCOUNT = 0.8
SUBGOAL_STEPS = 3
LENGTHS = ([9, 1, 12, 2, 9], [4, 14, 7, 3, 5])
"""The steps of each stream's episodes. The last episode of a stream is still running."""
ROWS = 37
WRAPPED = 26
"""A ring of so many rows has wrapped around, and has lost the beginning of each stream."""
PER_STREAM = 100


def from_the_page(name):
    """Runs the block that defines a function, and returns the names that it leaves."""
    (block,) = (x for x in BLOCKS if f"def {name}(" in x)
    names = {"jax": jax, "jnp": jnp, "jaxbuf": jaxbuf}
    exec(compile(block, "goals.md", "exec"), names)
    return names


class Data:
    """Two streams of episodes, and the chances that OGBench's rules give to their goals."""

    def __init__(self, rows, frames=1):
        self.rows, self.frames = rows, frames
        self.first, self.last = {}, {}  # Of each row's episode: its first row and its last start.
        self.starts = []
        steps, ends = [], []
        for stream, lengths in enumerate(LENGTHS):
            row = stream * PER_STREAM
            oldest = row + ROWS - rows
            for number, length in enumerate(lengths):
                finished = number < len(lengths) - 1
                steps += range(row, row + length)
                ends += [False] * (length - 1) + [finished]
                starts = range(row, row + length - (not finished))
                for x in range(row, row + length + finished):
                    self.first[x], self.last[x] = row, starts[-1]
                self.starts += [x for x in starts if self.stack(x)[0] >= oldest]
                row += length + finished
        self.steps, self.ends = (np.reshape(x, (2, -1)).T for x in (steps, ends))

    def stack(self, row):
        return [max(row - back, self.first[row]) for back in reversed(range(self.frames))]

    def load(self, view, observe=np.int32):
        buffer = jaxbuf.Buffer(2 * self.rows, streams=2, view=view)
        steps = {"obs": observe(self.steps), "action": np.int32(-self.steps)}
        state = buffer.init(jax.tree.map(lambda x: x[0, 0], steps))
        final = {"obs": observe(self.steps + 1)}
        return buffer, buffer.extend(state, steps, truncated=self.ends, final=final)

    def later(self, row, kind):
        """Returns the chance of each later goal of a row."""
        left = self.last[row] - row
        if left <= 1:
            return {self.last[row]: 1.0}
        if kind == "uniform":  # A real number from 1 to `left`, rounded.
            weights = np.r_[0.5, np.ones(left - 2), 0.5]
        else:
            weights = (1 - DISCOUNT) * DISCOUNT ** np.arange(left)
            if kind == "geometric":
                weights[-1] = DISCOUNT ** (left - 1)
        return dict(enumerate(weights / weights.sum(), row + 1))

    def goals(self, kind, p_current, p_random):
        """Returns the chance of each pair of an item and its goal."""
        chances = collections.Counter()
        for row in self.starts:
            chances[row, row] += p_current
            for goal in self.starts:
                chances[row, goal] += p_random / len(self.starts)
            for goal, chance in self.later(row, kind).items():
                chances[row, goal] += (1 - p_current - p_random) * chance
        return chances

    def high_goals(self, kind, p_random):
        """Returns the chance of each item with its high-level goal and target."""
        chances = collections.Counter()
        for row in self.starts:
            subgoal = row + SUBGOAL_STEPS
            for goal in self.starts:
                chances[row, goal, min(subgoal, self.last[row])] += p_random / len(self.starts)
            for goal, chance in self.later(row, kind).items():
                chances[row, goal, min(subgoal, goal)] += (1 - p_random) * chance
        return chances


def fit(chances, *columns):
    """Returns the p-value of a chi-squared test, after checking that every outcome is possible."""
    chances = +chances
    counts = collections.Counter(zip(*(x.tolist() for x in columns), strict=True))
    assert counts.keys() <= chances.keys()
    expected = np.array(list(chances.values()))
    expected *= counts.total() / expected.sum()
    return stats.chisquare([counts[x] for x in chances], expected).pvalue


def run(function, state):
    """Returns what a recipe gives besides the state, as NumPy arrays."""
    return jax.device_get(jax.jit(lambda *x: function(*x)[1:])(state, jax.random.key(0)))


def hierarchical(buffer, state, batch_size=BATCH, **options):
    recipe = from_the_page("hierarchical_batch")["hierarchical_batch"]
    options |= {"discount": DISCOUNT, "subgoal_steps": SUBGOAL_STEPS}
    return run(functools.partial(recipe, buffer, batch_size=batch_size, **options), state)[0]


def check_transitions(batch):
    rows = batch["observations"]
    np.testing.assert_array_equal(batch["actions"], -rows)
    np.testing.assert_array_equal(batch["next_observations"], rows + 1)
    np.testing.assert_array_equal(batch["masks"], batch["value_goals"] != rows)
    np.testing.assert_array_equal(batch["rewards"], -batch["masks"])


VIEW = jaxbuf.Transitions(gamma=0.99, reward=None)
SIZES = pytest.mark.parametrize("rows", [WRAPPED, ROWS], ids=["wrapped", "whole"])


@SIZES
@pytest.mark.parametrize(("value", "actor"), [("geometric", "uniform"), ("uniform", "geometric")])
@pytest.mark.quick_cases("geometric-uniform-wrapped")
def test_the_hierarchical_batch_has_ogbenchs_distribution(rows, value, actor):
    data = Data(rows)
    kinds = {"value_geometric": value == "geometric", "actor_geometric": actor == "geometric"}
    batch = hierarchical(*data.load(VIEW), actor_p_random=0.4, **kinds)
    check_transitions(batch)
    starts = batch["observations"]
    subgoals = [min(x + SUBGOAL_STEPS, data.last[x]) for x in starts]
    np.testing.assert_array_equal(batch["low_actor_goals"], subgoals)

    columns = {
        value: (starts, batch["value_goals"]),
        actor: (starts, batch["high_actor_goals"], batch["high_actor_targets"]),
    }
    assert fit(data.goals(value, 0.2, 0.3), *columns[value]) > 1e-3
    assert fit(data.high_goals(actor, 0.4), *columns[actor]) > 1e-3
    if value == "geometric":
        assert fit(data.goals("renormalised", 0.2, 0.3), *columns[value]) < 1e-9
    else:
        assert fit(data.high_goals("renormalised", 0.4), *columns[actor]) < 1e-9

    # The two goals are independent, so they rarely agree outside the item's episode.
    elsewhere = np.array([data.first[x] for x in batch["value_goals"]]) != [
        data.first[x] for x in starts
    ]
    assert np.mean((batch["value_goals"] == batch["high_actor_goals"])[elsewhere]) < 0.03


@SIZES
@pytest.mark.quick_cases("wrapped")
def test_the_goal_mix_has_ogbenchs_distribution(rows):
    data = Data(rows)
    buffer, state = data.load(VIEW)
    mixed_goals = functools.partial(from_the_page("mixed_goals")["mixed_goals"], buffer)

    def both_kinds(state, key):
        keys = jax.random.split(key, 3)
        state, batch = buffer.sample(state, keys[0], BATCH)
        mix = {"p_current": 0.2, "p_random": 0.3, "discount": DISCOUNT}
        state, *geometric = mixed_goals(state, keys[1], batch.index, **mix)
        state, uniform, _ = mixed_goals(state, keys[2], batch.index, p_current=0.0, p_random=0.0)
        return state, batch.data.first["obs"], *geometric, uniform

    starts, geometric, reached, uniform = run(both_kinds, state)
    np.testing.assert_array_equal(reached, geometric == starts)
    assert fit(data.goals("geometric", 0.2, 0.3), starts, geometric) > 1e-3
    assert fit(data.goals("renormalised", 0.2, 0.3), starts, geometric) < 1e-9
    assert fit(data.goals("uniform", 0.0, 0.0), starts, uniform) > 1e-3


def test_pixels_are_stacked_along_the_channels():
    def image(rows):
        """Returns 2 x 2 images whose first value is the row, and whose values all differ."""
        return np.uint8(np.asarray(rows)[..., None, None, None] + np.arange(8).reshape(2, 2, 2))

    data = Data(WRAPPED, frames=3)
    page = from_the_page("merge_frames")
    batch = hierarchical(*data.load(page["view"], image))
    for name, stacks in batch.items():
        if stacks.ndim > 1:
            merged = page["merge_frames"](stacks)
            batch[name] = np.int32(merged[:, 0, 0, -2])
            rows, inverse = np.unique(batch[name], return_inverse=True)
            expected = [np.concatenate(image(data.stack(x)), axis=-1) for x in rows]
            np.testing.assert_array_equal(merged, np.array(expected)[inverse])
    check_transitions(batch)
    starts = batch["observations"]
    assert fit(data.goals("geometric", 0.2, 0.3), starts, batch["value_goals"]) > 1e-3
    high = (batch["high_actor_goals"], batch["high_actor_targets"])
    assert fit(data.high_goals("uniform", 0.0), starts, *high) > 1e-3
