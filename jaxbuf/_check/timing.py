"""Times loops as donated scans over full buffers."""

import functools
import statistics
import time
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxbuf._check.loops import TimedLoop

_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 15
_ENOUGH_SECONDS = 1
_CALLS_TO_FILL = 4


class WarmLoop:
    """A loop that is compiled, and has filled its buffer."""

    def __init__(self, loop: TimedLoop) -> None:
        self._loop = loop
        self._iterations = loop.iterations_to_fill // _CALLS_TO_FILL
        self._pool = jax.device_put(loop.pool)
        self._scan = jax.jit(functools.partial(_scan, loop, self._iterations), donate_argnums=0)
        steps = {name: x[0] for name, x in loop.pool.items()}
        _, shapes = jax.eval_shape(loop.iterate, loop.state, steps, np.int32(0))
        batch = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        self._carry = (loop.state, *jax.device_put((batch, np.int32(0))))
        for _ in range(_CALLS_TO_FILL):
            self.seconds()

    def seconds(self) -> float:
        """Runs the scan once, and returns the time for each iteration."""
        start = time.perf_counter()
        self._carry = jax.block_until_ready(self._scan(self._carry, self._pool))
        return (time.perf_counter() - start) / self._iterations

    def close(self) -> None:
        self._loop.close(self._carry[0])


def _scan(loop: TimedLoop, iterations: int, carry: Any, pool: dict[str, Array]) -> Any:
    def iteration(carry: Any, _: None) -> tuple[Any, None]:
        state, _, clock = carry
        steps = {name: x[clock % len(x)] for name, x in pool.items()}
        state, batch = loop.iterate(state, steps, clock)
        return (state, batch, clock + 1), None  # Without the batch, XLA would drop the gather.

    return lax.scan(iteration, carry, length=iterations)[0]


def medians(loops: dict[str, WarmLoop]) -> dict[str, float]:
    """Returns each loop's seconds for an iteration, and closes it.

    The loops take turns, so that a change in the machine's load affects them alike.
    """
    rounds: list[dict[str, float]] = []
    end = time.monotonic() + _ENOUGH_SECONDS
    while len(rounds) < (_MOST_ROUNDS if time.monotonic() < end else _FEWEST_ROUNDS):
        rounds.append({name: loop.seconds() for name, loop in loops.items()})
    for loop in loops.values():
        loop.close()
    return {name: statistics.median(x[name] for x in rounds) for name in loops}
