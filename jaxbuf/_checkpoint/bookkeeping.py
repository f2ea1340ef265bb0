"""Turns one shard's cursors, marks, starts and sampler into arrays free of any layout, and back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxbuf import _interrupts, _ring
from jaxbuf._checkpoint.format import START, tiles
from jaxbuf._engine import Engine
from jaxbuf._fifo import Fifo
from jaxbuf._ring import Geometry, Ring
from jaxbuf._samplers.base import Saved
from jaxbuf._state import Parts

_FLAGS = (1 << _ring.EPISODE_SHIFT) - 1


class Bookkeeping(NamedTuple):
    """Everything of a shard but its steps."""

    rows: list[dict[str, np.ndarray]]
    """For one run of streams after the other: `[streams, longest stream]`, oldest row first, and 0
    past a stream's size."""
    streams: dict[str, np.ndarray]
    shard: dict[str, Any]


def _slots(geometry: Geometry, ring: Ring, streams: slice, rows: slice) -> tuple[np.ndarray, ...]:
    """The slots of some streams' rows, counted from the oldest, and which of those exist."""
    row, size = np.arange(rows.start, rows.stop), np.asarray(ring.size)[streams, None]
    return (np.asarray(ring.cursor)[streams, None] - size + row) % geometry.rows, row < size


def _by_stream(geometry: Geometry, flat: np.ndarray) -> np.ndarray:
    """A `[streams, rows]` view."""
    if geometry.time_major:
        return flat.reshape(geometry.rows, geometry.streams).T
    return flat.reshape(geometry.streams, geometry.rows)


def export(engine: Engine, parts: Parts) -> Bookkeeping:
    """From a shard's state as NumPy arrays."""
    geometry, ring = engine.geometry, parts.ring
    starts, progress = engine.starts.export(parts.starts, ring)
    saved = engine.sampler._export(engine.context, parts.sampler)
    flags = (_by_stream(geometry, np.asarray(ring.marks)) & _FLAGS).astype(np.uint8)
    flags[starts] |= START
    by_slot, shape = {"flags": flags} | saved.rows, (geometry.streams, int(ring.size.max()))
    rows = {name: np.empty(shape, values.dtype) for name, values in by_slot.items()}
    for tile in tiles(*shape):
        slots, exists = _slots(geometry, ring, *tile)
        for name, values in by_slot.items():
            rows[name][tile] = np.take_along_axis(values[tile[0]], slots, axis=1) * exists
    written = np.asarray(ring.lap, np.int64) * geometry.rows + np.asarray(ring.cursor)
    streams = {
        "written": written,
        "size": ring.size,
        "open_rows": ring.open_rows,
        "episode": ring.episode,
    }
    counters = {name: value.item() for name, value in parts.counters.items()}
    return Bookkeeping([rows], streams | progress | saved.streams, saved.shard | counters)


def load(engine: Engine, kept: Bookkeeping) -> Parts:
    """A shard's state as NumPy arrays, without its storage. It needs little memory beside them."""
    geometry, streams = engine.geometry, kept.streams
    lap, cursor = np.divmod(streams["written"], geometry.rows)
    marks = np.zeros(geometry.capacity, np.uint16)
    counts = (streams[name] for name in ("size", "open_rows", "episode"))
    ring = Ring(cursor.astype(np.int32), lap.astype(np.uint32), *counts, marks)  # type: ignore[arg-type, call-arg]
    by_slot = {
        name: np.zeros((geometry.rows, geometry.streams), values.dtype).T
        for name, values in kept.rows[0].items()
        if name != "flags"
    }
    starts, cuts = (
        Fifo.on_host(geometry, room) for room in (engine.view._episodic, engine.sampler._by_episode)
    )
    episode = streams["episode"].astype(np.int64)  # Of each stream's next row.
    for own, _, arrays in _parts(kept):
        episode[own] -= np.count_nonzero(arrays["flags"] & _ring.LAST, axis=1)
    started = episode - 1  # The episode of each stream's latest start.

    for own, rows, arrays in _parts(kept):
        _interrupts.check()
        flags, (slots, exists) = arrays["flags"], _slots(geometry, ring, own, rows)
        last, start = flags & _ring.LAST != 0, flags & START != 0
        number = episode[own, None] + last.cumsum(1) - last
        episode[own] += last.sum(1)
        mark = (number << _ring.EPISODE_SHIFT).astype(np.uint16) | flags & _FLAGS
        np.put_along_axis(_by_stream(geometry, marks)[own], slots, mark * exists, axis=1)
        for name, into in by_slot.items():
            np.put_along_axis(into[own], slots, arrays[name], axis=1)
        rank = starts.push_on_host(own, start, slots)
        if engine.sampler._by_episode:
            latest = np.maximum.accumulate(np.where(start, number, started[own, None]), axis=1)
            opens = np.diff(latest, axis=1, prepend=started[own, None]) > 0
            cuts.push_on_host(own, opens & (rank > 0), rank)
            started[own] = latest[:, -1]

    sampler = engine.sampler._load(engine.context, Saved(by_slot, streams, kept.shard), cuts)
    counters: Any = {
        name: np.array([kept.shard.get(name, 0)], np.uint32) for name in engine.counters
    }
    return Parts(ring, engine.starts.load(starts, streams), sampler, {}, counters)


def _parts(kept: Bookkeeping) -> Iterator[tuple[slice, slice, dict[str, np.ndarray]]]:
    """Each tile's streams and rows, and that part of each array."""
    first = 0
    for arrays in kept.rows:
        for streams, rows in tiles(*arrays["flags"].shape):
            own = slice(first + streams.start, first + streams.stop)
            yield own, rows, {name: x[streams, rows] for name, x in arrays.items()}
        first += len(arrays["flags"])
