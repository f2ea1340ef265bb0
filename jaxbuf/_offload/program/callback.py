"""Calls from a compiled program to the host.

There are three *routes* there. The *native* one is a handler in C that works on XLA's own buffers,
for programs that are compiled for the CPU. The one *on a card* is its counterpart for CUDA, which
`card.py` calls. The *portable* one is `jax.pure_callback`, which copies its operands. It serves all
other programs, and every program if the handlers cannot be built.

None has an effect, since any effect slows every call of the program from Python and one failed
ordered callback breaks all later ones. Callers order them through their operands and results.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
CARD_TARGET = "jaxbuf_cuda"
CARD_PLATFORM = "cuda"
# On the CPU, `pure_callback` of JAX 0.10.2 can deadlock on an operand above 100 KiB.
_SAFE_OPERAND_BYTES = 96 << 10

Route = Callable[..., Sequence[Array]]


class Routes(NamedTuple):
    """Equivalent functions of some operands. Without `on_card`, a card takes the portable one."""

    natively: Route
    portably: Route
    on_card: Route | None = None


def either(routes: Routes, results: Shapes, *operands: Array) -> list[Array]:
    """Takes one of the routes, which is chosen when the program is compiled.

    Only then are its platform and its devices known.
    """
    shapes = tuple(jax.core.ShapedArray(*result) for result in results)

    @jax.custom_batching.custom_vmap
    def call(*operands: Array) -> list[Array]:
        outputs = _either.bind(*operands, routes=routes, shapes=shapes)
        return _xla.vary(outputs, like=operands)  # In here, so that `mapped` gives the same type.

    @call.def_vmap
    def mapped(size: int, batched: list[bool], *operands: Array) -> tuple[list[Array], list[bool]]:
        axes = tuple(0 if x else None for x in batched)
        mapped_routes = Routes._make(route and jax.vmap(route, axes) for route in routes)
        wide = lanes.shapes((size,), results)
        return either(mapped_routes, wide, *operands), [True] * len(results)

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


def host_routes(function: HostFunction, name: str, results: Shapes, **call: Any) -> Routes:
    """Returns the native and the portable route to `function`. See `call_natively`."""
    natively = functools.partial(call_natively, function, name, results, **call)
    return Routes(natively, functools.partial(call_portably, function, results))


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
        key = library.expose(logged(function), name, given, wide)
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
            logged(function)(HostCall(inputs, outputs))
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


def logged(function: HostFunction) -> HostFunction:
    """Returns the same function, but one that also logs its errors."""

    def with_log(call: HostCall) -> None:
        try:
            function(call)
        except Exception as error:
            # If another shard waits in a collective, the process aborts without this exception.
            logging.getLogger("jaxbuf").error("%s", error)
            raise

    return with_log


@functools.cache
def _register(loaded: library.Library, target: str) -> None:
    on_cpu = target == TARGET
    handler = loaded.slow.jaxbuf_handler if on_cpu else loaded.slow.jaxbuf_cuda_handler
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), "cpu" if on_cpu else "CUDA")


def _runs_once(context: Any) -> bool:
    """Returns False where XLA partitions the program. It would run a handler on every device."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return axes.manual_axes == frozenset(axes.mesh.axis_names)
    return getattr(axes, "num_devices", 1) == 1


def _route(context: Any, platform: str | None, routes: Routes) -> Route:
    if platform == CARD_PLATFORM and routes.on_card:
        route, target = routes.on_card, CARD_TARGET
    elif platform == "cpu":
        route, target = routes.natively, TARGET
    else:
        return routes.portably
    loaded = library.get() if _runs_once(context) else None
    if loaded is None:
        return routes.portably
    _register(loaded, target)
    return route


def _lower(context: Any, *operands: Any, platform: str | None, routes: Routes, **_: Any) -> Any:
    route = _route(context, platform, routes)
    return mlir.lower_fun(route, multiple_results=True)(context, *operands)


def _run(*operands: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_either.bind, **parameters))(*operands)


_either = jax.extend.core.Primitive("jaxbuf_host_call")
_either.multiple_results = True
_either.def_abstract_eval(lambda *_, shapes, **__: shapes)
_either.def_impl(_run)
# On a TPU each callback needs a channel of its own, so a lowering must not be used twice.
for _platform in (None, "cpu", "cuda"):
    _rule = functools.partial(_lower, platform=_platform)
    mlir.register_lowering(_either, _rule, _platform, cacheable=False)
