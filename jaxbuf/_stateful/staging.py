"""Collects single steps in NumPy arrays, since a compiled call costs far more than a step's copy.

Nothing here decides what input is valid. A call is collected only if `Buffer.add` has accepted one
with the same structure, shapes and dtypes, and if its values survive their casts. Any other call
goes to `Buffer.add`, which raises its own errors.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.tree_util import tree_flatten

from jaxbuf._runtime.adding import AddArguments, Streams
from jaxbuf._step import inputs, tensors
from jaxbuf._step.spec import Leaf, Spec, path_of

_MOST_STEPS = 256
_MOST_BYTES = 1 << 18
"""A write costs as much as a full stage, so this bounds the waste when few steps wait."""
_MOST_FORMS = 32
_HOST_TYPES = (np.ndarray, np.generic, int, float)


class _Columns(NamedTuple):
    """One array per leaf, with a leading axis of steps, for the calls of one structure."""

    tree: Any
    arrays: list[np.ndarray]
    by_stream: bool
    has_final: bool


class _Form(NamedTuple):
    """How to collect calls of one structure, shapes and dtypes."""

    signature: tuple[Any, ...]
    columns: _Columns
    targets: list[np.ndarray]
    """The arrays of `columns`, viewed with a last axis of size 1 where the call's leaf has one."""
    narrowed: list[int]
    """The leaves whose cast can change a value."""
    doubtful: list[int]
    """The leaves whose dtype is accepted only for values that convert exactly."""


class Packing(NamedTuple):
    """Says how staged steps lie in one array of bytes, which takes one transfer instead of many."""

    tree: Any
    arrays: tuple[tuple[tuple[int, ...], np.dtype], ...]
    """The shape and dtype of each leaf of `tree`, and perhaps of a mask of the steps that exist."""

    def unpack(self, packed: Array) -> AddArguments:
        """Returns the steps, with a time axis."""
        arrays = []
        for shape, dtype in self.arrays:
            leaf = Leaf((), shape, dtype)
            own = packed[: leaf.nbytes]
            packed = packed[leaf.nbytes :]
            if leaf.word.itemsize > 1:
                own = lax.bitcast_convert_type(own.reshape(-1, leaf.word.itemsize), leaf.word)
            arrays.append(leaf.decode(own))
        staged: AddArguments = self.tree.unflatten(arrays[: self.tree.num_leaves])
        return _only(staged, arrays[-1]) if len(arrays) > self.tree.num_leaves else staged


