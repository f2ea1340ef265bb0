"""What passes from a view to a sampler, so that neither has to know the other.

A *start* is a row at which an item begins. Within a stream, starts become valid in order and expire
in order. A sampler can therefore name one by its stream and its *rank*, which is 0 for the oldest.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Rows, WrittenStreams


class EpisodeSoFar(NamedTuple):
    """Describes some episodes, finished or not, by arrays of one shape."""

    rows: Array
    """The number of rows, including a closing row."""
    ended: Array
    terminated: Array
    closed: Array
    """Whether the episode has a closing row."""


@dataclasses.dataclass(frozen=True)
class EpisodeRule:
    """Says which rows of an episode are starts: its first `count` rows on the stride."""

    count: Callable[[EpisodeSoFar], Array]
    """Returns how many starts an episode has so far. That never falls as the episode goes on."""
    waiting: Callable[[int], int]
    """Given how many rows are written, returns the most older rows that can become starts."""
    fewest_rows: int = 1
    """The fewest rows that an episode with a start can have."""


class ItemShape(NamedTuple):
    """All that the rest of the package needs to know of a view's items."""

    lookback: int
    """The most rows before its start that an item reads, for stacked frames."""
    span: int = 1
    """The most rows from its start on that an item reads."""
    stride: int = 1
    length: int | None = None
    """The size of the batch's time axis, if it has one."""
    spacing: int = 1
    """`Online` queues only every `spacing`-th start, so that its slices do not overlap."""
    episodes: EpisodeRule | None = None
    """The rule for a view whose items stay within episodes.

    Without one, every `stride`-th row of a stream is a start as soon as `span` rows exist from it
    on.
    """


@dataclasses.dataclass(frozen=True)
class StartsChange:
    """Says how one write changed the valid starts.

    Some fields are functions, so that they are traced only if the sampler uses them. `count`
    and `gone` cover all streams, and the other arrays have a column for each written stream.
    """

    streams: WrittenStreams
    count: Array
    """`[streams]`: the number of valid starts afterwards."""
    gone: Array
    """`[streams]`: how far the ranks moved down. Starts that expired as they arrived count too."""
    admitted: Callable[[], Rows]
    """Returns the new starts as masked `[N, streams]` rows, oldest first."""
    expired: Callable[[], Rows] | None
    """Returns the lost starts likewise. It is None if all of them are among the `written` rows."""
    new_episode: Callable[[], Array]
    """Returns which admitted starts lie in another episode than the start before them."""
    due: Callable[[], Array]
    """Returns for each admitted start which of the write's T steps made it valid."""
    depth: int
    """The most starts of one stream that can have expired."""
    at_once: bool = False
    """Whether every row becomes a start as it is written."""
    written: Sequence[Rows] = ()
    """The `[T, streams]` rows of the new steps, and then those of their closing rows, if any."""
    priority: Array | None = None
    """`[T, streams]`: the priorities that came with the steps."""


def first_step_with(start: Array, newest: Array) -> Array:
    """Finds the first step after which each of `[N, streams]` starts exists, by bisection.

    `newest` is `[T, streams]`, and has each stream's newest start after each step. Both arguments
    are offsets from the same row.
    """
    steps, streams = newest.shape

    def refine(step: Array, by: Array) -> tuple[Array, None]:
        before = _xla.take(newest.reshape(-1), (step + by - 1) * streams + _xla.iota(streams)[None])
        return jnp.where((step + by < steps) & (before < start), step + by, step), None

    powers = 1 << np.arange((steps - 1).bit_length(), dtype=np.int32)[::-1]
    return _xla.scan(refine, _xla.vary(jnp.zeros_like(start), like=(start, newest)), powers)[0]


@dataclasses.dataclass(frozen=True)
class ValidStarts:
    """The valid starts, as a sampler sees them when it draws."""

    count: Array
    """`[streams]`: how many there are."""
    slot: Callable[[Array, Array], Array]
    """Returns the slots of the starts with some streams and ranks."""
    often_level: bool
    """Whether all streams usually have the same count."""
    episodes: Any = None
    """The `EpisodeCuts` among them, for a sampler that draws by episode."""
