"""Finds out when an environment resets itself, and what it observed before that."""

from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers import Autoreset

from jaxbuf.gymnasium._copying import Copier


def autoreset_wrapper(env: gymnasium.Env[Any, Any]) -> Autoreset[Any, Any] | None:
    """Returns the outermost `Autoreset` among the wrappers of a single environment."""
    if isinstance(env, Autoreset):
        return env
    return autoreset_wrapper(env.env) if isinstance(env, gymnasium.Wrapper) else None


def autoreset_mode(envs: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Returns the mode that a vector environment declares."""
    declared = envs.metadata.get("autoreset_mode")
    if isinstance(envs, VectorWrapper):
        if declared == envs.env.metadata.get("autoreset_mode"):
            return autoreset_mode(envs.env)
    else:
        # Gymnasium's and ALE's vector environments write their mode into a `metadata` dict that
        # belongs to a class. The next environment overwrites it there, but not in this attribute.
        declared = getattr(envs, "autoreset_mode", declared)
    try:
        return AutoresetMode(declared)
    except ValueError:
        raise ValueError(
            f"The vector environment does not say when it resets: its autoreset mode is "
            f'{declared!r}. Set its metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
        ) from None


def before_reset(obs: Any, ended: np.ndarray, info: Any, copy: Copier) -> Any:
    """Returns the observations that the actions produced, under same-step autoreset."""
    reached = copy(obs)
    for i in np.flatnonzero(ended).tolist():
        last = copy(_final_obs(info, i))
        for batch, value in zip(jax.tree.leaves(reached), jax.tree.leaves(last), strict=True):
            if np.shape(value) != batch.shape[1:]:
                raise ValueError(
                    f'info["final_obs"] has the shape {np.shape(value)}, but an observation has '
                    f"{batch.shape[1:]}. Make the wrapper that changes observations change both."
                )
            batch[i] = value
    return reached


def changed(before: Any, after: Any) -> np.ndarray:
    """Returns which environments have different values in two batches of observations."""
    differences = []
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
        differences.append(differs.reshape(len(differs), -1).any(axis=1))
    return np.any(differences, axis=0)


def _final_obs(info: Any, i: int) -> Any:
    try:
        # Under the wrapper DictInfoToList, `info` has one dict for each environment.
        return info[i]["final_obs"] if isinstance(info, list) else info["final_obs"][i]
    except KeyError:
        raise ValueError(
            "The vector environment declares same-step autoreset, but it ended an episode without "
            'info["final_obs"]. Correct its autoreset mode, or make it return that observation.'
        ) from None
