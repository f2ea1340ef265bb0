"""The ways in which a `.npy` file can hold rows. `docs/reference/format.md` specifies each."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbuf._files import bundles, deltas, npy
from jaxbuf._files.bundles import Bundles, UndecodableRows

__all__ = ["Compressed", "Encoding", "FileContents", "Raw", "UndecodableRows", "described_by"]

MOST_BUNDLE_BYTES = 1 << 20


class FileContents(NamedTuple):
    """A `.npy` file of `rows` rows: the dtype and shape in its header, and the bytes after that."""

    dtype: np.dtype
    shape: tuple[int, ...]
    body: np.ndarray
    rows: int
    encoding: "Encoding"


@dataclasses.dataclass(frozen=True)
class Raw:
    """The file is an array with one record for each row."""

    compresses = False

    def describe(self) -> dict[str, int]:
        """Returns what the file's description in a checkpoint's listing says of its encoding."""
        return {}

    def contents(self, dtype: np.dtype, rows: np.ndarray) -> FileContents:
        """Returns the file for `[N, bytes]` rows, each of which is a record of `dtype`."""
        return FileContents(dtype, (len(rows),), rows, len(rows), self)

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
class Compressed:
    """The file is an array of bytes, which holds the rows in bundles. Its methods are `Raw`'s."""

    bundle_rows: int
    has_deltas: bool = False
    compresses = True

    def describe(self) -> dict[str, int]:
        return {"bundle_rows": self.bundle_rows} | ({"deltas": True} if self.has_deltas else {})

    def contents(self, data: np.ndarray, rows: int) -> FileContents:
        """Returns the file for so many rows, which are already encoded."""
        return FileContents(data.dtype, data.shape, data, rows, self)

    def header(self, dtype: np.dtype, rows: int, file_bytes: int) -> bytes:
        return npy.header(np.dtype(np.uint8), (file_bytes - npy.BYTES_HEADER,))

    def fits_size(self, rows: int, width: int, file_bytes: int) -> bool:
        if type(self.bundle_rows) is not int or type(self.has_deltas) is not bool:
            return False
        # These limits bound the memory that decoding can take.
        most_rows = max(MOST_BUNDLE_BYTES // (width or 1), 1)
        if self.has_deltas:
            most_rows = min(most_rows, deltas.MOST_BUNDLE_ROWS)
        if not 1 <= self.bundle_rows <= most_rows:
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
        return Bundles(body, rows, width, self.bundle_rows, self.has_deltas, name)


Encoding = Raw | Compressed


def described_by(description: Mapping[str, Any]) -> Encoding:
    """Returns the encoding that a file's description in a checkpoint's listing gives it."""
    if "bundle_rows" not in description:
        return Raw()
    return Compressed(description["bundle_rows"], description.get("deltas", False))
