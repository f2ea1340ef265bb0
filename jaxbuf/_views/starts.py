"""Keeps track of the rows that can start an item, with no work that grows with the buffer.

`Grid` serves views that ignore episodes: their starts are arithmetic. `Listed` serves the others
with one queue of slots per stream.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxbuf import _ring, _xla
from jaxbuf._fifo import Fifo
from jaxbuf._items import Change, Items, Slots
from jaxbuf._ring import Geometry, Placement, Ring
from jaxbuf._views.base import Episode, View


@dataclasses.dataclass(frozen=True)
class _Starts:
    geometry: Geometry
    view: View

    def _usable(self, ring: Ring) -> tuple[Array, Array]:
        """The greatest age that a start can have with all its frames, and a fence's `done`."""
        lookback, geometry = self.view._lookback, self.geometry
        if not lookback:
            return ring.size, jnp.int32(0)

        def lacking_frames() -> Array:
            position = _xla.iota(lookback)[:, None]
            slot = geometry.forward(geometry.back(ring.cursor, ring.size)[None], position)
            marks = _ring.read_marks(geometry, ring, _xla.iota(geometry.streams)[None], slot)
            return jnp.min(jnp.where(_ring.has(marks, _ring.FIRST), position, lookback), axis=0)

        lacking, done = _xla.fence(lacking_frames, ring.cursor)
        return ring.size - lacking, done


@struct.dataclass
class GridState:
    count: Array
    since: Array
    """Rows written since the newest start became valid. Below 0 before the first one."""


