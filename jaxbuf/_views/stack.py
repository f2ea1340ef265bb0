"""Frame stacking: each frame is stored once, and stacks are built when they are sampled."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._step import checks
from jaxbuf._step.spec import LeafPath, Spec, show
from jaxbuf._timeline.ring import FIRST, has


@dataclasses.dataclass(frozen=True)
class Stack:
    """Makes a view return a leaf as a stack of its latest values, such as the last four frames.

    Each frame is stored once, and the stacks are built when you sample. The leaf gets a new axis of
    size `frames`, with the oldest frame first. No item starts at a step whose earlier frames have
    been overwritten.

    Pass it to any view but `Windows` as `stack={"obs": Stack(4)}`, or more briefly as
    `stack={"obs": 4}`. To name a nested leaf, use a tuple of keys.

    Args:
        frames: The number of frames in a stack, including the step's own.
        fill: What replaces the frames from before the episode began. `"first"` repeats the
            episode's first frame, and `"zeros"` uses zeros.
        axis: Where the new axis goes among the leaf's own axes. By default it is the last.
    """

    frames: int
    fill: str = "first"
    axis: int = -1

    def __post_init__(self) -> None:
        checks.one_of("Stack's fill", self.fill, "first", "zeros")
        checks.settle(
            self,
            frames=checks.integer("Stack's frames", self.frames, maximum=1 << 16),
            axis=checks.integer("Stack's axis", self.axis, -64, 64),
        )


Stacks = tuple[tuple[LeafPath, Stack], ...]


def freeze_stacks(stack: Any) -> Stacks:
    """Returns a view's `stack` argument in a hashable form."""
    if stack is None:
        return ()
    frozen = isinstance(stack, tuple) and all(isinstance(x, tuple) and len(x) == 2 for x in stack)
    if not frozen and not isinstance(stack, Mapping):
        raise TypeError(f"stack maps leaves to frames, such as {{'obs': 4}}; got {stack!r}.")
    pairs = (
        (checks.leaf_path("stack", name), how if isinstance(how, Stack) else Stack(how))
        for name, how in dict(stack).items()
    )
    return tuple(sorted(pairs, key=lambda pair: pair[0]))


def lookback(stacks: Stacks) -> int:
    """Returns how many rows before a step the deepest stack reaches."""
    return max((stack.frames - 1 for _, stack in stacks), default=0)


def stacked_leaves(stacks: Stacks, spec: Spec) -> dict[int, Stack]:
    """Returns the stack of each leaf that has one. Of two paths to a leaf, the longer decides."""
    found = {i: stack for path, stack in stacks for i in spec.find(path, "stack")}
    for i, stack in found.items():
        leaf = spec.leaves[i]
        if not -len(leaf.shape) - 1 <= stack.axis <= len(leaf.shape):
            raise ValueError(
                f"Stack's axis {stack.axis} does not fit '{show(leaf.path)}', which is {leaf}. "
                f"Choose one from {-len(leaf.shape) - 1} to {len(leaf.shape)}."
            )
    return found


def episode_floor(marks: Array) -> Array:
    """Takes the marks of `[N, W]` windows, and returns where each row's episode begins in them.

    That position is 0 if the episode began before the window.
    """
    position = lax.broadcasted_iota(jnp.int32, marks.shape, 1)
    return lax.cummax(jnp.where(has(marks, FIRST), position, 0), axis=1)


def picks(stack: Stack, source: Array, exists: Array, mask: Array, rows: int) -> Array:
    """Returns the picks of `[N, L]` stacks, as `_arrays/frames.py` defines them.

    The request has `rows` rows for each item. `source` is `[N, L, frames]`, and gives each frame's
    position among the rows of its item. `exists` is false for the frames from before the episode,
    and the `[N, L]` `mask` says which stacks are wanted.
    """
    keep = jnp.broadcast_to(mask[..., None], source.shape)
    if stack.fill == "zeros":
        keep &= exists
    return jnp.where(keep, source + _xla.iota(len(mask))[:, None, None] * rows, -1)
