"""The buffer of pairs of consecutive steps with priorities."""

from jaxbuf.flashbax import _building
from jaxbuf.flashbax._buffer import PrioritisedTrajectoryBuffer
from jaxbuf.flashbax._building import DEVICE, AnyStorage
from jaxbuf.flashbax._samples import (
    ExperiencePair,
    Indices,
    PrioritisedTransitionSample,
    Probabilities,
    TransitionSample,
)
from jaxbuf.flashbax._state import PrioritisedTrajectoryBufferState

__all__ = [
    "ExperiencePair",
    "Indices",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferState",
    "PrioritisedTransitionSample",
    "Probabilities",
    "TransitionSample",
    "make_prioritised_flat_buffer",
]


def make_prioritised_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
    *,
    storage: AnyStorage = DEVICE,
) -> PrioritisedTrajectoryBuffer:
    """`make_flat_buffer` with priorities."""
    sizes = (max_length, min_length, sample_batch_size)
    sampler = _building.prioritized(priority_exponent)
    return _building.pairs(*sizes, add_sequences, add_batch_size, sampler=sampler, storage=storage)
