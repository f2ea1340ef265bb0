"""What passes from a view to a sampler, so that neither knows the other.

Within a stream, starts become valid in order and expire in order. A sampler therefore names a
start by its stream and its *rank*, where rank 0 is the oldest valid one.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jax import Array


class Slots(NamedTuple):
    """Some starts, oldest first: `[N, streams]` slots, and which entries are real."""

    slot: Array
    mask: Array


@dataclasses.dataclass(frozen=True)
class Change:
    """How one write changed the valid starts. The functions spare tracing what nobody needs."""

    count: Array
    """`[streams]`: the valid starts afterwards."""
    gone: Array
    """`[streams]`: how far ranks moved down. Includes starts that expired as they were admitted."""
    admitted: Callable[[], Slots]
    expired: Callable[[], Slots] | None
    """None if every expired slot is also admitted again."""
    opens: Callable[[], tuple[Array, Array]]
    """Which admitted starts lie in another episode than the start before; and a fence's `done`."""
    depth: int
    """The most starts that were valid before and can have expired."""


@dataclasses.dataclass(frozen=True)
class Items:
    """The valid starts, as a sampler sees them when it draws."""

    count: Array
    slot: Callable[[Array, Array], Array]
    """The slots of some streams and ranks."""
    often_level: bool
    """Whether all streams usually have the same count."""
