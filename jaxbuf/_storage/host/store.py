"""One state's blocks on the host: which chunk holds each, and when a chunk can go."""

import functools
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from jaxbuf import _records
from jaxbuf._records import Piece, Sealed
from jaxbuf._storage.host import memory
from jaxbuf._storage.host.chunk import Chunk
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
    """Without a namespace, chunks stay in memory.

    Each stream's blocks are numbered in order, modulo 2^32. The index has one *cell* for each
    stream and each number modulo `plan.cells`.
    """

    def __init__(self, plan: Plan, namespace: Namespace | None) -> None:
        self.plan, self.lock, self.version = plan, threading.Condition(), 0
        self.writer = namespace and Writer(namespace, self.lock, self._written)
        self.chunks: dict[int, Chunk] = {}
        self._row_bytes, self._cells = plan.record.nbytes, plan.cells
        self._next = np.zeros(plan.streams, np.int32)
        self._held = np.zeros(plan.streams, np.int32)
        self._number = np.zeros(plan.streams * plan.cells, np.int32)
        self._home = np.full(len(self._number), -1, np.int64)  # Chunk * chunk_blocks + position.
        self._address = np.zeros(len(self._number), np.int64)  # 0 if absent or not yet mapped.
        self._open: Chunk | None = None
        self._spare: np.ndarray | None = None  # Reused, since fresh pages are slow to touch.
        self._made = self._unreleased = 0
        self._closed = False
        self._prefetcher = namespace and memory.Prefetcher()

    def receive(
        self, version: int, gives: np.ndarray, keeps: np.ndarray, columns: Sequence[np.ndarray]
    ) -> int:
        """Takes one block from each stream in `gives`, and returns the new version.

        Each stream then keeps only its newest `keeps` blocks. `columns` are `[streams, rows, ...]`.
        """
        with self.lock:
            if self.writer and columns:
                self.writer.make_room()
            if version != self.version:
                raise RuntimeError(_SUPERSEDED.format("has already moved its steps off the device"))
            self.version = (version + 1) % 2**32
            self._drop(np.clip(self._held + gives - keeps, 0, self._held))
            stream = np.flatnonzero(gives & (keeps > 0))
            if len(stream):
                chosen = columns if len(stream) == len(gives) else [x[stream] for x in columns]
                self._append(stream, self._next[stream], chosen)
            self._next += gives
            self._held[stream] += 1
            self._compact()
            return self.version

    def insert(self, stream: np.ndarray, number: np.ndarray, columns: Sequence[np.ndarray]) -> None:
        """For a restore: adds blocks, whose numbers count back from 0."""
        with self.lock:
            if self.writer:
                self.writer.make_room()
            self._append(stream, number, columns)
            np.add.at(self._held, stream, 1)

    def adopt(self, sealed: Sealed, stream: np.ndarray, number: np.ndarray, at: np.ndarray) -> None:
        """For a restore: adds the blocks at some positions of a file, which becomes its own."""
        with self.lock:
            chunk = self._new_chunk()
            chunk.sealed, chunk.filled, chunk.live = (
                sealed,
                sealed.rows // self.plan.block_rows,
                len(at),
            )
            cells = chunk.cells[at] = self._cell(stream, number)
            self._number[cells], self._home[cells] = number, self._base(chunk) + at
            np.add.at(self._held, stream, 1)

    def read(self, place: np.ndarray, offsets: Sequence[int], outs: Sequence[np.ndarray]) -> None:
        """Copies the bytes from each of `offsets` on, of some rows, into the matching `outs`.

        `place` is `[3, N]`: streams, block numbers, and rows in the block or -1 for none.
        """
        wanted = np.flatnonzero(place[2] >= 0)
        if not len(wanted) or not outs:
            return
        stream, number, row = place.take(wanted, axis=1).astype(np.int64)
        cells = self._cell(stream, number)
        with self.lock:
            if (self._number[cells] != number).any():
                raise RuntimeError(_GONE)
            if not (address := self._address[cells]).all():
                self._map(cells[address == 0])
                address = self._address[cells]
            address += row * self._row_bytes
            if self._prefetcher:
                width = offsets[-1] - offsets[0] + outs[-1].shape[-1] * outs[-1].itemsize
                self._prefetcher.before(address + offsets[0], width)
            for offset, out in zip(offsets, outs, strict=True):
                memory.gather(out.reshape(-1, out.shape[-1]), wanted, address + offset)
            if self._prefetcher:
                self._prefetcher.after()

    def export(self, handed: np.ndarray, rows: np.ndarray) -> list[Piece]:
        """Pins the chunks that hold each stream's last `rows` rows before block number `handed`."""
        block = self.plan.block_rows
        count = -(-rows // block)
        stream = np.repeat(np.arange(len(count)), count)
        back = count.cumsum()[stream] - np.arange(len(stream))
        number, first = (handed[stream] - back).astype(np.int32), rows[stream] - back * block
        with self.lock:
            cells = self._cell(stream, number)
            if (self._number[cells] != number).any() or (self._home[cells] < 0).any():
                raise RuntimeError(_GONE)
            owner, at = np.divmod(self._home[cells], self.plan.chunk_blocks)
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
            self._closed = True
            self._drop(self._held.copy())
            if (chunk := self._open) is not None:
                self._open = None
                self._retire(chunk)
            self.drain()
            self._remove_if_unused()

    def _cell(self, stream: np.ndarray, number: np.ndarray) -> np.ndarray:
        return stream * self._cells + (number & (self._cells - 1))

    def _base(self, chunk: Chunk) -> int:
        return chunk.number * self.plan.chunk_blocks

    def _live(self, chunk: Chunk) -> np.ndarray:
        """The positions of a chunk's live blocks."""
        homes = self._base(chunk) + np.arange(chunk.filled)
        return np.flatnonzero(self._home[chunk.cells[: chunk.filled]] == homes)

    def _new_chunk(self) -> Chunk:
        chunk = self.chunks[self._made] = Chunk(self.plan, self._made)
        self._made, self._unreleased = self._made + 1, self._unreleased + 1
        return chunk

    def _append(
        self, stream: np.ndarray, number: np.ndarray, columns: Sequence[np.ndarray]
    ) -> None:
        plan, cells, done = self.plan, self._cell(stream, number), 0
        self._number[cells] = number
        while done < len(cells):
            if self._open is None:
                shape = (plan.chunk_blocks, plan.block_rows, self._row_bytes)
                fresh = np.empty(shape, np.uint8) if self._spare is None else self._spare
                self._open, self._spare = self._new_chunk(), None
                self._open.memory = fresh
            chunk, at, byte = self._open, self._open.filled, 0
            assert chunk.memory is not None
            count = min(len(cells) - done, plan.chunk_blocks - at)
            for column in columns:
                part = column[done : done + count].view(np.uint8)
                chunk.memory[at : at + count, :, byte : byte + part.shape[2]] = part
                byte += part.shape[2]
            taken, positions = cells[done : done + count], np.arange(at, at + count)
            chunk.cells[positions], self._home[taken] = taken, self._base(chunk) + positions
            self._address[taken] = memory.address_of(chunk.memory) + positions * plan.block_bytes
            chunk.filled, chunk.live, done = at + count, chunk.live + count, done + count
            if chunk.filled == plan.chunk_blocks:
                self._open = None
                if self.writer:
                    self.writer.write(chunk)

    def _map(self, cells: np.ndarray) -> None:
        if (self._home[cells] < 0).any():
            raise RuntimeError(_GONE)
        for number in np.unique(self._home[cells] // self.plan.chunk_blocks).tolist():
            chunk = self.chunks[number]
            live, begin = self._live(chunk), memory.address_of(chunk.blocks())
            self._address[chunk.cells[live]] = begin + live * self.plan.block_bytes

    def _drop(self, count: np.ndarray) -> None:
        """Forgets each stream's `count` oldest blocks."""
        stream = np.repeat(np.arange(len(count)), count)
        later = np.arange(len(stream)) - (count.cumsum() - count)[stream]
        cells = self._cell(stream, (self._next - self._held)[stream] + later)
        owners = self._home[cells] // self.plan.chunk_blocks
        self._home[cells], self._address[cells] = -1, 0
        self._held -= count
        for number, lost in zip(*np.unique(owners, return_counts=True), strict=True):
            chunk = self.chunks[number]
            chunk.live -= lost
            if not chunk.live and chunk is not self._open:
                self._retire(chunk)

    def _compact(self) -> None:
        """Moves the live blocks out of the emptiest chunks, which lagging streams keep alive."""
        plan = self.plan
        while (
            len(self.chunks) * plan.chunk_blocks * plan.block_rows > 1.25 * plan.streams * plan.rows
        ):
            full = (chunk for chunk in self.chunks.values() if chunk is not self._open)
            chunk = min(full, key=lambda chunk: chunk.live, default=None)
            if chunk is None or chunk.live > 0.875 * plan.chunk_blocks:
                return
            live, blocks = self._live(chunk), chunk.blocks()
            if chunk.memory is None:
                memory.request(
                    memory.address_of(blocks) + live * plan.block_bytes, plan.block_bytes
                )
            cells = chunk.cells[live]
            self._append(cells // self._cells, self._number[cells], [blocks[live]])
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
            self.drain()
            if chunk.sealed is not None and chunk.memory is None:
                chunk.open()  # A file that is missing or cut short must not pass into a checkpoint.
            return chunk.sealed

        piece = Piece(self.plan.record, segments, rows, sealed, self.plan.block_rows)
        piece.release = weakref.finalize(piece, self._unpin, chunk)
        return piece

    def _rows(self, chunk: Chunk, blocks: int) -> np.ndarray:
        contents = chunk.open() if chunk.memory is None else chunk.memory
        return contents[:blocks].reshape(-1, self._row_bytes)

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
            self._address[chunk.cells[self._live(chunk)]] = 0
            self._spare, chunk.memory = chunk.memory, None
        if retired:
            self._unreleased -= 1
            if self.writer and chunk.sealed:
                self.writer.delete(chunk)

    def _remove_if_unused(self) -> None:
        if self._closed and not self._unreleased and self.writer:
            self.writer.namespace.remove()
