"""The `leaves=` argument, with which a call reads only some of a step's leaves."""

import dataclasses
from typing import Any

import jax

from jaxbuf._step import checks
from jaxbuf._step.spec import LeafPath, Spec


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LeafChoice:
    """Names the leaves to read. It is a pytree without arrays, so jit compiles each choice once."""

    paths: tuple[LeafPath, ...]


def check_leaves(leaves: Any) -> LeafChoice | None:
    """Checks a `leaves=` argument. None stands for all leaves, and passes through."""
    if leaves is None or isinstance(leaves, LeafChoice):
        return leaves
    return LeafChoice(checks.leaf_paths("leaves", leaves))


def chosen(spec: Spec, choice: LeafChoice | None) -> tuple[int, ...]:
    """Returns the positions of the chosen leaves."""
    if choice is None:
        return tuple(range(len(spec.leaves)))
    return tuple(sorted({i for path in choice.paths for i in spec.find(path, "leaves")}))
