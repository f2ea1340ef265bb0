"""The index that says which chunk holds each block of each stream."""

from collections.abc import Sequence

import numpy as np

from jaxbuf._chunks import native
from jaxbuf._chunks.chunk import Chunk
from jaxbuf._chunks.plan import ChunkPlan


class BlockIndex:
    """Finds a block by its stream and its number, which counts up modulo 2^32 in each stream.

    There is one *cell* for each stream and each number modulo `plan.cells`. The native reader's
    `tables`, one per group, follow every change. The store's lock guards everything here.
    """

    def __init__(self, plan: ChunkPlan, tables: Sequence[native.AddressTable]) -> None:
        self._plan, self._cells, self.tables = plan, plan.cells, tables
        self.next = np.zeros(plan.streams, np.int32)
        """Per stream: the number of its next block."""
        self.held = np.zeros(plan.streams, np.int32)
        """Per stream: how many blocks before that one are stored."""
        self.number = np.zeros(plan.streams * plan.cells, np.int32)
        self._home = np.full(len(self.number), -1, np.int64)  # Chunk * chunk_blocks + position.

    def cell(self, stream: np.ndarray, number: np.ndarray) -> np.ndarray:
        return stream * self._cells + (number & (self._cells - 1))

    def stream(self, cells: np.ndarray) -> np.ndarray:
        return cells // self._cells

    def find(self, stream: np.ndarray, number: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each block's chunk number (negative if absent) and position in the chunk."""
        cells = self.cell(stream.astype(np.int64), number)
        home = np.where(self.number[cells] == number, self._home[cells], -1)
        return np.divmod(home, self._plan.chunk_blocks)

    def live(self, chunk: Chunk) -> np.ndarray:
        """Returns the positions in `chunk` of the blocks that the index still points to."""
        homes = chunk.number * self._plan.chunk_blocks + np.arange(chunk.filled)
        return (self._home[chunk.cells[: chunk.filled]] == homes).nonzero()[0]

    def place(self, chunk: Chunk, at: np.ndarray, stream: np.ndarray, number: np.ndarray) -> None:
        """Notes that some blocks are at the positions `at` of `chunk`."""
        cells = chunk.cells[at] = self.cell(stream, number)
        self.number[cells], self._home[cells] = number, chunk.number * self._plan.chunk_blocks + at
        self._publish(chunk, np.array([cells, number, at], np.int64))

    def refresh(self, chunk: Chunk) -> None:
        """Tells the native reader that a chunk's contents have moved."""
        if self.tables:
            cells = chunk.cells[at := self.live(chunk)]
            self._publish(chunk, np.array([cells, self.number[cells], at], np.int64))

    def _publish(self, chunk: Chunk, blocks: np.ndarray) -> None:
        for table, part in zip(self.tables, chunk.parts, strict=False):
            table.point(blocks, part.contents())

    def drop(self, count: np.ndarray) -> np.ndarray:
        """Forgets each stream's `count` oldest blocks, and returns their chunks' numbers."""
        later, stream = (np.arange(count.max())[:, None] < count).nonzero()
        cells = self.cell(stream, (self.next - self.held)[stream] + later)
        owners = self._home[cells] // self._plan.chunk_blocks
        self._home[cells] = -1
        self.held -= count
        for table in self.tables:
            table.point(np.array([cells] * 3, np.int64), None)
        return owners

    def close(self) -> None:
        """Forgets every block, for good."""
        self._home[:], self.held[:] = -1, 0
        for table in self.tables:
            table.close()
