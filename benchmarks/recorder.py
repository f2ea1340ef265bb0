"""`Recorder` beside the hand-written loops of docs/how-to/environments.md, on CartPole."""

import time

import gymnasium
import jax
import numpy as np

import jaxbuf
from benchmarks.harness import Row, Runner, case, race

ENVS, STEPS, CAPACITY = 8, 10_000, 100_000


def single_by_hand(env, replay, actions) -> None:
    obs, _ = env.reset(seed=0)
    for action in actions:
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward}
        replay.add(step, terminated=terminated, truncated=truncated, final={"obs": next_obs})
        obs = env.reset()[0] if terminated or truncated else next_obs


def single_recorded(env, replay, actions) -> None:
    env = jaxbuf.gymnasium.Recorder(env, replay)
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def vector_by_hand(envs, replay, actions) -> None:
    obs, _ = envs.reset(seed=0)
    done = np.zeros(ENVS, bool)
    for action in actions:
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        step = {"obs": obs, "action": action, "reward": reward}
        final = {"obs": next_obs}
        replay.add(step, terminated=terminated, truncated=truncated, final=final, mask=~done)
        obs, done = next_obs, terminated | truncated


def vector_recorded(envs, replay, actions) -> None:
    envs = jaxbuf.gymnasium.Recorder(envs, replay)
    envs.reset(seed=0)
    for action in actions:
        envs.step(action)


def _runner(loop, env, streams: int | None, actions: list) -> Runner:
    buffer = jaxbuf.Buffer(CAPACITY, streams=streams, view=jaxbuf.Transitions(gamma=0.99))
    replay = jaxbuf.ReplayBuffer(buffer)

    def run() -> float:
        begin = time.perf_counter()
        loop(env, replay, actions)
        jax.block_until_ready(replay.state)
        return (time.perf_counter() - begin) / len(actions)

    return run


def _row(work: str, env, streams: int | None, actions: list, recorded, by_hand) -> Row:
    loops = {"recorded": recorded, "by hand": by_hand}
    times = race({name: _runner(loop, env, streams, actions) for name, loop in loops.items()})
    env.close()
    return Row(work, times["recorded"], "the hand-written loop", times["by hand"], 1 / 1.1)


def recorder() -> list[Row]:
    actions = np.random.default_rng(0).integers(2, size=(STEPS, ENVS))
    return [
        _row(
            "`Recorder`: a step of one CartPole",
            gymnasium.make("CartPole-v1"),
            None,
            actions[:, 0].tolist(),
            single_recorded,
            single_by_hand,
        ),
        _row(
            f"`Recorder`: a step of a vector of {ENVS} CartPoles",
            gymnasium.make_vec("CartPole-v1", ENVS),
            ENVS,
            list(actions),
            vector_recorded,
            vector_by_hand,
        ),
    ]


case("writers/recorder", recorder)
