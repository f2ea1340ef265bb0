"""Draws a later row of the same episode: a goal for hindsight relabelling."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._timeline.ring import EPISODE_NUMBERS, EPISODE_SHIFT, Ring, has_frames, read_marks
from jaxbuf._xla.seed import Seed

_JUMP = EPISODE_NUMBERS // 2


def draw(
    geometry: Geometry, ring: Ring, at: Rows, seed: Seed, gamma: Array | None, lookback: int
) -> tuple[Rows, Array]:
    """Returns one later row for each of `[N]` stored rows, and its probability."""
    assert at.mask is not None
    later = _later_rows(geometry, ring, at)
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


def _later_rows(geometry: Geometry, ring: Ring, at: Rows) -> Array:
    """Returns how many rows follow each one in its episode.

    Episode numbers wrap, but two rows under `EPISODE_NUMBERS` apart with equal numbers share an
    episode. So the search jumps `_JUMP` rows while it can, and then bisects.
    """
    assert at.mask is not None
    age = _xla.where_rows(at.mask, geometry.age(_xla.take(ring.cursor, at.stream), at.slot))
    newer = jnp.maximum(age - 1, 0)
    own = read_marks(geometry, ring, at.stream, at.slot)

    def same(distance: Array) -> Array:
        """Returns whether the rows at `[N, K]` distances exist and have the same episode number."""
        slot = geometry.forward(at.slot[:, None], distance)
        marks = read_marks(geometry, ring, at.stream[:, None], slot)
        return (distance <= newer[:, None]) & ((marks ^ own[:, None]) >> EPISODE_SHIFT == 0)

    def moved(found: Array, step: Array | int) -> Array:
        """Adds `step` to each distance `found`, where that stays within the episode."""
        further = found + jnp.minimum(step, newer - found + 1)
        return jnp.where(same(further[:, None])[:, 0], further, found)

    # A row of the running episode needs no search, since all newer rows are in its episode.
    found = jnp.where(age <= _xla.take(ring.open_rows, at.stream), newer, 0)

    def jump_while_possible() -> Array:
        return lax.while_loop(
            lambda pair: jnp.any(pair[0] != pair[1]),
            lambda pair: (pair[1], moved(pair[1], _JUMP)),
            (found, moved(found, _JUMP)),
        )[0]

    def try_all_jumps() -> Array:
        jumps = _xla.iota((geometry.rows - 1) // _JUMP)[None] * _JUMP
        stop = jnp.where(same(jumps + _JUMP), jumps.shape[1] * _JUMP, jumps)
        return jnp.maximum(found, stop.min(axis=1))

    if geometry.rows > _JUMP:
        found = _xla.choose(cpu=jump_while_possible, accelerator=try_all_jumps)
    steps = 1 << np.arange((min(geometry.rows, _JUMP) - 1).bit_length(), dtype=np.int32)[::-1]
    return _xla.scan(lambda found, step: (moved(found, step), None), found, jnp.asarray(steps))[0]


def _geometric(seed: Seed, later: Array, gamma: Array) -> tuple[Array, Array]:
    """Draws distances from 1 to `later`, with chances in proportion to `gamma ** distance`."""
    rate = jnp.clip(jnp.log(gamma), -80.0, -1e-20)  # The limits stand for gammas of 0 and 1.
    within = -jnp.expm1(rate * later.astype(np.float32))
    skipped = jnp.log1p(-seed.uniform(later.shape) * within) / rate
    skipped = jnp.clip(skipped.astype(np.int32), 0, later - 1)
    return skipped + 1, jnp.exp(rate * skipped.astype(np.float32)) * -jnp.expm1(rate) / within
