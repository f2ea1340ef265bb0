"""Joins a writer's checked calls into one batch for the network, and takes it apart again."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbuf._runtime.adding import NewSteps
from jaxbuf._step.spec import Spec

MOST_STEPS = 256
"""A batch is sent once it has so many steps for each stream, or `MOST_BYTES`."""
MOST_BYTES = 1 << 22
_MOST_PADDED_BYTES = 1 << 19


class StepBatch(NamedTuple):
    """Steps with the leading axes `[T, S]`, as NumPy arrays."""

    leaves: list[np.ndarray]
    terminated: np.ndarray
    truncated: np.ndarray
    mask: np.ndarray
    priority: np.ndarray | None
    final: dict[int, np.ndarray] | None
    """It has values only for the steps that end an episode, in row-major order, since sending
    every next observation would double the traffic."""

    @classmethod
    def of(cls, steps: NewSteps) -> "StepBatch":
        """Converts checked NumPy steps that have a time axis."""
        given: Any = steps
        shape = given.leaves[0].shape[:2]
        terminated = np.zeros(shape, bool) if given.terminated is None else given.terminated
        truncated = np.zeros(shape, bool) if given.truncated is None else given.truncated
        mask = np.ones(shape, bool) if given.mask is None else given.mask
        batch = cls(given.leaves, terminated, truncated, mask, given.priority, None)
        ends = batch.ends
        if given.final is None or not ends.any():
            return batch
        return batch._replace(final={i: values[ends] for i, values in given.final.items()})

    @property
    def ends(self) -> np.ndarray:
        return (self.terminated | self.truncated) & self.mask

    def padded(self) -> "StepBatch":
        """Adds masked steps, so that batches of small steps all have one length.

        Each other length is a program to compile, during which the learner cannot sample.
        """
        length = len(self.mask)
        if not length:
            return self
        affordable = _MOST_PADDED_BYTES * length // max(_bytes_of(self), 1)
        extra = min(MOST_STEPS, 1 << affordable.bit_length() >> 1) - length
        if extra <= 0:
            return self

        def pad(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array, np.zeros((extra, *array.shape[1:]), array.dtype)])

        # `final` has no time axis, and no masked step ends an episode.
        return jax.tree.map(pad, self._replace(final=None))._replace(final=self.final)

    def arguments(self, spec: Spec) -> dict[str, Any]:
        """Returns the arguments of `extend` that add these steps."""
        final = None
        if self.final is not None:
            ends = self.ends
            dense = {i: np.zeros(self.leaves[i].shape, self.leaves[i].dtype) for i in self.final}
            for i, values in self.final.items():
                dense[i][ends] = values
            final = spec.partial(dense)
        return {
            "steps": spec.tree.unflatten(self.leaves),
            "terminated": self.terminated,
            "truncated": self.truncated,
            "mask": self.mask,
            "priority": self.priority,
            "final": final,
        }


class Batcher:
    """Holds the calls that have not been sent. One `extend` must be able to add them all."""

    def __init__(self) -> None:
        self._parts: list[StepBatch] = []
        self._steps = 0
        self._bytes = 0
        self._ending: StepBatch | None = None
        """A part that ends an episode. All such parts have the same leaves in `final`, or none."""

    def __bool__(self) -> bool:
        return bool(self._parts)

    def accepts(self, part: StepBatch) -> bool:
        """Returns whether `part` can be joined with the calls so far."""
        if not self._parts:
            return True
        if (part.priority is None) != (self._parts[0].priority is None):
            return False
        if self._ending is None or _final_leaves(part) == _final_leaves(self._ending):
            return True
        return not part.ends.any()

    def is_full_with(self, part: StepBatch) -> bool:
        steps = self._steps + len(part.mask)
        return steps >= MOST_STEPS or self._bytes + _bytes_of(part) >= MOST_BYTES

    def append(self, part: StepBatch) -> None:
        if self._ending is None and part.ends.any():
            self._ending = part
        self._parts.append(part)
        self._steps += len(part.mask)
        self._bytes += _bytes_of(part)

    def joined(self) -> StepBatch:
        if len(self._parts) == 1:
            return self._parts[0]
        leaves, terminated, truncated, mask, priority, final = zip(*self._parts, strict=True)
        finals = [x for x in final if x is not None]
        return StepBatch(
            [np.concatenate(values) for values in zip(*leaves, strict=True)],
            np.concatenate(terminated),
            np.concatenate(truncated),
            np.concatenate(mask),
            None if priority[0] is None else np.concatenate(priority),
            {i: np.concatenate([x[i] for x in finals]) for i in finals[0]} if finals else None,
        )


def _final_leaves(part: StepBatch) -> set[int] | None:
    return None if part.final is None else set(part.final)


def _bytes_of(part: StepBatch) -> int:
    return sum([leaf.nbytes for leaf in part.leaves])
