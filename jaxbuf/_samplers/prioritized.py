"""Prioritized sampling."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.entries import Entries, PerShard
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._arrays.sum_tree import Masses
from jaxbuf._samplers.base import DrawRequest, Picks, Sampler, SamplerContext, SamplerState
from jaxbuf._step import checks
from jaxbuf._timeline.starts import StartsChange

# An item's *mass* is its share of the draws. It is 0 exactly where no item starts, so an item's
# mass has a floor. Its ceiling keeps the sum of 2^31 masses finite.
LIGHTEST = 1e-25
HEAVIEST = 1e28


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
        checks.settle(
            self,
            alpha=checks.real("Prioritized's alpha", self.alpha),
            eps=checks.real("Prioritized's eps", self.eps),
        )

    def _mass(self, priority: Array) -> Array:
        return jnp.clip((priority + self.eps) ** self.alpha, LIGHTEST, HEAVIEST)

    def _entries(self, geometry: Geometry) -> Entries:
        largest = functools.partial(PerShard, np.float32, resharded="same")
        return {
            "mass": Masses(),
            "max_priority": largest((1, float(np.finfo(np.float32).max)), initial=lambda: 1),
            "max_mass": largest((0.99e-25, 1.01e28), initial=lambda: self._mass(jnp.float32(1))),
            "ignored": PerShard(np.uint32, resharded="sum"),
        }

    def _observe(
        self, context: SamplerContext, state: SamplerState, change: StartsChange
    ) -> SamplerState:
        changed, waiting, usual = {}, jnp.float32(0), state["max_mass"]
        if change.priority is not None:
            live = change.written[0].mask
            live = jnp.ones(change.priority.shape, bool) if live is None else live
            mass, given = self._mass(jnp.abs(change.priority)), jnp.isfinite(change.priority)
            changed = _noted(context, state, change.priority, mass, live, live & given)
            waiting, usual = _xla.where_rows(live & given, mass), changed["max_mass"]
            if len(waiting) > 1:  # As from T adds, a start gets the highest mass up to its step.
                so_far = context.shards.max(lax.cummax(waiting.max(axis=1)))
                usual = jnp.maximum(state["max_mass"], so_far)
                usual = usual[:, None] if change.at_once else _xla.take(usual, change.due())
        tree = state["mass"]
        if not change.at_once:
            gone = [*change.written[1:], *([change.expired()] if change.expired else [])]
            written = [(rows, 0) for rows in gone] + [(x, waiting) for x in change.written[:1]]
            tree = tree.admit(written, change.admitted(), usual)
        elif change.priority is None:
            tree = tree.set(change.admitted(), usual)
        else:
            steps, *closing = change.written
            tree = tree.set(steps, jnp.where(waiting > 0, waiting, usual))
            tree = tree.set(closing[0], usual) if closing else tree
        return changed | {"mass": tree}

    def _draw(
        self, context: SamplerContext, state: SamplerState, request: DrawRequest
    ) -> tuple[SamplerState, Picks]:
        shape = request.shape
        skip = jnp.zeros((1, 1), np.int32) if request.skip is None else request.skip
        stratum = jnp.maximum(lax.broadcasted_iota(np.int32, shape, 1) - skip, 0)
        strata = jnp.broadcast_to(jnp.maximum(shape[1] - skip, 1), shape)
        rows, mass, total = state["mass"].draw(stratum, strata, request.seed)
        probability = jnp.maximum(mass / total / context.shards.count, np.finfo(np.float32).tiny)
        return {}, Picks(rows.stream, rows.slot, mass > 0, probability, jnp.zeros(shape, bool))

    def _prioritize(
        self, context: SamplerContext, state: SamplerState, at: Rows, priorities: Array
    ) -> SamplerState:
        assert at.mask is not None
        mass, finite = self._mass(jnp.abs(priorities)), jnp.isfinite(priorities)
        tree, applied = state["mass"].replace_masses(at._replace(mask=at.mask & finite), mass)
        return {"mass": tree} | _noted(context, state, priorities, mass, at.mask, applied)

    def _stats(
        self, context: SamplerContext, state: SamplerState, count: Array
    ) -> dict[str, Array]:
        ignored = context.shards.sum(state["ignored"])
        return {"max_priority": state["max_priority"], "ignored_priorities": ignored}

    def _prioritized(self) -> "Prioritized":
        return self

    def _saved_maximum(self, shards: Iterable[dict[str, Any]]) -> float:
        """Returns the highest priority so far, given each saved shard's `PerShard` values."""
        return max(values["max_priority"] for values in shards)

    def _saved_priorities(self, read: Callable[[str], np.ndarray], maximum: float) -> np.ndarray:
        """Inverts `_mass` for some saved rows, whose `PerRow` entries `read` returns by name.

        A row whose mass tells no priority gets the `maximum`.
        """
        # A negative mass waits for its row to become a start.
        mass = np.abs(read("mass"), dtype=np.float64)
        if not self.alpha:
            return np.full(mass.shape, maximum)
        with np.errstate(over="ignore", under="ignore"):
            priorities = np.clip(mass ** (1 / self.alpha) - self.eps, 0, maximum)
        return np.where(mass > 0, priorities, maximum)

    def _raise_maximum(self, state: SamplerState, priority: float) -> SamplerState:
        """Returns the entries that change if an item is taken to have had `priority` once."""
        highest = jnp.float32(priority)
        # As NumPy values, they can be combined with a state on any devices.
        return {
            "max_priority": jnp.maximum(state["max_priority"], jax.device_get(highest)),
            "max_mass": jnp.maximum(state["max_mass"], jax.device_get(self._mass(highest))),
        }


def _noted(
    context: SamplerContext,
    state: SamplerState,
    priorities: Array,
    mass: Array,
    given: Array,
    applied: Array,
) -> SamplerState:
    """Raises the maxima to the `applied` priorities, and counts the `given` that are not finite."""
    highest, heaviest, ignored = _xla.reduce_together(
        (lax.max, _xla.where_rows(applied, jnp.abs(priorities)).reshape(-1)),
        (lax.max, _xla.where_rows(applied, mass).reshape(-1)),
        (lax.add, (given & ~jnp.isfinite(priorities)).astype(np.uint32).reshape(-1)),
    )
    return {
        "max_priority": context.shards.max(jnp.maximum(state["max_priority"], highest)),
        "max_mass": context.shards.max(jnp.maximum(state["max_mass"], heaviest)),
        "ignored": state["ignored"] + ignored,
    }
