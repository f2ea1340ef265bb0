"""The protocol of a sampler."""

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.entries import Entries
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._step import checks
from jaxbuf._timeline.starts import StartsChange, ValidStarts
from jaxbuf._xla.collectives import Collectives
from jaxbuf._xla.seed import Seed

if TYPE_CHECKING:
    from jaxbuf._samplers.prioritized import Prioritized

SamplerState = dict[str, Any]
"""The values of a sampler's entries, by name. A method returns only those that it changes."""
Limits = dict[str, tuple[Any, Any]]
"""The lowest and the highest value of some `PerStream` entries, for all streams or for each."""


class SamplerContext(NamedTuple):
    """What a sampler knows of the shard that it serves."""

    geometry: Geometry
    shards: Collectives
    spacing: int
    """Starts that are this many ranks apart give items that do not overlap."""


class DrawRequest(NamedTuple):
    """Asks for `shape[0]` batches of `shape[1]` items each, from among `starts`."""

    starts: ValidStarts
    seed: Seed
    shape: tuple[int, int]
    online: bool = True
    """The `online` argument of `Buffer.sample`."""
    skip: Array | None = None
    """`[shape[0], 1]`: how many items at the front of each batch `Online` will fill itself."""


class Picks(NamedTuple):
    """The drawn starts, as arrays of the request's shape. The last two fields go into `Batch`."""

    stream: Array
    slot: Array
    valid: Array
    probability: Array
    epoch_end: Array


class Sampler(abc.ABC):
    """A sampler is a frozen dataclass that picks starts. Only `_draw` is required.

    It holds no arrays. It declares its state in `_entries`, and the runtime passes that state to
    each method.
    """

    _by_episode = False
    """Whether it uses `ValidStarts.episodes`, so that users must pass episode flags to `add`."""

    def _entries(self, geometry: Geometry) -> Entries:
        """Declares the sampler's state."""
        return {}

    def _observe(
        self, context: SamplerContext, state: SamplerState, change: StartsChange
    ) -> SamplerState:
        """Returns the entries that change when a write to the buffer changes the valid starts."""
        return {}

    @abc.abstractmethod
    def _draw(
        self, context: SamplerContext, state: SamplerState, request: DrawRequest
    ) -> tuple[SamplerState, Picks]:
        """Picks starts, and returns them with the entries that changed.

        It must not change a `PerRow` entry, because `sample` would then have to copy that entry.
        """

    def _prioritize(
        self, context: SamplerContext, state: SamplerState, at: Rows, priorities: Array
    ) -> SamplerState:
        """Sets the priorities of the rows `at`. It is called only if an entry is a sum tree."""
        return {}

    def _stats(
        self, context: SamplerContext, state: SamplerState, count: Array
    ) -> dict[str, Array]:
        """Returns statistics, given each stream's `count` of valid starts.

        Each is a scalar over all shards, or a count for each stream, which `Buffer.stats` sums.
        """
        return {}

    def _saved_limits(self, saved: np.ndarray, count: np.ndarray, spacing: int) -> Limits:
        """Returns the limits on saved entries that depend on the rest of the state.

        `saved` has a record of `PerStream` entries for each stream, and `count` has each stream's
        number of valid starts. A checkpoint that is outside these limits counts as damaged.
        """
        return {}

    def _prioritized(self) -> "Prioritized | None":
        """Returns the part of this sampler that keeps priorities, if it has one."""
        return None

    def _describe(self) -> dict[str, Any]:
        """Returns the sampler's type and arguments as JSON values."""
        kind = checks.own_class(self, Sampler)
        arguments = {x.name: getattr(self, x.name) for x in dataclasses.fields(kind)}
        nested = {k: x._describe() for k, x in arguments.items() if isinstance(x, Sampler)}
        return {"type": kind.__name__} | arguments | nested


def in_turn(
    draw: Callable[[SamplerState, Seed], tuple[SamplerState, Any]],
    state: SamplerState,
    request: DrawRequest,
) -> tuple[SamplerState, Any]:
    """Calls `draw` for each batch of the request, passing the state on, and stacks the results."""
    if request.shape[0] == 1:
        state, drawn = draw(state, request.seed)
        return state, jax.tree.map(lambda x: x[None], drawn)
    batches = _xla.iota(request.shape[0])
    return lax.scan(lambda state, i: draw(state, request.seed.fold(i)), state, batches)


def one_in(count: Array) -> Array:
    """Returns `1 / count` as float32, and 1 for a count of 0."""
    return 1 / jnp.maximum(count, 1).astype(np.float32)
