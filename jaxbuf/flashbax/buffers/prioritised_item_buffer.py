"""The buffer of independent items with priorities."""

from jaxbuf.flashbax import _building
from jaxbuf.flashbax._buffer import PrioritisedTrajectoryBuffer
from jaxbuf.flashbax._building import DEVICE, AnyStorage
from jaxbuf.flashbax._samples import Experience, PrioritisedTrajectoryBufferSample
from jaxbuf.flashbax._state import PrioritisedTrajectoryBufferState

__all__ = [
    "Experience",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferSample",
    "PrioritisedTrajectoryBufferState",
    "make_prioritised_item_buffer",
]


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
    *,
    storage: AnyStorage = DEVICE,
) -> PrioritisedTrajectoryBuffer:
    """`make_item_buffer` with priorities. `device` has no effect: the code suits each by itself."""
    sizes = (max_length, min_length, sample_batch_size)
    sampler = _building.prioritized(priority_exponent)
    return _building.items(*sizes, add_sequences, add_batches, sampler=sampler, storage=storage)
