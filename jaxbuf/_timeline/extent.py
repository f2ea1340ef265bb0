"""Finds how far a row's episode reaches, from the episode numbers in the marks.

Episode numbers wrap, but two rows under `EPISODE_NUMBERS` apart with equal numbers share an
episode. So a search jumps `_JUMP` rows while it can, and then bisects.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._timeline.ring import EPISODE_NUMBERS, EPISODE_SHIFT, Ring, read_marks

_JUMP = EPISODE_NUMBERS // 2


def later_rows(geometry: Geometry, ring: Ring, at: Rows) -> Array:
    """Returns how many rows follow each of `[N]` rows in its episode, or 0 where it is masked."""
    age = _age(geometry, ring, at)
    newer = jnp.maximum(age - 1, 0)
    # A row of the running episode needs no search, since all newer rows are in its episode.
    known = jnp.where(age <= _xla.take(ring.open_rows, at.stream), newer, 0)
    return _search(geometry, ring, at, geometry.forward, known, newer)


def earlier_rows(geometry: Geometry, ring: Ring, at: Rows) -> Array:
    """Returns how many stored rows precede each of `[N]` rows in its episode, or 0 if masked."""
    assert at.mask is not None
    age = _age(geometry, ring, at)
    older = _xla.where_rows(at.mask, _xla.take(ring.size, at.stream) - age)
    known = jnp.clip(_xla.take(ring.open_rows, at.stream) - age, 0, older)
    return _search(geometry, ring, at, geometry.back, known, older)


def clamp(geometry: Geometry, ring: Ring, at: Rows, offset: Array) -> Array:
    """Limits each offset from the rows `at` to the stored rows of that row's episode.

    `at` broadcasts to the shape of `offset`. An offset from a masked row comes back as 0.
    """
    flat = jax.tree.map(jnp.ravel, at)

    def spread(values: Array) -> Array:
        return jnp.broadcast_to(values.reshape(at.slot.shape), offset.shape)

    def raised() -> Array:
        return jnp.maximum(offset, -spread(earlier_rows(geometry, ring, flat)))

    def lowered(offset: Array) -> Array:
        return jnp.minimum(offset, spread(later_rows(geometry, ring, flat)))

    def searching_only_if_needed() -> Array:
        """Callers have often kept their offsets within `remaining`, and a look confirms that."""
        stream, slot, valid = jax.tree.map(spread, flat)
        near = jnp.clip(offset, -_JUMP, _JUMP)
        age = spread(_age(geometry, ring, flat)) - near
        own = spread(read_marks(geometry, ring, flat.stream, flat.slot))
        marks = read_marks(geometry, ring, stream, geometry.moved(slot, near))
        inside = (near == offset) & (age >= 1) & (age <= _xla.take(ring.size, stream))
        inside &= (marks ^ own) >> EPISODE_SHIFT == 0

        def unless_inside(direction: Array, search: Callable[[], Array], found: Array) -> Array:
            needless = _xla.everywhere(jnp.all(inside | ~valid | ~direction))
            return _xla.switch(needless.astype(np.int32), [search, lambda: found], (inside, found))

        above = unless_inside(offset < 0, raised, offset)
        return _xla.where_rows(valid, unless_inside(offset > 0, lambda: lowered(above), above))

    return _xla.choose(cpu=searching_only_if_needed, accelerator=lambda: lowered(raised()))


def _age(geometry: Geometry, ring: Ring, at: Rows) -> Array:
    assert at.mask is not None
    return _xla.where_rows(at.mask, geometry.age(_xla.take(ring.cursor, at.stream), at.slot))


def _search(
    geometry: Geometry,
    ring: Ring,
    at: Rows,
    move: Callable[[Array, Array], Array],
    known: Array,
    stored: Array,
) -> Array:
    """Returns for each row the greatest distance that `move` can go within its episode.

    That distance is at least `known`, and at most `stored`.
    """
    marks_at = functools.partial(read_marks, geometry, ring, at.stream[:, None])
    own = marks_at(at.slot[:, None])

    def same(distance: Array) -> Array:
        """Returns whether the rows at `[N, K]` distances exist and have the same episode number."""
        marks = marks_at(move(at.slot[:, None], distance))
        return (distance <= stored[:, None]) & ((marks ^ own) >> EPISODE_SHIFT == 0)

    def moved(found: Array, step: Array | int) -> Array:
        """Adds `step` to each distance `found`, where that stays within the episode."""
        further = found + jnp.minimum(step, stored - found + 1)
        return jnp.where(same(further[:, None])[:, 0], further, found)

    def jump_while_possible() -> Array:
        return lax.while_loop(
            lambda pair: jnp.any(pair[0] != pair[1]),
            lambda pair: (pair[1], moved(pair[1], _JUMP)),
            (known, moved(known, _JUMP)),
        )[0]

    def try_all_jumps() -> Array:
        jumps = _xla.iota((geometry.rows - 1) // _JUMP)[None] * _JUMP
        stop = jnp.where(same(jumps + _JUMP), jumps.shape[1] * _JUMP, jumps)
        return jnp.maximum(known, stop.min(axis=1))

    found = known
    if geometry.rows > _JUMP:
        found = _xla.choose(cpu=jump_while_possible, accelerator=try_all_jumps)
    steps = 1 << np.arange((min(geometry.rows, _JUMP) - 1).bit_length(), dtype=np.int32)[::-1]
    return _xla.scan(lambda found, step: (moved(found, step), None), found, jnp.asarray(steps))[0]
