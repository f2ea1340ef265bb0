"""Flashbax Vaults: `metadata.json` beside a TensorStore of Zarr arrays `[rows, time, ...]`."""

import functools
import itertools
import json
import math
import os
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxbuf._buffer import Buffer
from jaxbuf._state import State
from jaxbuf._step import checks
from jaxbuf._step.spec import LeafPath, path_of, show
from jaxbuf.datasets import _terminal_runs
from jaxbuf.datasets._damage import damaged, raise_if_machine_failed
from jaxbuf.datasets._episodes import join_blocks, split
from jaxbuf.datasets._loader import PIECE_BYTES, Loader, StepsTransform
from jaxbuf.datasets._selection import Selection
from jaxbuf.datasets._terminal_runs import TerminalRuns

_CACHE_BYTES = 1 << 27

Name = str | tuple[str | int, ...]
Flag = Name | Callable[[Any], Any]


def load_vault(
    buffer: Buffer,
    path: str | os.PathLike[str],
    state: State | None = None,
    *,
    terminated: Flag | None = None,
    truncated: Flag | None = None,
    terminal_runs: TerminalRuns | None = None,
    arrival_reward: Name | None = None,
    episodes: Iterable[int] | None = None,
    transform: StepsTransform | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> State:
    """Adds the steps in a Flashbax Vault to a buffer. Flashbax need not be installed.

    Each step is a nested dict of all the Vault's leaves. A Vault gives its leaves no meaning, so
    the rows are stored as they are, and you say which leaves end an episode. With one flag for each
    agent, an episode ends once all agents are done, and it is terminated if all of them are. The
    end of each of the Vault's timelines counts as truncated.

    If the Vault has as many timelines (`add_batch_size`) as the buffer has streams, each timeline
    goes to one stream. Otherwise each episode goes to the emptiest stream.

    Args:
        buffer: The buffer to load into.
        path: The folder that holds `metadata.json`, which is `rel_dir/vault_name/vault_uid`.
        state: As for `load_minari`. None makes a new state from the data.
        terminated: Where to find the flag that a step terminated. Give a key, a tuple of keys for a
            nested leaf, or a function of steps `[T, ...]`, which sees them before `transform`.
            False says that no step terminates.
        truncated: Where to find the flag that a step was truncated, given in the same way.
        terminal_runs: What to do where successive rows are terminated, as for `load_arrays`.
        arrival_reward: The reward's key, if each row holds the reward and flags that arrived with
            its observation, as a dm_env `TimeStep` does. The reward then moves one row back and
            each episode's last row becomes a closing row, as in `load_dreamer`.
        episodes: The numbers of the episodes to load, counted from 0 through one timeline after the
            other. Each of them goes to the emptiest stream. By default all are loaded.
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
    vault = _Vault(pathlib.Path(path).expanduser().absolute(), loader.streams)
    needs_ends = loader.core.rules.needs_flags or arrival_reward is not None
    if terminated is None and truncated is None and needs_ends:
        raise ValueError(
            "This needs to know where episodes end: name the flags with terminated= and "
            f"truncated=. The Vault's leaves are: {', '.join(map(show, vault.leaves))}."
        )
    _terminal_runs.check(terminal_runs, has_final_rows=arrival_reward is not None)
    reward = None if arrival_reward is None else vault.find("arrival_reward", arrival_reward)
    load = functools.lru_cache(2 * loader.streams)(functools.partial(vault.read, vault.stores))

    timelines = []
    repeated = 0
    for row in range(vault.rows):
        last, terminal, repeats = _ends(vault, row, terminated, truncated)
        repeated += int(repeats.sum())
        if terminal_runs == "last":
            last[:-1] &= ~repeats[1:]
        read = join_blocks(vault.bounds, functools.partial(load, row))
        found = split(read, last, terminal, reward)
        if terminal_runs == "first":
            ends = itertools.accumulate(episode.steps for episode in found)
            found = [x for x, end in zip(found, ends, strict=True) if not repeats[end - 1]]
        timelines.append(found)
    if terminal_runs is None and reward is None:
        rows = vault.rows * vault.bounds[-1]
        _terminal_runs.warn("`terminated`", repeated, sum(map(len, timelines)), rows)
    return loader.load_timelines(timelines, selection)


def _ends(
    vault: "_Vault", row: int, terminated: Flag | None, truncated: Flag | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns which steps of a timeline end an episode, terminate it, and repeat a termination."""
    blocks = []
    for block in range(len(vault.bounds) - 1):
        terminates = vault.flag("terminated", terminated, row, block)
        cut = vault.flag("truncated", truncated, row, block)
        blocks.append(np.stack([(terminates | cut).all(1), terminates.all(1), cut.all(1)]))
    last, terminal, timed_out = np.concatenate(blocks, axis=1)
    repeats = np.zeros_like(terminal)
    repeats[1:] = terminal[1:] & terminal[:-1] & ~timed_out[:-1]
    return last, terminal, repeats


class _Vault:
    """An open Vault, which is read in blocks of one timeline.

    As in Flashbax, a `row` here is a timeline, and `rows` is their number. `bounds` has the times
    at which the blocks begin, and then the timelines' length.
    """

    def __init__(self, folder: pathlib.Path, streams: int) -> None:
        import tensorstore  # Orbax requires it. It is slow to import.

        self._folder = folder
        structure = _structure(folder)
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})

        def store(name: str) -> Any:
            base = {"driver": "file", "path": f"{folder}/"}
            spec = {
                "driver": "zarr",
                "kvstore": {"driver": "ocdbt", "base": base, "path": name},
                "recheck_cached_data": False,
                "fill_missing_data_reads": False,  # Lost rows must not pass for zeros.
            }
            return self._wait(tensorstore.open(spec, read=True, context=context))

        # In Flashbax's names, a position in a list adds only its dot.
        self.stores = jax.tree.map_with_path(
            lambda keys, _: store("".join(f"{getattr(key, 'key', '')}." for key in keys)), structure
        )
        self.leaves = {path_of(keys): x for keys, x in jax.tree.leaves_with_path(self.stores)}
        length = int(self._wait(store("vault_index").read())[0])
        rows = {x.shape[0] for x in self.leaves.values()}
        if len(rows) != 1 or length < 0:
            raise damaged(f"The Vault {folder}", f"it has {length} steps in {sorted(rows)} rows")
        self.rows = rows.pop() if length else 0
        leaves = self.leaves.values()
        sizes = (math.prod(x.shape[2:]) * x.dtype.numpy_dtype.itemsize for x in leaves)
        self.bounds = [*range(0, length, max(16, PIECE_BYTES // streams // sum(sizes, 1))), length]

    def read(self, stores: Any, row: int, block: int) -> Any:
        """Reads one block of timeline `row` from a pytree of stores."""
        begin, end = self.bounds[block : block + 2]
        return jax.tree.map(self._wait, jax.tree.map(lambda x: x[row, begin:end].read(), stores))

    def find(self, argument: str, name: Name) -> LeafPath:
        """Checks that `name` names a leaf or a subtree of the Vault, and returns its path."""
        path = checks.leaf_path(argument, name)
        if not any(leaf[: len(path)] == path for leaf in self.leaves):
            raise ValueError(
                f"{argument} names '{show(path)}', which the Vault does not have. Its leaves are: "
                f"{', '.join(map(show, self.leaves))}. Name a nested leaf by a tuple of keys."
            )
        return path

    def flag(self, argument: str, flag: Flag | None, row: int, block: int) -> np.ndarray:
        """Returns a flag for one block of timeline `row`, as `[T, agents]` bools."""
        steps = self.bounds[block + 1] - self.bounds[block]
        if flag is None or flag is False:
            return np.zeros((steps, 1), bool)
        if callable(flag):
            values = [np.asarray(jax.device_get(flag(self.read(self.stores, row, block))))]
        else:
            path = self.find(argument, flag)
            stores = [x for leaf, x in self.leaves.items() if leaf[: len(path)] == path]
            values = self.read(stores, row, block)
        for x in values:
            if x.shape[:1] != (steps,) or not ((x == 0) | (x == 1)).all():
                raise ValueError(
                    f"{argument} must give bools, or 0s and 1s, for each of {steps} steps; got "
                    f"{x!r:.80}."
                )
        return np.concatenate([x.reshape(steps, -1) != 0 for x in values], axis=1)

    def _wait(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            raise_if_machine_failed(f"The Vault {self._folder}", error)
            cause = str(error).split(" [", 1)[0]  # The rest is TensorStore's whole spec.
            raise damaged(f"The Vault {self._folder}", cause) from error


def _structure(folder: pathlib.Path) -> Any:
    """Returns the nesting of a Vault's leaves, from its `metadata.json`."""
    file = folder / "metadata.json"
    if not file.is_file():
        inside = sorted(x.parent for depth in (1, 2) for x in folder.glob("*/" * depth + file.name))
        hint = f"Did you mean {inside[-1]}?" if inside else "Pass rel_dir/vault_name/vault_uid."
        raise FileNotFoundError(f"There is no Vault at {folder}: {file.name} is missing. {hint}")
    try:
        metadata = json.loads(file.read_text())
        version = int(metadata["version"])
        structure = metadata["structure_dtype"] if version == 1 else None
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(file, repr(error)) from error
    if version != 1:
        raise ValueError(f"{folder} is a Vault of version {version}, and jaxbuf reads version 1.")
    return structure
