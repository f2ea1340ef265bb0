"""The view of n-step transitions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._batch import Transition
from jaxbuf._step import checks
from jaxbuf._step.spec import Spec, path_of, show
from jaxbuf._timeline.ring import FIRST, LAST, TERMINATED, TRUNCATED, has
from jaxbuf._timeline.starts import EpisodeRule, EpisodeSoFar, ItemShape
from jaxbuf._views.base import MAX_LENGTH, ItemData, View
from jaxbuf._views.reader import ItemReader, Window
from jaxbuf._views.stack import freeze_stacks, lookback, stacked_leaves


@dataclasses.dataclass(frozen=True)
class Transitions(View):
    """One item is an n-step transition: `batch.data` is a `Transition`.

    No next observation is stored. An item covers n steps, or fewer at an episode's end. The
    batch's `terminated` and `truncated` are the last covered step's, and its `first` is the first
    one's. A truncated step without a closing row has no known successor, so it starts no item.

    Args:
        n: The most steps in an item.
        gamma: The discount per step. `sample(..., gamma=g)` overrides it with a traced value.
        reward: A key, an attribute name, a tuple of them, or a function of one step. It may yield
            an array or a pytree, such as one reward per agent.
        stack: Leaves to return as frame stacks, in `first` and `next`; see `Stack`.
    """

    n: int = 1
    _: dataclasses.KW_ONLY
    gamma: float
    reward: str | int | tuple[str | int, ...] | Callable[[Any], Any] = "reward"
    stack: Any = None

    def __post_init__(self) -> None:
        if not callable(self.reward):
            checks.leaf_path("Transitions' reward", self.reward)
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
        last_is_no_start = episode.closed | ~episode.terminated
        complete = episode.rows - last_is_no_start.astype(np.int32)
        return jnp.where(episode.ended, complete, jnp.maximum(episode.rows - self.n, 0))

    def _check(self, spec: Spec) -> None:
        super()._check(spec)
        self._reward_leaves(spec)

    def _read(self, reader: ItemReader, gamma: Array | None) -> ItemData:
        valid, position = reader.valid, _xla.iota(self.n)[None]
        marks = reader.marks(self.n)
        # Row `reach` is `next`: n rows on, unless the episode's last row comes sooner. If that
        # row is itself the terminating step, its reward counts too.
        reach = jnp.min(jnp.where(has(marks, LAST), position, self.n), axis=1)
        dies = has(marks, TERMINATED) & (position <= reach[:, None])
        counted = ((position < reach[:, None]) | dies) & valid[:, None]
        steps = _xla.total(counted, 1)
        ending = jnp.max(_xla.where_rows(counted, marks & (TERMINATED | TRUNCATED)), axis=1)

        windows = [Window(0, valid), Window(reach, valid, within=self.n)]
        if self.n > 1 or self._stacks_reward(reader.spec):
            windows.append(Window(0, counted, only=self._reward_leaves(reader.spec)))
        first, following, *more = reader.steps(*windows)
        rewarded = more[0] if more else jax.tree.map(lambda x: x[:, None], first)

        discount = jnp.float32(self.gamma) if gamma is None else gamma
        powers = jnp.cumprod(jnp.full(self.n + 1, discount).at[0].set(1))
        rewards = jax.vmap(jax.vmap(self._reward_of))(rewarded)
        reward = jax.tree.map(lambda x: _discounted(x, powers, counted), rewards)
        discount = _xla.where_rows(valid & ~has(ending, TERMINATED), _xla.take(powers, steps))
        data = Transition(first, following, reward, discount, steps)
        return ItemData(data, valid, ending | _xla.where_rows(valid, marks[:, 0] & FIRST))

    def _reward_of(self, step: Any) -> Any:
        if callable(self.reward):
            return self.reward(step)
        for key in checks.leaf_path("reward", self.reward):
            children = jax.tree.leaves_with_path(step, is_leaf=lambda x, top=step: x is not top)
            step = next(child for keys, child in children if path_of(keys) == (key,))
        return step

    def _reward_leaves(self, spec: Spec) -> tuple[int, ...]:
        """Returns the leaves that the reward depends on. Only they are read at all n steps."""
        if not callable(self.reward):
            return spec.find(checks.leaf_path("reward", self.reward), "Transitions' reward")
        program = jax.make_jaxpr(self.reward)(spec.example()).jaxpr
        used = {id(x) for equation in program.eqns for x in equation.invars}
        used.update(map(id, program.outvars))
        return tuple(i for i, x in enumerate(program.invars) if id(x) in used)

    def _stacks_reward(self, spec: Spec) -> bool:
        return not stacked_leaves(self.stack, spec).keys().isdisjoint(self._reward_leaves(spec))

    def _describe(self) -> dict[str, Any]:
        named = not callable(self.reward)
        reward = show(checks.leaf_path("reward", self.reward)) if named else None
        return super()._describe() | {"reward": reward}


def _discounted(rewards: Array, powers: Array, counted: Array) -> Array:
    """Sums `[N, n, ...]` rewards over n, in float32 or wider."""
    if rewards.dtype not in (np.float64, np.complex64, np.complex128):
        rewards = rewards.astype(np.float32)
    weights = jnp.expand_dims(powers[:-1].astype(rewards.dtype), (0, *range(2, rewards.ndim)))
    return jnp.sum(_xla.where_rows(counted, rewards * weights), axis=1)
