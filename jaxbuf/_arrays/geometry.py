"""Where a stream's rows lie in a flat array.

A row's *slot* is its place in its stream's ring. Its *age* counts back from the stream's cursor, so
the newest row has age 1.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class Geometry:
    """There are `streams` rings of `rows` rows each, in one flat array."""

    streams: int
    rows: int
    time_major: bool = True
    """Whether the streams of one slot lie side by side in memory, which suits `add`.

    Otherwise the slots of one stream do, which suits reading slices.
    """

    @property
    def capacity(self) -> int:
        return self.streams * self.rows

    def address(self, stream: Array, slot: Array) -> Array:
        """Returns a row's place in the flat array."""
        return slot * self.streams + stream if self.time_major else stream * self.rows + slot

    def forward(self, slot: Array, by: Array | int) -> Array:
        """Returns the slot that is `by` rows later, for `by` from 0 to `rows`."""
        return self.back(slot, self.rows - by)

    def back(self, slot: Array, by: Array | int) -> Array:
        """Returns the slot that is `by` rows earlier, for `by` from 0 to `rows`."""
        moved = slot - by
        return jnp.where(moved < 0, moved + self.rows, moved)

    def moved(self, slot: Array, by: Array) -> Array:
        """Returns the slot that is `by` rows later, for `by` from `-rows` to `rows`."""
        return self.back(slot, jnp.where(by < 0, -by, self.rows - by))

    def age(self, cursor: Array, slot: Array) -> Array:
        """Returns the age of the row in a slot, from 1 to `rows`."""
        return self.back(cursor, slot + 1) + 1


class Rows(NamedTuple):
    """Names some rows, by arrays of one shape. Those that `mask` excludes are not touched."""

    stream: Array
    slot: Array
    mask: Array | None = None


class RowRequest(NamedTuple):
    """Asks a storage for some leaves, named by their position, at `[N, L]` rows."""

    leaves: tuple[int, ...]
    rows: Rows
    picks: tuple[Array, ...] = ()
    """If the rows are frames, the picks of each array of stacks to build. See `frames.py`."""
    axes: tuple[int, ...] = ()
    """If there are `picks`, where the axis of frames goes among each leaf's own axes."""
    consecutive: bool = True
    """Whether the L rows of each item follow each other in their stream."""

    def axis(self, leaf: int) -> int:
        return self.axes[self.leaves.index(leaf)]
