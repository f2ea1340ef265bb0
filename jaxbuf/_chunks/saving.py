"""Moves a store's chunks into a checkpoint, and fills a new store from one."""

import contextlib
import os
import pathlib
import shutil
import weakref
from typing import Any

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._chunks.chunk import Chunk
from jaxbuf._chunks.plan import COMPRESSED, WRITABLE
from jaxbuf._chunks.store import GONE, ChunkStore
from jaxbuf._files import npy
from jaxbuf._files.bundles import bundle_rows
from jaxbuf._files.npy import PendingFile, SavedSteps, SealedFile


def export(
    store: ChunkStore, version: int, handed: np.ndarray, rows: np.ndarray
) -> list[PendingFile]:
    """Pins the chunks that hold each stream's last `rows` rows before block number `handed`."""
    block = store.plan.block_rows
    count = -(-rows // block)
    stream = np.repeat(np.arange(len(count)), count)
    back = count.cumsum()[stream] - np.arange(len(stream))
    number, first = (handed[stream] - back).astype(np.int32), rows[stream] - back * block
    with store.lock:
        owner, at = store.index.find(stream, number)
        if (owner < 0).any():
            raise RuntimeError(GONE)
        if len(owner):
            store.check_not_updated(version)
        dead = np.maximum(-first, 0)
        found = npy.segments(
            stream=stream, first=first + dead, count=block - dead, row=at * block + dead
        )
        order = np.argsort(owner, kind="stable")
        numbers, begins = np.unique(owner[order], return_index=True)
        return [
            _pin(store, store.chunks[number], group, segments)
            for number, segments in zip(numbers, np.split(found[order], begins[1:]), strict=False)
            for group in range(len(store.groups))
        ]


def _pin(store: ChunkStore, chunk: Chunk, group: int, segments: np.ndarray) -> PendingFile:
    chunk.pins += 1
    part, plan = chunk.parts[group], store.plan

    save, compressed = part.saver(chunk.filled), plan.kinds[group] == COMPRESSED

    def contents() -> Any:
        if store.writer:
            with store.lock:
                store.writer.wait_for(chunk)
        return save()

    pending = PendingFile(plan.records[group], segments, contents, compressed, plan.block_rows)
    # The collector may drop an unwritten file in the middle of a read, under this thread's
    # lock. So its finalizer frees nothing, and only leaves a note.
    note = weakref.finalize(pending, store.released.append, chunk)

    def release() -> None:
        note()
        store.unpin_released()

    pending.release = release
    return pending


def load(store: ChunkStore, source: SavedSteps, size: np.ndarray) -> np.ndarray:
    plan, rows = store.plan, np.zeros_like(size)
    chunks = _linkable(store, source)
    for _, segments in chunks:
        np.add.at(rows, segments["stream"], segments["count"])
    in_blocks = all(_in_blocks(segments, rows, plan.block_rows) for _, segments in chunks)
    if chunks and in_blocks and (size - rows <= plan.device_rows).all():
        _adopt(store, chunks, rows)
    else:
        rows = np.maximum(size - plan.device_rows, 0)
        _rewrite(store, source, rows)
    store.drain()
    return rows


def _in_blocks(segments: np.ndarray, rows: np.ndarray, block: int) -> bool:
    """Returns whether each segment is a whole block of `rows`, or the end of the oldest block."""
    stream, first, count, row = (segments[x] for x in ("stream", "first", "count", "row"))
    after = rows[stream] - first - count
    aligned = (after >= 0) & (after % block == 0) & ((row + count) % block == 0)
    return len(segments) > 0 and bool((aligned & (count == np.minimum(first + count, block))).all())


def _linkable(store: ChunkStore, source: SavedSteps) -> list[tuple[list[SealedFile], np.ndarray]]:
    """Returns each saved chunk's files and segments, or [] unless all have this store's form."""
    plan = store.plan
    groups = [
        source.chunks(record, plan.block_rows, bundle_rows(record.nbytes) * (kind == COMPRESSED))
        for record, kind in zip(plan.records, plan.kinds, strict=True)
    ]
    if any(len(files) != len(groups[0]) for files in groups):
        return []
    places = ["stream", "first", "count", "row"]
    pairs = (pair for files in groups[1:] for pair in zip(files, groups[0], strict=True))
    if any(own[places].tolist() != first[places].tolist() for (_, own), (_, first) in pairs):
        return []
    chunks = [([file for file, _ in parts], parts[0][1]) for parts in zip(*groups, strict=True)]
    blocks = (divmod(files[0].rows, plan.block_rows) for files, _ in chunks)
    fit = all(count <= plan.chunk_blocks and not rest for count, rest in blocks)
    return chunks if fit else []


def _adopt(
    store: ChunkStore, chunks: list[tuple[list[SealedFile], np.ndarray]], rows: np.ndarray
) -> None:
    """Makes the checkpoint's chunks the store's: as links or copies, or else in memory."""
    block = store.plan.block_rows
    for index, (files, segments) in enumerate(chunks):
        _interrupts.check()
        for group, file in enumerate(files) if store.folder else ():
            assert store.folder is not None
            files[group] = file._replace(path=store.folder.chunk(index, group))
            _link(file.path, files[group].path, store.plan.kinds[group] != WRITABLE)
        stream = segments["stream"].astype(np.int64)
        number = (segments["first"] + segments["count"] - rows[stream]) // block - 1
        store.adopt(files, stream, number, segments["row"] // block)


def _link(source: pathlib.Path, target: pathlib.Path, shared: bool) -> None:
    if shared:
        with contextlib.suppress(OSError):  # Another filesystem, or one without links.
            return os.link(source, target)
    shutil.copyfile(source, target)


def _rewrite(store: ChunkStore, source: SavedSteps, rows: np.ndarray) -> None:
    """Cuts the rows into new blocks, oldest first, one chunk's worth at a time."""
    plan = store.plan
    block, rounds = plan.block_rows, plan.chunk_blocks // plan.streams
    leaves = [leaf for record in plan.records for leaf in record.leaves]
    for oldest in range(int(-rows.max() // block), 0, rounds):
        _interrupts.check()
        numbers = np.arange(oldest, min(oldest + rounds, 0))
        which, stream = np.nonzero(rows[None] + (numbers[:, None] + 1) * block > 0)
        number = numbers[which]
        # The front of a stream's oldest block may be dead rows, which nothing will read.
        row = np.maximum((rows[stream] + number * block)[:, None] + np.arange(block), 0)
        columns = source.read(leaves, stream.repeat(block), row.reshape(-1))
        store.insert(stream, number, [x.reshape(*row.shape, x.shape[1]) for x in columns])
