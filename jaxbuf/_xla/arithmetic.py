"""Integer arithmetic that stays in int32 and takes few operations."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SHORT = 1024


def iota(size: int) -> Array:
    """Returns `0 .. size - 1` as int32, whether or not x64 is on."""
    return lax.iota(np.int32, size)


def total(values: Array, axis: int | None = None) -> Array:
    """Returns a sum as int32, whether or not x64 is on."""
    return jnp.sum(values.astype(np.int32), axis=axis, dtype=np.int32)


def reduce_together(*pairs: tuple[Callable[[Array, Array], Array], Array]) -> tuple[Array, ...]:
    """Takes pairs of a function and a vector, and reduces all the vectors in one operation.

    Each reduction starts from 0.
    """
    functions, vectors = zip(*pairs, strict=True)
    return lax.reduce(
        vectors,
        tuple(np.zeros((), x.dtype) for x in vectors),
        lambda xs, ys: tuple(f(x, y) for f, x, y in zip(functions, xs, ys, strict=True)),
        (0,),
    )


def sum_before(values: Array) -> Array:
    """Returns for each position on axis 0 the int32 sum of the earlier ones."""
    values = values.astype(np.int32)
    return jnp.zeros_like(values) if len(values) == 1 else lax.cumsum(values) - values


def running_total(values: Array) -> Array:
    """Returns the cumulative sums of a vector, in one kernel if it is short."""
    if len(values) > _SHORT:
        return lax.cumsum(values)
    position = iota(len(values))
    return total(jnp.where(position[None] <= position[:, None], values[None], 0), 1)


def quotient(values: Array, divisor: Array | int) -> Array:
    """Returns `values // divisor` for non-negative values, without the sign fix-ups of `//`."""
    if isinstance(divisor, int) and divisor == 1:
        return values
    return lax.div(values, jnp.asarray(divisor, values.dtype))


def where_rows(mask: Array, values: Array) -> Array:
    """Returns `values` with zeros where `mask`, which covers its leading axes, is false."""
    wide = lax.broadcast_in_dim(mask, values.shape, tuple(range(mask.ndim)))
    return lax.select(wide, values, jnp.zeros_like(values))
