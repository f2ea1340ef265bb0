"""Brings a batch's older rows from the host to a device that does not share its memory."""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _chunks, _xla
from jaxbuf._chunks import LeafRead, WantedRows
from jaxbuf._xla import callback

_PARTS = 4
SMALL_BYTES = 1 << 20
"""A smaller batch crosses whole. Asking how much of it has to would take longer than the rest."""


def fetch(
    handle: Array, wanted: WantedRows, far: Array, reads: Sequence[LeafRead], words: list[np.dtype]
) -> list[Array]:
    """Returns each read's `[rows, words]`, with zeros in the wanted rows that are not `far`.

    A transfer's size is fixed when the program is compiled. So a large batch has a transfer of each
    quarter of its size, and takes the smallest that holds its far rows, or none.
    """
    spans = sorted({(read.begin, read.rows) for read in reads})

    def whole() -> list[Array]:
        return _transfer(handle, wanted, reads, words)

    def part(parts: int) -> list[Array]:
        if not parts:
            pairs = zip(reads, words, strict=True)
            return [jnp.zeros((x.rows, x.width // word.itemsize), word) for x, word in pairs]
        chosen, moved, begin = [], {}, 0
        for first, count in spans:
            own, room = far[first : first + count], -(-count * parts // _PARTS)
            place, rows = _xla.sum_before(own), wanted.rows[:, first : first + count].T
            chosen.append(_xla.put(jnp.full((room, 2), -1, np.int32), place, rows, own).T)
            moved[first], begin = (begin, room, own, place), begin + room
        fewer = [x._replace(begin=moved[x.begin][0], rows=moved[x.begin][1]) for x in reads]
        found = _transfer(handle, wanted._replace(rows=jnp.hstack(chosen)), fewer, words)
        back = (moved[read.begin][2:] for read in reads)
        return [
            _xla.where_rows(own, _xla.take(x, at)) for x, (own, at) in zip(found, back, strict=True)
        ]

    def smallest() -> list[Array]:
        sizes = [[count * parts // _PARTS for parts in range(_PARTS)] for _, count in spans]
        needed = jnp.stack([_xla.total(far[first : first + count]) for first, count in spans])
        fits = _xla.everywhere(jnp.all(needed[:, None] <= np.array(sizes, np.int32), axis=0))
        branches = [*(functools.partial(part, parts) for parts in range(_PARTS)), whole]
        return _xla.switch(_xla.total(~fits), branches, like=(handle, wanted))

    if sum(read.rows * read.width for read in reads) < SMALL_BYTES:
        return whole()
    return _xla.choose(cpu=whole, accelerator=smallest)


def _transfer(
    handle: Array, wanted: WantedRows, reads: Sequence[LeafRead], words: list[np.dtype]
) -> list[Array]:
    """Sends the host one array, and gets one back."""
    narrowest = min(words, key=lambda word: word.itemsize)
    ends = np.cumsum([read.rows * read.width // narrowest.itemsize for read in reads]).tolist()
    named = lax.bitcast_convert_type(handle, np.int32)
    request = jnp.hstack([x.reshape(-1) for x in (named, wanted.fresh, wanted.handed, wanted.rows)])
    gather = functools.partial(_chunks.gather_packed, reads)
    (packed,) = callback.call_portably(gather, [((ends[-1],), narrowest)], request)
    found = []
    for read, word, (begin, end) in zip(reads, words, itertools.pairwise([0, *ends]), strict=True):
        pieces = () if word == narrowest else (word.itemsize // narrowest.itemsize,)
        shape = (read.rows, read.width // word.itemsize, *pieces)
        found.append(lax.bitcast_convert_type(packed[begin:end].reshape(shape), word))
    return found
