"""Calls from a compiled program to the host.

There are two ways there. The *native* one is a handler in C that works on XLA's own buffers. It
serves programs that are compiled for the CPU. The *portable* one is `jax.pure_callback`, which
copies its operands. It serves all others, and all programs if the handler cannot be built.

Neither has an effect, since any effect slows every call of the program from Python and one failed
ordered callback breaks all later ones. Callers order them through their operands and results.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

from jaxbuf import _interrupts, _xla
from jaxbuf._offload.native import library
from jaxbuf._offload.program import lanes
from jaxbuf._offload.program.lanes import Lanes
from jaxbuf._offload.requests import HostCall, HostFunction, Shapes
from jaxbuf._xla.order import after_reads, wait_for

TARGET = "jaxbuf_reader"
# On the CPU, `pure_callback` of JAX 0.10.2 can deadlock on an operand above 100 KiB.
_SAFE_OPERAND_BYTES = 96 << 10

Route = Callable[..., Sequence[Array]]


def either(natively: Route, portably: Route, results: Shapes, *operands: Array) -> list[Array]:
    """Calls one of two equivalent functions of `operands`, chosen when the program is compiled.

    Only then are its platform and its devices known.
    """
    shapes = tuple(jax.core.ShapedArray(*result) for result in results)

    @jax.custom_batching.custom_vmap
    def call(*operands: Array) -> list[Array]:
        outputs = _either.bind(*operands, natively=natively, portably=portably, shapes=shapes)
        return _xla.vary(outputs, like=operands)  # In here, so that `mapped` gives the same type.

    @call.def_vmap
    def mapped(size: int, batched: list[bool], *operands: Array) -> tuple[list[Array], list[bool]]:
        axes = tuple(0 if x else None for x in batched)
        natively_mapped, portably_mapped = (jax.vmap(x, axes) for x in (natively, portably))
        wide = lanes.shapes((size,), results)
        return either(natively_mapped, portably_mapped, wide, *operands), [True] * len(results)

    return call(*operands)


def require_cpu() -> None:
    """Refuses a process without JAX's CPU backend, which every callback needs for its operands."""
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        raise RuntimeError(
            "Host and Disk need JAX's CPU backend beside the accelerator, and JAX_PLATFORMS "
            "(or jax_platforms) leaves it out. Before JAX starts, set JAX_PLATFORMS="
            f"{jax.config.values['jax_platforms']},cpu. The first one stays the default."
        ) from None


def change(call: Callable[[Array], Array], handle: Array, when: Array | None = None) -> Array:
    """Returns `call(handle)`, the next handle, or the same one unless `when` holds.

    The call may read large arrays and change the host's chunks, so it runs after all earlier reads
    and before all later writes. Under `vmap` it runs for all lanes if `when` holds in any.
    """

    def ordered() -> Array:
        return call(after_reads(handle))

    if when is None:
        changed = ordered()
    else:
        changed = lax.cond(_xla.everywhere(~when), lambda: handle, ordered)
    wait_for(changed)
    return changed


def call_host(
    function: HostFunction, name: str, results: Shapes, *operands: Array, **call: Any
) -> list[Array]:
    """Runs `function` on the host, by whichever way there is. See `call_natively`."""
    natively = functools.partial(call_natively, function, name, results, **call)
    portably = functools.partial(call_portably, function, results)
    return either(natively, portably, results, *operands)


def call_natively(
    function: HostFunction,
    name: str,
    results: Shapes,
    *operands: Array,
    kind: int = library.PYTHON,
    **call: Any,
) -> Sequence[Array]:
    """Calls the handler, which calls `function` unless it can do this `kind` of work by itself.

    Functions of one `name` must do the same. `call` has more fields for `library.describe`.
    """

    def in_lanes(sizes: Lanes, *operands: Array) -> Sequence[Array]:
        given = [(x.shape, x.dtype) for x in operands]
        wide = lanes.shapes(sizes, results)
        key = library.expose(_logged(function), name, given, wide)
        target = jax.ffi.ffi_call(TARGET, [jax.ShapeDtypeStruct(*result) for result in wide])
        offsets = lanes.offsets(sizes, [*given, *wide]).reshape(-1)
        return target(*operands, call=library.describe(key, kind, **call), offsets=offsets)

    return lanes.together(in_lanes, *operands)


