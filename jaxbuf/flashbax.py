"""Flashbax's interface on a jaxbuf `Buffer`: `import jaxbuf.flashbax as fbx`.

The factories take Flashbax's arguments, and a keyword `storage`. This module reaches the buffer
only through jaxbuf's public API.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import Buffer, Device, Disk, Host, Prioritized, Slices, State, Steps, Uniform
from jaxbuf._xla import explicit_transfers

if TYPE_CHECKING:
    from dataclasses import dataclass as mappable
else:  # Flashbax's samples can also be read as mappings.
    from chex import dataclass as mappable

__all__ = [
    "make_flat_buffer",
    "make_item_buffer",
    "make_prioritised_flat_buffer",
    "make_prioritised_item_buffer",
    "make_prioritised_trajectory_buffer",
    "make_trajectory_buffer",
]
AnyStorage = Device | Host | Disk
_DEVICE = Device()
_INSTEAD = {
    "experience": "Read steps with buffer.wrapped.iter_rows(state.wrapped), or with its index and "
    "read inside jit. Change them with its relabel or update.",
    "replace": "Empty it with buffer.wrap(buffer.wrapped.clear(state.wrapped)), and change steps "
    "with buffer.wrapped.relabel or update.",
    "sum_tree_state": "For the highest priority, use buffer.wrapped.stats(state.wrapped).",
    "running_index": "Count stored steps with buffer.wrapped.size(state.wrapped).",
    "set_priorities": "Make it with one of the make_prioritised_ factories.",
    "make_trajectory_queue": "Use jaxbuf.Buffer(..., sampler=jaxbuf.Online(None)).",
    "make_mixer": "Sample each jaxbuf.Buffer, and join the batches with jaxbuf.mix.",
    "buffers": "The factories are in jaxbuf.flashbax itself.",
    "vault": "Use storage=jaxbuf.Disk(...) and jaxbuf.save, or jaxbuf.datasets.load_vault.",
}


def _refuse(owner: str, name: str) -> NoReturn:
    raise AttributeError(f"{owner} has no attribute {name!r}. {_INSTEAD.get(name, '')}".strip())


def __getattr__(name: str) -> NoReturn:
    _refuse("jaxbuf.flashbax", name)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrajectoryBufferState:
    """A pytree that holds a buffer's steps.

    Attributes:
        wrapped: The `jaxbuf.State`, for the methods of `buffer.wrapped`.
        current_index: The place on the time axis that is written next.
        is_full: Whether all of the time axis has been written.
    """

    wrapped: State
    # These follow from the state. Kept apart, they stay the same in all lanes of a vmap, so a cond
    # on `can_sample` does not run both of its branches.
    current_index: Array
    is_full: Array

    def __getattr__(self, name: str) -> NoReturn:
        _refuse("A jaxbuf.flashbax state", name)


class ExperiencePair(NamedTuple):
    """A flat buffer's `experience`: some steps, and those that followed them."""

    first: Any
    second: Any


@mappable(frozen=True)
class TrajectoryBufferSample:
    """What `sample` returns."""

    experience: Any


@mappable(frozen=True)
class PrioritisedTrajectoryBufferSample(TrajectoryBufferSample):
    """What a prioritised buffer's `sample` returns. `indices` is for `set_priorities`."""

    indices: Array
    probabilities: Array


