"""Compresses rows with Zstandard, in *bundles* of a few rows that can each be decoded alone.

The encoded form is a table of little-endian uint32 offsets, followed by the frames that they bound:
first a dictionary, then the bundles. `docs/format.md` specifies it.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard

_BUNDLE_BYTES = 1 << 15
_SMALLEST_BUNDLE_BYTES = 1 << 11
"""A bundle takes 17 bytes beyond its contents, which this keeps below 1%."""
_MOST_ROWS = 64
MOST_DICTIONARY_BYTES = 1 << 17
MOST_BYTES = 1 << 31
"""The most that one encoded array may hold."""


def bundle_rows(row_bytes: int) -> int:
    """Returns how many rows go into a bundle. More compress better, and take longer to read."""
    return max(min(_BUNDLE_BYTES // row_bytes, _MOST_ROWS), -(-_SMALLEST_BUNDLE_BYTES // row_bytes))


class Dictionary:
    """Some rows that bundles may refer to, such as frames that show a game's background."""

    def __init__(self, content: bytes) -> None:
        self.frame = zstandard.ZstdCompressor(write_checksum=True).compress(content)
        self.options: dict[str, Any] = {}
        if len(content) >= 8:  # Zstandard ignores a shorter one.
            kind = zstandard.DICT_TYPE_RAWCONTENT
            self.options["dict_data"] = zstandard.ZstdCompressionDict(content, dict_type=kind)
            zstandard.ZstdDecompressor(**self.options)  # It is digested once, before threads meet.

    @classmethod
    def sampled_from(cls, rows: np.ndarray) -> "Dictionary":
        """Takes a bundle's worth from all over `[N, bytes]` rows, but at most a 128th of them."""
        count = bundle_rows(rows.shape[1])
        some = rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]
        return cls(some.tobytes()[: min(rows.nbytes // 128, MOST_DICTIONARY_BYTES)])

    @classmethod
    def decoded(cls, frame: bytes) -> "Dictionary":
        """Returns one object for equal frames, so that their bundles can be decoded together."""
        if (known := _decoded.get(frame)) is None:
            if not 0 <= zstandard.frame_content_size(frame) <= MOST_DICTIONARY_BYTES:
                raise zstandard.ZstdError("the dictionary's size is out of range")
            known = _decoded[frame] = cls(zstandard.ZstdDecompressor().decompress(frame))
        return known


_decoded: weakref.WeakValueDictionary[bytes, Dictionary] = weakref.WeakValueDictionary()


def encode(rows: np.ndarray, dictionary: Dictionary | None = None) -> np.ndarray:
    """Returns the encoded form of `[N, bytes]` rows. It lets other threads run meanwhile."""
    rows = np.ascontiguousarray(rows)
    each = bundle_rows(rows.shape[1])
    dictionary = dictionary or Dictionary.sampled_from(rows)
    settings = zstandard.ZstdCompressionParameters.from_level(
        1, source_size=each * rows.shape[1], write_checksum=True, write_content_size=False
    )
    options: dict[str, Any] = {}
    if shared := dictionary.options.get("dict_data"):
        kind = zstandard.DICT_TYPE_RAWCONTENT
        options["dict_data"] = own = zstandard.ZstdCompressionDict(shared.as_bytes(), kind)
        own.precompute_compress(compression_params=settings)
    compressor: Any = zstandard.ZstdCompressor(compression_params=settings, **options)
    found = compressor.multi_compress_to_buffer(
        [rows[i : i + each] for i in range(0, len(rows), each)]
    )
    frames = [dictionary.frame, *(found[i] for i in range(len(found)))]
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
    """Decodes `rows` rows of `row_bytes` each from their encoded form. Any thread may use it."""

    def __init__(
        self, data: np.ndarray, rows: int, row_bytes: int, bundle_rows: int, name: str
    ) -> None:
        self.data = data
        self.rows = rows
        self.row_bytes = row_bytes
        self.bundle_rows = bundle_rows
        self.name = name
        table = 4 * (-(-rows // bundle_rows) + 2)
        if len(data) < table:
            raise self._damaged("it is too short for its offsets")
        self.offsets = data[:table].view("<u4")
        try:
            self.dictionary = Dictionary.decoded(bytes(self._frame(-1)))
        except zstandard.ZstdError as error:
            raise self._damaged(error) from None

    def _frame(self, bundle: int) -> memoryview:
        begin, end = self.offsets[bundle + 1 : bundle + 3].tolist()
        if not self.offsets.nbytes <= begin < end <= len(self.data):
            raise self._damaged("its offsets are out of range")
        return self.data[begin:end].data

    def _damaged(self, cause: object) -> UndecodableRows:
        return UndecodableRows(self.name, str(cause))

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Returns the `[N, row_bytes]` bytes of some rows."""
        out = np.empty((len(rows), self.row_bytes), np.uint8)
        bundle = rows // self.bundle_rows
        order = np.argsort(bundle, kind="stable")
        numbers, begins = np.unique(bundle[order], return_index=True)
        places = np.split(order, begins[1:])
        step = batch_size(self.bundle_rows * self.row_bytes)
        for first in range(0, len(numbers), step):
            found = decode([(self, x) for x in numbers[first : first + step].tolist()])
            for content, place in zip(found, places[first : first + step], strict=True):
                matrix = np.frombuffer(content, np.uint8).reshape(-1, self.row_bytes)
                out[place] = matrix[rows[place] % self.bundle_rows]
        return out


def batch_size(bundle_bytes: int) -> int:
    """Returns how many bundles to decode in one call, so that they stay in a core's cache."""
    return max(1, min(2**20 // bundle_bytes, 128))


def decode(wanted: Sequence[tuple[Bundles, int]]) -> list[memoryview]:
    """Decodes bundles that share a dictionary. None can take more memory than its rows do."""
    frames = [source._frame(i) for source, i in wanted]
    sizes = [min(x.bundle_rows, x.rows - i * x.bundle_rows) * x.row_bytes for x, i in wanted]
    decompressor: Any = zstandard.ZstdDecompressor(**wanted[0][0].dictionary.options)
    try:
        found = decompressor.multi_decompress_to_buffer(
            frames, np.array(sizes, np.uint64).tobytes()
        )
    except (zstandard.ZstdError, ValueError) as error:
        for one in wanted if len(wanted) > 1 else ():
            decode([one])  # It raises for the one that is to blame.
        raise wanted[0][0]._damaged(error) from None
    return [memoryview(found[i]) for i in range(len(wanted))]
