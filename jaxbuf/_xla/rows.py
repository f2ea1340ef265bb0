"""Gathers and scatters of whole rows, in the forms that compile best."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf._xla.arithmetic import iota
from jaxbuf._xla.order import after_reads, fence
from jaxbuf._xla.platforms import choose
from jaxbuf._xla.transforms import everywhere, vary

_CACHE_LINE = 64
_LARGE_ARRAY_BYTES = 1 << 22
_FEW_ELEMENTS = 1024
_SPLIT_BYTES = 1 << 19
"""The CPU compiler splits an operation that it thinks touches so many bytes."""


def take(array: Array, index: Array, column: int | None = None) -> Array:
    """Returns `array[index]` or `array[index, column]`. An index out of bounds gives any row."""
    if column is not None:
        return array.at[index, column].get(mode="clip", wrap_negative_indices=False)
    dimensions = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(index.ndim, index.ndim + array.ndim - 1)),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
    )
    return lax.gather(array, index[..., None], dimensions, (1, *array.shape[1:]), mode="clip")


def take_few(vector: Array, index: Array) -> Array:
    """Is `take` for some elements of a long vector, which a CPU then reads on one thread.

    XLA judges a gather by the size of the whole vector, and so splits even a tiny one over threads,
    which takes longer than the gather. It never splits an update in place. So the elements are
    written over a scratch array, which a conditional keeps from being fused away.
    """
    if not 1 < index.size <= _FEW_ELEMENTS or vector.nbytes < _SPLIT_BYTES:
        return take(vector, index)

    def on_one_thread() -> Array:
        flat = index.reshape(-1)
        scratch = vary(jnp.pad(flat, (0, 1)).astype(vector.dtype), like=(vector, index))
        always = everywhere(flat[0] | 1 != 0)  # The compiler cannot know that.
        zero = (~always).astype(np.int32)

        def overwritten() -> Array:
            found = take(vector, flat)
            return lax.dynamic_update_slice(scratch, found, [zero], allow_negative_indices=False)

        return lax.cond(always, overwritten, lambda: scratch)[:-1].reshape(index.shape)

    return choose(cpu=on_one_thread, accelerator=lambda: take(vector, index))


def take_runs(array: Array, first: Array, length: int) -> Array:
    """Returns `length` rows from each of `first` on, of a matrix of under 2^31 words.

    The CPU compiler fuses this flat form with what follows, where `take` makes a pass of its own.
    """
    width, dimensions = array.shape[1], lax.GatherDimensionNumbers((1,), (), (0,))
    starts = first[:, None] * width
    flat = lax.gather(array.reshape(-1), starts, dimensions, (length * width,), mode="clip")
    return flat.reshape(len(first), length, width)


def take_transposed(array: Array, index: Array) -> Array:
    """Returns `array[index].T` for a matrix and a vector, with no pass to transpose it."""
    dimensions = lax.GatherDimensionNumbers((0,), (0,), (0,))
    return lax.gather(array, index[:, None], dimensions, (1, array.shape[1]), mode="clip")


def prefetch(array: Array, index: Array) -> Array:
    """Returns `index`, once its rows of a matrix are in the CPU's cache.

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
        words, first = fence(touch, index.reshape(-1)[0])
        # The sign bit is always 0, but the compiler cannot know, and so cannot drop the pass.
        return index + (first >> 31) * words.reshape(-1)[0].astype(np.int32)

    return choose(cpu=touched, accelerator=lambda: index)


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
    """Writes `values` at the rows `index`, from `column` on, except where `mask` is false.

    Masked rows get distinct addresses out of bounds, which a scatter skips, so that the indices
    stay unique. With `unique=False` the result must not depend on the order of repeated ones.
    """
    # Left to insert this axis of 1 itself, the CPU compiler copies the values to do so.
    values = values.reshape(index.size, 1, *values.shape[index.ndim :])
    index = after_reads(index.reshape(-1))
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