@dataclasses.dataclass(frozen=True)
class TrajectoryBuffer:
    """What the factories return. None of its functions consumes a state.

    Attributes:
        init: `init(example)` returns an empty state.
        add: `add(state, batch)` returns the next state.
        sample: `sample(state, rng_key)` returns a sample, and no state.
        can_sample: `can_sample(state)` tells whether the minimum length is reached.
        wrapped: The `jaxbuf.Buffer` behind it.
    """

    init: Callable[..., TrajectoryBufferState]
    add: Callable[..., TrajectoryBufferState]
    sample: Callable[..., Any]
    can_sample: Callable[..., Array]
    wrapped: Buffer

    def replace(self, **functions: Any) -> Self:
        """Returns the buffer with other functions, such as `add=jax.jit(buffer.add)`."""
        return dataclasses.replace(self, **functions)

    def close(self, state: TrajectoryBufferState) -> None:
        """Frees the chunks of `Host` or `Disk`, in all of the state's lanes."""
        self.wrapped.close(state.wrapped)

    @explicit_transfers
    def wrap(self, state: State) -> TrajectoryBufferState:
        """Turns a state of `wrapped` into one of this buffer. Its streams must advance together."""
        buffer = self.wrapped

        def position(state: State) -> tuple[Array, Array]:
            if min(x.ndim for x in jax.tree.leaves(state)) > 1:
                return jax.vmap(position)(state)
            size, rows = buffer.size(state, per_stream=True)[0], _rows(buffer)
            # The time axis must begin where an item can start.
            begin = buffer.index(state, 0, 0).slot % getattr(buffer.view, "stride", 1)
            return jnp.where(
                size < rows, size, (_cursor(buffer, state) - begin) % rows
            ), size == rows

        return TrajectoryBufferState(state, *jax.jit(position)(state))

    def __getattr__(self, name: str) -> NoReturn:
        _refuse("This jaxbuf.flashbax buffer", name)


@dataclasses.dataclass(frozen=True)
class PrioritisedTrajectoryBuffer(TrajectoryBuffer):
    """A `TrajectoryBuffer` with `set_priorities(state, indices, priorities)`."""

    set_priorities: Callable[..., TrajectoryBufferState]


def _rows(buffer: Buffer) -> int:
    return buffer.capacity // (buffer.streams or 1)


def _cursor(buffer: Buffer, state: State) -> Array:
    """Returns the slot after the newest row's."""
    return buffer.index(state, 0, -1, rows=True).slot + 1


