"""`Recorder`, and its two forms: one for a single environment and one for a vector of them."""

import abc
from typing import TYPE_CHECKING, Any

import gymnasium
import jax
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from jaxbuf.gymnasium import _autoreset
from jaxbuf.gymnasium._copying import as_reward, copier_for, copy_array
from jaxbuf.gymnasium._targets import connect

StepResult = tuple[Any, Any, Any, Any, Any]

_OWN_LEAVES = frozenset({"obs", "action", "reward"})
_NO_OBSERVATION = (
    "The Recorder has no current observation, because it has not been reset yet or because the "
    "environment's last call raised an error. Call reset() on the Recorder, without a reset_mask."
)


class Recorder(abc.ABC):
    """A Gymnasium wrapper that adds every step of its environment to a buffer.

    It is a `gymnasium.Wrapper` around a single environment, and a `gymnasium.vector.VectorWrapper`
    around a vector environment. It returns the environment's results unchanged.

    Each step is `{"obs": ..., "action": ..., "reward": ...}`, where `obs` is the observation from
    before the action. It is added with its `terminated` and `truncated` flags, and with the next
    observation as `final` unless the view is `Steps()`. The values are copied, so you and the
    environment can reuse your arrays.

    It follows the environment's autoreset mode, and never stores a call that only resets an
    environment. Where the steps of a stream would not follow each other, it ends the running
    episode as truncated: at a `reset` in mid-episode, at the first `reset`, after a step that
    could not be added, and when the buffer is restored. Closing it closes the environment, but not
    the target.

    Args:
        env: A Gymnasium environment or vector environment. Its spaces may nest `Dict` and `Tuple`.
        target: A `ReplayBuffer`, or a writer from `ReplayBuffer.writer` or `jaxbuf.ray.Hub.writer`.
            It must have one stream for each environment.

    Raises:
        TypeError: A space has no fixed shape, such as `Text` or `Sequence`.
        ValueError: The target has the wrong number of streams, or a vector environment declares no
            autoreset mode or steps only some of its environments in each call.

    Examples:
        >>> import gymnasium
        >>> replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(1000, streams=2))
        >>> envs = jaxbuf.gymnasium.Recorder(gymnasium.make_vec("CartPole-v1", 2), replay)
        >>> obs, info = envs.reset(seed=0)
        >>> obs, reward, terminated, truncated, info = envs.step(np.array([0, 1]))
        >>> len(replay)
        2
    """

    def __new__(cls, env: Any = None, target: Any = None) -> "Recorder":
        if cls is not Recorder:
            return super().__new__(cls)
        return super().__new__(VectorRecorder if isinstance(env, VectorEnv) else SingleRecorder)

    def __init__(self, env: Any, target: Any) -> None:
        if isinstance(env, VectorEnv):
            num_envs = env.num_envs
            observations, actions = env.single_observation_space, env.single_action_space
        elif isinstance(env, gymnasium.Env):
            num_envs = None
            observations, actions = env.observation_space, env.action_space
        else:
            raise TypeError(
                "`env` must be a gymnasium.Env or a gymnasium.vector.VectorEnv, as in "
                f"Recorder(env, replay); got {type(env).__name__}."
            )
        self._add, self._truncate, self._takes_final = connect(self, target, num_envs)
        self._copy_obs = copier_for(observations, "observation")
        self._copy_action = copier_for(actions, "action")
        self._all_streams = np.ones(num_envs or 1, bool)
        self._obs: Any = None
        """A copy of the current observation, or None while that is not known."""
        self._has_gap = True
        """Whether the next step may not follow the last one that the target has."""
        super().__init__(env)  # type: ignore[call-arg]  # This is Gymnasium's wrapper class.

    @abc.abstractmethod
    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        """Resets the environment, and ends the episodes that this interrupts as truncated.

        Args:
            seed: As for the environment.
            options: As for the environment. With a `"reset_mask"`, the episodes of the other
                environments of a vector continue.

        Returns:
            The environment's observation and info.
        """

    @abc.abstractmethod
    def step(self, action: Any, *, priority: Any = None, **extras: Any) -> StepResult:
        """Steps the environment, and adds the step to the target.

        If the target raises an error, the environment has stepped and that step is lost. You
        can continue: the next call first ends the running episodes as truncated. If the
        environment raises an error, call `reset`.

        Args:
            action: As for the environment.
            priority: The priority of the item that starts at this step, as for
                `ReplayBuffer.add`. It can also be a function that returns the priority from
                `(next_obs, reward, terminated, truncated)`, where `next_obs` is the observation
                that the action produced, before any reset.
            **extras: More leaves of the step, such as `log_prob=...`. Give the same ones in
                every call, with a first axis of size `num_envs` for a vector environment.

        Returns:
            The environment's observation, reward, two flags and info.

        Raises:
            gymnasium.error.ResetNeeded: The Recorder has not been reset, or an episode has
                ended in an environment that does not reset itself. Nothing has stepped then.
        """

    if TYPE_CHECKING:  # An instance also has the attributes of Gymnasium's wrapper class.

        def __getattr__(self, name: str) -> Any: ...

    def _end_episodes_at_gap(self) -> None:
        if self._has_gap:
            self._truncate(self._all_streams)
            self._has_gap = False


