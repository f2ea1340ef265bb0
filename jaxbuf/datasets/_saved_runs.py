"""Turns a checkpoint's rows into runs of steps for the packer, many episodes at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxbuf._timeline.ring import LAST, TERMINATED, TRUNCATED
from jaxbuf.datasets._loader import Loader
from jaxbuf.datasets._packing import CLOSED, StepRun
from jaxbuf.datasets._placing import RowRun
from jaxbuf.datasets._saved_rows import SavedRows, closing

_ROW_BITS = 32
"""An address holds a row's number in this many low bits, and its saved stream above them."""

StepsReader = Callable[[np.ndarray, np.ndarray], Any]
"""A function that returns the saved steps at `[N]` streams and rows."""


def step_runs(
    loader: Loader, saved: SavedRows, plan: list[list[RowRun]], read_steps: StepsReader
) -> list[Iterator[StepRun]]:
    """Returns each stream's steps, the oldest first. In `plan`, the newest rows come first."""
    prioritized = loader.core.prioritized and saved.max_priority is not None

    # All streams share this reader, so that a whole piece is read in one call.
    def read(addresses: np.ndarray) -> list[Any]:
        steps = read_steps(addresses >> _ROW_BITS, addresses & ((1 << _ROW_BITS) - 1))
        return loader.leaves(steps, len(addresses))

    def of_stream(row_runs: list[RowRun]) -> Iterator[StepRun]:
        for source, first, stop in reversed(row_runs):
            for begin in range(first, stop, loader.piece):
                end = min(begin + loader.piece, stop)
                flags = saved.flags(source, begin, end)
                ends = _ends(flags, loader.core.takes_final)
                if end == stop and not flags[-1] & LAST:  # The episode is running or cut here.
                    ends[-1] = TRUNCATED
                (steps,) = (~closing(flags)).nonzero()
                addresses = steps.astype(np.int64) + (source << _ROW_BITS | begin)
                priorities = None
                if prioritized:
                    priorities = saved.priorities(source, begin, end)[steps].astype(np.float32)
                yield StepRun(read, addresses, ends[steps], priorities)

    return [of_stream(row_runs) for row_runs in plan]


def _ends(flags: np.ndarray, takes_final: bool) -> np.ndarray:
    """Converts the saved flags of some rows to `StepRun.ends`."""
    ends = flags & (TERMINATED | TRUNCATED)
    if takes_final:  # A step that ends its episode but is not its last row has a closing row.
        ends[(ends != 0) & (flags & LAST == 0)] |= CLOSED
    return ends
