"""A sum tree with 16 children per node.

A parent is always recomputed from its children, in a fixed order of additions, so the tree is a
function of its leaves alone: it cannot drift, and a restored one is identical. No matrix product
is involved, which some hardware would round to bfloat16 or TF32.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._random import Seed

FAN = 16
_SMALL = 4096
"""The levels above one of this size are not stored: summing it costs less than updating them."""

Levels = tuple[Array, ...]
"""The stored levels, leaves first. Each is flat, with a multiple of `FAN` entries."""


def sizes(leaves: int) -> list[int]:
    """The size of each stored level."""
    levels = [-(-leaves // FAN) * FAN]
    while levels[-1] > _SMALL:
        levels.append(-(-levels[-1] // FAN**2) * FAN)
    return levels


def _sums(children: Any) -> Any:
    """The sums of `[N, FAN]` children, in JAX or NumPy."""
    while children.shape[1] > 1:
        half = children.shape[1] // 2
        children = children[:, :half] + children[:, half:]
    return children[:, 0]


def _parents(level: Any, xp: Any = jnp) -> Any:
    sums = _sums(level.reshape(-1, FAN))
    return xp.pad(sums, (0, -len(sums) % FAN))


def build(leaves: np.ndarray) -> tuple[np.ndarray, ...]:
    """On the host: the levels over flat `leaves`."""
    levels = [np.pad(leaves, (0, -len(leaves) % FAN))]
    while len(levels[-1]) > _SMALL:
        levels.append(_parents(levels[-1], np))
    return tuple(levels)


def refresh(levels: Levels, leaves: Array, changed: Array, after: Array) -> tuple[Levels, Array]:
    """The tree with new `leaves`, which differ at most at `changed`; and a fence's `done`."""
    fresh, node = [leaves], jnp.clip(changed.reshape(-1), 0, len(leaves) - 1)
    for level in levels[1:]:
        node >>= 4
        sums = _sums(_xla.take(fresh[-1].reshape(-1, FAN), node))
        fresh.append(_xla.put(level, node, sums, unique=False))  # Repeats carry equal values.
    # Every read above feeds the last level.
    _, done = _xla.fence(lambda: None, after + (fresh[-1][0] < 0).astype(np.int32))
    return tuple(fresh), done


def descend(
    levels: Levels, stratum: Array, strata: Array, seed: Seed
) -> tuple[Array, Array, Array]:
    """One leaf from each `stratum` of `strata` equal parts of the mass, all `[N]` float32.

    Returns the leaves, their masses and the total mass. A leaf with no mass is never chosen
    unless the tree is empty.

    One float32 target could reach only 2^24 leaves. So the stratum's interval goes down the tree
    instead, and each level draws a fresh point in what is left of it.
    """
    path = list(levels)
    while len(path[-1]) > FAN:
        path.append(_parents(path[-1]))
    total = _sums(path[-1][None])[0]
    low, high = stratum / strata * total, (stratum + 1) / strata * total
    node = jnp.zeros(stratum.shape, np.int32)
    for depth, level in enumerate(reversed(path)):
        children = _xla.take(level.reshape(-1, FAN), node)
        child, mass, low, high = _choose(children, low, high, seed.uniform(node.shape, depth))
        node = node * FAN + child
    return node, mass, total


def _choose(children: Array, low: Array, high: Array, u: Array) -> tuple[Array, ...]:
    """The child at the point `u` of `[low, high)`, its mass, and the interval within it."""
    high = jnp.minimum(high, _sums(children))
    point = low + u * (high - low)

    def consider(best: tuple[Array, ...], column: tuple[Array, Array]) -> tuple[Any, None]:
        (begin, child, child_begin, child_mass), (index, mass) = best, column
        # The last child with mass that begins at or before the point and inside the interval.
        better = (mass > 0) & (((begin <= point) & (begin < high)) | (begin == 0))
        return (
            begin + mass,
            jnp.where(better, index, child),
            jnp.where(better, begin, child_begin),
            jnp.where(better, mass, child_mass),
        ), None

    zero = jnp.zeros_like(point)
    start = (zero, zero.astype(np.int32), zero, zero)
    (_, child, begin, mass), _ = lax.scan(consider, start, (_xla.iota(FAN), children.T))
    # An interval that reaches the child's end must do so however the child's own sum rounds.
    high = jnp.where(high >= begin + mass, jnp.inf, high - begin)
    return child, mass, jnp.maximum(low - begin, 0), high
