"""The view of n-step transitions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._batch import Transition
from jaxbuf._step import checks, inputs
from jaxbuf._step.choice import check_leaves
from jaxbuf._step.spec import Spec, path_of, show
from jaxbuf._timeline.ring import FIRST, LAST, TERMINATED, TRUNCATED, has
from jaxbuf._timeline.starts import EpisodeRule, EpisodeSoFar, ItemShape
from jaxbuf._views.base import MAX_LENGTH, ItemData, Overrides, View
from jaxbuf._views.reader import ItemReader, Window
from jaxbuf._views.stack import freeze_stacks, lookback, stacked_leaves


@dataclasses.dataclass(frozen=True)
class Transitions(View):
    """A view in which each item is an n-step transition.

    `batch.data` is a `Transition`. An item covers `n` steps, or fewer at the end of an episode. The
    batch's `terminated` and `truncated` are the flags of the last step that the item covers, and
    the batch's `first` says whether the item begins an episode.

    You do not store next observations, because each one is the observation of a later row. Only an
    episode's last observation has no step of its own, so pass it to `add` as `final`. Without it, a
    truncated step has no known successor, and no item starts at that step.

    Args:
        n: The most steps that an item covers. `sample(..., n=k)` lowers it for one call, and `k`
            may be traced.
        gamma: The discount factor per step. `sample(..., gamma=g)` replaces it for one call, and
            `g` may be traced.
        reward: Where to find a step's reward. It is a key, an attribute name, a tuple of those for
            a nested leaf, or a function of one step. The reward may be an array or a pytree, such
            as one reward for each agent. For data without rewards pass `None`, and
            `batch.data.reward` is `None` too.
        stack: The leaves to return as frame stacks in `first` and `next`, such as `{"obs": 4}`. See
            `Stack`.
        discount: Where to find a step's own discount, given in the same way as `reward`. It
            multiplies gamma at that step. A discount of 0 cuts off the return without ending the
            episode or its frame stack, which suits a lost life in Atari. It may be a pytree that
            matches the rewards, such as one discount for each agent.
    """

    n: int = 1
    _: dataclasses.KW_ONLY
    gamma: float
    reward: str | int | tuple[str | int, ...] | Callable[[Any], Any] | None = "reward"
    stack: Any = None
    discount: str | int | tuple[str | int, ...] | Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.reward is not None and not callable(self.reward):
            checks.leaf_path("Transitions' reward", self.reward)
        if self.discount is not None and not callable(self.discount):
            checks.leaf_path("Transitions' discount", self.discount)
        checks.settle(
            self,
            n=checks.integer("Transitions' n", self.n, maximum=MAX_LENGTH),
            gamma=checks.real("Transitions' gamma", self.gamma, maximum=1.0),
            stack=freeze_stacks(self.stack),
        )

    def _shape(self) -> ItemShape:
        rule = EpisodeRule(self._starts, waiting=lambda rows: self.n)
        return ItemShape(lookback(self.stack), span=self.n + 1, episodes=rule)

    def _starts(self, episode: EpisodeSoFar) -> Array:
        """Counts the transitions that each episode has so far. It is `EpisodeRule.count`.

        In a running episode, a step starts one only when `n` more rows follow it.
        """
        last_is_no_start = episode.closed | ~episode.terminated
        complete = episode.rows - last_is_no_start.astype(np.int32)
        return jnp.where(episode.ended, complete, jnp.maximum(episode.rows - self.n, 0))

    def _check(self, spec: Spec) -> None:
        super()._check(spec)
        if unsaved in (self.reward, self.discount):
            return  # A buffer that lacks its function can do everything except read this view.
        self._summed_leaves(spec)
        if self.reward is not None and self.discount is not None:
            reward = _shapes_of(self.reward, spec)
            discount = _shapes_of(self.discount, spec)
            pairs = _paired(reward, discount)
            if not pairs or any(x.shape[: y.ndim] != y.shape for x, y in pairs):
                raise ValueError(
                    "Transitions' discount must give one number for a step, one array whose axes "
                    "are every reward's first, or a pytree of those that matches the rewards'; "
                    f"got {discount}, and the reward is {reward}."
                )

    def _pitfall(self, spec: Spec) -> str | None:
        if self.reward is None or unsaved in (self.reward, self.discount):
            return None
        discounts = jax.ShapeDtypeStruct((), np.float32)
        if self.discount is not None:
            discounts = _shapes_of(self.discount, spec)
        for reward, discount in _paired(_shapes_of(self.reward, spec), discounts):
            # A longer last axis makes the target raise, unless it happens to have the size B.
            if reward.shape[-1:] == (1,) and reward.ndim > discount.ndim:
                return (
                    f"A step's reward has shape {reward.shape}, so a batch's `reward` is "
                    f"{_batched(reward)} while its `discount` is {_batched(discount)}, and `reward "
                    "+ discount * value` silently gains a second axis of size B. Store the reward "
                    "without its axis of size 1, or give Transitions a function that drops it, "
                    "such as reward=lambda step: step['reward'].squeeze(-1)."
                )
        return None

    def _read(self, reader: ItemReader, overrides: Overrides) -> ItemData:
        valid = reader.valid
        position = _xla.iota(self.n)[None]
        marks = reader.marks(self.n)
        # Row `reach` is `next`: n rows on, unless the episode's last row comes sooner. If that
        # row is itself the terminating step, its reward counts too.
        reach = jnp.min(jnp.where(has(marks, LAST), position, self.n), axis=1)
        terminates = has(marks, TERMINATED) & (position <= reach[:, None])
        if overrides.n is not None:
            n = jnp.clip(overrides.n, 1, self.n)
            reach = jnp.minimum(reach, n)
            terminates &= position < n
        counted = ((position < reach[:, None]) | terminates) & valid[:, None]
        steps = _xla.total(counted, 1)
        ending = jnp.max(_xla.where_rows(counted, marks & (TERMINATED | TRUNCATED)), axis=1)

        # The first two windows are `first` and `next`. A third reads the rewards and discounts of
        # all counted steps, unless `first` already has them: with n = 1, if it has them as they
        # are stored.
        windows = [Window(0, valid), Window(reach, valid, within=self.n)]
        summed = self._summed_leaves(reader.spec)
        as_stored = set(reader.wanted) - stacked_leaves(self.stack, reader.spec).keys()
        # A function may touch leaves that it does not use, so it must get all of them.
        has_function = callable(self.reward) or callable(self.discount)
        lacks_leaves = has_function and len(reader.wanted) < len(reader.spec.leaves)
        if self.n > 1 or not as_stored.issuperset(summed) or lacks_leaves:
            windows.append(Window(0, counted, only=summed))
        first, following, *more = reader.steps(*windows)
        covered = more[0] if more else jax.tree.map(lambda x: x[:, None], first)

        def at_each_step(name: Any) -> Any:
            return jax.vmap(jax.vmap(functools.partial(_part_of, name)))(covered)

        gamma = jnp.float32(self.gamma) if overrides.gamma is None else overrides.gamma
        if self.discount is None:
            powers = jnp.cumprod(jnp.full(self.n + 1, gamma).at[0].set(1))
            weights = powers[None, :-1]
            discount = _xla.take(powers, steps)
        else:
            own = at_each_step(self.discount)
            products = jax.tree.map(lambda x: _running_product(gamma, x, counted), own)
            weights = jax.tree.map(_one_step_later, products)
            discount = jax.tree.map(lambda x: x[:, -1], products)

        def summed_with(weights: Array, rewards: Any) -> Any:
            return jax.tree.map(lambda x: _discounted(x, weights, counted), rewards)

        reward = None
        if self.reward is not None:
            reward = jax.tree.map(summed_with, weights, at_each_step(self.reward))
        bootstraps = valid & ~has(ending, TERMINATED)
        discount = jax.tree.map(lambda x: _xla.where_rows(bootstraps, x), discount)
        data = Transition(first, following, reward, discount, steps)
        return ItemData(data, valid, ending | _xla.where_rows(valid, marks[:, 0] & FIRST))

    def _summed_leaves(self, spec: Spec) -> tuple[int, ...]:
        """Returns the leaves of the reward and the discount. Only they are read at all n steps."""
        found: set[int] = set()
        for argument, name in (("reward", self.reward), ("discount", self.discount)):
            if name is unsaved:
                continue  # `draw` comes here too, and needs no reward.
            if callable(name):
                program = jax.make_jaxpr(name)(spec.example()).jaxpr
                used = {id(x) for equation in program.eqns for x in equation.invars}
                used.update(map(id, program.outvars))
                found.update(i for i, x in enumerate(program.invars) if id(x) in used)
            elif name is not None:
                path = checks.leaf_path(argument, name)
                found.update(spec.find(path, f"Transitions' {argument}"))
        return tuple(sorted(found))

    def _describe(self) -> dict[str, Any]:
        def named(name: Any) -> str | None:
            return None if callable(name) else show(checks.leaf_path("a leaf", name))

        # Released checkpoints use null for a reward function, so no reward is false.
        reward = False if self.reward is None else named(self.reward)
        described = super()._describe() | {"reward": reward}
        if described.pop("discount") is not None:
            described["discount"] = named(self.discount) or True
        return described


def unsaved(step: Any) -> Any:
    """Stands in for a reward or discount function in a buffer rebuilt from a checkpoint."""
    raise ValueError(
        "This buffer's reward or discount was a function, which a checkpoint does not hold. Pass "
        "view=Transitions(...) to read, or give jaxbuf.restore a buffer with the function."
    )


def check_overrides(view: View, gamma: Any, n: Any, leaves: Any) -> Overrides:
    """Checks the `gamma`, `n` and `leaves` of a call that reads with `view`."""
    if gamma is None and n is None:
        return Overrides(leaves=check_leaves(leaves))
    if not isinstance(view, Transitions):
        name = "n" if gamma is None else "gamma"
        raise ValueError(f"{name}= is for view=Transitions(...), but the view is {view}.")
    if isinstance(n, Array):
        if n.shape or not jnp.issubdtype(n.dtype, jnp.integer):
            raise TypeError(f"n must be one integer; got {n.dtype} of shape {n.shape}.")
        n = n.astype(np.int32)
    elif n is not None:
        n = np.int32(checks.integer("n, which can only lower the view's own,", n, 1, view.n))
    return Overrides(inputs.gamma(gamma), n, check_leaves(leaves))


def _part_of(name: Any, step: Any) -> Any:
    """Returns what a key, a tuple of keys or a function selects from one step."""
    if callable(name):
        return name(step)
    for key in checks.leaf_path("a leaf", name):
        children = jax.tree.leaves_with_path(step, is_leaf=lambda x, top=step: x is not top)
        step = next(child for keys, child in children if path_of(keys) == (key,))
    return step


def _shapes_of(name: Any, spec: Spec) -> Any:
    """Returns the shapes and dtypes of what `name` selects from one step."""
    return jax.eval_shape(functools.partial(_part_of, name), spec.example())


def _paired(reward: Any, discount: Any) -> list[tuple[Any, Any]]:
    """Returns each leaf of the reward with its discount, or nothing if the trees do not match."""
    discounts = jax.tree.leaves(discount)
    tree: Any = jax.tree.structure(discount)
    try:
        parts = tree.flatten_up_to(reward)
    except ValueError:
        return []
    return [(x, y) for part, y in zip(parts, discounts, strict=True) for x in jax.tree.leaves(part)]


def _batched(leaf: Any) -> str:
    """Formats the shape that a step's leaf has in a batch, such as "[B, 1]"."""
    return f"[{', '.join(['B', *map(str, leaf.shape)])}]"


def _running_product(gamma: Array, discounts: Array, counted: Array) -> Array:
    """Returns the `[N, n, ...]` running products of `gamma * discounts` over the counted steps."""
    factors = gamma * discounts.astype(np.float32)
    uncounted = _xla.where_rows(~counted, jnp.ones_like(factors))
    return lax.cumprod(_xla.where_rows(counted, factors) + uncounted, axis=1)


def _one_step_later(products: Array) -> Array:
    """Returns each reward's weight, which is the product over the steps before its own."""
    return jnp.concatenate([jnp.ones_like(products[:, :1]), products[:, :-1]], axis=1)


def _discounted(rewards: Array, weights: Array, counted: Array) -> Array:
    """Returns the weighted sum of the counted `[N, n, ...]` rewards, in float32 or wider."""
    if rewards.dtype not in (np.float64, np.complex64, np.complex128):
        rewards = rewards.astype(np.float32)
    weights = jnp.expand_dims(weights.astype(rewards.dtype), range(weights.ndim, rewards.ndim))
    return jnp.sum(_xla.where_rows(counted, rewards * weights), axis=1)
