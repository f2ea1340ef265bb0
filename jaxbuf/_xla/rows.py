"""Gathers and scatters of rows, in the forms that compile best."""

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


def take(array: Array, address: Array, column: int | None = None) -> Array:
    """Returns `array[address]` or `array[address, column]`.

    An address that is out of bounds gives an arbitrary row.
    """
    if column is not None:
        return array.at[address, column].get(mode="clip", wrap_negative_indices=False)
    dimensions = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(address.ndim, address.ndim + array.ndim - 1)),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
    )
    return lax.gather(array, address[..., None], dimensions, (1, *array.shape[1:]), mode="clip")


def take_few(vector: Array, address: Array) -> Array:
    """Returns `vector[address]` for a few elements of a long vector, read on one CPU thread.

    XLA judges a gather by the size of the vector, and so splits even a tiny one over threads, which
    takes longer than the gather. It never splits an update in place. So the elements are written
    over a scratch array, inside a conditional that keeps XLA from fusing that array away.
    """
    if not 1 < address.size <= _FEW_ELEMENTS or vector.nbytes < _SPLIT_BYTES:
        return take(vector, address)

    def on_one_thread() -> Array:
        flat = address.reshape(-1)
        scratch = vary(jnp.pad(flat, (0, 1)).astype(vector.dtype), like=(vector, address))
        always = everywhere(flat[0] | 1 != 0)  # The compiler cannot know that.
        zero = (~always).astype(np.int32)

        def overwritten() -> Array:
            found = take(vector, flat)
            return lax.dynamic_update_slice(scratch, found, [zero], allow_negative_indices=False)

        return lax.cond(always, overwritten, lambda: scratch)[:-1].reshape(address.shape)

    return choose(cpu=on_one_thread, accelerator=lambda: take(vector, address))


def take_runs(array: Array, first: Array, length: int) -> Array:
    """Returns the `length` consecutive rows that begin at each address in `first`.

    The matrix must have fewer than 2^31 words, because it is gathered as one flat vector. The CPU
    compiler fuses that form with what follows, whereas `take` makes a pass of its own.
    """
    width = array.shape[1]
    dimensions = lax.GatherDimensionNumbers((1,), (), (0,))
    starts = first[:, None] * width
    flat = lax.gather(array.reshape(-1), starts, dimensions, (length * width,), mode="clip")
    return flat.reshape(len(first), length, width)


def take_transposed(array: Array, address: Array) -> Array:
    """Returns `array[address].T` for a matrix and a vector, with no pass to transpose it."""
    dimensions = lax.GatherDimensionNumbers((0,), (0,), (0,))
    return lax.gather(array, address[:, None], dimensions, (1, array.shape[1]), mode="clip")


def prefetch(array: Array, address: Array) -> Array:
    """Returns `address`, once its rows of a matrix are in the CPU's cache.

    From JAX 0.12 on, the CPU compiler copies a short row word by word, so that few cache misses
    overlap. A first pass that reads one word per cache line overlaps many, and halves the time.
    """
    width = array.shape[1]
    line = _CACHE_LINE // array.dtype.itemsize
    helps = 4 < width <= 4 * line and jax.__version_info__ >= (0, 12)
    if not helps or not address.size or array.nbytes < _LARGE_ARRAY_BYTES:
        return address

    def touch() -> Array:
        columns = sorted({*range(0, width, line), width - 1})
        return functools.reduce(lax.max, (take(array, address, x) for x in columns))

    def touched() -> Array:
        words, first = fence(touch, address.reshape(-1)[0])
        # The sign bit is always 0, but the compiler cannot know, and so cannot drop the pass.
        return address + (first >> 31) * words.reshape(-1)[0].astype(np.int32)

    return choose(cpu=touched, accelerator=lambda: address)


def put(
    array: Array,
    address: Array,
    values: Array,
    mask: Array | None = None,
    *,
    column: int = 0,
    unique: bool = True,
    scatter: Callable[..., Array] = lax.scatter,
) -> Array:
    """Writes `values` to the rows at `address`, from `column` on, except where `mask` is false.

    Masked rows get distinct addresses out of bounds, which a scatter skips, so that the addresses
    stay unique. With `unique=False` they may repeat, and the result must not depend on the order in
    which the repeats are written.
    """
    # Left to insert this axis of 1 itself, the CPU compiler copies the values to do so.
    values = values.reshape(address.size, 1, *values.shape[address.ndim :])
    address = after_reads(address.reshape(-1))
    if mask is not None:
        address = jnp.where(mask.reshape(-1), address, -1 - iota(len(address)))
    if len(address) == 1:
        # On jaxlib 0.11.1 a scatter of one row in a CPU loop costs as much as a pass over the
        # array. So add a second row, whose address is out of bounds.
        address = jnp.concatenate([address, jnp.full(1, -2, np.int32)])
        values = jnp.concatenate([values, values])
    starts = jnp.stack([address, jnp.full_like(address, column)], 1) if column else address[:, None]
    dimensions = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(1, array.ndim + 1)),
        inserted_window_dims=(),
        scatter_dims_to_operand_dims=(0, 1) if column else (0,),
    )
    return scatter(array, starts, values, dimensions, unique_indices=unique, mode="drop")
