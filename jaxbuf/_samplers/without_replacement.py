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
    """Draws in epochs: each item that was there when the epoch began comes once, in a fresh order.

    An item that was overwritten meanwhile is a masked row. The last batch is masked where the
    epoch runs out, `batch.epoch_end` marks its last item, and the next call begins a new epoch.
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
        starts, shards, size = request.starts, context.shards, request.shape[1]
        probability = jnp.full(size, one_in(shards.sum(_xla.total(starts.count))))

        def batch(state: SamplerState, seed: Seed) -> tuple[SamplerState, Picks]:
            position = state["epoch_position"]
            members = jnp.where(position == 0, starts.count, state["epoch_members"])
            lost = jnp.where(position == 0, 0, state["epoch_lost"])
            order = jnp.where(position == 0, jnp.stack(seed), state["epoch_order"])
            # All shards begin and end an epoch together, and the fullest one decides when.
            lineup = Lineup(members, starts.often_level)
            mine, row = lineup.total, _xla.iota(size)
            totals = shards.each(mine)
            left = totals.max() - position
            last = shards.count - 1 - lax.argmax(totals[::-1], 0, np.int32) == shards.index()

            inside = row < mine - position
            place = _shuffle(jnp.where(inside, position + row, 0), mine, Seed(*order))
            stream, rank = lineup.locate(place)
            rank -= _xla.take(lost, stream)
            valid, ends = inside & (rank >= 0), last & (row == left - 1)
            return state | {
                "epoch_members": members,
                "epoch_lost": lost,
                "epoch_position": jnp.where(left <= size, 0, position + size),
                "epoch_order": order,
            }, Picks(stream, starts.slot(stream, rank), valid, probability, ends)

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

    keys = seed.below(count, (_ROUNDS,)), seed.bits((_ROUNDS,), lane=2)
    return _xla.scan(swap_or_not, position, keys)[0]
