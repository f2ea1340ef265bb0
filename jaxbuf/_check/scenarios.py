"""The runs whose batches are compared. Their data is made of small integers, so sums are exact."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxbuf
from jaxbuf._check.journal import Arrays

_STREAMS = 8
_ROWS = 64
_BATCH = 32  # A power of two, so that a prioritized draw's strata are exact.
_ITERATIONS = 80


class Sampled(NamedTuple):
    """All that a scenario sampled, and the lowered text of its program."""

    arrays: Arrays
    program: str


class CheckScenario(NamedTuple):
    run: Callable[[Any, pathlib.Path], Sampled]
    """Takes a storage, and a path for a checkpoint."""
    storages: tuple[str, ...]


def chosen(quick: bool) -> dict[str, CheckScenario]:
    """Returns the scenarios by name. Each storage costs a compilation, so only one has them all."""
    scenarios = {"transitions": CheckScenario(_prioritized, ("Device", "Host", "Disk"))}
    if quick:
        return scenarios
    scenarios["vmap"] = CheckScenario(_slices_in_lanes, ("Device", "Host"))
    if jax.local_device_count() > 1:
        scenarios["sharded"] = CheckScenario(_sharded, ("Device", "Disk"))
    return scenarios


def storage(name: str, folder: pathlib.Path) -> Any:
    """Returns a storage. `Host` and `Disk` get raw, compressed and writable leaves."""
    options: dict[str, Any] = {"device_steps": 128, "compress": ["frame"], "writable": ["latent"]}
    if name == "Device":
        return jaxbuf.Device()
    return jaxbuf.Host(**options) if name == "Host" else jaxbuf.Disk(folder, **options)


def _step(number: Array, side: int) -> dict[str, Array]:
    """Returns the step with some number, whose frame has `side` by `side` pixels."""
    pixel = jnp.arange(side * side, dtype=np.int32)
    frame = jnp.where(pixel % 61 == number % 61, number % 256, pixel * 37 % 251)
    return {
        "number": number,
        "frame": frame.astype(np.uint8).reshape(side, side),
        "obs": (number + pixel[:75]).astype(np.float32),
        "action": (number + pixel[:3]).astype(np.uint8),
        "reward": (number % 8).astype(np.float32),
        "latent": number - pixel[:2],
    }


def _inputs(time: Array, side: int) -> dict[str, Any]:
    """Returns the arguments of one `add`. The streams pause and end episodes at different times."""
    stream = jnp.arange(_STREAMS, dtype=np.int32)
    turn = time + 3 * stream
    steps = jax.vmap(functools.partial(_step, side=side))(time * _STREAMS + stream)
    return {
        "step": steps,
        "terminated": turn % 13 == 0,
        "truncated": turn % 29 == 0,
        "final": {"frame": ~steps["frame"]},
        "mask": turn % (5 + stream) > 0,
    }


def _example(side: int) -> Any:
    return jax.eval_shape(functools.partial(_step, side=side), np.int32(0))


def _by_name(batches: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(jax.device_get(batches))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _prioritized(storage: Any, checkpoint: pathlib.Path) -> Sampled:
    return _transitions(checkpoint, storage=storage, sampler=jaxbuf.Prioritized(1.0, eps=0.0))


def _sharded(storage: Any, checkpoint: pathlib.Path) -> Sampled:
    devices = jax.local_devices()
    shards = max(count for count in (2, 4, _STREAMS) if count <= len(devices))
    mesh = Mesh(np.array(devices[:shards]), ("data",))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    return _transitions(checkpoint, storage=storage, sharding=sharding)


def _transitions(checkpoint: pathlib.Path, **parts: Any) -> Sampled:
    """Draws small batches ahead and updates them, before and after a checkpoint."""
    side = 18
    view = jaxbuf.Transitions(3, gamma=0.5, stack={"frame": 2})
    buffer = jaxbuf.Buffer(_STREAMS * _ROWS, streams=_STREAMS, view=view, **parts)

    def iteration(carry: tuple[Any, Any], time: Array) -> tuple[tuple[Any, Any], Any]:
        state, drawn = carry
        state = buffer.add(state, **_inputs(time, side))
        state, following = buffer.draw(state, jax.random.key(time), _BATCH)
        state, batch = buffer.read(state, drawn)
        first = batch.data.first
        state = buffer.update(state, batch.index, {"latent": first["latent"] + time})
        priorities = 1 + (first["number"] + time) % 7
        state = buffer.update_priorities(state, batch.index, priorities.astype(np.float32))
        return (state, following), batch

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state: Any, times: Array) -> tuple[Any, Any]:
        carry = buffer.draw(state, jax.random.key(0), _BATCH)
        (state, _), batches = lax.scan(iteration, carry, times)
        return state, batches

    times = np.arange(_ITERATIONS, dtype=np.int32)
    state = buffer.init(_example(side))
    program = run.lower(state, times).as_text()
    state, before = run(state, times)
    jaxbuf.save(checkpoint, buffer, state)
    buffer.close(state)
    state, after = run(jaxbuf.restore(checkpoint, buffer), times + _ITERATIONS)
    arrays = _by_name({"batch": before, "restored": after})
    buffer.close(state)
    return Sampled(arrays, program)


def _slices_in_lanes(storage: Any, checkpoint: pathlib.Path) -> Sampled:
    """Extends and samples under `vmap`. A batch exceeds 1 MiB, from which reads take other code."""
    side = 84
    view = jaxbuf.Slices(6, pad=True)
    buffer = jaxbuf.Buffer(_STREAMS * _ROWS, streams=_STREAMS, view=view, storage=storage)

    def iteration(state: Any, times: Array) -> tuple[Any, Any]:
        inputs = jax.vmap(functools.partial(_inputs, side=side))(times)
        state = buffer.extend(state, inputs.pop("step"), **inputs)
        return buffer.sample(state, jax.random.key(times[0]), _BATCH)

    @jax.jit
    @jax.vmap
    def run(times: Array) -> tuple[Any, Any]:
        return lax.scan(iteration, buffer.init(_example(side)), times)

    times = np.arange(2 * 6 * 20, dtype=np.int32).reshape(2, 6, 20)  # Lanes, iterations, steps.
    program = run.lower(times).as_text()
    state, batches = run(times)
    arrays = _by_name({"batch": batches})
    buffer.close(state)
    return Sampled(arrays, program)
