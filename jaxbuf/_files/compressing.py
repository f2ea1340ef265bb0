"""Compresses the rows of a file, in the way that suits them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard

from jaxbuf._files import bundles, deltas
from jaxbuf._files.bundles import MOST_DICTIONARY_BYTES, Reference
from jaxbuf._files.encodings import MOST_BUNDLE_BYTES, Compressed, FileContents

_BUNDLE_BYTES = 1 << 15
_MOST_ROWS = 64
_SMALLEST_BUNDLE_BYTES = 1 << 11
"""A bundle takes 17 bytes beyond its contents, which this keeps below 1%."""
_SHORT_BUNDLE_BYTES = 1 << 9
_MINOR_SHARE = 1 / 256
"""Leaves with at most this share of a step take little space, however they are compressed."""
_FILES_PER_DICTIONARY = 128

_DELTA_ROWS = 8
_SMALLEST_DELTA_ROW_BYTES = 256
_ROWS_PER_BACKGROUND = 1024
_MOST_DELTA_GROWTH = 1.5
"""Deltas decode several times faster, which is worth so many times the space."""
_MOST_TRIAL_BUNDLES = 16


def bundle_rows(row_bytes: int, smallest_bytes: int = _SMALLEST_BUNDLE_BYTES) -> int:
    """Returns how many plain rows go into a bundle. More compress better, but read slower."""
    return max(min(_BUNDLE_BYTES // row_bytes, _MOST_ROWS), -(-smallest_bytes // row_bytes))


class Compressor:
    """Compresses one file of some leaves after the other, each in one of three ways.

    - As *deltas*, if the rows are large and barely differ from one to the next, as frames do.
    - In *short bundles*, if the rows are a tiny share of a step, as actions beside frames are.
    - *Plainly*, with a dictionary, which suits all the rest but is the slowest to decode.

    The files share a dictionary and a background, which are renewed as the data drifts.
    """

    def __init__(self, row_bytes: int, step_bytes: int) -> None:
        self._is_minor = row_bytes <= _MINOR_SHARE * step_bytes
        self._plain_rows = bundle_rows(row_bytes)
        self._short_rows = bundle_rows(row_bytes, _SHORT_BUNDLE_BYTES)
        self._delta_rows = max(min(MOST_BUNDLE_BYTES // row_bytes, _DELTA_ROWS), 1)
        self._dictionary = self._background = self._nothing = Reference(b"")
        self._files = 0
        self._rows_since_background = _ROWS_PER_BACKGROUND

    def compress(self, rows: np.ndarray) -> FileContents:
        """Returns the file for `[N, bytes]` rows. It lets other threads run meanwhile."""
        rows = np.ascontiguousarray(rows)
        self._renew_references(rows)
        if self._deltas_pay(rows):
            encoding = Compressed(self._delta_rows, has_deltas=True)
            frames = [self._background.frame, *_quick_frames(self._delta_contents(rows))]
        elif self._is_minor:
            encoding = Compressed(self._short_rows)
            frames = [self._nothing.frame, *_quick_frames(_cut(rows, self._short_rows))]
        else:
            encoding = Compressed(self._plain_rows)
            frames = [self._dictionary.frame, *self._plain_frames(rows)]
        return encoding.contents(bundles.joined(frames), len(rows))

    def _renew_references(self, rows: np.ndarray) -> None:
        if self._files % _FILES_PER_DICTIONARY == 0:
            self._dictionary = _dictionary_from(rows)
        self._files += 1
        is_due = self._rows_since_background >= _ROWS_PER_BACKGROUND
        if is_due and rows.shape[1] >= _SMALLEST_DELTA_ROW_BYTES:
            self._background = Reference(deltas.background(rows))
            self._rows_since_background = 0
        self._rows_since_background += len(rows)

    def _deltas_pay(self, rows: np.ndarray) -> bool:
        """Tries deltas on a few bundles. Noisy cameras and floats gain nothing from them."""
        if rows.shape[1] < _SMALLEST_DELTA_ROW_BYTES:
            return False
        some = _trial_rows(rows, self._delta_rows)
        contents = self._delta_contents(some)
        if 2 * _total_bytes(contents) > some.nbytes:
            return False
        scale = len(rows) / len(some)
        as_deltas = len(self._background.frame) + scale * _total_bytes(_quick_frames(contents))
        plainly = len(self._dictionary.frame) + scale * _total_bytes(self._plain_frames(some))
        return as_deltas <= _MOST_DELTA_GROWTH * plainly

    def _delta_contents(self, rows: np.ndarray) -> list[bytes]:
        return deltas.encode(rows, self._delta_rows, self._background.content)

    def _plain_frames(self, rows: np.ndarray) -> list[Any]:
        settings = _settings(level=1, source_size=self._plain_rows * rows.shape[1])
        dictionary = self._dictionary.as_dictionary()
        compressor = zstandard.ZstdCompressor(dict_data=dictionary, compression_params=settings)
        return _frames(compressor, _cut(rows, self._plain_rows))


def _cut(rows: np.ndarray, each: int) -> list[np.ndarray]:
    return [rows[first : first + each] for first in range(0, len(rows), each)]


def _spread(count: int, among: int) -> np.ndarray:
    """Returns `count` numbers that are evenly spread from 0 to `among`."""
    return (2 * np.arange(count) + 1) * among // (2 * count)


def _trial_rows(rows: np.ndarray, each: int) -> np.ndarray:
    """Returns the rows of a few bundles from all over a file."""
    bundle_count = -(-len(rows) // each)
    count = min(1 + bundle_count // 8, _MOST_TRIAL_BUNDLES)
    firsts = _spread(count, bundle_count) * each
    return np.concatenate([rows[first : first + each] for first in firsts])


def _dictionary_from(rows: np.ndarray) -> Reference:
    """Takes a bundle's worth from all over `[N, bytes]` rows, but at most a 128th of them."""
    some = rows[_spread(bundle_rows(rows.shape[1]), len(rows))]
    return Reference(some.tobytes()[: min(rows.nbytes // 128, MOST_DICTIONARY_BYTES)])


def _total_bytes(pieces: Sequence[Any]) -> int:
    return sum(map(len, pieces))


def _quick_frames(contents: Sequence[Any]) -> list[Any]:
    """Compresses for the speed of decoding: with few matches, and without Huffman coding."""
    largest = max(memoryview(content).nbytes for content in contents)
    settings = _settings(level=-1, source_size=largest, min_match=7)
    return _frames(zstandard.ZstdCompressor(compression_params=settings), contents)


def _settings(level: int, **more: int) -> zstandard.ZstdCompressionParameters:
    return zstandard.ZstdCompressionParameters.from_level(
        level, write_checksum=True, write_content_size=False, **more
    )


def _frames(compressor: Any, contents: Sequence[Any]) -> list[Any]:
    if "multi_compress_to_buffer" not in zstandard.backend_features:  # As in conda-forge's build.
        return [compressor.compress(content) for content in contents]
    # One call for all gives up the GIL once. Each time can cost a switch interval to get it back.
    found = compressor.multi_compress_to_buffer(list(contents))
    return [found[i] for i in range(len(found))]
