"""Adds blocks to a store, and drops those that the ring has overwritten."""

import collections
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbuf._offload.host.chunk import Chunk, InMemory
from jaxbuf._offload.host.store import ChunkStore
from jaxbuf._offload.native.access import NativeHandOver
from jaxbuf._offload.requests import LeafRead

_LOST = (
    "The compiled program stopped partway, so the state that was passed to it may no longer be "
    "usable. Free disk space or restore access, then resume from a checkpoint. To free the "
    "chunks, close the state that init or restore returned."
)
_MOST_OVERHEAD = 1.25
"""How many times the capacity the chunks may take before they are compacted."""
_WORTH_COMPACTING = 0.875
"""The largest share of live blocks with which a chunk is still compacted."""


class Blocks(NamedTuple):
    """Some blocks that are to be stored."""

    stream: np.ndarray
    number: np.ndarray
    columns: Sequence[Sequence[np.ndarray]]
    """For each group: `[N, rows, bytes]` arrays that together hold its leaves, in order."""
    source: np.ndarray
    """Each block's position in the columns."""

    @classmethod
    def in_order(
        cls, stream: np.ndarray, number: np.ndarray, columns: Sequence[Sequence[np.ndarray]]
    ) -> "Blocks":
        return cls(stream, number, columns, np.arange(len(stream)))


class HandOver(NamedTuple):
    """One hand-over from the device."""

    counts: np.ndarray
    """`[3, streams]`: how many new blocks each stream gives, how many of its newest blocks the
    store is to hold afterwards, and the row of its ring at which the new ones begin."""
    places: tuple[LeafRead, ...]
    """Where each column's bytes belong, in the order of the groups and of their leaves."""
    columns: Sequence[np.ndarray]
    """Matrices that hold one stream's ring of rows after the other. `clear` has none."""


def wait_for_room(store: ChunkStore, may_refuse: bool) -> None:
    """Waits until the writer has caught up. If the disk fails, it raises only if `may_refuse`."""
    store.settle_dropped_pins()
    if store.writer:
        store.writer.keep_pace()
        if may_refuse:
            store.writer.check_room(_LOST)


def receive(store: ChunkStore, version: int, hand_over: HandOver, may_refuse: bool) -> int:
    """Stores the new blocks, drops the oldest, and returns the store's next version."""
    with store.lock:
        if hand_over.columns:
            wait_for_room(store, may_refuse)
        version = store.history.advance(version)
        if store.native:
            _receive_natively(store, store.native.hand_over(*hand_over))
        else:
            _receive_with_numpy(store, hand_over)
        _compact(store)
        if hand_over.columns and store.plan.chunk_blocks > store.plan.streams:
            _chunk_to_fill(store)  # So the next hand-over finds room, and can stay in C.
    return version


def _receive_natively(store: ChunkStore, hand_over: NativeHandOver) -> None:
    for number in hand_over.drop():
        store.retire(store.chunks[number])
    while hand_over.has_more_blocks:
        chunk = _chunk_to_fill(store)
        hand_over.append()
        _seal_if_full(store, chunk)
    hand_over.end()


def _receive_with_numpy(store: ChunkStore, hand_over: HandOver) -> None:
    gives, keeps, _ = hand_over.counts
    kept = np.minimum(gives, keeps)
    _drop(store, np.maximum(store.table.held + kept - keeps, 0))
    if kept.any():
        _append(store, _kept_blocks(store, hand_over, kept))
    store.table.next += gives
    store.table.held += kept


