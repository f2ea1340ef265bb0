"""What a program asks of the host. The traced code, the stores and the C library all use these."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Shapes = Sequence[tuple[tuple[int, ...], Any]]
"""The shape and dtype of each operand or result."""


class HostCall(NamedTuple):
    """The arrays of one call from a program. A host function must not keep any of them."""

    operands: list[np.ndarray]
    results: list[np.ndarray]
    first_lane: int = 0
    """The C library has served the lanes before this one."""


HostFunction = Callable[[HostCall], None]
"""A function that reads a call's operands, and fills its results."""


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
    """A read of one leaf at `rows` of the wanted rows, from `begin` on. Other sizes are bytes.

    An update and a hand-over use it too, to say where the bytes that they write belong.
    """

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
    frames: int = 1
    """So many rows at a time make a stack."""
    piece: int = 0
    """Unless it is 0, a stack is interleaved: it has so many bytes of each frame in turn."""

    @property
    def span(self) -> slice:
        """Selects this read's rows among the wanted ones."""
        return slice(self.begin, self.begin + self.rows)
