"""Actor processes play Gymnasium's CartPole, and feed one learner through `multiprocessing`.

Each actor has a pipe, a thread in the learner's process, and a stream of the buffer. The actor
sends a rollout and waits for the newest weights in return. `samples_per_insert` makes the actors or
the learner wait, whichever is ahead. So the number of items sampled for each step added does not
depend on how fast they run.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing

import dqn_agent
import gymnasium as gym
import jax
import numpy as np

import jaxbuf

ROLLOUT, BATCH, SAMPLES_PER_INSERT = 16, 128, 32
EXAMPLE = {"obs": np.zeros(4, np.float32), "action": 0, "reward": 0.0}


def play(pipe, seed):
    """An actor's process. It ends when the learner closes the pipe."""
    jax.config.update("jax_platforms", "cpu")  # Leaves the accelerator to the learner.
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(seed)
    q_values, (obs, _), total = jax.jit(dqn_agent.q_values), env.reset(seed=seed), 0.0
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            (params, epsilon), calls, returns = pipe.recv(), [], []
            for _ in range(ROLLOUT):
                greedy = np.asarray(q_values(params, obs[None])).argmax()
                action = int(rng.integers(2) if rng.random() < epsilon else greedy)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                step = {"obs": obs, "action": action, "reward": reward}
                ending = {"terminated": terminated, "truncated": truncated}
                calls.append({"steps": step, "final": {"obs": next_obs}, **ending})
                obs, total = next_obs, total + reward
                if terminated or truncated:
                    returns.append(total)
                    (obs, _), total = env.reset(), 0.0
            pipe.send((jax.tree.map(lambda *x: np.stack(x), *calls), returns))


@jax.jit
def learn(agent, progress, data):
    step = data.first
    return dqn_agent.update(
        agent,
        progress,
        obs=step["obs"],
        action=step["action"],
        reward=data.reward,
        discount=data.discount,
        next_obs=data.next["obs"],
    )[0]


def train(updates, actors=2, min_items=500):
    """Returns the episodes' returns, and how many steps the actors added."""
    view = jaxbuf.Transitions(3, gamma=dqn_agent.GAMMA)
    replay = jaxbuf.ReplayBuffer(
        jaxbuf.Buffer(50_000, streams=actors, view=view),
        EXAMPLE,
        batch_size=BATCH,
        samples_per_insert=SAMPLES_PER_INSERT,
        min_items=min_items,
    )
    agent, progress, returns, added = dqn_agent.init(jax.random.key(0)), 0.0, [], [0] * actors

    def serve(stream):
        # JAX's threads do not survive a fork, so the actor starts afresh.
        context = multiprocessing.get_context("spawn")
        pipe, far_end = context.Pipe()
        process = context.Process(target=play, args=(far_end, stream))
        process.start()
        far_end.close()  # Now `recv` raises if the actor dies.
        try:
            while True:
                pipe.send(jax.device_get((agent.params, dqn_agent.exploration(progress))))
                rollout, ended = pipe.recv()
                replay.extend(**rollout, stream=stream)
                added[stream] += ROLLOUT
                returns.extend(ended)
        finally:
            replay.close()  # If this actor has failed, that stops the learner and the others.
            pipe.close()
            process.join()

    # Leaving the block closes the buffer, which wakes the threads and ends them.
    with concurrent.futures.ThreadPoolExecutor(actors) as pool, replay:
        pool.map(serve, range(actors))
        for update in range(updates):
            progress = update / updates
            agent = learn(agent, progress, replay.sample().data)
    return returns, sum(added)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--actors", type=int, default=2)
    options = parser.parse_args()
    returns, added = train(options.updates, options.actors)
    print(f"{added:,} steps added and {options.updates * BATCH:,} items sampled")
    print(f"Mean return of the first 10 episodes: {np.mean(returns[:10]):.0f}")
    print(f"Mean return of the last 10 episodes: {np.mean(returns[-10:]):.0f}")
