"""The form that every dataset is converted to: episodes whose rows are read on demand."""

import bisect
import functools
from collections.abc import Callable, Sequence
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
    """No call of it begins before an earlier one did."""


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
    """Splits a timeline into episodes. One that is still open at its end counts as truncated.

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
    if reward is None:
        return read(first + begin, first + end)

    def convert(keys: Any, rows: np.ndarray) -> np.ndarray:
        if path_of(keys)[: len(reward)] == reward:
            rows = np.concatenate([rows[1:], np.zeros_like(rows[:1])])
        return rows[: end - begin]

    return jax.tree.map_with_path(convert, read(first + begin, min(first + end + 1, stop)))
