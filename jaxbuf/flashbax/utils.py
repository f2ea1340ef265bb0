"""The helpers of `flashbax.utils` that measure a state or a batch."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbuf._xla import explicit_transfers
from jaxbuf.flashbax import _plain


def get_tree_shape_prefix(tree: Any, n_axes: int = 1) -> tuple[int, ...]:
    """Returns the sizes of the leading axes that all leaves of a pytree share.

    Args:
        tree: A pytree of arrays.
        n_axes: The number of leading axes. All leaves must agree on their sizes.
    """
    return _plain.leading_shape(tree, n_axes)


@explicit_transfers
def get_timestep_count(buffer_state: Any) -> Array:
    """Returns the number of steps that a state holds, over all its streams.

    Args:
        buffer_state: A state whose storage is `Device`.
    """
    streams, length = _plain.shape(buffer_state)
    return streams * jnp.where(buffer_state.is_full, length, buffer_state.current_index)
