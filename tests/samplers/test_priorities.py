"""Prioritized sampling never draws an invalid item, and its arithmetic is the paper's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf._arrays import sum_tree as tree
from jaxbuf._xla.seed import Seed
from tests.support.numbered import EXAMPLE, draw, key, rows, steps, write

pytestmark = pytest.mark.optimized

ROOT = jaxbuf.Buffer(8, sampler=jaxbuf.Prioritized(0.5, eps=0.0))


def chances(state):
    batch = draw(ROOT, state)
    assert batch.mask.all() and np.isfinite(batch.weights(1.0)).all()
    return dict(zip(batch.data["number"].tolist(), batch.probability.tolist(), strict=True))


def prioritize(state, priorities):
    """Sets the priority of each step number."""
    batch = draw(ROOT, state)
    return ROOT.update_priorities(state, batch.index, np.float32(priorities)[batch.data["number"]])


@pytest.mark.full
def test_many_shrinking_updates_never_draw_an_unwritten_slot():
    buffer = jaxbuf.Buffer(10_000, sampler=jaxbuf.Prioritized(1.0))
    state = buffer.extend(buffer.init(EXAMPLE), steps(range(1, 5001)))

    def update(state, inputs):
        key, scale = inputs
        state, batch = buffer.sample(state, key, 16)
        priorities = scale * jax.random.uniform(key, (16,), minval=0.5)
        state = buffer.update_priorities(state, batch.index, priorities)
        return state, batch.mask & (batch.data["number"] > 0)

    inputs = jax.random.split(key(), 20_000), np.geomspace(1e3, 1e-3, 20_000, dtype=np.float32)
    state, written = jax.jit(lambda state: jax.lax.scan(update, state, inputs))(state)
    assert np.all(written)
    batch = draw(buffer, state, 100_000)
    numbers, first = np.unique(batch.data["number"], return_index=True)
    assert numbers.tolist() == list(range(1, 5001))
    assert batch.probability[first].sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("priorities", [[0, 0.1, 0.7, 1e-9], [0, 1e20, 1e20, 1e-20], [0, 1, 1, 1]])
def test_a_draw_that_rounds_up_to_the_total_is_a_valid_item(priorities, monkeypatch):
    state = prioritize(write(ROOT, None, range(1, 4)), priorities)
    # Every draw lands at the very top of its stratum. No other test compiles this batch size.
    monkeypatch.setattr(Seed, "uniform", lambda _, shape, *lane: jnp.full(shape, 1 - 2.0**-24))
    batch = draw(ROOT, state, 7)
    assert batch.mask.all() and batch.data["number"].min() > 0 and batch.probability.min() > 0


def test_the_exponent_is_applied_once_to_a_new_item():
    state = write(ROOT, prioritize(write(ROOT, None, range(2)), [4, 1]), [2])
    assert chances(state) == pytest.approx({0: 2 / 5, 1: 1 / 5, 2: 2 / 5})


def test_a_stale_index_leaves_the_new_item_alone():
    state = write(ROOT, None, range(8))
    batch = draw(ROOT, state)
    state = write(ROOT, state, [8])
    state = ROOT.update_priorities(state, batch.index, 1 + 99 * (batch.data["number"] == 0))
    assert chances(state) == pytest.approx(dict.fromkeys(range(1, 9), 1 / 8))
    assert ROOT.stats(state)["max_priority"] == 1


@pytest.mark.parametrize("priorities", [[9, 4], [4, -9], [9, np.nan]])
def test_the_largest_of_duplicates_wins(priorities):
    state = prioritize(write(ROOT, None, range(2)), [100, 1])
    batch = draw(ROOT, state)
    twice = rows(batch, np.flatnonzero(batch.data["number"] == 0)[:2])
    state = ROOT.update_priorities(state, twice, np.float32(priorities))
    assert chances(state) == pytest.approx({0: 3 / 4, 1: 1 / 4})


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_priority_that_is_not_finite_is_ignored_and_counted(bad):
    state = write(ROOT, None, range(2))
    count = draw(ROOT, state).data["number"].tolist().count(0)
    state = prioritize(state, [bad, 9])
    assert chances(state) == pytest.approx({0: 1 / 4, 1: 3 / 4})
    assert ROOT.stats(state)["ignored_priorities"] == count


@pytest.mark.parametrize("priority", [0, 1e-45, 3e38])
def test_equal_priorities_of_any_size_are_uniform(priority):
    state = prioritize(write(ROOT, None, range(4)), [priority] * 4)
    assert chances(state) == pytest.approx(dict.fromkeys(range(4), 1 / 4))


def test_weights_are_scaled_within_each_batch():
    batch = draw(ROOT, prioritize(write(ROOT, None, range(3)), [1, 4, 16]), (50, 2))
    unscaled = np.array([1, 2, 4])[batch.data["number"]] ** -0.4
    np.testing.assert_allclose(batch.weights(0.4), unscaled / unscaled.max(1, keepdims=True), 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("sampler", [jaxbuf.Prioritized(), jaxbuf.Uniform()], ids=repr)
def test_each_of_50_million_items_can_be_drawn(sampler):
    """With one float32 per draw, the upper items' numbers would fall on a lattice."""
    count, piece = 50_000_000, 500_000
    buffer = jaxbuf.Buffer(count, sampler=sampler)
    state = buffer.init(0)
    for begin in range(0, count, piece):
        state = buffer.extend(state, jnp.arange(piece) + begin)
    drawn = np.asarray(buffer.sample(state, key(), (2**13, 256))[1].data).ravel()
    upper = drawn[drawn >= 2**25]
    np.testing.assert_allclose(np.bincount(upper % 12) / len(upper), 1 / 12, rtol=0.02)
    repeats = len(upper) - len(np.unique(upper))
    items = count - 2**25
    assert repeats == pytest.approx(len(upper) + items * np.expm1(-len(upper) / items), rel=0.05)


