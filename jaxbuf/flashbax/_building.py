"""Turns the arguments of Flashbax's factories into a `Buffer` and its functions."""

from typing import Any

from jaxbuf import Buffer, Device, Disk, Host, Prioritized, Slices, Steps, Uniform
from jaxbuf.flashbax._functions import BufferFunctions

AnyStorage = Device | Host | Disk
DEVICE = Device()


def prioritized(exponent: float) -> Prioritized:
    if not 0 <= exponent <= 1:
        raise ValueError(f"priority_exponent must be from 0 to 1; got {exponent}.")
    # Flashbax never draws a priority of 0, even with an exponent of 0.
    return Prioritized(max(exponent, 1e-30), eps=0)


def items(
    max_length: int, min_length: int, batch_size: int, sequences: bool, batches: bool, **parts: Any
) -> Any:
    buffer = Buffer(max_length, view=Steps(), donate=False, **parts)
    min_rows = max(min_length, 1)
    return BufferFunctions(buffer, batch_size, min_rows, bool(batches), bool(sequences)).bundled()


def pairs(
    max_length: int,
    min_length: int,
    batch_size: int,
    sequences: bool,
    streams: int | None,
    **parts: Any,
) -> Any:
    view = Slices(2, cross_episodes=True)
    buffer = Buffer(max_length, streams=streams, view=view, donate=False, **parts)
    min_rows = max(min_length // (streams or 1) + 1, 2)
    batches = streams is not None
    functions = BufferFunctions(buffer, batch_size, min_rows, batches, bool(sequences), pairs=True)
    return functions.bundled()


def trajectories(
    streams: int,
    batch_size: int,
    length: int,
    period: int,
    min_rows: int,
    max_size: int | None,
    rows: int | None,
    sampler: Uniform | Prioritized,
    storage: AnyStorage,
) -> Any:
    if (max_size is None) == (rows is None):
        raise ValueError("Give either max_size or max_length_time_axis, and not both.")
    if min(streams, period) < 1:
        raise ValueError(f"add_batch_size and period must be positive; got {streams} and {period}.")
    rows = rows if max_size is None else max_size // streams
    assert rows is not None
    stride = period if isinstance(sampler, Prioritized) else 1
    rows -= rows % stride
    view = Slices(length, stride=stride, cross_episodes=True)
    buffer = Buffer(
        streams * rows, streams=streams, view=view, sampler=sampler, storage=storage, donate=False
    )
    # Rounding may have put the length below the minimum, which a full buffer then stands for.
    min_rows = min(min_rows, rows) if min_rows < rows + stride else min_rows
    min_rows = max(min_rows, length)
    return BufferFunctions(buffer, batch_size, min_rows, True, True, period=period).bundled()
