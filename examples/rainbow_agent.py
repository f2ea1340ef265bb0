"""Rainbow's network and loss in plain JAX. This file has no replay buffer code.

The network is noisy, dueling and distributional, on a small two-layer encoder. The loss uses double
Q-learning.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

ATOMS = np.linspace(-10.0, 10.0, 51, dtype=np.float32)  # The returns that a distribution is over.
CHANNELS = (4, 32, 64)
KERNEL = 5  # Also the stride, so 84 pixels become 16, and then 3.
FEATURES = 3 * 3 * CHANNELS[-1]
HIDDEN = 256
NOISE = 0.5
TARGET_RATE = 0.005

optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(1e-4, eps=1.5e-4))


class Agent(NamedTuple):
    params: Any
    target: Any
    optimizer_state: Any


def init(key, actions):
    keys = iter(jax.random.split(key, 6))

    def layer(*shape, noisy=True):
        scale = float(np.prod(shape[:-1])) ** -0.5
        weights = jax.random.uniform(next(keys), shape, minval=-scale, maxval=scale)
        mean = {"w": weights, "b": jnp.zeros(shape[-1])}
        spread = jax.tree.map(lambda x: jnp.full_like(x, NOISE * scale), mean)
        return {"mean": mean, "spread": spread} if noisy else mean

    params = {
        "encoder": [layer(KERNEL, KERNEL, *CHANNELS[i : i + 2], noisy=False) for i in range(2)],
        "value": [layer(FEATURES, HIDDEN), layer(HIDDEN, len(ATOMS))],
        "advantage": [layer(FEATURES, HIDDEN), layer(HIDDEN, actions * len(ATOMS))],
    }
    return Agent(params, jax.tree.map(jnp.copy, params), optimizer.init(params))


def noisy_linear(layer, key, x):
    """A linear layer with factorised noise, which is all the exploration there is."""
    mean, spread = layer["mean"], layer["spread"]
    noise = jax.random.normal(key, (1, sum(mean["w"].shape)))
    before, after = jnp.split(jnp.sign(noise) * jnp.abs(noise) ** 0.5, [x.shape[1]], axis=1)
    return x @ mean["w"] + mean["b"] + ((x * before) @ spread["w"] + spread["b"]) * after


def log_probabilities(params, key, stacks):
    """`[B, 4, 84, 84]` bytes to `[B, actions, atoms]`."""
    x = jnp.moveaxis(stacks, 1, -1).astype(np.float32) / 255
    for layer in params["encoder"]:
        x = jax.lax.conv_general_dilated(
            x, layer["w"], (KERNEL, KERNEL), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + layer["b"])

    def head(layers, keys):
        hidden = jax.nn.relu(noisy_linear(layers[0], keys[0], x.reshape(len(x), FEATURES)))
        return noisy_linear(layers[1], keys[1], hidden).reshape(len(x), -1, len(ATOMS))

    keys = jax.random.split(key, (2, 2))
    value, advantage = head(params["value"], keys[0]), head(params["advantage"], keys[1])
    return jax.nn.log_softmax(value + advantage - advantage.mean(1, keepdims=True))


def act(agent, key, stacks):
    """The best actions under one draw of the noise."""
    return (jnp.exp(log_probabilities(agent.params, key, stacks)) @ ATOMS).argmax(-1)


def project(returns, probabilities):
    """Shares the probability of each of `[B, atoms]` returns between its two nearest atoms."""
    distance = jnp.abs(returns.clip(ATOMS[0], ATOMS[-1])[..., None] - ATOMS) / (ATOMS[1] - ATOMS[0])
    return jnp.einsum("bi,bij->bj", probabilities, jnp.maximum(1 - distance, 0))


def update(agent, key, *, obs, action, reward, discount, next_obs, weights):
    """One step towards `reward + discount * Z(next_obs)`. Returns the agent and each row's loss."""
    keys, rows = jax.random.split(key, 3), jnp.arange(len(obs))
    best = act(agent, keys[0], next_obs)
    following = jnp.exp(log_probabilities(agent.target, keys[1], next_obs)[rows, best])
    wanted = project(reward[:, None] + discount[:, None] * ATOMS, following)

    def loss(params):
        losses = -jnp.sum(wanted * log_probabilities(params, keys[2], obs)[rows, action], -1)
        return jnp.mean(weights * losses), losses

    grads, losses = jax.grad(loss, has_aux=True)(agent.params)
    updates, optimizer_state = optimizer.update(grads, agent.optimizer_state)
    params = optax.apply_updates(agent.params, updates)
    target = optax.incremental_update(params, agent.target, TARGET_RATE)
    return Agent(params, target, optimizer_state), losses
