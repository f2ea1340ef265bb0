"""Calls from a compiled program to the host.

They have no effects, since any effect slows every call of the program from Python and one failed
ordered callback breaks all later ones. Callers order them through their operands and results.
"""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from jaxbuf import _xla

Shapes = Sequence[tuple[tuple[int, ...], Any]]
HostFunction = Callable[[list[np.ndarray], list[np.ndarray]], None]
"""Takes the operands and fills the results. Neither outlives the call."""

# On the CPU, `pure_callback` of JAX 0.10.2 can deadlock on an operand above 100 KiB.
_SAFE_OPERAND_BYTES = 96 << 10


def shares_memory() -> bool:
    """Whether the host can work on XLA's own buffers, which is several times faster.

    That aborts the process in a program that XLA partitions over devices.
    """
    per_device = jax.sharding.get_abstract_mesh().are_all_axes_manual
    return jax.default_backend() == "cpu" and (jax.device_count() == 1 or per_device)


def call_host(function: HostFunction, results: Shapes, *operands: Array) -> list[Array]:
    """Runs `function` on the host, each time the program gets here."""
    shapes = [jax.ShapeDtypeStruct(*result) for result in results]

    def logged(inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        try:
            function(inputs, outputs)
        except Exception as error:
            # If another shard waits in a collective, the process aborts without this exception.
            logging.getLogger("jaxbuf").error("%s", error)
            raise

    @jax.custom_batching.custom_vmap
    def call(*operands: Array) -> list[Array]:
        return (_in_place if shares_memory() else _portable)(logged, shapes, operands)

    @call.def_vmap
    def refuse(*_: Any) -> Any:
        raise TypeError(
            "A Host or Disk buffer cannot run under vmap: its chunks have one history, not one per "
            "lane. Use storage=Device() under vmap; or streams= for parallel environments; or "
            "pmap or shard_map, with one init per device."
        )

    return _xla.vary(call(*operands), like=operands)


def _in_place(function: HostFunction, shapes: list[Any], operands: Sequence[Array]) -> list[Array]:
    def on_host(context: Any, outputs: list[Any], *inputs: Any) -> None:
        function([x.__array__() for x in inputs], [x.__array__() for x in outputs])

    return buffer_callback(on_host, shapes)(*operands)


def _portable(function: HostFunction, shapes: list[Any], operands: Sequence[Array]) -> list[Array]:
    cut = jax.default_backend() == "cpu"
    pieces = [_pieces(x) if cut else [x] for x in operands]
    layout = [(len(parts), x.shape) for parts, x in zip(pieces, operands, strict=True)]

    def on_host(*flat: Any) -> list[np.ndarray]:
        arrays, inputs = map(np.asarray, flat), []
        for count, shape in layout:
            parts = list(itertools.islice(arrays, count))
            inputs.append((parts[0] if count == 1 else np.concatenate(parts)).reshape(shape))
        outputs = [np.empty(x.shape, x.dtype) for x in shapes]
        function(inputs, outputs)
        return outputs

    return jax.pure_callback(on_host, shapes, *itertools.chain(*pieces))


def _pieces(operand: Array) -> list[Array]:
    count = math.ceil(operand.nbytes / _SAFE_OPERAND_BYTES)
    return jnp.array_split(operand.reshape(-1), count) if count > 1 else [operand]
