"""The loops that are timed. They do a training loop's buffer work, and have no learner."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxbuf

_VECTOR_CAPACITY = 2**18
_VECTOR_STREAMS = 128
_VECTOR_BATCH = 256
_FRAME_CAPACITY = 2**14
_FRAME_STREAMS = 32
_FRAME_BATCH = 32
_POOL = 16

FRAME_OPTIONS: dict[str, Any] = {"device_steps": _FRAME_CAPACITY // 8}
DESCRIPTIONS = {
    "uniform": f"add {_VECTOR_STREAMS} vector steps, sample {_VECTOR_BATCH}",
    "prioritized": "the same, and update the priorities",
    "frames": f"add {_FRAME_STREAMS} of 84x84, read {_FRAME_BATCH} stacked transitions drawn ahead",
}


class TimedLoop(NamedTuple):
    iterate: Callable[[Any, Any, Array], tuple[Any, Any]]
    """Maps a state, a step for each stream and the time to the next state and a batch."""
    state: Any
    pool: dict[str, np.ndarray]
    """A few `[T, streams, ...]` steps, which are added in turn."""
    iterations_to_fill: int
    close: Callable[[Any], None] = lambda state: None


def _first(pool: dict[str, np.ndarray]) -> dict[str, Array]:
    return {name: jnp.asarray(x[0, 0]) for name, x in pool.items()}


def _vector_pool() -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    leading = (_POOL, _VECTOR_STREAMS)
    return {
        "obs": generator.random((*leading, 17), np.float32),
        "action": generator.random((*leading, 6), np.float32),
        "reward": generator.random(leading, np.float32),
        "done": generator.random(leading) < 0.01,
    }


def _frame_pool() -> dict[str, np.ndarray]:
    """Returns frames that compress as a game's do: a fixed background, and one moving sprite."""
    generator = np.random.default_rng(0)
    leading = (_POOL, _FRAME_STREAMS)
    background = generator.integers(256, size=(7, 7), dtype=np.uint8).repeat(12, 0).repeat(12, 1)
    frames = np.tile(background, (*leading, 1, 1))
    for frame in frames.reshape(-1, 84, 84):
        top, left = generator.integers(76, size=2)
        frame[top : top + 8, left : left + 8] = generator.integers(256, size=(8, 8))
    return {
        "obs": frames,
        "action": generator.integers(18, size=leading, dtype=np.int32),
        "reward": generator.random(leading, np.float32),
    }


def vectors(prioritized: bool) -> TimedLoop:
    sampler = jaxbuf.Prioritized(0.6) if prioritized else jaxbuf.Uniform()
    buffer = jaxbuf.Buffer(_VECTOR_CAPACITY, streams=_VECTOR_STREAMS, sampler=sampler)

    def iterate(state: Any, steps: Any, time: Array) -> tuple[Any, Any]:
        state = buffer.add(state, steps)
        state, batch = buffer.sample(state, jax.random.key(time), _VECTOR_BATCH)
        if not prioritized:
            return state, (batch.data, batch.mask)
        state = buffer.update_priorities(state, batch.index, batch.data["reward"] + 0.1)
        return state, (batch.data, batch.mask, batch.probability)

    pool = _vector_pool()
    state = buffer.init(_first(pool))
    return TimedLoop(iterate, state, pool, _VECTOR_CAPACITY // _VECTOR_STREAMS)


def flashbax_vectors(prioritized: bool) -> TimedLoop:
    """Returns the same loop with Flashbax's item buffer, and its sum tree for this device."""
    flashbax = importlib.import_module("flashbax")
    sizes = (_VECTOR_CAPACITY, 1, _VECTOR_BATCH)
    with warnings.catch_warnings(action="ignore"):
        if prioritized:
            device = jax.default_backend()
            buffer = flashbax.make_prioritised_item_buffer(*sizes, add_batches=True, device=device)
        else:
            buffer = flashbax.make_item_buffer(*sizes, add_batches=True)

    def iterate(state: Any, steps: Any, time: Array) -> tuple[Any, Any]:
        state = buffer.add(state, steps)
        batch = buffer.sample(state, jax.random.key(time))
        if prioritized:
            state = buffer.set_priorities(state, batch.indices, batch.experience["reward"] + 0.1)
        return state, batch.experience  # With `probabilities` too, Flashbax would copy its tree.

    pool = _vector_pool()
    state = jax.tree.map(jnp.copy, buffer.init(_first(pool)))  # Donated leaves must be distinct.
    return TimedLoop(iterate, state, pool, _VECTOR_CAPACITY // _VECTOR_STREAMS)


def frames(storage: Any) -> TimedLoop:
    view = jaxbuf.Transitions(3, gamma=0.99, stack={"obs": 4})
    buffer = jaxbuf.Buffer(_FRAME_CAPACITY, streams=_FRAME_STREAMS, view=view, storage=storage)

    def iterate(carry: tuple[Any, Any], steps: Any, time: Array) -> tuple[Any, Any]:
        state, drawn = carry
        state, batch = buffer.read(state, drawn)
        state, following = buffer.draw(state, jax.random.key(time), _FRAME_BATCH)
        turn = time + 37 * jnp.arange(_FRAME_STREAMS, dtype=np.int32)
        state = buffer.add(state, steps, terminated=turn % 200 == 0)
        return (state, following), (batch.data, batch.mask)

    def close(carry: tuple[Any, Any]) -> None:
        buffer.close(carry[0])

    pool = _frame_pool()
    state = buffer.init(_first(pool))
    # The empty buffer masks any draw, so zeros spare the compilation of a first one.
    _, drawn = jax.eval_shape(lambda x: buffer.draw(x, jax.random.key(0), _FRAME_BATCH), state)
    drawn = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), drawn)
    carry = (state, jax.device_put(drawn))
    return TimedLoop(iterate, carry, pool, _FRAME_CAPACITY // _FRAME_STREAMS, close)
