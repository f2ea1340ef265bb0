"""Keeps XLA from copying the ring or computing a draw twice.

XLA updates an array in place only if it can prove that every read of the old value comes first.
It cannot when the write does not depend on the read, and then it copies the whole ring. So every
read of a large array goes through `fence`, whose `done` value (always 0) the caller adds to the
cursors from which all later writes take their addresses. `tests/test_no_copy.py` holds this.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")


def fence(compute: Callable[[], T], after: Array) -> tuple[T, Array]:
    """Returns `compute()`, evaluated exactly once, and an int32 zero that depends on it.

    `after` is any array of non-negative integers that is unknown at compile time.
    """
    once = jax.jit(compute)  # Both platforms' branches share one trace.

    def conditional() -> tuple[T, Array]:
        # The CPU compiler drops barriers before it fuses and places copies, but it must keep a
        # conditional whose predicate it cannot know.
        def never() -> tuple[T, Array]:
            return jax.tree.map(_zeros, once.eval_shape()), jnp.int32(1)

        always = everywhere(after.reshape(-1)[0] >= 0)
        return alike(lax.cond(always, lambda: (once(), jnp.int32(0)), never))

    def barrier() -> tuple[T, Array]:
        return alike(lax.optimization_barrier((once(), jnp.int32(0))))

    def alike(results: tuple[T, Array]) -> tuple[T, Array]:
        return vary(results, like=(results, after))  # Both platforms must give one type.

    return lax.platform_dependent(cpu=conditional, default=barrier)


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    return _vary_over(
        jnp.zeros(like.shape, like.dtype),
        like.manual_axis_type.varying if like.manual_axis_type else frozenset(),
    )


@jax.custom_batching.custom_vmap
def everywhere(predicate: Array) -> Array:
    """`predicate`, or under `vmap` whether it holds in all lanes.

    A conditional with a batched predicate becomes a select, which runs both sides and orders
    nothing.
    """
    return predicate


@everywhere.def_vmap
def _in_all_lanes(size: int, batched: Any, predicate: Array) -> tuple[Array, bool]:
    return everywhere(jnp.all(predicate)), False


def tracing() -> bool:
    """Whether operations are being staged into a program instead of run."""
    return isinstance(lax.iota(np.int32, 1), jax.core.Tracer)


def manual_axes() -> frozenset[str]:
    """The mesh axes of the enclosing `shard_map` or `pmap`."""
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def vary(tree: T, like: Any = None) -> T:
    """Under `shard_map`, marks `tree` as differing between devices wherever `like` does.

    Without `like` that is along every axis. Loops need their carry to keep one such type.
    """
    axes = manual_axes()
    if not axes:
        return tree
    if like is not None:
        axes = frozenset().union(*(_varying(leaf) for leaf in jax.tree.leaves(like)))
    return jax.tree.map(lambda leaf: _vary_over(leaf, axes), tree)


def _varying(leaf: Array) -> frozenset[str]:
    return jax.typeof(leaf).manual_axis_type.varying


def _vary_over(leaf: Array, axes: frozenset[str]) -> Array:
    missing = tuple(sorted(axes - _varying(leaf), key=str))
    return lax.pcast(leaf, missing, to="varying") if missing else leaf
