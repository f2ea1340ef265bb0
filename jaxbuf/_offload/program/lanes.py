"""Makes one call of the host serve all the lanes of the caller's `vmap`s.

Each operand gains one leading axis per `vmap`, outermost first. An operand that the lanes share has
size 1 there, so that it is never copied for them.
"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jaxbuf._offload.requests import Shapes

Lanes = tuple[int, ...]
"""The size of each `vmap`. It is empty outside any."""


def together(
    call: Callable[..., Sequence[Array]], *operands: Array, lanes: Lanes = ()
) -> Sequence[Array]:
    """Returns `call(lanes, *operands)`, whose results must begin with the axes `lanes`."""

    @jax.custom_batching.custom_vmap
    def once(*operands: Array) -> list[Array]:
        return list(call(lanes, *operands))

    @once.def_vmap
    def widened(size: int, batched: list[bool], *operands: Array) -> tuple[list[Array], list[bool]]:
        wide = (x if mapped else x[None] for x, mapped in zip(operands, batched, strict=True))
        results = list(together(call, *wide, lanes=(size, *lanes)))
        return results, [True] * len(results)

    return once(*operands)


def shapes(lanes: Lanes, each: Shapes) -> Shapes:
    return [((*lanes, *shape), dtype) for shape, dtype in each]


def offsets(lanes: Lanes, buffers: Shapes) -> np.ndarray:
    """Returns the byte at which each lane's part of each buffer begins, as `[lanes, buffers]`."""
    table = np.empty((*lanes, len(buffers)), np.int64)
    for i, (shape, dtype) in enumerate(buffers):
        own_lanes = shape[: len(lanes)]
        lane_bytes = math.prod(shape[len(lanes) :]) * np.dtype(dtype).itemsize
        table[..., i] = np.arange(math.prod(own_lanes)).reshape(own_lanes) * lane_bytes
    return table.reshape(-1, len(buffers))
