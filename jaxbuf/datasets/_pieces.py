"""Turns runs of a checkpoint's rows into the arguments of `extend`, many episodes at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxbuf._step.spec import is_key
from jaxbuf._timeline.ring import LAST, TERMINATED, TRUNCATED
from jaxbuf.datasets._loader import Loader
from jaxbuf.datasets._placing import RowRun
from jaxbuf.datasets._saved_rows import SavedRows, closing

_STEP = np.dtype(
    [("source", "i4"), ("row", "i4"), ("priority", "f4"), ("end", "u1"), ("closed", "?")]
)
"""Where a step is saved, its flag if it ends an episode, and whether it brings a closing row."""

StepsReader = Callable[[np.ndarray, np.ndarray], Any]
"""A function that returns the saved steps at `[N]` streams and rows."""


def pieces(
    loader: Loader, saved: SavedRows, runs: list[list[RowRun]], read: StepsReader
) -> Iterator[dict[str, Any]]:
    """Yields `[piece, streams]` arguments until each stream has had its `runs`, the last first."""
    prioritized = loader.core.prioritized and saved.max_priority is not None
    feeds = [_steps(loader, saved, x, prioritized) for x in runs]
    waiting, closes = [np.empty(0, _STEP)] * len(runs), False
    while True:
        steps = np.zeros((len(runs), loader.piece), _STEP)
        for stream, feed in enumerate(feeds):
            while len(waiting[stream]) < loader.piece and (more := next(feed, None)) is not None:
                waiting[stream] = np.concatenate([waiting[stream], more])
            steps[stream, : len(waiting[stream])] = waiting[stream][: loader.piece]
        exists = np.arange(loader.piece) < np.array([len(x) for x in waiting])[:, None]
        if not exists.any():
            return
        # One `extend` closes all the episodes that it ends, or none. So a stream stops before an
        # end of the other kind, and the kind that lets more steps through is taken.
        fitting = ((steps["end"] == 0) | (steps["closed"] == x) for x in (closes, not closes))
        mask, other = (exists & np.logical_and.accumulate(x, axis=1) for x in fitting)
        if other.sum() > mask.sum():
            mask, closes = other, not closes
        waiting = [x[count:] for x, count in zip(waiting, mask.sum(1).tolist(), strict=True)]
        arguments = _leaves(loader, steps, mask, closes, read)
        arguments["terminated"] = (steps["end"] == TERMINATED).T
        arguments["truncated"] = (steps["end"] == TRUNCATED).T
        if prioritized:
            arguments["priority"] = steps["priority"].T
        yield arguments | {"mask": mask.T}


def _steps(
    loader: Loader, saved: SavedRows, runs: list[RowRun], prioritized: bool
) -> Iterator[np.ndarray]:
    """Yields the steps of one stream's runs, the oldest first, as short `_STEP` arrays."""
    for source, first, stop in reversed(runs):
        for begin in range(first, stop, loader.piece):
            end = min(begin + loader.piece, stop)
            flags, steps = saved.flags(source, begin, end), np.zeros(end - begin, _STEP)
            steps["source"], steps["row"] = source, np.arange(begin, end)
            steps["end"] = flags & (TERMINATED | TRUNCATED)
            steps["closed"] = (steps["end"] != 0) & (flags & LAST == 0) & loader.core.takes_final
            if end == stop and not flags[-1] & LAST:
                steps["end"][-1] = TRUNCATED
            if prioritized:
                steps["priority"] = saved.priorities(source, begin, end)
            yield steps[~closing(flags)]


def _leaves(
    loader: Loader, steps: np.ndarray, mask: np.ndarray, closes: bool, read: StepsReader
) -> dict[str, Any]:
    """Reads the `[streams, piece]` steps in `mask`, and if `closes` their closing rows."""
    closed = mask & steps["closed"]
    taken, ending = steps[mask], steps[closed]
    source = np.concatenate([taken["source"], ending["source"]])
    row = np.concatenate([taken["row"], ending["row"] + 1])
    leaves, tree = loader.leaves(read(source, row), len(row)), loader.spec.tree
    found = {"steps": tree.unflatten(_padded(x, slice(len(taken)), mask) for x in leaves)}
    if closes:
        found["final"] = tree.unflatten(_padded(x, slice(len(taken), None), closed) for x in leaves)
    return found


def _padded(leaf: Any, rows: slice, where: np.ndarray) -> Any:
    """Returns `[piece, streams]` zeros, with some `rows` of a leaf at `[streams, piece]` places."""
    if is_key(leaf.dtype):
        data = _padded(jax.random.key_data(leaf), rows, where)
        return jax.random.wrap_key_data(data, dtype=leaf.dtype)
    padded = np.zeros(where.shape[::-1] + leaf.shape[1:], leaf.dtype)
    padded.swapaxes(0, 1)[where] = np.asarray(leaf)[rows]
    return padded
