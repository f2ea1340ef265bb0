"""Prioritized sampling."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _arguments, _xla
from jaxbuf._fifo import Fifo
from jaxbuf._items import Change, Items, Slots
from jaxbuf._ring import Rows
from jaxbuf._samplers import tree
from jaxbuf._samplers.base import Arrays, Context, Picks, Request, Sampler, Saved

# A leaf is 0 exactly where no item starts, so an item's mass has a floor. Its ceiling keeps the
# sum of 2^31 masses finite.
_LIGHTEST, _HEAVIEST = 1e-25, 1e28


@dataclasses.dataclass(frozen=True)
class Prioritized(Sampler):
    """Draws in proportion to `(abs(priority) + eps) ** alpha`, stratified (Schaul et al. 2016).

    Set priorities with `Buffer.update_priorities`, and correct the bias with `Batch.weights`. New
    items get the highest priority applied since `init` or `clear`, and at least 1.

    Args:
        alpha: 0 is uniform, 1 is proportional.
        eps: Keeps items of priority 0 in play.
    """

    alpha: float = 0.6
    _: dataclasses.KW_ONLY
    eps: float = 1e-6

    def __post_init__(self) -> None:
        _arguments.settle(
            self,
            alpha=_arguments.real("Prioritized's alpha", self.alpha),
            eps=_arguments.real("Prioritized's eps", self.eps),
        )

    @property
    def _prioritized(self) -> bool:
        return True

    def _mass(self, priority: Array) -> Array:
        return jnp.clip((priority + self.eps) ** self.alpha, _LIGHTEST, _HEAVIEST)

    def _empty(self, context: Context) -> Arrays:
        one = jnp.ones(1, np.float32)
        return {
            "tree": tuple(jnp.zeros(n, np.float32) for n in tree.sizes(context.geometry.capacity)),
            "max_priority": one,
            "max_mass": self._mass(one),
            "ignored": jnp.zeros(1, np.uint32),
        }

    def _cleared(self, context: Context, state: Arrays, cursor: Array) -> Arrays:
        levels = tuple(jnp.where(cursor[0] < 0, level, 0) for level in state["tree"])
        return super()._cleared(context, state, cursor) | {"tree": levels}

    def _observe(self, context: Context, state: Arrays, change: Change) -> tuple[Arrays, Array]:
        streams, leaves, changed = context.geometry.streams, state["tree"][0], []
        writes: list[tuple[Slots, Any]] = [(change.admitted(), state["max_mass"][0])]
        if change.expired is not None:
            writes.insert(0, (change.expired(), 0))
        for (slot, mask), mass in writes:
            leaf = slot * streams + _xla.iota(streams)[None]
            leaves = _xla.put(leaves, leaf, jnp.full(leaf.shape, mass, np.float32), mask)
            changed.append(leaf)
        levels, done = tree.refresh(state["tree"], leaves, jnp.concatenate(changed), change.count)
        return state | {"tree": levels}, done

    def _draw(
        self, context: Context, state: Arrays, items: Items, request: Request
    ) -> tuple[Arrays, Picks]:
        shape, streams = request.shape, context.geometry.streams
        skip = jnp.zeros((1, 1), np.int32) if request.skip is None else request.skip
        stratum = jnp.maximum(lax.broadcasted_iota(np.int32, shape, 1) - skip, 0)
        strata = jnp.broadcast_to(jnp.maximum(shape[1] - skip, 1), shape)
        stratum, strata = (x.reshape(-1).astype(np.float32) for x in (stratum, strata))
        leaf, mass, total = tree.descend(state["tree"], stratum, strata, request.seed)
        leaf, mass = leaf.reshape(shape), mass.reshape(shape)
        slot = _xla.quotient(leaf, streams)
        probability = jnp.maximum(mass / total / context.peers.count, np.finfo(np.float32).tiny)
        return {}, Picks(leaf - slot * streams, slot, mass > 0, probability, jnp.zeros(shape, bool))

    def _prioritize(
        self, context: Context, state: Arrays, at: Rows, priorities: Array
    ) -> tuple[Arrays, Array]:
        assert at.mask is not None
        leaf, leaves = at.slot * context.geometry.streams + at.stream, state["tree"][0]
        priorities, finite = jnp.abs(priorities), jnp.isfinite(priorities)
        usable = at.mask & finite

        def current() -> tuple[Array, Array]:
            return usable & (_xla.take(leaves, leaf) > 0), self._mass(priorities)

        (applied, mass), read = _xla.fence(current, at.slot)
        # Among repeats of one leaf the largest wins, in whatever order they are written.
        leaves = _xla.put(leaves, leaf, jnp.zeros_like(mass), applied, unique=False)
        leaves = _xla.put(leaves, leaf, mass, applied, unique=False, scatter=lax.scatter_max)
        levels, done = tree.refresh(state["tree"], leaves, leaf, at.slot)
        priority, mass, ignored = _xla.reduce_together(
            (lax.max, _xla.where_rows(applied, priorities)),
            (lax.max, _xla.where_rows(applied, mass)),
            (lax.add, (at.mask & ~finite).astype(np.uint32)),
        )
        return state | {
            "tree": levels,
            "max_priority": context.peers.max(jnp.maximum(state["max_priority"], priority)),
            "max_mass": context.peers.max(jnp.maximum(state["max_mass"], mass)),
            "ignored": state["ignored"] + ignored,
        }, read + done

    def _stats(self, context: Context, state: Arrays, count: Array) -> dict[str, Array]:
        return {
            "max_priority": state["max_priority"][0],
            "ignored_priorities": context.peers.sum(state["ignored"][0]),
        }

    def _export(self, context: Context, state: Arrays) -> Saved:
        geometry = context.geometry
        mass = state["tree"][0][: geometry.capacity].reshape(geometry.rows, geometry.streams).T
        scalars = {name: state[name].item() for name in ("max_priority", "max_mass", "ignored")}
        return Saved({"mass": mass}, {}, scalars)

    def _load(self, context: Context, saved: Saved, cuts: Fifo) -> Arrays:
        return {
            "tree": tree.build(saved.rows["mass"].T.reshape(-1)),
            "max_priority": np.array([saved.shard["max_priority"]], np.float32),
            "max_mass": np.array([saved.shard["max_mass"]], np.float32),
            "ignored": np.array([saved.shard["ignored"]], np.uint32),
        }

    def _reshard(self, shards: list[dict[str, Any]], index: int) -> dict[str, Any]:
        ignored = sum(shard["ignored"] for shard in shards) % 2**32
        highest = {name: shards[0][name] for name in ("max_priority", "max_mass")}
        return highest | {"ignored": 0 if index else ignored}

    def _describe(self) -> dict[str, Any]:
        return {"type": "Prioritized", "alpha": self.alpha, "eps": self.eps}
