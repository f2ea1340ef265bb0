"""Presents what d3rlpy 2 dumps, which has arrays for each episode, as flat arrays.

A dump has `num_episodes`, and for episode i the keys `observations_i`, `actions_i`, `rewards_i`
and `terminated_i`. Part j of a tuple observation is `observations_i_j`.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxbuf.datasets._damage import damaged, raise_if_machine_failed

_WHAT = "The d3rlpy dump"
_COLUMNS = ("observations", "actions", "rewards")


def is_dump(arrays: Mapping[str, Any]) -> bool:
    return "columns" in arrays and "num_episodes" in arrays and "terminals" not in arrays


def flat_arrays(dump: Mapping[str, Any], extras: tuple[str, ...]) -> dict[str, Any]:
    """Returns the dump in D4RL's layout. Only the flags are read now, and the rest on demand."""
    with _reading():
        episodes = range(int(_find(dump, "num_episodes")[()]))
        if not episodes:
            raise damaged(_WHAT, "it has no episodes")
        lengths = [_length(dump, f"actions_{i}") for i in episodes]
        bounds = [0, *itertools.accumulate(lengths)]
        present = [key for key in extras if f"{key}_0" in dump or f"{key}_0_0" in dump]
        arrays = {key: _column(dump, key, bounds) for key in (*_COLUMNS, *present)}
        terminals = np.zeros(bounds[-1], bool)
        timeouts = np.zeros(bounds[-1], bool)
        for i in episodes:
            if lengths[i]:
                flags = terminals if _find(dump, f"terminated_{i}")[()] else timeouts
                flags[bounds[i + 1] - 1] = True
    return arrays | {"terminals": terminals, "timeouts": timeouts}


class _Joined:
    """Presents one key's arrays of all episodes as a single array, which can be sliced.

    It opens an episode's array only while it reads it.
    """

    def __init__(self, dump: Mapping[str, Any], key: str, suffix: str, bounds: list[int]) -> None:
        self._dump = dump
        self._names = [f"{key}_{i}{suffix}" for i in range(len(bounds) - 1)]
        self._bounds = bounds
        row_shape = _find(dump, self._names[0]).shape[1:]
        dtypes = set()
        for name, (begin, end) in zip(self._names, itertools.pairwise(bounds), strict=True):
            array = _find(dump, name)
            expected = (end - begin, *row_shape)
            if array.shape != expected:
                raise damaged(_WHAT, f"'{name}' has shape {array.shape}, and not {expected}")
            dtypes.add(array.dtype)
        self.shape = (bounds[-1], *row_shape)
        self.ndim = len(self.shape)
        self.dtype = np.result_type(*dtypes)

    def __getitem__(self, rows: slice) -> np.ndarray:
        first = bisect.bisect_right(self._bounds, rows.start) - 1
        parts = [np.empty((0, *self.shape[1:]), self.dtype)]
        with _reading():
            for i in range(first, bisect.bisect_left(self._bounds, rows.stop)):
                begin = self._bounds[i]
                within = slice(max(rows.start - begin, 0), rows.stop - begin)
                parts.append(_find(self._dump, self._names[i])[within])
        return np.concatenate(parts)


def _column(dump: Mapping[str, Any], key: str, bounds: list[int]) -> Any:
    """Returns a key's rows of all episodes: as one array, or as a tuple if it has parts."""
    parts: list[_Joined] = []
    while f"{key}_0_{len(parts)}" in dump:
        parts.append(_Joined(dump, key, f"_{len(parts)}", bounds))
    return tuple(parts) or _Joined(dump, key, "", bounds)


def _find(dump: Mapping[str, Any], name: str) -> Any:
    if name not in dump:
        raise damaged(_WHAT, f"it lacks '{name}'")
    value = dump[name]
    return value if hasattr(value, "shape") else np.asarray(value)


def _length(dump: Mapping[str, Any], name: str) -> int:
    shape = _find(dump, name).shape
    if not shape:
        raise damaged(_WHAT, f"'{name}' has no rows")
    return int(shape[0])


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Reports what h5py raises for a broken file as damage."""
    try:
        yield
    except (OSError, KeyError, RuntimeError) as error:
        raise_if_machine_failed(_WHAT, error)
        raise damaged(_WHAT, error) from error
