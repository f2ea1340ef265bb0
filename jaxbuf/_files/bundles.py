"""Compressed rows, in *bundles* of a few rows that can each be decoded alone.

The encoded form is a table of little-endian uint32 offsets, followed by the Zstandard frames that
they bound: first a *reference*, then the bundles. A bundle holds either its rows, with the
reference as Zstandard's dictionary, or their deltas, with the reference as their background.
`docs/reference/format.md` specifies both.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard

from jaxbuf._files import deltas

MOST_DICTIONARY_BYTES = 1 << 17
MOST_BYTES = 1 << 31
"""The most that one encoded array may hold."""


class Reference:
    """The bytes that a file's bundles refer to, such as a frame that shows a game's background."""

    def __init__(self, content: bytes) -> None:
        self.content = np.frombuffer(content, np.uint8)
        self.frame = zstandard.ZstdCompressor(write_checksum=True).compress(content)

    @classmethod
    def decoded(cls, frame: bytes, most_bytes: int) -> "Reference":
        """Returns one object for equal frames, since many files have the same."""
        if not 0 <= zstandard.frame_content_size(frame) <= most_bytes:
            raise zstandard.ZstdError("its first frame has a size that is out of range")
        if (known := _decoded.get(frame)) is None:
            known = _decoded[frame] = cls(zstandard.ZstdDecompressor().decompress(frame))
        return known

    def as_dictionary(self) -> zstandard.ZstdCompressionDict | None:
        if len(self.content) < 8:  # Zstandard ignores a shorter one.
            return None
        return zstandard.ZstdCompressionDict(self.content.tobytes(), zstandard.DICT_TYPE_RAWCONTENT)


_decoded: weakref.WeakValueDictionary[bytes, Reference] = weakref.WeakValueDictionary()


def joined(frames: Sequence[Any]) -> np.ndarray:
    """Returns the encoded form of a reference's frame and those of its bundles."""
    offsets = np.cumsum([4 * (len(frames) + 1), *map(len, frames)], dtype="<u4")
    return np.frombuffer(b"".join([offsets.tobytes(), *frames]), np.uint8)


class UndecodableRows(OSError):
    """Encoded rows cannot be decoded."""

    def __init__(self, file: str, cause: str) -> None:
        self.cause = cause
        super().__init__(
            f"Cannot read the chunk {file}: it is damaged ({cause}). Its steps are lost to this "
            "run; restore a checkpoint."
        )


class Bundles:
    """Decodes `rows` rows of `row_bytes` each from their encoded form. Any thread may use it.

    The native decoder relies on what the constructor checks: the offsets and the reference's size.
    """

    def __init__(
        self,
        data: np.ndarray,
        rows: int,
        row_bytes: int,
        bundle_rows: int,
        has_deltas: bool,
        name: str,
    ) -> None:
        self.data = data
        self.rows = rows
        self.row_bytes = row_bytes
        self.bundle_rows = bundle_rows
        self.has_deltas = has_deltas
        self._name = name
        self.offsets = self._checked_offsets()
        """A copy, so that later damage to a file cannot lead a read astray."""
        self.reference = self._checked_reference()

    def _checked_offsets(self) -> np.ndarray:
        table = 4 * (-(-self.rows // self.bundle_rows) + 2)
        if len(self.data) < table:
            raise self._damaged("it is too short for its offsets")
        offsets = self.data[:table].copy().view("<u4")
        ascending = (offsets[:-1] < offsets[1:]).all()
        if not ascending or offsets[0] != table or offsets[-1] != len(self.data):
            raise self._damaged("its offsets are out of range")
        return offsets

    def _checked_reference(self) -> Reference:
        most_bytes = self.row_bytes if self.has_deltas else MOST_DICTIONARY_BYTES
        try:
            reference = Reference.decoded(bytes(self._frame(-1)), most_bytes)
        except zstandard.ZstdError as error:
            raise self._damaged(error) from None
        if self.has_deltas and len(reference.content) != self.row_bytes:
            raise self._damaged("its background is not one row")
        return reference

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Returns the `[N, row_bytes]` bytes of some rows."""
        out = np.empty((len(rows), self.row_bytes), np.uint8)
        bundle = rows // self.bundle_rows
        order = np.argsort(bundle, kind="stable")
        numbers, begins = np.unique(bundle[order], return_index=True)
        dictionary = None if self.has_deltas else self.reference.as_dictionary()
        decompressor = zstandard.ZstdDecompressor(dictionary)
        for number, some in zip(numbers.tolist(), np.split(order, begins[1:]), strict=False):
            out[some] = self._decode(number, decompressor)[rows[some] % self.bundle_rows]
        return out

    def _decode(self, bundle: int, decompressor: zstandard.ZstdDecompressor) -> np.ndarray:
        """Returns a bundle's rows. It never takes much more memory than they do."""
        rows = min(self.bundle_rows, self.rows - bundle * self.bundle_rows)
        plain_bytes = rows * self.row_bytes
        most_bytes = deltas.most_bytes(rows, self.row_bytes) if self.has_deltas else plain_bytes
        frame = self._frame(bundle)
        try:
            if zstandard.frame_content_size(frame) > most_bytes:
                raise self._damaged("a bundle is too large")
            content = decompressor.decompress(frame, max_output_size=most_bytes)
            if self.has_deltas:
                return deltas.decode(content, rows, self.reference.content)
        except (zstandard.ZstdError, deltas.WrongSize) as error:
            raise self._damaged(error) from None
        if len(content) != plain_bytes:
            raise self._damaged("a bundle does not have the size of its rows")
        return np.frombuffer(content, np.uint8).reshape(rows, self.row_bytes)

    def _frame(self, bundle: int) -> memoryview:
        begin, end = self.offsets[bundle + 1 : bundle + 3].tolist()
        return self.data[begin:end].data

    def _damaged(self, cause: object) -> UndecodableRows:
        return UndecodableRows(self._name, str(cause))
