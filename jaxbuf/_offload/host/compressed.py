"""Stores leaves compressed: in memory for `Host`, and in a `.npy` file for `Disk`."""

import pathlib

import numpy as np

from jaxbuf._files.compressing import Compressor
from jaxbuf._files.encodings import Compressed, Encoding, FileContents
from jaxbuf._files.exchange import SealedFile
from jaxbuf._offload.host import chunk_file
from jaxbuf._offload.host.chunk import Body, Encoded, InMemory, Unmapped
from jaxbuf._offload.host.chunk_file import ChunkFile
from jaxbuf._offload.host.groups import DeadPart, LeafGroup
from jaxbuf._offload.plan import ChunkPlan


class CompressedGroup(LeafGroup):
    compresses = True

    def __init__(self, plan: ChunkPlan, group: int, has_writer: bool) -> None:
        super().__init__(plan, group, has_writer)
        self._compressor = self._new_compressor()

    def seal(self, body: InMemory, path: pathlib.Path | None, dead: DeadPart | None) -> Body:
        contents = self._compressor.compress(self.as_rows(body.blocks))
        if dead is not None:
            dead.delete()
        if path is None:
            return self._encoded(None, contents.body, contents.rows, contents.encoding, "in memory")
        return Unmapped(chunk_file.write(path, contents))

    def map(self, file: ChunkFile) -> Encoded:
        # Pages hold many bundles each, so reading ahead soon has the whole file in memory.
        file, data = file.map(self.header(file.sealed), scattered=False)
        return self._encoded(file, data, file.sealed.rows, file.sealed.encoding, str(file.path))

    def load(self, file: SealedFile) -> Body:
        return self._encoded(None, self.read_body(file), file.rows, file.encoding, str(file.path))

    def copy_blocks(self, body: Body, positions: np.ndarray) -> np.ndarray:
        if isinstance(body, InMemory):
            return body.blocks[positions]
        assert isinstance(body, Encoded)
        block_rows = self._shape[1]
        rows = positions[:, None] * block_rows + np.arange(block_rows)
        return self.as_blocks(body.bundles.take(rows.reshape(-1)))

    def contents(self, body: Body, blocks: int) -> FileContents:
        if isinstance(body, InMemory):  # The writer's thread may be using the group's compressor.
            return self._new_compressor().compress(self.as_rows(body.blocks[:blocks]))
        assert isinstance(body, Encoded)
        bundles = body.bundles
        encoding = Compressed(bundles.bundle_rows, bundles.has_deltas)
        return encoding.contents(bundles.data, bundles.rows)

    def _new_compressor(self) -> Compressor:
        return Compressor(self.record.nbytes, self.record.spec.nbytes)

    def _encoded(
        self, file: ChunkFile | None, data: np.ndarray, rows: int, encoding: Encoding, name: str
    ) -> Encoded:
        assert isinstance(encoding, Compressed)
        return Encoded(file, encoding.bundles(data, rows, self.record.nbytes, name))
