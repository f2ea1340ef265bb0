"""The buffer of sequences, and its functions for use without a factory."""

from typing import Any

from jax import Array

from jaxbuf import Uniform
from jaxbuf._xla import explicit_transfers
from jaxbuf.flashbax import _building, _plain
from jaxbuf.flashbax._buffer import BufferSample, BufferState, TrajectoryBuffer
from jaxbuf.flashbax._building import DEVICE, AnyStorage
from jaxbuf.flashbax._functions import BufferFunctions
from jaxbuf.flashbax._samples import Experience, TrajectoryBufferSample
from jaxbuf.flashbax._state import TrajectoryBufferState, is_plain

__all__ = [
    "BufferSample",
    "BufferState",
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "add",
    "can_sample",
    "init",
    "make_trajectory_buffer",
    "sample",
]


def make_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    *,
    storage: AnyStorage = DEVICE,
) -> TrajectoryBuffer:
    """Makes a buffer that samples sequences of consecutive steps.

    Its `add` takes `[add_batch_size, time, ...]`. Sequences start every `period` steps, counted
    from the oldest step that is stored.

    Args:
        add_batch_size: The number of parallel environments.
        sample_batch_size: The number of sequences in a sample.
        sample_sequence_length: The number of steps in each sequence.
        period: The distance between the starts of sequences. With 1, a sequence can start anywhere.
        min_length_time_axis: The number of steps for each environment that `can_sample` waits for.
        max_size: The number of steps to keep, over all environments.
        max_length_time_axis: The number of steps to keep for each environment. Give either this or
            `max_size`.
        storage: Where the steps are kept. It is a `jaxbuf.Device`, `jaxbuf.Host` or `jaxbuf.Disk`.

    Returns:
        The buffer's functions. Call its `init` with one example step to get a state.
    """
    shape = (add_batch_size, sample_batch_size, sample_sequence_length, period)
    lengths = (min_length_time_axis, max_size, max_length_time_axis)
    return _building.trajectories(*shape, *lengths, Uniform(), storage)


@explicit_transfers
def init(experience: Any, add_batch_size: int, max_length_time_axis: int) -> TrajectoryBufferState:
    """Returns an empty state of plain arrays, for use with this module's other functions.

    Args:
        experience: One step, which fixes the structure, shapes and dtypes.
        add_batch_size: The number of parallel environments.
        max_length_time_axis: The number of steps to keep for each environment.
    """
    return _plain.empty(experience, add_batch_size, max_length_time_axis)


@explicit_transfers
def add(state: TrajectoryBufferState, batch: Any) -> TrajectoryBufferState:
    """Appends steps to a state, and returns the new state.

    Args:
        state: A state from `init`, or from a buffer whose storage is `Device`.
        batch: The steps, as `[add_batch_size, time, ...]`.
    """
    if is_plain(state):
        return _plain.add(state, batch)
    return BufferFunctions.writing_to(state).add(state, batch)


@explicit_transfers
def sample(
    state: TrajectoryBufferState, rng_key: Array, batch_size: int, sequence_length: int, period: int
) -> TrajectoryBufferSample:
    """Samples sequences uniformly from a state.

    Args:
        state: A state from `init`, or from a buffer whose storage is `Device`.
        rng_key: A PRNG key.
        batch_size: The number of sequences.
        sequence_length: The number of steps in each sequence.
        period: The distance between the starts of sequences, counted from the oldest stored step.

    Returns:
        A sample whose `experience` is `[batch_size, sequence_length, ...]`.
    """
    experience = _plain.sample(state, rng_key, batch_size, sequence_length, period)
    return TrajectoryBufferSample(experience=experience)


@explicit_transfers
def can_sample(state: TrajectoryBufferState, min_length_time_axis: int) -> Array:
    """Tells whether the time axis is full, or holds at least `min_length_time_axis` steps.

    Args:
        state: The buffer's state.
        min_length_time_axis: The number of steps that each environment needs.
    """
    return state.is_full | (state.current_index >= min_length_time_axis)
