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
    """Makes a buffer that samples independent items by priority.

    It is `make_item_buffer` with one more function, `set_priorities`.

    Args:
        max_length: The number of items to keep.
        min_length: The number of items that `can_sample` waits for.
        sample_batch_size: The number of items in a sample.
        add_sequences: Whether the items given to `add` have a time axis.
        add_batches: Whether the items given to `add` have a batch axis.
        priority_exponent: The power, from 0 to 1, to which priorities are raised before sampling.
        device: Has no effect, since jaxbuf adapts to the device by itself.
        storage: Where the steps are kept. It is a `jaxbuf.Device`, `jaxbuf.Host` or `jaxbuf.Disk`.

    Returns:
        The buffer's functions. Call its `init` with one example step to get a state.
    """
    sizes = (max_length, min_length, sample_batch_size)
    sampler = _building.prioritized(priority_exponent)
    return _building.items(*sizes, add_sequences, add_batches, sampler=sampler, storage=storage)
