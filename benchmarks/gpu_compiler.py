"""Compiles programs for an H100 on a machine without one, and counts what they would launch.

Nothing is run. It needs the `gpu-compiler` extra, and a process with `JAX_PLATFORMS=cpu`.
"""

import contextlib
import functools
import importlib.util
import itertools
import pathlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, SingleDeviceSharding
from jax.stages import Compiled

_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": {"major": 9},
    "driver_version": "12.9.0",  # Without these two, XLA makes no command buffers.
    "runtime_version": "12.9.0",
}
_TARGET = {
    "platform_name": "CUDA",
    "device_description_str": "NVIDIA H100 80GB HBM3",
    "runtime_version": {"major": 12, "minor": 9},
    "dnn_version_info": {"major": 9, "minor": 7},
    "gpu_device_info": _H100,
}
_OPTIONS = {"xla_gpu_autotune_level": 0}  # Autotuning would run kernels.
_CALLBACK = "xla_ffi_python_gpu_callback"
_HANDLER = "jaxbuf_cuda"
# These name, group or order buffers, and so launch nothing.
_NO_KERNEL = frozenset(
    ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
) | frozenset(("opt-barrier", "after-all", "add-dependency"))


def _text_proto(message: dict) -> str:
    def field(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return f"{name} {{ {_text_proto(value)} }}"
        return f'{name}: "{value}"' if isinstance(value, str) else f"{name}: {value}"

    return " ".join(field(*item) for item in message.items())


@functools.cache
def devices(count: int = 1) -> Sequence[Any]:
    """So many cards in one machine, which can only be compiled for."""
    from jax.experimental import topologies

    if importlib.util.find_spec(plugin := "jax_cuda12_plugin") is None:
        message = "JAX's CUDA plugin is missing. `make test-gpu-compiler` installs it, on Linux."
        raise ModuleNotFoundError(message, name=plugin)
    jax.devices()  # JAX finds its plugins when it starts its first backend.
    return topologies.get_topology_desc(
        platform="cuda", target_config=_text_proto(_TARGET), topology=f"1x1x{count}"
    ).devices


def mesh(count: int = 2) -> Mesh:
    """Its one axis is "data"."""
    return Mesh(np.array(devices(count)), ("data",))


@contextlib.contextmanager
def _callbacks_as_custom_calls() -> Iterator[None]:
    """Without a card JAX cannot register a callback, so this leaves only its call in the program.

    jaxbuf binds `jax.pure_callback` while it is lowered, so no cached trace keeps the stand-in.
    """

    def stand_in(_function: Callable, results: Any, *operands: Any, **_: Any) -> Any:
        call = jax.ffi.ffi_call(_CALLBACK, jax.tree.leaves(results), vmap_method="sequential")
        outputs = call(*jax.tree.leaves(operands), index=np.uint64(0))
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    with mock.patch.object(jax, "pure_callback", stand_in):
        yield


def compiled(
    function: Callable,
    *arguments: Any,
    shardings: Any = None,
    dump_to: str | None = None,
    **options: Any,
) -> Compiled:
    """`jax.jit(function, **options)` for arguments of these shapes.

    It is for one card, unless `shardings` lays each argument over a `mesh`.
    """

    def placed(argument: Any, sharding: Any) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), argument
        )

    shardings = shardings or [SingleDeviceSharding(devices()[0])] * len(arguments)
    shapes = [placed(*pair) for pair in zip(arguments, shardings, strict=True)]
    dumping = {"xla_dump_to": dump_to} if dump_to else {}
    with _callbacks_as_custom_calls():
        return jax.jit(function, **options).lower(*shapes).compile(_OPTIONS | dumping)


def loop_body(function: Callable, *arguments: Any, **options: Any) -> list[str]:
    """The kind of each piece of work that XLA's runtime starts in an iteration of a loop.

    A `kCommandBuffer` is a CUDA graph, which launches many kernels at once.
    """
    with tempfile.TemporaryDirectory() as folder:
        compiled(function, *arguments, dump_to=folder, **options)
        (dump,) = pathlib.Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        body = re.search(r"^  body:\n((?:    .*\n|\n)+)", dump.read_text(), re.MULTILINE)[1]
    return re.findall(r"^    \d+: (\w+)", body, re.MULTILINE)


class Counts(NamedTuple):
    """Kernel launches, and the times that the device and the host wait for each other.

    A callback is a wait, and a call of jaxbuf's handler is too. So are a conditional and a loop of
    unknown length, whose predicates the host must read. A conditional's branches are not counted,
    and such a loop's body counts once.
    """

    launches: int
    waits: int


class _Instruction(NamedTuple):
    opcode: str
    text: str

    @property
    def target(self) -> str | None:
        found = re.search(r'custom_call_target="([^"]+)"', self.text)
        return found and found[1]

    def callee(self) -> str:
        return re.search(r"\b(?:body|to_apply)=%([\w.-]+)", self.text)[1]


_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \([^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
# The opcode is the first word after the result's shape, which ends in a bracket.
_INSTRUCTION = re.compile(r"^  .*? = .*?[\]})] ([a-z][\w-]*)\(.*$", re.MULTILINE)
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class _Module:
    """The instructions of a compiled program, by computation."""

    def __init__(self, program: Compiled) -> None:
        self.computations: dict[str, list[_Instruction]] = {}
        for entry, name, body in _COMPUTATION.findall(program.as_text()):
            self.computations[name] = [
                _Instruction(x[1], x[0]) for x in _INSTRUCTION.finditer(body)
            ]
            if entry:
                self.entry = name

    def total(self, computation: str) -> Counts:
        each = [self._cost(x) for x in self.computations[computation]]
        return Counts(sum(x.launches for x in each), sum(x.waits for x in each))

    def _cost(self, instruction: _Instruction) -> Counts:
        if instruction.opcode == "call":
            return self.total(instruction.callee())
        if instruction.opcode == "while":
            launches, waits = self.total(instruction.callee())
            if known := _TRIPS.search(instruction.text):
                return Counts(launches * int(known[1]), waits * int(known[1]))
            return Counts(launches, waits + 1)
        if instruction.opcode == "conditional" or instruction.target in (_CALLBACK, _HANDLER):
            return Counts(0, 1)
        return Counts(int(instruction.opcode not in _NO_KERNEL), 0)


def operations(program: Compiled) -> set[str]:
    """The program's opcodes, with each custom call by the name of its target."""
    every = itertools.chain(*_Module(program).computations.values())
    return {instruction.target or instruction.opcode for instruction in every}


def per_call(program: Compiled) -> Counts:
    """For the whole program."""
    module = _Module(program)
    return module.total(module.entry)


def per_iteration(program: Compiled) -> Counts:
    """For the body of the program's one outermost loop."""
    module = _Module(program)
    loops = [x for x in module.computations[module.entry] if x.opcode == "while"]
    if len(loops) != 1:
        raise ValueError(f"The program must be one loop, but it has {len(loops)}.")
    return module.total(loops[0].callee())
