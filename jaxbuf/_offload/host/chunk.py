"""A chunk, and the bodies that its parts can have.

A body is never given other memory or another file. When a part's bytes move, as from memory to a
file, `ChunkStore.swap` replaces its body. Whoever holds the old body can go on reading it.
"""

import ctypes
import dataclasses
import os
import weakref

import numpy as np

from jaxbuf._files.bundles import Bundles
from jaxbuf._offload.host.chunk_file import ChunkFile
from jaxbuf._offload.native import structs
from jaxbuf._offload.native.structs import ChunkStruct, PartStruct


@dataclasses.dataclass(frozen=True, eq=False)
class InMemory:
    """The part is being filled, is waiting to be sealed, or belongs to a plain `Host`."""

    blocks: np.ndarray
    """`[blocks, rows, bytes]`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Unmapped:
    """The part is in a file that no read has needed yet."""

    file: ChunkFile


@dataclasses.dataclass(frozen=True, eq=False)
class Mapped:
    """The part's rows are in a file, as they are."""

    file: ChunkFile
    blocks: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Encoded:
    """The part's rows are compressed: in a mapped file, or without a file in memory."""

    file: ChunkFile | None
    bundles: Bundles


Body = InMemory | Unmapped | Mapped | Encoded


def file_of(body: Body) -> ChunkFile | None:
    return None if isinstance(body, InMemory) else body.file


def size_of(body: Body) -> int:
    """Returns the bytes that a body takes, on disk or else in memory."""
    if isinstance(body, InMemory):
        return body.blocks.nbytes
    if isinstance(body, Encoded) and body.file is None:
        return len(body.bundles.data)
    assert body.file is not None
    return body.file.sealed.nbytes


def _as_struct(body: Body, updates_file: bool) -> PartStruct:
    """Describes a body for C, which may write to its file if `updates_file`."""
    if isinstance(body, InMemory):
        return PartStruct(structs.PLAIN, body.blocks.ctypes.data, in_memory=True)
    if isinstance(body, Unmapped):
        return PartStruct(structs.UNMAPPED)
    if isinstance(body, Encoded):
        bundles = body.bundles
        return PartStruct(
            structs.DELTAS if bundles.has_deltas else structs.ZSTANDARD,
            bundles.data.ctypes.data,
            offsets=bundles.offsets.ctypes.data,
            reference=bundles.reference.content.ctypes.data,
            reference_bytes=len(bundles.reference.content),
            rows=bundles.rows,
            bundle_rows=bundles.bundle_rows,
            in_memory=body.file is None,
        )
    part = PartStruct(structs.PLAIN, body.blocks.ctypes.data)
    if updates_file:
        part.path = os.fsencode(body.file.path)
        part.device = body.file.identity.st_dev
        part.inode = body.file.identity.st_ino
        part.file_bytes = body.file.sealed.nbytes
        part.header_bytes = body.file.sealed.nbytes - body.blocks.nbytes
    return part


class RowsBeforeUpdates:
    """For one save of a writable part: the rows that changed since it began, as they were."""

    def __init__(self, group: int) -> None:
        self.group = group
        self.rows: dict[int, np.ndarray] = {}


class Chunk(ChunkStruct):
    """A chunk, whose blocks are appended and never moved. The store's lock guards it."""

    number: int
    filled: int
    """How many blocks have been appended."""
    live: int
    """How many of those the block table still points to."""
    pins: int
    """How many saves and file writes need the chunk kept, even if it has no live block."""

    __hash__ = object.__hash__

    def __init__(self, number: int, blocks: int, groups: int) -> None:
        self.cells = np.zeros(blocks, np.int64)
        """The cell of the block table that each block was stored under."""
        self._parts = (PartStruct * groups)()
        super().__init__(
            number,
            cells_address=self.cells.ctypes.data,
            parts_address=ctypes.addressof(self._parts),
        )
        self.bodies: dict[int, Body] = {}
        """The body of each group's part."""
        self.shared = False
        """Whether a checkpoint has had its files, so that someone else may be reading them."""
        self.saves: weakref.WeakSet[RowsBeforeUpdates] = weakref.WeakSet()
        """The saves that have yet to copy one of its writable parts."""

    def set_body(self, group: int, body: Body, updates_file: bool) -> None:
        """Keeps a body, and points C at it."""
        self._parts[group] = _as_struct(body, updates_file)
        self.bodies[group] = body