class SingleRecorder(Recorder, gymnasium.Wrapper[Any, Any, Any, Any]):
    """The `Recorder` of a single environment."""

    def __init__(self, env: gymnasium.Env[Any, Any], target: Any) -> None:
        super().__init__(env, target)
        self._autoreset = _autoreset.autoreset_wrapper(env)
        self._has_ended = False

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        """Resets the environment, and ends an episode that is still running as truncated."""
        self._has_gap |= not self._has_ended
        self._end_episodes_at_gap()
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        self._has_ended = False
        self._obs = self._copy_obs(obs)
        return obs, info

    def step(self, action: Any, *, priority: Any = None, **extras: Any) -> StepResult:
        """Steps the environment, and adds the step with its `extras` and its `priority`."""
        obs = self._obs
        if obs is None:
            raise ResetNeeded(_NO_OBSERVATION)
        if self._has_gap:
            self._end_episodes_at_gap()
        if self._has_ended:
            return self._step_after_end(action)
        step = {"obs": obs, "action": self._copy_action(action)}
        if extras:
            step |= _copy_extras(extras)

        # Until the step has been added, any error must find these two set.
        self._has_gap = True
        self._obs = None
        result = self.env.step(action)
        reached, reward, terminated, truncated, _ = result
        self._has_ended = bool(terminated or truncated)
        self._obs = self._copy_obs(reached)

        step["reward"] = reward if type(reward) is float else as_reward(reward)
        if priority is not None and callable(priority):
            priority = priority(reached, reward, terminated, truncated)
        final = {"obs": self._obs} if self._takes_final else None
        self._add(step, terminated=terminated, truncated=truncated, final=final, priority=priority)
        self._has_gap = False
        return result

    def _step_after_end(self, action: Any) -> StepResult:
        """Lets `Autoreset` start the next episode. That call is not a step, so it is not added."""
        if self._autoreset is None or not self._autoreset.autoreset:
            raise ResetNeeded(
                "The episode has ended, so call reset() before the next step. To have that done "
                "for you, use Recorder(gymnasium.wrappers.Autoreset(env), target)."
            )
        self._obs = None
        result = self.env.step(action)
        self._has_ended = bool(result[2] or result[3])
        self._obs = self._copy_obs(result[0])
        return result


