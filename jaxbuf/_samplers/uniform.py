"""Uniform sampling, over items or first over episodes."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _arguments, _xla
from jaxbuf._fifo import Fifo
from jaxbuf._items import Change, Items
from jaxbuf._samplers.base import Arrays, Context, Lineup, Picks, Request, Sampler, Saved, one_in


@dataclasses.dataclass(frozen=True)
class Uniform(Sampler):
    """Draws with replacement, every item equally.

    Args:
        over: With `"episodes"` it draws an episode that has items, and then an item that starts
            in it, as TorchRL's SliceSampler does. That favours the items of short episodes.
    """

    over: str = "items"

    def __post_init__(self) -> None:
        _arguments.one_of("Uniform's over", self.over, "items", "episodes")

    @property
    def _by_episode(self) -> bool:
        return self.over == "episodes"

    # Over episodes, `cuts` queues the starts above rank 0 that open an episode. Each is stored as
    # its rank plus `origin`, a wrapping count of expired starts, so that it need not change.

    def _empty(self, context: Context) -> Arrays:
        if not self._by_episode:
            return {}
        cuts = Fifo.empty(context.geometry)
        return {"cuts": cuts, "origin": cuts.head}

    def _cleared(self, context: Context, state: Arrays, cursor: Array) -> Arrays:
        return state | {"cuts": state["cuts"].cleared()} if self._by_episode else {}

    def _observe(self, context: Context, state: Arrays, change: Change) -> tuple[Arrays, Array]:
        if not self._by_episode:
            return super()._observe(context, state, change)
        geometry, cuts, origin = context.geometry, state["cuts"], state["origin"] + change.gone

        def reaching_the_front() -> Array:
            serial, exists = cuts.oldest(geometry, max(1, change.depth))
            return _xla.total(exists & (serial - origin[None] <= 0), 0)

        expired, done = _xla.fence(reaching_the_front, change.count)
        (opens, read), admitted = change.opens(), change.admitted().mask
        rank = (change.count - _xla.total(admitted, 0))[None] + _xla.sum_before(admitted)
        cuts = cuts.pop(geometry, expired)
        cuts = cuts.push(geometry, origin[None] + rank, admitted & opens & (rank > 0))
        return {"cuts": cuts, "origin": origin}, done + read

    def _draw(
        self, context: Context, state: Arrays, items: Items, request: Request
    ) -> tuple[Arrays, Picks]:
        if self._by_episode:
            stream, rank, choices, probability = self._episode_first(context, state, items, request)
        else:
            lineup = Lineup(items.count, items.often_level)
            choices = lineup.total
            stream, rank = lineup.locate(request.seed.below(choices, request.shape))
            probability = jnp.full(request.shape, one_in(choices))
        valid, no = jnp.full(request.shape, choices > 0), jnp.zeros(request.shape, bool)
        return {}, Picks(
            stream, items.slot(stream, rank), valid, probability / context.peers.count, no
        )

    def _episode_first(
        self, context: Context, state: Arrays, items: Items, request: Request
    ) -> tuple[Array, Array, Array, Array]:
        cuts = state["cuts"]
        episodes = Lineup(cuts.count + (items.count > 0).astype(np.int32))
        choices = episodes.total
        stream, episode = episodes.locate(request.seed.below(choices, request.shape))

        def cut(number: Array) -> Array:
            return cuts.at(context.geometry, stream, number) - _xla.take(state["origin"], stream)

        begin = jnp.where(episode > 0, cut(episode - 1), 0)
        newest = episode == _xla.take(cuts.count, stream)
        starts = jnp.where(newest, _xla.take(items.count, stream), cut(episode)) - begin
        rank = begin + request.seed.fold(1).below(starts, request.shape)
        return stream, rank, choices, one_in(choices) * one_in(starts)

    def _load(self, context: Context, saved: Saved, cuts: Fifo) -> Arrays:
        if not self._by_episode:
            return {}
        return {"cuts": cuts, "origin": np.zeros_like(cuts.head)}

    def _describe(self) -> dict[str, Any]:
        return {"type": "Uniform", "over": self.over}
