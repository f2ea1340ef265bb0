"""Moves a shard's steps into and out of a checkpoint, from its columns and its chunks."""

import concurrent.futures
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxbuf import _chunks, _interrupts
from jaxbuf._arrays.table import Column, Table
from jaxbuf._chunks import COMPRESSED
from jaxbuf._files import npy
from jaxbuf._files.npy import PendingFile, SavedSteps
from jaxbuf._storage.base import HANDLE, ShardStorage, StorageState

_READERS = 2
_ALIGNMENT = 64


def export(storage: ShardStorage, state: StorageState, ring: Any) -> list[PendingFile]:
    """Returns files to be written that hold every stored row as it is now, despite later writes."""
    files = []
    if storage.offload:
        recent, plan, _ = storage.offload
        compressed = [x for i, x in enumerate(plan.records) if plan.kinds[i] == COMPRESSED]
        fresh = np.minimum(state["fresh"], ring.size)
        files += _chunks.export(state[HANDLE], state["handed"], ring.size - fresh)
        newest = NewestRows(state["head"], ring.size, fresh)
        files += _export_rows(recent, state["recent"], newest, compressed)
    everything = NewestRows(ring.cursor, ring.size, ring.size)
    return files + _export_rows(storage.resident, state["columns"], everything)


def load(
    storage: ShardStorage, source: SavedSteps, ring: Any, lanes: int, undo: Any
) -> StorageState:
    """Builds the storage of one of so many `lanes`. Its cleanup goes on the ExitStack `undo`."""
    size, state = ring.size, {}
    if storage.offload:
        recent, plan, directory = storage.offload
        handle = _chunks.create(plan, directory, jax.local_device_count())
        undo.callback(_chunks.close, handle)
        fresh = size.copy()
        if size.max() > plan.device_rows:
            handle = _chunks.branch(handle, lanes)
            fresh -= _chunks.load(handle, source, size)
        head = fresh % plan.device_rows
        newest = NewestRows(head, size, np.minimum(size, plan.device_rows))
        rows = _load_rows(recent, source, newest, lent=plan.in_place)
        state = {"head": head, "fresh": fresh, "handed": 0 * fresh, "recent": rows, HANDLE: handle}
    everything = NewestRows(ring.cursor, size, size)
    return state | {"columns": _load_rows(storage.resident, source, everything)}


class NewestRows:
    """The newest `count` of each stream's `size` rows, which end at `cursor`."""

    def __init__(self, cursor: Array, size: Array, count: Array | np.ndarray) -> None:
        self.cursor, self.size, self.count = np.array([cursor, size, count], np.int64)

    def stretches(self, row_bytes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each stream's first row and row count, for about one file's worth at a time."""
        # Addresses take 8 bytes a row, several times over, and are to stay small too.
        step = max(1, npy.FILE_BYTES // (max(row_bytes, 64) * len(self.size)))
        for begin in range(0, int(self.count.max()), step):
            yield self.size - self.count + begin, np.clip(self.count - begin, 0, step)


def _export_rows(
    table: Table, arrays: Sequence[np.ndarray], span: NewestRows, compressed: Any = ()
) -> list[PendingFile]:
    """Returns the rows of `span` as one pending file per column and stretch of time."""

    def rows(column: Column, array: np.ndarray, first: np.ndarray, count: np.ndarray) -> np.ndarray:
        address = _addresses(table, span, *_expand(first, count))
        taken = np.take(column.matrix(array), address, axis=0, mode="clip")
        return taken.view(np.uint8)[:, column.record_bytes()]

    return [
        PendingFile(
            column.record,
            npy.segments(
                stream=np.arange(len(count)), first=first, count=count, row=count.cumsum() - count
            ),
            functools.partial(rows, column, array, first, count),
            column.record in compressed,
        )
        for column, array in zip(table.columns, arrays, strict=True)
        for first, count in span.stretches(column.record.nbytes)
    ]


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _load_rows(
    table: Table, source: SavedSteps, span: NewestRows, lent: bool = False
) -> tuple[np.ndarray, ...]:
    """Returns the columns. If `lent`, a CPU uses them as they are, and the first write copies."""
    zeros: Any = _aligned_zeros if lent else np.zeros
    arrays = tuple(zeros(column.shape, column.word) for column in table.columns)

    def fill(column: Column, array: np.ndarray, stretch: tuple[np.ndarray, ...]) -> None:
        stream, row = _expand(*stretch)
        parts, matrix = source.read(column.record.leaves, stream, row), column.matrix(array)
        pairs = zip(parts, (table.spec.leaves[i].word for i in column.record.leaves), strict=True)
        words = [part.view(word) for part, word in pairs]
        matrix[_addresses(table, span, stream, row)] = np.hstack(words) if words[1:] else words[0]

    with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
        for column, array in zip(table.columns, arrays, strict=True):
            stretches = span.stretches(column.record.nbytes)
            list(_interrupts.checking(pool.map(functools.partial(fill, column, array), stretches)))
    return arrays


def _addresses(table: Table, span: NewestRows, stream: np.ndarray, row: np.ndarray) -> np.ndarray:
    slot = (span.cursor[stream] - (span.size[stream] - row)) % table.geometry.rows
    return table.geometry.address(stream, slot)  # type: ignore[arg-type, return-value]


def _expand(first: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the stream and number of each of `count[stream]` rows from `first[stream]` on."""
    stream = np.repeat(np.arange(len(count)), count)
    return stream, np.arange(len(stream)) + (first - (count.cumsum() - count))[stream]