class VectorRecorder(Recorder, VectorWrapper):
    """The `Recorder` of a vector environment."""

    def __init__(self, env: VectorEnv[Any, Any, Any], target: Any) -> None:
        super().__init__(env, target)
        if getattr(env.unwrapped, "batch_size", None) not in (None, 0, env.num_envs):
            raise ValueError(
                "The vector environment steps only some of its environments in each call, but a "
                "Recorder needs all of them. Create it without batch_size=."
            )
        self._mode = _autoreset.autoreset_mode(env)
        self._running = self._all_streams
        """Which environments are in an episode. The others are waiting to be reset."""

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        """Resets environments, and ends the episodes that this interrupts as truncated."""
        chosen = self._chosen(options)  # Gymnasium removes the mask from `options`.
        before = self._obs
        had_gap = self._has_gap
        self._has_gap = True
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        after = self._copy_obs(obs)

        restarted = chosen
        if not chosen.all():
            if before is None:  # The state of the other environments is still not known.
                return obs, info
            if self._mode is not AutoresetMode.DISABLED:
                # Some environments, such as CartPole's own vector one, ignore the mask.
                restarted = chosen | _autoreset.changed(before, after)
        interrupted = self._all_streams if had_gap else restarted & self._running
        # An environment that was not chosen may still reset at its next step, so that step stays
        # masked. Losing a step is better than storing a false one.
        self._running = self._running | chosen
        self._obs = after
        if interrupted.any():
            self._truncate(interrupted)
        self._has_gap = False
        return obs, info

    def step(  # type: ignore[override]  # Gymnasium names this parameter in the plural.
        self, actions: Any, *, priority: Any = None, **extras: Any
    ) -> StepResult:
        """Steps the environments, and adds the steps with their `extras` and their `priority`."""
        obs = self._obs
        running = self._running
        if obs is None:
            raise ResetNeeded(_NO_OBSERVATION)
        if self._mode is AutoresetMode.DISABLED and not running.all():
            raise ResetNeeded(
                f"The episodes of the environments {np.flatnonzero(~running).tolist()} have ended, "
                'and autoreset is disabled. Call reset(options={"reset_mask": ...}) for them.'
            )
        if self._has_gap:
            self._end_episodes_at_gap()
        step = {"obs": obs, "action": self._copy_action(actions)}
        if extras:
            step |= _copy_extras(extras)

        # Until the step has been added, any error must find these two set.
        self._has_gap = True
        self._obs = None
        result = self.env.step(actions)
        next_obs, reward, terminated, truncated, info = result
        if type(terminated) is not np.ndarray or type(truncated) is not np.ndarray:
            terminated, truncated = copy_array(terminated), copy_array(truncated)
        ended = np.logical_or(terminated, truncated)
        resets_at_once = self._mode is AutoresetMode.SAME_STEP
        if not resets_at_once:
            self._running = ~ended
        reached = self._obs = self._copy_obs(next_obs)

        if resets_at_once and (self._takes_final or callable(priority)) and ended.any():
            reached = _autoreset.before_reset(reached, ended, info, self._copy_obs)
        is_float = type(reward) is np.ndarray and reward.dtype.kind == "f"
        step["reward"] = reward if is_float else as_reward(reward)
        if callable(priority):
            priority = priority(self._copy_obs(reached), reward, terminated, truncated)
        self._add(
            step,
            terminated=terminated,
            truncated=truncated,
            final={"obs": reached} if self._takes_final else None,
            mask=running,
            priority=priority,
        )
        self._has_gap = False
        return result

    def _chosen(self, options: Any) -> np.ndarray:
        """Returns which environments a `reset` with these options is asked to reset."""
        if options is None or "reset_mask" not in options:
            return self._all_streams
        chosen = np.asarray(copy_array(options["reset_mask"]))
        if chosen.dtype != np.bool_ or chosen.shape != self._all_streams.shape:
            raise ValueError(
                f"The reset_mask must be a bool array of shape {self._all_streams.shape}; got "
                f"{chosen.dtype} of shape {chosen.shape}."
            )
        return chosen


def _copy_extras(extras: dict[str, Any]) -> dict[str, Any]:
    """Copies the extras before the environment steps, since one may be part of its observation."""
    if not _OWN_LEAVES.isdisjoint(extras):
        raise TypeError(
            f"The Recorder itself stores {sorted(_OWN_LEAVES & extras.keys())}. Give the extra "
            "leaves other names, or change the values in a wrapper inside the Recorder."
        )
    copies: dict[str, Any] = jax.tree.map(copy_array, extras)
    return copies
