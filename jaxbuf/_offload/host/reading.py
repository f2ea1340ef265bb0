"""Gathers a batch's rows from a store, and fetches them ahead of time.

A compiled program for the CPU comes here only if the native library could not serve it by itself.
"""

import collections
import contextlib
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxbuf._files import mapping, npy
from jaxbuf._files.bundles import Bundles
from jaxbuf._offload.host import gathering, workers
from jaxbuf._offload.host.chunk import Body, Encoded, InMemory, Mapped
from jaxbuf._offload.host.decoding import Decoder
from jaxbuf._offload.host.history import GONE
from jaxbuf._offload.host.index import RowPlaces
from jaxbuf._offload.host.store import ChunkStore
from jaxbuf._offload.plan import COMPRESSED, RAW, WRITABLE
from jaxbuf._offload.requests import LeafRead, WantedRows

_MOST_DRAWS_AHEAD = 4
_WARY_BATCHES = 16
"""After a batch had to wait for the disk, this many more are requested before they are copied."""


class StoreReader:
    def __init__(self, store: ChunkStore) -> None:
        self._store = store
        self._wary_batches = 1
        self._fetches: collections.deque[workers.Future[None]] = collections.deque()
        self._decoders = {
            group: Decoder(_MOST_DRAWS_AHEAD)
            for group, kind in enumerate(store.plan.kinds)
            if kind == COMPRESSED
        }

    def gather(
        self,
        version: int,
        reads: Sequence[LeafRead],
        wanted: WantedRows,
        columns: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
    ) -> None:
        """Fills one of `outs` for each of `reads`, which are of one group."""
        store = self._store
        group = reads[0].group
        kind = store.plan.kinds[group]
        table = store.index.tables[group] if store.index.tables and kind != COMPRESSED else None
        if table and kind == RAW and table.gather(reads, wanted, columns, outs):
            return
        # Rows that only other groups read need not be decoded, or even exist.
        wanted = _only(wanted, reads)
        outs = [npy.as_bytes(x).reshape(-1, y.width) for x, y in zip(outs, reads, strict=True)]
        with store.lock:
            store.history.check_not_closed()
            places = store.index.locate(wanted)
            if places.any_gone:
                raise RuntimeError(GONE)
            if kind == WRITABLE and (places.chunk >= 0).any():
                store.history.check_not_updated(version)
            store.map_all()
            bodies = self._bodies(group, places)
            if table is None:
                self._copy(_plain(bodies), wanted, places, reads, columns, outs)
            elif not table.gather(reads, wanted, columns, outs):
                raise MemoryError("There is no memory to read a batch.")
        if kind == COMPRESSED:  # Encoded rows never change, so this needs no lock.
            self._decoders[group].gather(_encoded(bodies), places, reads, outs)

    def prefetch(self, wanted: WantedRows) -> None:
        """Starts to load whole rows into memory. If too many requests wait, drops the oldest."""
        store = self._store
        with store.lock:
            if store.history.closed:
                return
            for group, decoder in self._decoders.items():
                places = store.index.locate(wanted)
                with contextlib.suppress(OSError):  # The read that follows meets the error again.
                    decoder.prefetch(_encoded(self._bodies(group, places)), places)
            if store.has_files:
                self._fetch_later(WantedRows(*map(np.array, wanted)))

    def close(self) -> None:
        """Cancels the work for draws that were never read. The store must be closed."""
        with self._store.lock:
            while self._fetches:
                self._fetches.pop().cancel()
            for decoder in self._decoders.values():
                decoder.close()

    def _bodies(self, group: int, places: RowPlaces) -> dict[int, Body]:
        """Returns a group's body in each chunk that has one of the rows, ready to be read."""
        store = self._store
        numbers = set(places.chunk.tolist()) - {-1}
        return {number: store.readable(store.chunks[number], group) for number in numbers}

    def _copy(
        self,
        parts: gathering.Parts,
        wanted: WantedRows,
        places: RowPlaces,
        reads: Sequence[LeafRead],
        columns: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
    ) -> None:
        """Fills in all the rows that are not encoded, with NumPy."""
        plan = self._store.plan
        group = reads[0].group
        from_files = self._store.has_files and plan.kinds[group] != COMPRESSED
        reads_before = mapping.disk_reads() if from_files else 0
        if from_files and self._wary_batches:
            self._wary_batches -= 1
            gathering.request(parts, places, reads, plan.records[group].nbytes)
        for read, out in zip(reads, outs, strict=True):
            gathering.copy_from_device(plan, wanted, places, read, columns, out)
            gathering.copy_from_chunks(parts, places, read, out)
        if from_files and mapping.disk_reads() > reads_before:
            self._wary_batches = _WARY_BATCHES

    def _fetch_later(self, wanted: WantedRows) -> None:
        if len(self._fetches) == _MOST_DRAWS_AHEAD:
            self._fetches.popleft().cancel()
        with contextlib.suppress(RuntimeError):  # Python is ending, and starts no more threads.
            self._fetches.append(workers.FETCHING.submit(functools.partial(self._fetch, wanted)))

    def _fetch(self, wanted: WantedRows) -> None:
        """Brings uncompressed rows from the disk. The read that follows meets any error again."""
        store = self._store
        with store.lock:
            store.map_all()
        for group, record in enumerate(store.plan.records):
            if group in self._decoders:
                continue
            reads = [LeafRead(group, 0, wanted.rows.shape[1], 0, record.nbytes)]
            if store.index.tables:
                store.index.tables[group].prefetch(reads, wanted)
                continue
            with store.lock:
                places = store.index.locate(wanted)
                parts = _plain(self._bodies(group, places))
            gathering.request(parts, places, reads, record.nbytes)


def _only(wanted: WantedRows, reads: Sequence[LeafRead]) -> WantedRows:
    """Masks the rows that none of `reads` reads."""
    rows = np.full_like(wanted.rows, -1)
    for read in reads:
        rows[:, read.span] = wanted.rows[:, read.span]
    return wanted._replace(rows=rows)


def _plain(bodies: Mapping[int, Body]) -> gathering.Parts:
    return {number: x.blocks for number, x in bodies.items() if isinstance(x, InMemory | Mapped)}


def _encoded(bodies: Mapping[int, Body]) -> dict[int, Bundles]:
    return {number: x.bundles for number, x in bodies.items() if isinstance(x, Encoded)}
