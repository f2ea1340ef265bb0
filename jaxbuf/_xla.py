"""Array primitives, and the workarounds that keep XLA from copying or recomputing.

XLA updates an array in place only if it can prove that every read of the old value comes first.
It cannot when the write does not depend on the read, and then it copies the whole ring. So every
read of a large array goes through `fence`, whose `done` value (always 0) the caller adds to the
cursors from which all later writes take their addresses. `tests/test_no_copy.py` holds this.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")
_CACHE_LINE = 64
_LARGE_ARRAY_BYTES = 1 << 22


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
    return isinstance(iota(1), jax.core.Tracer)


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


def iota(size: int) -> Array:
    """`0 .. size - 1` as int32, whether or not x64 is on."""
    return lax.iota(np.int32, size)


def total(values: Array, axis: int | None = None) -> Array:
    """A sum as int32, whether or not x64 is on."""
    return jnp.sum(values.astype(np.int32), axis=axis, dtype=np.int32)


def reduce_together(*pairs: tuple[Callable[[Array, Array], Array], Array]) -> tuple[Array, ...]:
    """Each vector reduced by its function, from 0, as one operation instead of two or more each."""
    functions, vectors = zip(*pairs, strict=True)
    return lax.reduce(
        vectors,
        tuple(np.zeros((), x.dtype) for x in vectors),
        lambda xs, ys: tuple(f(x, y) for f, x, y in zip(functions, xs, ys, strict=True)),
        (0,),
    )


def sum_before(values: Array) -> Array:
    """For each position on axis 0, the int32 sum of the earlier ones."""
    values = values.astype(np.int32)
    return jnp.zeros_like(values) if len(values) == 1 else lax.cumsum(values) - values


def quotient(values: Array, divisor: Array | int) -> Array:
    """`values // divisor` for non-negative values, without the sign fix-ups of `//`."""
    if isinstance(divisor, int) and divisor == 1:
        return values
    return lax.div(values, jnp.asarray(divisor, values.dtype))


def where_rows(mask: Array, values: Array) -> Array:
    """`values`, with zeros where `mask`, which covers its leading axes, is false."""
    wide = lax.broadcast_in_dim(mask, values.shape, tuple(range(mask.ndim)))
    return lax.select(wide, values, jnp.zeros_like(values))


def take(array: Array, index: Array, column: int | None = None) -> Array:
    """`array[index]` or `array[index, column]`. An index out of bounds gives some other row."""
    if column is not None:
        return array.at[index, column].get(mode="clip", wrap_negative_indices=False)
    dimensions = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(index.ndim, index.ndim + array.ndim - 1)),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
    )
    return lax.gather(array, index[..., None], dimensions, (1, *array.shape[1:]), mode="clip")


def take_transposed(array: Array, index: Array) -> Array:
    """`array[index].T` for a matrix and a vector, with no pass to transpose it."""
    dimensions = lax.GatherDimensionNumbers((0,), (0,), (0,))
    return lax.gather(array, index[:, None], dimensions, (1, array.shape[1]), mode="clip")


def prefetch(array: Array, index: Array) -> Array:
    """`index`, once its rows of a matrix are in the CPU's cache.

    From JAX 0.12 on, the CPU compiler copies a short row word by word, so that few cache misses
    overlap. A first pass that reads one word per cache line overlaps many, and halves the time.
    """
    width, line = array.shape[1], _CACHE_LINE // array.dtype.itemsize
    short = 4 < width <= 4 * line and jax.__version_info__ >= (0, 12)
    if not short or not index.size or array.nbytes < _LARGE_ARRAY_BYTES:
        return index

    def touch() -> Array:
        columns = sorted({*range(0, width, line), width - 1})
        return functools.reduce(lax.max, (take(array, index, x) for x in columns))

    def touched() -> Array:
        words, done = fence(touch, index)
        # Always 0, but the compiler cannot know, and so cannot drop the pass.
        return index + done * words.reshape(-1)[0].astype(np.int32)

    return lax.platform_dependent(cpu=touched, default=lambda: index)


def put(
    array: Array,
    index: Array,
    values: Array,
    mask: Array | None = None,
    *,
    column: int = 0,
    unique: bool = True,
    scatter: Callable[..., Array] = lax.scatter,
) -> Array:
    """`array` with `values` at the rows `index`, from `column` on, except where `mask` is false.

    Masked rows get distinct addresses out of bounds, which a scatter skips, so that the indices
    stay unique. With `unique=False` the result must not depend on the order of repeated ones.
    """
    # Left to insert this axis of 1 itself, the CPU compiler copies the values to do so.
    values = values.reshape(index.size, 1, *values.shape[index.ndim :])
    index = index.reshape(-1)
    if mask is not None:
        index = jnp.where(mask.reshape(-1), index, -1 - iota(len(index)))
    if len(index) == 1:
        # On jaxlib 0.11.1 a scatter of one index in a CPU loop costs as much as the whole array.
        index = jnp.concatenate([index, jnp.full(1, -2, np.int32)])
        values = jnp.concatenate([values, values])
    starts = jnp.stack([index, jnp.full_like(index, column)], 1) if column else index[:, None]
    dimensions = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(1, array.ndim + 1)),
        inserted_window_dims=(),
        scatter_dims_to_operand_dims=(0, 1) if column else (0,),
    )
    return scatter(array, starts, values, dimensions, unique_indices=unique, mode="drop")
