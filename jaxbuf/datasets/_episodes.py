"""The form that every dataset is converted to: episodes whose rows are read on demand."""

import bisect
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbuf._step.spec import LeafPath, path_of

RowReader = Callable[[int, int], Any]
"""A function that returns the rows from one position up to another, as a pytree of NumPy arrays."""


class SavedEpisode(NamedTuple):
    """An episode of `steps` steps in a dataset."""

    steps: int
    terminated: bool
    closed: bool
    """Whether row `steps`, the final observation, can be read too."""
    read: RowReader
    """Reads the episode's rows. A call must not begin at an earlier row than the call before."""
    name: str | None = None
    """What to call the episode, such as "Episode 3", if its rows cannot be stored."""


def join_blocks(bounds: Sequence[int], load: Callable[[int], Any]) -> RowReader:
    """Returns a reader over blocks, where `load(i)` has the rows `bounds[i]:bounds[i + 1]`."""

    def read(begin: int, end: int) -> Any:
        def part(i: int) -> Any:
            rows = slice(max(begin - bounds[i], 0), end - bounds[i])
            return jax.tree.map(lambda x: x[rows], load(i))

        blocks = range(bisect.bisect_right(bounds, begin) - 1, bisect.bisect_left(bounds, end))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *map(part, blocks))

    return read


def split(
    read: RowReader, last: np.ndarray, terminal: np.ndarray, reward: LeafPath | None
) -> list[SavedEpisode]:
    """Splits a timeline into episodes. One that is still running at the end is truncated.

    Args:
        read: The timeline.
        last: For each row, whether it is an episode's last.
        terminal: For each such row, whether the episode terminated.
        reward: The reward's path, if rows hold the reward that arrived with their observation. It
            then moves one row back, and each episode's last row becomes its closing row.
    """
    ends = [*(np.flatnonzero(last[:-1]) + 1).tolist(), len(last)]
    closed = reward is not None
    return [
        SavedEpisode(
            end - begin - closed,
            bool(terminal[end - 1]),
            closed,
            functools.partial(_read_episode, read, begin, end, reward),
        )
        for begin, end in zip([0, *ends], ends, strict=False)
        if end - begin > closed
    ]


def _read_episode(
    read: RowReader, first: int, stop: int, reward: LeafPath | None, begin: int, end: int
) -> Any:
    """Returns the rows `begin:end` of the episode that lies at `first:stop` in a timeline."""
    if reward is None:
        return read(first + begin, first + end)
    return read_shifted(read, [reward], stop, first + begin, first + end)


def read_shifted(
    read: RowReader, moved: Collection[LeafPath], stop: int, begin: int, end: int
) -> Any:
    """Returns the rows `begin:end` of an episode, with some leaves moved one row back.

    Many datasets store a reward with the observation that it arrived with. A step holds it one row
    earlier, with the action that earned it. The episode's last row gets zeros.

    Args:
        read: The rows as they are stored.
        moved: The paths of the leaves, or of the subtrees, that move.
        stop: The position after the episode's last row.
        begin: The position of the first row to return.
        end: The position after the last row to return.
    """

    def shift(keys: Any, rows: np.ndarray) -> np.ndarray:
        path = path_of(keys)
        if any(path[: len(prefix)] == prefix for prefix in moved):
            rows = np.concatenate([rows[1:], np.zeros_like(rows[:1])])
        return rows[: end - begin]

    return jax.tree.map_with_path(shift, read(begin, min(end + 1, stop)))
