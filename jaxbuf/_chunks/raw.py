"""Stores leaves uncompressed: in memory, and for `Disk` then in a `.npy` file."""

import contextlib
import functools
import os
import pathlib
from collections.abc import Sequence

import numpy as np

from jaxbuf._chunks import mapping, native, npy
from jaxbuf._chunks.chunk import ChunkPart, LeafGroup
from jaxbuf._chunks.npy import SealedFile
from jaxbuf._chunks.plan import IN_FLIGHT, ChunkPlan
from jaxbuf._step.row_format import RowFormat


class RawGroup(LeafGroup):
    """Makes `RawPart`s. It reuses the memory of old parts, since fresh pages are slow to touch."""

    def __init__(self, plan: ChunkPlan, record: RowFormat, files: bool) -> None:
        self.record, self.shape = record, (plan.chunk_blocks, plan.block_rows, record.nbytes)
        self.header = functools.cache(lambda rows: npy.header(record.dtype(), (rows,)))
        self._spare: list[np.ndarray] = []
        self._most_spare = plan.write_chunks + IN_FLIGHT * files

    def new_part(self, file: SealedFile | None = None) -> ChunkPart:
        if file is not None:
            return RawPart(self, None, file)
        return RawPart(self, self._spare.pop() if self._spare else np.empty(self.shape, np.uint8))

    def take_back(self, memory: np.ndarray) -> None:
        if len(self._spare) < self._most_spare:
            self._spare.append(memory)


class RawPart(ChunkPart):
    def __init__(
        self, group: RawGroup, memory: np.ndarray | None, file: SealedFile | None = None
    ) -> None:
        self._group, self._memory, self.file = group, memory, file
        self._mapped: np.ndarray | None = None
        self._shared = file is not None
        """Whether a checkpoint has ever had the file, so that someone else may be reading it."""

    def put(self, at: int, columns: Sequence[np.ndarray], source: np.ndarray) -> None:
        assert self._memory is not None
        native.join(self._memory[at : at + len(source)], columns, source)

    def contents(self) -> np.ndarray | None:
        return self._mapped if self._memory is None else self._memory

    def open(self) -> np.ndarray:
        if (contents := self.contents()) is None:
            contents = self._mapped = self._map()
        return contents

    def _map(self) -> np.ndarray:
        """Maps the file anew, and checks its size and header against what was written."""
        assert self.file is not None
        path, rows, _ = self.file
        head = self._group.header(rows)
        try:
            contents = mapping.map_file(path, len(head) + rows * self._group.record.nbytes)
            if contents[: len(head)].tobytes() != head:
                raise OSError("its header is damaged")
        except OSError as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise OSError(
                f"Cannot read the chunk {path}: {cause}. Its steps are lost to this run; restore "
                "a checkpoint."
            ) from None
        return contents[len(head) :].reshape(-1, *self._group.shape[1:])

    def write(self, path: pathlib.Path, old: ChunkPart | None, keep_open: bool) -> None:
        assert self._memory is not None
        rows = self._memory.shape[0] * self._memory.shape[1]
        head, body = self._group.header(rows), self._memory.reshape(-1)
        if isinstance(old, RawPart) and old.file and old._reusable(len(head) + len(body)):
            path, self._mapped, old.file = old.file.path, old._mapped, None
            _write(path, "r+b", head, body)
        else:  # A new file gets its name only once it is whole.
            if old is not None:
                old.delete()
            self._mapped = None
            _write(path.with_suffix(".partial"), "wb", head, body, rename=path)
        self.file = SealedFile(path, rows, npy.checksum(head, body))
        if keep_open and self._mapped is None:
            with contextlib.suppress(OSError):  # The read that needs it will say why.
                self._mapped = self._map()

    def _reusable(self, size: int) -> bool:
        """Returns whether this dead part's file can be overwritten, as nobody else ever had it."""
        # Reuse keeps the file's name, cached pages and map, which cost more than its bytes do.
        assert self.file is not None
        try:
            found = os.stat(self.file.path)
        except OSError:
            return False
        return not self._shared and (found.st_nlink, found.st_size) == (1, size)

    def release(self) -> object:
        memory, self._memory = self._memory, None
        if memory is not None:
            self._group.take_back(memory)
        return memory

    def delete(self) -> None:
        self._mapped = None
        if self.file is not None:
            with contextlib.suppress(OSError):
                self.file.path.unlink()

    def saved_rows(self, blocks: int) -> np.ndarray:
        contents = self._map() if self._memory is None else self._memory
        return contents[:blocks].reshape(-1, self._group.record.nbytes)

    def saved_file(self) -> SealedFile | None:
        self._shared = True
        if self.file is not None:
            self._map()  # A file that is missing or cut short must not pass into a checkpoint.
        return self.file


def _write(
    path: pathlib.Path, mode: str, head: bytes, body: np.ndarray, rename: pathlib.Path | None = None
) -> None:
    try:
        with open(path, mode) as file:
            file.write(head)
            file.write(body.data)
        if rename is not None:
            os.rename(path, rename)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise
