"""DreamerV3's replay folders: `{time}-{uuid}-{successor}-{length}.npz` files, with no manifest."""

import functools
import itertools
import os
import pathlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxbuf._buffer import Buffer
from jaxbuf._state import State
from jaxbuf.datasets._damage import damaged
from jaxbuf.datasets._episodes import SavedEpisode, join_blocks, split
from jaxbuf.datasets._loader import Loader, StepsTransform
from jaxbuf.datasets._npz import open_archive
from jaxbuf.datasets._selection import Selection

_NAME = re.compile(r"\d{8}T\d{6}\w*-(\w+)-(\w+)-(\d+)\.npz")
_FLAGS = ("is_first", "is_last", "is_terminal")

NamedArrays = dict[str, np.ndarray]


class _DreamerFile(NamedTuple):
    path: pathlib.Path
    successor: str
    length: int


def load_dreamer(
    buffer: Buffer,
    path: str | os.PathLike[str],
    state: State | None = None,
    *,
    keep_rows: bool = False,
    episodes: Iterable[int] | None = None,
    transform: StepsTransform | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> State:
    """Adds the steps in a DreamerV3 replay folder to a buffer.

    Each step is a flat dict with the keys of DreamerV3's `.npz` files. `is_first`, `is_last`,
    `is_terminal` and `stepid` are left out. So are `id` and `reset` in folders from before April
    2024.

    DreamerV3 stores a reward with the observation that it arrives with. Here the reward moves one
    row back, to the action that earned it. An episode's last row becomes a closing row, which holds
    the final observation and which a buffer with the view `Steps()` drops. An episode that was
    abandoned, or is still running, counts as truncated.

    Each DreamerV3 worker writes a chain of files. If the folder has as many chains as the buffer
    has streams, each chain goes to one stream. Otherwise each episode goes to the emptiest stream.

    Args:
        buffer: The buffer to load into.
        path: The folder with the `.npz` files. Other files in it are ignored.
        state: As for `load_minari`. None makes a new state from the data.
        keep_rows: Whether to store every row as a step, unchanged and with all its keys. The
            `terminated` and `truncated` flags are then set on the `is_last` rows.
        episodes: The numbers of the episodes to load, counted from 0 through one chain after the
            other, the oldest chain first. Each of them goes to the emptiest stream. By default all
            are loaded.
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
    chains = _chains(pathlib.Path(path).expanduser())
    keys = _keys(chains[0][0])
    required = _FLAGS if keep_rows else (*_FLAGS, "reward")
    if missing := [key for key in required if key not in keys]:
        raise damaged(chains[0][0].path, f"it lacks {', '.join(missing)}")
    own = ("id", "reset") if "id" in keys and "stepid" not in keys else ("stepid",)
    wanted = [key for key in keys if keep_rows or key not in (*_FLAGS, *own)]
    load = functools.lru_cache(2 * loader.streams)(lambda chunk: _read(chunk, keys, wanted))
    timelines = [_episodes(chain, keys, load, keep_rows) for chain in chains]
    return loader.load_timelines(timelines, selection)


def _chains(folder: pathlib.Path) -> list[list[_DreamerFile]]:
    """Returns each worker's files in order, as a chain. The oldest chain comes first."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no DreamerV3 replay at {folder}: no such folder.")
    chunks: dict[str, _DreamerFile] = {}
    for path in sorted(folder.iterdir()):
        match = _NAME.fullmatch(path.name)
        if match and path.is_file() and int(match[3]):
            chunk = _DreamerFile(path, match[2], int(match[3]))
            chunks[match[1]] = _later(chunks[match[1]], chunk) if match[1] in chunks else chunk
    if not chunks:
        raise FileNotFoundError(
            f"{folder} has no DreamerV3 chunks, which are named TIME-UUID-SUCCESSOR-LENGTH.npz. "
            "Pass the `replay` folder inside the run's logdir."
        )
    successors = {chunk.successor for chunk in chunks.values()}
    chains = []
    for uuid in [uuid for uuid in chunks if uuid not in successors]:
        chain = [chunks.pop(uuid)]
        while chain[-1].successor in chunks:
            chain.append(chunks.pop(chain[-1].successor))
        chains.append(chain)
    if chunks:
        raise damaged(
            next(iter(chunks.values())).path, "the successors in the file names form a cycle"
        )
    return chains


def _later(a: _DreamerFile, b: _DreamerFile) -> _DreamerFile:
    """Returns the later of two saves of one chunk. Its successor is all zeros until it is full."""
    early, late = sorted((a, b), key=lambda x: (x.length, bool(x.successor.strip("0"))))
    if early.successor.strip("0") and early.successor != late.successor:
        raise damaged(b.path, f"{a.path.name} has the same uuid but a different successor")
    return late


def _episodes(
    chain: list[_DreamerFile],
    keys: list[str],
    load: Callable[[_DreamerFile], NamedArrays],
    keep_rows: bool,
) -> list[SavedEpisode]:
    """Splits one worker's chain of files into episodes. It reads only their flags."""
    flags = [_read(chunk, keys, _FLAGS) for chunk in chain]
    first, last, terminal = (np.concatenate([x[key] for x in flags]) != 0 for key in _FLAGS)
    last[:-1] |= first[1:]
    bounds = [0, *itertools.accumulate(chunk.length for chunk in chain)]
    read = join_blocks(bounds, lambda i: load(chain[i]))
    return split(read, last, terminal, None if keep_rows else ("reward",))


def _keys(chunk: _DreamerFile) -> list[str]:
    with open_archive(chunk.path) as archive:
        return sorted(archive)


def _read(chunk: _DreamerFile, keys: list[str], wanted: Sequence[str]) -> NamedArrays:
    """Reads the `wanted` arrays of a file, after checking that it has exactly the `keys`."""
    with open_archive(chunk.path) as archive:
        found = sorted(archive)
        if found != keys:
            raise damaged(chunk.path, f"it has the keys {found}, but the first chunk has {keys}")
        arrays = {key: archive.read_whole(key) for key in wanted}
    for key, array in arrays.items():
        if array.shape[:1] < (chunk.length,):
            cause = f"its name says {chunk.length} rows, but '{key}' has shape {array.shape}"
            raise damaged(chunk.path, cause)
    # Before April 2024, a partial chunk was saved with its unwritten rows.
    return {key: array[: chunk.length] for key, array in arrays.items()}
