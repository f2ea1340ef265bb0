"""With every view and sampler, a restored run draws what the uninterrupted one does."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from tests.support.disk_rig import WORK, assert_same, make

PAIRS = {
    "epoch": (jaxbuf.Slices(3, stride=2, pad=True), jaxbuf.WithoutReplacement()),
    "queue": (jaxbuf.Transitions(2, gamma=0.5), jaxbuf.Online(jaxbuf.Prioritized())),
    "by_episode": (jaxbuf.Slices(2, stack={"obs": 2}), jaxbuf.Uniform(over="episodes")),
    "crossing": (jaxbuf.Slices(4, stride=3, cross_episodes=True), jaxbuf.Online(None)),
    "episodes": (jaxbuf.Episodes(5), jaxbuf.Prioritized()),
    "stacked": (jaxbuf.Steps(stack={"obs": 3}), jaxbuf.Uniform(over="episodes")),
}
STORAGES = {
    "disk": jaxbuf.Disk(WORK, device_steps=32),
    "host": jaxbuf.Host(device_steps=48, resident=["reward"]),
    "device": jaxbuf.Device(),
}
EXAMPLE = {"obs": np.zeros(2, np.int32), "reward": np.float32(0)}


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train(buffer, state, start):
    def iteration(state, time):
        key, obs = jax.random.key(time), time * 8 + jnp.arange(8, dtype=np.int32).reshape(4, 2)
        ends, cuts, moves = jax.random.uniform(key, (3, 4))
        state = buffer.add(
            state,
            {"obs": obs, "reward": moves},
            terminated=ends < 0.15,
            truncated=cuts < 0.1,
            final=None if isinstance(buffer.view, jaxbuf.Steps) else {"obs": -obs},
            mask=moves < np.array([1, 1, 0.6, 0.1], np.float32),
        )
        state, batch = buffer.sample(state, key, 2)
        state = buffer.update_priorities(state, batch.index, 5 * ends[:2])
        return state, (batch, buffer.num_items(state))

    return jax.lax.scan(iteration, state, start + jnp.arange(23, dtype=np.int32))


def resumes(pair, storages, folder):
    """Saves and restores after every stretch, on each of `storages` in turn."""
    view, sampler = PAIRS[pair]
    first = buffer = make(STORAGES["disk"], capacity=4 * 30, view=view, sampler=sampler)
    unbroken, state = first.init(EXAMPLE), first.init(EXAMPLE)
    for stretch in range(8):
        unbroken, expected = train(first, unbroken, 23 * stretch)
        state, found = train(buffer, state, 23 * stretch)
        assert_same(found, expected)
        assert found[0].mask.any()
        jaxbuf.save(folder / str(stretch), buffer, state)
        buffer.close(state)
        buffer = dataclasses.replace(first, storage=STORAGES[storages[stretch % len(storages)]])
        state = jaxbuf.restore(folder / str(stretch), buffer, EXAMPLE)
    first.close(unbroken)
    buffer.close(state)


@pytest.mark.parametrize(
    "pair", ["epoch", "queue", pytest.param("by_episode", marks=pytest.mark.full)]
)
@pytest.mark.quick_cases("queue")
def test_on_the_same_storage(pair, tmp_path):
    resumes(pair, ["disk"], tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("pair", PAIRS)
def test_across_storages(pair, tmp_path):
    resumes(pair, ["disk", "host", "device"], tmp_path)
