"""What `sample` returns."""

from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from jax import Array

if TYPE_CHECKING:
    from dataclasses import dataclass as mappable
else:  # Flashbax's samples can also be read as mappings.
    from chex import dataclass as mappable

Experience = TypeVar("Experience")
Indices = Array
Priorities = Array
Probabilities = Array


class ExperiencePair(NamedTuple, Generic[Experience]):
    """A flat buffer's `experience`: some steps, and those that followed them."""

    first: Experience
    second: Experience


@mappable(frozen=True)
class TrajectoryBufferSample(Generic[Experience]):
    """What `sample` returns."""

    experience: Experience


@mappable(frozen=True)
class PrioritisedTrajectoryBufferSample(TrajectoryBufferSample[Experience]):
    """What a prioritised buffer's `sample` returns. `indices` is for `set_priorities`."""

    indices: Indices
    probabilities: Probabilities


TransitionSample = TrajectoryBufferSample
PrioritisedTransitionSample = PrioritisedTrajectoryBufferSample