def test_no_gradient_flows_through_priorities():
    def loss(scale):
        state = ROOT.extend(ROOT.init({"x": 0.0}), {"x": jnp.array([0.0, 1.0, 2.0, jnp.nan])})
        state, batch = ROOT.sample(state, jax.random.key(0), 4)
        state = ROOT.update_priorities(state, batch.index, scale + batch.data["x"])
        return scale + ROOT.sample(state, jax.random.key(1), 4)[1].weights(1.0).sum()

    assert jax.grad(loss)(0.0) == 1


def test_the_draws_from_a_sparse_deep_tree_all_have_mass():
    # Three stored levels, with a few leaves of very different masses at the ends of their nodes.
    leaves = np.zeros(2**17, np.float32)
    masses = {0: 1e-25, 15: 3.0, 16: 1e-9, 4095: 1.0, 70_000: 4.0, 2**17 - 1: 1e-25}
    leaves[list(masses)] = list(masses.values())
    levels, strata = jax.device_put(tree.Masses().holding(leaves, 1).levels), jnp.arange(4096.0)
    seed = Seed.of(jax.random.key(0))
    leaf, mass, _ = jax.jit(tree.descend)(levels, strata, jnp.full(4096, 4096.0), seed)
    assert len(levels) == 3 and (mass > 0).all()
    assert np.bincount(leaf)[[15, 4095, 70_000]].tolist() == [1536, 512, 2048]


def test_an_index_that_names_nothing_leaves_the_other_updates_alone():
    buffer = jaxbuf.Buffer(8, sampler=jaxbuf.Prioritized(1.0, eps=0.0))
    state, key = buffer.extend(buffer.init(0), np.arange(2)), jax.random.key(0)
    state, batch = buffer.sample(state, key, 2)  # One from each stratum: 0, then 1.
    index = jax.tree.map(lambda x: x.at[0].set(np.array(-7).astype(x.dtype)), batch.index)
    state = buffer.update_priorities(state, index, np.array([9.0, 3.0]))
    _, batch = buffer.sample(buffer.add(state, 2), key, 7)
    assert batch.data.tolist() == [0, 1, 1, 1, 2, 2, 2]
