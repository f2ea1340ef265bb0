"""One state's blocks on the host: which chunk holds each, and when a chunk can go."""

import collections
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxbuf._chunks import native
from jaxbuf._chunks.chunk import Chunk, ChunkPart
from jaxbuf._chunks.compressed import CompressedGroup
from jaxbuf._chunks.index import BlockIndex
from jaxbuf._chunks.plan import COMPRESSED, RAW, WRITABLE, ChunkPlan
from jaxbuf._chunks.raw import RawGroup
from jaxbuf._chunks.run_folder import RunFolder
from jaxbuf._chunks.writable import WritableGroup
from jaxbuf._chunks.writer import ChunkWriter
from jaxbuf._files.npy import SealedFile

_SUPERSEDED = (
    "This state has been superseded: a later state of the same Host or Disk buffer {}. Such a "
    "buffer has one live history once steps have left the device. Always rebind the state; to "
    "branch, use jaxbuf.save and jaxbuf.restore; under pmap or shard_map, spread the state over "
    "the devices before you fill it."
)
_LANES = (
    " Under vmap, a cond or a while_loop that differs between lanes writes in all of them: use "
    "mask= instead, which for jaxbuf.flashbax is on buffer.wrapped.extend."
)
GONE = _SUPERSEDED.format("has overwritten steps that it needs") + (
    " This also happens if the state that sample or read returned is dropped before clear, or "
    f"before a write of more rows than device_steps.{_LANES} Clear all lanes together."
)
_MOVED = _SUPERSEDED.format("has already moved its steps off the device, or updated them there") + (
    " The same happens when JAX runs a write a second time: keep add and extend out of "
    "jax.checkpoint, and with jax_debug_nans or jax_debug_infs, which repeat a program that gave "
    f"such a value, look for that value with storage=Device().{_LANES}"
)
_UPDATED = _SUPERSEDED.format("has written to the writable leaves that it needs") + (
    " This also happens if the state that sample or read returned is dropped before update."
    + _LANES
)
ABSENT = (
    "This state's chunks are not in this process: it was closed, or it was saved as a plain "
    "pytree, which leaves the chunks out. Save a Host or Disk buffer with jaxbuf.save or "
    "jaxbuf.SaveArgs."
)
_GROUPS: dict[str, Any] = {RAW: RawGroup, COMPRESSED: CompressedGroup, WRITABLE: WritableGroup}


