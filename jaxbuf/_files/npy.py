"""The `.npy` files that hold rows, and the types that pass them to and from a checkpoint."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from jaxbuf._files.bundles import Bundles
from jaxbuf._step.row_format import RowFormat

FILE_BYTES = 1 << 25
"""The size that chunks and a checkpoint's other files aim for."""
BYTES_HEADER = 128
"""The size of the header of a flat array of bytes."""


@functools.lru_cache(maxsize=64)
def header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Returns the header that precedes an array's bytes in its `.npy` file."""
    # A chunk's header is compared byte for byte, so its spelling must not follow NumPy's version.
    descr, shape = np.lib.format.dtype_to_descr(dtype), tuple(map(int, shape))
    text = ascii({"descr": descr, "fortran_order": False, "shape": shape})
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text.encode()


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def checksum(head: bytes, body: np.ndarray) -> int:
    digest = xxhash.xxh3_64(head)
    digest.update(body.data)
    return digest.intdigest()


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


Saver = Callable[[], SealedFile | Bundles | np.ndarray]
"""Returns some rows as a file to link, in their encoded form, or as `[rows, bytes]`."""


@dataclasses.dataclass
class PendingFile:
    """The steps that a checkpoint is about to write to, or link as, one file."""

    record: RowFormat
    segments: np.ndarray
    contents: Saver
    compressed: bool = False
    block_rows: int = 0
    """For a chunk, the rows in each of its blocks."""
    release: Callable[[], object] = lambda: None
    """Tells the store that the checkpoint no longer needs these steps."""


class SavedSteps(Protocol):
    """One shard's steps in a checkpoint. Streams are numbered within the shard."""

    def read(self, leaves: Sequence[int], stream: np.ndarray, row: np.ndarray) -> list[np.ndarray]:
        """Returns each leaf's `[N, leaf.nbytes]` bytes at the `[N]` given streams and rows."""

    def chunks(
        self, record: RowFormat, block_rows: int, bundle_rows: int
    ) -> list[tuple[SealedFile, np.ndarray]]:
        """Returns the verified chunk files and their segments, or [] if their form differs."""
