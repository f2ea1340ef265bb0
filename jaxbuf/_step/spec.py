"""What one step is: its structure, and each leaf's path, shape and dtype."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf._step import advice, tensors

Step: TypeAlias = chex.ArrayTree | Any
"""A step, or several. `chex.ArrayTree` alone would exclude Python scalars and users' classes."""
LeafPath = tuple[str, ...]
Leaves = Mapping[int, Array]
"""Some leaves of a step or of many, by their position in `Spec.leaves`."""


def path_of(keys: Any) -> LeafPath:
    """Converts a JAX key path to strings, so a dict key and an attribute of one name are equal."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def show(path: LeafPath) -> str:
    """Formats a path for errors, tables and files."""
    return "/".join(path) or "step"


def as_dicts(tree: Any, all_kinds: bool = False) -> Any:
    """Returns `tree` with a dict for each mapping that JAX would take for a leaf.

    With `all_kinds` every mapping becomes a dict with string keys, so that only its keys count.
    """

    def plain(node: Any) -> Any:
        if not isinstance(node, Mapping):
            return node
        return {str(k) if all_kinds else k: as_dicts(x, all_kinds) for k, x in node.items()}

    if not all_kinds and not any(isinstance(leaf, Mapping) for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(plain, tree, is_leaf=lambda node: all_kinds and isinstance(node, Mapping))


def x64() -> bool:
    """Returns whether JAX's 64-bit mode is on."""
    return jax.dtypes.canonicalize_dtype(np.int64) == np.int64


def is_key(dtype: Any) -> bool:
    """Returns whether `dtype` is that of a typed PRNG key."""
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


@functools.cache
def is_numeric(dtype: np.dtype) -> bool:
    """Returns whether `dtype` holds bools or numbers. As in JAX, durations are not numbers."""
    return dtype == np.bool_ or (jnp.issubdtype(dtype, jnp.number) and dtype.kind != "m")


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Describes one array of a step.

    Storages hold a leaf as *words*: flat unsigned integers with the same bits. So they need no
    special case for any dtype, and XLA never widens a bfloat16 ring to scatter into it. No word has
    more than 32 bits, because a callback's thread does not see `with jax.enable_x64()` and would
    cut a longer one.
    """

    path: LeafPath
    shape: tuple[int, ...]
    dtype: Any

    @property
    def word(self) -> np.dtype:
        """The dtype of the leaf's words."""
        return np.dtype(f"u{min(self.dtype.itemsize, 4)}")

    @property
    def words(self) -> int:
        """The number of words in one step's value."""
        return self.nbytes // self.word.itemsize

    @property
    def nbytes(self) -> int:
        """The size in bytes. An element that is narrower than a byte still takes one byte."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def plain(self) -> bool:
        """Whether each element is one word, bit for bit."""
        return not is_key(self.dtype) and self.dtype.kind in "iuf" and self.dtype.itemsize <= 4

    def encode(self, value: Array) -> Array:
        """Converts `[N, *shape]` values to `[N, words]` words."""
        if is_key(self.dtype):
            value = jax.random.key_data(value)
        elif self.dtype.kind == "c":
            value = lax.bitcast_convert_type(jnp.stack([value.real, value.imag], -1), self.word)
        elif self.dtype != bool:
            value = lax.bitcast_convert_type(value, self._bits)
        return value.astype(self.word).reshape(len(value), self.words)

    def decode(self, words: Array) -> Array:
        """Converts `[..., words]` words back to `[..., *shape]` values."""
        shape = (*words.shape[:-1], *self.shape)
        if is_key(self.dtype):
            data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, self.dtype))
            return jax.random.wrap_key_data(words.reshape(data.shape), dtype=self.dtype)
        if self.dtype.kind == "c":
            parts = self._from_bits(words, (*shape, 2), jnp.finfo(self.dtype).dtype)
            return lax.complex(parts[..., 0], parts[..., 1])
        if self.dtype == bool:
            return words.reshape(shape) != 0
        return self._from_bits(words, shape, self.dtype)

    def _from_bits(self, words: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        words = words.reshape((*shape, 2) if dtype.itemsize == 8 else shape)
        return lax.bitcast_convert_type(words.astype(self._bits), dtype)

    @property
    def _bits(self) -> np.dtype:
        """The unsigned dtype that is as wide as one element, up to 32 bits."""
        return jnp.dtype(f"uint{min(jax.dtypes.itemsize_bits(self.dtype), 32)}")

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclasses.dataclass(frozen=True)
class Spec:
    """Describes one step by its pytree structure and its leaves, in JAX's order of flattening."""

    tree: Any
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, example: Any) -> "Spec":
        """Returns the spec of one step of arrays, Python scalars or `ShapeDtypeStruct`s."""
        example = as_dicts(example)
        _warn_of_lists(example)
        flat, tree = jax.tree.flatten_with_path(example)
        if not flat:
            raise ValueError(
                f"The example has no leaves: {example!r}. Give one step, such as "
                "{'obs': jnp.zeros(4), 'reward': 0.0}."
            )
        return cls(tree, tuple(_leaf(path_of(keys), value) for keys, value in flat))

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)

    def find(self, path: LeafPath, argument: str) -> tuple[int, ...]:
        """Returns the positions of the leaves at or under `path`. An error names `argument`."""
        found = tuple(i for i, leaf in enumerate(self.leaves) if leaf.path[: len(path)] == path)
        if not found:
            raise ValueError(
                f"{argument} names '{show(path)}', which the example does not have. Its leaves "
                f"are: {self.names()}. Name a nested leaf by a tuple of keys."
            )
        return found

    def names(self) -> str:
        return ", ".join(show(leaf.path) for leaf in self.leaves)

    def positions(self) -> Any:
        """Returns a step in which each leaf is its own position in `leaves`."""
        return self.tree.unflatten(range(len(self.leaves)))

    def partial(self, values: Mapping[int, Any]) -> Any:
        """Returns a step with the `values` at their positions, and None for the other leaves."""
        return self.tree.unflatten(map(values.get, range(len(self.leaves))))

    def example(self) -> Any:
        """Returns a step of `ShapeDtypeStruct`s."""
        return self.tree.unflatten(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.leaves)


