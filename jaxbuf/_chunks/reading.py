"""Gathers a batch's rows from a store, and fetches them ahead of time.

A compiled program for the CPU comes here only if the native reader could not serve it by itself.
"""

import collections
import concurrent.futures
import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbuf._chunks import mapping
from jaxbuf._chunks.store import GONE, ChunkStore

_MOST_HINTS = 4
_WARY_BATCHES = 16


class WantedRows(NamedTuple):
    """The rows to read, and the counters from the state that locate them. All are int32 arrays."""

    rows: Any
    """`[2, N]`: each row's stream, or -1 for a row of zeros, and its age: 1 for the newest."""
    head: Any
    """Per stream: the cursor of the device's ring, which has the newest `plan.device_rows` rows."""
    fresh: Any
    """Per stream: how many rows of the device's ring have not been handed over yet."""
    handed: Any
    """Per stream: the number of the next block to be handed over."""


class LeafRead(NamedTuple):
    """A read of one leaf at `rows` of the wanted rows, from `begin` on. Other sizes are bytes."""

    group: int
    begin: int
    rows: int
    offset: int
    """Where the leaf begins within a row of its group."""
    width: int
    column: int = -1
    """Which of the device's columns holds the rows that are in no block. With -1 they are zeros."""
    column_width: int = 0
    column_offset: int = 0


class StoreReader:
    def __init__(self, store: ChunkStore) -> None:
        self.store, self._wary = store, 1
        self._hints: collections.deque[WantedRows] = collections.deque(maxlen=_MOST_HINTS)
        self._hints_lock = threading.Lock()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "jaxbuf-prefetch")

    def gather(
        self,
        group: int,
        reads: Sequence[LeafRead],
        wanted: WantedRows,
        columns: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
    ) -> None:
        """Fills one of `outs` for each of `reads`. Only the native reader takes `columns`."""
        store, tables = self.store, self.store.index.tables
        if tables and tables[group].gather(reads, wanted, columns, outs):
            return
        with store.lock:
            store.check_open()
            owner, row, missing = self._locate(wanted)
            if missing:
                raise RuntimeError(GONE)
            self._open_all()
            contents = self._contents(group, owner)
            if not tables:
                self._copy(contents, reads, owner, row * store.plan.records[group].nbytes, outs)
            elif not tables[group].gather(reads, wanted, columns, outs):
                raise MemoryError("There is no memory to read a batch.")

    def prefetch(self, wanted: WantedRows) -> None:
        """Starts to load whole rows into memory. If too many requests wait, drops the oldest."""
        with self._hints_lock:  # Each hint that waits has one task.
            idle = len(self._hints) < _MOST_HINTS
            self._hints.append(WantedRows(*map(np.array, wanted)))
        if idle:
            with contextlib.suppress(RuntimeError):  # The store is closed, or Python is ending.
                self._thread.submit(self._fetch)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.store.close()

    def _locate(self, wanted: WantedRows) -> tuple[np.ndarray, np.ndarray, bool]:
        """Returns each row's chunk number or -1, its row in it, and whether any block is gone."""
        (stream, age), plan = wanted.rows, self.store.plan
        far = (stream >= 0) & (stream < plan.streams) & (age > plan.device_rows)
        stream = stream * far
        far_enough = age > wanted.fresh[stream]
        blocks, back = np.divmod(age.astype(np.int64) - wanted.fresh[stream] - 1, plan.block_rows)
        number = (wanted.handed[stream] - 1 - blocks).astype(np.int32)
        owner, at = self.store.index.find(stream, number)
        missing = bool(((owner < 0) | ~far_enough)[far].any())
        return np.where(far, owner, -1), (at + 1) * plan.block_rows - 1 - back, missing

    def _open_all(self) -> None:
        """Maps all files at the store's first read, and has the writer map later ones at once."""
        if (writer := self.store.writer) and not writer.keep_open:
            writer.keep_open = True
            for chunk in self.store.chunks.values():
                with contextlib.suppress(OSError):  # The read that needs it will say why.
                    self.store.open(chunk)

    def _contents(self, group: int, owner: np.ndarray) -> dict[int, np.ndarray]:
        store = self.store
        return {n: store.open(store.chunks[n])[group] for n in set(owner.tolist()) if n >= 0}

    def _copy(
        self,
        contents: dict[int, np.ndarray],
        reads: Sequence[LeafRead],
        owner: np.ndarray,
        byte: np.ndarray,
        outs: Sequence[np.ndarray],
    ) -> None:
        """Copies the rows into `outs` in Python, for when there is no native reader."""
        files = self.store.writer is not None
        before = mapping.disk_reads() if files else 0
        if files and self._wary:
            self._wary -= 1
            _request(contents, reads, owner, byte)
        views = {number: memoryview(x.reshape(-1).data) for number, x in contents.items()}
        for (_, begin, count, offset, width, *_), out in zip(reads, outs, strict=True):
            views[-1], some = memoryview(bytes(width)), slice(begin, begin + count)
            starts = np.where(owner[some] < 0, 0, byte[some] + offset)
            pairs = zip(owner[some].tolist(), starts.tolist(), strict=True)
            joined = b"".join([views[number][at : at + width] for number, at in pairs])
            out.reshape(-1).view(np.uint8)[:] = np.frombuffer(joined, np.uint8)
        if files and mapping.disk_reads() > before:
            self._wary = _WARY_BATCHES

    def _fetch(self) -> None:
        """Serves the oldest prefetch. Errors are dropped: the read that follows meets them too."""
        with self._hints_lock:
            store, wanted = self.store, self._hints.popleft()
        for group, record in enumerate(store.plan.records):
            reads = [LeafRead(group, 0, wanted.rows.shape[1], 0, record.nbytes)]
            with store.lock:
                self._open_all()
            if store.index.tables:
                store.index.tables[group].prefetch(reads, wanted)
                continue
            with store.lock:
                owner, row, _ = self._locate(wanted)
                contents = self._contents(group, owner)
            _request(contents, reads, owner, row * record.nbytes)


def _request(
    contents: dict[int, np.ndarray], reads: Sequence[LeafRead], owner: np.ndarray, byte: np.ndarray
) -> None:
    """Asks the disk for all rows together, instead of one page fault at a time."""
    bases = {number: x.ctypes.data for number, x in contents.items()}
    address = np.array([bases.get(number, 0) for number in owner.tolist()], np.int64) + byte
    ranges = [slice(read.begin, read.begin + read.rows) for read in reads]
    begins = [
        address[x][owner[x] >= 0] + read.offset for x, read in zip(ranges, reads, strict=True)
    ]
    ends = [begin + read.width for begin, read in zip(begins, reads, strict=True)]
    mapping.request(np.concatenate(begins), np.concatenate(ends))
