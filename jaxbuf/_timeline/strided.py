"""The starts of a view that ignores episodes. They follow from arithmetic on the cursors."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._timeline.ring import EPISODE_SHIFT, Placement, Ring, lacking_frames, read_marks
from jaxbuf._timeline.starts import ItemShape, StartsChange, ValidStarts, first_step_with


@struct.dataclass
class StridedState:
    count: Array
    """How many valid starts each stream has."""
    since: Array
    """The rows written since the newest start became valid. It is negative before the first."""


class StridedStarts:
    """Every `stride`-th row of a stream is a start once `span` rows exist from it on."""

    def __init__(self, geometry: Geometry, item: ItemShape) -> None:
        self.geometry = geometry
        self.item = item

    def empty(self) -> StridedState:
        zero = jnp.zeros(self.geometry.streams, np.int32)
        return StridedState(zero, zero + (self.item.stride - self.item.span))

    def cleared(self, state: StridedState) -> StridedState:
        return self.empty()

    def valid(self, state: StridedState, ring: Ring) -> ValidStarts:
        def slot(stream: Array, rank: Array) -> Array:
            oldest = _xla.take(self._oldest(state, ring.cursor), stream)
            return self.geometry.forward(oldest, rank * self.item.stride)

        return ValidStarts(state.count, slot, often_level=True)

    def _oldest(self, state: StridedState, cursor: Array) -> Array:
        """Returns the slot of each stream's oldest valid start."""
        age = self.item.span + state.since + (state.count - 1) * self.item.stride
        return self.geometry.back(cursor, age)

    def advance(
        self, before: StridedState, ring: Ring, placed: Placement
    ) -> tuple[StridedState, StartsChange]:
        """Returns the starts after the write that has led to `ring`, and how they changed."""
        geometry = self.geometry
        lookback = self.item.lookback
        span = self.item.span
        stride = self.item.stride
        streams = placed.streams
        ring = ring.of(streams)
        state = StridedState(streams.take(before.count), streams.take(before.since))
        since = state.since + placed.count
        arrived = _xla.quotient(jnp.maximum(since, 0), stride)
        since -= arrived * stride
        # `slack` is how many rows before the newest start could still be starts themselves.
        slack = placed.size - lacking_frames(geometry, ring, lookback, streams) - span - since
        count = jnp.where((slack < 0) | (since < 0), 0, _xla.quotient(slack, stride) + 1)
        gone = state.count - count + arrived
        depth = -(-(placed.limit + lookback) // stride)  # At most so many starts can have expired.
        stream = streams.grid(1)

        def admitted() -> Rows:
            later = arrived[None] - 1 - _xla.iota(max(1, -(-placed.limit // stride)))[:, None]
            slot = geometry.back(ring.cursor[None], span + since[None] + later * stride)
            return Rows(stream, slot, (later >= 0) & (later < count[None]))

        def expired() -> Rows:
            rank = _xla.iota(max(1, depth))[:, None]
            oldest = self._oldest(state, geometry.back(ring.cursor, placed.count))
            slot = geometry.forward(oldest[None], rank * stride)
            return Rows(stream, slot, rank < jnp.minimum(gone, state.count)[None])

        def new_episode() -> Array:
            slot = admitted().slot
            pair = jnp.stack([slot, geometry.back(slot, stride)])
            here, before = read_marks(geometry, ring, stream[None], pair)
            return (here ^ before) >> EPISODE_SHIFT != 0

        def due() -> Array:
            offset = placed.count[None] - geometry.age(ring.cursor[None], admitted().slot)
            return first_step_with(offset, placed.offset + placed.rows - span)

        every_row = (span, stride, lookback) == (1, 1, 0)
        lost = expired if lookback else None
        after = StridedState(streams.put(before.count, count), streams.put(before.since, since))
        change = StartsChange(
            streams,
            after.count,
            streams.spread(gone),
            admitted,
            lost,
            new_episode,
            due,
            depth,
            at_once=every_row,
        )
        return after, change
