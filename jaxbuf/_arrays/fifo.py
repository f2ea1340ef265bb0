"""One first-in, first-out queue of int32s per stream."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, WrittenStreams
from jaxbuf._xla.order import ordered_read


@struct.dataclass
class Fifo:
    """Each stream's queue has room for one value per row. A value's rank is 0 for the oldest."""

    head: Array
    """`[streams]`: the place of each queue's oldest value, in a ring of its own."""
    count: Array
    """`[streams]`: how many values each queue holds."""
    entries: Array
    """The values of all queues. Saved states fix this name; these are not a sampler's entries."""

    @classmethod
    def empty(cls, geometry: Geometry) -> "Fifo":
        zero = jnp.zeros(geometry.streams, np.int32)
        return cls(zero, zero, jnp.zeros(geometry.capacity, np.int32))

    @property
    def _geometry(self) -> Geometry:
        return Geometry(len(self.head), len(self.entries) // len(self.head))

    def at(self, stream: Array, rank: Array) -> Array:
        """Returns the values at some ranks of some streams."""
        place = self._geometry.forward(_xla.take(self.head, stream), rank)
        address = self._geometry.address(stream, place)
        return ordered_read(lambda: _xla.take_few(self.entries, address))

    def oldest(
        self, streams: WrittenStreams, depth: int, wanted: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Returns the `[depth, streams]` oldest values, and which of them exist and are wanted."""

        def read() -> tuple[Array, Array]:
            rank = _xla.iota(min(max(depth, 1), self._geometry.rows))[:, None]
            place = self._geometry.forward(streams.take(self.head)[None], rank)
            address = self._geometry.address(streams.grid(1), place)
            values = _xla.take_few(self.entries, address)
            return values, (rank < streams.take(self.count)[None]) & wanted(values)

        return ordered_read(read)

    def advance(self, streams: WrittenStreams, gone: Array, values: Array, mask: Array) -> "Fifo":
        """Drops each written stream's `gone` oldest values, and appends new ones.

        `values` is `[N, streams]`, and only those where `mask` is true are appended.
        """
        head = self._geometry.forward(streams.take(self.head), gone)
        count = streams.take(self.count) - gone
        head, count = _xla.together((head, count + _xla.total(mask, 0)), streams.take(self.head))
        before = count - _xla.total(mask, 0)
        place = self._geometry.forward(head[None], before[None] + _xla.sum_before(mask))
        address = self._geometry.address(streams.grid(1), place)
        queued = _xla.put(self.entries, address, values, mask)
        return Fifo(streams.put(self.head, head), streams.put(self.count, count), queued)

    def cleared(self) -> "Fifo":
        return Fifo(self.head, jnp.zeros_like(self.count), self.entries)
