"""The ring's edges: filling, wrapping, gaps, and counters that overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from tests.support.numbered import (
    EXAMPLE,
    assert_frequencies,
    distinct,
    draw,
    key,
    rows,
    steps,
    write,
)

CROSSING = jaxbuf.Buffer(8, view=jaxbuf.Slices(3, cross_episodes=True))
TEN = jaxbuf.Buffer(10)


def held(buffer, state):
    return distinct(draw(buffer, state).data["number"])


def with_ring(state, **fields):
    """Sets private counters, which would take years to run up."""
    ring = state._contents.ring
    fields = {k: jnp.asarray(np.full(1, v, getattr(ring, k).dtype)) for k, v in fields.items()}
    arrays = state._contents._replace(ring=ring.replace(**fields))
    return state.replace(_arrays=dict.fromkeys(state._arrays, arrays))


def test_no_slice_joins_the_newest_row_to_the_oldest():
    batch = draw(CROSSING, write(CROSSING, None, range(11)), 40_000)
    assert distinct(batch.data["number"]) == [[n, n + 1, n + 2] for n in range(3, 9)]
    assert_frequencies(batch.data["number"][:, 0], dict.fromkeys(range(3, 9), 1))


def test_a_ring_that_is_exactly_full_is_not_empty():
    state = write(CROSSING, None, range(8))
    assert (CROSSING.size(state), CROSSING.num_items(state)) == (8, 6)


def test_size_is_right_at_every_chunk_edge(tmp_path):
    buffer = jaxbuf.Buffer(32, storage=jaxbuf.Disk(tmp_path, device_steps=8))
    state = buffer.init(EXAMPLE)
    for count in range(1, 70):
        state = buffer.add(state, steps(count))
        assert buffer.size(state) == min(count, 32)
        assert held(buffer, state) == list(range(1, count + 1))[-32:]
    assert buffer.stats(state)["disk_rows"] > 0
    buffer.close(state)


def test_extend_wraps_round_the_end():
    state = TEN.extend(write(TEN, None, range(8)), steps(range(8, 12)))
    assert held(TEN, state) == list(range(2, 12))


def test_extend_longer_than_the_ring_keeps_the_newest():
    assert held(TEN, TEN.extend(TEN.init(EXAMPLE), steps(range(25)))) == list(range(15, 25))


def test_extend_with_no_steps_changes_nothing():
    assert held(TEN, TEN.extend(write(TEN, None, range(3)), steps([]))) == [0, 1, 2]


def test_an_empty_buffer_masks_the_whole_batch():
    batch = draw(TEN, TEN.init(EXAMPLE))
    assert not batch.mask.any() and not batch.probability.any() and not batch.weights(0.4).any()


def test_a_slice_joins_the_steps_on_both_sides_of_a_masked_add():
    buffer = jaxbuf.Buffer(16, streams=2, view=jaxbuf.Slices(3))
    state = buffer.init(EXAMPLE)
    for t in range(4):
        mask = np.array([True, t != 1])
        state = buffer.add(state, steps([t, 10 + t]), terminated=False, mask=mask)
    assert held(buffer, state) == [[0, 1, 2], [1, 2, 3], [10, 12, 13]]


@pytest.mark.parametrize("lap", [2**31 // 10, 2**32 // 10, 2**31 - 1, 2**32 - 1])
def test_sizes_samples_and_staleness_survive_the_counters_limits(lap):
    state = write(TEN, with_ring(TEN.init(EXAMPLE), lap=lap), range(7))
    before = draw(TEN, state)
    state = write(TEN, state, range(7, 13))
    assert TEN.size(state) == 10
    state = TEN.update(state, before.index, {"reward": np.full(4096, 5, np.float32)})
    after = draw(TEN, state).data
    assert distinct(after["number"]) == list(range(3, 13))
    np.testing.assert_array_equal(after["reward"], np.where(after["number"] < 7, 5, 1))


def test_an_index_from_before_clear_is_stale():
    state = write(TEN, None, range(10))
    before = draw(TEN, state)
    state = write(TEN, TEN.clear(state), range(10))
    state = TEN.update(state, before.index, {"reward": np.full(4096, 5, np.float32)})
    assert distinct(draw(TEN, state).data["reward"]) == [1]


@pytest.mark.parametrize(
    "view", [jaxbuf.Slices(4, stride=3, pad=True), jaxbuf.Episodes(4)], ids=["slices", "episodes"]
)
def test_an_open_episode_can_outlast_int32(view):
    buffer = jaxbuf.Buffer(12, view=view)
    state = write(buffer, None, range(30))
    count = 30
    for _ in range(4):  # Each time, skip a multiple of the stride to just below 2^30 rows.
        rows_so_far = int(state._contents.ring.open_rows[0])
        skipped = max(0, 2**30 - 5 - rows_so_far) // 3 * 3
        state = with_ring(state, open_rows=rows_so_far + skipped)
        state, count = write(buffer, state, range(count, count + 20)), count + 20
        assert state._contents.ring.open_rows[0] <= 2**30
    batch = draw(buffer, write(buffer, state, range(110, 114), terminated=[111, 113]))
    expected = [[112, 113, 0, 0]]
    if isinstance(view, jaxbuf.Slices):
        expected = [[n, n + 1, n + 2, n + 3] for n in (102, 105, 108)] + [[111, 0, 0, 0], *expected]
    assert distinct(batch.data["number"]) == expected


@pytest.mark.full
@pytest.mark.optimized
def test_a_leaf_can_exceed_two_to_the_31_elements():
    width, capacity = 2**20, 2**11 + 32
    buffer = jaxbuf.Buffer(capacity, sampler=jaxbuf.Online(None))

    def step(state, number):
        row = jnp.full(width, (number % 251).astype(np.uint8))
        state, batch = buffer.sample(buffer.add(state, row), key(), 1)
        return state, (batch.data.min(), batch.data.max())

    run = jax.jit(lambda state: jax.lax.scan(step, state, jnp.arange(capacity)), donate_argnums=0)
    _, (low, high) = run(buffer.init(np.zeros(width, np.uint8)))
    assert low.tolist() == high.tolist() == [n % 251 for n in range(capacity)]


def test_a_caller_may_reuse_its_numpy_arrays_at_once():
    buffer, width = jaxbuf.Buffer(32, view=jaxbuf.Slices(1)), 2**16
    raw = np.zeros(4 * width + 64, np.uint8)  # JAX aliases only arrays that are aligned.
    obs = raw[-raw.ctypes.data % 64 :][: 4 * width].view(np.int32)
    state, flag = buffer.init(obs), np.zeros((), bool)
    for number in range(32):
        obs[:], flag[...] = number, number % 2
        state = buffer.add(state, obs, terminated=flag)
        obs[:], flag[...] = -1, not flag
    batch = draw(buffer, state, 64)
    assert batch.data.min() >= 0 and not np.ptp(batch.data, axis=-1).any()
    np.testing.assert_array_equal(batch.terminated, batch.data[..., 0] % 2)


def test_an_index_can_be_sliced_and_reshaped():
    state = write(TEN, None, range(10))
    batch = draw(TEN, state)
    first = np.unique(batch.data["number"], return_index=True)[1]
    state = TEN.update(state, rows(batch, first[:4].reshape(2, 2)), steps([[20, 21], [22, 23]]))
    state = TEN.update(state, rows(batch, first[9]), {"number": 29})
    assert held(TEN, state) == [4, 5, 6, 7, 8, 20, 21, 22, 23, 29]


@pytest.mark.parametrize(
    "view, sampler, limit",
    [
        (jaxbuf.Steps(), jaxbuf.Uniform(), 4),
        (jaxbuf.Slices(8), jaxbuf.Online(jaxbuf.Prioritized()), 16),
        (jaxbuf.Transitions(3, gamma=0.9), jaxbuf.Online(jaxbuf.Uniform(over="episodes")), 16),
        (jaxbuf.Episodes(8), jaxbuf.WithoutReplacement(), 16),
    ],
)
def test_the_bookkeeping_takes_a_few_bytes_a_row(view, sampler, limit):
    buffer = jaxbuf.Buffer(2**20, streams=128, view=view, sampler=sampler)
    state = jax.eval_shape(buffer.init, EXAMPLE)
    total = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert total == buffer.memory(EXAMPLE).device
    assert 8 < total / 2**20 <= 8 + limit


def test_a_ring_large_enough_to_be_prefetched_gives_the_right_rows():
    buffer, numbers = jaxbuf.Buffer(140_000), np.arange(140_000, dtype=np.int32)
    state = buffer.init({"x": np.zeros(8, np.int32)})
    state = buffer.extend(state, {"x": numbers[:, None] * 8 + numbers[None, :8]})
    state, batch = buffer.sample(state, jax.random.key(0), 64)
    state, later = buffer.sample_future(state, jax.random.key(1), batch.index)
    first, second = np.asarray(batch.data["x"]), np.asarray(later.data["x"])
    assert len(set(first[:, 0])) > 60 and (first % 8 == np.arange(8)).all()
    assert (np.diff(first) == 1).all() and (second > first).all()
    nothing = jax.tree.map(lambda x: x[:0], batch.index)
    assert buffer.sample_future(state, jax.random.key(1), nothing)[1].data["x"].shape == (0, 8)