def _kept_blocks(store: ChunkStore, hand_over: HandOver, kept: np.ndarray) -> Blocks:
    """Returns each stream's newest `kept` blocks: first each one's oldest, then the next."""
    gives, _, begins = hand_over.counts
    block_rows = store.plan.block_rows
    turns = np.arange(gives.max(), dtype=np.int32)[:, None]
    turn, stream = ((turns < gives) & (turns >= gives - kept)).nonzero()
    ring_blocks = len(hand_over.columns[0]) // (len(gives) * block_rows)
    columns: list[list[np.ndarray]] = [[] for _ in store.groups]
    for place in hand_over.places:
        rows = hand_over.columns[place.column][: len(gives) * ring_blocks * block_rows]
        columns[place.group].append(rows.view(np.uint8).reshape(-1, block_rows, place.width))
    number = store.table.next[stream] + turns[turn, 0]
    source = stream * ring_blocks + (begins[stream] // block_rows + turn) % ring_blocks
    return Blocks(stream, number, columns, source)


def insert(store: ChunkStore, blocks: Blocks, consequence: str = _LOST) -> None:
    """Adds blocks that come before each stream's next one, which in a new store is block 0.

    If the disk refuses them, the error ends in `consequence`.
    """
    with store.lock:
        if store.writer:
            store.writer.keep_pace()
            store.writer.check_room(consequence)
        _append(store, blocks)
        np.add.at(store.table.held, blocks.stream, 1)


def copy(store: ChunkStore, version: int, into: ChunkStore) -> None:
    """Gives an empty store all the blocks of `store`, whose version must be `version`."""
    with store.lock:
        store.history.check_current(version)
        chunks = [chunk for chunk in store.chunks.values() if chunk.live]
        into.table.next[:] = store.table.next
    for chunk in chunks:
        with store.lock:
            store.history.check_current(version)
            blocks = _live_blocks(store, chunk)
        insert(into, blocks)  # It may wait for the shared threads, so it gets no other lock.


def _chunk_to_fill(store: ChunkStore) -> Chunk:
    chunk = store.filling or store.new_chunk([group.new_body() for group in store.groups])
    store.filling = chunk
    return chunk


def _seal_if_full(store: ChunkStore, chunk: Chunk) -> None:
    if chunk.filled == store.plan.chunk_blocks:
        store.filling = None
        if store.writer:
            store.writer.seal(chunk)


def _append(store: ChunkStore, blocks: Blocks) -> None:
    done = 0
    while done < len(blocks.stream):
        chunk = _chunk_to_fill(store)
        count = min(len(blocks.stream) - done, store.plan.chunk_blocks - chunk.filled)
        some = slice(done, done + count)
        for body, columns in zip(chunk.bodies.values(), blocks.columns, strict=True):
            assert isinstance(body, InMemory)
            _join(columns, blocks.source[some], body.blocks[chunk.filled : chunk.filled + count])
        positions = np.arange(chunk.filled, chunk.filled + count)
        store.table.place(chunk, positions, blocks.stream[some], blocks.number[some])
        chunk.filled += count
        chunk.live += count
        done += count
        _seal_if_full(store, chunk)


def _join(columns: Sequence[np.ndarray], source: np.ndarray, out: np.ndarray) -> None:
    """Fills `out`, `[N, rows, bytes]`, with the blocks `source` of `columns`, side by side."""
    if len(columns) == 1:
        np.take(columns[0], source, axis=0, out=out, mode="clip")
    else:
        np.concatenate([column[source] for column in columns], axis=2, out=out)


def _drop(store: ChunkStore, count: np.ndarray) -> None:
    for number, lost in collections.Counter(store.table.drop(count).tolist()).items():
        chunk = store.chunks[number]
        chunk.live -= lost
        if not chunk.live and chunk is not store.filling:
            store.retire(chunk)


def _compact(store: ChunkStore) -> None:
    """Moves the live blocks out of the emptiest chunks, which lagging streams keep alive."""
    plan = store.plan
    most = _MOST_OVERHEAD * plan.streams * plan.rows / (plan.chunk_blocks * plan.block_rows)
    if len(store.chunks) <= most:
        return
    filling = store.filling
    full = [chunk for chunk in store.chunks.values() if chunk is not filling]
    for chunk in sorted(full, key=lambda chunk: chunk.live / chunk.filled):
        if len(store.chunks) <= most or chunk.live > _WORTH_COMPACTING * chunk.filled:
            return
        # A chunk that cannot be read stays. The write does not need it, and a read will say why.
        with contextlib.suppress(OSError):
            _append(store, _live_blocks(store, chunk))
            store.retire(chunk)


def _live_blocks(store: ChunkStore, chunk: Chunk) -> Blocks:
    """Returns a copy of a chunk's live blocks."""
    positions = store.table.live(chunk)
    columns = [
        [leaves.copy_blocks(store.readable(chunk, group), positions)]
        for group, leaves in enumerate(store.groups)
    ]
    return Blocks.in_order(*store.table.names(chunk, positions), columns)
