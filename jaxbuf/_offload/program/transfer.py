"""Brings a batch's older rows from the host to a device that does not share its memory."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._offload.host import calls
from jaxbuf._offload.program import callback
from jaxbuf._offload.requests import LeafRead, WantedRows

_QUARTERS = 4
SMALL_BYTES = 1 << 20
"""A smaller batch crosses whole. Asking how much of it has to would take longer than the rest."""


class _Packed(NamedTuple):
    """Where the far rows of one span of the wanted rows lie in a smaller transfer."""

    begin: int
    rows: int
    far: Array
    """Which of the span's rows are in the transfer."""
    place: Array
    """Each such row's position, counted from `begin`."""


def fetch(
    handle: Array, wanted: WantedRows, far: Array, reads: Sequence[LeafRead], words: list[np.dtype]
) -> list[Array]:
    """Returns each read's `[rows, words]`, with zeros in the wanted rows that are not `far`.

    A transfer's size is fixed when the program is compiled. So a large batch has a transfer of each
    quarter of its size, and takes the smallest that holds its far rows, or none.
    """
    spans = sorted({(read.begin, read.rows) for read in reads})

    def everything() -> list[Array]:
        return _transfer(handle, wanted, reads, words)

    def nothing() -> list[Array]:
        pairs = zip(reads, words, strict=True)
        return [jnp.zeros((x.rows, x.width // word.itemsize), word) for x, word in pairs]

    def some(quarters: int) -> list[Array]:
        chosen = []
        packed: dict[int, _Packed] = {}
        for first, count in spans:
            own = far[first : first + count]
            size = -(-count * quarters // _QUARTERS)
            place = _xla.sum_before(own)
            rows = wanted.rows[:, first : first + count].T
            chosen.append(_xla.put(jnp.full((size, 2), -1, np.int32), place, rows, own).T)
            packed[first] = _Packed(sum(x.rows for x in packed.values()), size, own, place)
        fewer = [x._replace(begin=packed[x.begin].begin, rows=packed[x.begin].rows) for x in reads]
        found = _transfer(handle, wanted._replace(rows=jnp.hstack(chosen)), fewer, words)
        return [
            _xla.where_rows(packed[read.begin].far, _xla.take(rows, packed[read.begin].place))
            for read, rows in zip(reads, found, strict=True)
        ]

    def smallest() -> list[Array]:
        sizes = [[count * i // _QUARTERS for i in range(_QUARTERS)] for _, count in spans]
        needed = jnp.stack([_xla.total(far[first : first + count]) for first, count in spans])
        fits = _xla.everywhere(jnp.all(needed[:, None] <= np.array(sizes, np.int32), axis=0))
        partial = [functools.partial(some, quarters) for quarters in range(1, _QUARTERS)]
        branches = [nothing, *partial, everything]
        return _xla.switch(_xla.total(~fits), branches, like=(handle, wanted))

    if sum(read.rows * read.width for read in reads) < SMALL_BYTES:
        return everything()
    return _xla.choose(cpu=everything, accelerator=smallest)


def _transfer(
    handle: Array, wanted: WantedRows, reads: Sequence[LeafRead], words: list[np.dtype]
) -> list[Array]:
    """Sends the host one array, and gets one back."""
    narrowest = min(words, key=lambda word: word.itemsize)
    ends = np.cumsum([read.rows * read.width // narrowest.itemsize for read in reads]).tolist()
    named = lax.bitcast_convert_type(handle, np.int32)
    request = jnp.hstack([x.reshape(-1) for x in (named, wanted.fresh, wanted.handed, wanted.rows)])
    gather = functools.partial(calls.gather_packed, reads)
    (packed,) = callback.call_portably(gather, [((ends[-1],), narrowest)], request)
    found = []
    for read, word, (begin, end) in zip(reads, words, itertools.pairwise([0, *ends]), strict=True):
        pieces = () if word == narrowest else (word.itemsize // narrowest.itemsize,)
        shape = (read.rows, read.width // word.itemsize, *pieces)
        found.append(lax.bitcast_convert_type(packed[begin:end].reshape(shape), word))
    return found
