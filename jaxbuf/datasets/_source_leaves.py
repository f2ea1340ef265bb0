"""Wraps each leaf of a user's episode, so that its rows can be read by a slice."""

from typing import Any

import jax
import numpy as np

from jaxbuf._step import tensors
from jaxbuf._step.spec import LeafPath, is_key, is_numeric, path_of, show
from jaxbuf.datasets._damage import damaged, raise_if_machine_failed

_SCALARS = (int, float, complex, str, bytes, np.generic)


class SourceLeaf:
    """One leaf of an episode. An array in a file, as h5py's or zarr's, is read only on demand."""

    def __init__(self, episode: str, path: LeafPath, value: Any) -> None:
        self.path = path
        self.label = f"the leaf '{show(path)}'" if path else "an array"
        self._episode = episode
        self._key_dtype: Any = None
        """NumPy cannot hold random keys, so they are kept as their `key_data`."""
        if isinstance(value, jax.Array) and is_key(value.dtype):
            self._key_dtype = value.dtype
            self._array = jax.device_get(jax.random.key_data(value))
            self.shape: tuple[int, ...] = value.shape
        else:
            self._array = self._sliceable(value)
            self.shape = tuple(self._array.shape)

    @property
    def has_numbers(self) -> bool:
        dtype = self._array.dtype
        return is_numeric(dtype if dtype.isnative else dtype.newbyteorder("="))

    def detach(self) -> None:
        """Copies all rows into memory, so that their owner may change them or close their file."""
        self._array = self._copy(slice(None))

    def read(self, begin: int, end: int) -> Any:
        """Returns a copy of some rows. If `end` is past the last row, a closing row is added."""
        rows = self._copy(slice(begin, min(end, self.shape[0])))
        if end > self.shape[0]:
            # A transform that encodes text is not to be given a zero.
            filler = np.zeros_like(rows[-1:]) if self.has_numbers else rows[-1:]
            rows = np.concatenate([rows, filler])
        if self._key_dtype is None:
            return rows
        return jax.random.wrap_key_data(jax.device_put(rows), dtype=self._key_dtype)

    def refusal(self) -> TypeError:
        """Returns the error for a leaf that does not hold numbers."""
        values = self._copy(slice(1) if self.shape else ...)
        first = next(values.flat, None)
        if values.dtype.kind in "SUT" or isinstance(first, str | bytes):
            problem = "holds text"
            fix = "Leave it out, or encode it as integers"
        elif isinstance(first, np.ndarray | list):
            problem = "holds a separate array for each step"
            fix = "Pad them to one shape and stack them"
        else:
            problem = f"holds values of the type {type(first).__name__}"
            fix = "Leave it out, or convert it"
        how = ", in the source or with `transform`" if self.shape else " with a row for each step"
        return TypeError(
            f"{self._episode} has {self.label}, which {problem}, but a buffer stores only arrays "
            f"of numbers. {fix}{how}."
        )

    def _sliceable(self, value: Any) -> Any:
        """Returns `value` as a NumPy array, unless a slice of it already gives one."""
        if isinstance(value, jax.Array):
            return jax.device_get(value)
        has_dtype = isinstance(getattr(value, "dtype", None), np.dtype)
        if has_dtype and getattr(value, "shape", None) and hasattr(value, "__getitem__"):
            return value
        try:
            return np.asarray(tensors.as_numpy(value))
        except Exception as error:
            if isinstance(error, ValueError) and isinstance(value, list):
                raise ValueError(
                    f"{self._episode} has {self.label}, whose rows differ in shape. Pad them to "
                    "one shape."
                ) from error
            error.add_note(f"{self._episode} has {self.label}, which could not be converted.")
            raise

    def _copy(self, rows: Any) -> np.ndarray:
        try:
            return np.asarray(self._array[rows]).copy()
        except (OSError, RuntimeError) as error:  # These are what h5py and zarr's codecs raise.
            raise_if_machine_failed(self._episode, error)
            raise damaged(self._episode, f"{self.label} cannot be read ({error})") from error


def flatten(name: str, episode: Any) -> tuple[list[SourceLeaf], Any]:
    """Returns an episode's leaves and its pytree structure. `name` is what errors call it."""
    leaves, tree = jax.tree.flatten_with_path(_with_dicts(episode), is_leaf=_is_list_of_values)
    return [SourceLeaf(name, path_of(keys), value) for keys, value in leaves], tree


def is_group(value: Any) -> bool:
    """Returns whether `value` holds arrays under keys. zarr's groups do, and are no `Mapping`."""
    is_array = hasattr(value, "dtype") and hasattr(value, "__array__")  # A pandas Series has keys.
    return hasattr(value, "keys") and hasattr(value, "__getitem__") and not is_array


def _with_dicts(tree: Any) -> Any:
    """Returns `tree` with a dict for each group that JAX would take for a leaf."""

    def plain(node: Any) -> Any:
        if not is_group(node):
            return node
        keys = node.keys()
        return {key: _with_dicts(node[key]) for key in keys}

    return jax.tree.map(plain, tree, is_leaf=_is_list_of_values)


def _is_list_of_values(node: Any) -> bool:
    """Returns whether `node` is a list of numbers or strings, at any depth, and so one array."""
    if not isinstance(node, list):
        return False
    return not node or isinstance(node[0], _SCALARS) or _is_list_of_values(node[0])
