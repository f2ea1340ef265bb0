"""Where a stream's rows lie in a flat array.

A row's *slot* is its place in its stream's ring. Its *age* counts back from the stream's cursor, so
the newest row has age 1.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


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


@dataclasses.dataclass(frozen=True)
class WrittenStreams:
    """Says which of a shard's streams a write is for, so that it does no work for the others.

    The write's own arrays have one column for each of these streams, while the state has one value
    for each stream of the shard. `take` and `put` convert between the two. For a write to all
    streams they do nothing.
    """

    total: int
    numbers: Array | None = None
    """Distinct streams, or None for all. One that is out of range belongs to another shard. It
    looks empty, and its steps must be masked."""

    def grid(self, length: int) -> Array:
        """Returns the stream of each element of a `[length, streams]` array of the write."""
        if self.numbers is None:
            return lax.broadcasted_iota(np.int32, (length, self.total), 1)
        return jnp.broadcast_to(self.numbers[None], (length, len(self.numbers)))

    def take(self, values: Array) -> Array:
        """Returns the written streams' values, out of those of all streams."""
        if self.numbers is None:
            return values
        return values.at[self.numbers].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def put(self, values: Array, written: Array) -> Array:
        """Returns the `values` of all streams, with those of the written ones replaced."""
        if self.numbers is None:
            return written
        places = values.at[self.numbers]
        return places.set(written, mode="drop", unique_indices=True, wrap_negative_indices=False)

    def spread(self, written: Array) -> Array:
        """Returns the written streams' values among zeros for the other streams."""
        return self.put(jnp.zeros(self.total, written.dtype), written)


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
