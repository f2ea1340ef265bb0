"""The state of a buffer, with the attributes that Flashbax's has."""

import dataclasses
from typing import Any, Generic, NoReturn

import jax
from jax import Array

from jaxbuf import Buffer, Prioritized, State
from jaxbuf.flashbax import _time_axis
from jaxbuf.flashbax._refusals import refuse
from jaxbuf.flashbax._samples import Experience
from jaxbuf.flashbax._sum_tree import SumTreeState

_OWNER = "A jaxbuf.flashbax state"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlainArrays:
    """What a state holds in place of a `jaxbuf.State` if no factory's buffer made it."""

    experience: Any
    sum_tree_state: SumTreeState | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, init=False)
class TrajectoryBufferState(Generic[Experience]):
    """The state of a buffer from `jaxbuf.flashbax`, which is a pytree that holds its steps.

    A buffer's `init` makes one. To sample from arrays `[batch, time, ...]` of your own, construct
    one with the keywords `experience`, `current_index` and `is_full`.

    Args:
        wrapped: The `jaxbuf.State` inside, which you can pass to the methods of `buffer.wrapped`.
            Leave it out if you give `experience`.
        current_index: The position on the time axis that is written next.
        is_full: Whether all of the time axis has been written.
        experience: Your own steps, as arrays `[batch, time, ...]`.
    """

    wrapped: Any
    # These follow from the state. Kept apart, they stay the same in all lanes of a vmap, so a cond
    # on `can_sample` does not run both of its branches.
    current_index: Array
    is_full: Array

    def __init__(
        self,
        wrapped: Any = dataclasses.MISSING,
        current_index: Any = dataclasses.MISSING,
        is_full: Any = dataclasses.MISSING,
        *,
        experience: Any = dataclasses.MISSING,
    ) -> None:
        if experience is not dataclasses.MISSING:
            if wrapped is not dataclasses.MISSING:
                raise TypeError(
                    "A state's experience is read-only. Construct a new state from experience, "
                    "current_index and is_full alone."
                )
            wrapped = PlainArrays(experience)
        if any(given is dataclasses.MISSING for given in (wrapped, current_index, is_full)):
            raise TypeError("TrajectoryBufferState needs experience, current_index and is_full.")
        vars(self).update(wrapped=wrapped, current_index=current_index, is_full=is_full)

    @property
    def experience(self) -> Experience:
        """A read-only copy of all the steps, as `[batch, time, ...]`.

        A state whose storage is `Host` or `Disk` does not have this attribute.
        """
        if isinstance(self.wrapped, PlainArrays):
            return self.wrapped.experience
        buffer = _time_axis.device_buffer(self.wrapped)
        if buffer is None:
            refuse(_OWNER, "experience")
        return _time_axis.experience(buffer, self.wrapped, self.current_index)

    @property
    def sum_tree_state(self) -> SumTreeState:
        """A read-only copy of the priorities, to pass to `buffers.sum_tree.get`.

        Only a prioritised state whose storage is `Device` has this attribute.
        """
        if isinstance(self.wrapped, PlainArrays):
            return self.wrapped.sum_tree_state or refuse(_OWNER, "sum_tree_state")
        buffer = _time_axis.device_buffer(self.wrapped)
        if buffer is None or not isinstance(buffer.sampler, Prioritized):
            refuse(_OWNER, "sum_tree_state")
        return _time_axis.sum_tree(buffer, self.wrapped, self.current_index)

    def __getattr__(self, name: str) -> NoReturn:
        refuse(_OWNER, name)


PrioritisedTrajectoryBufferState = TrajectoryBufferState


def is_plain(state: Any) -> bool:
    """Tells whether a state keeps its steps in plain arrays, as Flashbax's own states do.

    Raises:
        TypeError: If it is no state at all.
    """
    if isinstance(state, TrajectoryBufferState):
        return isinstance(state.wrapped, PlainArrays)
    if all(hasattr(state, name) for name in ("experience", "current_index", "is_full")):
        return True
    fix = " Pass buffer.wrap(state)." if isinstance(state, State) else ""
    raise TypeError(f"`state` must come from this buffer's init; got {type(state)}.{fix}")


def buffer_of(state: TrajectoryBufferState) -> Buffer:
    """Returns the buffer for a function that is given a factory's state and no buffer."""
    buffer = _time_axis.device_buffer(state.wrapped)
    if buffer is None:
        raise TypeError(
            "A Host or Disk state works only with its own buffer's functions, such as buffer.add "
            "and buffer.sample."
        )
    return buffer
