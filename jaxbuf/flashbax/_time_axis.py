"""Reads a `jaxbuf.State` as Flashbax lays its steps out: `[streams, time, ...]`.

A *place* is a position on that time axis. `current_index` is the place that is written next.
After a `clear`, places differ from the ring's slots.

A state's description and its masses are private to jaxbuf. Only this module of the package reads
them; the others use the public API.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbuf import Buffer, Index, Prioritized, Slices, State, Steps, Uniform, _xla
from jaxbuf.flashbax._sum_tree import SumTreeState


def length(buffer: Buffer) -> int:
    return buffer.capacity // (buffer.streams or 1)


def stride(buffer: Buffer) -> int:
    return getattr(buffer.view, "stride", 1)


def cursor(buffer: Buffer, state: State) -> Array:
    """Returns the slot after the newest row's."""
    return buffer.index(state, 0, -1, rows=True).slot + 1


def index(buffer: Buffer, state: State, current_index: Array, stream: Array, place: Array) -> Index:
    """Names the rows at some places."""
    # Counted back from the newest row, which is -1.
    position = place - current_index - jnp.where(place < current_index, 0, length(buffer))
    return buffer.index(state, stream, position, rows=True)


def device_buffer(state: State) -> Buffer | None:
    """Returns a buffer like the one that made the state, or None if it is `Host` or `Disk`."""
    return _device_buffer(state._layout.config)


@functools.lru_cache(maxsize=64)
def _device_buffer(description: str) -> Buffer | None:
    config = json.loads(description)
    if config["storage"]["type"] != "Device":
        return None
    view: Steps | Slices = Steps()
    if config["view"]["type"] == "Slices":
        slices = config["view"]
        view = Slices(slices["length"], stride=slices["stride"], cross_episodes=True)
    sampler: Uniform | Prioritized = Uniform()
    if config["sampler"]["type"] == "Prioritized":
        sampler = Prioritized(config["sampler"]["alpha"], eps=0)
    return Buffer(
        config["capacity"], streams=config["streams"], view=view, sampler=sampler, donate=False
    )


def read(buffer: Buffer, state: State, current_index: Array, stream: Array, place: Array) -> Any:
    """Returns the steps at some places, and zeros where nothing has been written."""
    rows = index(buffer, state, current_index, stream, place)
    return buffer.read(state, rows, view=Steps())[1].data


def _in_each_lane(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function(buffer, state, ...)`, for states with the axes of `vmap` or `pmap` too."""

    def mapped(buffer: Buffer, state: State, *others: Array) -> Any:
        if min(leaf.ndim for leaf in jax.tree.leaves(state)) > 1:
            axes = [0 if other.ndim else None for other in others]
            return jax.vmap(functools.partial(mapped, buffer), (0, *axes))(state, *others)
        return function(buffer, state, *others)

    return _xla.jit(mapped, static_argnums=0)


@_in_each_lane
def progress(buffer: Buffer, state: State) -> tuple[Array, Array]:
    """Returns `current_index` and `is_full`."""
    rows = length(buffer)
    size = buffer.size(state, per_stream=True)[0]
    # The time axis must begin where an item can start.
    begin = buffer.index(state, 0, 0).slot % stride(buffer)
    current_index = jnp.where(size < rows, size, (cursor(buffer, state) - begin) % rows)
    return current_index, size == rows


@_in_each_lane
def experience(buffer: Buffer, state: State, current_index: Array) -> Any:
    streams = jnp.arange(buffer.streams or 1, dtype=jnp.int32)[:, None]
    places = jnp.arange(length(buffer), dtype=jnp.int32)[None]
    return read(buffer, state, current_index, streams, places)


@_in_each_lane
def sum_tree(buffer: Buffer, state: State, current_index: Array) -> SumTreeState:
    entries = state._contents.entries
    streams = buffer.streams or 1
    by_slot = entries["mass"].values[: length(buffer) * streams].reshape(-1, streams)
    by_place = jnp.roll(by_slot, current_index - cursor(buffer, state), axis=0)
    masses = by_place[:: stride(buffer)].T.reshape(-1)
    # A negative mass waits for its row to start an item.
    return SumTreeState(jnp.maximum(masses, 0), entries["max_mass"][0])
