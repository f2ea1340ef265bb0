"""Copies rows with NumPy: all rows without the native library, and those that await encoding."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxbuf._files import mapping
from jaxbuf._offload.host.index import RowPlaces
from jaxbuf._offload.plan import ChunkPlan
from jaxbuf._offload.requests import LeafRead, WantedRows

Parts = Mapping[int, np.ndarray]
"""The `[blocks, rows, bytes]` arrays of one group, by their chunks' numbers."""


def copy_from_chunks(parts: Parts, places: RowPlaces, read: LeafRead, out: np.ndarray) -> None:
    """Fills those rows of a read's `[rows, width]` result that are in `parts`."""
    if not parts:
        return
    chunk = places.chunk[read.span]
    row = places.row[read.span]
    order = np.argsort(chunk, kind="stable")
    numbers, begins = np.unique(chunk[order], return_index=True)
    for number, some in zip(numbers.tolist(), np.split(order, begins[1:]), strict=False):
        if number in parts:
            rows = parts[number].reshape(-1, parts[number].shape[2])
            out[some] = rows[row[some], read.offset : read.offset + read.width]


def copy_from_device(
    plan: ChunkPlan,
    wanted: WantedRows,
    places: RowPlaces,
    read: LeafRead,
    columns: Sequence[np.ndarray],
    out: np.ndarray,
) -> None:
    """Fills the rows of a read's result that are in no chunk: from `columns`, or with zeros."""
    stream, age = wanted.rows[:, read.span]
    in_no_chunk = places.chunk[read.span] < 0
    in_ring = in_no_chunk & (stream >= 0) & (stream < plan.streams) & (read.column >= 0)
    out[in_no_chunk & ~in_ring] = 0
    if in_ring.any():
        stream = stream[in_ring]
        slot = (wanted.head[stream] - age[in_ring]) % plan.device_rows
        leaf = slice(read.column_offset, read.column_offset + read.width)
        out[in_ring] = columns[read.column].view(np.uint8)[stream * plan.device_rows + slot, leaf]


def request(parts: Parts, places: RowPlaces, reads: Sequence[LeafRead], row_bytes: int) -> None:
    """Asks the disk for all the rows together, instead of one page fault at a time."""
    bases = {number: part.ctypes.data for number, part in parts.items()}
    base = np.array([bases.get(number, 0) for number in places.chunk.tolist()], np.int64)
    address = base + places.row * row_bytes
    begins = [address[read.span][base[read.span] != 0] + read.offset for read in reads]
    ends = [begin + read.width for begin, read in zip(begins, reads, strict=True)]
    mapping.request(np.concatenate(begins), np.concatenate(ends))
