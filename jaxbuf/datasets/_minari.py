"""Minari datasets, through the episodes that Minari itself yields."""

import functools
import itertools
import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from jaxbuf._buffer import Buffer
from jaxbuf._state import State
from jaxbuf._step import tensors
from jaxbuf._step.spec import path_of, show
from jaxbuf.datasets._damage import damaged, raise_if_machine_failed
from jaxbuf.datasets._episodes import SavedEpisode
from jaxbuf.datasets._loader import EpisodeRun, Loader, StepsTransform
from jaxbuf.datasets._selection import Selection
from jaxbuf.datasets._table import check_keys, column, key_names

_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
_READERS = ("minari", "h5py", "pyarrow")


def load_minari(
    buffer: Buffer,
    dataset: Any,
    state: State | None = None,
    *,
    infos: bool | Iterable[str] = False,
    missing: Literal["first", "last"] | None = None,
    episodes: Iterable[int] | None = None,
    transform: StepsTransform | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> State:
    """Adds a Minari dataset to a buffer.

    Each step becomes `{"obs", "action", "reward"}`. Each episode goes to the emptiest stream,
    without being split. Its last observation becomes a closing row after its last step, which a
    buffer with the view `Steps()` drops. An episode that ends with neither flag counts as
    truncated.

    Args:
        buffer: The buffer to load into.
        dataset: A `MinariDataset`, or an iterable of its episodes.
        state: The state to add to. It is consumed, so go on with the one that is returned. Its
            running episodes are truncated first. None makes a new state from the data.
        infos: True stores all the infos under `"info"`, and a list of keys stores only those. A row
            holds the info that came with its observation, and zeros where the reset gave none.
        missing: Which observation is absent from an episode that has only as many observations as
            steps. With `"last"` the episode gets no closing row. With `"first"` its first step is
            left out. The default is the last, with a warning.
        episodes: The numbers of the episodes to load, such as `range(90)` for a training split.
            They are counted from 0 in the order in which `dataset` yields them, and are loaded in
            that order. By default all are loaded.
        transform: A function that maps steps, as NumPy arrays `[T, ...]`, to the structure that you
            store. It can be given any part of an episode, closing rows included, so it must treat
            each row by itself.
        overwrite: Whether new steps may overwrite the oldest ones once a stream is full.
        progress: Whether to show a progress bar on standard error once loading has taken a second.

    Returns:
        The state with the dataset's steps in it.

    Raises:
        ValueError: If the data is damaged, or if it does not fit and `overwrite` is false.
    """
    loader = Loader(buffer, state, transform, overwrite, progress)
    selection = Selection(episodes)
    steps = None
    everything = _read(functools.partial(iter, dataset), itertools.count())
    numbered = selection.pick(loader.interruptibly(everything))
    if hasattr(dataset, "iterate_episodes") and selection.takes_all:
        steps = int(dataset.total_steps)
        loader.check_total(steps, int(dataset.total_episodes))
    elif hasattr(dataset, "episode_indices"):  # Minari can skip the others without reading them.
        numbers = selection.numbers(len(dataset.episode_indices))
        ids = [dataset.episode_indices[number] for number in numbers]
        steps = sum(int(x["total_steps"]) for x in dataset.storage.get_episode_metadata(ids))
        loader.check_total(steps, len(ids))
        selected = _read(functools.partial(dataset.iterate_episodes, ids), numbers)
        numbered = zip(numbers, selected, strict=True)
    elif isinstance(dataset, str | os.PathLike) or not isinstance(dataset, Iterable):
        raise TypeError(
            "`dataset` must be a MinariDataset, as minari.load_dataset returns it, or a list of "
            f"its episodes; got {dataset!r:.80}."
        )
    if missing not in (None, "first", "last"):
        raise ValueError(f"`missing` must be 'first', 'last' or None; got {missing!r:.80}.")
    wanted = infos if isinstance(infos, bool) else key_names("infos", infos)
    return loader.load(_groups(numbered, wanted, missing), steps)


def _name(number: int) -> str:
    return f"Episode {number} of the Minari dataset"


def _read(start: Callable[[], Iterator[Any]], numbers: Iterable[int]) -> Iterator[Any]:
    """Yields the episodes of the iterator that `start` makes. Errors call them by `numbers`."""
    episodes = None
    for number in numbers:
        try:
            episodes = start() if episodes is None else episodes
            data = next(episodes)
        except StopIteration:
            return
        except (OSError, KeyError, ValueError, RuntimeError) as error:  # h5py's and Arrow's.
            if not _came_from_reader(error):
                raise
            raise_if_machine_failed(_name(number), error)
            raise damaged(_name(number), error) from error
        yield data


def _groups(
    numbered: Iterable[tuple[int, Any]], infos: bool | tuple[str, ...], missing: str | None
) -> Iterator[EpisodeRun]:
    """Yields each episode that has steps as a run of its own, so that it can go to any stream."""
    for number, data in numbered:
        name = _name(number)
        if absent := [field for field in _FIELDS if not hasattr(data, field)]:
            raise TypeError(
                f"{name} is a {type(data).__name__} without .{absent[0]}. Pass what "
                "iterate_episodes() yields."
            )
        if len(data.rewards):
            episode = _episode(name, data, infos, missing)
            if not episode.closed and missing is None:
                missing = "last"
                warnings.warn(
                    f"{name} lacks an observation, which is taken to be the last: such episodes "
                    "get no closing row. Pass missing='last' to confirm that, or missing='first' "
                    "if Minari's DataCollector was saved in mid-episode, as for the early "
                    "PointMaze and AntMaze datasets.",
                    stacklevel=7,  # The caller of `load_minari`, through the loader.
                )
            if episode.steps:
                yield [episode]


def _came_from_reader(error: Exception) -> bool:
    """Returns whether a library that reads Minari's files raised `error`, and not a user's code."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    return any(module.partition(".")[0] in _READERS for module in modules)


def _episode(
    name: str, data: Any, infos: bool | tuple[str, ...], missing: str | None
) -> SavedEpisode:
    """Checks one of Minari's episodes, and converts it. `name` is what errors call it."""
    steps = len(data.rewards)
    fields = {field: getattr(data, field) for field in _FIELDS}
    # A text space is a list of strings, which a transform can encode or drop.
    fields = jax.tree.map(_as_array, fields, is_leaf=lambda x: isinstance(x, list))
    closed = any(x.shape[:1] != (steps,) for x in jax.tree.leaves(fields["observations"]))
    for keys, leaf in jax.tree.leaves_with_path(fields):
        path = path_of(keys)
        rows = steps + 1 if closed and path[0] == "observations" else steps
        if leaf.shape[:1] != (rows,):
            cause = f"'{show(path)}' has shape {leaf.shape}, but {steps} steps need {rows} rows"
            raise damaged(name, cause)
    terminated, truncated = (fields[x].reshape(steps, -1).astype(bool) for x in _FIELDS[3:])
    early = (terminated | truncated).all(1)[:-1]
    if early.any():
        raise damaged(name, f"it has {steps} steps, but ends after {early.argmax() + 1}")
    names = {"obs": "observations", "action": "actions", "reward": "rewards"}
    parts = {ours: fields[theirs] for ours, theirs in names.items()}
    headless = missing == "first" and not closed
    if infos:
        parts["info"] = _infos(name, data, infos, steps, closed or headless)
    if headless:  # Each observation is then the one that its row's action led to.
        parts = jax.tree.map(lambda x: x[1:], parts) | {"obs": parts["obs"]}
        steps = steps - 1
        closed = True

    def read(begin: int, end: int) -> Any:
        def rows(leaf: np.ndarray) -> np.ndarray:
            if end <= len(leaf):
                return leaf[begin:end].copy()  # A transform may work in place.
            return np.concatenate([leaf[begin:], np.zeros_like(leaf[:1])])

        return jax.tree.map(rows, parts)

    return SavedEpisode(steps, bool(terminated[-1].all()), closed, read)


def _as_array(value: Any) -> np.ndarray:
    return np.asarray(tensors.as_numpy(value))


def _infos(name: str, data: Any, wanted: bool | tuple[str, ...], steps: int, closed: bool) -> Any:
    """Returns an episode's infos, with a row for each of its observations."""
    infos = getattr(data, "infos", None)
    if not infos:
        raise ValueError(f"{name} has no infos. Leave out `infos`.")
    if isinstance(wanted, tuple):
        check_keys(f"`infos` of {name[0].lower()}{name[1:]}", infos, wanted)
        infos = {key: column(infos, key) for key in wanted}

    def align(keys: Any, value: Any) -> np.ndarray:
        leaf = _as_array(value)
        if leaf.shape[:1] not in ((steps,), (steps + 1,)):
            raise ValueError(
                f"{name} has {steps} steps, but its info '{show(path_of(keys))}' has shape "
                f"{leaf.shape}. Name the keys to load with infos=[...]."
            )
        if closed and len(leaf) == steps:  # The reset did not give this key.
            return np.concatenate([np.zeros_like(leaf[:1]), leaf])
        return leaf

    return jax.tree.map_with_path(align, infos, is_leaf=lambda x: isinstance(x, list))
