"""Sampling in epochs."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.entries import Entries, PerShard, PerStream
from jaxbuf._arrays.geometry import Geometry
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
from jaxbuf._samplers.lineup import Lineup
from jaxbuf._timeline.starts import StartsChange
from jaxbuf._xla.seed import Seed, scramble

_ROUNDS = 32
_U = np.uint32


@dataclasses.dataclass(frozen=True)
class WithoutReplacement(Sampler):
    """A sampler that draws in epochs, and gives each item once per epoch.

    An epoch covers the items that were in the buffer when it began, in a new random order. An item
    that is overwritten before its turn comes back masked.

    `batch.epoch_end` marks the last item of an epoch, and the rest of that batch is masked. The
    next call begins a new epoch.
    """

    def _entries(self, geometry: Geometry) -> Entries:
        return {
            # How many items each stream had when the epoch began, and how many of them are gone.
            "epoch_members": PerStream(within=(0, geometry.rows)),
            "epoch_lost": PerStream(within=(0, geometry.rows)),
            # How many items the epoch has given, which is 0 between epochs; and its shuffle's seed.
            "epoch_position": PerShard(within=(0, geometry.capacity)),
            "epoch_order": PerShard(_U, shape=(2,)),
        }

    def _observe(
        self, context: SamplerContext, state: SamplerState, change: StartsChange
    ) -> SamplerState:
        left = state["epoch_members"] - state["epoch_lost"]
        return {"epoch_lost": state["epoch_lost"] + jnp.minimum(change.gone, left)}

    def _draw(
        self, context: SamplerContext, state: SamplerState, request: DrawRequest
    ) -> tuple[SamplerState, Picks]:
        starts = request.starts
        shards = context.shards
        size = request.shape[1]
        probability = jnp.full(size, one_in(shards.sum(_xla.total(starts.count))))

        def batch(state: SamplerState, seed: Seed) -> tuple[SamplerState, Picks]:
            position = state["epoch_position"]
            members = jnp.where(position == 0, starts.count, state["epoch_members"])
            lost = jnp.where(position == 0, 0, state["epoch_lost"])
            order = jnp.where(position == 0, jnp.stack(seed), state["epoch_order"])
            # All shards begin and end an epoch together, and the fullest one decides when.
            lineup = Lineup(members, starts.often_level)
            own_total = lineup.total
            row = _xla.iota(size)
            totals = shards.each(own_total)
            left = totals.max() - position
            last_fullest = shards.count - 1 - lax.argmax(totals[::-1], 0, np.int32)
            marks_the_end = last_fullest == shards.number()

            inside = row < own_total - position
            place = _shuffle(jnp.where(inside, position + row, 0), own_total, Seed(*order))
            stream, rank = lineup.locate(place)
            rank -= _xla.take(lost, stream)  # Ranks have moved down since the epoch began.
            valid = inside & (rank >= 0)
            epoch_end = marks_the_end & (row == left - 1)
            changed = {
                "epoch_members": members,
                "epoch_lost": lost,
                "epoch_position": jnp.where(left <= size, 0, position + size),
                "epoch_order": order,
            }
            picks = Picks(stream, starts.slot(stream, rank), valid, probability, epoch_end)
            return state | changed, picks

        return in_turn(batch, state, request)

    def _saved_limits(self, saved: np.ndarray, count: np.ndarray, spacing: int) -> Limits:
        members = saved["epoch_members"]
        return {"epoch_lost": (members - count, members)}


def _shuffle(position: Array, count: Array, seed: Seed) -> Array:
    """Returns where a random permutation of `count` items takes each position, without building it.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Saved epochs continue in
    its order, so it is part of the checkpoint format.
    """

    def swap_or_not(x: Array, keys: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = keys
        partner = jnp.where(x > pivot, pivot - x + count, pivot - x)
        swap = scramble(jnp.maximum(x, partner).astype(_U) ^ salt).astype(np.int32) < 0
        return jnp.where(swap, partner, x), None

    pivots = seed.below(count, (_ROUNDS,))
    salts = seed.bits((_ROUNDS,), variant=2)  # `below` has used the variants 0 and 1.
    return _xla.scan(swap_or_not, position, (pivots, salts))[0]
