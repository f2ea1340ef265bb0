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
    """The `experience` in a sample from a flat buffer.

    Attributes:
        first: The sampled steps.
        second: The step that followed each of them.
    """

    first: Experience
    second: Experience


@mappable(frozen=True)
class TrajectoryBufferSample(Generic[Experience]):
    """The result of a buffer's `sample`.

    Attributes:
        experience: The sampled data, with the batch axis first.
    """

    experience: Experience


@mappable(frozen=True)
class PrioritisedTrajectoryBufferSample(TrajectoryBufferSample[Experience]):
    """The result of a prioritised buffer's `sample`.

    Attributes:
        experience: The sampled data, with the batch axis first.
        indices: A number that identifies each sampled item, to pass to `set_priorities`.
        probabilities: The probability with which each item was drawn.
    """

    indices: Indices
    probabilities: Probabilities


TransitionSample = TrajectoryBufferSample
PrioritisedTransitionSample = PrioritisedTrajectoryBufferSample
