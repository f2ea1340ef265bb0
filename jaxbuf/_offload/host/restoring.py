"""Fills a new store from a checkpoint: with its chunk files if they fit, and else row by row."""

import os
import shutil
from typing import NamedTuple

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._files.exchange import SavedSteps, SealedFile
from jaxbuf._offload.host import receiving
from jaxbuf._offload.host.chunk import Body, Unmapped
from jaxbuf._offload.host.chunk_file import ChunkFile
from jaxbuf._offload.host.receiving import Blocks
from jaxbuf._offload.host.run_folder import cannot_write
from jaxbuf._offload.host.store import ChunkStore
from jaxbuf._offload.plan import WRITABLE

_NOT_RESTORED = "Nothing was restored. Free disk space or restore access, and try again."
_PLACE_FIELDS = ["stream", "first", "count", "row"]


class _SavedChunk(NamedTuple):
    files: list[SealedFile]
    """One file for each group."""
    segments: np.ndarray


def load(store: ChunkStore, source: SavedSteps, size: np.ndarray) -> np.ndarray:
    """Loads the older of each stream's `size` saved rows, and returns how many those are."""
    plan = store.plan
    chunks = _saved_chunks(store, source)
    rows = np.zeros_like(size)
    for chunk in chunks:
        np.add.at(rows, chunk.segments["stream"], chunk.segments["count"])
    in_blocks = all(_in_blocks(chunk.segments, rows, plan.block_rows) for chunk in chunks)
    if chunks and in_blocks and (size - rows <= plan.device_rows).all():
        for chunk in chunks:
            _interrupts.check()
            _adopt(store, chunk, rows)
    else:
        rows = np.maximum(size - plan.device_rows, 0)
        _rewrite(store, source, rows)
    store.drain()
    return rows


def _saved_chunks(store: ChunkStore, source: SavedSteps) -> list[_SavedChunk]:
    """Returns the checkpoint's chunks, or [] unless all have this store's form."""
    plan = store.plan
    by_group = [source.chunks(x.record, plan.block_rows, x.compresses) for x in store.groups]
    if len({len(parts) for parts in by_group}) > 1:
        return []
    chunks = []
    for parts in zip(*by_group, strict=True):
        files = [file for file, _ in parts]
        places = [segments[_PLACE_FIELDS].tolist() for _, segments in parts]
        if any(own != places[0] for own in places) or len({x.rows for x in files}) > 1:
            return []
        blocks, rest = divmod(files[0].rows, plan.block_rows)
        if rest or blocks > plan.chunk_blocks:
            return []
        chunks.append(_SavedChunk(files, parts[0][1]))
    return chunks


def _in_blocks(segments: np.ndarray, rows: np.ndarray, block_rows: int) -> bool:
    """Returns whether each segment is a whole block of `rows`, or the end of the oldest block."""
    stream, first, count, row = (segments[name] for name in _PLACE_FIELDS)
    later_rows = rows[stream] - first - count
    aligned = (later_rows >= 0) & (later_rows % block_rows == 0)
    aligned &= (row + count) % block_rows == 0
    complete = count == np.minimum(first + count, block_rows)
    return len(segments) > 0 and bool((aligned & complete).all())


def _adopt(store: ChunkStore, saved: _SavedChunk, rows: np.ndarray) -> None:
    """Makes one of the checkpoint's chunks the store's. Each stream is to hold `rows` rows."""
    block_rows = store.plan.block_rows
    segments = saved.segments
    stream = segments["stream"].astype(np.int64)
    number = (segments["first"] + segments["count"] - rows[stream]) // block_rows - 1
    bodies = [_body(store, group, file) for group, file in enumerate(saved.files)]
    with store.lock:
        chunk = store.new_chunk(bodies)
        chunk.shared = True
        chunk.live = len(segments)
        chunk.filled = saved.files[0].rows // block_rows
        store.table.place(chunk, segments["row"] // block_rows, stream, number)
        np.add.at(store.table.held, stream, 1)


def _body(store: ChunkStore, group: int, file: SealedFile) -> Body:
    """Returns the body for a part of the store's next chunk, from a checkpoint's file."""
    if store.plan.in_place:  # The map keeps the bytes, even if the file is deleted or replaced.
        return store.groups[group].map(ChunkFile.at(file))
    if store.folder is None:
        return store.groups[group].load(file)
    own = file._replace(path=store.folder.chunk(len(store.chunks), group))
    try:
        store.folder.make()
        if store.plan.kinds[group] == WRITABLE or not _linked(file, own):
            shutil.copyfile(file.path, own.path)
        placed = ChunkFile.at(own)
    except OSError as error:
        raise cannot_write(store.folder.directory, error) from error
    leaves = store.groups[group]
    return leaves.map(placed) if leaves.is_always_mapped else Unmapped(placed)


def _linked(file: SealedFile, link: SealedFile) -> bool:
    try:
        os.link(file.path, link.path)
    except OSError:  # Another filesystem, or one without links.
        return False
    return True


def _rewrite(store: ChunkStore, source: SavedSteps, rows: np.ndarray) -> None:
    """Cuts the rows into new blocks, oldest first, one chunk's worth at a time.

    The blocks have negative numbers, so that each stream's next block is number 0.
    """
    plan = store.plan
    block_rows = plan.block_rows
    per_stream = plan.chunk_blocks // plan.streams
    for oldest in range(int(-rows.max() // block_rows), 0, per_stream):
        _interrupts.check()
        numbers = np.arange(oldest, min(oldest + per_stream, 0))
        which, stream = np.nonzero(rows[None] + (numbers[:, None] + 1) * block_rows > 0)
        number = numbers[which]
        first = rows[stream] + number * block_rows
        # The front of a stream's oldest block may be dead rows, which nothing will read.
        row = np.maximum(first[:, None] + np.arange(block_rows), 0)
        columns = []
        for record in plan.records:
            found = source.read(record.leaves, stream.repeat(block_rows), row.reshape(-1))
            columns.append([x.reshape(*row.shape, x.shape[1]) for x in found])
        receiving.insert(store, Blocks.in_order(stream, number, columns), _NOT_RESTORED)
