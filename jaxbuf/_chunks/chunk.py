"""A chunk, and the protocol by which a group of leaves keeps its part of one."""

import abc
import pathlib
from collections.abc import Sequence

import numpy as np

from jaxbuf._chunks.npy import SealedFile
from jaxbuf._step.row_format import RowFormat


class ChunkPart(abc.ABC):
    """One group's bytes of one chunk. Hold the store's lock, unless a method says otherwise."""

    file: SealedFile | None = None

    @abc.abstractmethod
    def put(self, at: int, columns: Sequence[np.ndarray], source: np.ndarray) -> None:
        """Stores from position `at` on the blocks `source` of `[N, rows, bytes]` columns."""

    @abc.abstractmethod
    def contents(self) -> np.ndarray | None:
        """The `[blocks, rows, bytes]` array, if it can be read without opening a file."""

    @abc.abstractmethod
    def open(self) -> np.ndarray:
        """The contents, from the file if need be. Raises an `OSError` that names a bad file."""

    @abc.abstractmethod
    def write(self, path: pathlib.Path, old: "ChunkPart | None", keep_open: bool) -> None:
        """Gives the full part a file: `path`, or that of the dead `old`, which is else deleted.

        It needs a pin, not the lock. With `keep_open`, `contents` go on without a call of `open`.
        """

    @abc.abstractmethod
    def release(self) -> object:
        """Lets go of its memory. The result keeps that alive until no reader can be using it."""

    @abc.abstractmethod
    def delete(self) -> None:
        """Removes the file of a dead part. Needs no lock."""

    @abc.abstractmethod
    def saved_rows(self, blocks: int) -> np.ndarray:
        """The `[rows, bytes]` of its first blocks, for a checkpoint. Needs a pin, not the lock."""

    @abc.abstractmethod
    def saved_file(self) -> SealedFile | None:
        """Its file, if it has one, for a checkpoint to link to. Needs a pin, not the lock."""


class LeafGroup(abc.ABC):
    """One way to store some leaves, in one store."""

    record: RowFormat

    @abc.abstractmethod
    def new_part(self, file: SealedFile | None = None) -> ChunkPart:
        """An empty part; or one that takes over a checkpoint's `file`."""


class Chunk:
    """Blocks are appended and never changed. The store's lock guards every attribute."""

    def __init__(self, number: int, blocks: int, parts: list[ChunkPart]) -> None:
        self.number, self.parts = number, parts
        self.cells = np.zeros(blocks, np.int64)
        """The index cell that each block was stored under."""
        self.filled = 0
        self.live = 0
        self.pins = 0
        """The saves and writes that need it, whether or not a block is live."""
        self.in_memory = True

    @property
    def sealed(self) -> bool:
        """Whether each part has its file."""
        return all(part.file for part in self.parts)
