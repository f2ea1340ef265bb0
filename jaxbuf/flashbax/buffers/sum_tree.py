"""Reads the priorities in `state.sum_tree_state`. A buffer's `set_priorities` changes them."""

from jax import Array
from jax.typing import ArrayLike

from jaxbuf._xla import explicit_transfers
from jaxbuf.flashbax._sum_tree import SumTreeState

__all__ = ["SumTreeState", "get", "get_batch"]


@explicit_transfers
def get(state: SumTreeState, node_index: ArrayLike) -> Array:
    """Returns the priorities of the items at some `indices`, raised to the exponent."""
    return state.masses[node_index]


def get_batch(state: SumTreeState, node_indices: ArrayLike) -> Array:
    """Is the same as `get`."""
    return get(state, node_indices)
