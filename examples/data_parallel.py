"""DQN on Catch, with the environments, the buffer and each batch split over all devices.

    python examples/data_parallel.py
    JAX_NUM_CPU_DEVICES=2 python examples/data_parallel.py

The code is the same as for one device, plus `sharding=`. The network is replicated, and the
compiler sums the gradients over the devices. No step leaves the device that produced it.
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxbuf

HEIGHT, WIDTH, ACTIONS = 8, 5, 3
ENVS_PER_DEVICE, BATCH_PER_DEVICE, STEPS_PER_ROUND = 16, 64, 200


def reset(key, count):
    """A ball at the top of a random column, and a paddle at the bottom."""
    ball = jax.random.randint(key, (count,), 0, WIDTH)
    return {"row": jnp.zeros_like(ball), "ball": ball, "paddle": jnp.full_like(ball, WIDTH // 2)}


def observe(games):
    sizes = {"row": HEIGHT, "ball": WIDTH, "paddle": WIDTH}
    return jnp.concatenate([jax.nn.one_hot(games[name], n) for name, n in sizes.items()], axis=1)


def play(games, action, key):
    """The ball falls one row. At the bottom it pays 1 if it is caught and -1 if not."""
    paddle = jnp.clip(games["paddle"] + action - 1, 0, WIDTH - 1)
    games = {"row": games["row"] + 1, "ball": games["ball"], "paddle": paddle}
    over = games["row"] == HEIGHT - 1
    reward = jnp.where(over, jnp.where(paddle == games["ball"], 1.0, -1.0), 0.0)
    games = jax.tree.map(functools.partial(jnp.where, over), reset(key, len(over)), games)
    return games, reward, over


def init_network(key):
    shapes = list(itertools.pairwise([HEIGHT + 2 * WIDTH, 64, ACTIONS]))
    keys, init = jax.random.split(key, len(shapes)), jax.nn.initializers.lecun_normal()
    return [(init(k, s), jnp.zeros((1, s[1]))) for k, s in zip(keys, shapes, strict=True)]


def q_values(params, obs):
    (hidden, hidden_bias), (out, out_bias) = params
    return jax.nn.relu(obs @ hidden + hidden_bias) @ out + out_bias


def loss(params, target_params, batch):
    step = batch.data
    chosen = jax.nn.one_hot(step.first["action"], ACTIONS)
    value = jnp.sum(q_values(params, step.first["obs"]) * chosen, axis=1)
    target = step.reward + step.discount * q_values(target_params, step.next["obs"]).max(axis=1)
    # The weights are for the whole buffer, and 0 in rows that it could not supply.
    return jnp.mean(batch.weights(0.5) * optax.huber_loss(value, target)), value - target


def main(rounds=10, seed=0):
    """Trains, and returns the share of balls caught in each round."""
    mesh = Mesh(np.array(jax.devices()), ("data",))
    split, replicated = (
        NamedSharding(mesh, PartitionSpec("data")),
        NamedSharding(mesh, PartitionSpec()),
    )
    envs = ENVS_PER_DEVICE * mesh.size
    buffer = jaxbuf.Buffer(
        envs * 1000,
        streams=envs,
        view=jaxbuf.Transitions(3, gamma=0.95),
        sampler=jaxbuf.Prioritized(),
        sharding=split,
    )
    optimizer = optax.adam(3e-3)

    def train_step(carry, key):
        (params, target_params, opt_state), games, replay = carry
        keys = jax.random.split(key, 4)

        obs = observe(games)
        explore = jax.random.bernoulli(keys[0], 0.05, (envs,))
        random_action = jax.random.randint(keys[1], (envs,), 0, ACTIONS)
        action = jnp.where(explore, random_action, q_values(params, obs).argmax(axis=1))
        games, reward, over = play(games, action, keys[2])
        replay = buffer.add(
            replay, {"obs": obs, "action": action, "reward": reward}, terminated=over
        )

        replay, batch = buffer.sample(replay, keys[3], BATCH_PER_DEVICE * mesh.size)
        grads, td_error = jax.grad(loss, has_aux=True)(params, target_params, batch)
        replay = buffer.update_priorities(replay, batch.index, td_error)
        updates, opt_state = optimizer.update(grads, opt_state)
        params = optax.apply_updates(params, updates)
        target_params = optax.incremental_update(params, target_params, 0.05)
        return ((params, target_params, opt_state), games, replay), reward

    @functools.partial(jax.jit, out_shardings=(replicated, split, None))
    def init(key):
        network_key, games_key = jax.random.split(key)
        params = init_network(network_key)
        replay = buffer.init({"obs": jnp.zeros(HEIGHT + 2 * WIDTH), "action": 0, "reward": 0.0})
        return (params, params, optimizer.init(params)), reset(games_key, envs), replay

    @functools.partial(jax.jit, donate_argnums=0)
    def train(carry, key):
        carry, reward = jax.lax.scan(train_step, carry, jax.random.split(key, STEPS_PER_ROUND))
        return carry, jnp.mean(reward > 0, where=reward != 0)

    first_key, *keys = jax.random.split(jax.random.key(seed), rounds + 1)
    carry, caught = init(first_key), []
    print(f"{envs} environments on {mesh.size} x {jax.devices()[0].device_kind}")
    for number, key in enumerate(keys, 1):
        carry, share = train(carry, key)
        caught.append(float(share))
        print(f"{number * STEPS_PER_ROUND * envs:>9,} steps: {caught[-1]:.0%} caught")
    return caught


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10, help=f"of {STEPS_PER_ROUND} updates each")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
