"""The DQN of `gymnasium_dqn.py`, which you can kill at any moment and start again.

    python examples/gymnasium_resume.py run

One Orbax checkpoint holds the agent, the progress and the `ReplayBuffer`, so all three are always
from the same moment.

Gymnasium cannot save an environment. So the run saves between episodes, and seeds each episode by
its number. A run that was killed then ends with the same weights as one that was not.
"""

import argparse
import os
import zlib

import gymnasium as gym
import jax
import numpy as np
import orbax.checkpoint as ocp
from gymnasium_dqn import GAMMA, act, learn, optimizer

import jaxbuf


def new_agent(seed):
    rng = np.random.default_rng(seed)
    shapes = [(4, 128), (128, 128), (128, 2)]
    params = [(rng.normal(0, n**-0.5, (n, m)), np.zeros((1, m))) for n, m in shapes]
    params = jax.device_put(params)
    return {"params": params, "target": params, "opt_state": optimizer.init(params)}


def play_episode(env, agent, replay, rng, first_step, steps):
    """Acts and learns for one episode. Returns the new agent, and the episode's length."""
    params, target, opt_state = agent["params"], agent["target"], agent["opt_state"]
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    t = first_step
    ended = False
    while not ended:
        explores = rng.random() < max(0.05, 1 - 4 * t / steps)
        action = int(rng.integers(2) if explores else act(params, obs))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward}
        replay.add(step, terminated=terminated, truncated=truncated, final={"obs": next_obs})
        if t >= 500 and t % 2 == 0:
            params, target, opt_state = learn(params, target, opt_state, replay.sample(64))
        obs = next_obs
        ended = terminated or truncated
        t += 1
    return {"params": params, "target": target, "opt_state": opt_state}, t - first_step


def train(directory, steps, save_every=10, seed=0):
    """Trains, from the newest checkpoint if there is one. Returns the agent and episode lengths."""
    agent = new_agent(seed)
    lengths = []
    buffer = jaxbuf.Buffer(50_000, view=jaxbuf.Transitions(gamma=GAMMA))
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with (
        gym.make("CartPole-v1") as env,
        jaxbuf.ReplayBuffer(buffer, seed=seed) as replay,
        ocp.CheckpointManager(os.path.abspath(directory), options=options) as manager,
    ):
        if manager.latest_step() is not None:
            wanted = ocp.args.Composite(
                agent=ocp.args.StandardRestore(agent),
                progress=ocp.args.JsonRestore(),
                replay=jaxbuf.RestoreArgs(replay),  # It is restored in place.
            )
            restored = manager.restore(manager.latest_step(), args=wanted)
            agent = restored.agent
            lengths = restored.progress["lengths"]
            print(f"Resumed after episode {len(lengths)}, with {len(replay)} items.", flush=True)

        while sum(lengths) < steps:
            rng = np.random.default_rng([seed, len(lengths)])
            agent, length = play_episode(env, agent, replay, rng, sum(lengths), steps)
            lengths = [*lengths, length]  # A save in the background may still read the old list.
            if len(lengths) % save_every == 0 or sum(lengths) >= steps:
                saved = ocp.args.Composite(
                    agent=ocp.args.StandardSave(agent),
                    progress=ocp.args.JsonSave({"lengths": lengths}),
                    replay=jaxbuf.SaveArgs(replay),
                )
                manager.save(sum(lengths), args=saved)  # Training goes on while it writes.
    return agent, lengths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="where the checkpoints are kept")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--save-every", type=int, default=10, metavar="EPISODES")
    arguments = parser.parse_args()
    agent, lengths = train(arguments.directory, arguments.steps, arguments.save_every)
    weights = b"".join(x.tobytes() for x in jax.device_get(jax.tree.leaves(agent)))
    print(f"Mean return of the last 10 episodes: {np.mean(lengths[-10:]):.0f}")  # 1 for each step.
    print(f"Checksum of the agent: {zlib.crc32(weights):08x}")
