"""Converts a shard's bookkeeping to the arrays that a checkpoint holds, and back.

The *bookkeeping* is all of a state but its steps: the cursors, the flags, the starts and the
sampler's entries. Its saved form lists each stream's rows from the oldest on, so it does not depend
on how a state is laid out in memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._arrays.entries import Entries, PerRow, PerShard, PerStream
from jaxbuf._arrays.fifo import Fifo
from jaxbuf._arrays.geometry import Geometry
from jaxbuf._checkpoint.format import START, tiles
from jaxbuf._runtime.engine import Engine
from jaxbuf._state import StateArrays
from jaxbuf._timeline.cuts import EpisodeCuts
from jaxbuf._timeline.ring import EPISODE_SHIFT, LAST, Ring
from jaxbuf._timeline.strided import StridedState

_FLAGS = (1 << EPISODE_SHIFT) - 1


class Bookkeeping(NamedTuple):
    """A shard's state without its steps, as named values per row, per stream and per shard."""

    rows: list[dict[str, np.ndarray]]
    """One dict for each run of consecutive streams, since they may come from several saved shards.

    Each array is `[streams of the run, longest stream]`, with the oldest row first, and 0 past a
    stream's size.
    """
    streams: dict[str, np.ndarray]
    shard: dict[str, Any]


def export(engine: Engine, arrays: Any) -> Bookkeeping:
    """Returns the bookkeeping of a shard's `StateArrays`, which are given as NumPy arrays."""
    geometry = engine.geometry
    ring = arrays.ring
    flags = (_by_stream(geometry, ring.marks) & _FLAGS).astype(np.uint8)
    flags[_start_slots(engine, arrays.starts, ring)] |= START
    streams = {"written": ring.lap.astype(np.int64) * geometry.rows + ring.cursor}
    streams |= {name: getattr(ring, name) for name in ("size", "open_rows", "episode")}
    if not engine.item.episodes:
        streams["since_start"] = arrays.starts.since
    by_slot = {"flags": flags}
    shard = {}
    for name, entry in engine.entries.items():
        value = arrays.entries[name]
        if isinstance(entry, PerRow):
            by_slot[name] = value.values[: geometry.capacity].reshape(geometry.rows, -1).T
        elif isinstance(entry, PerStream):
            streams[name] = value
        else:
            shard[name] = value[0].tolist()
    shape = (geometry.streams, int(ring.size.max()))
    rows = {name: np.empty(shape, values.dtype) for name, values in by_slot.items()}
    for tile in tiles(*shape):
        slots, exists = _slots(geometry, ring, *tile)
        for name, values in by_slot.items():
            rows[name][tile] = np.where(exists, np.take_along_axis(values[tile[0]], slots, 1), 0)
    return Bookkeeping([rows], streams, shard)


