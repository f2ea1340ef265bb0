"""What the tests of the loaders share: buffers, numbered episodes, and the rows that they mean.

An observation holds `100 * episode + t`, the action taken there `t + 1`, and its reward `t + 0.5`.
Even episodes terminate, and odd ones are truncated.
"""

import tracemalloc

import numpy as np
import pytest

from jaxbuf import Buffer, Slices
from jaxbuf.datasets import _episode_files, _flat, _loader

ONE = Buffer(60, view=Slices(1))
TWO = Buffer(60, streams=2, view=Slices(1))
STEPS = Buffer(60)
LENGTHS = (3, 1, 11, 4)


def shrink(monkeypatch, block_bytes=100):
    """Makes episodes straddle the pieces that are written and the blocks that are read."""
    monkeypatch.setattr(_loader, "_PIECE_STEPS", 4)
    for module in (_flat, _episode_files):
        monkeypatch.setattr(module, "PIECE_BYTES", block_bytes)


def episode(number, length, terminated=None, closing=True):
    """The rows that a buffer must hold for one episode."""
    terminated = number % 2 == 0 if terminated is None else terminated
    ends = [""] * (length - 1) + ["terminated" if terminated else "truncated"]
    rows = [(100 * number + t, t + 1, t + 0.5, end) for t, end in enumerate(ends)]
    return rows + [(100 * number + length, 0, 0, "final")] * closing


def everything(**options):
    return [episode(number, length, **options) for number, length in enumerate(LENGTHS)]


def stored(buffer, state, read=lambda x: (x["obs"], x["action"], x["reward"])):
    """The episodes in a buffer, sorted, as `episode` spells them."""
    episodes = []
    for x in buffer.iter_episodes(state):
        ends = np.select(
            [x.terminated, x.truncated, x.final], ["terminated", "truncated", "final"], ""
        )
        episodes.append(list(zip(*(y.tolist() for y in (*read(x.data), ends)), strict=True)))
    return sorted(episodes)


def peak_bytes(load):
    """The most memory that Python and NumPy hold during a second call, which compiles nothing."""
    load()
    tracemalloc.start()
    try:
        load()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A dataset was unpickled.",)
