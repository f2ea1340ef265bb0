"""The arguments of `add` and `extend`: as given, once checked, and the rules that check them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxbuf._step import inputs
from jaxbuf._step.spec import Spec, Step, show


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


Streams = int | range | None
"""The streams that a call adds to: one, whose steps have no stream axis; several; or all."""


@dataclasses.dataclass(frozen=True)
class StepRules:
    """What a buffer accepts as steps. It can be pickled, and NumPy steps need no JAX backend."""

    streams: int | None
    rows: int
    """The rows in each stream's ring."""
    needs_flags: bool
    takes_final: bool
    prioritized: bool

    def stream_axis(self, stream: Streams) -> tuple[int, ...]:
        """Returns the size of the stream axis in a call that adds to `stream`, or no axis."""
        if stream is None:
            return () if self.streams is None else (self.streams,)
        return (len(stream),) if isinstance(stream, range) else ()

    def check_range(self, name: str, streams: Any) -> range:
        """Checks that `streams` is a rising range of the buffer's streams, and returns it."""
        if not isinstance(streams, range):
            raise TypeError(f"{name} must be a range, such as range(8, 16); got {streams!r:.80}.")
        count = self.streams or 1
        if not streams or streams.step < 0 or streams[0] < 0 or streams[-1] >= count:
            raise ValueError(
                f"{name} must be a rising range with at least one of the buffer's streams, which "
                f"are range({count}); got {streams}. For more streams, raise Buffer's streams=."
            )
        return streams

    def example(self, steps: Step, stream: Streams, timed: bool) -> Any:
        """Returns the shapes and dtypes of one step of one stream, without the leading axes."""
        spec = Spec.of(steps)
        stream_axis = self.stream_axis(stream)
        axes = timed + len(stream_axis)
        for leaf in spec.leaves:
            if len(leaf.shape) < axes or leaf.shape[timed:axes] != stream_axis:
                raise ValueError(
                    f"Leaf '{show(leaf.path)}' has shape {leaf.shape}, but "
                    f"{self._hint(stream, timed)}."
                )
        return spec.tree.unflatten(
            jax.ShapeDtypeStruct(leaf.shape[axes:], leaf.dtype) for leaf in spec.leaves
        )

    def has_time_axis(self, spec: Spec, steps: Step, stream: Streams) -> bool:
        """Returns whether `add` was given several steps at once, as RLlib does it."""
        axes = len(self.stream_axis(stream)) + 1
        pairs = zip(inputs.flatten(spec, steps, "step"), spec.leaves, strict=True)
        return all(np.ndim(value) == axes + len(leaf.shape) for value, leaf in pairs)

    def check(
        self, spec: Spec, given: AddArguments, *, timed: bool, stream: Streams = None
    ) -> NewSteps:
        """Checks the arguments of `add`, or with `timed` those of `extend`."""
        name = "steps" if timed else "step"
        hint = self._hint(stream, timed)
        values = inputs.flatten(spec, given.steps, name)
        leading = self.stream_axis(stream)
        if timed:
            leading = (inputs.length(spec, values), *leading)
        leaves = [
            inputs.conform(leaf, value, leading, name, hint)
            for leaf, value in zip(spec.leaves, values, strict=True)
        ]
        terminated = inputs.flag(given.terminated, (leading,), "terminated", hint)
        truncated = inputs.flag(given.truncated, (leading,), "truncated", hint)
        mask = inputs.flag(given.mask, (leading,), "mask", hint)
        flagged = terminated is not None or truncated is not None
        self._check_episode_ends(flagged, closes=given.final is not None)
        final = None
        if given.final is not None:
            final = inputs.subtree(spec, given.final, leading, "final", hint)
        priority = None
        if given.priority is not None:
            priority = inputs.priorities(
                given.priority, leading, "priority", f"{hint}, or one number"
            )
        if not self.prioritized:
            priority = None
        return NewSteps(leaves, terminated, truncated, mask, final, priority)

    def _hint(self, stream: Streams, timed: bool) -> str:
        streams = len(stream) if isinstance(stream, range) else self.streams
        return inputs.axes_hint(streams, timed, one_stream=isinstance(stream, int))

    def _check_episode_ends(self, flagged: bool, closes: bool) -> None:
        """Checks that a write has the episode flags it needs, and `final` only where it can.

        `flagged` says whether the caller gave either flag, and `closes` whether it gave `final`.
        """
        if closes and not self.takes_final:
            raise ValueError(
                "Steps() has no use for `final`, since no item reads a next observation. Leave it "
                "out, or use view=Transitions(...)."
            )
        if closes and self.rows < 2:
            raise ValueError("`final` needs at least 2 rows in each stream. Raise the capacity.")
        if not flagged and (closes or self.needs_flags):
            raise ValueError(
                "This buffer needs to know where episodes end: pass terminated= and truncated= as "
                "env.step returned them. For data without episodes, pass terminated=False."
            )


def check_truncation_mask(mask: Any, streams: range) -> Any:
    """Checks the mask of a writer's `truncate`. None stands for all the writer's streams."""
    hint = f"the writer has {len(streams)} streams"
    return inputs.flag(True if mask is None else mask, ((len(streams),),), "mask", hint)
