"""Times contenders side by side."""

import dataclasses
import gc
import statistics
import sys
import time
from collections.abc import Callable

import jax
from jax import lax

from benchmarks import operations
from jaxbuf._offload.host import registry

Runner = Callable[[], float]
"""Does some work, waits for it, and returns the seconds that one unit of it took."""

ROUNDS = 11
PROFILE = False
"""Whether a race ends by printing each contender's slowest operations."""
CASES: dict[str, Callable[[], list["Row"]]] = {}


@dataclasses.dataclass
class Row:
    """One comparison. Its ratio is the peer's cost over jaxbuf's, so that higher is better."""

    work: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None
    limit: float | None = None
    unit: str = "us"
    """Costs in "steps/s" are kept as microseconds per step."""
    settings: dict[str, float] = dataclasses.field(default_factory=dict)
    """The peer's cost with each setting that was tried."""
    waits: int | None = None
    """Beside a count of "launches": how often jaxbuf waits for the host."""


def case(name: str, function: Callable[..., list[Row]], *arguments, **keywords) -> None:
    """Registers a function that measures some rows."""
    CASES[name] = lambda: function(*arguments, **keywords)


def race(runners: dict[str, Runner], rounds: int = ROUNDS) -> dict[str, float]:
    """Median microseconds of each runner. They take turns, so that noise falls on all alike."""
    for runner in runners.values():
        runner()
    gc.collect()
    times = [[runner() for runner in runners.values()] for _ in range(rounds)]
    for name, runner in runners.items() if PROFILE else ():
        print(name, *operations.slowest(runner), sep="\n", file=sys.stderr)
    return {name: 1e6 * statistics.median(x[i] for x in times) for i, name in enumerate(runners)}


def best(times: dict[str, float], prefix: str) -> tuple[str, float]:
    """The fastest of a peer's settings."""
    return min(
        ((name, x) for name, x in times.items() if name.startswith(prefix)), key=lambda x: x[1]
    )


def repeated(
    work: Callable[[], object], count: int, finish: Callable[[], object] | None = None
) -> Runner:
    """Calls `work` from Python. `finish` completes, on the clock, whatever was put off."""

    def run() -> float:
        begin = time.perf_counter()
        for _ in range(count):
            work()
        if finish is not None:
            finish()
        return (time.perf_counter() - begin) / count

    return run


def scanned(body: Callable, carry, count: int, wrap: Callable | None = None, lanes=()) -> Runner:
    """`carry = body(carry, key)` in a donated scan, with new keys for every run.

    `wrap` may map the loop over `lanes`. Chunks that wait for the disk are written on the clock.
    """

    def loop(carry, keys):
        return lax.scan(lambda carry, key: (body(carry, key), None), carry, keys)[0]

    compiled, runs = wrap(loop) if wrap else jax.jit(loop, donate_argnums=0), 0

    def run() -> float:
        nonlocal carry, runs
        runs += 1
        keys = jax.block_until_ready(jax.random.split(jax.random.key(runs), (*lanes, count)))
        begin = time.perf_counter()
        carry = jax.block_until_ready(compiled(carry, keys))
        registry.drain()
        return (time.perf_counter() - begin) / count

    return run