class StepStage:
    """The steps that wait to be written. All of them came in calls of one structure.

    Calls that name a `stream`, or a range of them, fill those columns alone. So the calls of
    several actors share rows.
    """

    def __init__(self, spec: Spec, streams: tuple[int, ...]) -> None:
        self.count = 0
        self._counts: dict[int | range, int] = {}
        """The steps of each stream or range that the calls have named. No two overlap."""
        self._named: set[int] = set()
        self._spec = spec
        self._streams = streams
        size = math.prod(streams) * spec.nbytes
        self._length = min(_MOST_STEPS, _MOST_BYTES // (size or 1))
        self._current: _Columns | None = None
        self._columns: dict[Any, _Columns] = {}
        self._forms: dict[Any, _Form] = {}
        self._last_form: _Form | None = None
        """Most calls are like the last one, and comparing a signature is faster than hashing it."""
        self._has_seen_tensors = False

    def collect(self, given: AddArguments, stream: Streams) -> bool:
        """Stages a call, or returns False if `learn` saw none like it or a flush is due first."""
        leaves, tree = tree_flatten(given)
        signature = _signature(leaves, tree, stream)
        form = self._last_form
        if form is None or form.signature != signature:
            form = self._forms.get(signature)
            if form is None:
                if not self._has_seen_tensors:
                    return False
                return self._collect_tensors(leaves, tree, stream)
            self._last_form = form
        _, columns, arrays, narrowed, doubtful = form
        if self.count and columns is not self._current:
            return False
        row = self.count if stream is None else self._counts.get(stream, 0)
        if row == self._length:
            return False
        place: Any = row
        if stream is not None:
            if not row and not self._named.isdisjoint(_numbers(stream)):
                return False
            place = (row, _columns_of(stream))
        for i in doubtful:
            if inputs.exactly(np.asarray(leaves[i]), arrays[i].dtype) is None:
                return False
        try:
            for array, leaf in zip(arrays, leaves):  # noqa: B905 (`strict` costs as much as a leaf)
                array[place] = leaf
        except (OverflowError, ValueError):
            return False
        for i in narrowed:
            stored = arrays[i]
            is_scalar = stored.ndim == (2 if type(stream) is int else 1)
            same = (
                stored.item(place) == leaves[i] if is_scalar else (stored[place] == leaves[i]).all()
            )
            if not same:
                return False
        self._current = columns
        if row == self.count:
            self.count = row + 1
        if stream is not None:
            if not row:
                self._named.update(_numbers(stream))
            self._counts[stream] = row + 1
        return True

    def _collect_tensors(self, leaves: list[Any], tree: Any, stream: Streams) -> bool:
        """Stages a call that has PyTorch's tensors, as one with NumPy arrays in their place."""
        if not any(map(tensors.is_tensor, leaves)):
            return False
        return self.collect(tree.unflatten(map(tensors.as_numpy, leaves)), stream)

    def clear(self) -> None:
        self.count = 0
        self._counts = {}
        self._named = set()

    def forget_calls(self) -> None:
        """Collects no more calls, until `learn` has seen them again."""
        self._forms.clear()
        self._last_form = None

    def learn(self, given: AddArguments, stream: Streams) -> None:
        """Collects calls like this one from now on. `Buffer.add` must have accepted it."""
        leaves, tree = tree_flatten(given)
        per_stream = (given.terminated, given.truncated, given.mask, given.priority)
        if (
            self._length < 2
            or (stream is not None and not self._streams)
            or len(self._forms) >= _MOST_FORMS
            or not all(map(_is_on_host, leaves))
            or any(isinstance(x, list | tuple) for x in per_stream)
        ):
            return
        if any(map(tensors.is_tensor, leaves)):
            self._has_seen_tensors = True
            leaves = [tensors.as_numpy(leaf) for leaf in leaves]
        by_stream = stream is not None
        if (tree, by_stream) not in self._columns:
            arrays = self._empty_arrays(given)
            if arrays is None:
                return
            self._columns[tree, by_stream] = _Columns(
                tree, arrays, by_stream, given.final is not None
            )
        columns = self._columns[tree, by_stream]
        place_axes = 2 if isinstance(stream, int) else 1
        targets = [
            array[..., None] if np.ndim(leaf) > array.ndim - place_axes else array
            for array, leaf in zip(columns.arrays, leaves, strict=True)
        ]
        narrowed = [
            i
            for i, (array, leaf) in enumerate(zip(columns.arrays, leaves, strict=True))
            if not jax.dtypes.issubdtype(array.dtype, np.inexact)
            and not np.can_cast(np.asarray(leaf).dtype, array.dtype)
        ]
        doubtful = [i for i, leaf in enumerate(leaves) if _doubtful(leaf, columns.arrays[i].dtype)]
        signature = _signature(leaves, tree, stream)
        self._forms[signature] = _Form(signature, columns, targets, narrowed, doubtful)

    def _empty_arrays(self, given: AddArguments) -> list[np.ndarray] | None:
        """Returns an array for each leaf of `given`, or None if the leaves cannot be told apart."""
        by_path = {leaf.path: leaf for leaf in self._spec.leaves}
        if any(path_of(keys) not in by_path for keys, _ in jax.tree.leaves_with_path(given.steps)):
            return None  # A mapping that was registered with JAX without its keys.
        leading = (self._length, *self._streams)

        def for_leaf(keys: Any, _: Any) -> np.ndarray:
            leaf = by_path[path_of(keys)]
            return np.zeros(leading + leaf.shape, leaf.dtype)

        def if_given(value: Any, dtype: type) -> np.ndarray | None:
            return None if value is None else np.zeros(leading, dtype)

        empty = AddArguments(
            steps=jax.tree.map_with_path(for_leaf, given.steps),
            terminated=if_given(given.terminated, bool),
            truncated=if_given(given.truncated, bool),
            final=jax.tree.map_with_path(for_leaf, given.final),
            mask=if_given(given.mask, bool),
            priority=if_given(given.priority, np.float32),
        )
        return jax.tree.leaves(empty)

    def waiting(self) -> tuple[AddArguments, bool]:
        """Returns the staged steps for all streams, and whether they have a time axis."""
        assert self._current is not None
        tree, arrays, by_stream, _ = self._current
        if self.count == 1 and not by_stream:
            return tree.unflatten([array[0] for array in arrays]), False
        staged = _only(tree.unflatten(arrays), self._filled(self._length))
        if self.count == 1:
            return jax.tree.map(lambda x: x[0], staged), False
        return staged, True

    def packed(self) -> tuple[Packing, np.ndarray]:
        """Copies the staged steps into one array. Their number is padded to a power of 2."""
        assert self._current is not None
        tree, arrays, by_stream, _ = self._current
        length = min(1 << (self.count - 1).bit_length(), self._length)
        arrays = [array[:length] for array in arrays]
        if by_stream or length > self.count:
            arrays.append(self._filled(length))
        packing = Packing(tree, tuple([(array.shape, array.dtype) for array in arrays]))
        return packing, np.frombuffer(b"".join([array.tobytes() for array in arrays]), np.uint8)

    @property
    def has_final(self) -> bool:
        """Whether the staged steps came with `final`."""
        return self._current is not None and self._current.has_final

    def _filled(self, length: int) -> np.ndarray:
        """Returns which of the first `length` rows of each stream hold a step."""
        assert self._current is not None
        filled = np.zeros((length, *self._streams), bool)
        filled[: self.count] = not self._current.by_stream
        for stream, count in self._counts.items():
            filled[:count, _columns_of(stream)] = True
        return filled


def _numbers(stream: int | range) -> range:
    return range(stream, stream + 1) if isinstance(stream, int) else stream


def _columns_of(stream: int | range) -> int | slice:
    return stream if isinstance(stream, int) else slice(stream.start, stream.stop, stream.step)


def _only(staged: AddArguments, filled: Any) -> AddArguments:
    """Masks the rows that hold no step."""
    return staged._replace(mask=filled if staged.mask is None else filled & staged.mask)


def _is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, _HOST_TYPES) or tensors.is_tensor(leaf)


def _doubtful(leaf: Any, dtype: np.dtype) -> bool:
    source = jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype.newbyteorder("="))
    weak = not isinstance(leaf, np.ndarray | np.generic)
    return dtype != np.bool_ and not inputs.fits(source, dtype, weak)  # Flags are `narrowed`.


def _signature(leaves: list[Any], tree: Any, stream: Streams) -> tuple[Any, ...]:
    kinds = [(x.dtype, x.shape) if isinstance(x, np.ndarray) else type(x) for x in leaves]
    return tree, len(stream) if type(stream) is range else type(stream), *kinds
