"""`take_few` takes another way through long vectors on a CPU, and must give what `take` does."""

import jax
import numpy as np
import pytest

from jaxbuf import _xla

RNG = np.random.default_rng(0)
VECTORS = RNG.integers(0, 2**16, (2, 2**19), np.uint16)
INDICES = RNG.integers(-5, 2**19 + 5, (2, 16, 3), np.int32)


def expected(vector, index):
    return vector[np.clip(index, 0, len(vector) - 1)]


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
def test_in_lanes(axes):
    arguments = [
        x[0] if axis is None else x for x, axis in zip((VECTORS, INDICES), axes, strict=True)
    ]
    found = jax.jit(jax.vmap(_xla.take_few, axes))(*arguments)
    for lane in range(2):
        own = [x if axis is None else x[lane] for x, axis in zip(arguments, axes, strict=True)]
        np.testing.assert_array_equal(found[lane], expected(*own))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_on_shards():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    take = jax.shard_map(_xla.take_few, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    found = jax.jit(take)(VECTORS.reshape(-1), INDICES.reshape(-1, 3))
    np.testing.assert_array_equal(found, np.concatenate([*map(expected, VECTORS, INDICES)]))
