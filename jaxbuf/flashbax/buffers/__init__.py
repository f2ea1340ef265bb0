"""The modules of `flashbax.buffers`, and their factories."""
# ruff: noqa: F401

from jaxbuf.flashbax import _refusals
from jaxbuf.flashbax.buffers import mixer, sum_tree, trajectory_queue
from jaxbuf.flashbax.buffers.flat_buffer import make_flat_buffer
from jaxbuf.flashbax.buffers.item_buffer import make_item_buffer
from jaxbuf.flashbax.buffers.prioritised_flat_buffer import make_prioritised_flat_buffer
from jaxbuf.flashbax.buffers.prioritised_item_buffer import make_prioritised_item_buffer
from jaxbuf.flashbax.buffers.prioritised_trajectory_buffer import make_prioritised_trajectory_buffer
from jaxbuf.flashbax.buffers.trajectory_buffer import make_trajectory_buffer

__getattr__ = _refusals.for_module(__name__)
