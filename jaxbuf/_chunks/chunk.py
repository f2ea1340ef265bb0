"""A chunk, and the interfaces through which each group of leaves stores its part of it."""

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
        """Appends at position `at` the blocks `source` of `columns`, each `[N, rows, bytes]`."""

    @abc.abstractmethod
    def contents(self) -> np.ndarray | None:
        """Returns the `[blocks, rows, bytes]` array, or None if a file must be opened first."""

    @abc.abstractmethod
    def open(self) -> np.ndarray:
        """Returns the contents, mapping the file if needed. An `OSError` names a bad file."""

    @abc.abstractmethod
    def write(self, path: pathlib.Path, old: "ChunkPart | None", keep_open: bool) -> None:
        """Writes the full part to `path` and deletes the dead part `old`, or reuses its file.

        It needs a pin, not the lock. With `keep_open`, it maps the file at once, as `open` would.
        """

    @abc.abstractmethod
    def release(self) -> object:
        """Gives up its memory, and returns an object to hold until no reader can be using it."""

    @abc.abstractmethod
    def delete(self) -> None:
        """Removes the file of a dead part. Needs no lock."""

    @abc.abstractmethod
    def saved_rows(self, blocks: int) -> np.ndarray:
        """Returns its first `blocks` as `[rows, bytes]`, for a save. Needs a pin, not the lock."""

    @abc.abstractmethod
    def saved_file(self) -> SealedFile | None:
        """Returns its file, if any, for a checkpoint to link to. Needs a pin, not the lock."""


class LeafGroup(abc.ABC):
    """The way in which one store keeps a group of leaves. It makes their part of each chunk."""

    record: RowFormat

    @abc.abstractmethod
    def new_part(self, file: SealedFile | None = None) -> ChunkPart:
        """Returns an empty part, or one that takes over a checkpoint's `file`."""


class Chunk:
    """A chunk, whose blocks are appended and never changed. The store's lock guards it."""

    def __init__(self, number: int, blocks: int, parts: list[ChunkPart]) -> None:
        self.number, self.parts = number, parts
        self.cells = np.zeros(blocks, np.int64)
        """The index cell that each block was stored under."""
        self.filled = 0
        self.live = 0
        self.pins = 0
        """How many saves and file writes need the chunk kept, even if it has no live block."""
        self.in_memory = True

    @property
    def sealed(self) -> bool:
        """Whether each part has its file."""
        return all(part.file for part in self.parts)
