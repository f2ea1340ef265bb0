"""Compiled loops beside Flashbax and Brax."""

import dataclasses
import functools
import statistics
import tempfile
import time

import jax
from jax import lax

import jaxbuf
from benchmarks import loops, workloads
from benchmarks.harness import ROUNDS, Row, Runner, best, case, race, scanned
from benchmarks.loops import Loop, Work
from benchmarks.workloads import PIXEL, VECTOR, WIDE


def runner(loop: Loop, work: Work, count: int | None = None) -> Runner:
    moved = (work.streams * work.steps + work.items * work.length) * work.load.row_bytes
    return scanned(loop.body, loop.start(), count or max(20, min(2000, 2**28 // moved)))


def limit(work: Work) -> Runner:
    length = 2 if work.kind == "transitions" else work.length
    added = work.streams * work.steps
    return workloads.limit(work.load.capacity, work.load.row_bytes, added, work.items, length)


def flashbax_runners(work: Work) -> dict[str, Runner]:
    if jax.default_backend() != "cpu":  # Its CPU tree would launch kernels for each priority.
        name = "Flashbax, gpu tree" if work.kind == "prioritized" else "Flashbax"
        return {name: runner(loops.flashbax(work, "gpu"), work, 200 if "tree" in name else None)}
    # After a sample, and on JAX 0.11.1 for one row, each of its writes costs a whole array.
    small_writes_are_slow = jax.__version__ == "0.11.1"
    if work.kind == "prioritized":
        counts = {"cpu": 1 if small_writes_are_slow else 500, "gpu": 30}
        return {
            f"Flashbax, {tree} tree": runner(loops.flashbax(work, tree), work, count)
            for tree, count in counts.items()
        }
    slow = work.sample_first or (work.streams == 1 and small_writes_are_slow)
    return {"Flashbax": runner(loops.flashbax(work), work, 3 if slow else None)}


def against_flashbax(title: str, work: Work, target: float, ours=loops.ours) -> list[Row]:
    if jax.default_backend() != "cpu" and ours is loops.ours:
        target = _ACCELERATOR_TARGETS.get(work, target)
    runners = {"ours": runner(ours(work), work), "limit": limit(work)}
    times = race(runners | flashbax_runners(work))
    return [Row(title, times["ours"], *best(times, "Flashbax"), target, times["limit"])]


def against_brax(title: str, share: float) -> list[Row]:
    """A full queue moves all of its rows at each add. A half full one must not fill up here."""
    work, count = Work(VECTOR), 300
    runners = {
        "ours": runner(loops.ours(work, share=share), work, count),
        "Brax": runner(loops.brax(work, share), work, 3 if share == 1 else count),
    }
    assert share == 1 or (ROUNDS + 2) * count * work.streams < (1 - share) * VECTOR.capacity
    times = race(runners | {"limit": limit(work)})
    return [Row(title, times["ours"], "Brax", times["Brax"], 1, times["limit"])]


def against_itself(title: str, work: Work, name: str, other: Work, target: float) -> list[Row]:
    runners = {"ours": runner(loops.ours(work), work), name: runner(loops.ours(other), other)}
    times = race(runners | {"limit": limit(work)})
    return [Row(title, times["ours"], name, times[name], target, times["limit"])]


def samplers() -> list[Row]:
    work = Work(VECTOR)
    kinds = (jaxbuf.Uniform, jaxbuf.WithoutReplacement, jaxbuf.Online)
    runners = {x.__name__: runner(loops.ours(work, sampler=x()), work) for x in kinds}
    times = race(runners | {"limit": limit(work)})
    uniform, least = times.pop("Uniform"), times.pop("limit")
    return [
        Row(f"vector: `{name}`", x, "`Uniform`", uniform, 0.5, least) for name, x in times.items()
    ]


def recency() -> list[Row]:
    work = Work(VECTOR)
    draws = {
        "ours": loops.recent,
        "one call": functools.partial(loops.recent, numbers=loops.from_one_call),
        "uniform": jaxbuf.Buffer.sample,
    }
    times = race({name: runner(loops.ours(work, x), work) for name, x in draws.items()})
    title, peer = "vector: a recency sampler", ("`Uniform`", times["uniform"])
    return [
        Row(title, times["ours"], *peer, 1 / 1.5),
        Row(f"{title}, with one call of `jax.random`", times["one call"], *peer),
    ]


def gather(title: str, work: Work) -> list[Row]:
    times = race({"ours": runner(loops.ours(work), work), "limit": limit(work)})
    return [Row(title, times["ours"], "`numpy.take`", times["limit"], 1 / 1.3, times["limit"])]


def offloaded(title: str, work: Work, most: float) -> list[Row]:
    """A storage may take at `most` so many times as long as `Device`."""
    share = work.load.capacity // 20
    with tempfile.TemporaryDirectory() as directory:
        storages = (
            jaxbuf.Disk(directory, device_steps=share),
            jaxbuf.Host(device_steps=share),
            jaxbuf.Device(),
        )
        runners = {
            type(x).__name__: runner(loops.ours(work, storage=x), work, 1000) for x in storages
        }
        times = race(runners | {"limit": limit(work)}, 7)
    device, least = times["Device"], times["limit"]
    return [
        Row(f"{title}: `{name}`, warm", times[name], "`Device`", device, 1 / most, least)
        for name in ("Disk", "Host")
    ]


def compile_time(title: str, work: Work) -> list[Row]:
    def seconds(loop: Loop) -> float:
        carry = jax.eval_shape(loop.start)
        keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 100))
        jax.clear_caches()
        begin = time.perf_counter()
        scan = lambda carry, keys: lax.scan(lambda c, k: (loop.body(c, k), None), carry, keys)[0]  # noqa: E731
        jax.jit(scan, donate_argnums=0).lower(carry, keys).compile()
        return time.perf_counter() - begin

    times = [(seconds(loops.ours(work)), seconds(loops.flashbax(work))) for _ in range(5)]
    ours, theirs = (1e3 * statistics.median(x) for x in zip(*times, strict=True))
    return [Row(f"trace and compile: {title}", ours, "Flashbax", theirs, 1 / 1.5, unit="ms")]


def sized(work: Work, capacity: int) -> Work:
    return dataclasses.replace(work, load=dataclasses.replace(work.load, capacity=capacity))


PRIORITIZED = Work(VECTOR, "prioritized")
SHORT_SLICES = Work(VECTOR, "slices", items=8, length=32)
# Flashbax copies its ring after a sample only on the CPU.
_ACCELERATOR_TARGETS = {PRIORITIZED: 5, Work(VECTOR, sample_first=True): 1}
KINDS = {
    "steps": Work(VECTOR),
    "prioritized": PRIORITIZED,
    "transitions": Work(VECTOR, "transitions"),
    "slices": Work(VECTOR, "slices", items=16, length=64),
}

for _name, _title, _work, _target in (
    ("vector", "vector: add 128, sample 256", Work(VECTOR), 2),
    ("vector-1", "vector: 1 stream", Work(VECTOR, streams=1), 1),
    ("vector-4096", "vector: 4,096 streams", Work(VECTOR, streams=4096), 1),
    ("vector-extend", "vector: extend by 16", Work(VECTOR, steps=16), 1),
    ("vector-sample-first", "vector: sample, then add", Work(VECTOR, sample_first=True), 100),
    ("vector-prioritized", "vector: prioritized, with update", PRIORITIZED, 2),
    ("vector-transitions", "vector: 256 transitions", KINDS["transitions"], 1.3),
    ("vector-slices", "vector: 16 slices of 64", KINDS["slices"], 1.3),
    ("wide", "wide: 4,096 streams, sample 32,768", Work(WIDE, streams=4096, items=32_768), 1.5),
    ("pixel", "pixel: add 128, sample 256", Work(PIXEL), 1),
    ("pixel-1", "pixel: 1 stream", Work(PIXEL, streams=1), 1),
    ("pixel-4096", "pixel: 4,096 streams", Work(PIXEL, streams=4096), 1),
    ("pixel-extend", "pixel: extend by 16", Work(PIXEL, steps=16), 1),
    ("pixel-slices", "pixel: 16 slices of 64", Work(PIXEL, "slices", items=16, length=64), 1),
):
    case(f"loop/{_name}", against_flashbax, _title, _work, _target)
for _name, _work in KINDS.items():
    _title = f"`jaxbuf.flashbax`, vector: {_name.replace('transitions', 'pairs')}"
    case(f"loop/adapter-{_name}", against_flashbax, _title, _work, 1, loops.adapter)
case("loop/brax-full", against_brax, "vector: full", 1)
case("loop/brax-half", against_brax, "vector: half full", 0.5)
case("loop/gather-steps", gather, "pixel: sample 256, no add", Work(PIXEL, steps=0))
case(
    "loop/gather-slices",
    gather,
    "pixel: 16 slices of 64, no add",
    Work(PIXEL, "slices", steps=0, items=16, length=64),
)
case("loop/samplers", samplers)
case("loop/recency", recency)
case(
    "loop/large-prioritized",
    against_itself,
    "vector: prioritized, 2^24 rows",
    sized(PRIORITIZED, 2**24),
    "2^20 rows",
    PRIORITIZED,
    1 / 3,
)
case(
    "loop/large-slices",
    against_itself,
    "vector: 8 slices of 32, 1e7 rows",
    sized(SHORT_SLICES, 10**7),
    "1e5 rows",
    sized(SHORT_SLICES, 10**5),
    1 / 3,
)
case("loop/offloaded-vector", offloaded, "vector", Work(VECTOR), 1.75)
case(
    "loop/offloaded-transitions",
    offloaded,
    "vector, 3-step transitions",
    Work(VECTOR, "transitions", n=3),
    1.75,
)
case("loop/offloaded-pixel", offloaded, "pixel", Work(PIXEL), 1.75)
case("loop/offloaded-gather", offloaded, "pixel, no add", Work(PIXEL, steps=0), 1.5)
for _name, _work in KINDS.items():
    case(f"compile/{_name}", compile_time, _name, _work)
