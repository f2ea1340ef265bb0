"""The view of n-step transitions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _arguments, _ring, _xla
from jaxbuf._batch import Transition
from jaxbuf._ring import FIRST, LAST, TERMINATED, TRUNCATED
from jaxbuf._spec import Spec, path_of, show
from jaxbuf._views.base import MAX_LENGTH, Episode, Read, View
from jaxbuf._views.reader import Reader, Window
from jaxbuf._views.stack import freeze_stacks, stacked_leaves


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
            _arguments.leaf_path("Transitions' reward", self.reward)
        _arguments.settle(
            self,
            n=_arguments.integer("Transitions' n", self.n, maximum=MAX_LENGTH),
            gamma=_arguments.real("Transitions' gamma", self.gamma, maximum=1.0),
            stack=freeze_stacks(self.stack),
        )

    @property
    def _span(self) -> int:
        return self.n + 1

    @property
    def _episodic(self) -> bool:
        return True

    @property
    def _takes_gamma(self) -> bool:
        return True

    def _starts(self, episode: Episode) -> Array:
        last_is_no_start = episode.closed | ~episode.terminated
        complete = episode.rows - last_is_no_start.astype(np.int32)
        return jnp.where(episode.ended, complete, jnp.maximum(episode.rows - self.n, 0))

    def _waiting(self, rows: int) -> int:
        return self.n

    def _check(self, spec: Spec) -> None:
        super()._check(spec)
        self._reward_leaves(spec)

    def _read(self, reader: Reader, gamma: Array | None) -> Read:
        valid, position = reader.valid, _xla.iota(self.n)[None]
        marks = reader.marks(self.n)
        # Row `reach` is `next`: n rows on, unless the episode's last row comes sooner. If that
        # row is itself the terminating step, its reward counts too.
        reach = jnp.min(jnp.where(_ring.has(marks, LAST), position, self.n), axis=1)
        dies = _ring.has(marks, TERMINATED) & (position <= reach[:, None])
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
        discount = _xla.where_rows(valid & ~_ring.has(ending, TERMINATED), _xla.take(powers, steps))
        data = Transition(first, following, reward, discount, steps)
        return Read(data, valid, ending | _xla.where_rows(valid, marks[:, 0] & FIRST))

    def _reward_of(self, step: Any) -> Any:
        if callable(self.reward):
            return self.reward(step)
        for key in _arguments.leaf_path("reward", self.reward):
            children = jax.tree.leaves_with_path(step, is_leaf=lambda x, top=step: x is not top)
            step = next(child for keys, child in children if path_of(keys) == (key,))
        return step

    def _reward_leaves(self, spec: Spec) -> tuple[int, ...]:
        """The leaves that the reward depends on: the only ones read at all n steps."""
        if not callable(self.reward):
            return spec.find(_arguments.leaf_path("reward", self.reward), "Transitions' reward")
        program = jax.make_jaxpr(self.reward)(spec.example()).jaxpr
        used = {id(x) for equation in program.eqns for x in equation.invars}
        used.update(map(id, program.outvars))
        return tuple(i for i, x in enumerate(program.invars) if id(x) in used)

    def _stacks_reward(self, spec: Spec) -> bool:
        return not stacked_leaves(self._stacks, spec).keys().isdisjoint(self._reward_leaves(spec))

    def _arguments(self) -> dict[str, Any]:
        named = not callable(self.reward)
        reward = show(_arguments.leaf_path("reward", self.reward)) if named else None
        return {"n": self.n, "gamma": self.gamma, "reward": reward}


def _discounted(rewards: Array, powers: Array, counted: Array) -> Array:
    """`[N, n, ...]` rewards summed over n, in float32 or wider."""
    if rewards.dtype not in (np.float64, np.complex64, np.complex128):
        rewards = rewards.astype(np.float32)
    weights = jnp.expand_dims(powers[:-1].astype(rewards.dtype), (0, *range(2, rewards.ndim)))
    return jnp.sum(_xla.where_rows(counted, rewards * weights), axis=1)
