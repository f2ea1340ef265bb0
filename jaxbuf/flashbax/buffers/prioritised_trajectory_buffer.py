"""The buffer of sequences with priorities, and its functions for use without a factory."""

from typing import Any

from jax import Array

from jaxbuf._xla import explicit_transfers
from jaxbuf.flashbax import _building, _plain_priorities
from jaxbuf.flashbax._buffer import (
    BufferSample,
    BufferState,
    PrioritisedTrajectoryBuffer,
    TrajectoryBuffer,
)
from jaxbuf.flashbax._building import DEVICE, AnyStorage
from jaxbuf.flashbax._functions import BufferFunctions
from jaxbuf.flashbax._samples import (
    Experience,
    Indices,
    Priorities,
    PrioritisedTrajectoryBufferSample,
    Probabilities,
    TrajectoryBufferSample,
)
from jaxbuf.flashbax._state import PrioritisedTrajectoryBufferState, TrajectoryBufferState, is_plain
from jaxbuf.flashbax._sum_tree import SumTreeState

__all__ = [
    "BufferSample",
    "BufferState",
    "Experience",
    "Indices",
    "Priorities",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferSample",
    "PrioritisedTrajectoryBufferState",
    "Probabilities",
    "SumTreeState",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "make_prioritised_trajectory_buffer",
    "prioritised_add",
    "prioritised_init",
    "prioritised_sample",
    "set_priorities",
]


def make_prioritised_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
    *,
    storage: AnyStorage = DEVICE,
) -> PrioritisedTrajectoryBuffer:
    """`make_trajectory_buffer` with priorities.

    Sequences start every `period` steps from the first one ever added, and the time axis is rounded
    down to a multiple of `period`.
    """
    shape = (add_batch_size, sample_batch_size, sample_sequence_length, period)
    lengths = (min_length_time_axis, max_size, max_length_time_axis)
    return _building.trajectories(
        *shape, *lengths, _building.prioritized(priority_exponent), storage
    )


@explicit_transfers
def prioritised_init(
    experience: Any, add_batch_size: int, max_length_time_axis: int, period: int
) -> PrioritisedTrajectoryBufferState:
    """Returns an empty state of plain arrays with priorities, for use without a factory."""
    return _plain_priorities.empty(experience, add_batch_size, max_length_time_axis, period)


@explicit_transfers
def prioritised_add(
    state: PrioritisedTrajectoryBufferState,
    batch: Any,
    sample_sequence_length: int,
    period: int,
    device: str,
) -> PrioritisedTrajectoryBufferState:
    """Appends `[add_batch_size, time, ...]` steps to a `Device` state. `device` has no effect."""
    if is_plain(state):
        return _plain_priorities.add(state, batch, sample_sequence_length, period)
    functions = BufferFunctions.writing_to(state)
    made_for = (getattr(functions.buffer.view, "length", 1), functions.period)
    if made_for != (sample_sequence_length, period):
        raise ValueError(
            f"This state's sequence length and period are {made_for}; got "
            f"{(sample_sequence_length, period)}."
        )
    return functions.add(state, batch)


@explicit_transfers
def prioritised_sample(
    state: PrioritisedTrajectoryBufferState,
    rng_key: Array,
    batch_size: int,
    sequence_length: int,
    period: int,
) -> PrioritisedTrajectoryBufferSample:
    """Draws sequences from a `Device` state, in proportion to their masses."""
    return _plain_priorities.sample(state, rng_key, batch_size, sequence_length, period)


@explicit_transfers
def set_priorities(
    state: PrioritisedTrajectoryBufferState,
    indices: Indices,
    priorities: Priorities,
    priority_exponent: float,
    device: str,
) -> PrioritisedTrajectoryBufferState:
    """Sets the priorities of sampled items in a `Device` state. `device` has no effect."""
    sampler = _building.prioritized(priority_exponent)
    if is_plain(state):
        return _plain_priorities.update(state, indices, priorities, priority_exponent)
    functions = BufferFunctions.writing_to(state)
    if functions.buffer.sampler != sampler:
        raise ValueError(
            f"priority_exponent is {priority_exponent}, but this state's buffer samples with "
            f"{functions.buffer.sampler}."
        )
    return functions.set_priorities(state, indices, priorities)
