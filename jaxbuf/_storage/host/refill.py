"""Fills a new store from a checkpoint."""

import os
import shutil

import numpy as np

from jaxbuf._records import Sealed, Source
from jaxbuf._storage.host.store import Store


def refill(store: Store, source: Source, size: np.ndarray) -> np.ndarray:
    """Gives the store each stream's older rows of `size`, and returns how many."""
    plan = store.plan
    chunks = source.chunks(plan.record, plan.block_rows) if store.writer else []
    rows = np.zeros_like(size)
    for _, segments in chunks:
        np.add.at(rows, segments["stream"], segments["count"])
    fit = all(file.rows <= plan.chunk_blocks * plan.block_rows for file, _ in chunks)
    if chunks and fit and (size - rows <= plan.device_rows).all():
        _adopt(store, chunks, rows)
    else:
        rows = np.maximum(size - plan.device_rows, 0)
        _rewrite(store, source, rows)
    store.drain()
    return rows


def _adopt(store: Store, chunks: list[tuple[Sealed, np.ndarray]], rows: np.ndarray) -> None:
    """Links the checkpoint's own chunks, or copies them where that is refused."""
    assert store.writer is not None
    block = store.plan.block_rows
    for index, (file, segments) in enumerate(chunks):
        path = store.writer.namespace.chunk(index)
        try:
            os.link(file.path, path)
        except OSError:
            shutil.copyfile(file.path, path)
        stream = segments["stream"].astype(np.int64)
        number = (segments["first"] + segments["count"] - rows[stream]) // block - 1
        store.adopt(file._replace(path=path), stream, number, segments["row"] // block)


def _rewrite(store: Store, source: Source, rows: np.ndarray) -> None:
    """Cuts the rows into new blocks, oldest first, one chunk's worth at a time."""
    plan = store.plan
    block, rounds = plan.block_rows, plan.chunk_blocks // plan.streams
    for oldest in range(int(-rows.max() // block), 0, rounds):
        numbers = np.arange(oldest, min(oldest + rounds, 0))
        which, stream = np.nonzero(rows[None] + (numbers[:, None] + 1) * block > 0)
        number = numbers[which]
        # The front of a stream's oldest block may be dead rows, which nothing will read.
        row = np.maximum((rows[stream] + number * block)[:, None] + np.arange(block), 0)
        leaves = source.read(plan.record.leaves, stream.repeat(block), row.reshape(-1))
        store.insert(stream, number, [x.reshape(*row.shape, x.shape[1]) for x in leaves])
