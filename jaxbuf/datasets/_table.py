"""Arrays of one length that are read from front to back in blocks, wherever they are stored."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxbuf import _xla
from jaxbuf._step import tensors
from jaxbuf._step.spec import path_of, show
from jaxbuf.datasets._damage import damaged, raise_if_machine_failed
from jaxbuf.datasets._episodes import RowReader
from jaxbuf.datasets._npz import Member

_BLOCK_ROWS = 1 << 16


def has(arrays: Mapping[str, Any], key: str) -> bool:
    """Returns whether `arrays` has `key`, or keys that go on from it with a slash."""
    return key in arrays or any(str(name).startswith(f"{key}/") for name in arrays)


def column(arrays: Mapping[str, Any], key: str) -> Any:
    """Returns the unread array at `key`, or the pytree of those in a group or under `key/`."""
    if key not in arrays:
        inner = [name[len(key) + 1 :] for name in arrays if str(name).startswith(f"{key}/")]
        return {x: column(arrays, f"{key}/{x}") for x in {x.split("/")[0] for x in inner}}

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: convert(value[name]) for name in value}
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        value = tensors.as_numpy(value)
        return value if isinstance(value, Member) or hasattr(value, "ndim") else np.asarray(value)

    return convert(arrays[key])


def key_names(argument: str, keys: Iterable[str]) -> tuple[str, ...]:
    """Checks an argument that is one key or several."""
    names = tuple(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else (keys,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"`{argument}` must be a list of keys; got {keys!r:.80}.")
    return tuple(map(str, names))


def check_keys(what: object, arrays: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Refuses `arrays` if it lacks one of `keys`."""
    if missing := [key for key in keys if not has(arrays, key)]:
        found = ", ".join(sorted(map(str, arrays))[:20]) or "none"
        raise ValueError(f"{what} lacks {', '.join(map(repr, missing))}. Its keys are: {found}.")


def count_rows(what: object, columns: Any) -> int:
    """Returns the length that all `columns` must share."""
    (first, leader), *others = jax.tree.leaves_with_path(columns)
    for keys, leaf in others:
        if not len(leaf.shape) or leaf.shape[:1] != leader.shape[:1]:
            cause = f"'{show(path_of(keys))}' has shape {leaf.shape}, but "
            raise damaged(what, f"{cause}'{show(path_of(first))}' has {leader.shape}")
    return int(leader.shape[0])


def scalars(rows: Any) -> Any:
    """Returns rewards or the like without the axis of size 1 that some writers give them."""
    if not isinstance(rows, np.ndarray):
        return jax.tree.map(scalars, rows)
    return rows[:, 0] if rows.shape[1:] == (1,) else rows


class BlockReader:
    """Reads rows from a pytree of arrays, and keeps one block of them in memory.

    A read must not begin at an earlier row than the one before. `what` names the data in errors.
    """

    def __init__(self, what: object, columns: Any, block_bytes: int) -> None:
        leaves, self._tree = jax.tree.flatten(columns)
        self._what = what
        self._columns = [_fork(x) for x in leaves]
        row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in leaves)
        self.rows = int(leaves[0].shape[0])
        self.block_rows = max(1, min(block_bytes // (row_bytes or 1), _BLOCK_ROWS))
        self._block: list[np.ndarray] = []
        self._begin = 0
        self._end = 0

    def read(self, begin: int, end: int) -> Any:
        """Returns a copy of some rows."""
        self._hold(begin, end)
        rows = slice(begin - self._begin, end - self._begin)
        return jax.tree.unflatten(self._tree, [x[rows].copy() for x in self._block])

    def section(self, begin: int, end: int) -> RowReader:
        """Returns a reader of some rows that stays valid while this table moves on."""
        fits = end - begin <= self.block_rows
        self._hold(begin, end if fits else begin + 1)
        other = copy.copy(self)
        other.rows = end
        if not fits:
            other._columns = [_fork(x) for x in self._columns]
        return lambda first, stop: other.read(begin + first, begin + stop)

    def _hold(self, begin: int, end: int) -> None:
        """Makes sure that the block in memory includes the rows `begin:end`."""
        assert begin >= self._begin
        if end <= self._end:
            return
        end = min(max(end, begin + self.block_rows), self.rows)
        try:
            block = [_on_host(x, slice(max(begin, self._end), end)) for x in self._columns]
        except OSError as error:  # This is what h5py raises.
            raise_if_machine_failed(self._what, error)
            raise damaged(self._what, error) from error
        if begin < self._end:
            kept = (x[begin - self._begin :] for x in self._block)
            block = [np.concatenate(pair) for pair in zip(kept, block, strict=True)]
        self._block = block
        self._begin = begin
        self._end = end


def _on_host(array: Any, rows: slice) -> np.ndarray:
    if isinstance(array, jax.Array):
        return jax.device_get(_xla.part(array, rows))
    return np.asarray(array[rows])


def _fork(array: Any) -> Any:
    """Returns `array`, with a read position of its own if it is one that keeps a position."""
    return array.fork() if isinstance(array, Member) else array
