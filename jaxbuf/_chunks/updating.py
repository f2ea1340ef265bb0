"""Writes new values of writable leaves into a store's chunks."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from jaxbuf._chunks import threads
from jaxbuf._chunks.reading import LeafRead, WantedRows, locate
from jaxbuf._chunks.store import GONE, ChunkStore
from jaxbuf._chunks.writable import RowWrite, WritablePart

_PARALLEL_BYTES = 1 << 21


def update(
    store: ChunkStore,
    version: int,
    wanted: WantedRows,
    leaves: Sequence[LeafRead],
    values: Sequence[np.ndarray],
) -> int:
    """Writes each leaf's `[N, bytes]` values at the wanted rows that the store has got.

    The rows must be distinct. It returns the store's next version.
    """
    with store.lock:
        store.begin_change(version, needs_room=True, updates=True)
        owner, row, missing = locate(store, wanted, beyond=wanted.fresh)
        if missing:
            raise RuntimeError(GONE)
        # Rows that follow each other both here and in their chunk are written as one run.
        breaks = np.flatnonzero((np.diff(owner) != 0) | (np.diff(row) != 1)) + 1
        writes: dict[tuple[int, int], list[RowWrite]] = collections.defaultdict(list)
        owners, rows = owner.tolist(), row.tolist()
        for begin, end in itertools.pairwise([0, *breaks.tolist(), len(row)]):
            for leaf, new in zip(leaves, values, strict=True) if owners[begin] >= 0 else ():
                write = RowWrite(rows[begin], leaf.offset, new[begin:end])
                writes[owners[begin], leaf.group].append(write)

        own_file = store.folder is not None
        jobs: list[Callable[[], bool]] = [
            functools.partial(_part(store, *place).update, some, own_file)
            for place, some in writes.items()
        ]
        if sum(x.nbytes for x in values) >= _PARALLEL_BYTES:
            jobs = [threads.Task(job).result for job in jobs]
        failed = [place for place, job in reversed([*zip(writes, jobs, strict=True)]) if not job()]
        for number, group in failed:
            # One batch can touch every chunk, and only a backlog's worth may come into memory.
            if store.writer and own_file:
                store.writer.make_room()
                store.check_open()
            old = _part(store, number, group).unseal(writes[number, group], own_file)
            store.unsealed(store.chunks[number])
            del old  # Until here, the native reader pointed at it.
        return store.version


def _part(store: ChunkStore, number: int, group: int) -> WritablePart:
    part = store.open(store.chunks[number], group)
    assert isinstance(part, WritablePart)
    return part
