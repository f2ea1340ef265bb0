"""One state's blocks on the host: which chunk holds each, and when a chunk can go."""

import collections
import functools
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from jaxbuf import _records
from jaxbuf._records import Piece, Sealed
from jaxbuf._storage.host import memory
from jaxbuf._storage.host.chunk import Chunk
from jaxbuf._storage.host.index import Index
from jaxbuf._storage.host.namespace import Namespace
from jaxbuf._storage.host.plan import Plan
from jaxbuf._storage.host.writer import Writer

_SUPERSEDED = (
    "This state has been superseded: a later state of the same Host or Disk buffer {}. Such a "
    "buffer has one live history. Always rebind the state; to branch, use jaxbuf.save and "
    "jaxbuf.restore; under pmap or shard_map, call init on each device."
)
_GONE = _SUPERSEDED.format("has overwritten steps that it needs")


class Store:
    """Without a namespace, chunks stay in memory."""

    def __init__(self, plan: Plan, namespace: Namespace | None) -> None:
        self.plan, self.lock, self.version = plan, threading.Condition(), 0
        self.writer = Writer(namespace, self.lock, self._written) if namespace else None
        self.chunks: dict[int, Chunk] = {}
        self.index, self.row_bytes = Index(plan), plan.record.nbytes
        self._open: Chunk | None = None
        self._spare: np.ndarray | None = None  # Reused, since fresh pages are slow to touch.
        self._made = self._unreleased = 0
        self._closed = False
        self._released: collections.deque[Chunk] = collections.deque()
        self.prefetcher = memory.Prefetcher() if namespace else None

    def receive(
        self,
        version: int,
        gives: np.ndarray,
        keeps: np.ndarray,
        first: np.ndarray,
        columns: Sequence[np.ndarray],
    ) -> int:
        """Takes `gives` blocks from each stream, keeps its newest `keeps`, and returns the version.

        `columns` are `[blocks, rows, words]`: a ring per stream, whose blocks from `first` on go.
        """
        with self.lock:
            self._unpin_released()
            if self.writer and columns:
                self.writer.make_room()
            if version != self.version:
                raise RuntimeError(_SUPERSEDED.format("has already moved its steps off the device"))
            self.version = (version + 1) % 2**32
            index = self.index
            kept = np.minimum(gives, keeps)
            self._drop(np.maximum(index.held + kept - keeps, 0))
            turns = np.arange(gives.max(), dtype=np.int32)[:, None]
            turn, stream = np.nonzero((turns < gives) & (turns >= gives - kept))
            if len(stream):
                ring, number = len(columns[0]) // len(gives), index.next[stream] + turns[turn, 0]
                source = stream * ring + (first[stream] + turn) % ring
                self._append(stream, number, columns, source)
            index.next += gives
            index.held += kept
            self._compact()
            return self.version

    def insert(self, stream: np.ndarray, number: np.ndarray, columns: Sequence[np.ndarray]) -> None:
        """For a restore: adds blocks, whose numbers count back from 0."""
        with self.lock:
            if self.writer:
                self.writer.make_room()
            self._append(stream, number, columns, np.arange(len(stream)))
            np.add.at(self.index.held, stream, 1)

    def adopt(self, sealed: Sealed, stream: np.ndarray, number: np.ndarray, at: np.ndarray) -> None:
        """For a restore: adds the blocks at some positions of a file, which becomes its own."""
        with self.lock:
            chunk = self._new_chunk()
            chunk.sealed, chunk.live = sealed, len(at)
            chunk.filled = sealed.rows // self.plan.block_rows
            self.index.place(chunk, at, stream, number)
            np.add.at(self.index.held, stream, 1)

    def addresses(self, stream: np.ndarray, number: np.ndarray) -> np.ndarray:
        """The addresses of some blocks, whose chunks are mapped if need be. Hold the lock."""
        index, cells = self.index, self.index.cell(stream, number)
        if (index.number[cells] != number).any():
            raise RuntimeError(_GONE)
        if (address := index.address[cells]).all():
            return address
        owners, _ = index.homes(cells[address == 0])
        if (owners < 0).any():
            raise RuntimeError(_GONE)
        for chunk in (self.chunks[owner] for owner in set(owners.tolist())):
            index.point(chunk, index.live(chunk), memory.address_of(chunk.blocks()))
        return index.address[cells]

    def export(self, handed: np.ndarray, rows: np.ndarray) -> list[Piece]:
        """Pins the chunks that hold each stream's last `rows` rows before block number `handed`."""
        block = self.plan.block_rows
        count = -(-rows // block)
        stream = np.repeat(np.arange(len(count)), count)
        back = count.cumsum()[stream] - np.arange(len(stream))
        number, first = (handed[stream] - back).astype(np.int32), rows[stream] - back * block
        with self.lock:
            cells = self.index.cell(stream, number)
            owner, at = self.index.homes(cells)
            if (self.index.number[cells] != number).any() or (owner < 0).any():
                raise RuntimeError(_GONE)
            dead = np.maximum(-first, 0)
            found = _records.segments(
                stream=stream, first=first + dead, count=block - dead, row=at * block + dead
            )
            order = np.argsort(owner, kind="stable")
            numbers, begins = np.unique(owner[order], return_index=True)
            groups = np.split(found[order], begins[1:])
            return [self._pin(self.chunks[n], x) for n, x in zip(numbers, groups, strict=False)]

    def drain(self) -> None:
        """Waits for the files that are being written or deleted."""
        with self.lock:
            if self.writer:
                self.writer.drain()

    def close(self) -> None:
        """Frees everything; what a save still needs, when that save ends."""
        with self.lock:
            self._unpin_released()
            self._closed, self._open = True, None
            self.index.clear()  # Not `_drop`: a restore that failed half way leaves gaps.
            for chunk in list(self.chunks.values()):
                self._retire(chunk)
            self.drain()
            self._remove_if_unused()

    def _new_chunk(self) -> Chunk:
        chunk = self.chunks[self._made] = Chunk(self.plan, self._made)
        self._made, self._unreleased = self._made + 1, self._unreleased + 1
        return chunk

    def _append(
        self,
        stream: np.ndarray,
        number: np.ndarray,
        columns: Sequence[np.ndarray],
        source: np.ndarray,
    ) -> None:
        """Stores the blocks at the positions `source` of `columns`."""
        plan, done = self.plan, 0
        while done < len(stream):
            if self._open is None:
                shape = (plan.chunk_blocks, plan.block_rows, self.row_bytes)
                fresh = np.empty(shape, np.uint8) if self._spare is None else self._spare
                self._open, self._spare = self._new_chunk(), None
                self._open.memory = fresh
            chunk, at, byte = self._open, self._open.filled, 0
            assert chunk.memory is not None
            count = min(len(stream) - done, plan.chunk_blocks - at)
            taken, positions = slice(done, done + count), np.arange(at, at + count)
            chosen = _slice_if_even(source[taken])
            for column in columns:
                part = column[chosen].view(np.uint8)
                chunk.memory[at : at + count, :, byte : byte + part.shape[2]] = part
                byte += part.shape[2]
            self.index.place(chunk, positions, stream[taken], number[taken])
            self.index.point(chunk, positions, memory.address_of(chunk.memory))
            chunk.filled, chunk.live, done = at + count, chunk.live + count, done + count
            if chunk.filled == plan.chunk_blocks:
                self._open = None
                if self.writer:
                    self.writer.write(chunk)

    def _drop(self, count: np.ndarray) -> None:
        """Forgets each stream's `count` oldest blocks."""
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
            chunk = min(full, key=lambda chunk: chunk.live, default=None)
            if chunk is None or chunk.live > 0.875 * plan.chunk_blocks:
                return
            live, blocks = self.index.live(chunk), chunk.blocks()
            if chunk.memory is None:
                begin = memory.address_of(blocks) + live * plan.block_bytes
                memory.request(begin, begin + plan.block_bytes)
            cells = chunk.cells[live]
            self._append(self.index.stream(cells), self.index.number[cells], [blocks], live)
            self._retire(chunk)

    def _retire(self, chunk: Chunk) -> None:
        del self.chunks[chunk.number]
        if self.writer:
            self.writer.forget(chunk)
        self._settle(chunk)

    def _pin(self, chunk: Chunk, segments: np.ndarray) -> Piece:
        chunk.pins += 1
        rows = functools.partial(self._rows, chunk, chunk.filled)

        def sealed() -> Sealed | None:
            if self.writer:
                with self.lock:
                    self.writer.wait_for(chunk)
            if chunk.sealed is not None and chunk.memory is None:
                chunk.open()  # A file that is missing or cut short must not pass into a checkpoint.
            return chunk.sealed

        piece = Piece(self.plan.record, segments, rows, sealed, self.plan.block_rows)
        # The collector may drop an unwritten piece in the middle of a read, under this thread's
        # lock. So its finalizer frees nothing, and only leaves a note.
        note = weakref.finalize(piece, self._released.append, chunk)

        def release() -> None:
            note()
            with self.lock:
                self._unpin_released()

        piece.release = release
        return piece

    def _unpin_released(self) -> None:
        while self._released:
            self._unpin(self._released.popleft())

    def _rows(self, chunk: Chunk, blocks: int) -> np.ndarray:
        contents = chunk.open() if chunk.memory is None else chunk.memory
        return contents[:blocks].reshape(-1, self.row_bytes)

    def _unpin(self, chunk: Chunk) -> None:
        with self.lock:
            chunk.pins -= 1
            self._settle(chunk)
            self._remove_if_unused()

    def _written(self, chunk: Chunk, sealed: Sealed | None) -> None:
        chunk.sealed = sealed
        self._unpin(chunk)

    def _settle(self, chunk: Chunk) -> None:
        """Frees the memory and the file of a chunk, as far as nothing needs them."""
        if chunk.pins:
            return
        retired = chunk.number not in self.chunks
        if chunk.memory is not None and (retired or chunk.sealed):
            self.index.unpoint(chunk)
            self._spare, chunk.memory = chunk.memory, None
        if retired:
            self._unreleased -= 1
            if self.writer and chunk.sealed:
                self.writer.delete(chunk)

    def _remove_if_unused(self) -> None:
        if self._closed and not self._unreleased and self.writer:
            self.writer.namespace.remove()


def _slice_if_even(positions: np.ndarray) -> np.ndarray | slice:
    """Evenly spaced positions, as those of level streams are, as a slice: it makes no copy."""
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    even = step > 0 and (positions[1:] - positions[:-1] == step).all()
    return slice(positions[0], positions[-1] + 1, step) if even else positions
