"""Writes new values of writable leaves into a store's chunks, where `update.c` does not.

An update happens wholly or not at all. All that can be refused is checked before the first row
changes, and a part whose file then cannot be written takes its new rows in memory.
"""

import collections
import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbuf._offload.host import receiving
from jaxbuf._offload.host.chunk import Chunk, InMemory, Mapped
from jaxbuf._offload.host.history import GONE
from jaxbuf._offload.host.store import ChunkStore
from jaxbuf._offload.requests import LeafRead, WantedRows


class RowWrite(NamedTuple):
    """New `[N, bytes]` values for one leaf, at `offset` in a part's N rows from `row` on."""

    row: int
    offset: int
    values: np.ndarray


Writes = dict[tuple[Chunk, int], list[RowWrite]]
"""The writes to each part, which is named by its chunk and its group."""


def update(
    store: ChunkStore,
    version: int,
    wanted: WantedRows,
    leaves: Sequence[LeafRead],
    values: Sequence[np.ndarray],
    may_refuse: bool,
) -> int:
    """Writes each leaf's `[N, bytes]` values at the wanted rows that the store has got.

    The rows must be distinct. It returns the store's next version.
    """
    history = store.history
    with store.lock:
        receiving.wait_for_room(store, may_refuse and not history.half_updated)
        history.check_current(version)
        if store.native and store.native.update(version, leaves, wanted, values):
            return history.version
        writes = _writes_by_part(store, wanted, leaves, values)
        store.lock.wait_for(lambda: not store.writer or store.writer.sealing not in writes)
        version = history.advance(version, updates=True)

        for part, own in writes.items():
            _keep_for_saves(store, *part, own)
        unwritten = [part for part, own in writes.items() if not _write_in_place(store, *part, own)]
        for part in unwritten:
            _write_in_memory(store, *part, writes[part])
    return version


def _writes_by_part(
    store: ChunkStore, wanted: WantedRows, leaves: Sequence[LeafRead], values: Sequence[np.ndarray]
) -> Writes:
    """Cuts an update into runs of rows that follow each other both here and in their chunk."""
    places = store.table.locate(wanted, also_recent=True)
    if places.any_gone:
        raise RuntimeError(GONE)
    breaks = np.flatnonzero((np.diff(places.chunk) != 0) | (np.diff(places.row) != 1)) + 1
    chunks = places.chunk.tolist()
    rows = places.row.tolist()
    writes: Writes = collections.defaultdict(list)
    for begin, end in itertools.pairwise([0, *breaks.tolist(), len(rows)]):
        if chunks[begin] >= 0:
            for leaf, new in zip(leaves, values, strict=True):
                write = RowWrite(rows[begin], leaf.offset, new[begin:end])
                writes[store.chunks[chunks[begin]], leaf.group].append(write)
    return writes


def _rows_of(store: ChunkStore, chunk: Chunk, group: int) -> np.ndarray:
    body = chunk.bodies[group]
    assert isinstance(body, InMemory | Mapped)
    return store.groups[group].as_rows(body.blocks)


def _keep_for_saves(store: ChunkStore, chunk: Chunk, group: int, writes: list[RowWrite]) -> None:
    """Gives each save that is under way a copy of the rows that are about to change."""
    for save in (save for save in chunk.saves if save.group == group):
        rows = _rows_of(store, chunk, group)
        touched = {write.row + i for write in writes for i in range(len(write.values))}
        save.rows |= {i: rows[i].copy() for i in touched - save.rows.keys()}


def _write_in_place(store: ChunkStore, chunk: Chunk, group: int, writes: list[RowWrite]) -> bool:
    """Returns False if the part's file is not the store's own, or cannot be written."""
    body = chunk.bodies[group]
    rows = _rows_of(store, chunk, group)
    if not isinstance(body, Mapped):
        _apply(rows, writes)
        return True
    if store.folder is None:
        return False
    # Writing through the map would kill the process if a copy-on-write filesystem were full.
    row_bytes = rows.shape[1]
    header_bytes = body.file.sealed.nbytes - rows.nbytes
    try:
        with body.file.reopen("r+b") as file:
            for write in writes:
                data = _whole_rows(rows, write)
                place = header_bytes + write.row * row_bytes
                if os.pwrite(file.fileno(), data.data, place) != data.nbytes:
                    return False
    except OSError:
        return False
    return True


def _whole_rows(rows: np.ndarray, write: RowWrite) -> np.ndarray:
    """Returns the new values with the other leaves around them, so that one call writes them."""
    if write.values.shape[1] == rows.shape[1]:
        return write.values
    changed = rows[write.row : write.row + len(write.values)].copy()
    _apply(changed, [write._replace(row=0)])
    return changed


def _write_in_memory(store: ChunkStore, chunk: Chunk, group: int, writes: list[RowWrite]) -> None:
    """Takes a part back into memory with its new rows. A `Disk` then writes it to a new file."""
    writer = store.writer if store.folder else None
    if writer:
        writer.keep_pace()
        store.history.check_not_closed()
    body = chunk.bodies[group]
    leaves = store.groups[group]
    assert isinstance(body, Mapped)
    blocks = None
    if writer:
        # One batch can touch every chunk. This way only the pages that it changes take memory.
        with contextlib.suppress(OSError):
            blocks = leaves.as_blocks(body.file.map_for_changes(leaves.header(body.file.sealed)))
    if blocks is None:
        blocks = body.blocks.copy()
    _apply(leaves.as_rows(blocks), writes)
    store.swap(chunk, group, InMemory(blocks))
    if writer:
        body.file.delete()
        writer.seal(chunk)


def _apply(rows: np.ndarray, writes: Sequence[RowWrite]) -> None:
    for row, offset, values in writes:
        rows[row : row + len(values), offset : offset + values.shape[1]] = values
