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


def build(leaves: np.ndarray) -> tuple[np.ndarray, ...]:
    """On the host: the levels over flat `leaves`."""
    levels = [np.pad(leaves, (0, -len(leaves) % FAN)) if len(leaves) % FAN else leaves]
    while len(levels[-1]) > _SMALL:
        families = levels[-1].reshape(-1, FAN)
        sums = np.concatenate(
            [_sums(x) for x in np.array_split(families, len(families) // 2**16 + 1)]
        )
        levels.append(np.pad(sums, (0, -len(sums) % FAN)))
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
    instead, and each stored level draws a fresh point in what is left of it.
    """
    heap = _heap(levels[-1])
    total = heap[1]
    low, high = stratum / strata * total, (stratum + 1) / strata * total
    node, begin = _search_heap(heap, _point(low, high, seed.uniform(low.shape)))
    mass = _xla.take(levels[-1], node)
    for depth, level in enumerate(reversed(levels[:-1]), 1):
        # An interval that reaches the node's end must do so however its children's sum rounds.
        high = jnp.where(high >= begin + mass, jnp.inf, high - begin)
        low = jnp.maximum(low - begin, 0)
        families = level.reshape(-1, FAN)
        children = _xla.take_transposed(families, _xla.prefetch(families, node))
        # Summed one by one, a child with no mass begins exactly where the next one does.
        end, begins = lax.scan(lambda at, mass: (at + mass, at), jnp.zeros_like(mass), children)
        point = _point(low, jnp.minimum(high, end), seed.uniform(low.shape, depth))
        child = _xla.total(begins[1:] <= point[None], 0)
        begin = _xla.take(begins.reshape(-1), child * len(node) + _xla.iota(len(node)))
        node = node * FAN + child
        mass = _xla.take(level, node)
    return node, mass, total


def _point(low: Array, high: Array, fraction: Array) -> Array:
    """A point from `low` on that is below `high` even after rounding, and not negative."""
    return jnp.maximum(jnp.minimum(low + fraction * (high - low), high * (1 - 2.0**-24)), 0)


def _heap(level: Array) -> Array:
    """The binary tree over `level`: the root is at 1, and node n has children 2n and 2n + 1."""
    rows = [jnp.pad(level, (0, (1 << (len(level) - 1).bit_length()) - len(level)))]
    while len(rows[-1]) > 1:
        last = rows[-1]
        rows.append(
            lax.slice(last, (0,), last.shape, (2,)) + lax.slice(last, (1,), last.shape, (2,))
        )
    return jnp.concatenate([rows[-1], *reversed(rows)])


def _search_heap(heap: Array, point: Array) -> tuple[Array, Array]:
    """The bottom node with mass at each point, and the mass before it."""

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        node, begin = carry
        middle = begin + _xla.take(heap, 2 * node)
        right = (point >= middle) & (_xla.take(heap, 2 * node + 1) > 0)
        return (2 * node + right.astype(np.int32), jnp.where(right, middle, begin)), None

    root = _xla.vary((jnp.ones(point.shape, np.int32), jnp.zeros_like(point)), like=point)
    (node, begin), _ = lax.scan(step, root, length=len(heap).bit_length() - 2)
    return node - len(heap) // 2, begin
