"""Gathers a batch's rows from a store, and fetches them ahead of time.

A compiled program for the CPU comes here only if the native library could not serve it by itself.
"""

import collections
import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from jaxbuf._files import mapping, npy
from jaxbuf._offload.host import gathering, workers
from jaxbuf._offload.host.history import GONE
from jaxbuf._offload.host.store import ChunkStore
from jaxbuf._offload.host.table import RowPlaces
from jaxbuf._offload.plan import WRITABLE
from jaxbuf._offload.requests import LeafRead, WantedRows

_MOST_DRAWS_AHEAD = 4
_WARY_BATCHES = 16
"""After a batch had to wait for the disk, this many more are requested before they are copied."""


class StoreReader:
    def __init__(self, store: ChunkStore) -> None:
        self._store = store
        self._wary_batches = 1
        self._fetches: collections.deque[workers.Future[None]] = collections.deque()

    def gather(
        self,
        version: int,
        reads: Sequence[LeafRead],
        wanted: WantedRows,
        columns: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
    ) -> None:
        """Fills one of `outs` for each of `reads`."""
        store = self._store
        with store.lock:
            store.history.check_not_closed()
            store.map_all()
            if store.native and store.native.gather(version, reads, wanted, columns, outs):
                return
            # NumPy reads what C cannot, and finds out what is wrong if anything is.
            places = store.table.locate(wanted)
            if places.any_gone:
                raise RuntimeError(GONE)
            writable = (read for read in reads if store.plan.kinds[read.group] == WRITABLE)
            if any((places.chunk[read.span] >= 0).any() for read in writable):
                store.history.check_not_updated(version)
            self._copy(wanted, places, reads, columns, outs)

    def prefetch(self, reads: Sequence[LeafRead], wanted: WantedRows) -> None:
        """Starts to load the rows of `reads`. If too many requests wait, drops the oldest."""
        store = self._store
        with store.lock:
            if store.history.closed or not store.has_files:
                return
            if len(self._fetches) == _MOST_DRAWS_AHEAD:
                self._fetches.popleft().cancel()
            fetch = functools.partial(self._fetch, reads, WantedRows(*map(np.array, wanted)))
            with contextlib.suppress(RuntimeError):  # Python is ending, and starts no more threads.
                self._fetches.append(workers.FETCHING.submit(fetch))

    def close(self) -> None:
        """Cancels the work for draws that were never read. The store must be closed."""
        with self._store.lock:
            while self._fetches:
                self._fetches.pop().cancel()

    def _bodies(self, read: LeafRead, places: RowPlaces) -> gathering.Bodies:
        """Returns the body of each part that has one of a read's rows, ready to be read."""
        store = self._store
        numbers = set(places.chunk[read.span].tolist()) - {-1}
        return {number: store.readable(store.chunks[number], read.group) for number in numbers}

    def _copy(
        self,
        wanted: WantedRows,
        places: RowPlaces,
        reads: Sequence[LeafRead],
        columns: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
    ) -> None:
        store = self._store
        bodies = [self._bodies(read, places) for read in reads]
        reads_before = mapping.disk_reads() if store.has_files else 0
        if store.has_files and self._wary_batches:
            self._wary_batches -= 1
            gathering.request(bodies, places, reads)
        for own_bodies, read, out in zip(bodies, reads, outs, strict=True):
            rows = npy.as_bytes(out).reshape(-1, read.width)
            gathering.copy_from_device(store.plan, wanted, places, read, columns, rows)
            gathering.copy_from_chunks(own_bodies, places, read, rows)
            gathering.interleave(read, rows)
        if store.has_files and mapping.disk_reads() > reads_before:
            self._wary_batches = _WARY_BATCHES

    def _fetch(self, reads: Sequence[LeafRead], wanted: WantedRows) -> None:
        """Brings rows from the disk. The read that follows meets any error again."""
        store = self._store
        with store.lock:
            store.map_all()
        if store.native:
            store.native.fetch(reads, wanted)
            return
        with store.lock:
            places = store.table.locate(wanted)
            bodies = [self._bodies(read, places) for read in reads]
        gathering.request(bodies, places, reads)
