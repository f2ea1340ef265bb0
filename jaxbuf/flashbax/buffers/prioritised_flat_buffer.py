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
    """Makes a buffer that samples pairs of consecutive steps by priority.

    It is `make_flat_buffer` with one more function, `set_priorities`.

    Args:
        max_length: The number of steps to keep, over all environments.
        min_length: The number of steps, over all environments, that `can_sample` waits for.
        sample_batch_size: The number of pairs in a sample.
        add_sequences: Whether the steps given to `add` have a time axis.
        add_batch_size: The number of parallel environments, which is the first axis of the steps
            given to `add`. With None they have no such axis.
        priority_exponent: The power, from 0 to 1, to which priorities are raised before sampling.
        device: Has no effect, since jaxbuf adapts to the device by itself.
        storage: Where the steps are kept. It is a `jaxbuf.Device`, `jaxbuf.Host` or `jaxbuf.Disk`.

    Returns:
        The buffer's functions. Call its `init` with one example step to get a state.
    """
    sizes = (max_length, min_length, sample_batch_size)
    sampler = _building.prioritized(priority_exponent)
    return _building.pairs(*sizes, add_sequences, add_batch_size, sampler=sampler, storage=storage)
