"""How a sampler declares its state: as named entries that are per shard, per stream or per row.

Creating, clearing, saving, checking and resharding the state all follow from the declaration. An
entry's name is also its name in a checkpoint.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._xla.order import after_reads, ordered_read


@dataclasses.dataclass(frozen=True)
class PerStream:
    """Declares one number for each stream, which begins as 0."""

    dtype: Any = np.int32
    within: tuple[float, float] | None = None
    """The range outside which a checkpoint counts as damaged. By default it is the dtype's."""

    def empty(self, geometry: Geometry) -> Array:
        return jnp.zeros(geometry.streams, self.dtype)


@dataclasses.dataclass(frozen=True)
class PerShard:
    """Declares one small array for all the streams of a shard together."""

    dtype: Any = np.int32
    within: tuple[float, float] | None = None
    shape: tuple[int, ...] = ()
    """The shape of one shard's array."""
    initial: Callable[[], Any] = int
    """Returns the value with which the array is filled at first. By default that is 0."""
    resharded: Literal["reset", "sum", "same"] = "reset"
    """What happens when a checkpoint is restored onto another number of shards.

    With "reset" the entry begins afresh. With "sum" the first shard gets the sum over all saved
    shards. With "same" every shard gets the value on which the saved shards all agreed.
    """

    def empty(self, geometry: Geometry) -> Array:
        return jnp.full((1, *self.shape), self.initial(), self.dtype)


@struct.dataclass
class RowValues:
    """One number for each row. It stays until it is set again, also if the row is overwritten."""

    values: Array
    streams: int = struct.field(pytree_node=False)

    def get(self, stream: Array, slot: Array) -> Array:
        """Returns the numbers of some rows."""
        return ordered_read(lambda: _xla.take(self.values, slot * self.streams + stream))

    def set(self, rows: Rows, values: Array) -> "RowValues":
        """Replaces the numbers of some distinct rows."""
        address = rows.slot * self.streams + rows.stream
        values = jnp.broadcast_to(values, address.shape).astype(self.values.dtype)
        return RowValues(_xla.put(self.values, address, values, rows.mask), self.streams)


@dataclasses.dataclass(frozen=True)
class PerRow:
    """Declares `RowValues`, which begin as 0."""

    dtype: Any = np.int32

    def empty(self, geometry: Geometry) -> Any:
        return RowValues(jnp.zeros(geometry.capacity, self.dtype), geometry.streams)

    def holding(self, values: Any, streams: int) -> Any:
        """Wraps saved values in this entry's container.

        `values` is a flat NumPy array, in which the row of a slot and a stream is at
        `slot * streams + stream`.
        """
        return RowValues(values, streams)


Entries = dict[str, PerStream | PerShard | PerRow]


def cleared(entries: Entries, geometry: Geometry, state: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries' initial values. The large `PerRow` ones are zeroed in place."""

    def zeroed(array: Array) -> Array:
        # The condition is always false, but it makes the write wait for the earlier reads.
        return jnp.where(after_reads(jnp.int32(0)) < 0, array, jnp.zeros_like(array))

    return {
        name: jax.tree.map(zeroed, state[name]) if isinstance(x, PerRow) else x.empty(geometry)
        for name, x in entries.items()
    }


def shown(entries: Entries, state: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries as a sampler sees them, without the `PerShard` ones' axis of shards."""
    return {name: x[0] if isinstance(entries[name], PerShard) else x for name, x in state.items()}


def stored(entries: Entries, state: dict[str, Any]) -> dict[str, Any]:
    """Undoes `shown` for the entries in `state`, so that they can go back into the state."""
    return {k: x[None] if isinstance(entries[k], PerShard) else x for k, x in state.items()}
