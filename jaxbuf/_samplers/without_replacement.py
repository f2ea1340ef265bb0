"""Sampling in epochs."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._fifo import Fifo
from jaxbuf._items import Change, Items
from jaxbuf._random import Seed, mix
from jaxbuf._samplers.base import (
    Arrays,
    Context,
    Lineup,
    Picks,
    Request,
    Sampler,
    Saved,
    in_turn,
    one_in,
)

_ROUNDS = 32
_U = np.uint32


@dataclasses.dataclass(frozen=True)
class WithoutReplacement(Sampler):
    """Draws in epochs: each item that was there when the epoch began comes once, in a fresh order.

    An item that was overwritten meanwhile is a masked row. The last batch is masked where the
    epoch runs out, `batch.epoch_end` marks its last item, and the next call begins a new epoch.
    """

    @property
    def _has_epochs(self) -> bool:
        return True

    def _empty(self, context: Context) -> Arrays:
        streams = jnp.zeros(context.geometry.streams, np.int32)
        return {
            "members": streams,  # Each stream's items when the epoch began,
            "lost": streams,  # and how many of those have expired since.
            "position": jnp.zeros(1, np.int32),  # 0 between epochs.
            "order": jnp.zeros((1, 2), _U),
        }

    def _observe(self, context: Context, state: Arrays, change: Change) -> tuple[Arrays, Array]:
        lost = state["lost"] + jnp.minimum(change.gone, state["members"] - state["lost"])
        return state | {"lost": lost}, jnp.int32(0)

    def _draw(
        self, context: Context, state: Arrays, items: Items, request: Request
    ) -> tuple[Arrays, Picks]:
        peers, size = context.peers, request.shape[1]
        probability = jnp.full(size, one_in(peers.sum(_xla.total(items.count))))

        def batch(state: Arrays, seed: Seed) -> tuple[Arrays, Picks]:
            position = state["position"][0]
            members = jnp.where(position == 0, items.count, state["members"])
            lost = jnp.where(position == 0, 0, state["lost"])
            order = jnp.where(position == 0, jnp.stack(seed)[None], state["order"])
            # All shards begin and end an epoch together; the fullest one decides when.
            lineup = Lineup(members, items.often_level)
            mine, row = lineup.total, _xla.iota(size)
            totals = peers.each(mine)
            left = totals.max() - position
            last = peers.count - 1 - lax.argmax(totals[::-1], 0, np.int32) == peers.index()

            inside = row < mine - position
            place = _shuffle(jnp.where(inside, position + row, 0), mine, Seed(*order[0]))
            stream, rank = lineup.locate(place)
            rank -= _xla.take(lost, stream)
            valid = inside & (rank >= 0)
            drawn = Picks(
                stream, items.slot(stream, rank), valid, probability, last & (row == left - 1)
            )
            position = jnp.where(left <= size, 0, position + size)[None]
            return {"members": members, "lost": lost, "position": position, "order": order}, drawn

        return in_turn(batch, state, request)

    def _export(self, context: Context, state: Arrays) -> Saved:
        streams = {"epoch_members": state["members"], "epoch_lost": state["lost"]}
        position, order = state["position"].item(), state["order"][0].tolist()
        return Saved({}, streams, {"epoch_position": position, "epoch_order": order})

    def _load(self, context: Context, saved: Saved, cuts: Fifo) -> Arrays:
        return {
            "members": saved.streams["epoch_members"],
            "lost": saved.streams["epoch_lost"],
            "position": np.array([saved.shard["epoch_position"]], np.int32),
            "order": np.array([saved.shard["epoch_order"]], _U),
        }

    def _reshard(self, shards: list[dict[str, Any]], index: int) -> dict[str, Any]:
        return {"epoch_position": 0, "epoch_order": [0, 0]}  # An order belongs to one shard.

    def _describe(self) -> dict[str, Any]:
        return {"type": "WithoutReplacement"}


def _shuffle(position: Array, count: Array, seed: Seed) -> Array:
    """Where a random permutation of `count` items takes each position, without building it.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Saved epochs continue in
    its order, so it is part of the checkpoint format.
    """

    def swap_or_not(x: Array, keys: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = keys
        partner = jnp.where(x > pivot, pivot - x + count, pivot - x)
        swap = mix(jnp.maximum(x, partner).astype(_U) ^ salt).astype(np.int32) < 0
        return jnp.where(swap, partner, x), None

    keys = seed.below(count, (_ROUNDS,)), seed.bits((_ROUNDS,), lane=2)
    return lax.scan(swap_or_not, position, keys)[0]
