"""Writes new values of writable leaves into a store's chunks."""

import collections
import functools
import itertools
from collections.abc import Sequence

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

        jobs, before = [], []
        for (number, group), some in writes.items():
            part = store.open(chunk := store.chunks[number], group)
            assert isinstance(part, WritablePart)
            jobs.append(functools.partial(part.update, some, own_file=store.folder is not None))
            before.append((chunk, part, part.file, part.contents()))
        if sum(x.nbytes for x in values) >= _PARALLEL_BYTES:
            jobs = [threads.Task(job).result for job in jobs]  # type: ignore[misc]
        for job in reversed(jobs):
            job()
        # The old contents are held until here, since the native reader still points at them.
        for chunk, part, file, _ in before:
            if file is not None and part.file is None:
                store.unsealed(chunk)
        return store.version
