"""The sampler that serves new items from a queue before it draws old ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.entries import Entries, PerShard, PerStream
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._samplers.base import (
    DrawRequest,
    Limits,
    Picks,
    Sampler,
    SamplerContext,
    SamplerState,
    in_turn,
    one_in,
)
from jaxbuf._samplers.prioritized import Prioritized
from jaxbuf._samplers.round_robin import round_robin
from jaxbuf._samplers.uniform import Uniform
from jaxbuf._timeline.starts import StartsChange
from jaxbuf._xla.seed import Seed


@dataclasses.dataclass(frozen=True)
class Online(Sampler):
    """A sampler that serves each new item once, before it draws any others.

    This is the online queue of DreamerV3 (Hafner et al. 2023). New items wait in a queue, and each
    batch takes from that queue first. The streams take turns, and each gives its oldest waiting
    item. With the `Slices` view, only slices that do not overlap are queued.

    An item that is overwritten while it waits is dropped, and `Buffer.stats` counts it. To sample
    without touching the queue, call `sample(..., online=False)`.

    Args:
        fallback: The sampler that fills the rest of a batch when the queue runs out, either
            `Uniform` or `Prioritized`. With `None` the rest is masked, which makes the buffer a
            first-in, first-out queue.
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
        """The fallback, or `Uniform()` in place of None, since that has no entries to keep."""
        return self.fallback or Uniform()

    @property
    def _by_episode(self) -> bool:  # type: ignore[override]
        return self._rest._by_episode

    def _entries(self, geometry: Geometry) -> Entries:
        return self._rest._entries(geometry) | {
            # The rank of each stream's next queued start, which may not exist yet.
            "queue_front": PerStream(within=(0, 2**31 - 1)),
            # How many queued starts expired before they were served.
            "queue_dropped": PerStream(np.uint32),
            # The stream that gives the first item of the next batch.
            "queue_turn": PerShard(within=(0, geometry.streams - 1)),
        }

    def _observe(
        self, context: SamplerContext, state: SamplerState, change: StartsChange
    ) -> SamplerState:
        dropped = _queued_below(context, state["queue_front"], change.gone)
        return self._rest._observe(context, state, change) | {
            "queue_front": state["queue_front"] - change.gone + dropped * context.spacing,
            "queue_dropped": state["queue_dropped"] + dropped.astype(np.uint32),
        }

    def _draw(
        self, context: SamplerContext, state: SamplerState, request: DrawRequest
    ) -> tuple[SamplerState, Picks]:
        if not request.online:
            if self.fallback is None:
                raise ValueError(
                    "online=False draws from the fallback, but this is Online(fallback=None). "
                    "Give Online a fallback, such as Uniform()."
                )
            return self.fallback._draw(context, state, request)

        def batch(queue: SamplerState, seed: Seed) -> tuple[SamplerState, tuple[Picks, Array]]:
            starts = request.starts
            front = queue["queue_front"]
            size = request.shape[1]
            waiting = _queued_below(context, front, starts.count)
            stream, place, served, taken, turn = round_robin(waiting, queue["queue_turn"], size)
            slot = starts.slot(stream, _xla.take(front, stream) + place * context.spacing)
            choices = _xla.total(waiting if self.fallback is None else starts.count)
            probability = jnp.full(size, one_in(context.shards.sum(choices)))
            valid = _xla.iota(size) < served
            epoch_end = jnp.zeros(size, bool)
            queue = {"queue_front": front + taken * context.spacing, "queue_turn": turn}
            return queue, (Picks(stream, slot, valid, probability, epoch_end), served[None])

        queue = {name: state[name] for name in ("queue_front", "queue_turn")}
        queue, (fresh, served) = in_turn(batch, queue, request)
        if self.fallback is None:
            return queue, fresh
        _, rest = self.fallback._draw(context, state, request._replace(skip=served))
        return queue, jax.tree.map(lambda x, y: jnp.where(fresh.valid, x, y), fresh, rest)

    def _prioritize(
        self, context: SamplerContext, state: SamplerState, at: Rows, priorities: Array
    ) -> SamplerState:
        return self._rest._prioritize(context, state, at, priorities)

    def _stats(
        self, context: SamplerContext, state: SamplerState, count: Array
    ) -> dict[str, Array]:
        queued = _queued_below(context, state["queue_front"], count)
        stats = self._rest._stats(context, state, count)
        stats |= {"queued": queued, "dropped": state["queue_dropped"]}
        return stats | ({"num_items": queued} if self.fallback is None else {})

    def _saved_limits(self, saved: np.ndarray, count: np.ndarray, spacing: int) -> Limits:
        limits = self._rest._saved_limits(saved, count, spacing)
        return limits | {"queue_front": (0, count + spacing)}

    def _prioritized(self) -> Prioritized | None:
        return self._rest._prioritized()


def _queued_below(context: SamplerContext, front: Array, rank: Array) -> Array:
    """Returns how many queued starts each stream has below `rank`."""
    return jnp.where(rank > front, _xla.quotient(rank - front - 1, context.spacing) + 1, 0)
