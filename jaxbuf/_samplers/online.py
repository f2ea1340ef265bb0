"""The online queue."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._fifo import Fifo
from jaxbuf._items import Change, Items
from jaxbuf._random import Seed
from jaxbuf._ring import Rows
from jaxbuf._samplers.base import Arrays, Context, Picks, Request, Sampler, Saved, in_turn, one_in
from jaxbuf._samplers.prioritized import Prioritized
from jaxbuf._samplers.uniform import Uniform


@dataclasses.dataclass(frozen=True)
class Online(Sampler):
    """DreamerV3's queue (Hafner et al. 2023): fresh items first, once each.

    They come oldest first within a stream, with the streams in turn. Queued slices do not overlap.
    Items that are overwritten while they wait are dropped, and counted in `Buffer.stats`.
    `sample(..., online=False)` leaves the queue alone.

    Args:
        fallback: `Uniform` or `Prioritized` fills the rest of each batch. None masks the rest,
            which makes the buffer a first-in, first-out queue.
    """

    fallback: Uniform | Prioritized | None = dataclasses.field(default_factory=Uniform)

    def __post_init__(self) -> None:
        if not isinstance(self.fallback, Uniform | Prioritized | None):
            raise TypeError(
                "Online's fallback must be Uniform(), Prioritized() or None; got "
                f"{self.fallback!r}."
            )

    @property
    def _rest(self) -> Sampler:
        """Keeps the fallback's part of the state; `Uniform()` has none."""
        return self.fallback or Uniform()

    @property
    def _by_episode(self) -> bool:
        return self._rest._by_episode

    @property
    def _prioritized(self) -> bool:
        return self._rest._prioritized

    @property
    def _drains(self) -> bool:
        return self.fallback is None

    def _queue(self, context: Context) -> Arrays:
        streams = jnp.zeros(context.geometry.streams, np.int32)
        # `front` is the rank of each stream's next queued start, which may not exist yet.
        return {"front": streams, "dropped": streams.astype(np.uint32), "turn": streams[:1]}

    def _empty(self, context: Context) -> Arrays:
        return self._rest._empty(context) | self._queue(context)

    def _cleared(self, context: Context, state: Arrays, cursor: Array) -> Arrays:
        queue = _xla.vary(self._queue(context), like=cursor)
        return self._rest._cleared(context, state, cursor) | queue

    def _observe(self, context: Context, state: Arrays, change: Change) -> tuple[Arrays, Array]:
        rest, done = self._rest._observe(context, state, change)
        dropped = _queued_below(context, state["front"], change.gone)
        front = state["front"] - change.gone + dropped * context.spacing
        return state | rest | {
            "front": front,
            "dropped": state["dropped"] + dropped.astype(np.uint32),
        }, done

    def _draw(
        self, context: Context, state: Arrays, items: Items, request: Request
    ) -> tuple[Arrays, Picks]:
        if not request.online:
            if self.fallback is None:
                raise ValueError(
                    "online=False draws from the fallback, but this is Online(fallback=None). "
                    "Give Online a fallback, such as Uniform()."
                )
            return self.fallback._draw(context, state, items, request)

        def batch(queue: Arrays, seed: Seed) -> tuple[Arrays, tuple[Picks, Array]]:
            front, size = queue["front"], request.shape[1]
            waiting = _queued_below(context, front, items.count)
            stream, place, served, taken, turn = _round_robin(waiting, queue["turn"][0], size)
            slot = items.slot(stream, _xla.take(front, stream) + place * context.spacing)
            choices = _xla.total(waiting if self.fallback is None else items.count)
            probability = jnp.full(size, one_in(context.peers.sum(choices)))
            drawn = Picks(
                stream, slot, _xla.iota(size) < served, probability, jnp.zeros(size, bool)
            )
            queue = {"front": front + taken * context.spacing, "turn": turn[None]}
            return queue, (drawn, served[None])

        queue = {name: state[name] for name in ("front", "turn")}
        queue, (fresh, served) = in_turn(batch, queue, request)
        if self.fallback is None:
            return queue, fresh
        _, rest = self.fallback._draw(context, state, items, request._replace(skip=served))
        return queue, jax.tree.map(lambda x, y: jnp.where(fresh.valid, x, y), fresh, rest)

    def _prioritize(
        self, context: Context, state: Arrays, at: Rows, priorities: Array
    ) -> tuple[Arrays, Array]:
        return self._rest._prioritize(context, state, at, priorities)

    def _available(self, context: Context, state: Arrays, count: Array) -> Array:
        return _queued_below(context, state["front"], count) if self.fallback is None else count

    def _stats(self, context: Context, state: Arrays, count: Array) -> dict[str, Array]:
        return self._rest._stats(context, state, count) | {
            "queued": context.peers.sum(_xla.total(_queued_below(context, state["front"], count))),
            "dropped": context.peers.sum(jnp.sum(state["dropped"], dtype=np.uint32)),
        }

    def _export(self, context: Context, state: Arrays) -> Saved:
        rows, streams, shard = self._rest._export(context, state)
        streams |= {"queue_front": state["front"], "queue_dropped": state["dropped"]}
        return Saved(rows, streams, shard | {"queue_turn": state["turn"].item()})

    def _load(self, context: Context, saved: Saved, cuts: Fifo) -> Arrays:
        return self._rest._load(context, saved, cuts) | {
            "front": saved.streams["queue_front"],
            "dropped": saved.streams["queue_dropped"],
            "turn": np.array([saved.shard["queue_turn"]], np.int32),
        }

    def _reshard(self, shards: list[dict[str, Any]], index: int) -> dict[str, Any]:
        return self._rest._reshard(shards, index) | {"queue_turn": 0}

    def _describe(self) -> dict[str, Any]:
        return {"type": "Online", "fallback": self.fallback and self.fallback._describe()}


