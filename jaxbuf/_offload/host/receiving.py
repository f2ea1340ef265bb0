"""Adds blocks to a store, and drops those that the ring has overwritten."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbuf._offload.host.chunk import Chunk, InMemory
from jaxbuf._offload.host.store import ChunkStore
from jaxbuf._offload.native import library

_LOST = (
    "The compiled program has stopped half way, so the state that it was given may be used up. "
    "Free disk space or restore access, then go on from a checkpoint. To free the chunks, close "
    "the state that init or restore returned."
)
_MOST_OVERHEAD = 1.25
"""How many times the capacity the chunks may take before they are compacted."""
_WORTH_COMPACTING = 0.875
"""The largest share of live blocks with which a chunk is still compacted."""


class Blocks(NamedTuple):
    """Some blocks that are to be stored."""

    stream: np.ndarray
    number: np.ndarray
    columns: Sequence[np.ndarray]
    """`[N, rows, bytes]` arrays that together hold the leaves of all groups, in order."""
    source: np.ndarray
    """Each block's position in the columns."""

    @classmethod
    def in_order(
        cls, stream: np.ndarray, number: np.ndarray, columns: Sequence[np.ndarray]
    ) -> "Blocks":
        return cls(stream, number, columns, np.arange(len(stream)))


class HandOver(NamedTuple):
    """One hand-over from the device. The first three fields have a value for each stream."""

    gives: np.ndarray
    """How many new blocks there are."""
    keeps: np.ndarray
    """How many of the newest blocks the store is to hold afterwards."""
    first: np.ndarray
    """The position of the first new block in the stream's ring of blocks."""
    columns: Sequence[np.ndarray]
    """`[blocks, rows, bytes]` arrays that hold one ring of blocks after the other."""


def wait_for_room(store: ChunkStore, may_refuse: bool) -> None:
    """Waits until the writer has caught up. If the disk fails, it raises only if `may_refuse`."""
    store.settle_dropped_pins()
    if store.writer:
        store.writer.keep_pace()
        if may_refuse:
            store.writer.check_room(_LOST)


def receive(store: ChunkStore, version: int, hand_over: HandOver, may_refuse: bool) -> int:
    """Stores the new blocks, drops the oldest, and returns the store's next version."""
    gives, keeps, first, columns = hand_over
    index = store.index
    with store.lock:
        if columns:
            wait_for_room(store, may_refuse)
        version = store.history.advance(version)
        kept = np.minimum(gives, keeps)
        _drop(store, np.maximum(index.held + kept - keeps, 0))
        turns = np.arange(gives.max(), dtype=np.int32)[:, None]
        turn, stream = ((turns < gives) & (turns >= gives - kept)).nonzero()
        if len(stream):
            ring = len(columns[0]) // len(gives)
            number = index.next[stream] + turns[turn, 0]
            source = stream * ring + (first[stream] + turn) % ring
            _append(store, Blocks(stream, number, columns, source))
        index.next += gives
        index.held += kept
        _compact(store)
    return version


def insert(store: ChunkStore, blocks: Blocks, consequence: str = _LOST) -> None:
    """Adds blocks that come before each stream's next one, which in a new store is block 0.

    If the disk refuses them, the error ends in `consequence`.
    """
    with store.lock:
        if store.writer:
            store.writer.keep_pace()
            store.writer.check_room(consequence)
        _append(store, blocks)
        np.add.at(store.index.held, blocks.stream, 1)


def copy(store: ChunkStore, version: int, into: ChunkStore) -> None:
    """Gives an empty store all the blocks of `store`, whose version must be `version`."""
    with store.lock:
        store.history.check_current(version)
        chunks = [chunk for chunk in store.chunks.values() if chunk.live]
        into.index.next[:] = store.index.next
    for chunk in chunks:
        with store.lock:
            store.history.check_current(version)
            blocks = _live_blocks(store, chunk)
        insert(into, blocks)  # It may wait for the shared threads, so it gets no other lock.


def _append(store: ChunkStore, blocks: Blocks) -> None:
    plan = store.plan
    done = 0
    while done < len(blocks.stream):
        if store.filling is None:
            store.filling = store.new_chunk([group.new_body() for group in store.groups])
        chunk = store.filling
        count = min(len(blocks.stream) - done, plan.chunk_blocks - chunk.filled)
        some = slice(done, done + count)
        columns = iter(blocks.columns)
        for body, record in zip(chunk.bodies, plan.records, strict=True):
            assert isinstance(body, InMemory)
            room = body.blocks[chunk.filled : chunk.filled + count]
            library.join(room, _next_columns(columns, record.nbytes), blocks.source[some])
        positions = np.arange(chunk.filled, chunk.filled + count)
        store.index.place(chunk, positions, blocks.stream[some], blocks.number[some])
        chunk.filled += count
        chunk.live += count
        done += count
        if chunk.filled == plan.chunk_blocks:
            store.filling = None
            if store.writer:
                store.writer.seal(chunk)


def _next_columns(columns: Iterator[np.ndarray], nbytes: int) -> list[np.ndarray]:
    """Takes the next columns, until together they are `nbytes` wide."""
    taken = []
    while nbytes:
        taken.append(next(columns))
        nbytes -= taken[-1].shape[2]
    return taken


def _drop(store: ChunkStore, count: np.ndarray) -> None:
    for number, lost in collections.Counter(store.index.drop(count).tolist()).items():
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
    full = [chunk for chunk in store.chunks.values() if chunk is not store.filling]
    for chunk in sorted(full, key=lambda chunk: chunk.live / chunk.filled):
        if len(store.chunks) <= most or chunk.live > _WORTH_COMPACTING * chunk.filled:
            return
        # A chunk that cannot be read stays. The write does not need it, and a read will say why.
        with contextlib.suppress(OSError):
            _append(store, _live_blocks(store, chunk))
            store.retire(chunk)


def _live_blocks(store: ChunkStore, chunk: Chunk) -> Blocks:
    """Returns a copy of a chunk's live blocks."""
    positions = store.index.live(chunk)
    columns = [
        leaves.copy_blocks(store.readable(chunk, group), positions)
        for group, leaves in enumerate(store.groups)
    ]
    return Blocks.in_order(*store.index.names(chunk, positions), columns)
