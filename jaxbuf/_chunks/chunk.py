"""A chunk, and the interfaces through which each group of leaves stores its part of it."""

import abc
import contextlib
import os
import pathlib
from collections.abc import Sequence

import numpy as np

from jaxbuf._chunks import mapping, native
from jaxbuf._chunks.plan import IN_FLIGHT, ChunkPlan
from jaxbuf._files.npy import Saver, SealedFile
from jaxbuf._step.row_format import RowFormat


class LeafGroup(abc.ABC):
    """The way in which one store keeps a group of leaves. It makes their part of each chunk.

    It reuses the memory of old parts, since fresh pages are slow to touch.
    """

    def __init__(self, plan: ChunkPlan, record: RowFormat, has_writer: bool) -> None:
        self.record, self.shape = record, (plan.chunk_blocks, plan.block_rows, record.nbytes)
        self._spare: list[np.ndarray] = []
        self._most_spare = plan.write_chunks + IN_FLIGHT * has_writer

    @abc.abstractmethod
    def new_part(self) -> "ChunkPart":
        """Returns a part with neither memory nor a file."""

    def lend_memory(self) -> np.ndarray:
        return self._spare.pop() if self._spare else np.empty(self.shape, np.uint8)

    def take_back(self, memory: np.ndarray) -> None:
        if len(self._spare) < self._most_spare and memory.shape == self.shape:
            self._spare.append(memory)


class ChunkPart(abc.ABC):
    """One group's bytes of one chunk. Hold the store's lock, unless a method says otherwise.

    It is filled in `memory`, as `[blocks, rows, bytes]`. If the store has a writer, that then seals
    it, and the memory is released.
    """

    def __init__(self, group: LeafGroup) -> None:
        self.group = group
        self.memory: np.ndarray | None = None
        self.file: SealedFile | None = None
        self._borrowed: os.stat_result | None = None

    def borrow(self, file: SealedFile) -> None:
        """Maps a checkpoint's file. The map keeps its bytes, even if it is deleted or replaced."""
        self.file, self._borrowed = file, file.path.stat()
        self.open()

    @property
    def _in_its_place(self) -> bool:
        """Whether it has a file, and if that is borrowed, whether its path still leads to it."""
        if self.file is None or self._borrowed is None:
            return self.file is not None
        try:
            return os.path.samestat(self.file.path.stat(), self._borrowed)
        except OSError:
            return False

    def put(self, at: int, columns: Sequence[np.ndarray], source: np.ndarray) -> None:
        """Appends at position `at` the blocks `source` of `columns`, each `[N, rows, bytes]`."""
        if self.memory is None:
            self.memory = self.group.lend_memory()
        native.join(self.memory[at : at + len(source)], columns, source)

    def contents(self) -> np.ndarray | None:
        """Returns the `[blocks, rows, bytes]` array, if the native reader can use it as it is."""
        return None

    @abc.abstractmethod
    def open(self) -> None:
        """Maps its file, if reading needs that. An `OSError` names a bad file."""

    @abc.abstractmethod
    def blocks(self, positions: np.ndarray) -> np.ndarray:
        """Returns a copy of some of its blocks."""

    @abc.abstractmethod
    def write(self, path: pathlib.Path | None, old: "ChunkPart | None", keep_open: bool) -> None:
        """Seals the full part, into `path` if there is one, in place of the dead part `old`.

        It needs a pin, not the lock. With `keep_open`, it maps the file at once, as `open` would.
        """

    @abc.abstractmethod
    def load(self, file: SealedFile) -> None:
        """Copies a checkpoint's file into memory."""

    @property
    def stored(self) -> bool:
        """Whether it can do without its `memory`."""
        return self.file is not None

    @property
    def nbytes(self) -> int:
        return self.file.nbytes if self.file else 0 if self.memory is None else self.memory.nbytes

    def release(self) -> object:
        """Gives up its memory, and returns an object to hold until no reader can be using it."""
        memory, self.memory = self.memory, None
        if memory is not None:
            self.group.take_back(memory)
        return memory

    def delete(self) -> None:
        """Removes the file of a dead part. Needs no lock."""
        if self.file is not None:
            with contextlib.suppress(OSError):
                self.file.path.unlink()

    @abc.abstractmethod
    def saver(self, blocks: int) -> Saver:
        """Returns what gives a checkpoint the first `blocks` as they are now."""


class Chunk:
    """A chunk, whose blocks are appended and never moved. The store's lock guards it."""

    def __init__(self, number: int, blocks: int, parts: list[ChunkPart]) -> None:
        self.number, self.parts = number, parts
        self.cells = np.zeros(blocks, np.int64)
        """The index cell that each block was stored under."""
        self.filled = 0
        self.live = 0
        self.pins = 0
        """How many saves and file writes need the chunk kept, even if it has no live block."""


def map_body(file: SealedFile, head: bytes, scattered: bool = True) -> np.ndarray:
    """Maps a file, checks its size and its header, and returns the bytes after that."""
    try:
        contents = mapping.map_file(file.path, file.nbytes, scattered)
        if contents[: len(head)].tobytes() != head:
            raise OSError("its header is damaged")
    except OSError as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise OSError(
            f"Cannot read the chunk {file.path}: {cause}. Its steps are lost to this run; restore "
            "a checkpoint."
        ) from None
    return contents[len(head) :]


def write_file(path: pathlib.Path, head: bytes, body: np.ndarray, in_place: bool = False) -> None:
    """Writes a file, or leaves none. A new one gets its name only once it is whole."""
    draft = path if in_place else path.with_suffix(".partial")
    try:
        with open(draft, "r+b" if in_place else "wb") as file:
            file.write(head)
            file.write(body.data)
        if not in_place:
            os.rename(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
