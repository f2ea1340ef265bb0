"""A chunk, and the bodies that its parts can have.

A body is never given other memory or another file. When a part's bytes move, as from memory to a
file, `ChunkStore.swap` replaces its body. Whoever holds the old body can go on reading it.
"""

import dataclasses
import weakref

import numpy as np

from jaxbuf._files.bundles import Bundles
from jaxbuf._offload.host.chunk_file import ChunkFile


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


def blocks_of(body: Body) -> np.ndarray | None:
    """Returns the `[blocks, rows, bytes]` array, if the body's rows can be copied as they are."""
    return body.blocks if isinstance(body, InMemory | Mapped) else None


def size_of(body: Body) -> int:
    """Returns the bytes that a body takes, on disk or else in memory."""
    if isinstance(body, InMemory):
        return body.blocks.nbytes
    if isinstance(body, Encoded) and body.file is None:
        return len(body.bundles.data)
    assert body.file is not None
    return body.file.sealed.nbytes


class RowsBeforeUpdates:
    """For one save of a writable part: the rows that changed since it began, as they were."""

    def __init__(self) -> None:
        self.rows: dict[int, np.ndarray] = {}


class Chunk:
    """A chunk, whose blocks are appended and never moved. The store's lock guards it."""

    def __init__(self, number: int, blocks: int, bodies: list[Body]) -> None:
        self.number = number
        self.bodies = bodies
        """The body of each group's part."""
        self.cells = np.zeros(blocks, np.int64)
        """The index cell that each block was stored under."""
        self.filled = 0
        """How many blocks have been appended."""
        self.live = 0
        """How many of those the index still points to."""
        self.pins = 0
        """How many saves and file writes need the chunk kept, even if it has no live block."""
        self.shared = False
        """Whether a checkpoint has had its files, so that someone else may be reading them."""
        self.saves: weakref.WeakSet[RowsBeforeUpdates] = weakref.WeakSet()
        """The saves that have yet to copy its writable part."""
