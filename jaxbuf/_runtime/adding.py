"""The arguments of `add` and `extend`: as the caller gave them, and once they are checked."""

from typing import Any, NamedTuple

from jax import Array

from jaxbuf._step.spec import Step


class AddArguments(NamedTuple):
    """What a caller passed to `add` or `extend`, unchecked. `Buffer.add` explains each field."""

    steps: Step
    terminated: Any
    truncated: Any
    final: Any
    mask: Any
    priority: Any


class NewSteps(NamedTuple):
    """Checked arguments, as the compiled programs take them. All arrays begin with the same axes.

    `leaves` is in the order of `Spec.leaves`, and the keys of `final` are positions in that list.
    """

    leaves: list[Array]
    terminated: Array | None
    truncated: Array | None
    mask: Array | None
    final: dict[int, Array] | None
    priority: Array | None
