"""Gathers a batch's rows from a store, and fetches them ahead of time.

A compiled program for the CPU comes here only if the native reader could not serve it by itself.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbuf._chunks import mapping
from jaxbuf._chunks.decoding import Decoder
from jaxbuf._chunks.plan import COMPRESSED, RAW, WRITABLE, ChunkPlan
from jaxbuf._chunks.store import GONE, ChunkStore
from jaxbuf._files import npy
from jaxbuf._files.bundles import Bundles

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


def locate(
    store: ChunkStore, wanted: WantedRows, beyond: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns each row's chunk number, its row in that, and whether any row's block is gone.

    The number is -1 for a row that is masked or on the device: one whose age is at most its
    stream's `beyond`, or by default at most the size of the device's short ring.
    """
    (stream, age), plan = wanted.rows, store.plan
    far = (stream >= 0) & (stream < plan.streams)
    stream = stream * far
    far &= age > (plan.device_rows if beyond is None else beyond[stream])
    far_enough = age > wanted.fresh[stream]
    blocks, back = np.divmod(age.astype(np.int64) - wanted.fresh[stream] - 1, plan.block_rows)
    number = (wanted.handed[stream] - 1 - blocks).astype(np.int32)
    owner, at = store.index.find(stream, number)
    missing = bool(((owner < 0) | ~far_enough)[far].any())
    return np.where(far, owner, -1), (at + 1) * plan.block_rows - 1 - back, missing


class StoreReader:
    def __init__(self, store: ChunkStore) -> None:
        self.store, self._wary, self._opened = store, 1, False
        self._hints: collections.deque[WantedRows] = collections.deque(maxlen=_MOST_HINTS)
        self._hints_lock = threading.Lock()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "jaxbuf-prefetch")
        kinds = enumerate(store.plan.kinds)
        self._decoders = {group: Decoder(_MOST_HINTS) for group, x in kinds if x == COMPRESSED}

    def gather(
        self,
        version: int,
        reads: Sequence[LeafRead],
        wanted: WantedRows,
        columns: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
    ) -> None:
        """Fills one of `outs` for each of `reads`, which are of one group.

        Only with the native reader can there be `columns`.
        """
        store, tables, group = self.store, self.store.index.tables, reads[0].group
        kind = store.plan.kinds[group]
        if kind == RAW and tables and tables[group].gather(reads, wanted, columns, outs):
            return
        with store.lock:
            store.check_open()
            # Rows that only other groups read need not be decoded, or even exist.
            owner, row, missing = locate(store, wanted := _only(wanted, reads))
            if missing:
                raise RuntimeError(GONE)
            if kind == WRITABLE and (owner >= 0).any():
                store.check_not_updated(version)
            self._open_all()
            parts = self._parts(group, owner)
            if kind == COMPRESSED:
                outs = [
                    npy.as_bytes(x).reshape(-1, y.width) for x, y in zip(outs, reads, strict=True)
                ]
                _copy_undecoded(store.plan, parts, wanted, (owner, row), reads, columns, outs)
                sources = _encoded(parts)
            elif not tables:
                byte = row * store.plan.records[group].nbytes
                self._copy({n: x.contents() for n, x in parts.items()}, reads, owner, byte, outs)
            elif not tables[group].gather(reads, wanted, columns, outs):
                raise MemoryError("There is no memory to read a batch.")
        if kind == COMPRESSED:  # Encoded rows never change, so this needs no lock.
            self._decoders[group].gather(sources, owner, row, [x[1:5] for x in reads], outs)

    def prefetch(self, wanted: WantedRows) -> None:
        """Starts to load whole rows into memory. If too many requests wait, drops the oldest."""
        for group, decoder in self._decoders.items():
            # The read that follows meets any error again.
            with contextlib.suppress(OSError), self.store.lock:
                owner, row, _ = locate(self.store, wanted)
                decoder.prefetch(_encoded(self._parts(group, owner)), owner, row)
        if not self.store.has_files:
            return
        with self._hints_lock:  # Each hint that waits has one task.
            idle = len(self._hints) < _MOST_HINTS
            self._hints.append(WantedRows(*map(np.array, wanted)))
        if idle:
            with contextlib.suppress(RuntimeError):  # The store is closed, or Python is ending.
                self._thread.submit(self._fetch)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.store.close()

    def _open_all(self) -> None:
        """Maps all files at the store's first read, and has the writer map later ones at once."""
        if self._opened:
            return
        self._opened, store = True, self.store
        if store.writer:
            store.writer.keep_open = True
        for chunk, group in itertools.product(store.chunks.values(), range(len(store.groups))):
            with contextlib.suppress(OSError):  # The read that needs it will say why.
                store.open(chunk, group)

    def _parts(self, group: int, owner: np.ndarray) -> dict[int, Any]:
        store = self.store
        return {n: store.open(store.chunks[n], group) for n in set(owner.tolist()) if n >= 0}

    def _copy(
        self,
        contents: dict[int, np.ndarray],
        reads: Sequence[LeafRead],
        owner: np.ndarray,
        byte: np.ndarray,
        outs: Sequence[np.ndarray],
    ) -> None:
        """Copies the rows into `outs` in Python, for when there is no native reader."""
        files = self.store.has_files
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
            if group in self._decoders:
                continue
            reads = [LeafRead(group, 0, wanted.rows.shape[1], 0, record.nbytes)]
            with store.lock:
                self._open_all()
            if store.index.tables:
                store.index.tables[group].prefetch(reads, wanted)
                continue
            with store.lock:
                owner, row, _ = locate(store, wanted)
                contents = {n: x.contents() for n, x in self._parts(group, owner).items()}
            _request(contents, reads, owner, row * record.nbytes)


def _only(wanted: WantedRows, reads: Sequence[LeafRead]) -> WantedRows:
    """Masks the rows that none of `reads` reads."""
    rows = np.full_like(wanted.rows, -1)
    for read in reads:
        some = slice(read.begin, read.begin + read.rows)
        rows[:, some] = wanted.rows[:, some]
    return wanted._replace(rows=rows)


def _encoded(parts: dict[int, Any]) -> dict[int, Bundles]:
    return {number: part.encoded for number, part in parts.items() if part.memory is None}


def _copy_undecoded(
    plan: ChunkPlan,
    parts: dict[int, Any],
    wanted: WantedRows,
    places: tuple[np.ndarray, np.ndarray],
    reads: Sequence[LeafRead],
    columns: Sequence[np.ndarray],
    outs: Sequence[np.ndarray],
) -> None:
    """Fills in a compressed group's rows that are masked, on the device, or not yet encoded."""
    for read, out in zip(reads, outs, strict=True):
        some = slice(read.begin, read.begin + read.rows)
        (stream, age), owner, row = wanted.rows[:, some], places[0][some], places[1][some]
        near = (owner < 0) & (stream >= 0) & (stream < plan.streams) & (read.column >= 0)
        out[(owner < 0) & ~near] = 0
        if near.any():
            slot = (wanted.head[stream[near]] - age[near]) % plan.device_rows
            column = columns[read.column].view(np.uint8)[:, read.column_offset :][:, : read.width]
            out[near] = column[stream[near] * plan.device_rows + slot]
        for number, part in parts.items():
            if part.memory is not None:
                rows = part.memory.reshape(-1, part.memory.shape[2])[:, read.offset :]
                out[owner == number] = rows[row[owner == number], : read.width]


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
