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
    """Returns a leaf with a new axis of its `frames` latest values, oldest first.

    Give it to any view as `stack={"obs": Stack(4)}`, or just `stack={"obs": 4}`. Name a nested
    leaf by a tuple of keys. A step whose earlier frames were overwritten starts no item.

    Args:
        frames: How many, the step's own included.
        fill: What stands for frames from before the episode: its `"first"` frame, or `"zeros"`.
        axis: Where the new axis goes among the leaf's own.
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
    """Returns for each row of `[N, W]` windows where in the window its episode begins, or 0."""
    position = lax.broadcasted_iota(jnp.int32, marks.shape, 1)
    return lax.cummax(jnp.where(has(marks, FIRST), position, 0), axis=1)


def picks(stack: Stack, source: Array, exists: Array, mask: Array, rows: int) -> Array:
    """Returns the picks of `[N, L]` stacks, for a request with so many `rows` for each item.

    `source` is `[N, L, frames]`: each frame's row among its item's. `exists` is false for the
    frames from before the episode, and `mask` is `[N, L]`.
    """
    keep = jnp.broadcast_to(mask[..., None], source.shape)
    if stack.fill == "zeros":
        keep &= exists
    return jnp.where(keep, source + _xla.iota(len(mask))[:, None, None] * rows, -1)
