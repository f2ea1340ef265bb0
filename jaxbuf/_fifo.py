"""One first-in, first-out queue of int32s per stream."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxbuf import _xla
from jaxbuf._ring import Geometry


@struct.dataclass
class Fifo:
    """Each queue has room for `geometry.rows` entries. Rank 0 is the oldest."""

    head: Array
    count: Array
    entries: Array

    @classmethod
    def empty(cls, geometry: Geometry) -> "Fifo":
        zero = jnp.zeros(geometry.streams, np.int32)
        return cls(zero, zero, jnp.zeros(geometry.capacity, np.int32))

    @classmethod
    def on_host(cls, geometry: Geometry, room: bool) -> "Fifo":
        """Empty queues of NumPy arrays. Without `room` they only count what is pushed."""
        head, count = (np.zeros(geometry.streams, np.int32) for _ in range(2))
        return cls(head, count, np.zeros(geometry.capacity * room, np.int32))  # type: ignore[arg-type]

    def push_on_host(self, streams: slice, where: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Appends in place the `[streams, N]` values that `where` selects. Gives their ranks."""
        count, entries = np.asarray(self.count), np.asarray(self.entries)
        rank = count[streams, None] + where.cumsum(1) - 1
        if len(entries):
            stream = np.arange(streams.start, streams.stop)[:, None]
            entries[(rank * len(count) + stream)[where]] = values[where]
        count[streams] += where.sum(1, dtype=np.int32)
        return rank

    def contents(self, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
        """On the host: the stream and the value of every entry."""
        place = np.arange(geometry.rows, dtype=np.int32) - np.asarray(self.head)[:, None]
        held = place % geometry.rows < np.asarray(self.count)[:, None]
        return np.nonzero(held)[0], np.asarray(self.entries).reshape(geometry.rows, -1).T[held]

    def at(self, geometry: Geometry, stream: Array, rank: Array) -> Array:
        """Some entries. Call it inside a fence."""
        place = geometry.forward(_xla.take(self.head, stream), rank)
        return _xla.take(self.entries, place * geometry.streams + stream)

    def oldest(self, geometry: Geometry, depth: int) -> tuple[Array, Array]:
        """The `[depth, streams]` oldest entries, and which exist. Call it inside a fence."""
        rank = _xla.iota(min(depth, geometry.rows))[:, None]
        place = geometry.forward(self.head[None], rank)
        address = place * geometry.streams + _xla.iota(geometry.streams)[None]
        return _xla.take(self.entries, address), rank < self.count[None]

    def pop(self, geometry: Geometry, count: Array) -> "Fifo":
        """Without each stream's `count` oldest entries."""
        return Fifo(geometry.forward(self.head, count), self.count - count, self.entries)

    def push(self, geometry: Geometry, values: Array, mask: Array) -> "Fifo":
        """With those of the `[N, streams]` values that `mask` selects, in order."""
        place = geometry.forward(self.head[None], self.count[None] + _xla.sum_before(mask))
        address = place * geometry.streams + _xla.iota(geometry.streams)[None]
        entries = _xla.put(self.entries, address, values, mask)
        return Fifo(self.head, self.count + _xla.total(mask, 0), entries)

    def cleared(self) -> "Fifo":
        return Fifo(self.head, jnp.zeros_like(self.count), self.entries)
