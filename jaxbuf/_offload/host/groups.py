"""The interface through which a store keeps one group of leaves."""

import abc
import pathlib
from typing import NamedTuple

import numpy as np

from jaxbuf._files.encodings import FileContents
from jaxbuf._files.exchange import SealedFile
from jaxbuf._offload.host.chunk import Body, Encoded, InMemory, Mapped, file_of
from jaxbuf._offload.host.chunk_file import ChunkFile
from jaxbuf._offload.plan import IN_FLIGHT, WRITABLE, ChunkPlan


class DeadPart(NamedTuple):
    """A part with a file, which no block and no save needs any more."""

    body: Body
    reusable: bool
    """Whether a new part may be written over its file."""

    def delete(self) -> None:
        if file := file_of(self.body):
            file.delete()


class LeafGroup(abc.ABC):
    """Makes the bodies of one group's parts.

    `new_body` and `recycle` need the store's lock. They reuse the memory of earlier parts, since
    fresh pages are slow to touch.
    """

    compresses: bool

    def __init__(self, plan: ChunkPlan, group: int, has_writer: bool) -> None:
        self.record = plan.records[group]
        self.dtype = self.record.dtype()
        self.is_always_mapped = plan.kinds[group] == WRITABLE
        """Whether a file counts as written only once it is mapped. An update cannot fail then."""
        self._shape = (plan.chunk_blocks, plan.block_rows, self.record.nbytes)
        self._spare: list[np.ndarray] = []
        self._most_spare = plan.write_chunks + (IN_FLIGHT if has_writer else 1)

    def new_body(self) -> InMemory:
        return InMemory(self._spare.pop() if self._spare else np.empty(self._shape, np.uint8))

    def recycle(self, body: Body) -> None:
        """Keeps the memory of a body that nothing reads any more, if `new_body` made it."""
        if not isinstance(body, InMemory) or len(self._spare) >= self._most_spare:
            return
        if body.blocks.flags.owndata and body.blocks.shape == self._shape:
            self._spare.append(body.blocks)

    def free_spare_memory(self) -> None:
        self._most_spare = 0
        self._spare.clear()

    def header(self, file: SealedFile) -> bytes:
        """Returns the header that one of this group's files must have."""
        return file.encoding.header(self.dtype, file.rows, file.nbytes)

    def read_body(self, file: SealedFile) -> np.ndarray:
        """Returns a copy of the bytes after a file's header."""
        data = np.empty(file.nbytes - len(self.header(file)), np.uint8)
        with open(file.path, "rb") as source:
            source.seek(len(self.header(file)))
            if source.readinto(data.data) != len(data):
                raise OSError(f"Cannot read {file.path}: it was cut short after it was checked.")
        return data

    def as_blocks(self, data: np.ndarray) -> np.ndarray:
        return data.reshape(-1, *self._shape[1:])

    def as_rows(self, data: np.ndarray) -> np.ndarray:
        return data.reshape(-1, self.record.nbytes)

    @abc.abstractmethod
    def seal(self, body: InMemory, path: pathlib.Path | None, dead: DeadPart | None) -> Body:
        """Returns a full part in its lasting form. Only the writer calls it, without the lock.

        With a `path` the part goes into a file, which takes the place of the file of `dead`.
        """

    @abc.abstractmethod
    def map(self, file: ChunkFile) -> Mapped | Encoded:
        """Returns a body that can be read. An `OSError` names a bad file."""

    @abc.abstractmethod
    def load(self, file: SealedFile) -> Body:
        """Copies a checkpoint's file into memory."""

    @abc.abstractmethod
    def copy_blocks(self, body: Body, positions: np.ndarray) -> np.ndarray:
        """Returns a copy of some blocks of a body that can be read."""

    @abc.abstractmethod
    def contents(self, body: Body, blocks: int) -> FileContents:
        """Returns the first `blocks` of a body that can be read, for a checkpoint to write."""
