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

# An item's *mass* is its share of the draws. A mass of 0 means that no item starts at a row, so an
# item's mass is at least `LIGHTEST`. The ceiling `HEAVIEST` keeps the sum of 2^31 masses finite.
LIGHTEST = 1e-25
HEAVIEST = 1e28


@dataclasses.dataclass(frozen=True)
class Prioritized(Sampler):
    """A sampler that draws items in proportion to `(abs(priority) + eps) ** alpha`.

    This is prioritized experience replay (Schaul et al. 2016). Each batch is stratified: it takes
    one item from each of `batch_size` equal parts of the total probability.

    Set priorities with `Buffer.update_priorities`, and correct the bias with `Batch.weights`.
    Unless you pass `priority` to `add`, a new item gets the highest priority that has been applied
    since `init` or `clear`, and at least 1.

    Args:
        alpha: How much the priorities matter. 0 samples uniformly, and 1 samples in proportion to
            the priority.
        eps: A small number that is added to every priority, so that an item with priority 0 can
            still be drawn.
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
        """Takes the mass from the rows that are no longer starts, and gives one to the new starts.

        A start gets the mass of the priority that came with its step, and otherwise the largest
        mass so far. A given mass waits in the tree until its row becomes a start.
        """
        changed: SamplerState = {}
        waiting = jnp.float32(0)  # The masses that came with the steps, or 0 where none did.
        usual = state["max_mass"]
        if change.priority is not None:
            live = change.written[0].mask
            if live is None:
                live = jnp.ones(change.priority.shape, bool)
            mass = self._mass(jnp.abs(change.priority))
            finite = jnp.isfinite(change.priority)
            changed = _noted(context, state, change.priority, mass, live, live & finite)
            waiting = _xla.where_rows(live & finite, mass)
            usual = changed["max_mass"]
            if len(waiting) > 1:
                # To equal T adds, a start gets the largest mass up to the step that made it valid.
                so_far = context.shards.max(lax.cummax(waiting.max(axis=1)))
                usual = jnp.maximum(state["max_mass"], so_far)
                usual = usual[:, None] if change.at_once else _xla.take(usual, change.due())
        tree = state["mass"]
        if not change.at_once:
            # Closing rows and expired starts lose their mass, and none waits for them.
            emptied = list(change.written[1:])
            if change.expired:
                emptied.append(change.expired())
            written = [(rows, 0) for rows in emptied] + [(x, waiting) for x in change.written[:1]]
            tree = tree.admit(written, change.admitted(), usual)
        elif change.priority is None:
            tree = tree.set(change.admitted(), usual)
        else:
            steps, *closing = change.written
            tree = tree.set(steps, jnp.where(waiting > 0, waiting, usual))
            if closing:
                tree = tree.set(closing[0], usual)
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
        mass = self._mass(jnp.abs(priorities))
        finite = jnp.isfinite(priorities)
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
        """Recovers the priorities of some saved rows from their masses, by inverting `_mass`.

        `read` returns a `PerRow` entry of those rows, given its name. Where the mass does not
        reveal a priority, because it is 0 or alpha is 0, the row gets the `maximum`.
        """
        # A negative mass waits for its row to become a start.
        mass = np.abs(read("mass"), dtype=np.float64)
        if not self.alpha:
            return np.full(mass.shape, maximum)
        with np.errstate(over="ignore", under="ignore"):
            priorities = np.clip(mass ** (1 / self.alpha) - self.eps, 0, maximum)
        return np.where(mass > 0, priorities, maximum)

    def _raise_maximum(self, state: SamplerState, priority: float) -> SamplerState:
        """Returns the two maxima as they would be if some item had once been given `priority`."""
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
    """Returns the entries that keep track of priorities, after some new ones have come.

    The maxima rise to include the priorities in the mask `applied`. Those in the mask `given` that
    are not finite are counted as ignored.
    """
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
