"""Turns one shard's cursors, marks, starts and sampler into arrays free of any layout, and back."""

from typing import Any, NamedTuple

import numpy as np

from jaxbuf import _ring
from jaxbuf._checkpoint.format import START
from jaxbuf._engine import Engine
from jaxbuf._ring import Geometry, Ring
from jaxbuf._samplers.base import Saved
from jaxbuf._state import Parts

_FLAGS = (1 << _ring.EPISODE_SHIFT) - 1


class Bookkeeping(NamedTuple):
    """Everything of a shard but its steps."""

    rows: dict[str, np.ndarray]
    """`[streams, longest stream]`, oldest row first, and 0 past a stream's size."""
    streams: dict[str, np.ndarray]
    shard: dict[str, Any]


def _slots(geometry: Geometry, ring: Ring, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The slots of each stream's `width` oldest rows, and which of those exist."""
    row, size = np.arange(width, dtype=np.int32), np.asarray(ring.size)[:, None]
    oldest = (np.asarray(ring.cursor)[:, None] - size) % geometry.rows
    return (oldest - geometry.rows + row) % geometry.rows, row < size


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
    slots, exists = _slots(geometry, ring, int(ring.size.max()))
    rows = {
        name: np.take_along_axis(values, slots, axis=1) * exists
        for name, values in ({"flags": flags} | saved.rows).items()
    }
    written = np.asarray(ring.lap, np.int64) * geometry.rows + np.asarray(ring.cursor)
    streams = {
        "written": written,
        "size": ring.size,
        "open_rows": ring.open_rows,
        "episode": ring.episode,
    }
    counters = {name: value.item() for name, value in parts.counters.items()}
    return Bookkeeping(rows, streams | progress | saved.streams, saved.shard | counters)


def load(engine: Engine, kept: Bookkeeping) -> Parts:
    """A shard's state as NumPy arrays, without its storage."""
    geometry, streams, flags = engine.geometry, kept.streams, kept.rows["flags"]
    lap, cursor = np.divmod(streams["written"], geometry.rows)
    marks = np.zeros(geometry.capacity, np.uint16)
    counts = (streams[name] for name in ("size", "open_rows", "episode"))
    ring = Ring(cursor.astype(np.int32), lap.astype(np.uint32), *counts, marks)  # type: ignore[arg-type, call-arg]
    slots, exists = _slots(geometry, ring, flags.shape[1])

    def by_slot(values: np.ndarray, into: np.ndarray) -> np.ndarray:
        np.put_along_axis(into, slots, values, axis=1)
        return into

    ends_from_here = np.cumsum(flags[:, ::-1] & _ring.LAST != 0, axis=1, dtype=np.int32)[:, ::-1]
    episode = streams["episode"][:, None] - ends_from_here
    mark = (episode << _ring.EPISODE_SHIFT).astype(np.uint16) | flags & _FLAGS
    by_slot(mark * exists, _by_stream(geometry, marks))

    starts, shape = flags & START != 0, (geometry.streams, geometry.rows)
    opens = np.zeros(shape, bool)
    if engine.sampler._by_episode:
        ranks = np.arange(geometry.rows) < starts.sum(1)[:, None]
        opens[ranks] = np.diff(episode[starts], prepend=0) != 0
    rows = {
        name: by_slot(values, np.zeros(shape, values.dtype))
        for name, values in kept.rows.items()
        if name != "flags"
    }
    sampler = engine.sampler._load(engine.context, Saved(rows, streams, kept.shard), opens)
    counters: Any = {
        name: np.array([kept.shard.get(name, 0)], np.uint32) for name in engine.counters
    }
    return Parts(ring, engine.starts.load(starts, slots, streams), sampler, {}, counters)