def _is_list_of_numbers(node: Any) -> bool:
    """Returns whether `node` is a list of scalars, or of such lists."""
    if not isinstance(node, list) or not node:
        return False
    return all(
        isinstance(x, int | float | complex | np.generic) or _is_list_of_numbers(x) for x in node
    )


def _warn_of_lists(example: Any) -> None:
    nodes = jax.tree.leaves_with_path(example, is_leaf=_is_list_of_numbers)
    names = [f"'{show(path_of(keys))}'" for keys, node in nodes if isinstance(node, list)]
    if names:
        advice.warn(
            f"The step has a Python list of numbers at {', '.join(names[:8])}. A list counts as "
            "structure, so each number becomes a leaf of its own, and a batch holds a list of "
            "arrays. Pass an array instead, as np.asarray(values); or a tuple, to keep them apart."
        )


def _leaf(path: LeafPath, value: Any) -> Leaf:
    """Describes one leaf of the example, with the dtype in which JAX will store it."""
    value = tensors.as_numpy(value)
    if isinstance(value, bool | int | float | complex):
        value = np.asarray(value)
    dtype = None if isinstance(value, type) else getattr(value, "dtype", None)
    try:
        if dtype is not None and is_key(dtype):
            return Leaf(path, tuple(value.shape), dtype)
        if isinstance(dtype, np.dtype) and is_numeric(dtype):
            native = dtype if dtype.isnative else dtype.newbyteorder("=")
            return Leaf(path, tuple(value.shape), np.dtype(jax.dtypes.canonicalize_dtype(native)))
    except TypeError:  # A dtype of another library.
        pass
    raise TypeError(
        f"The example's leaf '{show(path)}' is {type(value).__name__}"
        f"{'' if dtype is None else f' of {dtype}'}. A step holds only JAX or NumPy arrays of "
        "numbers, PyTorch's CPU tensors and Python scalars: convert it, or leave it out."
    )
