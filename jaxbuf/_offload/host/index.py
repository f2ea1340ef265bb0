"""The index that says which chunk holds each block of each stream."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbuf._offload.host.chunk import Chunk, blocks_of
from jaxbuf._offload.native.tables import AddressTable
from jaxbuf._offload.plan import ChunkPlan
from jaxbuf._offload.requests import WantedRows


class RowPlaces(NamedTuple):
    """Where some wanted rows are."""

    chunk: np.ndarray
    """Each row's chunk number, or -1 for a row that is masked or on the device."""
    row: np.ndarray
    """Each row's position among the rows of its chunk."""
    any_gone: bool
    """Whether a row should be in a chunk, and is not."""


class BlockIndex:
    """Finds a block by its stream and its number, which counts up modulo 2^32 in each stream.

    There is one *cell* for each stream and each number modulo `plan.cells`. The native library's
    `tables`, one per group, follow every change. The store's lock guards everything here.
    """

    def __init__(self, plan: ChunkPlan, tables: Sequence[AddressTable]) -> None:
        self._plan = plan
        self.tables = tables
        self.next = np.zeros(plan.streams, np.int32)
        """Per stream: the number of its next block."""
        self.held = np.zeros(plan.streams, np.int32)
        """Per stream: how many blocks before that one are stored."""
        self._number = np.zeros(plan.streams * plan.cells, np.int32)
        """Per cell: the number of its block."""
        self._home = np.full(len(self._number), -1, np.int64)
        """Per cell: its chunk's number times `chunk_blocks`, plus its position there; or -1."""

    def find(self, stream: np.ndarray, number: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each block's chunk number (negative if absent) and position in the chunk."""
        cells = self._cell(stream.astype(np.int64), number)
        home = np.where(self._number[cells] == number, self._home[cells], -1)
        return np.divmod(home, self._plan.chunk_blocks)

    def locate(self, wanted: WantedRows, also_recent: bool = False) -> RowPlaces:
        """Finds the wanted rows that are no longer on the device.

        With `also_recent` it also finds those that were handed over, and are still on the device.
        """
        plan = self._plan
        stream, age = wanted.rows
        exists = (stream >= 0) & (stream < plan.streams)
        stream = stream * exists
        fresh = wanted.fresh[stream]
        in_chunk = exists & (age > (fresh if also_recent else plan.device_rows))
        blocks_back, rows_back = np.divmod(age.astype(np.int64) - fresh - 1, plan.block_rows)
        number = (wanted.handed[stream] - 1 - blocks_back).astype(np.int32)
        chunk, position = self.find(stream, number)
        gone = in_chunk & ((chunk < 0) | (age <= fresh))
        row = (position + 1) * plan.block_rows - 1 - rows_back
        return RowPlaces(np.where(in_chunk, chunk, -1), row, bool(gone.any()))

    def live(self, chunk: Chunk) -> np.ndarray:
        """Returns the positions in `chunk` of the blocks that the index still points to."""
        homes = chunk.number * self._plan.chunk_blocks + np.arange(chunk.filled)
        return (self._home[chunk.cells[: chunk.filled]] == homes).nonzero()[0]

    def names(self, chunk: Chunk, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the stream and the number of some live blocks of `chunk`."""
        cells = chunk.cells[positions]
        return cells // self._plan.cells, self._number[cells]

    def place(
        self, chunk: Chunk, positions: np.ndarray, stream: np.ndarray, number: np.ndarray
    ) -> None:
        """Notes that some blocks are at some positions of `chunk`."""
        cells = self._cell(stream, number)
        chunk.cells[positions] = cells
        self._number[cells] = number
        self._home[cells] = chunk.number * self._plan.chunk_blocks + positions
        blocks = np.array([cells, number, positions], np.int64)
        for table, body in zip(self.tables, chunk.bodies, strict=False):
            table.point(chunk.number, blocks, blocks_of(body))

    def repoint(self, chunk: Chunk, group: int) -> None:
        """Tells the native library that one part of a chunk has a new body."""
        if self.tables:
            positions = self.live(chunk)
            cells = chunk.cells[positions]
            blocks = np.array([cells, self._number[cells], positions], np.int64)
            self.tables[group].point(chunk.number, blocks, blocks_of(chunk.bodies[group]))

    def drop(self, count: np.ndarray) -> np.ndarray:
        """Forgets each stream's `count` oldest blocks, and returns their chunks' numbers."""
        later, stream = (np.arange(count.max())[:, None] < count).nonzero()
        cells = self._cell(stream, (self.next - self.held)[stream] + later)
        chunks = self._home[cells] // self._plan.chunk_blocks
        self._home[cells] = -1
        self.held -= count
        for table in self.tables:
            table.remove(cells)
        return chunks

    def release(self, chunk: Chunk) -> None:
        """Lets go of a chunk that has no live block left."""
        for table in self.tables:
            table.release(chunk.number)

    def close(self) -> None:
        """Forgets every block, for good."""
        self._home[:] = -1
        self.held[:] = 0
        for table in self.tables:
            table.close()

    def _cell(self, stream: np.ndarray, number: np.ndarray) -> np.ndarray:
        cells = self._plan.cells
        return stream * cells + (number & (cells - 1))
