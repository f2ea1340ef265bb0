"""A prioritised state's masses, in the form that Flashbax shows them."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxbuf import _xla


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SumTreeState:
    """A read-only copy of each item's *mass*, which is its priority raised to the exponent.

    Attributes:
        masses: One mass for each of the `indices` that `sample` can return. It is 0 where there is
            no item.
        max_recorded_priority: The highest mass so far, which new items get.
    """

    masses: Array
    max_recorded_priority: Array

    @property
    @_xla.explicit_transfers
    def nodes(self) -> Array:
        """The sums of the masses as a binary tree, flattened level by level from the root."""
        *lanes, count = self.masses.shape
        padding = (1 << (count - 1).bit_length()) - count
        levels = [jnp.pad(self.masses, [(0, 0)] * len(lanes) + [(0, padding)])]
        while levels[0].shape[-1] > 1:
            levels.insert(0, levels[0].reshape(*lanes, -1, 2).sum(axis=-1))
        return jnp.concatenate(levels, axis=-1)
