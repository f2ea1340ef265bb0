"""The methods under `cond`, `while_loop` and `vmap`, and without donation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbuf
from tests.support.numbered import distinct, draw, key, write


@pytest.mark.parametrize("storage", ["device", "disk"])
def test_a_queue_fed_and_drained_under_cond_in_a_while_loop(storage, tmp_path):
    storage = jaxbuf.Disk(tmp_path, device_steps=8) if storage == "disk" else jaxbuf.Device()
    buffer = jaxbuf.Buffer(24, view=jaxbuf.Slices(2), sampler=jaxbuf.Online(None), storage=storage)

    def drain(state, seen, count):
        state, batch = buffer.sample(state, key(), 10)
        return state, lax.dynamic_update_slice(seen, batch.data.ravel(), (count,)), count + 20

    def step(carry):
        t, state, seen, count = carry
        state = lax.cond(
            t % 3 > 0, lambda s: buffer.add(s, t, terminated=False), lambda s: s, state
        )
        return t + 1, *lax.cond(
            buffer.can_sample(state, 10), drain, lambda *x: x, state, seen, count
        )

    @jax.jit
    def run():
        start = jnp.int32(0), buffer.init(0), jnp.zeros(200, np.int32), jnp.int32(0)
        _, state, seen, _ = lax.while_loop(lambda carry: carry[3] < 200, step, start)
        buffer.close(state)
        return seen

    assert run().tolist() == [t for t in range(300) if t % 3]


def test_each_seed_of_a_vmap_has_its_own_buffer():
    buffer = jaxbuf.Buffer(4, view=jaxbuf.Slices(2), sampler=jaxbuf.WithoutReplacement())

    def run(numbers, end):
        state = buffer.extend(buffer.init(0), numbers, terminated=numbers == end)
        return buffer.sample(state, key(), 3)[1].data

    data = jax.jit(jax.vmap(run))(np.arange(12).reshape(2, 6), np.array([3, 99]))
    assert [distinct(x) for x in data] == [[[0, 0], [2, 3], [4, 5]], [[8, 9], [9, 10], [10, 11]]]


def test_without_donation_no_method_changes_an_old_state():
    buffer = jaxbuf.Buffer(8, sampler=jaxbuf.Prioritized(), donate=False)
    state = write(buffer, None, range(8))
    before = draw(buffer, state, 16)
    for changed in (
        write(buffer, state, [8]),
        buffer.add(state, {"number": 8, "reward": 0.0}),
        buffer.update(state, before.index, {"number": np.full(16, 9)}),
        buffer.update_priorities(state, before.index, np.arange(16)),
        buffer.truncate(state),
        buffer.clear(state),
    ):
        assert not same(draw(buffer, changed, 16), before)
        assert same(draw(buffer, state, 16), before)


def same(one, other):
    return jax.tree.all(jax.tree.map(np.array_equal, one, other))


def test_typed_and_legacy_keys_draw_alike():
    buffer = jaxbuf.Buffer(10)
    state = write(buffer, None, range(10))
    assert same(buffer.sample(state, jax.random.key(7), 4096)[1], draw(buffer, state, seed=7))
    batch = buffer.sample(state, jax.random.key(7, impl="rbg"), 4096)[1]
    assert distinct(batch.data["number"]) == list(range(10))
