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
    """Makes a buffer that samples sequences of consecutive steps by priority.

    It is `make_trajectory_buffer` with one more function, `set_priorities`. Here sequences start
    every `period` steps counted from the first step that was ever added, and the length of the time
    axis is rounded down to a multiple of `period`.

    Args:
        add_batch_size: The number of parallel environments.
        sample_batch_size: The number of sequences in a sample.
        sample_sequence_length: The number of steps in each sequence.
        period: The distance between the starts of sequences. With 1, a sequence can start anywhere.
        min_length_time_axis: The number of steps for each environment that `can_sample` waits for.
        max_size: The number of steps to keep, over all environments.
        max_length_time_axis: The number of steps to keep for each environment. Give either this or
            `max_size`.
        priority_exponent: The power, from 0 to 1, to which priorities are raised before sampling.
        device: Has no effect, since jaxbuf adapts to the device by itself.
        storage: Where the steps are kept. It is a `jaxbuf.Device`, `jaxbuf.Host` or `jaxbuf.Disk`.

    Returns:
        The buffer's functions. Call its `init` with one example step to get a state.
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
    """Returns an empty state of plain arrays with priorities, for this module's other functions.

    Args:
        experience: One step, which fixes the structure, shapes and dtypes.
        add_batch_size: The number of parallel environments.
        max_length_time_axis: The number of steps to keep for each environment.
        period: The distance between the starts of sequences.
    """
    return _plain_priorities.empty(experience, add_batch_size, max_length_time_axis, period)


@explicit_transfers
def prioritised_add(
    state: PrioritisedTrajectoryBufferState,
    batch: Any,
    sample_sequence_length: int,
    period: int,
    device: str,
) -> PrioritisedTrajectoryBufferState:
    """Appends steps to a prioritised state, and returns the new state.

    Args:
        state: A state from `prioritised_init`, or from a buffer whose storage is `Device`.
        batch: The steps, as `[add_batch_size, time, ...]`.
        sample_sequence_length: The number of steps in a sampled sequence.
        period: The `period` that the state was made with.
        device: Has no effect. It is accepted because Flashbax takes it.
    """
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
    """Samples sequences in proportion to their priorities, raised to the priority exponent.

    Args:
        state: A state from `prioritised_init`, or from a buffer whose storage is `Device`.
        rng_key: A PRNG key.
        batch_size: The number of sequences.
        sequence_length: The number of steps in each sequence.
        period: The `period` that the state was made with.

    Returns:
        A sample whose `experience` is `[batch_size, sequence_length, ...]`.
    """
    return _plain_priorities.sample(state, rng_key, batch_size, sequence_length, period)


@explicit_transfers
def set_priorities(
    state: PrioritisedTrajectoryBufferState,
    indices: Indices,
    priorities: Priorities,
    priority_exponent: float,
    device: str,
) -> PrioritisedTrajectoryBufferState:
    """Sets the priorities of sampled items, and returns the new state.

    Args:
        state: A state from `prioritised_init`, or from a buffer whose storage is `Device`.
        indices: The `indices` of a sample.
        priorities: One new priority for each of them.
        priority_exponent: The power to which priorities are raised. If a buffer made the state, it
            must be that buffer's exponent.
        device: Has no effect. It is accepted because Flashbax takes it.
    """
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