class ChunkStore:
    """Holds the blocks of one state in chunks. Without a `folder`, the chunks stay in memory."""

    def __init__(self, name: int, plan: ChunkPlan, folder: RunFolder | None) -> None:
        self.plan, self.lock, self.version = plan, threading.Condition(), 0
        self.folder, self.has_files = folder, folder is not None or plan.in_place
        """Without a folder, it can still read files that are a checkpoint's, and never its own."""
        seals, library = folder is not None or COMPRESSED in plan.kinds, native.library()
        self.writer = ChunkWriter(folder, self.lock, self.unpin) if seals else None
        kinds = zip(plan.records, plan.kinds, strict=True)
        self.groups = [_GROUPS[kind](plan, record, seals) for record, kind in kinds]
        sizes = (plan.streams, plan.cells, plan.block_rows, plan.device_rows)
        tables = [
            native.AddressTable(library, name, group, *sizes, record.nbytes, self.has_files)
            for group, record in enumerate(plan.records)
            if library
        ]
        self.index, self.chunks = BlockIndex(plan, tables), dict[int, Chunk]()
        self.released: collections.deque[Chunk] = collections.deque()
        """Chunks whose pin was given up where the lock could not be taken."""
        self._open: Chunk | None = None
        self._made = self._unreleased = 0
        self._closed, self._changes_since_update = False, 2**32

    def receive(
        self,
        version: int,
        gives: np.ndarray,
        keeps: np.ndarray,
        first: np.ndarray,
        columns: Sequence[np.ndarray],
    ) -> int:
        """Takes `gives` blocks from each stream, keeps its newest `keeps`, and returns the version.

        Each column is `[blocks, rows, bytes]`: one ring per stream, taken from block `first` on.
        """
        with self.lock:
            self.begin_change(version, needs_room=bool(columns))
            index = self.index
            kept = np.minimum(gives, keeps)
            self._drop(np.maximum(index.held + kept - keeps, 0))
            turns = np.arange(gives.max(), dtype=np.int32)[:, None]
            turn, stream = ((turns < gives) & (turns >= gives - kept)).nonzero()
            if len(stream):
                ring, number = len(columns[0]) // len(gives), index.next[stream] + turns[turn, 0]
                source = stream * ring + (first[stream] + turn) % ring
                self._append(stream, number, columns, source)
            index.next += gives
            index.held += kept
            self._compact()
            return self.version

    def begin_change(self, version: int, needs_room: bool, updates: bool = False) -> None:
        """Moves on from `version`, which must be the current one. The caller holds the lock."""
        self.unpin_released()
        if self.writer and needs_room:
            self.writer.make_room()
        self._check_current(version)
        self.version = (version + 1) % 2**32
        self._changes_since_update = 0 if updates else self._changes_since_update + 1

    def _check_current(self, version: int) -> None:
        self.check_open()
        if version != self.version:
            raise RuntimeError(_MOVED)

    def check_not_updated(self, version: int) -> None:
        """Raises if the writable leaves have been written since the store had `version`."""
        if (self.version - version) % 2**32 > self._changes_since_update:
            raise RuntimeError(_UPDATED)

    def insert(self, stream: np.ndarray, number: np.ndarray, columns: Sequence[np.ndarray]) -> None:
        """Adds blocks that come before each stream's next one, which in a new store is block 0."""
        with self.lock:
            if self.writer:
                self.writer.make_room()
            self._append(stream, number, columns, np.arange(len(stream)))
            np.add.at(self.index.held, stream, 1)

    def copy_into(self, other: "ChunkStore", version: int) -> None:
        """Gives an empty store all of this one's blocks. `version` must be the current one."""
        with self.lock:
            self._check_current(version)
            for chunk in list(self.chunks.values()):
                if chunk.live:
                    other.insert(*self._live_blocks(chunk))
            other.index.next[:] = self.index.next

    def adopt(self, files: Sequence[SealedFile], stream: Any, number: Any, at: np.ndarray) -> None:
        """Makes a chunk of one restored file per group, with live blocks at the positions `at`.

        A store without files reads them into memory. Any other maps them when they are needed.
        """
        with self.lock:
            chunk = self._new_chunk()
            for part, file in zip(chunk.parts, files, strict=True):
                if self.plan.in_place:
                    part.borrow(file)
                elif self.has_files:
                    part.file = file
                else:
                    part.load(file)
            chunk.live, chunk.filled = len(at), files[0].rows // self.plan.block_rows
            self.index.place(chunk, at, stream, number)
            np.add.at(self.index.held, stream, 1)

    def open(self, chunk: Chunk, group: int) -> ChunkPart:
        """Returns a part that is ready to be read, and tells the native reader where it is."""
        part = chunk.parts[group]
        before = part.contents()
        part.open()
        if part.contents() is not before:
            self.index.refresh(chunk)
        return part

    def unsealed(self, chunk: Chunk) -> None:
        """Notes that a part of a chunk has lost its file, and is in memory again."""
        self.index.refresh(chunk)
        if self.writer and self.folder:
            self.writer.write(chunk)

    def stored_bytes(self) -> int:
        with self.lock:
            return sum(part.nbytes for chunk in self.chunks.values() for part in chunk.parts)

    def check_open(self) -> None:
        if self._closed:
            raise RuntimeError(ABSENT)

    def unpin(self, chunk: Chunk) -> None:
        with self.lock:
            chunk.pins -= 1
            self._settle(chunk)
            self._remove_if_unused()

    def unpin_released(self) -> None:
        with self.lock:
            while self.released:
                self.unpin(self.released.popleft())

    def drain(self) -> None:
        with self.lock:
            if self.writer:
                self.writer.drain()

    def close(self) -> None:
        """Frees every chunk. Those that a running save needs are freed when that save ends."""
        with self.lock:
            self.unpin_released()
            self._closed, self._open = True, None
            self.index.close()  # Not `_drop`: a restore that failed half way leaves gaps.
            for chunk in list(self.chunks.values()):
                self._retire(chunk)
            self.drain()
            self._remove_if_unused()

    def _new_chunk(self) -> Chunk:
        parts = [group.new_part() for group in self.groups]
        chunk = self.chunks[self._made] = Chunk(self._made, self.plan.chunk_blocks, parts)
        self._made, self._unreleased = self._made + 1, self._unreleased + 1
        return chunk

    def _append(
        self,
        stream: np.ndarray,
        number: np.ndarray,
        columns: Sequence[np.ndarray],
        source: np.ndarray,
    ) -> None:
        """Stores the blocks `source` of `columns`, which together hold the leaves of all groups."""
        plan, done = self.plan, 0
        while done < len(stream):
            if self._open is None:
                self._open = self._new_chunk()
            chunk, at = self._open, self._open.filled
            count = min(len(stream) - done, plan.chunk_blocks - at)
            taken, rest = slice(done, done + count), iter(columns)
            for part, record in zip(chunk.parts, plan.records, strict=True):
                part.put(at, list(_take(rest, record.nbytes)), source[taken])
            self.index.place(chunk, np.arange(at, at + count), stream[taken], number[taken])
            chunk.filled, chunk.live, done = at + count, chunk.live + count, done + count
            if chunk.filled == plan.chunk_blocks:
                self._open = None
                if self.writer:
                    self.writer.write(chunk)

    def _drop(self, count: np.ndarray) -> None:
        for number, lost in collections.Counter(self.index.drop(count).tolist()).items():
            chunk = self.chunks[number]
            chunk.live -= lost
            if not chunk.live and chunk is not self._open:
                self._retire(chunk)

    def _compact(self) -> None:
        """Moves the live blocks out of the emptiest chunks, which lagging streams keep alive."""
        plan = self.plan
        most = 1.25 * plan.streams * plan.rows / (plan.chunk_blocks * plan.block_rows)
        while len(self.chunks) > most:
            full = (chunk for chunk in self.chunks.values() if chunk is not self._open)
            chunk = min(full, key=lambda chunk: chunk.live / chunk.filled, default=None)
            if chunk is None or chunk.live > 0.875 * chunk.filled:
                return
            stream, number, columns = self._live_blocks(chunk)
            self._append(stream, number, columns, np.arange(len(stream)))
            self._retire(chunk)

    def _live_blocks(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Returns the streams and numbers of a chunk's live blocks, and a copy of their parts."""
        live = self.index.live(chunk)
        cells, columns = chunk.cells[live], [part.blocks(live) for part in chunk.parts]
        return self.index.stream(cells), self.index.number[cells], columns

    def _retire(self, chunk: Chunk) -> None:
        del self.chunks[chunk.number]
        if self.writer:
            self.writer.forget(chunk)
        self._settle(chunk)

    def _settle(self, chunk: Chunk) -> None:
        """Frees the memory and the files of a chunk, as far as nothing needs them."""
        if chunk.pins:
            return
        retired = chunk.number not in self.chunks
        if idle := [x for x in chunk.parts if x.memory is not None and (retired or x.stored)]:
            memory = [part.release() for part in idle]
            if not retired:
                self.index.refresh(chunk)
            del memory  # Until here, the native reader could be copying from it.
        if retired:
            self._unreleased -= 1
            if self.writer and self.folder and any(part.file for part in chunk.parts):
                self.writer.delete(chunk)

    def _remove_if_unused(self) -> None:
        if self._closed and not self._unreleased and self.folder:
            self.folder.remove()


def _take(columns: Iterator[np.ndarray], nbytes: int) -> Iterator[np.ndarray]:
    """Yields the next columns, until together they are `nbytes` wide."""
    while nbytes:
        yield (column := next(columns))
        nbytes -= column.shape[2]
