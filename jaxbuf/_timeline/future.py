"""Draws a later row of the same episode: a goal for hindsight relabelling."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._timeline.extent import later_rows
from jaxbuf._timeline.ring import Ring, has_frames
from jaxbuf._xla.seed import Seed


def draw(
    geometry: Geometry, ring: Ring, at: Rows, seed: Seed, gamma: Array | None, lookback: int
) -> tuple[Rows, Array]:
    """Returns one later row for each of `[N]` stored rows, and its probability."""
    assert at.mask is not None
    later = later_rows(geometry, ring, at)
    if gamma is None:
        distance = seed.below(later, later.shape) + 1
        probability = 1 / later.astype(np.float32)
    else:
        distance, probability = _geometric(seed, later, gamma)
    slot = geometry.forward(at.slot, distance)
    mask = at.mask & (later > 0)
    if lookback:  # The item was sampled some time ago, and frames may have been overwritten since.
        mask &= has_frames(geometry, ring, at.stream, slot, lookback)
    return Rows(at.stream, slot, mask), _xla.where_rows(mask, probability)


def _geometric(seed: Seed, later: Array, gamma: Array) -> tuple[Array, Array]:
    """Draws distances from 1 to `later`, with chances in proportion to `gamma ** distance`."""
    rate = jnp.clip(jnp.log(gamma), -80.0, -1e-20)  # The limits stand for gammas of 0 and 1.
    within = -jnp.expm1(rate * later.astype(np.float32))
    skipped = jnp.log1p(-seed.uniform(later.shape) * within) / rate
    skipped = jnp.clip(skipped.astype(np.int32), 0, later - 1)
    return skipped + 1, jnp.exp(rate * skipped.astype(np.float32)) * -jnp.expm1(rate) / within
