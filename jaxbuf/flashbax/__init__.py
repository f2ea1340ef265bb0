"""Runs a Flashbax program on jaxbuf, through `import jaxbuf.flashbax as fbx`.

The `make_` functions take Flashbax's arguments, and one more keyword, `storage`. The modules have
the same names as Flashbax's, so a program only has to change the package in its imports.
"""
# ruff: noqa: F401

from jaxbuf.flashbax import _refusals, buffers, utils, vault
from jaxbuf.flashbax._buffer import PrioritisedTrajectoryBuffer, TrajectoryBuffer
from jaxbuf.flashbax._building import AnyStorage
from jaxbuf.flashbax._functions import BufferFunctions
from jaxbuf.flashbax._samples import (
    ExperiencePair,
    PrioritisedTrajectoryBufferSample,
    TrajectoryBufferSample,
)
from jaxbuf.flashbax._state import TrajectoryBufferState
from jaxbuf.flashbax.buffers import (
    flat_buffer,
    item_buffer,
    make_flat_buffer,
    make_item_buffer,
    make_prioritised_flat_buffer,
    make_prioritised_item_buffer,
    make_prioritised_trajectory_buffer,
    make_trajectory_buffer,
    mixer,
    prioritised_flat_buffer,
    prioritised_item_buffer,
    prioritised_trajectory_buffer,
    trajectory_buffer,
    trajectory_queue,
)

__all__ = [
    "make_flat_buffer",
    "make_item_buffer",
    "make_prioritised_flat_buffer",
    "make_prioritised_item_buffer",
    "make_prioritised_trajectory_buffer",
    "make_trajectory_buffer",
]
_Functions = BufferFunctions  # Buffers that jaxbuf 0.3 pickled look for this name.
__getattr__ = _refusals.for_module(__name__)
