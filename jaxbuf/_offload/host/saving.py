"""Lends a store's chunks to a checkpoint, as they are at one moment."""

import functools
import weakref
from collections.abc import Callable

import numpy as np

from jaxbuf._files import exchange
from jaxbuf._files.encodings import FileContents
from jaxbuf._files.exchange import PendingFile, SealedFile
from jaxbuf._offload.host.chunk import Chunk, RowsBeforeUpdates, Unmapped, file_of
from jaxbuf._offload.host.history import GONE
from jaxbuf._offload.host.store import ChunkStore
from jaxbuf._offload.plan import WRITABLE


def export(
    store: ChunkStore, version: int, handed: np.ndarray, rows: np.ndarray
) -> list[PendingFile]:
    """Pins the chunks that hold each stream's last `rows` rows before block number `handed`."""
    block_rows = store.plan.block_rows
    count = -(-rows // block_rows)
    stream = np.repeat(np.arange(len(count)), count)
    blocks_back = count.cumsum()[stream] - np.arange(len(stream))
    number = (handed[stream] - blocks_back).astype(np.int32)
    first = rows[stream] - blocks_back * block_rows
    overwritten = np.maximum(-first, 0)  # The rows at the front of a stream's oldest block.
    with store.lock:
        store.history.check_not_closed()
        chunk, position = store.table.find(stream, number)
        if (chunk < 0).any():
            raise RuntimeError(GONE)
        if len(chunk):
            store.history.check_not_updated(version)
        segments = exchange.segments(
            stream=stream,
            first=first + overwritten,
            count=block_rows - overwritten,
            row=position * block_rows + overwritten,
        )
        order = np.argsort(chunk, kind="stable")
        numbers, begins = np.unique(chunk[order], return_index=True)
        return [
            _pin(store, store.chunks[number], group, own)
            for number, own in zip(numbers, np.split(segments[order], begins[1:]), strict=False)
            for group in range(len(store.groups))
        ]


def _pin(store: ChunkStore, chunk: Chunk, group: int, segments: np.ndarray) -> PendingFile:
    chunk.pins += 1
    chunk.shared = True
    contents: Callable[[], SealedFile | FileContents]
    if store.plan.kinds[group] == WRITABLE:
        before = RowsBeforeUpdates(group)
        chunk.saves.add(before)
        contents = functools.partial(_writable_part, store, chunk, group, chunk.filled, before)
    else:
        contents = functools.partial(_fixed_part, store, chunk, group, chunk.filled)
    pending = PendingFile(store.plan.records[group], segments, contents, store.plan.block_rows)
    # The collector may drop an unwritten file in the middle of a read, under this thread's
    # lock. So its finalizer frees nothing, and only leaves a note.
    drop_pin = weakref.finalize(pending, store.dropped_pins.append, chunk)

    def release() -> None:
        drop_pin()
        store.settle_dropped_pins()

    pending.release = release
    return pending


def _fixed_part(
    store: ChunkStore, chunk: Chunk, group: int, blocks: int
) -> SealedFile | FileContents:
    """Returns the part's file, for the checkpoint to link, or else its contents."""
    leaves = store.groups[group]
    with store.lock:
        if store.writer:
            store.writer.wait_for(chunk)
        body = chunk.bodies[group]
    file = file_of(body)
    # If the file was deleted or replaced after it was mapped, the map still has the right rows.
    if file is not None and (isinstance(body, Unmapped) or file.is_in_place()):
        leaves.map(file)  # A file that is missing or cut short must not pass on.
        return file.sealed
    return leaves.contents(body, blocks)


def _writable_part(
    store: ChunkStore, chunk: Chunk, group: int, blocks: int, before: RowsBeforeUpdates
) -> FileContents:
    """Returns a copy of the part as it was when the save began. Its file may change at any time."""
    with store.lock:
        body = chunk.bodies[group]
    contents = store.groups[group].contents(body, blocks)
    rows = contents.body.copy()
    with store.lock:  # A row that changed during the copy was noted first.
        chunk.saves.discard(before)
    for number, row in before.rows.items():
        rows[number : number + 1] = row
    return contents._replace(body=rows)
