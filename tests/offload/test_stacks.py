"""`Host` and `Disk` build frame stacks themselves, and those equal `Device`'s on any axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf import Stack
from tests.support.disk_rig import WORK, assert_same
from tests.support.frames import game

COUNT = 150
SHAPES = {"grey": (20, 15), "colour": (4, 5, 3), "wide": (3, 2), "half": (7,), "flag": (5,)}


def steps(seed=0):
    def leaf(name, dtype):
        values = game(COUNT, int(np.prod(SHAPES[name])), seed) + np.arange(COUNT)[:, None] // 50
        return values.reshape(COUNT, *SHAPES[name]).astype(dtype)

    return {
        "grey": leaf("grey", np.uint8),
        "colour": leaf("colour", np.uint8),
        "wide": leaf("wide", np.complex64),
        "half": leaf("half", jnp.bfloat16),
        "flag": leaf("flag", np.uint8) % 2 == 0,
        "reward": np.arange(COUNT, dtype=np.float32),
    }


def stacks(axis, fill):
    depths = {"grey": 4, "colour": 2, "wide": 3, "half": 5, "flag": 3}
    return {
        name: Stack(depth, axis=min(axis, len(SHAPES[name])), fill=fill)
        for name, depth in depths.items()
    }


VIEWS = {
    "first": jaxbuf.Transitions(3, gamma=0.5, stack=stacks(0, "zeros")),
    "middle": jaxbuf.Slices(3, stack=stacks(1, "first")),
    "before_last": jaxbuf.Steps(stack=stacks(2, "zeros")),
    "last": jaxbuf.Transitions(1, gamma=0.5, stack=stacks(-1, "first")),
}
STORAGES = {
    "raw": jaxbuf.Host(device_steps=16, resident="wide"),
    "packed": jaxbuf.Disk(WORK, device_steps=16, compress=True),
}


def batch_from(buffer, data):
    state = buffer.init(jax.tree.map(lambda x: x[0], data))
    state = buffer.extend(state, data, terminated=np.arange(COUNT) % 11 == 10)
    state, batch = buffer.sample(state, jax.random.key(0), 200)
    return state, batch


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.quick_cases("native-last-packed", "native-middle-raw", "portable-last-raw")
def test_stacks_equal_the_devices(view, storage, path):
    found = []
    for where in (jaxbuf.Device(), STORAGES[storage]):
        buffer = jaxbuf.Buffer(128, view=VIEWS[view], storage=where)
        state, batch = batch_from(buffer, steps())
        found.append(jax.device_get(batch))
        buffer.close(state)
    assert found[0].mask.all()
    assert_same(*found)


@pytest.mark.full
def test_stacks_in_lanes_equal_the_devices(path):
    lanes = jax.tree.map(lambda *x: np.stack(x), steps(0), steps(1))
    found = []
    for where in (jaxbuf.Device(), STORAGES["packed"]):
        buffer = jaxbuf.Buffer(128, view=VIEWS["last"], storage=where)
        state, batch = jax.jit(jax.vmap(lambda x, buffer=buffer: batch_from(buffer, x)))(lanes)
        found.append(jax.device_get(batch))
        buffer.close(state)
    assert_same(*found)
