"""Real Atari steps from random play, and the stacked transitions that they must give."""

import os
import pathlib
from typing import NamedTuple

import numpy as np

GAMES = {"pong": "Pong", "breakout": "Breakout", "seaquest": "Seaquest", "ms_pacman": "MsPacman"}
STREAMS, ROWS = 16, 750
"""One game's play is cut into `STREAMS` pieces of `ROWS` steps."""
FRAMES, N, GAMMA = 4, 3, 0.99
CACHE = "JAXBUF_BENCH_RECORDINGS"
"""The variable that names a folder in which the processes of one run share their recordings."""


class Recording(NamedTuple):
    """Steps as `extend` takes them, `[T, STREAMS, ...]`. Every piece ends an episode."""

    steps: dict[str, np.ndarray]
    ends: np.ndarray

    def transitions(self) -> dict[str, np.ndarray]:
        """What starts at each step, row by row. `frames` numbers both stacks' steps."""
        time, stream = np.indices(self.ends.shape)
        first = np.maximum.accumulate(np.where(np.roll(self.ends, 1, 0), time, 0))
        last = np.minimum.accumulate(np.where(self.ends, time, len(time))[::-1])[::-1]
        newest = np.stack([time, np.minimum(time + N, last)], -1)
        stacks = np.maximum(newest[..., None] + np.arange(1 - FRAMES, 1), first[..., None, None])
        reward = sum(
            GAMMA**i * (time + i <= last) * np.roll(self.steps["reward"], -i, 0) for i in range(N)
        )
        table = {
            "frames": stacks * STREAMS + stream[..., None, None],
            "action": self.steps["action"],
            "reward": np.asarray(reward, np.float32),
            "discount": np.float32(GAMMA**N) * (time + N <= last),
        }
        return {name: x.reshape(-1, *x.shape[2:]) for name, x in table.items()}

    @property
    def frames(self) -> np.ndarray:
        return self.steps["obs"].reshape(-1, 84, 84)


def _play(game: str) -> dict[str, np.ndarray]:
    """With ALE's own preprocessing: every fourth frame, max-pooled, grey and 84 by 84."""
    from ale_py import AtariVectorEnv

    env = AtariVectorEnv(game, 1, stack_num=1, autoreset_mode="SameStep")
    count, obs = STREAMS * ROWS, env.reset(seed=0)[0]
    played = {
        "obs": np.empty((count, 84, 84), np.uint8),
        "action": np.random.default_rng(0).integers(
            env.single_action_space.n, size=count, dtype=np.int32
        ),
        "reward": np.empty(count, np.float32),
        "ends": np.empty(count, bool),
    }
    for i in range(count):
        played["obs"][i] = obs[0, 0]
        obs, reward, terminated, truncated, _ = env.step(played["action"][i : i + 1])
        played["reward"][i], played["ends"][i] = reward[0], terminated[0] or truncated[0]
    env.close()
    played["ends"][ROWS - 1 :: ROWS] = True
    return {
        name: np.ascontiguousarray(x.reshape(STREAMS, ROWS, *x.shape[1:]).swapaxes(0, 1))
        for name, x in played.items()
    }


def _cached(game: str) -> dict[str, np.ndarray]:
    if CACHE not in os.environ:
        return _play(game)
    if not (path := pathlib.Path(os.environ[CACHE], f"{game}.npz")).exists():
        np.savez(path, allow_pickle=False, **_play(game))
    with np.load(path) as file:
        return dict(file)


def record(*games: str) -> Recording:
    """The games, one after the other on every stream.

    With all four, a stream that repeats it comes back to a step after 3,000 rows, and no other
    stream ever has that step. A chunk spans 250 rows at most here, so none holds a step twice.
    Chunks share a dictionary, so its four frames do come back: 4 of 48,000.
    """
    played = [_cached(game) for game in games]
    steps = {name: np.concatenate([x[name] for x in played]) for name in played[0]}
    ends = steps.pop("ends")
    return Recording(steps, ends)
