"""Compresses rows for a file: as deltas where that pays, and with Zstandard alone elsewhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard

from jaxbuf._files import bundles, deltas
from jaxbuf._files.bundles import MOST_DICTIONARY_BYTES, Reference
from jaxbuf._files.encodings import MOST_BUNDLE_BYTES, Compressed, FileContents

_BUNDLE_BYTES = 1 << 15
_SMALLEST_BUNDLE_BYTES = 1 << 11
"""A bundle takes 17 bytes beyond its contents, which this keeps below 1%."""
_MOST_ROWS = 64
_FILES_PER_DICTIONARY = 128

_DELTA_ROWS = 8
_SMALLEST_DELTA_ROW_BYTES = 256
_ROWS_PER_BACKGROUND = 1024
_TRIAL_BUNDLES = 4
_MOST_DELTA_GROWTH = 1.5
"""Deltas decode several times faster, which is worth so many times the space."""


def bundle_rows(row_bytes: int) -> int:
    """Returns how many plain rows go into a bundle. More compress better, but read slower."""
    return max(min(_BUNDLE_BYTES // row_bytes, _MOST_ROWS), -(-_SMALLEST_BUNDLE_BYTES // row_bytes))


class Compressor:
    """Compresses one file of some leaves after the other.

    The files share a dictionary and a background, which are renewed as the data drifts.
    """

    def __init__(self, row_bytes: int) -> None:
        self._plain = Compressed(bundle_rows(row_bytes))
        delta_rows = max(min(MOST_BUNDLE_BYTES // row_bytes, _DELTA_ROWS), 1)
        self._as_deltas = Compressed(delta_rows, has_deltas=True)
        self._dictionary = self._background = Reference(b"")
        self._files = 0
        self._rows_since_background = _ROWS_PER_BACKGROUND

    def compress(self, rows: np.ndarray) -> FileContents:
        """Returns the file for `[N, bytes]` rows. It lets other threads run meanwhile."""
        rows = np.ascontiguousarray(rows)
        if self._files % _FILES_PER_DICTIONARY == 0:
            self._dictionary = _dictionary_from(rows)
        self._files += 1
        if rows.shape[1] >= _SMALLEST_DELTA_ROW_BYTES:
            self._renew_background(rows)
            if self._deltas_pay(rows):
                frames = [self._background.frame, *_delta_frames(self._delta_contents(rows))]
                return self._as_deltas.contents(bundles.joined(frames), len(rows))
        frames = [self._dictionary.frame, *self._plain_frames(rows)]
        return self._plain.contents(bundles.joined(frames), len(rows))

    def _renew_background(self, rows: np.ndarray) -> None:
        if self._rows_since_background >= _ROWS_PER_BACKGROUND:
            self._background = Reference(deltas.background(rows))
            self._rows_since_background = 0
        self._rows_since_background += len(rows)

    def _deltas_pay(self, rows: np.ndarray) -> bool:
        """Tries both encodings on a few bundles. Noisy cameras and floats gain nothing."""
        each = self._as_deltas.bundle_rows
        all_bundles = -(-len(rows) // each)
        count = min(_TRIAL_BUNDLES, all_bundles)
        firsts = (2 * np.arange(count) + 1) * all_bundles // (2 * count) * each
        some = np.concatenate([rows[first : first + each] for first in firsts])
        contents = self._delta_contents(some)
        if 2 * sum(map(len, contents)) > some.nbytes:
            return False

        def file_bytes(reference: Reference, frames: Sequence[Any]) -> float:
            return len(reference.frame) + sum(map(len, frames)) * len(rows) / len(some)

        as_deltas = file_bytes(self._background, _delta_frames(contents))
        plain = file_bytes(self._dictionary, self._plain_frames(some))
        return as_deltas <= _MOST_DELTA_GROWTH * plain

    def _delta_contents(self, rows: np.ndarray) -> list[bytes]:
        return deltas.encode(rows, self._as_deltas.bundle_rows, self._background.content)

    def _plain_frames(self, rows: np.ndarray) -> list[Any]:
        each = self._plain.bundle_rows
        settings = _settings(level=1, source_size=each * rows.shape[1])
        dictionary = self._dictionary.as_dictionary()
        if dictionary is not None:
            dictionary.precompute_compress(compression_params=settings)
        compressor = zstandard.ZstdCompressor(dict_data=dictionary, compression_params=settings)
        return _frames(compressor, [rows[i : i + each] for i in range(0, len(rows), each)])


def _dictionary_from(rows: np.ndarray) -> Reference:
    """Takes a bundle's worth from all over `[N, bytes]` rows, but at most a 128th of them."""
    count = bundle_rows(rows.shape[1])
    some = rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]
    return Reference(some.tobytes()[: min(rows.nbytes // 128, MOST_DICTIONARY_BYTES)])


def _delta_frames(contents: Sequence[bytes]) -> list[Any]:
    # Negative levels leave out the Huffman coding, which would take most of the time to decode.
    settings = _settings(level=-1, source_size=max(map(len, contents)))
    return _frames(zstandard.ZstdCompressor(compression_params=settings), contents)


def _settings(level: int, source_size: int) -> zstandard.ZstdCompressionParameters:
    return zstandard.ZstdCompressionParameters.from_level(
        level, source_size=source_size, write_checksum=True, write_content_size=False
    )


def _frames(compressor: Any, contents: Sequence[Any]) -> list[Any]:
    # One call for all gives up the GIL once. Each time can cost a switch interval to get it back.
    found = compressor.multi_compress_to_buffer(list(contents))
    return [found[i] for i in range(len(found))]
