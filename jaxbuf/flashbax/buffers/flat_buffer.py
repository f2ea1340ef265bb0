"""The buffer of pairs of consecutive steps."""

from jaxbuf.flashbax import _building
from jaxbuf.flashbax._buffer import TrajectoryBuffer
from jaxbuf.flashbax._building import DEVICE, AnyStorage
from jaxbuf.flashbax._samples import Experience, ExperiencePair, TransitionSample
from jaxbuf.flashbax._state import TrajectoryBufferState

__all__ = [
    "Experience",
    "ExperiencePair",
    "TrajectoryBuffer",
    "TrajectoryBufferState",
    "TransitionSample",
    "make_flat_buffer",
]


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    *,
    storage: AnyStorage = DEVICE,
) -> TrajectoryBuffer:
    """A buffer whose `experience` has `first` and `second`: consecutive steps, of any episodes."""
    sizes = (max_length, min_length, sample_batch_size)
    return _building.pairs(*sizes, add_sequences, add_batch_size, storage=storage)
