"""Reads the priorities in `state.sum_tree_state`. A buffer's `set_priorities` changes them."""

from jax import Array
from jax.typing import ArrayLike

from jaxbuf._xla import explicit_transfers
from jaxbuf.flashbax._sum_tree import SumTreeState

__all__ = ["SumTreeState", "get", "get_batch"]


@explicit_transfers
def get(state: SumTreeState, node_index: ArrayLike) -> Array:
    """Returns the priorities of some items, raised to the priority exponent.

    Args:
        state: A buffer state's `sum_tree_state`.
        node_index: One or more of the `indices` that `sample` returns.
    """
    return state.masses[node_index]


def get_batch(state: SumTreeState, node_indices: ArrayLike) -> Array:
    """Returns the priorities of some items, raised to the priority exponent, as `get` does.

    Args:
        state: A buffer state's `sum_tree_state`.
        node_indices: Some of the `indices` that `sample` returns.
    """
    return get(state, node_indices)
