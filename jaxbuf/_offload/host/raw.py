"""Stores leaves uncompressed: in memory, and for `Disk` then in a `.npy` file."""

import pathlib

import numpy as np

from jaxbuf._files import mapping
from jaxbuf._files.encodings import FileContents, Raw
from jaxbuf._files.exchange import SealedFile
from jaxbuf._offload.host import chunk_file
from jaxbuf._offload.host.chunk import Body, InMemory, Mapped, Unmapped
from jaxbuf._offload.host.chunk_file import ChunkFile
from jaxbuf._offload.host.groups import DeadPart, LeafGroup


class RawGroup(LeafGroup):
    compresses = False

    def seal(self, body: InMemory, path: pathlib.Path | None, dead: DeadPart | None) -> Body:
        assert path is not None
        contents = self.contents(body, len(body.blocks))
        if dead is not None:
            if reused := _overwrite(dead, contents):
                return reused
            dead.delete()
        return Unmapped(chunk_file.write(path, contents))

    def map(self, file: ChunkFile) -> Mapped:
        file, data = file.map(self.header(file.sealed))
        return Mapped(file, self.as_blocks(data))

    def load(self, file: SealedFile) -> Body:
        return InMemory(self.as_blocks(self.read_body(file)))

    def copy_blocks(self, body: Body, positions: np.ndarray) -> np.ndarray:
        assert isinstance(body, InMemory | Mapped)
        if isinstance(body, Mapped):
            block_bytes = body.blocks[0].nbytes
            begin = body.blocks.ctypes.data + positions * block_bytes
            mapping.request(begin, begin + block_bytes)
        return body.blocks[positions]

    def contents(self, body: Body, blocks: int) -> FileContents:
        assert isinstance(body, InMemory | Mapped)
        rows = self.as_rows(body.blocks[:blocks])
        if isinstance(body, Mapped):
            mapping.request_all(rows)
        return Raw().contents(self.dtype, rows)


def _overwrite(dead: DeadPart, contents: FileContents) -> Body | None:
    """Returns the body of a new part that was written over a dead one, or None if it was not."""
    old = dead.body
    assert isinstance(old, Unmapped | Mapped)
    file = old.file.overwrite(contents) if dead.reusable else None
    if file is None:
        return None
    return Mapped(file, old.blocks) if isinstance(old, Mapped) else Unmapped(file)
