"""The buffer of independent items."""

from jaxbuf.flashbax import _building
from jaxbuf.flashbax._buffer import TrajectoryBuffer
from jaxbuf.flashbax._building import DEVICE, AnyStorage
from jaxbuf.flashbax._samples import Experience, TrajectoryBufferSample
from jaxbuf.flashbax._state import TrajectoryBufferState

__all__ = [
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "make_item_buffer",
]


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    *,
    storage: AnyStorage = DEVICE,
) -> TrajectoryBuffer:
    """Makes a buffer that samples independent items.

    With both `add_batches` and `add_sequences`, `add` takes `[batch, time, ...]`. Each of the two
    axes is left out if its option is false.

    Args:
        max_length: The number of items to keep.
        min_length: The number of items that `can_sample` waits for.
        sample_batch_size: The number of items in a sample.
        add_sequences: Whether the items given to `add` have a time axis.
        add_batches: Whether the items given to `add` have a batch axis.
        storage: Where the steps are kept. It is a `jaxbuf.Device`, `jaxbuf.Host` or `jaxbuf.Disk`.

    Returns:
        The buffer's functions. Call its `init` with one example step to get a state.

    Examples:
        >>> buffer = jaxbuf.flashbax.make_item_buffer(100, 4, 32, add_batches=True)
        >>> state = buffer.add(buffer.init({"obs": jnp.zeros(3)}), {"obs": jnp.ones((8, 3))})
        >>> buffer.sample(state, jax.random.key(0)).experience["obs"].shape
        (32, 3)
    """
    sizes = (max_length, min_length, sample_batch_size)
    return _building.items(*sizes, add_sequences, add_batches, storage=storage)
