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
    """The functions of a buffer, as the `make_` functions return them.

    As in Flashbax, none of the functions consumes the state that it is given.

    Attributes:
        init: `init(example)` returns an empty state for steps like `example`.
        add: `add(state, batch)` returns the state with the new steps in it.
        sample: `sample(state, rng_key)` returns a sample. It returns no new state.
        can_sample: `can_sample(state)` tells whether the buffer has reached its minimum length.
        wrapped: The `jaxbuf.Buffer` that does the work.
    """

    init: Callable[..., BufferState]
    add: Callable[..., BufferState]
    sample: Callable[..., BufferSample]
    can_sample: Callable[..., Array]
    wrapped: Buffer

    def replace(self, **functions: Any) -> Self:
        """Returns a copy of the buffer in which some functions are replaced.

        Args:
            **functions: The new functions by name, such as `add=jax.jit(buffer.add)`.
        """
        return dataclasses.replace(self, **functions)

    def close(self, state: TrajectoryBufferState) -> None:
        """Frees the host memory or the files in which `Host` or `Disk` keeps a state's steps.

        Args:
            state: The state to free. If it has the leading axes of `vmap` or `pmap`, the steps of
                all its buffers are freed.
        """
        if not is_plain(state):
            self.wrapped.close(state.wrapped)

    def wrap(self, state: State) -> TrajectoryBufferState:
        """Turns a `jaxbuf.State` into a state for this buffer's functions.

        Args:
            state: A state of `wrapped`. All its streams must have been given the same number of
                steps.
        """
        return TrajectoryBufferState(state, *_time_axis.progress(self.wrapped, state))

    def __getattr__(self, name: str) -> NoReturn:
        refuse("This jaxbuf.flashbax buffer", name)


@dataclasses.dataclass(frozen=True)
class PrioritisedTrajectoryBuffer(TrajectoryBuffer[Experience, BufferState, BufferSample]):
    """A `TrajectoryBuffer` that samples by priority.

    Attributes:
        set_priorities: `set_priorities(state, indices, priorities)` returns the state with new
            priorities for the items at a sample's `indices`.
    """

    set_priorities: Callable[..., BufferState]
