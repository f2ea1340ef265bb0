"""A sum tree, for drawing rows in proportion to their masses. Each node has 16 children.

A parent is always recomputed from its children, in a fixed order of additions, so the tree is a
function of its leaves alone: it cannot drift, and a restored one is identical. No matrix product
is involved, which some hardware would round to bfloat16 or TF32.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.entries import PerRow
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._xla import tiles
from jaxbuf._xla.order import ordered_read, wait_for
from jaxbuf._xla.seed import Seed

FAN = 16
_TILE = 1024
_SMALL = 4096
"""Levels are stored up to the first of at most this size.

Summing that level at each draw costs less than keeping the levels above it up to date.
"""

Levels = tuple[Array, ...]
"""The stored levels, leaves first. Each is flat, with a multiple of `FAN` nodes."""


@struct.dataclass
class SumTree:
    """Holds a float32 mass for each row, and draws rows in proportion to it.

    A row can get its priority before an item starts there. Its mass then *waits* in the leaf as a
    negative number, and counts as 0 until the row is admitted as a start.
    """

    levels: Levels
    streams: int = struct.field(pytree_node=False)

    @property
    def values(self) -> Array:
        return self.levels[0]

    def set(self, rows: Rows, mass: Array) -> "SumTree":
        """Sets the masses of some distinct `[N, streams]` rows."""
        leaf = rows.slot * self.streams + rows.stream
        leaves = _xla.put(self.values, leaf, jnp.broadcast_to(mass, leaf.shape), rows.mask)
        return self._refreshed(leaves, leaf)

    def admit(self, written: list[tuple[Rows, Any]], admitted: Rows, usual: Array) -> "SumTree":
        """Takes the mass away from the `written` rows, and then gives one to the `admitted` rows.

        Each group of written rows comes with the masses that are to wait in them, or with 0. An
        admitted row gets the mass that waits in it, and otherwise the `usual` one. No waiting mass
        may exceed the `usual` one.
        """
        leaves = self.values
        changed = []
        for rows, waiting in written:
            leaf = rows.slot * self.streams + rows.stream
            changed.append(leaf)
            negated = 0 - jnp.full(leaf.shape, waiting, np.float32)
            leaves = _xla.put(leaves, leaf, negated, rows.mask)
        leaf = admitted.slot * self.streams + admitted.stream
        changed.append(leaf)
        # Inside a conditional, a read between the writes would make XLA copy the leaves. So two
        # scatters do without one: the first sets each leaf to its waiting mass or to infinity, and
        # the second lowers that infinity to the usual mass.
        usual = jnp.broadcast_to(usual, leaf.shape)
        for scatter in (_scatter_woken, lax.scatter_min):
            leaves = _xla.put(leaves, leaf, usual, admitted.mask, scatter=scatter)
        return self._refreshed(leaves, jnp.concatenate(changed))

    def replace_masses(self, rows: Rows, mass: Array) -> tuple["SumTree", Array]:
        """Sets the masses of those of `[N]` rows that have a mass, and returns which rows did.

        A row that is named twice gets the larger mass.
        """
        leaf = rows.slot * self.streams + rows.stream
        mask = jnp.asarray(rows.mask)
        held = ordered_read(lambda: (_xla.take(self.values, leaf) > 0) & mask)
        leaves = _xla.put(self.levels[0], leaf, jnp.zeros_like(mass), held, unique=False)
        leaves = _xla.put(leaves, leaf, mass, held, unique=False, scatter=lax.scatter_max)
        return self._refreshed(leaves, leaf), held

    def draw(self, stratum: Array, strata: Array, seed: Seed) -> tuple[Rows, Array, Array]:
        """Draws a row from part number `stratum` of `strata` equal parts of the total mass.

        It returns the rows, their masses and the total. A mass is 0 only if the tree is empty.
        """
        parts = [x.reshape(-1).astype(np.float32) for x in (stratum, strata)]
        leaf, mass, total = ordered_read(lambda: descend(self.levels, parts[0], parts[1], seed))
        leaf = leaf.reshape(stratum.shape)
        mass = mass.reshape(stratum.shape)
        slot = _xla.quotient(leaf, self.streams)
        return Rows(leaf - slot * self.streams, slot), mass, total

    def _refreshed(self, leaves: Array, changed: Array) -> "SumTree":
        """Returns the tree over new `leaves`, which differ from the old at most at `changed`."""
        fresh = [leaves]
        node = jnp.clip(changed.reshape(-1), 0, len(leaves) - 1)
        for level in self.levels[1:]:
            node >>= 4
            sums = _sums(_children(fresh[-1], node))
            fresh.append(_xla.put(level, node, sums, unique=False))  # Repeats carry equal values.
        wait_for(fresh[-1])  # Every read above feeds the last level.
        return SumTree(tuple(fresh), self.streams)


@dataclasses.dataclass(frozen=True)
class Masses(PerRow):
    """Declares a `SumTree`, whose masses begin as 0."""

    dtype: Any = np.float32

    def empty(self, geometry: Geometry) -> SumTree:
        levels = (jnp.zeros(size, np.float32) for size in _sizes(geometry.capacity))
        return SumTree(tuple(levels), geometry.streams)

    def holding(self, values: Any, streams: int) -> SumTree:
        levels: list[Any] = []
        for size in _sizes(len(values)):
            if levels:  # Summing in parts bounds the memory.
                parts = np.array_split(levels[-1].reshape(-1, FAN), len(levels[-1]) // 2**20 + 1)
                values = np.concatenate([_sums(x) for x in parts])[:size]
            levels.append(np.pad(values, (0, size - len(values))) if size > len(values) else values)
        return SumTree(tuple(levels), streams)


def _scatter_woken(leaves: Array, at: Array, like: Array, axes: Any, **options: Any) -> Array:
    """Turns some leaves into the masses that wait in them, or else into infinity."""
    return lax.scatter_apply(leaves, at, _woken, axes, update_shape=like.shape, **options)


def _woken(leaf: Array) -> Array:
    return jnp.where(leaf < 0, -leaf, np.float32(np.inf))


def _sizes(leaves: int) -> list[int]:
    """Returns the size of each stored level. All but the last are multiples of a TPU's tile."""
    if leaves <= _SMALL:
        return [-(-leaves // FAN) * FAN]
    return [-(-leaves // _TILE) * _TILE, *_sizes(-(-leaves // FAN))]


def _children(level: Array, parent: Array) -> Array:
    """Returns the `[N, FAN]` children that some parents have in a level."""
    if _xla.tiled():
        return tiles.take_rows(level.reshape(-1, tiles.LINE), parent, FAN)
    return _xla.take(level.reshape(-1, FAN), parent)


def _sums(children: Any) -> Any:
    """Returns the sums of `[N, FAN]` children, in JAX or NumPy."""
    children = children.clip(min=0)
    while children.shape[1] > 1:
        half = children.shape[1] // 2
        children = children[:, :half] + children[:, half:]
    return children[:, 0]


def descend(
    levels: Levels, stratum: Array, strata: Array, seed: Seed
) -> tuple[Array, Array, Array]:
    """Walks down the tree for `SumTree.draw`, and returns leaves, their masses and the total.

    `stratum` and `strata` are `[N]` float32s. One random float32 could reach only 2^24 different
    leaves. So each stratum's interval goes down the tree instead, and each stored level draws a
    fresh point in what is left of that interval.
    """
    heap = _heap(levels[-1] if levels[1:] else jnp.maximum(levels[0], 0))
    total = heap[1]
    low, high = stratum / strata * total, (stratum + 1) / strata * total
    node, begin = _search_heap(heap, _point(low, high, seed.uniform(low.shape)))
    mass = _xla.take(levels[-1], node)
    for depth, level in enumerate(reversed(levels[:-1]), 1):
        # An interval that reaches the node's end must do so however its children's sum rounds.
        high = jnp.where(high >= begin + mass, jnp.inf, high - begin)
        low = jnp.maximum(low - begin, 0)
        if _xla.tiled():
            children = _children(level, node).T
        else:
            families = level.reshape(-1, FAN)
            children = _xla.take_transposed(families, _xla.prefetch(families, node))
        if level is levels[0]:
            children = jnp.maximum(children, 0)
        # Summed one by one, a child with no mass begins exactly where the next one does.
        end, begins = _xla.scan(lambda at, mass: (at + mass, at), jnp.zeros_like(mass), children)
        point = _point(low, jnp.minimum(high, end), seed.uniform(low.shape, depth))
        child = _xla.total(begins[1:] <= point[None], 0)
        begin = _xla.take(begins.reshape(-1), child * len(node) + _xla.iota(len(node)))
        node = node * FAN + child
        mass = _xla.take(level, node)
    return node, mass, total


def _point(low: Array, high: Array, fraction: Array) -> Array:
    """Returns the point at `fraction` from `low` to `high`, kept below `high` and not negative."""
    return jnp.maximum(jnp.minimum(low + fraction * (high - low), high * (1 - 2.0**-24)), 0)


def _heap(level: Array) -> Array:
    """Builds a binary tree over `level`. The root is at 1, and n has children 2n and 2n + 1."""
    rows = [jnp.pad(level, (0, (1 << (len(level) - 1).bit_length()) - len(level)))]
    while len(rows[-1]) > 1:
        last = rows[-1]
        rows.append(
            lax.slice(last, (0,), last.shape, (2,)) + lax.slice(last, (1,), last.shape, (2,))
        )
    return jnp.concatenate([rows[-1], *reversed(rows)])


def _search_heap(heap: Array, point: Array) -> tuple[Array, Array]:
    """Finds the bottom node whose mass covers each point, and the total mass before that node."""

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        node, begin = carry
        middle = begin + _xla.take(heap, 2 * node)
        right = (point >= middle) & (_xla.take(heap, 2 * node + 1) > 0)
        return (2 * node + right.astype(np.int32), jnp.where(right, middle, begin)), None

    root = (jnp.ones_like(point, np.int32), jnp.zeros_like(point))
    (node, begin), _ = _xla.scan(step, root, length=len(heap).bit_length() - 2)
    return node - len(heap) // 2, begin
