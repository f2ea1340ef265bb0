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
    """Makes a buffer that samples pairs of consecutive steps.

    A sample's `experience` has the fields `first` and `second`. As in Flashbax, the two steps of a
    pair can belong to different episodes.

    Args:
        max_length: The number of steps to keep, over all environments.
        min_length: The number of steps, over all environments, that `can_sample` waits for.
        sample_batch_size: The number of pairs in a sample.
        add_sequences: Whether the steps given to `add` have a time axis.
        add_batch_size: The number of parallel environments, which is the first axis of the steps
            given to `add`. With None they have no such axis.
        storage: Where the steps are kept. It is a `jaxbuf.Device`, `jaxbuf.Host` or `jaxbuf.Disk`.

    Returns:
        The buffer's functions. Call its `init` with one example step to get a state.
    """
    sizes = (max_length, min_length, sample_batch_size)
    return _building.pairs(*sizes, add_sequences, add_batch_size, storage=storage)
