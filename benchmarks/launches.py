"""What one iteration launches when it is compiled for an H100. These are counts, not times."""

import tempfile
from unittest import mock

import jax
from jax import lax

import jaxbuf
from benchmarks import gpu_compiler, loops
from benchmarks.compiled import KINDS
from benchmarks.gpu_compiler import Counts
from benchmarks.harness import Row, case
from benchmarks.loops import Loop
from jaxbuf._offload import opt_in


def counted(loop: Loop) -> Counts:
    def scan(carry, keys):
        return lax.scan(lambda carry, key: (loop.body(carry, key), None), carry, keys)[0]

    gpu_compiler.devices()  # Without the plugin, give up before tracing.
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 100))
    program = gpu_compiler.compiled(scan, jax.eval_shape(loop.start), keys, donate_argnums=0)
    return gpu_compiler.per_iteration(program)


def _row(title: str, ours: Counts, peer: str, theirs: Counts, target: float | None) -> Row:
    return Row(
        title, ours.launches, peer, theirs.launches, target, unit="launches", waits=ours.waits
    )


def against_flashbax(title: str, kind: str, target: float) -> list[Row]:
    work, peer = KINDS[kind], "Flashbax, gpu tree" if kind == "prioritized" else "Flashbax"
    theirs = counted(loops.flashbax(work, "gpu"))
    return [_row(title, counted(loops.ours(work)), peer, theirs, target)]


def against_default(part: str, default: str, others: list, target: float | None) -> list[Row]:
    """Each of the `others` as the buffer's `part`."""
    work = KINDS["steps"]
    usual = counted(loops.ours(work))
    counts = {type(x).__name__: counted(loops.ours(work, **{part: x})) for x in others}
    return [_row(f"vector: `{x}`", counts[x], f"`{default}`", usual, target) for x in counts]


def storages() -> list[Row]:
    share = KINDS["steps"].load.capacity // 20
    with tempfile.TemporaryDirectory() as directory:
        others = [jaxbuf.Host(device_steps=share), jaxbuf.Disk(directory, device_steps=share)]
        return against_default("storage", "Device", others, None)


def cuda_handler() -> list[Row]:
    work = KINDS["steps"]
    storage = jaxbuf.Host(device_steps=work.load.capacity // 20 + 1)  # It shares no program.
    with mock.patch.object(opt_in, "uses_cuda_handler", lambda _: True):
        ours = counted(loops.ours(work, storage=storage))
    return [
        _row("vector: `Host`, `JAXBUF_CUDA=1`", ours, "`Device`", counted(loops.ours(work)), None)
    ]


for _kind, _title, _target in (
    ("steps", "vector: add 128, sample 256", 1),
    ("transitions", "vector: 256 transitions", 1),
    ("slices", "vector: 16 slices of 64", 1),
    ("prioritized", "vector: prioritized, with update", 8),
):
    case(f"launches/{_kind}", against_flashbax, _title, _kind, _target)
_SAMPLERS = [jaxbuf.WithoutReplacement(), jaxbuf.Online()]
case("launches/samplers", against_default, "sampler", "Uniform", _SAMPLERS, 0.5)
case("launches/storages", storages)
case("launches/cuda-handler", cuda_handler)
