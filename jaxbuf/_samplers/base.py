"""The protocol of a sampler, and the pieces that several samplers share."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._fifo import Fifo
from jaxbuf._items import Change, Items
from jaxbuf._peers import Peers
from jaxbuf._random import Seed
from jaxbuf._ring import Geometry, Rows

_WAYS = 16

Arrays = dict[str, Any]
"""A sampler's state. Each array has a leading axis of streams, of rows, or of 1."""


class Context(NamedTuple):
    """What a sampler knows of the buffer that it serves."""

    geometry: Geometry
    peers: Peers
    spacing: int
    """Starts this many ranks apart give items that do not overlap."""


class Request(NamedTuple):
    """`shape[0]` batches of `shape[1]` items each."""

    seed: Seed
    shape: tuple[int, int]
    online: bool = True
    skip: Array | None = None
    """`[shape[0], 1]`: how many rows at the front of each batch the caller will discard."""


class Picks(NamedTuple):
    """Drawn starts, as arrays of the request's shape. Only `valid` ones need be meaningful."""

    stream: Array
    slot: Array
    valid: Array
    probability: Array
    epoch_end: Array


class Saved(NamedTuple):
    """A sampler's state in a checkpoint, on the host, independent of any layout."""

    rows: dict[str, np.ndarray]
    """`[streams, rows]`, by slot."""
    streams: dict[str, np.ndarray]
    shard: dict[str, Any]
    """Numbers that belong to the shard as a whole."""


class Sampler(abc.ABC):
    """The defaults describe a sampler with no state."""

    @property
    def _by_episode(self) -> bool:
        """Whether it calls `Change.opens`, and so needs the flags."""
        return False

    @property
    def _prioritized(self) -> bool:
        return False

    @property
    def _has_epochs(self) -> bool:
        return False

    @property
    def _drains(self) -> bool:
        """Whether a draw leaves fewer items available."""
        return False

    def _empty(self, context: Context) -> Arrays:
        return {}

    def _cleared(self, context: Context, state: Arrays, cursor: Array) -> Arrays:
        """The empty state. Writes to large arrays must depend on `cursor`."""
        return _xla.vary(self._empty(context), like=cursor)

    def _observe(self, context: Context, state: Arrays, change: Change) -> tuple[Arrays, Array]:
        """The state after a write, and a fence's `done` for what it read."""
        return state, jnp.int32(0)

    @abc.abstractmethod
    def _draw(
        self, context: Context, state: Arrays, items: Items, request: Request
    ) -> tuple[Arrays, Picks]:
        """The entries of the state that change, all of them small, and the starts.

        It is called inside a fence.
        """

    def _prioritize(
        self, context: Context, state: Arrays, at: Rows, priorities: Array
    ) -> tuple[Arrays, Array]:
        """If `_prioritized`: the state with new priorities at live rows, and a fence's `done`."""
        raise NotImplementedError

    def _available(self, context: Context, state: Arrays, count: Array) -> Array:
        """`[streams]`: how many of the `count` valid items can be drawn."""
        return count

    def _stats(self, context: Context, state: Arrays, count: Array) -> dict[str, Array]:
        """Scalars over all shards."""
        return {}

    def _export(self, context: Context, state: Arrays) -> Saved:
        return Saved({}, {}, {})

    def _load(self, context: Context, saved: Saved, cuts: Fifo) -> Arrays:
        """On the host. If `_by_episode`, `cuts` has the ranks above 0 that open an episode."""
        return {}

    def _reshard(self, shards: list[dict[str, Any]], index: int) -> dict[str, Any]:
        """`Saved.shard` for one of a different number of shards."""
        return {}

    @abc.abstractmethod
    def _describe(self) -> dict[str, Any]:
        """The type and the arguments, as JSON values."""


class Lineup:
    """The streams' `count` ranks each, one stream after the other: `total` positions."""

    def __init__(self, count: Array, often_level: bool = False) -> None:
        self._count, self._often_level = count, often_level
        self.total, self._uneven = _xla.reduce_together(
            (lax.add, count), (lax.bitwise_or, count ^ count[0])
        )

    def locate(self, position: Array) -> tuple[Array, Array]:
        """The stream and the rank at each position."""
        count = self._count
        if len(count) == 1:
            return jnp.zeros_like(position), position

        def level() -> tuple[Array, Array]:
            stream = _xla.quotient(position, jnp.maximum(count[0], 1))
            return stream, position - stream * count[0]

        def search() -> tuple[Array, Array]:
            begins = _xla.sum_before(count)
            stream = _last_at_most(begins, position.reshape(-1)).reshape(position.shape)
            return stream, position - _xla.take(begins, stream)

        if not self._often_level:
            return search()
        return lax.platform_dependent(
            cpu=lambda: lax.cond(_xla.everywhere(self._uneven == 0), level, search),
            default=search,
        )


def _last_at_most(ascending: Array, values: Array) -> Array:
    """For each value, the last place in `ascending`, which begins with 0, that does not exceed it.

    It compares with up to 16 entries at a time, which takes few operations and no loop.
    """
    if len(ascending) <= _WAYS:
        return _xla.total(ascending[1:, None] <= values[None], 0)
    beyond = np.int32(np.iinfo(np.int32).max)
    groups = lax.pad(ascending, beyond, [(0, -len(ascending) % _WAYS, 0)]).reshape(-1, _WAYS)
    group = _last_at_most(groups[:, 0], values)
    return group * _WAYS + _xla.total(_xla.take(groups, group) <= values[:, None], 1) - 1


def in_turn(
    draw: Callable[[Arrays, Seed], tuple[Arrays, Any]], state: Arrays, request: Request
) -> tuple[Arrays, Any]:
    """Calls `draw` once per batch of the request, and stacks its results."""
    if request.shape[0] == 1:
        state, drawn = draw(state, request.seed)
        return state, jax.tree.map(lambda x: x[None], drawn)
    batches = _xla.iota(request.shape[0])
    return lax.scan(lambda state, i: draw(state, request.seed.fold(i)), state, batches)


def one_in(count: Array) -> Array:
    """`1 / count` as float32, and 1 for a count of 0."""
    return 1 / jnp.maximum(count, 1).astype(np.float32)
