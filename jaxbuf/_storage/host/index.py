"""Where each stream's blocks are."""

import numpy as np

from jaxbuf._storage.host.chunk import Chunk
from jaxbuf._storage.host.plan import Plan


class Index:
    """Each stream's blocks are numbered in order, modulo 2^32.

    There is one *cell* for each stream and each number modulo `plan.cells`. The store's lock
    guards everything here.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._cells = plan, plan.cells
        self.next = np.zeros(plan.streams, np.int32)
        """Per stream: the number of its next block."""
        self.held = np.zeros(plan.streams, np.int32)
        """Per stream: how many blocks before that one are stored."""
        self.number = np.zeros(plan.streams * plan.cells, np.int32)
        self.address = np.zeros(len(self.number), np.int64)
        """Per cell: the block's first byte in memory, or 0 if it is absent or not yet mapped."""
        self._home = np.full(len(self.number), -1, np.int64)  # Chunk * chunk_blocks + position.

    def cell(self, stream: np.ndarray, number: np.ndarray) -> np.ndarray:
        return stream * self._cells + (number & (self._cells - 1))

    def stream(self, cells: np.ndarray) -> np.ndarray:
        return cells // self._cells

    def homes(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each block's chunk number, which is negative if it is absent, and its position there."""
        return np.divmod(self._home[cells], self._plan.chunk_blocks)

    def live(self, chunk: Chunk) -> np.ndarray:
        """The positions of a chunk's live blocks."""
        homes = chunk.number * self._plan.chunk_blocks + np.arange(chunk.filled)
        return np.flatnonzero(self._home[chunk.cells[: chunk.filled]] == homes)

    def place(self, chunk: Chunk, at: np.ndarray, stream: np.ndarray, number: np.ndarray) -> None:
        """Notes that some blocks are at the positions `at` of `chunk`."""
        cells = chunk.cells[at] = self.cell(stream, number)
        self.number[cells], self._home[cells] = number, chunk.number * self._plan.chunk_blocks + at

    def point(self, chunk: Chunk, at: np.ndarray, begin: int) -> None:
        """Notes that `chunk`, which has live blocks at `at`, begins at the address `begin`."""
        self.address[chunk.cells[at]] = begin + at * self._plan.block_bytes

    def unpoint(self, chunk: Chunk) -> None:
        """Forgets the addresses into `chunk`, before its memory goes."""
        self.address[chunk.cells[self.live(chunk)]] = 0

    def clear(self) -> None:
        """Forgets every block."""
        self._home[:], self.address[:], self.held[:] = -1, 0, 0

    def drop(self, count: np.ndarray) -> np.ndarray:
        """Forgets each stream's `count` oldest blocks, and returns their chunks' numbers."""
        stream = np.repeat(np.arange(len(count)), count)
        later = np.arange(len(stream)) - (count.cumsum() - count)[stream]
        cells = self.cell(stream, (self.next - self.held)[stream] + later)
        owners = self._home[cells] // self._plan.chunk_blocks
        self._home[cells], self.address[cells] = -1, 0
        self.held -= count
        return owners
