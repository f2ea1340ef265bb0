"""Gives a `ReplayBuffer` and both kinds of writer one interface, in the environment's shapes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbuf._stateful.replay_buffer import ReplayBuffer


class Target(NamedTuple):
    """Where a `Recorder` adds its steps."""

    add: Callable[..., None]
    """It takes a stream axis exactly if the environment is a vector environment."""
    truncate: Callable[[np.ndarray], None]
    """It takes one flag for each environment."""
    takes_final: bool


def connect(recorder: object, target: Any, num_envs: int | None) -> Target:
    """Checks that `target` has one stream for each environment. None stands for a single one."""
    if isinstance(target, ReplayBuffer):
        streams = target.buffer.streams
        takes_final = target._rules.takes_final
        truncate = target._truncate_where
        fix = f"Give its Buffer streams={num_envs}, or pass replay.writer(range({num_envs or 1}))."
    elif isinstance(getattr(target, "streams", None), range):
        streams = len(target.streams)
        takes_final = target.takes_final
        truncate = target.truncate
        fix = f"Get a writer for a range of length {num_envs or 1}."
    else:
        raise TypeError(
            "`target` must be a jaxbuf.ReplayBuffer, as in ReplayBuffer(buffer), or a writer; got "
            f"{type(target).__name__}."
        )
    if (streams or 1) != (num_envs or 1):
        raise ValueError(
            "A Recorder needs one stream for each environment, but the number of environments is "
            f"{num_envs or 1} and the number of the target's streams is {streams or 1}. {fix}"
        )
    if isinstance(target, ReplayBuffer):
        target._recorders.add(recorder)
    if streams == num_envs:
        return Target(target.add, truncate, takes_final)
    reshape = _with_stream_axis if num_envs is None else _without_stream_axis
    return Target(functools.partial(_add_reshaped, target.add, reshape), truncate, takes_final)


def _add_reshaped(
    add: Callable[..., None], reshape: Callable[[Any], Any], step: Any, **arguments: Any
) -> None:
    priority = arguments.pop("priority")  # One number, in any shape, suits one stream.
    step, arguments = jax.tree.map(reshape, (step, arguments))
    add(step, priority=priority, **arguments)


def _with_stream_axis(value: Any) -> Any:
    return value[None] if isinstance(value, jax.Array) else np.asarray(value)[None]


def _without_stream_axis(value: Any) -> Any:
    if np.shape(value)[:1] != (1,):
        raise ValueError(
            "With a vector of one environment, each leaf of a step needs a first axis of size 1; "
            f"got the shape {np.shape(value)}."
        )
    return value.squeeze(0)
