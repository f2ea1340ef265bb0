"""Folders with one `.npz` per episode: DrQ-v2's, ExORL's and DreamerV2's."""

import functools
import os
import pathlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxbuf._buffer import Buffer
from jaxbuf._state import State
from jaxbuf.datasets import _npz, _table
from jaxbuf.datasets._damage import damaged
from jaxbuf.datasets._episodes import SavedEpisode, read_shifted
from jaxbuf.datasets._loader import PIECE_BYTES, Loader, StepsTransform
from jaxbuf.datasets._selection import Selection

_FLAGS = ("is_first", "is_last", "is_terminal", "reset", "done")
"""DreamerV2's flags. Its early versions write the last two, with a `discount`."""
_ARRIVING = ("action", "reward", "discount")
"""The keys that these projects store with the observation that the action led to."""
_INNER = {"is_first": slice(1, None), "is_last": slice(-1)}
"""For each flag, the rows in which it cannot be set if a file holds a single episode."""


def load_episode_files(
    buffer: Buffer,
    path: str | os.PathLike[str],
    state: State | None = None,
    *,
    terminated: bool | None = None,
    shift: Iterable[str] | None = None,
    extras: Iterable[str] = (),
    episodes: Iterable[int] | None = None,
    transform: StepsTransform | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> State:
    """Adds a folder with one `.npz` file for each episode to a buffer.

    DrQ-v2, ExORL and DreamerV2 write such folders. Each step becomes `{"obs", "action", "reward"}`,
    where `obs` is a dict if the data has several observations.

    These projects store an action and its reward with the observation that they lead to. Here both
    move one row back, to the observation at which the action was taken. A file's last row becomes a
    closing row, which holds the final observation and which a buffer with the view `Steps()` drops.

    Args:
        buffer: The buffer to load into.
        path: The folder. Its `.npz` files are read in the order of the numbers in their names.
        state: As for `load_minari`. None makes a new state from the data.
        terminated: True if every episode terminated, or False if none did. By default an episode
            terminated if `is_terminal` is set in its last row. Without that key, it terminated if
            its last `discount` is 0.
        shift: The keys that move one row back. `discount` moves whenever `reward` does. By default
            `action` and `reward` move, and a file whose first action is not zero raises a
            `ValueError`.
        extras: More keys to store under their own names, such as `"physics"` or `"discount"`.
        episodes: The numbers of the episodes to load, counted from 0 in the order of the files. The
            other files are not opened. By default all are loaded.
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
    if terminated is not None and not isinstance(terminated, bool | np.bool_):
        raise TypeError(f"`terminated` must be True, False or None; got {terminated!r:.80}.")
    named = _table.key_names("shift", ("action", "reward") if shift is None else shift)
    moved = (*named, "discount") if "reward" in named else named
    extras = _table.key_names("extras", extras)
    if "obs" in extras:
        raise ValueError("`extras` has 'obs', which is the name of another part of a step.")
    folder = pathlib.Path(path).expanduser().absolute()
    files = [file for _, file in selection.pick(_files(folder), folder)]
    block_bytes = PIECE_BYTES // loader.streams

    def saved() -> Iterator[SavedEpisode]:
        layout = None
        for file in files:
            with _npz.open_archive(file) as archive:
                _table.check_keys(file, archive, ("action", "reward", *extras, *named))
                obs_keys = _observations(file, archive, extras)
                columns = {key: archive[key] for key in (*obs_keys, "action", "reward", *extras)}
                ends = {key: archive[key] for key in (*_FLAGS, "discount") if key in archive}
            rows = _table.count_rows(file, columns | ends)
            found = {key: x.shape[1:] for key, x in columns.items()}
            if layout is None:
                layout = found
            if found != layout:
                raise damaged(
                    file, f"its rows have the shapes {found}, but {files[0].name} has {layout}"
                )
            if rows < 2:
                continue
            terminates = _terminated(file, ends, terminated, "discount" in extras)
            if shift is None:
                _check_placeholder(file, columns["action"])
            table = _table.BlockReader(file, columns, block_bytes)
            read = functools.partial(_read, table, obs_keys, moved)
            yield SavedEpisode(rows - 1, terminates, True, read)

    return loader.load_rehearsed(saved(), saved())


def _files(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns the episodes' files, oldest first. DrQ-v2 does not pad the numbers in their names."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There are no episode files at {folder}: no such folder.")
    files = [x for x in folder.glob("*.npz") if x.is_file() and not x.name.startswith(".")]
    if not files:
        raise FileNotFoundError(
            f"{folder} has no .npz files. Pass the folder that holds one for each episode."
        )
    return sorted(files, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(32), x.name))


def _observations(file: pathlib.Path, archive: _npz.Archive, extras: tuple[str, ...]) -> list[str]:
    """Returns the keys that make up an observation."""
    if "observation" in archive and not any(key in archive for key in _FLAGS):
        return ["observation"]  # The rest is the simulator's state, or an agent's skill.
    others = (*_ARRIVING, *_FLAGS, *extras)
    if keys := sorted(x for x in archive if x not in others and not x.startswith("log_")):
        return keys
    raise ValueError(f"{file} has no observation. Its keys are: {', '.join(archive)}.")


def _terminated(
    file: pathlib.Path, columns: dict[str, Any], given: bool | None, keeps_discount: bool
) -> bool:
    """Returns whether the episode terminated, after checking that its flags describe just one."""
    ends = {key: x[:].reshape(x.shape[0], -1) for key, x in columns.items()}
    inner = [ends[key][rows] for key, rows in _INNER.items() if key in ends]
    if any(flags.any() for flags in inner):
        raise ValueError(
            f"{file} holds more than one episode. If it is a DreamerV3 chunk, use load_dreamer."
        )
    discount = ends.get("discount")
    if discount is not None and not keeps_discount:
        explained = (discount[1:-1] == 1).all() and np.isin(discount[-1], (0, 1)).all()
        if not explained:
            raise ValueError(
                f"{file} has discounts that do not just mark the end of the episode, and they "
                "would be lost. Pass extras=['discount'], and give Transitions "
                "discount='discount'."
            )
    if given is not None:
        return bool(given)
    if "is_terminal" in ends:
        return bool(ends["is_terminal"][-1].all())
    if discount is not None:
        return not discount[-1].any()
    raise ValueError(
        f"{file} has neither 'is_terminal' nor 'discount', so a termination cannot be told from a "
        "time limit. Pass terminated=True or terminated=False, which holds for all episodes."
    )


def _check_placeholder(file: pathlib.Path, actions: Any) -> None:
    """Checks that the first action is zero, as it is when actions are stored one row late."""
    if np.nan_to_num(_table.BlockReader(file, actions, 0).read(0, 1)).any():
        raise ValueError(
            f"The first action in {file} is not zero, so it may be a real one. Name the keys whose "
            "first row is a placeholder: shift=['action', 'reward'] if a row holds the action that "
            "led to its observation, or shift=['reward'] or shift=[] if it holds the one taken "
            "there. In each case the last row is read as the final observation, not as a step."
        )


def _read(
    table: _table.BlockReader, obs_keys: list[str], moved: tuple[str, ...], begin: int, end: int
) -> Any:
    """Returns rows of an episode, the last of which may be its closing row."""
    steps = read_shifted(table.read, [(key,) for key in moved], table.rows, begin, end)
    if end == table.rows:  # No action is taken at the final observation.
        for key in steps.keys() & _ARRIVING:
            steps[key][-1] = 0
    for key in steps.keys() & ("reward", "discount"):
        steps[key] = _table.scalars(steps[key])
    obs = {key: steps.pop(key) for key in obs_keys}
    return steps | {"obs": obs if len(obs_keys) > 1 else obs[obs_keys[0]]}
