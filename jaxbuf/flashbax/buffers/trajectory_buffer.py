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
    """A buffer of sequences, which start every `period` steps from the oldest one stored.

    `add` takes `[add_batch_size, time, ...]`.
    """
    shape = (add_batch_size, sample_batch_size, sample_sequence_length, period)
    lengths = (min_length_time_axis, max_size, max_length_time_axis)
    return _building.trajectories(*shape, *lengths, Uniform(), storage)


@explicit_transfers
def init(experience: Any, add_batch_size: int, max_length_time_axis: int) -> TrajectoryBufferState:
    """Returns an empty state of plain arrays, for use without a factory."""
    return _plain.empty(experience, add_batch_size, max_length_time_axis)


@explicit_transfers
def add(state: TrajectoryBufferState, batch: Any) -> TrajectoryBufferState:
    """Appends `[add_batch_size, time, ...]` steps to a `Device` state."""
    if is_plain(state):
        return _plain.add(state, batch)
    return BufferFunctions.writing_to(state).add(state, batch)


@explicit_transfers
def sample(
    state: TrajectoryBufferState, rng_key: Array, batch_size: int, sequence_length: int, period: int
) -> TrajectoryBufferSample:
    """Draws from a `Device` state. Sequences start every `period` steps from the oldest one."""
    experience = _plain.sample(state, rng_key, batch_size, sequence_length, period)
    return TrajectoryBufferSample(experience=experience)


@explicit_transfers
def can_sample(state: TrajectoryBufferState, min_length_time_axis: int) -> Array:
    """Tells whether the time axis is full, or holds that many steps."""
    return state.is_full | (state.current_index >= min_length_time_axis)
