"""Makes every write to a large array wait for the earlier reads, so that XLA copies none of them.

XLA updates an array in place only if it can prove that all reads of the old value come first, and
its only proof is that the write depends on them. So `Engine` traces each `add`, `sample` and so on
within `ordering`, which keeps a *token*: the ring's cursors. Every read makes the token depend on
its result, without changing its value. Every write adds the token's sign bit to its addresses,
which is always 0, although the compiler cannot know that. The state then keeps the token as its
cursors, and so the next operation waits too.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf._xla.platforms import choose
from jaxbuf._xla.transforms import everywhere, vary, zeros_of

T = TypeVar("T")


@dataclasses.dataclass
class Order:
    """Holds the token of the operation that is being traced. Each read replaces it."""

    token: Array


_current: contextvars.ContextVar[Order | None] = contextvars.ContextVar("order", default=None)


@contextlib.contextmanager
def _using(order: T) -> Iterator[T]:
    """Makes `order` the current one for a while. With None, nothing is ordered."""
    previous = _current.set(order)  # type: ignore[arg-type]
    try:
        yield order
    finally:
        _current.reset(previous)


def ordering(cursor: Array) -> contextlib.AbstractContextManager[Order]:
    """Orders the reads and writes that are traced within the `with` statement."""
    return _using(Order(cursor))


def ordered_read(compute: Callable[[], T]) -> T:
    """Returns `compute()`, which runs before every later write, and is not fused into its users.

    All that `compute` reads counts as one read, which is cheaper than several.
    """
    order = _current.get()
    if order is None:
        return compute()
    with _using(None):
        result, order.token = fence(compute, order.token)
    return result


def wait_for(array: Array) -> None:
    """Makes every later write wait until `array` has been computed.

    The array must hold 32-bit numbers, and be one that XLA keeps in memory anyway.
    """
    order = _current.get()
    if order is not None:
        token = vary(order.token, like=(order.token, array))
        word = lax.bitcast_convert_type(array.reshape(-1)[0], np.int32)
        order.token = choose(
            cpu=lambda: token + (token >> 31 & word),
            accelerator=lambda: lax.optimization_barrier((token, array))[0],
        )


def move_cursors(cursor: Array) -> None:
    """Makes new cursors the token. It must come before the operation's first read."""
    order = _current.get()
    if order is not None:
        order.token = cursor


def after_reads(address: Array) -> Array:
    """Returns the same integers, which are not available until all earlier reads have ended."""
    order = _current.get()
    if order is None:
        return address
    return address + (order.token.reshape(-1)[0] >> 31).astype(address.dtype)


def fence(compute: Callable[[], T], token: Array) -> tuple[T, Array]:
    """Returns `compute()`, which XLA may not fuse into its users, and `token`, which waits for it.

    `token` is any array of non-negative int32s that is not known at compile time.
    """
    once = jax.jit(compute)  # Both platforms' branches share one trace.

    def conditional() -> tuple[T, Array]:
        # The CPU compiler drops barriers before it fuses and places copies, but it must keep a
        # conditional whose predicate it cannot know.
        def never() -> tuple[T, Array]:
            return jax.tree.map(zeros_of, once.eval_shape()), jnp.int32(1)

        always = everywhere(token.reshape(-1)[0] >= 0)
        result, zero = lax.cond(always, lambda: (once(), jnp.int32(0)), never)
        return alike((result, token + zero))

    def barrier() -> tuple[T, Array]:
        return alike(lax.optimization_barrier((once(), token)))

    def alike(results: tuple[T, Array]) -> tuple[T, Array]:
        return vary(results, like=results)  # Under shard_map, both forms need the same type.

    return choose(cpu=conditional, accelerator=barrier)