@dataclasses.dataclass(frozen=True)
class _Functions:
    """A buffer's functions. `add` takes steps with a batch axis, a time axis, both or neither."""

    buffer: Buffer
    batch_size: int
    min_rows: int
    batches: bool
    sequences: bool
    pairs: bool = False
    period: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.min_rows <= _rows(self.buffer):
            raise ValueError(
                f"can_sample would wait for {self.min_rows} steps on a time axis that holds "
                f"{_rows(self.buffer)}. Lower the minimum length, or raise the maximum."
            )

    def bundled(self) -> Any:
        common = (self.init, self.add, self.sample, self.can_sample, self.buffer)
        if isinstance(self.buffer.sampler, Prioritized):
            return PrioritisedTrajectoryBuffer(*common, self.set_priorities)
        return TrajectoryBuffer(*common)

    @explicit_transfers
    def init(self, experience: Any) -> TrajectoryBufferState:
        return TrajectoryBufferState(self.buffer.init(experience), jnp.int32(0), jnp.bool_(False))

    @explicit_transfers
    def add(self, state: TrajectoryBufferState, batch: Any) -> TrajectoryBufferState:
        steps, rows = jax.tree.map_with_path(self._time_first, batch), _rows(self.buffer)
        try:
            wrapped = self.buffer.extend(_unwrapped(state), steps)
        except ValueError as error:
            error.add_note(f"That is after putting time first. {self._axes()}")
            raise
        end = state.current_index + len(jax.tree.leaves(steps)[0])
        full = state.is_full | (end >= rows)
        return TrajectoryBufferState(wrapped, jax.lax.rem(end, np.int32(rows)), full)

    def _axes(self) -> str:
        streams = self.buffer.streams
        axes = [f"add_batch_size={streams}" if streams else "batch"] * self.batches
        axes += ["time"] * self.sequences
        return (
            f"This buffer's add takes [{', '.join([*axes, '...'])}], with the example's shape last."
        )

    def _time_first(self, path: Any, leaf: Any) -> Any:
        leaf, streams = leaf if hasattr(leaf, "shape") else jnp.asarray(leaf), self.buffer.streams
        if leaf.ndim < self.batches + self.sequences or (streams and len(leaf) != streams):
            name = f"batch{jax.tree_util.keystr(path)}"
            raise ValueError(f"{name} has shape {leaf.shape}. {self._axes()}")
        leaf = leaf if self.batches else leaf[None]
        leaf = leaf if self.sequences else leaf[:, None]
        if streams:
            return leaf.swapaxes(0, 1)
        return leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])

    @explicit_transfers
    def sample(self, state: TrajectoryBufferState, rng_key: chex.PRNGKey) -> Any:
        buffer, wrapped = self.buffer, _unwrapped(state)
        prioritised = isinstance(buffer.sampler, Prioritized)
        if prioritised or self.period == 1:
            batch = buffer.sample(wrapped, rng_key, self.batch_size)[1]
        else:  # Flashbax counts these periods from the oldest step, which a stride does not.
            starts = (buffer.num_items(wrapped, per_stream=True)[0] - 1) // self.period + 1
            limits = jnp.stack([jnp.int32(buffer.streams or 1), starts])[:, None]
            stream, start = jax.random.randint(rng_key, (2, self.batch_size), 0, limits)
            batch = buffer.read(wrapped, buffer.index(wrapped, stream, start * self.period))[1]
        data = batch.data
        if self.pairs:
            data = ExperiencePair(*(jax.tree.map(lambda x, t=t: x[:, t], data) for t in (0, 1)))
        if not prioritised:
            return TrajectoryBufferSample(experience=data)
        # After a clear, the time axis begins at another slot than the first.
        shift, rows = state.current_index - _cursor(buffer, wrapped), _rows(buffer)
        place = (batch.index.slot + shift) % rows
        return PrioritisedTrajectoryBufferSample(
            experience=data,
            indices=(batch.index.stream * rows + place) // self.period,
            probabilities=batch.probability,
        )

    @explicit_transfers
    def can_sample(self, state: TrajectoryBufferState) -> Array:
        _unwrapped(state)
        return state.is_full | (state.current_index >= self.min_rows)

    @explicit_transfers
    def set_priorities(
        self, state: TrajectoryBufferState, indices: Array, priorities: Array
    ) -> TrajectoryBufferState:
        buffer, wrapped, rows = self.buffer, _unwrapped(state), _rows(self.buffer)
        stream, place = jnp.divmod(jnp.asarray(indices) * self.period, rows)
        # Counted back from the newest row, which is -1.
        position = place - state.current_index - jnp.where(place < state.current_index, 0, rows)
        index = buffer.index(wrapped, stream, position, rows=True)
        wrapped = buffer.update_priorities(wrapped, index, priorities)
        return dataclasses.replace(state, wrapped=wrapped)


def _unwrapped(state: Any) -> State:
    if not isinstance(state, TrajectoryBufferState):
        fix = " Pass buffer.wrap(state)." if isinstance(state, State) else ""
        raise TypeError(f"`state` must come from this buffer's init; got {type(state)}.{fix}")
    return state.wrapped


def _prioritized(exponent: float) -> Prioritized:
    if not 0 <= exponent <= 1:
        raise ValueError(f"priority_exponent must be from 0 to 1; got {exponent}.")
    # Flashbax never draws a priority of 0, even with an exponent of 0.
    return Prioritized(max(exponent, 1e-30), eps=0)


def _items(
    max_length: int,
    min_length: int,
    batch_size: int,
    sequences: bool,
    batches: bool,
    **parts: Any,
) -> Any:
    buffer = Buffer(max_length, view=Steps(), donate=False, **parts)
    return _Functions(
        buffer, batch_size, max(min_length, 1), bool(batches), bool(sequences)
    ).bundled()


