"""Makes every write to a large array wait for the earlier reads, so that XLA copies none of them.

XLA updates an array in place only if it can prove that all reads of the old value come first, and
its only proof is that the write depends on them. So `Engine` traces each `add`, `sample` and so on
within `ordering`, which keeps a *token*: an int32 that is always 0, although the compiler cannot
know that. Every read makes the token depend on its result, and every write adds the token to its
addresses. From one operation to the next, the token travels in the ring's cursors.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf._xla.transforms import everywhere, vary, zeros_of

T = TypeVar("T")


class Order:
    """The token of one operation, which begins with the given non-negative cursors."""

    def __init__(self, cursor: Array) -> None:
        self.cursor, self.token = cursor, cursor.reshape(-1)[0] >> 31  # The sign bit.

    def added_to(self, cursor: Array) -> Array:
        """Returns the cursors to keep, so that later operations wait for this one's reads."""
        return cursor + self.token


_current: contextvars.ContextVar[Order | None] = contextvars.ContextVar("order", default=None)


@contextlib.contextmanager
def _using(order: T) -> Iterator[T]:
    previous = _current.set(order)  # type: ignore[arg-type]
    try:
        yield order
    finally:
        _current.reset(previous)


def ordering(cursor: Array) -> contextlib.AbstractContextManager[Order]:
    """Orders the reads and writes that are traced within the block."""
    return _using(Order(cursor))


def read(compute: Callable[[], T]) -> T:
    """Returns `compute()`, which runs before every later write, and is not fused into its users.

    All that `compute` reads counts as one read, which is cheaper than several.
    """
    if (order := _current.get()) is None:
        return compute()
    with _using(None):
        result, zero = fence(compute, order.cursor[0])
    order.token |= zero
    return result


def wait_for(array: Array) -> None:
    """Makes every later write wait for an array of 32-bit numbers that XLA keeps in memory."""
    if (order := _current.get()) is not None:
        order.token &= lax.bitcast_convert_type(array.reshape(-1)[0], np.int32)  # 0 & x is 0.


def after_reads(address: Array) -> Array:
    """Returns the same integers, which are not available until all earlier reads have ended."""
    order = _current.get()
    return address if order is None else address + order.token.astype(address.dtype)


def fence(compute: Callable[[], T], unknown: Array) -> tuple[T, Array]:
    """Returns `compute()`, which XLA may not fuse into its users, and a zero that waits for it.

    `unknown` is any non-negative int32 that is not known at compile time.
    """
    once = jax.jit(compute)  # Both platforms' branches share one trace.

    def conditional() -> tuple[T, Array]:
        # The CPU compiler drops barriers before it fuses and places copies, but it must keep a
        # conditional whose predicate it cannot know.
        def never() -> tuple[T, Array]:
            return jax.tree.map(zeros_of, once.eval_shape()), jnp.int32(1)

        return alike(lax.cond(everywhere(unknown >= 0), lambda: (once(), jnp.int32(0)), never))

    def barrier() -> tuple[T, Array]:
        # A literal 0 in place of `unknown` would be folded, and then nothing would wait.
        result, passed = lax.optimization_barrier((once(), unknown))
        return alike((result, passed >> 31))

    def alike(results: tuple[T, Array]) -> tuple[T, Array]:
        return vary(results, like=(results, unknown))  # For the same type under shard_map.

    return lax.platform_dependent(cpu=conditional, default=barrier)
