"""What the factories return."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Self, TypeVar

from jax import Array

from jaxbuf import Buffer, State
from jaxbuf.flashbax import _time_axis
from jaxbuf.flashbax._refusals import refuse
from jaxbuf.flashbax._samples import Experience, TrajectoryBufferSample
from jaxbuf.flashbax._state import TrajectoryBufferState, is_plain

BufferState = TypeVar("BufferState", bound=TrajectoryBufferState)
BufferSample = TypeVar("BufferSample", bound=TrajectoryBufferSample)


@dataclasses.dataclass(frozen=True)
class TrajectoryBuffer(Generic[Experience, BufferState, BufferSample]):
    """What the factories return. None of its functions consumes a state.

    Attributes:
        init: `init(example)` returns an empty state.
        add: `add(state, batch)` returns the next state.
        sample: `sample(state, rng_key)` returns a sample, and no state.
        can_sample: `can_sample(state)` tells whether the minimum length is reached.
        wrapped: The `jaxbuf.Buffer` behind it.
    """

    init: Callable[..., BufferState]
    add: Callable[..., BufferState]
    sample: Callable[..., BufferSample]
    can_sample: Callable[..., Array]
    wrapped: Buffer

    def replace(self, **functions: Any) -> Self:
        """Returns the buffer with other functions, such as `add=jax.jit(buffer.add)`."""
        return dataclasses.replace(self, **functions)

    def close(self, state: TrajectoryBufferState) -> None:
        """Frees the chunks of `Host` or `Disk`, in all of the state's lanes."""
        if not is_plain(state):
            self.wrapped.close(state.wrapped)

    def wrap(self, state: State) -> TrajectoryBufferState:
        """Turns a state of `wrapped` into one of this buffer. Its streams must advance together."""
        return TrajectoryBufferState(state, *_time_axis.progress(self.wrapped, state))

    def __getattr__(self, name: str) -> NoReturn:
        refuse("This jaxbuf.flashbax buffer", name)


@dataclasses.dataclass(frozen=True)
class PrioritisedTrajectoryBuffer(TrajectoryBuffer[Experience, BufferState, BufferSample]):
    """A `TrajectoryBuffer` with `set_priorities(state, indices, priorities)`."""

    set_priorities: Callable[..., BufferState]
