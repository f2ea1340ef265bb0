"""Double DQN on Gymnasium's CartPole, in a plain Python loop.

`gymnasium_dqn_numpy.py` and `gymnasium_dqn.py` differ only in their replay buffer: diff them.
"""

import argparse

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbuf

GAMMA = 0.99
optimizer = optax.adam(1e-3)


def q_values(params, obs):
    for weights, bias in params[:-1]:
        obs = jax.nn.relu(obs @ weights + bias)
    return obs @ params[-1][0] + params[-1][1]


@jax.jit
def act(params, obs):
    return q_values(params, obs[None])[0].argmax()


@jax.jit
def learn(params, target, opt_state, batch):
    step, next_obs, discount = batch.data.first, batch.data.next["obs"], batch.data.discount
    rows, best = jnp.arange(len(next_obs)), q_values(params, next_obs).argmax(1)
    goal = step["reward"] + discount * q_values(target, next_obs)[rows, best]

    def loss(params):
        return optax.l2_loss(q_values(params, step["obs"])[rows, step["action"]], goal).mean()

    updates, opt_state = optimizer.update(jax.grad(loss)(params), opt_state)
    params = optax.apply_updates(params, updates)
    return params, optax.incremental_update(params, target, 0.02), opt_state


def train(steps, seed=0):
    """The return of each episode."""
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(seed)
    shapes = [(4, 128), (128, 128), (128, 2)]
    params = [(rng.normal(0, n**-0.5, (n, m)), np.zeros((1, m))) for n, m in shapes]
    params = target = jax.device_put(params)
    opt_state = optimizer.init(params)
    buffer = jaxbuf.Buffer(50_000, view=jaxbuf.Transitions(gamma=GAMMA))
    replay = jaxbuf.ReplayBuffer(buffer, seed=seed)

    (obs, _), returns = env.reset(seed=seed), [0.0]
    for t in range(steps):
        explores = rng.random() < max(0.05, 1 - 4 * t / steps)
        action = int(rng.integers(2) if explores else act(params, obs))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward}
        replay.add(step, terminated=terminated, truncated=truncated, final={"obs": next_obs})
        obs, returns[-1] = next_obs, returns[-1] + reward
        if terminated or truncated:
            obs, _ = env.reset()
            returns.append(0.0)
        if t >= 500 and t % 2 == 0:
            params, target, opt_state = learn(params, target, opt_state, replay.sample(64))
    return returns[:-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    returns = train(parser.parse_args().steps)
    print(f"Mean return of the first 10 episodes: {np.mean(returns[:10]):.0f}")
    print(f"Mean return of the last 10 episodes: {np.mean(returns[-10:]):.0f}")
