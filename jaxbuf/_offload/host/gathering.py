"""Copies rows with NumPy, where the native library is absent or cannot read them."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxbuf._files import mapping
from jaxbuf._offload.host.chunk import Body, Encoded, InMemory, Mapped
from jaxbuf._offload.host.table import RowPlaces
from jaxbuf._offload.plan import ChunkPlan
from jaxbuf._offload.requests import LeafRead, WantedRows

Bodies = Mapping[int, Body]
"""The bodies of one group's parts, by their chunks' numbers. None is `Unmapped`."""


def copy_from_chunks(bodies: Bodies, places: RowPlaces, read: LeafRead, out: np.ndarray) -> None:
    """Fills those rows of a read's `[rows, width]` result that are in a chunk."""
    chunk = places.chunk[read.span]
    row = places.row[read.span]
    leaf = slice(read.offset, read.offset + read.width)
    order = np.argsort(chunk, kind="stable")
    numbers, begins = np.unique(chunk[order], return_index=True)
    for number, some in zip(numbers.tolist(), np.split(order, begins[1:]), strict=False):
        body = bodies.get(number)
        if isinstance(body, Encoded):
            out[some] = body.bundles.take(row[some])[:, leaf]
        elif isinstance(body, InMemory | Mapped):
            out[some] = body.blocks.reshape(-1, body.blocks.shape[2])[row[some], leaf]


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


def interleave(read: LeafRead, out: np.ndarray) -> None:
    """Turns a read's `[rows, width]` result into the stacks that it asks for, in place."""
    if read.piece:
        pieces = out.reshape(-1, read.frames, read.width // read.piece, read.piece)
        out[:] = pieces.swapaxes(1, 2).reshape(out.shape)


def request(bodies: Sequence[Bodies], places: RowPlaces, reads: Sequence[LeafRead]) -> None:
    """Asks the disk for all uncompressed rows together, instead of one page fault at a time."""
    begins = [np.zeros(0, np.int64)]
    ends = begins.copy()
    for own_bodies, read in zip(bodies, reads, strict=True):
        files = {number: x.blocks for number, x in own_bodies.items() if isinstance(x, Mapped)}
        if not files:
            continue
        bases = {number: blocks.ctypes.data for number, blocks in files.items()}
        base = np.array([bases.get(x, 0) for x in places.chunk[read.span].tolist()], np.int64)
        row_bytes = next(iter(files.values())).shape[2]
        begins.append((base + places.row[read.span] * row_bytes + read.offset)[base != 0])
        ends.append(begins[-1] + read.width)
    mapping.request(np.concatenate(begins), np.concatenate(ends))
