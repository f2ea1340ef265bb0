"""Stores leaves uncompressed: in memory, and for `Disk` then in a `.npy` file."""

import contextlib
import os
import pathlib

import numpy as np

from jaxbuf._chunks import mapping
from jaxbuf._chunks.chunk import ChunkPart, LeafGroup, map_body, write_file
from jaxbuf._files import npy
from jaxbuf._files.npy import Saver, SealedFile


class RawGroup(LeafGroup):
    def new_part(self) -> ChunkPart:
        return RawPart(self)


class RawPart(ChunkPart):
    _mapped: np.ndarray | None = None
    _private = False
    """Whether no checkpoint has ever had the file, so that nobody else can be reading it."""

    def contents(self) -> np.ndarray | None:
        return self._mapped if self.memory is None else self.memory

    def open(self) -> None:
        if self.contents() is None:
            self._mapped = self._map(self.file)

    def _map(self, file: SealedFile | None) -> np.ndarray:
        assert file is not None
        body = map_body(file, self._header(file.rows))
        return body.reshape(-1, *self.group.shape[1:])

    def _header(self, rows: int) -> bytes:
        return npy.header(self.group.record.dtype(), (rows,))

    def _view(self) -> np.ndarray:
        """Returns the contents without keeping a new map, so it needs a pin and not the lock."""
        held = self.contents() if self._borrowed else self.memory
        return self._map(self.file) if held is None else held

    def blocks(self, positions: np.ndarray) -> np.ndarray:
        contents = self._view()
        if self.memory is None:
            begin = contents.ctypes.data + positions * contents[0].nbytes
            mapping.request(begin, begin + contents[0].nbytes)
        return contents[positions]

    def write(self, path: pathlib.Path | None, old: ChunkPart | None, keep_open: bool) -> None:
        if path is None:
            return
        assert self.memory is not None
        rows = self.memory.shape[0] * self.memory.shape[1]
        head, body = self._header(rows), self.memory.reshape(-1)
        if isinstance(old, RawPart) and old.file and old._reusable(len(head) + len(body)):
            # Reuse keeps the file's name, cached pages and map, which cost more than its bytes do.
            path, self._mapped, old.file = old.file.path, old._mapped, None
            write_file(path, head, body, in_place=True)
        else:
            if old is not None:
                old.delete()
            self._mapped = None
            write_file(path, head, body)
        self._private = True
        self.file = SealedFile(path, rows, npy.checksum(head, body), len(head) + len(body))
        if keep_open and self._mapped is None:
            with contextlib.suppress(OSError):  # The read that needs it will say why.
                self._mapped = self._map(self.file)

    def _reusable(self, size: int) -> bool:
        """Returns whether this dead part's file can be overwritten."""
        assert self.file is not None
        try:
            found = os.stat(self.file.path)
        except OSError:
            return False
        return self._private and (found.st_nlink, found.st_size) == (1, size)

    def load(self, file: SealedFile) -> None:
        self.memory = np.fromfile(file.path, np.uint8, offset=len(self._header(file.rows)))
        self.memory = self.memory.reshape(-1, *self.group.shape[1:])

    def delete(self) -> None:
        self._mapped = None
        super().delete()

    def saver(self, blocks: int) -> Saver:
        def save() -> SealedFile | np.ndarray:
            self._private = False
            if self.file is None or not self._in_its_place:
                return self._view()[:blocks].reshape(-1, self.group.record.nbytes)
            self._map(self.file)  # A file that is missing or cut short must not pass on.
            return self.file

        return save
