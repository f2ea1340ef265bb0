"""Chooses between forms of one computation. All forms must give the same bits.

A small step takes as long as its operations' overheads. On a CPU those are low, and loops and
conditionals are cheap. On an accelerator each operation is a kernel launch, and a conditional or a
loop of unknown length makes the host wait for the device. There it pays to do more arithmetic in
fewer kernels.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxbuf._xla.transforms import vary

T = TypeVar("T")


def choose(*, cpu: Callable[[], T], accelerator: Callable[[], T]) -> T:
    """Calls the function for the platform that the program is compiled for."""
    return lax.platform_dependent(cpu=cpu, default=accelerator)


def tiled() -> bool:
    """Returns whether matrices are stored as lines of 128 words, as a TPU needs (see `tiles.py`).

    The answer decides the state's shapes, so it cannot wait until a program is compiled. Asking
    therefore starts JAX's backend.
    """
    return jax.default_backend() == "tpu"


def scan(
    step: Callable[[T, Any], tuple[T, Any]], carry: T, xs: Any = None, length: Any = None
) -> Any:
    """Runs `lax.scan` for a few steps, as a loop on a CPU and unrolled on an accelerator."""
    once = jax.jit(step)  # Both platforms share one trace.
    return choose(
        cpu=lambda: lax.scan(once, carry, xs, length),
        accelerator=lambda: lax.scan(once, carry, xs, length, unroll=True),
    )


def together(tree: T, cursor: jax.Array) -> T:
    """Returns `tree` unchanged, but makes an accelerator compute all of it in one kernel.

    The leaves are `[..., streams]` integers, and that kernel runs before any of their users. XLA
    fuses computations only if they share an operand, so each leaf is made to depend on the cursors.
    The users then no longer need the old values, which XLA would have to copy before it could
    update them in place.
    """

    def joined(array: jax.Array) -> jax.Array:
        zeros = jnp.broadcast_to(cursor >> 31, array.shape)
        return array | zeros.astype(array.dtype)

    tree = vary(tree, like=(tree, cursor))
    return choose(
        cpu=lambda: tree, accelerator=lambda: lax.optimization_barrier(jax.tree.map(joined, tree))
    )
