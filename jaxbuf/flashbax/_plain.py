"""Adds to and draws from states whose steps are plain arrays `[batch, time, ...]`.

`Vault.read` returns such a state, and so do the functions that work without a factory. The arrays'
shapes decide its size, whatever the buffer that it is given to.
"""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf._step import inputs
from jaxbuf._step.spec import Leaf, path_of
from jaxbuf.flashbax import _time_axis
from jaxbuf.flashbax._state import TrajectoryBufferState, buffer_of, is_plain


def leading_shape(tree: Any, axes: int) -> tuple[int, ...]:
    """Returns the sizes of the first axes, which all leaves must share."""
    shape = np.shape(jax.tree.leaves(tree)[0])[:axes]
    chex.assert_tree_shape_prefix(tree, shape)
    return shape


def shape(state: Any) -> tuple[int, ...]:
    """Returns the number of streams and the length of the time axis, of any `Device` state."""
    if is_plain(state):
        return leading_shape(state.experience, 2)
    buffer = buffer_of(state)
    return buffer.streams or 1, _time_axis.length(buffer)


def stored(state: Any) -> tuple[Array, Array]:
    """Returns the place of each stream's oldest step, and the number of its steps."""
    oldest = jnp.where(state.is_full, state.current_index, 0)
    count = jnp.where(state.is_full, shape(state)[1], state.current_index)
    return oldest, count


def empty(example: Any, streams: int, length: int) -> TrajectoryBufferState:
    def zeros(leaf: Any) -> Array:
        return jnp.zeros((streams, length, *np.shape(leaf)), jnp.result_type(leaf))

    return TrajectoryBufferState(
        experience=jax.tree.map(zeros, example),
        current_index=jnp.int32(0),
        is_full=jnp.bool_(False),
    )


def add(state: Any, batch: Any) -> Any:
    """Appends `[batch, time, ...]` steps, and returns a state of the same class."""
    if hasattr(state, "sum_tree_state"):
        raise TypeError("This state has priorities. Add to it with prioritised_add.")
    return write(state, batch)


def write(state: Any, batch: Any) -> Any:
    """Is `add` that leaves any priorities as they are."""
    streams, length = shape(state)
    count = leading_shape(batch, 2)[-1]
    overwritten = max(count - length, 0)
    places = (state.current_index + jnp.arange(overwritten, count)) % length

    def written(path: Any, held: Any, steps: Any) -> Array:
        held = jnp.asarray(held)
        leaf = Leaf(path_of(path), held.shape[2:], held.dtype)
        hint = "this state takes [batch, time, ...]"
        steps = inputs.conform(leaf, steps, (streams, count), "batch", hint)
        return held.at[:, places].set(steps[:, overwritten:])

    experience = jax.tree.map_with_path(written, state.experience, batch)
    if isinstance(state, TrajectoryBufferState):
        changes = {"wrapped": dataclasses.replace(state.wrapped, experience=experience)}
    else:
        changes = {"experience": experience}
    end = state.current_index + count
    is_full = state.is_full | (end >= length)
    return dataclasses.replace(state, **changes, current_index=end % length, is_full=is_full)


def sequences(state: Any, stream: Array, start: Array, sequence_length: int) -> Any:
    """Returns the `[N, sequence_length, ...]` steps from some places on, of any `Device` state."""
    length = shape(state)[1]
    if sequence_length > length:
        raise ValueError(
            f"Sequences of {sequence_length} steps do not fit this state's time axis of {length}."
        )
    stream = stream[:, None]
    places = (start[:, None] + jnp.arange(sequence_length, dtype=start.dtype)[None]) % length
    if is_plain(state):
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[stream, places], state.experience)
    return _time_axis.read(buffer_of(state), state.wrapped, state.current_index, stream, places)


def sample(state: Any, key: Array, batch_size: int, sequence_length: int, period: int) -> Any:
    """Draws uniformly among the sequences that start every `period` steps from the oldest."""
    oldest, count = stored(state)
    starts = (count - sequence_length) // period + 1
    stream_key, start_key = jax.random.split(key)
    stream = jax.random.randint(stream_key, (batch_size,), 0, shape(state)[0])
    start = jax.random.randint(start_key, (batch_size,), 0, starts)
    return sequences(state, stream, oldest + start * period, sequence_length)
