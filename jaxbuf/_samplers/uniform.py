"""Uniform sampling, over items or first over episodes."""

import dataclasses

import jax.numpy as jnp

from jaxbuf._samplers.base import DrawRequest, Picks, Sampler, SamplerContext, SamplerState, one_in
from jaxbuf._samplers.lineup import Lineup
from jaxbuf._step import checks


@dataclasses.dataclass(frozen=True)
class Uniform(Sampler):
    """A sampler that draws with replacement, and by default gives every item the same chance.

    This is the default sampler.

    Args:
        over: What is equally likely, either `"items"` or `"episodes"`. With `"episodes"` the
            sampler first draws one of the episodes that have items, and then an item that starts in
            that episode, as TorchRL's `SliceSampler` does. That favours the items of short
            episodes.
    """

    over: str = "items"

    def __post_init__(self) -> None:
        checks.one_of("Uniform's over", self.over, "items", "episodes")

    @property
    def _by_episode(self) -> bool:  # type: ignore[override]
        return self.over == "episodes"

    def _draw(
        self, context: SamplerContext, state: SamplerState, request: DrawRequest
    ) -> tuple[SamplerState, Picks]:
        starts = request.starts
        seed = request.seed
        shape = request.shape
        if self._by_episode:
            choices = Lineup(starts.episodes.count(starts.count))
            stream, episode = choices.locate(seed.below(choices.total, shape))
            begin, count = starts.episodes.ranks(starts.count, stream, episode)
            rank = begin + seed.fold(1).below(count, shape)
            probability = one_in(choices.total) * one_in(count)
        else:
            choices = Lineup(starts.count, starts.often_level)
            stream, rank = choices.locate(seed.below(choices.total, shape))
            probability = jnp.full(shape, one_in(choices.total))
        valid = jnp.full(shape, choices.total > 0)
        epoch_end = jnp.zeros(shape, bool)
        probability /= context.shards.count
        return {}, Picks(stream, starts.slot(stream, rank), valid, probability, epoch_end)
