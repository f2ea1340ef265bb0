"""Collects single steps in NumPy arrays, since a compiled call costs far more than a step's copy.

Nothing here decides what input is valid. A call is collected only if `Buffer.add` has accepted one
with the same structure, shapes and dtypes, and if its values survive their casts. Any other call
goes to `Buffer.add`, which raises its own errors.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbuf._step import inputs
from jaxbuf._step.spec import Spec, path_of

_MOST_STEPS = 256
_MOST_BYTES = 1 << 18
"""A write costs as much as a full stage, so this bounds the waste when few steps wait."""
_MOST_FORMS = 32

AddCall = tuple[Any, Any, Any, Any, Any, Any]
"""The arguments of an add: the step, `terminated`, `truncated`, `final`, `mask` and `priority`."""


class _Columns(NamedTuple):
    """One array per leaf, with a leading axis of steps, for the calls of one structure."""

    tree: Any
    arrays: list[np.ndarray]


class _Form(NamedTuple):
    """How to collect calls of one structure, shapes and dtypes."""

    columns: _Columns
    narrowed: list[int]
    """The leaves whose cast can change a value."""
    doubtful: list[int]
    """The leaves whose dtype is accepted only for values that convert exactly."""


class StepStage:
    """The steps that wait to be written. All of them came in calls of one structure."""

    def __init__(self, spec: Spec, streams: tuple[int, ...]) -> None:
        self.count = 0
        self._spec, self._streams = spec, streams
        size = math.prod(streams) * sum(leaf.nbytes for leaf in spec.leaves)
        self._length = min(_MOST_STEPS, _MOST_BYTES // (size or 1))
        self._current: _Columns | None = None
        self._columns: dict[Any, _Columns] = {}
        self._forms: dict[Any, _Form] = {}

    def collect(self, call: AddCall) -> bool:
        """Stages a call, or returns False if `learn` saw none like it or a flush is due first."""
        leaves, tree = jax.tree_util.tree_flatten(call)
        form, row = self._forms.get(_signature(leaves, tree)), self.count
        if form is None or (row and (row == self._length or form.columns is not self._current)):
            return False
        arrays = form.columns.arrays
        for i in form.doubtful:
            if inputs.exactly(np.asarray(leaves[i]), arrays[i].dtype) is None:
                return False
        try:
            for array, leaf in zip(arrays, leaves):  # noqa: B905 (`strict` costs as much as a leaf)
                array[row] = leaf
        except (OverflowError, ValueError):
            return False
        for i in form.narrowed:
            stored, leaf = arrays[i], leaves[i]
            same = stored.item(row) == leaf if stored.ndim == 1 else (stored[row] == leaf).all()
            if not same:
                return False
        self._current, self.count = form.columns, row + 1
        return True

    def learn(self, call: AddCall) -> None:
        """Collects calls like this one from now on. `Buffer.add` must have accepted it."""
        leaves, tree = jax.tree_util.tree_flatten(call)
        step, terminated, truncated, final, mask, priority = call
        if (
            self._length < 2
            or len(self._forms) >= _MOST_FORMS
            or not all(isinstance(x, np.ndarray | np.generic | int | float) for x in leaves)
            or any(isinstance(x, list | tuple) for x in (terminated, truncated, mask, priority))
        ):
            return
        if tree not in self._columns:
            by_path = {leaf.path: leaf for leaf in self._spec.leaves}
            if any(path_of(keys) not in by_path for keys, _ in jax.tree.leaves_with_path(step)):
                return  # A mapping that was registered with JAX without its keys.
            shape = (self._length, *self._streams)

            def column(keys: Any, _: Any) -> np.ndarray:
                leaf = by_path[path_of(keys)]
                return np.zeros(shape + leaf.shape, leaf.dtype)

            step, final = (jax.tree.map_with_path(column, x) for x in (step, final))
            terminated, truncated, mask = jax.tree.map(
                lambda _: np.zeros(shape, bool), (terminated, truncated, mask)
            )
            priority = None if priority is None else np.zeros(shape, np.float32)
            arrays = jax.tree.leaves((step, terminated, truncated, final, mask, priority))
            self._columns[tree] = _Columns(tree, arrays)
        columns = self._columns[tree]
        narrowed = [
            i
            for i, (array, leaf) in enumerate(zip(columns.arrays, leaves, strict=True))
            if not jax.dtypes.issubdtype(array.dtype, np.inexact)
            and not np.can_cast(np.asarray(leaf).dtype, array.dtype)
        ]
        doubtful = [i for i, leaf in enumerate(leaves) if _doubtful(leaf, columns.arrays[i].dtype)]
        self._forms[_signature(leaves, tree)] = _Form(columns, narrowed, doubtful)

    def waiting(self) -> AddCall:
        """Returns the staged steps as arguments of `add` if there is one, else of `extend`."""
        assert self._current is not None
        tree, arrays = self._current
        if self.count == 1:
            return tree.unflatten([array[0] for array in arrays])
        step, terminated, truncated, final, mask, priority = tree.unflatten(arrays)
        filled = np.zeros((self._length, *self._streams), bool)
        filled[: self.count] = True if mask is None else mask[: self.count]
        return step, terminated, truncated, final, filled, priority


def _doubtful(leaf: Any, dtype: np.dtype) -> bool:
    source = jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype.newbyteorder("="))
    weak = not isinstance(leaf, np.ndarray | np.generic)
    return dtype != np.bool_ and not inputs.fits(source, dtype, weak)  # Flags are `narrowed`.


def _signature(leaves: list[Any], tree: Any) -> tuple[Any, ...]:
    return tree, *[(x.dtype, x.shape) if isinstance(x, np.ndarray) else type(x) for x in leaves]
