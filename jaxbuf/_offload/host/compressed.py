"""Stores leaves compressed: in memory for `Host`, and in a `.npy` file for `Disk`."""

import pathlib

import numpy as np

from jaxbuf._files import bundles, npy
from jaxbuf._files.bundles import Dictionary
from jaxbuf._files.encodings import FileContents, Zstandard
from jaxbuf._files.exchange import SealedFile
from jaxbuf._offload.host import chunk_file
from jaxbuf._offload.host.chunk import Body, Encoded, InMemory, Unmapped
from jaxbuf._offload.host.chunk_file import ChunkFile
from jaxbuf._offload.host.groups import DeadPart, LeafGroup
from jaxbuf._offload.plan import ChunkPlan

_PARTS_PER_DICTIONARY = 128


class CompressedGroup(LeafGroup):
    """Its parts share a dictionary, which is renewed now and then as the data drifts."""

    encoding: Zstandard

    def __init__(self, plan: ChunkPlan, group: int, has_writer: bool) -> None:
        super().__init__(plan, group, has_writer)
        self.encoding = Zstandard.for_width(self.record.nbytes)
        self._dictionary: Dictionary | None = None
        self._parts_sealed = 0

    def seal(self, body: InMemory, path: pathlib.Path | None, dead: DeadPart | None) -> Body:
        rows = self.as_rows(body.blocks)
        if self._parts_sealed % _PARTS_PER_DICTIONARY == 0:
            self._dictionary = Dictionary.sampled_from(rows)
        self._parts_sealed += 1
        data = bundles.encode(rows, self._dictionary)
        if dead is not None:
            dead.delete()
        if path is None:
            return self._encoded(None, data, len(rows), "in memory")
        return Unmapped(chunk_file.write(path, npy.header(data.dtype, data.shape), data, len(rows)))

    def map(self, file: ChunkFile) -> Encoded:
        # Pages hold many bundles each, so reading ahead soon has the whole file in memory.
        file, data = file.map(self.header(file.sealed), scattered=False)
        return self._encoded(file, data, file.sealed.rows, str(file.path))

    def load(self, file: SealedFile) -> Body:
        return self._encoded(None, self.read_body(file), file.rows, str(file.path))

    def copy_blocks(self, body: Body, positions: np.ndarray) -> np.ndarray:
        if isinstance(body, InMemory):
            return body.blocks[positions]
        assert isinstance(body, Encoded)
        block_rows = self._shape[1]
        rows = positions[:, None] * block_rows + np.arange(block_rows)
        return self.as_blocks(body.bundles.take(rows.reshape(-1)))

    def contents(self, body: Body, blocks: int) -> FileContents:
        if isinstance(body, InMemory):
            return self.encoding.encode(self.record.dtype(), self.as_rows(body.blocks[:blocks]))
        assert isinstance(body, Encoded)
        return FileContents.of_bytes(body.bundles.data, body.bundles.rows)

    def _encoded(self, file: ChunkFile | None, data: np.ndarray, rows: int, name: str) -> Encoded:
        return Encoded(file, self.encoding.bundles(data, rows, self.record.nbytes, name))
