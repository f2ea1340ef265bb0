"""Fills a batch from the streams' queues in turn.

In *round* k, every stream with more than k items waiting gives one. Each round begins with the
stream whose turn it is, and a stream's *seat* is its distance from that one.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla

_FEW_STREAMS = 128


def round_robin(waiting: Array, turn: Array, size: int) -> tuple[Array, ...]:
    """Fills up to `size` rows of a batch, from streams that each have `waiting` items.

    `turn` is the stream that gives the first item. The results are each row's stream, each row's
    round, the number of rows filled, how many items each stream gave, and the next `turn`.
    """
    streams = len(waiting)
    waiting = jnp.minimum(waiting, size)
    if streams == 1:
        return jnp.zeros(size, np.int32), _xla.iota(size), waiting[0], waiting, turn
    number = _xla.iota(streams)
    seat = jnp.where(number < turn, number + streams, number) - turn
    stream, round_, served = _xla.choose(
        cpu=lambda: _in_passes(waiting, turn, size),
        accelerator=lambda: _at_once(waiting, turn, size),
    )
    last = jnp.maximum(served - 1, 0)
    last_stream = _xla.take(stream, last)
    last_round = _xla.take(round_, last)
    reached = seat <= _xla.take(seat, last_stream)
    taken = jnp.minimum(waiting, last_round + reached.astype(np.int32))
    following = jnp.where(last_stream == streams - 1, 0, last_stream + 1)
    return stream, round_, served, taken, jnp.where(served > 0, following, turn)


def _in_passes(waiting: Array, turn: Array, size: int) -> tuple[Array, ...]:
    """Returns each row's stream and round, and the number of rows filled, by a loop for a CPU.

    Each pass serves all the rounds in which the same streams take part. That takes one pass when
    all streams have equally many items waiting, and never more than sqrt(2 * size).
    """
    number = _xla.iota(len(waiting))
    row = _xla.iota(size)

    def serve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        rounds, served, stream, place = carry
        active = waiting > rounds
        count = _xla.total(active)
        until = jnp.min(jnp.where(active, waiting, size))
        lineup = _xla.put(jnp.zeros_like(waiting), _xla.sum_before(active), number, active)
        later = _xla.quotient(row - served, count)
        position = row - served - later * count + _xla.total(active & (number < turn))
        position = jnp.where(position >= count, position - count, position)
        return (
            until,
            jnp.minimum(served + jnp.minimum(until - rounds, size // count + 1) * count, size),
            jnp.where(row >= served, _xla.take(lineup, position), stream),
            jnp.where(row >= served, rounds + later, place),
        )

    def unfinished(carry: tuple[Array, ...]) -> Array:
        rounds, served, _, _ = carry
        return (rounds < most) & (served < size)

    most = waiting.max()
    zero = jnp.zeros_like(most)
    start: tuple[Array, ...] = (zero, zero, row * zero, row * zero)
    _, served, stream, place = lax.while_loop(unfinished, serve, start)
    return stream, place, served


def _at_once(waiting: Array, turn: Array, size: int) -> tuple[Array, ...]:
    """Returns the same as `_in_passes` by counting, with no loop, which suits an accelerator."""
    streams = len(waiting)
    row = _xla.iota(size)
    filled = _xla.total(jnp.minimum(waiting[None], _xla.iota(size + 1)[:, None]), 1)
    round_ = _xla.total(filled[None, 1:] <= row[:, None], 1)
    place = row - _xla.take(filled, round_)  # Among the streams that give an item in that round.

    def seated(seat: Array) -> Array:
        """Returns how many items wait in the stream at each seat, or 0 beyond the last seat."""
        stream = jnp.where(seat < streams - turn, seat + turn, seat + turn - streams)
        return jnp.where(seat < streams, _xla.take(waiting, stream), 0)

    # Counting the givers before every seat takes streams^2 steps for each row. With many streams it
    # first finds a run of seats, and then the seat within that run.
    run = 1 if streams <= _FEW_STREAMS else math.isqrt(streams)
    seats = _xla.iota(streams)
    runs = _xla.iota(-(-streams // run))
    gives = seated(seats)[None, None] > round_[:, None, None]
    before = _xla.total(gives & (seats[None, None] < run * runs[None, :, None]), 2)
    seat = (_xla.total(before <= place[:, None], 1) - 1) * run
    if run > 1:
        place -= jnp.max(jnp.where(before <= place[:, None], before, 0), axis=1)
        gives = seated(seat[:, None] + _xla.iota(run)[None]) > round_[:, None]
        seat += _xla.total(lax.cumsum(gives.astype(np.int32), 1) <= place[:, None], 1)
    stream = lax.rem(seat + turn, np.int32(streams))
    return stream, round_, jnp.minimum(filled[size], size)