def _queued_below(context: Context, front: Array, rank: Array) -> Array:
    """How many queued starts each stream has below `rank`."""
    return jnp.where(rank > front, _xla.quotient(rank - front - 1, context.spacing) + 1, 0)


def _round_robin(waiting: Array, turn: Array, size: int) -> tuple[Array, ...]:
    """Fills up to `size` rows from the streams in turn, beginning with stream `turn`.

    Returns each row's stream and its place in that stream's queue, the rows filled, how many each
    stream gave, and the next turn. Each pass of the loop serves all the rounds in which the same
    streams take part: one pass when they are level, and never more than sqrt(2 * size).
    """
    streams, row = len(waiting), _xla.iota(size)
    waiting = jnp.minimum(waiting, size)
    if streams == 1:
        return jnp.zeros_like(row), row, waiting[0], waiting, turn
    index = _xla.iota(streams)
    seat = jnp.where(index < turn, index + streams, index) - turn

    def serve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        rounds, served, stream, place = carry
        active = waiting > rounds
        count = _xla.total(active)
        until = jnp.min(jnp.where(active, waiting, size))
        lineup = _xla.put(jnp.zeros_like(waiting), _xla.sum_before(active), index, active)
        later = _xla.quotient(row - served, count)
        position = row - served - later * count + _xla.total(active & (index < turn))
        position = jnp.where(position >= count, position - count, position)
        return (
            until,
            jnp.minimum(served + jnp.minimum(until - rounds, size // count + 1) * count, size),
            jnp.where(row >= served, _xla.take(lineup, position), stream),
            jnp.where(row >= served, rounds + later, place),
        )

    start: tuple[Array, ...] = _xla.vary(
        (jnp.int32(0), jnp.int32(0), row * 0, row * 0), like=waiting
    )
    most = waiting.max()
    _, served, stream, place = lax.while_loop(lambda c: (c[0] < most) & (c[1] < size), serve, start)
    last = jnp.maximum(served - 1, 0)
    last_stream, last_place = _xla.take(stream, last), _xla.take(place, last)
    reached = seat <= _xla.take(seat, last_stream)
    taken = jnp.minimum(waiting, last_place + reached.astype(np.int32))
    following = jnp.where(last_stream == streams - 1, 0, last_stream + 1)
    return stream, place, served, taken, jnp.where(served > 0, following, turn)
