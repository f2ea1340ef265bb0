"""The table that says which chunk holds each block of each stream."""

import ctypes
from typing import NamedTuple

import numpy as np

from jaxbuf._offload.host.chunk import Chunk
from jaxbuf._offload.native.structs import CELL, StoreStruct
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


class BlockTable:
    """Finds a block by its stream and its number, which counts up modulo 2^32 in each stream.

    There is one *cell* for each stream and each number modulo `plan.cells`. The native library
    reads and writes the same arrays, through `struct`. The store's lock guards everything here.
    """

    def __init__(self, plan: ChunkPlan, struct: StoreStruct) -> None:
        self._plan = plan
        self.next = np.zeros(plan.streams, np.int32)
        """Per stream: the number of its next block."""
        self.held = np.zeros(plan.streams, np.int32)
        """Per stream: how many blocks before that one are stored."""
        cells = np.zeros(plan.streams * plan.cells, CELL)
        self._chunk = cells["chunk"]
        """Per cell: the number of the chunk that holds its block, or -1."""
        self._number = cells["number"]
        self._position = cells["position"]
        self._chunk[:] = -1
        struct.index = cells.ctypes.data  # `index` is C's name for this table.
        struct.next = self.next.ctypes.data
        struct.held = self.held.ctypes.data

    def find(self, stream: np.ndarray, number: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each block's chunk number (negative if absent) and position in the chunk."""
        cells = self._cell(stream.astype(np.int64), number)
        chunk = np.where(self._number[cells] == number, self._chunk[cells], -1)
        return chunk, self._position[cells].astype(np.int64)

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
        """Returns the positions in `chunk` of the blocks that the table still points to."""
        cells = chunk.cells[: chunk.filled]
        in_chunk = self._chunk[cells] == chunk.number
        return np.flatnonzero(in_chunk & (self._position[cells] == np.arange(chunk.filled)))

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
        self._chunk[cells] = chunk.number
        self._number[cells] = number
        self._position[cells] = positions

    def drop(self, count: np.ndarray) -> np.ndarray:
        """Forgets each stream's `count` oldest blocks, and returns their chunks' numbers."""
        later, stream = (np.arange(count.max())[:, None] < count).nonzero()
        cells = self._cell(stream, (self.next - self.held)[stream] + later)
        chunks = self._chunk[cells]
        self._chunk[cells] = -1
        self.held -= count
        return chunks

    def close(self) -> None:
        """Forgets every block, for good."""
        self._chunk[:] = -1
        self.held[:] = 0

    def _cell(self, stream: np.ndarray, number: np.ndarray) -> np.ndarray:
        cells = self._plan.cells
        return stream * cells + (number & (cells - 1))


class ChunkSlots:
    """Lets C find a chunk: its address is in the slot of its number modulo the count of slots."""

    def __init__(self, chunks: dict[int, Chunk], struct: StoreStruct) -> None:
        self._chunks = chunks
        self._struct = struct
        self._next_number = 0
        self._make(2)

    def _make(self, count: int) -> None:
        self._slots = (ctypes.c_void_p * count)()
        self._struct.slots = ctypes.addressof(self._slots)
        self._struct.slot_count = count
        for chunk in self._chunks.values():
            self.add(chunk)

    def new_number(self) -> int:
        """Returns a number that no chunk has had, and whose slot is free."""
        if 2 * len(self._chunks) >= len(self._slots):
            self._make(2 * len(self._slots))
        while self._slots[self._next_number % len(self._slots)]:
            self._next_number += 1
        self._next_number += 1
        return self._next_number - 1

    def add(self, chunk: Chunk) -> None:
        self._slots[chunk.number % len(self._slots)] = ctypes.addressof(chunk)

    def remove(self, chunk: Chunk) -> None:
        self._slots[chunk.number % len(self._slots)] = None
