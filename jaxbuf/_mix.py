"""Interleaves the rows of several batches."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxbuf import _xla
from jaxbuf._batch import Batch, Index
from jaxbuf._step.spec import path_of, show


@_xla.explicit_transfers
def mix(trees: Sequence[Any]) -> Any:
    """Interleaves several batches, so that their proportions are the same all along the result.

    Let `g` be the greatest common divisor of the batch sizes. The result consists of `g`
    consecutive groups, and each group holds a `g`-th of every batch. So if you mix equal offline
    and online batches and cut the result into minibatches, each minibatch is half offline and half
    online, as RLPD needs (Ball et al. 2023). It also works inside `jit`.

    Args:
        trees: A list with one pytree from each buffer, such as `batch.data` or
            `(batch.data, batch.mask)`. The pytrees must agree in structure, in dtypes, and in all
            axes but the first.

    Returns:
        One pytree of the same structure. Its first axis has the rows of all the inputs.

    Raises:
        TypeError: `trees` is not a non-empty list, or it contains a `Batch` or an `Index`. An index
            belongs to one buffer, so it cannot be mixed.
        ValueError: The pytrees do not agree.

    Examples:
        >>> jaxbuf.mix([jnp.array([1, 2, 3, 4]), jnp.array([10, 20])]).tolist()
        [1, 2, 10, 3, 4, 20]
    """
    if not isinstance(trees, list | tuple) or hasattr(trees, "_fields") or not trees:
        came = "an empty one" if isinstance(trees, list) else type(trees).__name__
        raise TypeError(f"mix takes a list of pytrees, as in mix([a.data, b.data]); got {came}.")
    if any(map(_has_index, jax.tree.leaves(trees, is_leaf=_has_index))):
        raise TypeError(
            "mix refuses a Batch and its index, which belongs to one buffer. Mix the fields that "
            "you train on, as in mix([(a.data, a.mask), (b.data, b.mask)])."
        )
    arrays = [jax.tree.map(jnp.asarray, tree) for tree in trees]
    counts = [_rows(number, tree, arrays[0]) for number, tree in enumerate(arrays)]
    groups = math.gcd(*counts) or 1

    def interleave(*leaves: jax.Array) -> jax.Array:
        parts = [x.reshape(groups, len(x) // groups, *x.shape[1:]) for x in leaves]
        return jnp.concatenate(parts, axis=1).reshape(sum(counts), *leaves[0].shape[1:])

    return jax.tree.map(interleave, *arrays)


def _has_index(node: Any) -> bool:
    return isinstance(node, Batch | Index)


def _rows(number: int, tree: Any, first: Any) -> int:
    """Checks that `tree` can be mixed with `first`, and returns its number of rows."""
    leaves = jax.tree.leaves_with_path(tree)
    structure: Any = jax.tree.structure(tree)
    if structure != jax.tree.structure(first):
        raise ValueError(
            f"mix needs trees of one structure, but tree {number} is {structure} and tree 0 is "
            f"{jax.tree.structure(first)}."
        )
    rows = leaves[0][1].shape[:1] if leaves else (0,)
    for (keys, leaf), like in zip(leaves, jax.tree.leaves(first), strict=True):
        name = f"Leaf '{show(path_of(keys))}' of tree {number}"
        if not leaf.ndim or leaf.shape[:1] != rows:
            raise ValueError(
                f"{name} has shape {leaf.shape}, but mix needs one leading axis of rows that all "
                "leaves of a tree share."
            )
        if (leaf.shape[1:], leaf.dtype) != (like.shape[1:], like.dtype):
            raise ValueError(
                f"{name} has rows of {leaf.dtype}{list(leaf.shape[1:])}, but tree 0 has "
                f"{like.dtype}{list(like.shape[1:])}. Give all buffers the same example and view."
            )
    return rows[0]
