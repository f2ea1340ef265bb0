"""Stores rows as their differences from the row before, since consecutive frames barely differ.

A row is cut into words of 8 bytes. Its *delta* is a mask with one bit for each word that has
changed, and those words XORed with their old values. The first row of a bundle differs from a
*background*. A bundle's content is all its masks, and then all its words.
"""

import numpy as np

MOST_BUNDLE_ROWS = 64
_WORDS_PER_MASK = 64
_BACKGROUND_ROWS = 15
_SLAB_BYTES = 1 << 19
"""Encoding takes so many bytes at a time, which stay in a core's cache."""


class WrongSize(Exception):
    """A bundle's content does not have the size that its masks give it."""


def _masks_per_row(row_bytes: int) -> int:
    return -(-row_bytes // (8 * _WORDS_PER_MASK))


def most_bytes(rows: int, row_bytes: int) -> int:
    """Returns the size of a bundle's content if every word changes."""
    return rows * _masks_per_row(row_bytes) * 8 * (1 + _WORDS_PER_MASK)


def _as_words(rows: np.ndarray) -> np.ndarray:
    """Returns `[N, bytes]` rows as words. Zeros fill up each row's last one."""
    if padding := -rows.shape[1] % 8:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    return np.ascontiguousarray(rows).view("<u8")


def background(rows: np.ndarray) -> bytes:
    """Returns a row whose every word is the median of some rows'. Moving objects drop out of it."""
    some = rows[np.linspace(0, len(rows) - 1, _BACKGROUND_ROWS).astype(int)]
    median = np.sort(_as_words(some), axis=0)[_BACKGROUND_ROWS // 2]
    return median.tobytes()[: rows.shape[1]]


def encode(rows: np.ndarray, bundle_rows: int, background: np.ndarray) -> list[bytes]:
    """Returns the content of each bundle of `[N, bytes]` rows."""
    slab_rows = max(_SLAB_BYTES // (bundle_rows * rows.shape[1]), 1) * bundle_rows
    first_words = _as_words(background[None])
    contents = []
    for begin in range(0, len(rows), slab_rows):
        words = _as_words(rows[begin : begin + slab_rows])
        contents += _encode_slab(words, bundle_rows, first_words)
    return contents


def _encode_slab(words: np.ndarray, bundle_rows: int, background: np.ndarray) -> list[bytes]:
    count, width = words.shape
    difference = np.empty_like(words)
    np.bitwise_xor(words[1:], words[:-1], out=difference[1:])
    np.bitwise_xor(words[::bundle_rows], background, out=difference[::bundle_rows])
    changed = difference != 0
    masks = np.zeros((count, 8 * _masks_per_row(8 * width)), np.uint8)
    masks[:, : -(-width // 8)] = np.packbits(changed, axis=1, bitorder="little")
    places = np.flatnonzero(changed)
    values = difference.reshape(-1)[places]
    firsts = range(0, count, bundle_rows)
    bounds = [*np.searchsorted(places, np.array(firsts) * width).tolist(), len(places)]
    return [
        masks[first : first + bundle_rows].tobytes() + values[begin:end].tobytes()
        for first, begin, end in zip(firsts, bounds, bounds[1:], strict=False)
    ]


def decode(content: bytes, rows: int, background: np.ndarray) -> np.ndarray:
    """Returns the `[rows, bytes]` rows of one bundle."""
    mask_bytes = 8 * rows * _masks_per_row(len(background))
    data = np.frombuffer(content, np.uint8)
    changed = np.flatnonzero(np.unpackbits(data[:mask_bytes], bitorder="little").view(bool))
    if len(data) != mask_bytes + 8 * len(changed):
        raise WrongSize("a bundle does not have the words that its masks announce")
    words = np.zeros((rows, mask_bytes * 8 // rows), "<u8")
    words.reshape(-1)[changed] = data[mask_bytes:].view("<u8")
    decoded = words.view(np.uint8)[:, : len(background)]
    decoded[0] ^= background
    for row in range(1, rows):
        words[row] ^= words[row - 1]
    return decoded
