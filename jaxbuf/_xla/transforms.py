"""Keeps a buffer's programs working under the caller's own `jit`, `vmap` and `shard_map`."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def everywhere(predicate: Array) -> Array:
    """Returns `predicate`, or under `vmap` whether it holds in all lanes.

    A conditional with a batched predicate would become a select, which runs both sides.
    """
    return predicate


@everywhere.def_vmap
def _in_all_lanes(size: int, batched: Any, predicate: Array) -> tuple[Array, bool]:
    return everywhere(jnp.all(predicate, axis=0)), False


def tracing() -> bool:
    """Returns whether operations are being staged into a program instead of run."""
    return isinstance(lax.iota(np.int32, 1), jax.core.Tracer)


def manual_axes() -> frozenset[str]:
    """Returns the mesh axes of the enclosing `shard_map` or `pmap`."""
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def vary(tree: T, like: Any = None) -> T:
    """Under `shard_map`, marks `tree` as differing between devices wherever `like` does.

    Without `like` it differs along every axis. A loop needs its carry to keep one such type.
    """
    axes = manual_axes()
    if not axes:
        return tree
    if like is not None:
        axes = frozenset().union(*map(_varying, jax.tree.leaves(like)))
    return jax.tree.map(lambda leaf: _vary_over(leaf, axes), tree)


def switch(number: Array, branches: Sequence[Any], like: Any) -> Any:
    """Runs `lax.switch` over branches of which only some use `like`.

    Under `shard_map` all branches must return one type, so each result is made to vary as `like`
    does.
    """
    return lax.switch(number, [lambda branch=branch: vary(branch(), like) for branch in branches])


def zeros_of(like: jax.ShapeDtypeStruct) -> Array:
    """Returns zeros of exactly this type, including where it differs between devices."""
    axes = like.manual_axis_type.varying if like.manual_axis_type else frozenset()
    return _vary_over(jnp.zeros(like.shape, like.dtype), axes)


def _varying(leaf: Array) -> frozenset[str]:
    """Returns the mesh axes along which `leaf` is marked as differing between devices."""
    return jax.typeof(leaf).manual_axis_type.varying


def _vary_over(leaf: Array, axes: frozenset[str]) -> Array:
    missing = tuple(sorted(axes - _varying(leaf), key=str))
    return lax.pcast(leaf, missing, to="varying") if missing else leaf