def call_portably(function: HostFunction, results: Shapes, *operands: Array) -> Sequence[Array]:
    def in_lanes(sizes: Lanes, *operands: Array) -> Sequence[Array]:
        return _pure_callback(function, lanes.shapes(sizes, results), operands)

    return lanes.together(in_lanes, *operands)


def _pure_callback(function: HostFunction, results: Shapes, operands: Sequence[Array]) -> Any:
    shapes = [jax.ShapeDtypeStruct(*result) for result in results]
    _interrupts.guard_callbacks()

    def call(cut: bool) -> list[Array]:
        pieces = [_pieces(x) if cut else [x] for x in operands]
        layout = [(len(parts), x.shape) for parts, x in zip(pieces, operands, strict=True)]

        def on_host(*flat: Any) -> list[np.ndarray]:
            _interrupts.guard_callbacks()
            arrays = map(np.asarray, flat)
            inputs = []
            for count, shape in layout:
                parts = list(itertools.islice(arrays, count))
                inputs.append((parts[0] if count == 1 else np.concatenate(parts)).reshape(shape))
            outputs = [np.empty(x.shape, x.dtype) for x in shapes]
            _logged(function)(HostCall(inputs, outputs))
            return outputs

        return jax.pure_callback(on_host, shapes, *itertools.chain(*pieces))

    return _xla.choose(cpu=lambda: call(True), accelerator=lambda: call(False))


def call_for_effect(function: Callable[..., Any], results: Any, *operands: Array) -> Any:
    """Makes a call that the compiler may neither drop nor merge, after all earlier reads."""
    from jax.experimental import io_callback  # Only here, in case a later JAX moves it.

    def on_host(*arguments: Any) -> Any:
        _interrupts.guard_callbacks()
        return function(*arguments)

    return io_callback(on_host, results, *map(after_reads, operands))


def _pieces(operand: Array) -> list[Array]:
    count = math.ceil(operand.nbytes / _SAFE_OPERAND_BYTES)
    return jnp.array_split(operand.reshape(-1), count) if count > 1 else [operand]


def _logged(function: HostFunction) -> HostFunction:
    def logged(call: HostCall) -> None:
        try:
            function(call)
        except Exception as error:
            # If another shard waits in a collective, the process aborts without this exception.
            logging.getLogger("jaxbuf").error("%s", error)
            raise

    return logged


@functools.cache
def _register(loaded: library.Library) -> None:
    handler = jax.ffi.pycapsule(loaded.slow.jaxbuf_handler)
    jax.ffi.register_ffi_target(TARGET, handler, platform="cpu")


def _lower(
    context: Any, *operands: Any, cpu: bool, natively: Route, portably: Route, **_: Any
) -> Any:
    # Where XLA partitions a program, it runs a handler on every device, but a callback only once.
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        once = axes.manual_axes == frozenset(axes.mesh.axis_names)
    else:
        once = getattr(axes, "num_devices", 1) == 1
    loaded = library.get() if cpu and once else None
    if loaded:
        _register(loaded)
    route = natively if loaded else portably
    return mlir.lower_fun(route, multiple_results=True)(context, *operands)


def _run(*operands: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_either.bind, **parameters))(*operands)


_either = jax.extend.core.Primitive("jaxbuf_host_call")
_either.multiple_results = True
_either.def_abstract_eval(lambda *_, shapes, **__: shapes)
_either.def_impl(_run)
# On a TPU each callback needs a channel of its own, so a lowering must not be used twice.
mlir.register_lowering(_either, functools.partial(_lower, cpu=False), cacheable=False)
mlir.register_lowering(_either, functools.partial(_lower, cpu=True), "cpu", cacheable=False)
