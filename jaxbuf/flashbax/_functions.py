"""The functions of a factory's buffer, which translate Flashbax's calls into a `Buffer`'s."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import Batch, Buffer, Device, Prioritized, Slices, State
from jaxbuf._xla import explicit_transfers
from jaxbuf.flashbax import _plain, _time_axis
from jaxbuf.flashbax._buffer import PrioritisedTrajectoryBuffer, TrajectoryBuffer
from jaxbuf.flashbax._samples import (
    ExperiencePair,
    PrioritisedTrajectoryBufferSample,
    TrajectoryBufferSample,
)
from jaxbuf.flashbax._state import TrajectoryBufferState, buffer_of, is_plain


@dataclasses.dataclass(frozen=True)
class BufferFunctions:
    """A buffer's functions. `add` takes steps with a batch axis, a time axis, both or neither."""

    buffer: Buffer
    batch_size: int
    min_rows: int
    batches: bool
    sequences: bool
    pairs: bool = False
    period: int = 1

    def __post_init__(self) -> None:
        rows = _time_axis.length(self.buffer)
        if not 0 <= self.min_rows <= rows:
            raise ValueError(
                f"can_sample would wait for {self.min_rows} steps on a time axis that holds "
                f"{rows}. Lower the minimum length, or raise the maximum."
            )

    @classmethod
    def writing_to(cls, state: TrajectoryBufferState) -> "BufferFunctions":
        """Returns functions whose `add` and `set_priorities` suit a factory's `Device` state."""
        buffer = buffer_of(state)
        period = _time_axis.stride(buffer)
        return cls(buffer, batch_size=1, min_rows=0, batches=True, sequences=True, period=period)

    @property
    def _prioritised(self) -> bool:
        return isinstance(self.buffer.sampler, Prioritized)

    def bundled(self) -> Any:
        common = (self.init, self.add, self.sample, self.can_sample, self.buffer)
        if self._prioritised:
            return PrioritisedTrajectoryBuffer(*common, self.set_priorities)
        return TrajectoryBuffer(*common)

    @explicit_transfers
    def init(self, experience: Any) -> TrajectoryBufferState:
        return TrajectoryBufferState(self.buffer.init(experience), jnp.int32(0), jnp.bool_(False))

    @explicit_transfers
    def add(self, state: TrajectoryBufferState, batch: Any) -> TrajectoryBufferState:
        steps = jax.tree.map_with_path(self._time_first, batch)
        if self._takes_as_plain(state):
            return self._add_to_plain(state, steps)
        try:
            wrapped = self.buffer.extend(state.wrapped, steps)
        except ValueError as error:
            error.add_note(f"That is after putting time first. {self._axes()}")
            raise
        rows = _time_axis.length(self.buffer)
        end = state.current_index + len(jax.tree.leaves(steps)[0])
        is_full = state.is_full | (end >= rows)
        return TrajectoryBufferState(wrapped, jax.lax.rem(end, np.int32(rows)), is_full)

    @explicit_transfers
    def sample(self, state: TrajectoryBufferState, rng_key: chex.PRNGKey) -> Any:
        if self._takes_as_plain(state):
            return TrajectoryBufferSample(experience=self._sample_plain(state, rng_key))
        batch = self._draw(state.wrapped, rng_key)
        experience = self._paired(batch.data)
        if not self._prioritised:
            return TrajectoryBufferSample(experience=experience)
        rows = _time_axis.length(self.buffer)
        # After a clear, the time axis begins at another slot than the first.
        shift = state.current_index - _time_axis.cursor(self.buffer, state.wrapped)
        place = (batch.index.slot + shift) % rows
        return PrioritisedTrajectoryBufferSample(
            experience=experience,
            indices=(batch.index.stream * rows + place) // self.period,
            probabilities=batch.probability,
        )

    @explicit_transfers
    def can_sample(self, state: TrajectoryBufferState) -> Array:
        self._takes_as_plain(state)
        return state.is_full | (state.current_index >= self.min_rows)

    @explicit_transfers
    def set_priorities(
        self, state: TrajectoryBufferState, indices: Array, priorities: Array
    ) -> TrajectoryBufferState:
        self._takes_as_plain(state)
        rows = _time_axis.length(self.buffer)
        stream, place = jnp.divmod(jnp.asarray(indices) * self.period, rows)
        index = _time_axis.index(self.buffer, state.wrapped, state.current_index, stream, place)
        wrapped = self.buffer.update_priorities(state.wrapped, index, priorities)
        return dataclasses.replace(state, wrapped=wrapped)

    def _takes_as_plain(self, state: Any) -> bool:
        """Tells whether the state is plain arrays, and refuses one that this buffer cannot use."""
        if not is_plain(state):
            return False
        if self._prioritised or not isinstance(self.buffer.storage, Device):
            raise TypeError(
                "Only a uniform buffer on Device takes a state of plain arrays, such as that of "
                "Vault.read. Add its experience to a state from this buffer's init."
            )
        return True

    def _axes(self) -> str:
        streams = self.buffer.streams
        axes = [f"add_batch_size={streams}" if streams else "batch"] * self.batches
        axes += ["time"] * self.sequences
        return (
            f"This buffer's add takes [{', '.join([*axes, '...'])}], with the example's shape last."
        )

    def _time_first(self, path: Any, leaf: Any) -> Any:
        streams = self.buffer.streams
        leaf = leaf if hasattr(leaf, "shape") else jnp.asarray(leaf)
        if leaf.ndim < self.batches + self.sequences or (streams and len(leaf) != streams):
            name = f"batch{jax.tree_util.keystr(path)}"
            raise ValueError(f"{name} has shape {leaf.shape}. {self._axes()}")
        leaf = leaf if self.batches else leaf[None]
        leaf = leaf if self.sequences else leaf[:, None]
        if streams:
            return leaf.swapaxes(0, 1)
        return leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])

    def _add_to_plain(self, state: Any, steps: Any) -> Any:
        if self.buffer.streams:
            return _plain.add(state, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps))
        return _plain.add(state, jax.tree.map(lambda leaf: leaf[None], steps))

    def _draw(self, state: State, key: chex.PRNGKey) -> Batch:
        buffer = self.buffer
        if self._prioritised or self.period == 1:
            return buffer.sample(state, key, self.batch_size)[1]
        # Flashbax counts these periods from the oldest step, which a stride does not.
        starts = (buffer.num_items(state, per_stream=True)[0] - 1) // self.period + 1
        limits = jnp.stack([jnp.int32(buffer.streams or 1), starts])[:, None]
        stream, start = jax.random.randint(key, (2, self.batch_size), 0, limits)
        return buffer.read(state, buffer.index(state, stream, start * self.period))[1]

    def _sample_plain(self, state: Any, key: chex.PRNGKey) -> Any:
        view = self.buffer.view
        if not isinstance(view, Slices):
            return _at_time(_plain.sample(state, key, self.batch_size, 1, 1), 0)
        return self._paired(_plain.sample(state, key, self.batch_size, view.length, self.period))

    def _paired(self, steps: Any) -> Any:
        return ExperiencePair(_at_time(steps, 0), _at_time(steps, 1)) if self.pairs else steps


def _at_time(sequences: Any, time: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[:, time], sequences)