class Grid(_Starts):
    """Every `stride`-th row of a stream is a start once `span` rows exist from it on."""

    def empty(self) -> GridState:
        zero = jnp.zeros(self.geometry.streams, np.int32)
        return GridState(zero, zero + (self.view._stride - self.view._span))

    def cleared(self, state: GridState) -> GridState:
        return _xla.vary(self.empty(), like=state)

    def items(self, state: GridState, ring: Ring) -> Items:
        def slot(stream: Array, rank: Array) -> Array:
            oldest = _xla.take(self._oldest(state, ring), stream)
            return self.geometry.forward(oldest, rank * self.view._stride)

        return Items(state.count, slot, often_level=True)

    def _oldest(self, state: GridState, ring: Ring) -> Array:
        age = self.view._span + state.since + (state.count - 1) * self.view._stride
        return self.geometry.back(ring.cursor, age)

    def advance(
        self, state: GridState, old: Ring, ring: Ring, placed: Placement
    ) -> tuple[GridState, Change, Array]:
        """After the write that took `old` to `ring`. Also returns a fence's `done`."""
        geometry, span, stride = self.geometry, self.view._span, self.view._stride
        usable, done = self._usable(ring)
        since = state.since + placed.count
        arrived = _xla.quotient(jnp.maximum(since, 0), stride)
        since -= arrived * stride
        slack = usable - span - since
        count = jnp.where((slack < 0) | (since < 0), 0, _xla.quotient(slack, stride) + 1)
        gone = state.count - count + arrived
        depth = -(-(placed.limit + self.view._lookback) // stride)

        def admitted() -> Slots:
            later = arrived[None] - 1 - _xla.iota(max(1, -(-placed.limit // stride)))[:, None]
            slot = geometry.back(ring.cursor[None], span + since[None] + later * stride)
            return Slots(slot, (later >= 0) & (later < count[None]))

        def expired() -> Slots:
            rank = _xla.iota(max(1, depth))[:, None]
            slot = geometry.forward(self._oldest(state, old)[None], rank * stride)
            return Slots(slot, rank < jnp.minimum(gone, state.count)[None])

        def opens() -> tuple[Array, Array]:
            def differ() -> Array:
                slot, stream = admitted().slot, _xla.iota(geometry.streams)[None]
                here = _ring.read_marks(geometry, ring, stream, slot)
                before = _ring.read_marks(geometry, ring, stream, geometry.back(slot, stride))
                return (here ^ before) >> _ring.EPISODE_SHIFT != 0

            return _xla.fence(differ, ring.cursor)

        every_row = (span, stride, self.view._lookback) == (1, 1, 0)
        change = Change(count, gone, admitted, None if every_row else expired, opens, depth)
        return GridState(count, since), change, done

    def export(self, state: GridState, ring: Ring) -> tuple[np.ndarray, dict[str, Any]]:
        """On the host: which `[streams, rows]` slots are starts, and what else to save."""
        rows, stride = self.geometry.rows, self.view._stride
        newest = np.asarray(ring.cursor) - self.view._span - np.asarray(state.since)
        back = (newest[:, None] % rows - np.arange(rows, dtype=np.int32)) % rows
        starts = (back % stride == 0) & (back // stride < np.asarray(state.count)[:, None])
        return starts, {"since_start": state.since}

    def load(self, starts: Fifo, saved: dict[str, Any]) -> GridState:
        """On the host: the state with as many starts as were counted."""
        return GridState(starts.count, saved["since_start"])


class Listed(_Starts):
    """The view says how many starts each episode has so far; each new one joins the queue."""

    def empty(self) -> Fifo:
        return Fifo.empty(self.geometry)

    def cleared(self, state: Fifo) -> Fifo:
        return state.cleared()

    def items(self, state: Fifo, ring: Ring) -> Items:
        return Items(state.count, lambda s, r: state.at(self.geometry, s, r), often_level=False)

    def advance(
        self, state: Fifo, old: Ring, ring: Ring, placed: Placement
    ) -> tuple[Fifo, Change, Array]:
        """After the write that took `old` to `ring`. Also returns a fence's `done`."""
        geometry = self.geometry
        usable, done = self._usable(ring)
        depth = placed.limit + self.view._lookback

        def expiring() -> Slots:
            slot, exists = state.oldest(geometry, max(1, depth))
            too_old = geometry.age(old.cursor[None], slot) > (usable - placed.count)[None]
            return Slots(slot, exists & too_old)

        expired, read = _xla.fence(expiring, old.cursor)
        offset, arrived, first = self._arrivals(old, placed)
        age = placed.count[None] - offset
        admitted = Slots(geometry.back(ring.cursor[None], age), arrived & (age <= usable[None]))
        after = state.pop(geometry, _xla.total(expired.mask, 0)).push(geometry, *admitted)
        gone = state.count - after.count + _xla.total(arrived, 0)
        change = Change(after.count, gone, lambda: admitted, lambda: expired,
                        lambda: (first, jnp.int32(0)), depth)  # fmt: skip
        return after, change, done + read

    def _arrivals(self, old: Ring, placed: Placement) -> tuple[Array, Array, Array]:
        """Offsets of the rows that may have become starts, which did, and which are first rows."""
        view, stride = self.view, self.view._stride

        def newest_start(begin: Array, episode: Episode) -> Array:
            return begin + jnp.maximum((view._starts(episode) - 1) * stride, -1)

        def running(rows: Array) -> Episode:
            no = jnp.zeros(rows.shape, bool)
            return Episode(rows, no, no, no)

        # For each step, the newest start that its episode has when this write is over.
        ended = placed.ended
        rows = placed.offset + placed.rows - placed.begin
        finished = Episode(rows, ended, placed.terminated, ended & placed.closes)
        still_open = newest_start(placed.open_begin, running(placed.count - placed.open_begin))
        newest = jnp.where(ended, newest_start(placed.begin, finished), still_open[None])
        newest = newest if len(newest) == 1 else lax.cummin(newest, reverse=True)

        waiting = _xla.iota(max(1, view._waiting(placed.limit)))[:, None]
        position = (view._starts(running(old.open_rows))[None] + waiting) * stride
        offset = position - old.open_rows[None]
        arrived, first = (offset < 0) & (offset <= newest[:1]), position == 0
        if placed.limit >= view._fewest_rows:
            position = placed.offset - placed.begin
            on_grid = _xla.quotient(position, stride) * stride == position
            fresh = (placed.rows > 0) & on_grid & (placed.offset <= newest)
            offset = jnp.concatenate([offset, placed.offset])
            arrived = jnp.concatenate([arrived, fresh])
            first = jnp.concatenate([first, position == 0])
        return offset, arrived, first

    def export(self, state: Fifo, ring: Ring) -> tuple[np.ndarray, dict[str, Any]]:
        """On the host: which `[streams, rows]` slots are starts, and what else to save."""
        starts = np.zeros((self.geometry.streams, self.geometry.rows), bool)
        starts[state.contents(self.geometry)] = True
        return starts, {}

    def load(self, starts: Fifo, saved: dict[str, Any]) -> Fifo:
        """On the host: the state with these slots of starts."""
        return starts
