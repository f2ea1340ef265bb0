"""DQN on CartPole in a compiled loop, with nine tenths of its replay buffer on disk.

You can stop it at any time and start it again. It resumes from its last checkpoint, and ends with
the same result as a run that was never stopped.
"""

import argparse
import functools
import pathlib
import signal
import sys
import threading
from typing import Any, NamedTuple

import dqn_agent
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxbuf

ENVS = 16
CAPACITY = 100_000
BATCH = 128
N_STEP = 5
ROUND = 500  # Iterations per compiled call. Each steps every environment and updates once.
SAVE_EVERY = 4  # Rounds.
TEST_EPISODES = 100
EXAMPLE = {"obs": np.zeros(4, np.float32), "action": np.int32(0), "reward": np.float32(0)}

env, env_params = gymnax.make("CartPole-v1")


class Run(NamedTuple):
    """All that a checkpoint needs beside the buffer. Keys follow from the iteration."""

    agent: dqn_agent.Agent
    env_state: Any
    obs: jax.Array
    score: jax.Array
    iteration: jax.Array


def make_buffer(directory, prioritized):
    return jaxbuf.Buffer(
        CAPACITY,
        streams=ENVS,
        view=jaxbuf.Transitions(N_STEP, gamma=dqn_agent.GAMMA),
        sampler=jaxbuf.Prioritized(0.6) if prioritized else jaxbuf.Uniform(),
        storage=jaxbuf.Disk(directory, device_steps=CAPACITY // 10),
    )


def reset_envs(key, count):
    return jax.vmap(env.reset, (0, None))(jax.random.split(key, count), env_params)


def step_envs(key, state, action):
    keys = jax.random.split(key, len(action))
    return jax.vmap(env.step, (0, 0, 0, None))(keys, state, action, env_params)


@jax.jit
def start(key):
    agent_key, env_key = jax.random.split(key)
    obs, env_state = reset_envs(env_key, ENVS)
    run = Run(dqn_agent.init(agent_key), env_state, obs, jnp.zeros(ENVS), jnp.int32(0))
    # Weak types would not survive the first round, and the second would compile again.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), run)


@functools.partial(jax.jit, static_argnames="buffer", donate_argnames=("run", "replay"))
def train_round(buffer, run, replay, key, iterations):
    """`ROUND` iterations. Also gives the finished episodes' total return, and their count."""

    def iterate(carry, _):
        run, replay = carry
        act_key, env_key, sample_key = jax.random.split(jax.random.fold_in(key, run.iteration), 3)
        progress = run.iteration / iterations

        action = dqn_agent.act(run.agent, act_key, run.obs, dqn_agent.exploration(progress))
        obs, env_state, reward, terminated, truncated, info = step_envs(
            env_key, run.env_state, action
        )
        replay = buffer.add(
            replay,
            {"obs": run.obs, "action": action, "reward": reward},
            terminated=terminated,
            truncated=truncated,
            final={"obs": info["final_observation"]},
        )

        # Until the first transition is complete the batch is masked, and its weights are 0.
        replay, batch = buffer.sample(replay, sample_key, BATCH)
        agent, error = dqn_agent.update(
            run.agent,
            progress,
            obs=batch.data.first["obs"],
            action=batch.data.first["action"],
            reward=batch.data.reward,
            discount=batch.data.discount,
            next_obs=batch.data.next["obs"],
            weights=batch.weights(0.4 + 0.6 * progress),
        )
        replay = buffer.update_priorities(replay, batch.index, error)  # Uniform ignores this.

        done, score = terminated | truncated, run.score + reward
        run = Run(agent, env_state, obs, jnp.where(done, 0.0, score), run.iteration + 1)
        return (run, replay), (jnp.sum(score, where=done), done.sum())

    (run, replay), (total, episodes) = jax.lax.scan(iterate, (run, replay), length=ROUND)
    return run, replay, total.sum(), episodes.sum()


@jax.jit
def evaluate(agent, key):
    """The greedy policy's mean return over `TEST_EPISODES` fresh episodes."""

    def step(carry, key):
        obs, state, running = carry
        action = dqn_agent.act(agent, key, obs, 0.0)
        obs, state, reward, terminated, truncated, _ = step_envs(key, state, action)
        return (obs, state, running & ~(terminated | truncated)), jnp.sum(reward, where=running)

    keys = jax.random.split(key, 1 + env_params.max_steps_in_episode)
    carry = (*reset_envs(keys[0], TEST_EPISODES), jnp.ones(TEST_EPISODES, bool))
    return jax.lax.scan(step, carry, keys[1:])[1].sum() / TEST_EPISODES


def plot(path, log):
    steps = ROUND * ENVS * np.arange(1, len(log["returns"]) + 1)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, log["returns"], ".-", label="training episodes, with exploration")
    axes.plot(steps[-1], log["result"], "*", markersize=14, label="greedy policy at the end")
    axes.set(xlabel="environment steps", ylabel="mean return", ylim=(0, 525))
    axes.set_title("DQN on CartPole" + (", prioritized" if log["settings"]["prioritized"] else ""))
    axes.legend(loc="lower right")
    figure.savefig(path)


