"""A fixed number of blocks: first in memory, then perhaps in a file."""

import contextlib
import functools
import os
import pathlib

import numpy as np

from jaxbuf import _records
from jaxbuf._records import Record, Sealed
from jaxbuf._storage.host import memory
from jaxbuf._storage.host.plan import Plan


class Chunk:
    """Blocks are appended and never changed. The store's lock guards every attribute."""

    def __init__(self, plan: Plan, number: int) -> None:
        self.plan, self.number = plan, number
        self.cells = np.zeros(plan.chunk_blocks, np.int64)
        """The index cell that each block was stored under."""
        self.filled = 0
        self.live = 0
        self.pins = 0
        """The saves and writes that need it, whether or not a block is live."""
        self.memory: np.ndarray | None = None
        """`[blocks, rows, bytes]`, until it is sealed."""
        self.sealed: Sealed | None = None
        self._mapped: np.ndarray | None = None

    def blocks(self) -> np.ndarray:
        """The `[filled, rows, bytes]` contents. A sealed chunk is mapped on first use."""
        if self.memory is not None:
            return self.memory[: self.filled]
        if self._mapped is None:
            self._mapped = self.open()
        return self._mapped

    def open(self) -> np.ndarray:
        """A new map of the sealed file, checked against what was written."""
        assert self.sealed is not None
        plan, path = self.plan, self.sealed.path
        head = _header(plan.record, self.sealed.rows)
        try:
            contents = memory.map_file(path, len(head) + self.filled * plan.block_bytes)
            if contents[: len(head)].tobytes() != head:
                raise OSError("its header is damaged")
        except OSError as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise OSError(
                f"Cannot read the chunk {path}: {cause}. Its steps are lost to this run; restore "
                "a checkpoint."
            ) from None
        return contents[len(head) :].reshape(self.filled, plan.block_rows, -1)

    def write(self, path: pathlib.Path) -> Sealed:
        """Writes the file, which gets its name only once it is whole. Needs a pin, not the lock."""
        rows = self.filled * self.plan.block_rows
        head, body = _header(self.plan.record, rows), self.blocks().reshape(-1)
        partial = os.fspath(path).removesuffix(".npy") + ".partial"  # pathlib is slow.
        try:
            with open(partial, "wb") as file:
                file.write(head)
                file.write(body.data)
            os.rename(partial, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise
        return Sealed(path, rows, _records.checksum(head, body))

    def delete(self) -> None:
        """Unmaps and removes the file, if there is one."""
        self._mapped = None
        if self.sealed is not None:
            with contextlib.suppress(OSError):
                self.sealed.path.unlink()


@functools.lru_cache(maxsize=64)
def _header(record: Record, rows: int) -> bytes:
    return _records.header(record.dtype(), (rows,))