def _pairs(
    max_length: int,
    min_length: int,
    batch_size: int,
    sequences: bool,
    streams: int | None,
    **parts: Any,
) -> Any:
    view = Slices(2, cross_episodes=True)
    buffer = Buffer(max_length, streams=streams, view=view, donate=False, **parts)
    min_rows, batches = max(min_length // (streams or 1) + 1, 2), streams is not None
    return _Functions(buffer, batch_size, min_rows, batches, bool(sequences), pairs=True).bundled()


def _trajectories(
    streams: int,
    batch_size: int,
    length: int,
    period: int,
    min_rows: int,
    max_size: int | None,
    rows: int | None,
    sampler: Uniform | Prioritized,
    storage: AnyStorage,
) -> Any:
    if (max_size is None) == (rows is None):
        raise ValueError("Give either max_size or max_length_time_axis, and not both.")
    if min(streams, period) < 1:
        raise ValueError(f"add_batch_size and period must be positive; got {streams} and {period}.")
    rows = rows if max_size is None else max_size // streams
    assert rows is not None
    stride = period if isinstance(sampler, Prioritized) else 1
    rows, view = rows - rows % stride, Slices(length, stride=stride, cross_episodes=True)
    buffer = Buffer(
        streams * rows, streams=streams, view=view, sampler=sampler, storage=storage, donate=False
    )
    # Rounding may have put the length below the minimum, which a full buffer then stands for.
    min_rows = min(min_rows, rows) if min_rows < rows + stride else min_rows
    return _Functions(
        buffer, batch_size, max(min_rows, length), True, True, period=period
    ).bundled()


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    *,
    storage: AnyStorage = _DEVICE,
) -> TrajectoryBuffer:
    """A buffer of independent items. `add` takes `[batch, time, ...]`, less the axes that are off.

    >>> buffer = jaxbuf.flashbax.make_item_buffer(100, 4, 32, add_batches=True)
    >>> state = buffer.add(buffer.init({"obs": jnp.zeros(3)}), {"obs": jnp.ones((8, 3))})
    >>> buffer.sample(state, jax.random.key(0)).experience["obs"].shape
    (32, 3)
    """
    sizes = (max_length, min_length, sample_batch_size)
    return _items(*sizes, add_sequences, add_batches, storage=storage)


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    *,
    storage: AnyStorage = _DEVICE,
) -> TrajectoryBuffer:
    """A buffer whose `experience` has `first` and `second`: consecutive steps, of any episodes."""
    sizes = (max_length, min_length, sample_batch_size)
    return _pairs(*sizes, add_sequences, add_batch_size, storage=storage)


def make_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    *,
    storage: AnyStorage = _DEVICE,
) -> TrajectoryBuffer:
    """A buffer of sequences, which start every `period` steps from the oldest one stored.

    `add` takes `[add_batch_size, time, ...]`.
    """
    shape = (add_batch_size, sample_batch_size, sample_sequence_length, period)
    lengths = (min_length_time_axis, max_size, max_length_time_axis)
    return _trajectories(*shape, *lengths, Uniform(), storage)


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
    *,
    storage: AnyStorage = _DEVICE,
) -> PrioritisedTrajectoryBuffer:
    """`make_item_buffer` with priorities. `device` has no effect: the code suits each by itself."""
    sizes, sampler = (max_length, min_length, sample_batch_size), _prioritized(priority_exponent)
    return _items(*sizes, add_sequences, add_batches, sampler=sampler, storage=storage)


def make_prioritised_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
    *,
    storage: AnyStorage = _DEVICE,
) -> PrioritisedTrajectoryBuffer:
    """`make_flat_buffer` with priorities."""
    sizes, sampler = (max_length, min_length, sample_batch_size), _prioritized(priority_exponent)
    return _pairs(*sizes, add_sequences, add_batch_size, sampler=sampler, storage=storage)


def make_prioritised_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
    *,
    storage: AnyStorage = _DEVICE,
) -> PrioritisedTrajectoryBuffer:
    """`make_trajectory_buffer` with priorities.

    Sequences start every `period` steps from the first one ever added, and the time axis is rounded
    down to a multiple of `period`.
    """
    shape = (add_batch_size, sample_batch_size, sample_sequence_length, period)
    lengths = (min_length_time_axis, max_size, max_length_time_axis)
    return _trajectories(*shape, *lengths, _prioritized(priority_exponent), storage)
