"""Copies observations and actions to NumPy, since an environment or its caller may change them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from jaxbuf._step import tensors
from jaxbuf._step.spec import is_key

Copier = Callable[[Any], Any]

_NUMBERS = (int, float, np.generic)
_WITHOUT_SHAPE = (spaces.Text, spaces.Sequence, spaces.Graph, spaces.OneOf)


def copier_for(space: spaces.Space[Any], name: str) -> Copier:
    """Returns a function that copies a value of `space`, or a batch of such values.

    The space decides the structure, so a list is an array for a `Box` and a tuple for a `Tuple`.
    """
    if isinstance(space, spaces.Dict):
        by_key = {key: copier_for(part, name) for key, part in space.spaces.items()}
        return functools.partial(_copy_dict, by_key)
    if isinstance(space, spaces.Tuple):
        return functools.partial(_copy_tuple, [copier_for(part, name) for part in space.spaces])
    if isinstance(space, _WITHOUT_SHAPE):
        raise TypeError(
            f"The {name} space has a {type(space).__name__} space, but a buffer stores only arrays "
            "of a fixed shape. Put a wrapper that converts or removes it inside the Recorder."
        )
    return copy_array


def copy_array(value: Any) -> Any:
    """Copies `value` to NumPy. Numbers and PRNG keys cannot change, and are not copied."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, jax.Array) and is_key(value.dtype):
        return value
    return np.array(jax.device_get(tensors.as_numpy(value)))


def as_reward(value: Any) -> Any:
    """Returns a reward as floats, so that a first reward of `0` does not make an integer leaf."""
    reward = np.asarray(copy_array(value))
    return reward if reward.dtype.kind == "f" else reward.astype(float)


def _copy_dict(copiers: dict[str, Copier], value: Any) -> dict[str, Any]:
    return {key: copy(value[key]) for key, copy in copiers.items()}


def _copy_tuple(copiers: list[Copier], value: Any) -> tuple[Any, ...]:
    return tuple([copy(part) for copy, part in zip(copiers, value, strict=True)])
