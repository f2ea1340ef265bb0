"""The types in which rows pass between a storage and a checkpoint."""

import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxbuf._files.encodings import Encoding, FileContents
from jaxbuf._step.row_format import RowFormat

SEGMENT = np.dtype([("stream", "<i4"), ("first", "<i4"), ("count", "<i4"), ("row", "<i4")])
"""A segment says that `count` rows of a file, from `row` on, are the rows of `stream` from number
`first` on. A stream's oldest stored row is number 0."""


def segments(**columns: np.ndarray) -> np.ndarray:
    """Builds a `SEGMENT` array from its columns, and leaves out the empty segments."""
    table = np.empty(len(columns["count"]), SEGMENT)
    for name, values in columns.items():
        table[name] = values
    return table[table["count"] > 0]


class SealedFile(NamedTuple):
    """A `.npy` file that will never change, and so can be linked."""

    path: pathlib.Path
    rows: int
    checksum: int
    nbytes: int
    encoding: Encoding


@dataclasses.dataclass
class PendingFile:
    """The steps that a checkpoint is about to write to, or link as, one file."""

    record: RowFormat
    segments: np.ndarray
    contents: Callable[[], SealedFile | FileContents]
    """Returns a file to link, or what to write. It is called once, on any thread."""
    block_rows: int = 0
    """For a chunk, the rows in each of its blocks."""
    release: Callable[[], object] = lambda: None
    """Tells the storage that the checkpoint no longer needs these steps."""


class SavedSteps(Protocol):
    """One shard's steps in a checkpoint. Streams are numbered within the shard."""

    def read(self, leaves: Sequence[int], stream: np.ndarray, row: np.ndarray) -> list[np.ndarray]:
        """Returns each leaf's `[N, leaf.nbytes]` bytes at the `[N]` given streams and rows."""

    def chunks(
        self, record: RowFormat, block_rows: int, compressed: bool
    ) -> list[tuple[SealedFile, np.ndarray]]:
        """Returns the verified chunk files and their segments, or [] if their form differs."""
