"""What a program asks of the host. The traced code, the stores and the C library all use these."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

HostFunction = Callable[[list[np.ndarray], list[np.ndarray]], None]
"""A function that reads the operands and fills the results. It must not keep either."""
Shapes = Sequence[tuple[tuple[int, ...], Any]]
"""The shape and dtype of each operand or result."""


class WantedRows(NamedTuple):
    """The rows to read, and the counters from the state that locate them. All are int32 arrays."""

    rows: Any
    """`[2, N]`: each row's stream, or -1 for a row of zeros, and its age: 1 for the newest."""
    head: Any
    """Per stream: the cursor of the device's ring, which has the newest `plan.device_rows` rows."""
    fresh: Any
    """Per stream: how many rows of the device's ring have not been handed over yet."""
    handed: Any
    """Per stream: the number of the next block to be handed over."""


class LeafRead(NamedTuple):
    """A read of one leaf at `rows` of the wanted rows, from `begin` on. Other sizes are bytes."""

    group: int
    begin: int
    rows: int
    offset: int
    """Where the leaf begins within a row of its group."""
    width: int
    column: int = -1
    """Which of the device's columns holds the rows that are in no block. With -1 they are zeros."""
    column_width: int = 0
    column_offset: int = 0

    @property
    def span(self) -> slice:
        """Selects this read's rows among the wanted ones."""
        return slice(self.begin, self.begin + self.rows)
