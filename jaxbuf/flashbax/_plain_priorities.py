"""Priorities for the functions that work without a factory, as one flat array of masses.

Item `i` of a stream starts at place `i * period`. Adding and drawing pass over all the masses.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbuf._step import inputs
from jaxbuf.flashbax import _plain
from jaxbuf.flashbax._samples import PrioritisedTrajectoryBufferSample
from jaxbuf.flashbax._state import TrajectoryBufferState
from jaxbuf.flashbax._sum_tree import SumTreeState


def empty(example: Any, streams: int, length: int, period: int) -> TrajectoryBufferState:
    masses = jnp.zeros(streams * (length // period), jnp.float32)
    return _with_tree(_plain.empty(example, streams, length), SumTreeState(masses, jnp.float32(1)))


def add(state: Any, batch: Any, sequence_length: int, period: int) -> TrajectoryBufferState:
    """Appends steps, and gives the highest mass so far to the items that they complete."""
    tree = _tree(state, period)
    state = _plain.write(state, batch)
    streams, length = _plain.shape(state)
    oldest, count = _plain.stored(state)
    starts = jnp.arange(length // period, dtype=oldest.dtype) * period
    steps_after_item = count - (starts - oldest) % length - sequence_length
    is_new = steps_after_item < _plain.leading_shape(batch, 2)[1]
    masses = jnp.where(is_new[None], tree.max_recorded_priority, tree.masses.reshape(streams, -1))
    masses = jnp.where(steps_after_item[None] >= 0, masses, 0)
    return _with_tree(state, dataclasses.replace(tree, masses=masses.reshape(-1)))


def sample(
    state: Any, key: Array, batch_size: int, sequence_length: int, period: int
) -> PrioritisedTrajectoryBufferSample:
    """Draws in proportion to the masses, from any prioritised `Device` state."""
    masses = _tree(state, period).masses
    # A parallel sum may round upwards at a mass of 0, which would let that item be drawn.
    bounds = jax.lax.cummax(jnp.where(masses > 0, jnp.cumsum(masses), 0))
    total = bounds[-1]
    points = jax.random.uniform(key, (batch_size,), total.dtype) * total
    points = jnp.minimum(points, jnp.nextafter(total, 0))
    indices = jnp.searchsorted(bounds, points, side="right") % len(masses)
    stream, item = jnp.divmod(indices, _plain.shape(state)[1] // period)
    return PrioritisedTrajectoryBufferSample(
        experience=_plain.sequences(state, stream, item * period, sequence_length),
        indices=indices,
        probabilities=jnp.where(total > 0, masses[indices] / total, 0),
    )


def update(state: Any, indices: Array, priorities: Array, exponent: float) -> TrajectoryBufferState:
    """Sets priorities by the rules of `Buffer.update_priorities`, with its floor under a mass."""
    tree = _tree(state)
    hint = f"`indices` has shape {jnp.shape(indices)}"
    priorities = jnp.abs(inputs.priorities(priorities, jnp.shape(indices), "priorities", hint))
    new = jnp.maximum(jnp.where(priorities == 0, 0, priorities**exponent), 1e-25)
    applies = jnp.isfinite(priorities) & (tree.masses[indices] > 0)
    given = jnp.zeros_like(tree.masses).at[indices].max(jnp.where(applies, new, 0))
    masses = jnp.where(given > 0, given, tree.masses)
    highest = jnp.maximum(tree.max_recorded_priority, given.max())
    return _with_tree(state, SumTreeState(masses, highest))


def _tree(state: Any, period: int | None = None) -> SumTreeState:
    tree = getattr(state, "sum_tree_state", None)
    if not isinstance(tree, SumTreeState):
        raise TypeError(
            "`state` must come from jaxbuf.flashbax's prioritised_init, or from a prioritised "
            "buffer on Device."
        )
    streams, length = _plain.shape(state)
    if period is not None and len(tree.masses) != streams * (length // period):
        raise ValueError(f"This state was made for another period than {period}.")
    return tree


def _with_tree(state: TrajectoryBufferState, tree: SumTreeState) -> TrajectoryBufferState:
    arrays = dataclasses.replace(state.wrapped, sum_tree_state=tree)
    return dataclasses.replace(state, wrapped=arrays)
