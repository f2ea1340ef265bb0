"""Flat arrays, in which all episodes follow each other: D4RL's, d3rlpy's and OGBench's."""

import collections
import functools
import math
import operator
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxbuf._buffer import Buffer
from jaxbuf._state import State
from jaxbuf.datasets import _d3rlpy, _flat_ends, _npz, _table, _terminal_runs
from jaxbuf.datasets._damage import damaged
from jaxbuf.datasets._episodes import RowReader, SavedEpisode, read_shifted
from jaxbuf.datasets._flat_ends import FLAGS, INLINE, Span, Terminals
from jaxbuf.datasets._loader import PIECE_BYTES, Loader, StepsTransform
from jaxbuf.datasets._selection import Selection
from jaxbuf.datasets._terminal_runs import TerminalRuns

_NAMES = {"observations": "obs", "actions": "action", "rewards": "reward", "masks": "mask"}
_REQUIRED = ("observations", "actions", "terminals")
_HDF5_SIGNATURE = b"\x89HDF"


def load_arrays(
    buffer: Buffer,
    arrays: Mapping[str, Any] | str | os.PathLike[str],
    state: State | None = None,
    *,
    terminals: Terminals | None = None,
    terminal_runs: TerminalRuns | None = None,
    time_limit: int | None = None,
    extras: Iterable[str] = (),
    episodes: Iterable[int] | None = None,
    transform: StepsTransform | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> State:
    """Adds a dataset of flat arrays, as D4RL, d3rlpy and OGBench publish them, to a buffer.

    Each step becomes `{"obs", "action"}`. It also has `"reward"` if the data has `rewards`, and
    `"mask"` if the data has `masks`.

    An episode ends where `terminals`, `timeouts` or `episode_terminals` is set, and wherever
    `next_observations[t]` differs from `observations[t + 1]`. If the data holds an episode's final
    observation, that is stored as a closing row after the last step.

    Args:
        buffer: The buffer to load into.
        arrays: A mapping, such as an open HDF5 file, or the path of an `.npz` file. It must have
            `observations`, `actions` and `terminals`, and is read a part at a time. It can also be
            an open file that d3rlpy 2 has dumped, with arrays for each episode.
        state: As for `load_minari`. None makes a new state from the data.
        terminals: What the array `terminals` marks. `"terminated"` or `"truncated"` means the last
            step of an episode that ended in that way. `"final"` means a row that holds only the
            final observation. `"arrival"` means a terminal observation in data that stores each
            reward with the observation that it arrives with, so rewards move one row back. By
            default the other keys decide, and a `ValueError` is raised if they cannot. Data that
            they leave undecided and that has no `rewards` is read as `"final"`, with a warning.
        terminal_runs: What to do where `terminals` is set on successive rows. `"first"` ends the
            episode at the first of them and drops the others. `"last"` ends it at the last.
            `"split"` makes each further row an episode of one step. The default is to split, with a
            warning.
        time_limit: Truncates an episode after this many steps, whether or not `terminals` is set
            there. Use it for data that has no `timeouts`.
        extras: More keys to store under their own names, such as `"infos/goal"`.
        episodes: The numbers of the episodes to load, counted from 0 in the order of the rows,
            after `time_limit` and `terminal_runs` have been applied. By default all are loaded.
        transform: A function that changes the steps before they are stored, as for `load_minari`.
        overwrite: Whether new steps may overwrite the oldest ones once a stream is full.
        progress: Whether to show a progress bar, as for `load_minari`.

    Returns:
        The state with the loaded steps in it.

    Raises:
        ValueError: If the data is damaged, or if it does not fit and `overwrite` is false.
    """
    loader = Loader(buffer, state, transform, overwrite, progress)
    selection = Selection(episodes)
    extras = _table.key_names("extras", extras)
    if taken := [key for key in extras if key in _NAMES.values()]:
        raise ValueError(f"`extras` has '{taken[0]}', which is the name of another part of a step.")
    if time_limit is not None and operator.index(time_limit) < 1:
        raise ValueError(f"`time_limit` must be at least 1; got {time_limit}.")
    what, keys, columns = _open(arrays, extras)
    meaning = _flat_ends.meaning({*keys, *columns}, terminals, time_limit)
    inline = meaning in INLINE
    if inline and time_limit is not None:
        raise ValueError("`time_limit` cannot cut episodes whose last row is a final observation.")
    _terminal_runs.check(terminal_runs, has_final_rows=inline)
    ends = {key: columns[key] for key in FLAGS if key in columns}
    if "next_observations" in columns and not inline:
        ends |= {key: columns[key] for key in ("observations", "next_observations")}
    steps = {ours: columns[theirs] for theirs, ours in _NAMES.items() if theirs in columns}
    steps |= {key: columns[key] for key in extras}

    def saved(readable: bool) -> Iterator[SavedEpisode]:
        """Yields the episodes. The rehearsal, which only counts them, needs none `readable`."""
        table = _table.BlockReader(what, steps, PIECE_BYTES // loader.streams)
        spans = _flat_ends.spans(_table.BlockReader(what, ends, PIECE_BYTES), meaning, time_limit)
        if terminal_runs is not None:
            spans = _flat_ends.settle_runs(spans, terminal_runs)
        elif not readable and not inline:  # The rehearsal warns, before anything is written.
            spans = _flat_ends.warn_of_runs(spans)
        with_steps = (span for span in spans if span.end - span.begin > inline)
        for _, span in selection.pick(loader.interruptibly(with_steps)):
            rows = table.section(span.begin, span.end) if readable else table.read
            read = functools.partial(_read, rows, span, meaning)
            closed = inline or span.final is not None
            yield SavedEpisode(span.end - span.begin - inline, span.terminated, closed, read)
        if not readable:  # The flags' checksums and the warning come after the last episode.
            collections.deque(with_steps, maxlen=0)
        elif table.rows:
            table.read(table.rows - 1, table.rows)  # A checksum is tested at its array's end.

    return loader.load_rehearsed(saved(readable=False), saved(readable=True))


def _open(arrays: Any, extras: tuple[str, ...]) -> tuple[str, Iterable[str], dict[str, Any]]:
    """Returns the dataset's name for errors, its keys, and the arrays that are needed, unread."""
    if isinstance(arrays, str | os.PathLike):
        path = pathlib.Path(arrays).expanduser().absolute()
        if path.is_dir():
            raise IsADirectoryError(
                f"{path} is a folder. Pass one .npz, or use load_episode_files."
            )
        with path.open("rb") as file:
            if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
                raise ValueError(f"{path} is an HDF5 file. Pass it open, as h5py.File(path).")
        with _npz.open_archive(path) as archive:
            return str(path), archive, _columns(str(path), archive, extras)
    if isinstance(arrays, np.lib.npyio.NpzFile) and arrays.zip is not None:
        arrays = _npz.Archive(arrays.zip)  # NumPy would read each array at once, and may unpickle.
    if not isinstance(arrays, Mapping):
        raise TypeError(
            "`arrays` must be a mapping of arrays, an open HDF5 file or the path of an .npz; got "
            f"{arrays!r:.80}."
        )
    if _d3rlpy.is_dump(arrays):
        arrays = _d3rlpy.flat_arrays(arrays, extras)
    return "The dataset", arrays, _columns("The dataset", arrays, extras)


def _columns(what: str, arrays: Mapping[str, Any], extras: tuple[str, ...]) -> dict[str, Any]:
    """Returns the arrays that the load needs, unread, after checking that their shapes agree."""
    _table.check_keys(what, arrays, (*_REQUIRED, *extras))
    keys = (*_NAMES, *FLAGS, "next_observations", *extras)
    columns = {key: _table.column(arrays, key) for key in keys if _table.has(arrays, key)}
    _table.count_rows(what, columns)
    for key in FLAGS:
        if key in columns and math.prod(getattr(columns[key], "shape", (0, 0))[1:]) != 1:
            raise damaged(what, f"'{key}' does not have one number for each row")
    if "next_observations" in columns:
        now, then = (
            jax.tree.map(lambda x: tuple(x.shape), columns[key])
            for key in ("observations", "next_observations")
        )
        if now != then:
            raise damaged(what, f"'observations' has shape {now}, but 'next_observations' {then}")
    return columns


def _read(rows: RowReader, span: Span, meaning: Terminals, begin: int, end: int) -> Any:
    """Returns rows of an episode, the last of which may be its closing row."""
    stored = span.end - span.begin
    if meaning == "arrival":
        steps = read_shifted(rows, [("reward",)], stored, begin, end)
    else:
        steps = rows(begin, min(end, stored))
    if end > stored:
        final = jax.tree.map(lambda x: np.zeros_like(x[:1]), steps) | {"obs": span.final}
        steps = jax.tree.map(lambda x, y: np.concatenate([x, y.astype(x.dtype)]), steps, final)
    elif meaning in INLINE and end == stored:
        for leaf in jax.tree.leaves([steps.get(key) for key in ("action", "reward", "mask")]):
            leaf[-1] = 0
    return steps | {key: _table.scalars(steps[key]) for key in ("reward", "mask") if key in steps}