def train(manager, buffer, log, out):
    """Trains from the latest checkpoint, if there is one, until the last round or Ctrl-C."""
    rounds, first = log["settings"]["rounds"], len(log["returns"])
    start_key, train_key, test_key = jax.random.split(jax.random.key(log["settings"]["seed"]), 3)
    run = start(start_key)
    if first:
        print(f"Resuming after round {first} of {rounds}.")
        items = {
            "run": ocp.args.StandardRestore(run),
            "replay": jaxbuf.RestoreArgs(buffer, EXAMPLE),
        }
        restored = manager.restore(first, args=ocp.args.Composite(**items))
        run, replay = restored["run"], restored["replay"]
    else:
        replay = buffer.init(EXAMPLE)

    stop = threading.Event()  # Ctrl-C lets the round finish, so that it can be saved.
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    with tqdm(total=rounds, initial=first, unit="round", desc=out.name) as bar:
        for number in range(first + 1, rounds + 1):
            run, replay, total, episodes = train_round(
                buffer, run, replay, train_key, rounds * ROUND
            )
            # Episodes last at most ROUND steps, so some end in every round.
            log["returns"].append(float(total) / int(episodes))
            stats = {name: int(value) for name, value in buffer.stats(replay).items()}
            shown = {"return": round(log["returns"][-1]), "rows on disk": str(stats["disk_rows"])}
            bar.set_postfix(shown, refresh=False)
            bar.update()
            if number == rounds:
                log["result"] = float(evaluate(run.agent, test_key))
            stopping = stop.is_set()
            if stopping or number == rounds or number % SAVE_EVERY == 0:
                # Written in the background, while training goes on.
                items = {
                    "run": ocp.args.StandardSave(run),
                    "replay": jaxbuf.SaveArgs(buffer, replay),
                    "log": ocp.args.JsonSave(log | {"returns": list(log["returns"])}),
                }
                manager.save(number, args=ocp.args.Composite(**items))
            if stopping:
                break
    manager.wait_until_finished()
    buffer.close(replay)
    print(f"Replay: {stats['device_rows']:,} rows on the device, {stats['disk_rows']:,} on disk.")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prioritized", action="store_true", help="sample by TD error")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--rounds", type=int, default=24, help=f"of {ROUND * ENVS} steps (default: %(default)s)"
    )
    parser.add_argument(
        "--out", type=pathlib.Path, help="default: runs/cartpole, or runs/cartpole-prioritized"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1; got {args.rounds}")
    name = "cartpole-prioritized" if args.prioritized else "cartpole"
    args.out = args.out or pathlib.Path("runs", name)
    return args


def main():
    args = parse_arguments()
    settings = {"prioritized": args.prioritized, "seed": args.seed, "rounds": args.rounds}
    log = {"settings": settings, "returns": [], "result": None}
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(args.out.absolute() / "checkpoints", options=options) as manager:
        if (latest := manager.latest_step()) is not None:
            log = manager.restore(latest, args=ocp.args.Composite(log=ocp.args.JsonRestore()))[
                "log"
            ]
        if log["settings"] != settings:
            sys.exit(
                f"{args.out} holds a run with other settings: {log['settings']}. "
                "Give the same ones, or another --out."
            )
        if log["result"] is None:
            train(manager, make_buffer(args.out / "replay", args.prioritized), log, args.out)
        else:
            print(f"This run has already finished. To train again, delete {args.out}.")

    if log["result"] is None:
        print(f"Stopped after round {len(log['returns'])}. Start again to go on from there.")
        sys.exit(128 + signal.SIGINT)
    plot(args.out / "returns.png", log)
    print(f"Mean return over {TEST_EPISODES} greedy episodes: {log['result']:.1f}")
    print(f"Plot: {args.out / 'returns.png'}")


if __name__ == "__main__":
    main()
