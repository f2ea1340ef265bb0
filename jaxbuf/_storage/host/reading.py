"""Fills a batch's columns from a store's chunks and from the device's short ring."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbuf._storage.host import memory
from jaxbuf._storage.host.store import Store


class Read(NamedTuple):
    """One column of some of the rows that a call reads."""

    rows: slice
    column: int
    offset: int
    """The column's first byte in a record."""


def fill(
    store: Store,
    place: np.ndarray,
    near: Sequence[np.ndarray],
    reads: Sequence[Read],
    outs: Sequence[np.ndarray],
) -> None:
    """Fills one of `outs` for each of `reads`.

    `place` is `[3, N]`: streams, block numbers and rows in the block. Where the stream is -1, the
    row is instead one of the columns `near`.
    """
    near = [np.ascontiguousarray(x) for x in near]
    stream, number, row = place.astype(np.int64)
    far, address = stream >= 0, row * store.row_bytes

    def extents() -> tuple[np.ndarray, np.ndarray]:
        begins = [address[read.rows][far[read.rows]] + read.offset for read in reads]
        ends = [begin + out[:1].nbytes for begin, out in zip(begins, outs, strict=True)]
        return np.concatenate(begins), np.concatenate(ends)

    with store.lock:
        address[far] += store.addresses(stream[far], number[far])
        if store.prefetcher:
            store.prefetcher.before(extents)
        for (rows, column, offset), out in zip(reads, outs, strict=True):
            nearby = memory.address_of(near[column]) + row[rows] * (out.shape[1] * out.itemsize)
            memory.gather(out, np.where(far[rows], address[rows] + offset, nearby))
        if store.prefetcher:
            store.prefetcher.after()