def _start_slots(engine: Engine, starts: Any, ring: Any) -> Any:
    """Returns a NumPy subscript that selects the starts from a `[streams, rows]` array of slots."""
    rows = engine.geometry.rows
    span = engine.item.span
    stride = engine.item.stride
    slots = np.arange(rows, dtype=np.int32)
    count = starts.count[:, None]
    if isinstance(starts, Fifo):
        held = (slots - starts.head[:, None]) % rows < count
        return np.nonzero(held)[0], starts.entries.reshape(rows, -1).T[held]
    # Strided starts are not listed. They lie at each multiple of the stride before the newest one.
    back = ((ring.cursor - span - starts.since)[:, None] % rows - slots) % rows
    return (back % stride == 0) & (back // stride < count)


def load(engine: Engine, kept: Bookkeeping) -> StateArrays:
    """Builds a shard's state in NumPy, without its storage.

    It works through the rows in tiles, so it needs little memory beyond that of the result.
    """
    geometry = engine.geometry
    by_episode = engine.by_episode
    streams: dict[str, Any] = kept.streams
    lap, cursor = np.divmod(streams["written"], geometry.rows)
    marks: Any = np.zeros(geometry.capacity, np.uint16)
    counts = {name: streams[name] for name in ("size", "open_rows", "episode")}
    ring = Ring(cursor.astype(np.int32), lap.astype(np.uint32), **counts, marks=marks)
    per_row = {name: x for name, x in engine.entries.items() if isinstance(x, PerRow)}
    flat = {name: np.zeros(geometry.capacity, x.dtype) for name, x in per_row.items()}
    starts = _empty_queue(geometry, keeps_values=bool(engine.item.episodes))
    cuts = _empty_queue(geometry, keeps_values=by_episode)
    # Only the newest episode's number is saved. Count back from it to that of the oldest row.
    episode = streams["episode"].astype(np.int64)  # The number of each stream's next row's episode.
    for own, _, arrays in _tiles(kept):
        episode[own] -= np.count_nonzero(arrays["flags"] & LAST, axis=1)
    started = episode - 1  # The number of the episode of each stream's latest start.

    for own, rows, arrays in _tiles(kept):
        _interrupts.check()
        flags = arrays["flags"]
        slots, exists = _slots(geometry, ring, own, rows)
        last = flags & LAST != 0
        start = flags & START != 0
        number = episode[own, None] + last.cumsum(1) - last
        episode[own] += last.sum(1)
        mark = (number << EPISODE_SHIFT).astype(np.uint16) | flags & _FLAGS
        np.put_along_axis(_by_stream(geometry, marks)[own], slots, mark * exists, axis=1)
        for name, into in flat.items():
            np.put_along_axis(into.reshape(geometry.rows, -1).T[own], slots, arrays[name], axis=1)
        rank = _push(starts, own, start, slots)
        if by_episode:
            latest = np.maximum.accumulate(np.where(start, number, started[own, None]), axis=1)
            new_episode = np.diff(latest, axis=1, prepend=started[own, None]) > 0
            _push(cuts, own, new_episode & (rank > 0), rank)
            started[own] = latest[:, -1]

    entries = {name: x.holding(flat[name], geometry.streams) for name, x in per_row.items()}
    for name, entry in engine.entries.items():
        if isinstance(entry, PerStream):
            entries[name] = streams[name]
        elif isinstance(entry, PerShard):
            value = kept.shard[name] if name in kept.shard else entry.initial()
            entries[name] = np.full((1, *entry.shape), value, entry.dtype)
    if not engine.item.episodes:
        starts = StridedState(starts.count, streams["since_start"])
    own_cuts = EpisodeCuts(cuts, cuts.head.copy()) if by_episode else None
    return StateArrays(ring, starts, own_cuts, entries, {})


def resharded(entries: Entries, saved: list[dict[str, Any]], number: int) -> dict[str, Any]:
    """Returns the `PerShard` values of shard `number`, when the count of shards has changed.

    `saved` has the values of each saved shard. An entry that the result lacks starts afresh.
    """
    values = {}
    for name, entry in entries.items():
        how = entry.resharded if isinstance(entry, PerShard) else None
        if how == "same":
            values[name] = saved[0][name]
        elif how == "sum":
            each = np.array([shard[name] for shard in saved], entry.dtype)
            values[name] = each.sum(0, dtype=entry.dtype) if number == 0 else 0
    return values


def _slots(geometry: Geometry, ring: Any, streams: slice, rows: slice) -> tuple[np.ndarray, ...]:
    """Returns the slots of some streams' rows, counted from the oldest, and which of them exist."""
    row = np.arange(rows.start, rows.stop)
    size = ring.size[streams, None]
    return (ring.cursor[streams, None] - size + row) % geometry.rows, row < size


def _by_stream(geometry: Geometry, flat: np.ndarray) -> np.ndarray:
    """Returns a `[streams, rows]` view of the marks."""
    if geometry.time_major:
        return flat.reshape(geometry.rows, geometry.streams).T
    return flat.reshape(geometry.streams, geometry.rows)


def _empty_queue(geometry: Geometry, keeps_values: bool) -> Any:
    """Returns a `Fifo` of NumPy arrays. Without `keeps_values` it only counts what is pushed."""
    sizes = (geometry.streams, geometry.streams, geometry.capacity * keeps_values)
    return Fifo(*(np.zeros(size, np.int32) for size in sizes))  # type: ignore[arg-type]


def _push(queue: Any, streams: slice, where: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Appends in place the `[streams, N]` values that `where` selects, and returns their ranks."""
    rank = queue.count[streams, None] + where.cumsum(1) - 1
    if len(queue.entries):
        stream = np.arange(streams.start, streams.stop)[:, None]
        queue.entries[(rank * len(queue.count) + stream)[where]] = values[where]
    queue.count[streams] += where.sum(1, dtype=np.int32)
    return rank


def _tiles(kept: Bookkeeping) -> Iterator[tuple[slice, slice, dict[str, np.ndarray]]]:
    """Yields the per-row arrays in tiles of bounded size, each with its streams and its rows."""
    first = 0
    for arrays in kept.rows:
        for streams, rows in tiles(*arrays["flags"].shape):
            own = slice(first + streams.start, first + streams.stop)
            yield own, rows, {name: x[streams, rows] for name, x in arrays.items()}
        first += len(arrays["flags"])
