"""The ways in which a `.npy` file can hold rows. `docs/format.md` specifies each."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbuf._files import bundles, npy
from jaxbuf._files.bundles import Bundles, UndecodableRows

__all__ = ["Encoding", "FileContents", "Raw", "UndecodableRows", "Zstandard", "described_by"]

_MOST_BUNDLE_BYTES = 1 << 20


class FileContents(NamedTuple):
    """A `.npy` file of `rows` rows: the dtype and shape in its header, and the bytes after that."""

    dtype: np.dtype
    shape: tuple[int, ...]
    body: np.ndarray
    rows: int

    @classmethod
    def of_bytes(cls, data: np.ndarray, rows: int) -> "FileContents":
        return cls(data.dtype, data.shape, data, rows)


@dataclasses.dataclass(frozen=True)
class Raw:
    """The file is an array with one record for each row."""

    compresses = False

    def describe(self) -> dict[str, int]:
        """Returns what the file's entry in a checkpoint's index says of its encoding."""
        return {}

    def encode(self, dtype: np.dtype, rows: np.ndarray) -> FileContents:
        """Returns the file for `[N, bytes]` rows, each of which is a record of `dtype`."""
        return FileContents(dtype, (len(rows),), rows, len(rows))

    def header(self, dtype: np.dtype, rows: int, file_bytes: int) -> bytes:
        """Returns the header that jaxbuf writes for so many rows."""
        return npy.header(dtype, (rows,))

    def fits_size(self, rows: int, width: int, file_bytes: int) -> bool:
        """Returns whether a file of this size can hold so many rows of `width` bytes."""
        return width > 0 and 10 < file_bytes - rows * width < 10 + 2**16

    def fits_array(self, head: bytes, array: np.ndarray, rows: int, width: int) -> bool:
        """Returns whether the array in a file, under the header `head`, can be those rows."""
        return (*array.shape, array.itemsize) == (rows, width)

    def take(
        self, body: np.ndarray, rows: int, width: int, places: np.ndarray, name: str
    ) -> np.ndarray:
        """Returns the `[N, width]` bytes of some rows of the file `name`, perhaps not copied."""
        consecutive = (np.diff(places) == 1).all()
        return body.reshape(rows, -1)[slice(places[0], places[-1] + 1) if consecutive else places]

    def check_rows(self, body: np.ndarray, rows: int, width: int, name: str) -> None:
        """Raises unless every row can be decoded."""


@dataclasses.dataclass(frozen=True)
class Zstandard:
    """The file is an array of bytes, which holds the rows compressed. Its methods are `Raw`'s."""

    bundle_rows: int
    compresses = True

    @classmethod
    def for_width(cls, width: int) -> "Zstandard":
        return cls(bundles.bundle_rows(width))

    def describe(self) -> dict[str, int]:
        return {"bundle_rows": self.bundle_rows}

    def encode(self, dtype: np.dtype, rows: np.ndarray) -> FileContents:
        return FileContents.of_bytes(bundles.encode(rows), len(rows))

    def header(self, dtype: np.dtype, rows: int, file_bytes: int) -> bytes:
        return npy.header(np.dtype(np.uint8), (file_bytes - npy.BYTES_HEADER,))

    def fits_size(self, rows: int, width: int, file_bytes: int) -> bool:
        # These limits bound the memory that decoding can take.
        most_rows = max(_MOST_BUNDLE_BYTES // (width or 1), 1)
        if type(self.bundle_rows) is not int or not 1 <= self.bundle_rows <= most_rows:
            return False
        return 0 < rows * width < bundles.MOST_BYTES and file_bytes > 4 * (rows // self.bundle_rows)

    def fits_array(self, head: bytes, array: np.ndarray, rows: int, width: int) -> bool:
        return head == npy.header(np.dtype(np.uint8), (array.nbytes,))

    def take(
        self, body: np.ndarray, rows: int, width: int, places: np.ndarray, name: str
    ) -> np.ndarray:
        return self.bundles(body, rows, width, name).take(places)

    def check_rows(self, body: np.ndarray, rows: int, width: int, name: str) -> None:
        # The first row of each bundle decodes all of it.
        self.take(body, rows, width, np.arange(0, rows, self.bundle_rows), name)

    def bundles(self, body: np.ndarray, rows: int, width: int, name: str) -> Bundles:
        return Bundles(body, rows, width, self.bundle_rows, name)


Encoding = Raw | Zstandard


def described_by(entry: Mapping[str, Any]) -> Encoding:
    """Returns the encoding that a file's entry in a checkpoint's index gives it."""
    return Zstandard(entry["bundle_rows"]) if "bundle_rows" in entry else Raw()
