"""Keeps a matrix in a form that a TPU does not pad.

A TPU stores an array in tiles of 8 by 128 words over its last two axes, or of 1,024 words if it has
one axis. A matrix of narrow rows is either padded to 128 columns, or stored transposed, and then a
gather of rows may first have to rearrange all of it. So the rows are laid end to end and cut into
*lines* of 128 words. An array of lines needs no padding, and is only ever accessed by whole lines.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf._xla.arithmetic import iota, where_rows
from jaxbuf._xla.order import after_reads, ordered_read
from jaxbuf._xla.rows import take

LINE = 128
_BITS = 7
_TILE_LINES = 32  # For 8-bit words. It is 16 for 16-bit words and 8 for 32-bit words.


def shape_of(rows: int, width: int) -> tuple[int, int]:
    """Returns the shape of the lines that hold a `[rows, width]` matrix."""
    return -(-rows * width // (LINE * _TILE_LINES)) * _TILE_LINES, LINE


def take_rows(lines: Array, address: Array, width: int) -> Array:
    """Returns the matrix's rows at `address`. An address out of bounds gives arbitrary words."""
    touched, offset = _place(address.reshape(-1), width, 0, width)
    words = take(lines, touched).reshape(len(offset), touched.shape[1] * LINE)
    return _shifted(words, offset, -1)[:, :width].reshape(*address.shape, width)


def put_rows(
    lines: Array, address: Array, values: Array, mask: Array | None, width: int, column: int = 0
) -> Array:
    """Writes `[N, words]` values from `column` on, at those distinct rows that `mask` selects.

    Several rows can share a line. So each row adds the difference between its new and old words to
    the line, which is exact for unsigned integers and gives the same result in any order.
    """
    count = values.shape[1]
    touched, offset = _place(address.reshape(-1), width, column, count)
    old = ordered_read(lambda: take(lines, touched)).reshape(len(offset), touched.shape[1] * LINE)
    change = values - _shifted(old, offset, -1)[:, :count]
    change = change if mask is None else where_rows(mask.reshape(-1), change)
    change = _shifted(jnp.pad(change, ((0, 0), (0, old.shape[1] - count))), offset, 1)
    return lines.at[after_reads(touched)].add(change.reshape(*touched.shape, LINE), mode="drop")


def _place(row: Array, width: int, column: int, count: int) -> tuple[Array, Array]:
    """Returns the lines that `count` words of each row can touch, and where the words begin."""
    # `row * width` could overflow. Every 128 rows fill exactly `width` lines, so those groups are
    # counted in lines, and only the remaining rows in words.
    word = (row & (LINE - 1)) * (width % LINE) + column
    first = (row >> _BITS) * width + (row & (LINE - 1)) * (width // LINE) + (word >> _BITS)
    latest = LINE - np.gcd.reduce([LINE, width, column])
    return first[:, None] + iota(int(-(-(latest + count) // LINE)))[None], word & (LINE - 1)


def _shifted(words: Array, offset: Array, direction: int) -> Array:
    """Rotates each row by its own offset below 128, in static steps instead of by a gather."""
    for bit in range(_BITS):
        rotated = jnp.roll(words, direction << bit, axis=1)
        words = jnp.where((offset[:, None] >> bit) & 1 == 1, rotated, words)
    return words
