"""Stores leaves compressed: in memory for `Host`, and in a `.npy` file for `Disk`."""

import contextlib
import pathlib

import numpy as np

from jaxbuf._chunks.chunk import ChunkPart, LeafGroup, map_body, write_file
from jaxbuf._files import bundles, npy
from jaxbuf._files.bundles import Bundles, Dictionary
from jaxbuf._files.npy import Saver, SealedFile

_PARTS_PER_DICTIONARY = 128


class CompressedGroup(LeafGroup):
    """Its parts share a dictionary, which is renewed now and then as the data drifts."""

    _dictionary: Dictionary | None = None
    _encoded = 0

    def new_part(self) -> ChunkPart:
        return CompressedPart(self)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Only the writer's thread calls it."""
        if self._encoded % _PARTS_PER_DICTIONARY == 0:
            self._dictionary = Dictionary.sampled_from(rows)
        self._encoded += 1
        return bundles.encode(rows, self._dictionary)


class CompressedPart(ChunkPart):
    """It is read from `memory` while it has any, and afterwards from `encoded`."""

    group: CompressedGroup
    encoded: Bundles | None = None

    def _bundles(self, data: np.ndarray, rows: int, name: object) -> Bundles:
        width = self.group.record.nbytes
        return Bundles(data, rows, width, bundles.bundle_rows(width), str(name))

    def _map(self, file: SealedFile) -> Bundles:
        head = npy.header(np.dtype(np.uint8), (file.nbytes - npy.BYTES_HEADER,))
        # Pages hold many bundles each, so reading ahead soon has the whole file in memory.
        return self._bundles(map_body(file, head, scattered=False), file.rows, file.path)

    def open(self) -> None:
        if self.encoded is None and self.file is not None:
            self.encoded = self._map(self.file)

    def blocks(self, positions: np.ndarray) -> np.ndarray:
        if self.memory is not None:
            return self.memory[positions]
        self.open()
        assert self.encoded is not None
        _, block, width = self.group.shape
        rows = positions[:, None] * block + np.arange(block)
        return self.encoded.take(rows.reshape(-1)).reshape(-1, block, width)

    def write(self, path: pathlib.Path | None, old: ChunkPart | None, keep_open: bool) -> None:
        assert self.memory is not None
        rows = self.memory.reshape(-1, self.group.record.nbytes)
        body = self.group.encode(rows)
        if old is not None:
            old.delete()
        if path is None:
            self.encoded = self._bundles(body, len(rows), "in memory")
            return
        write_file(path, head := npy.header(body.dtype, body.shape), body)
        self.file = SealedFile(path, len(rows), npy.checksum(head, body), len(head) + len(body))
        if keep_open:
            with contextlib.suppress(OSError):  # The read that needs it will say why.
                self.encoded = self._map(self.file)

    def load(self, file: SealedFile) -> None:
        data = np.fromfile(file.path, np.uint8, offset=npy.BYTES_HEADER)
        self.encoded = self._bundles(data, file.rows, file.path)

    @property
    def stored(self) -> bool:
        return self.file is not None or self.encoded is not None

    @property
    def nbytes(self) -> int:
        return super().nbytes if self.file or self.encoded is None else len(self.encoded.data)

    def delete(self) -> None:
        self.encoded = None
        super().delete()

    def saver(self, blocks: int) -> Saver:
        def save() -> SealedFile | Bundles | np.ndarray:
            if self.file is not None and self._in_its_place:
                self._map(self.file)  # A file that is missing or cut short must not pass on.
                return self.file
            if self.encoded is not None:
                return self.encoded
            assert self.memory is not None
            return self.memory[:blocks].reshape(-1, self.group.record.nbytes)

        return save
