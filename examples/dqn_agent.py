"""A double DQN for CartPole in plain JAX. It has no replay buffer code."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

GAMMA = 0.99
LAYERS = (4, 64, 64, 2)
OBS_SCALE = np.array([1.0, 1.0, 0.1, 1.0], np.float32)  # The pole falls at 0.21 radians.
VALUE_SCALE = 10.0  # Values reach 1 / (1 - GAMMA), far from a fresh network's outputs.
LEARNING_RATE = 2e-3
TARGET_RATE = 0.02


class Agent(NamedTuple):
    params: Any
    target: Any
    adam: Any


def init(key):
    params = [
        {"w": jax.random.normal(jax.random.fold_in(key, i), (m, n)) / m**0.5, "b": jnp.zeros(n)}
        for i, (m, n) in enumerate(itertools.pairwise(LAYERS))
    ]
    return Agent(params, jax.tree.map(jnp.copy, params), optax.scale_by_adam().init(params))


def q_values(params, obs):
    """`[B, 4]` to `[B, 2]`."""
    x = obs / OBS_SCALE[None]
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"][None])
    return VALUE_SCALE * (x @ params[-1]["w"] + params[-1]["b"][None])


def exploration(progress):
    """The chance of a random action, as `progress` goes from 0 to 1."""
    return jnp.maximum(1.0 - 5.0 * progress, 0.02)


def act(agent, key, obs, epsilon):
    """Epsilon-greedy actions for a batch of observations."""
    explore, choice = jax.random.uniform(key, (2, len(obs)))
    greedy = q_values(agent.params, obs).argmax(-1)
    return jnp.where(explore < epsilon, (choice * LAYERS[-1]).astype(greedy.dtype), greedy)


def update(agent, progress, *, obs, action, reward, discount, next_obs, weights=1.0):
    """One step towards `reward + discount * Q(next_obs)`. Returns the agent and the TD errors.

    The learning rate falls to 0 as `progress` goes from 0 to 1, which settles the policy.
    """
    rows = jnp.arange(len(obs))
    best = q_values(agent.params, next_obs).argmax(-1)
    target = reward + discount * q_values(agent.target, next_obs)[rows, best]

    def loss(params):
        error = q_values(params, obs)[rows, action] - target
        return jnp.mean(weights * error**2), error

    grads, error = jax.grad(loss, has_aux=True)(agent.params)
    direction, adam = optax.scale_by_adam().update(grads, agent.adam)
    rate = LEARNING_RATE * (1.0 - progress)
    params = jax.tree.map(lambda p, d: p - rate * d, agent.params, direction)
    return Agent(params, optax.incremental_update(params, agent.target, TARGET_RATE), adam), error
