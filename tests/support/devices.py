"""Numbered steps, a training loop and a plain check of its batches, for tests on many devices."""

import functools
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbuf
from tests.support import ROOT

STREAMS, ROWS, BATCH, WIDTH = 4, 24, 16, 1024
EPISODE, ITERATIONS = 4, 160
FULL = np.array([60, 61, 62, 63], np.int32)
"""Steps per stream that lap every ring, and leave the loop time to draw from the result."""
EXAMPLE = {"id": np.int32(0), "reward": np.float32(0), "obs": np.zeros(WIDTH, np.uint8)}

VIEWS = {
    "steps": jaxbuf.Steps(),
    "stacked": jaxbuf.Steps(stack={"obs": 2}),
    "slices": jaxbuf.Slices(3),
    "crossing": jaxbuf.Slices(3, cross_episodes=True),
    "episodes": jaxbuf.Episodes(EPISODE),
    "transitions": jaxbuf.Transitions(2, gamma=0.5),
}
SAMPLERS = {
    "uniform": jaxbuf.Uniform(),
    "by_episode": jaxbuf.Uniform(over="episodes"),
    "prioritized": jaxbuf.Prioritized(1.0, eps=0.0),
    "epochs": jaxbuf.WithoutReplacement(),
    "online": jaxbuf.Online(jaxbuf.Prioritized(1.0, eps=0.0)),
    "queue": jaxbuf.Online(None),
}
COVER = list(
    zip(VIEWS, ["uniform", "epochs", "online", "by_episode", "queue", "prioritized"], strict=True)
)
"""Each view and each sampler once."""
HOST = jaxbuf.Host(device_steps=8, resident=["reward"])


def cover(*quick):
    """Runs a test on each pair of `COVER`; without `--full`, only on those with a `quick` view."""
    pairs = [pytest.param(*x, marks=() if x[0] in quick else pytest.mark.full) for x in COVER]
    return pytest.mark.parametrize(("view", "sampler"), pairs)


def mesh_of(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"data": 2}
    devices = np.array(jax.devices()[: np.prod(list(sizes.values()))])
    return jax.sharding.Mesh(
        devices.reshape(*sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes)
    )


def keys(*shape):
    return jax.vmap(jax.random.key)(np.arange(np.prod(shape))).reshape(shape)


def lane(tree, *index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def broadcast(state, *shape):
    return jax.tree.map(lambda x: np.broadcast_to(x, (*shape, *x.shape)), state)


def shard_mapped(function):
    """`pmap`, written with `shard_map` and its checks of what varies between devices."""

    def on_device(*arguments):
        results = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], results)

    return jax.jit(
        jax.shard_map(on_device, mesh=mesh_of(), in_specs=P("data"), out_specs=P("data"))
    )


MAPS = {"vmap": lambda f: jax.jit(jax.vmap(f)), "pmap": jax.pmap, "shard_map": shard_mapped}


def make(view="steps", sampler="uniform", storage=None, mesh=None, axis="data", rows=ROWS):
    return jaxbuf.Buffer(
        STREAMS * rows,
        streams=STREAMS,
        view=VIEWS[view],
        sampler=SAMPLERS[sampler],
        storage=storage or jaxbuf.Device(),
        sharding=mesh and NamedSharding(mesh, P(axis)),
    )


def step_at(time, xp=jnp):
    """Step `time` of each stream, and whether it ends an episode. Its id is 1000 (s + 1) + time."""
    stream = xp.arange(STREAMS, dtype=np.int32)
    number = 1000 * (stream + 1) + time
    obs = xp.broadcast_to((number % 251).astype(np.uint8)[:, None], (STREAMS, WIDTH))
    step = {"id": number, "reward": xp.ones(STREAMS, np.float32), "obs": obs}
    return step, (stream + time) % EPISODE == EPISODE - 1


def first_ids(batch):
    """The id of each item's first step, or 0 where nothing was supplied."""
    data = batch.data.first if isinstance(batch.data, jaxbuf.Transition) else batch.data
    return data["id"][..., 0] if batch.mask.ndim > batch.probability.ndim else data["id"]


def train(buffer, state, key, lengths):
    """Adds `lengths[s]` steps to stream s, and draws a batch after each round of steps."""

    def iteration(state, time):
        step, terminated = step_at(time)
        state = buffer.add(state, step, terminated=terminated, mask=time < lengths)
        state, batch = buffer.sample(state, jax.random.fold_in(key, time), BATCH)
        priorities = (first_ids(batch) % 2 + 1).astype(np.float32)
        return buffer.update_priorities(state, batch.index, priorities), batch

    return jax.lax.scan(iteration, state, jnp.arange(ITERATIONS, dtype=np.int32))


@functools.cache
def trainer(buffer):
    return jax.jit(functools.partial(train, buffer), donate_argnums=0)


def trained(buffer, lengths=FULL, seed=0):
    lengths = np.asarray(lengths, np.int32)
    return trainer(buffer)(buffer.init(EXAMPLE), jax.random.key(seed), lengths)


def use_every_method(buffer, state, key):
    """One loop that carries the state through each method that works inside jit."""

    def iteration(state, key):
        step, ended = step_at(jax.random.key_data(key)[-1].astype(np.int32))
        final = None if isinstance(buffer.view, jaxbuf.Steps) else {"obs": step["obs"]}
        state = buffer.add(state, step, truncated=ended, final=final)
        # More steps than the ring holds, and the same ones on every device.
        steps = jax.tree.map(lambda x: np.zeros((ROWS + 1, STREAMS, *x.shape), x.dtype), EXAMPLE)
        state = buffer.extend(state, steps, terminated=np.eye(ROWS + 1, STREAMS, dtype=bool))
        state, batch = buffer.sample(state, key, (2, BATCH))
        state, drawn = buffer.draw(state, key, (2, BATCH))
        state, batch = buffer.read(state, drawn.replace(index=batch.index))
        state, goals = buffer.sample_future(state, key, batch.index, gamma=0.9)
        state = buffer.update_priorities(state, batch.index, batch.weights(0.4))
        state = buffer.update(state, batch.index, {"reward": batch.mask.astype(np.float32)})
        state = buffer.truncate(state, ended)
        results = batch, goals, buffer.stats(state)
        return jax.lax.cond(buffer.can_sample(state, 9), buffer.clear, lambda x: x, state), results

    return jax.lax.scan(iteration, state, jnp.stack([key, key]))


def items(view, lengths):
    """The ids that start an item once stream s has taken `lengths[s]` steps."""
    found = set()
    for stream, length in enumerate(map(int, lengths)):
        oldest = max(0, length - ROWS)
        for time in range(oldest, length):
            place = (stream + time) % EPISODE
            first, end = place == 0 or time == 0, time + EPISODE - place
            if {
                "steps": True,
                "stacked": first or time > oldest,
                "slices": time + 3 <= min(end, length),
                "crossing": time + 3 <= length,
                "episodes": first and end <= length,
                "transitions": time + 2 < length or end <= length,
            }[view]:
                found.add(1000 * (stream + 1) + time)
    return found


def check_batches(view, batches, lengths=FULL, shards=1):
    """Each row of `train`'s batches is a whole item of that moment, from its own shard."""
    batches = jax.device_get(batches)
    ids, supplied = first_ids(batches), batches.probability > 0
    np.testing.assert_array_equal(ids > 0, supplied)
    assert supplied.any()
    for time, drawn in enumerate(ids):
        assert set(drawn[drawn > 0]) <= items(view, np.minimum(lengths, time + 1))
    owner = (ids // 1000 - 1) * shards // STREAMS
    assert (owner == np.arange(BATCH) * shards // BATCH)[supplied].all()

    data = batches.data.first if view == "transitions" else batches.data
    obs = data["obs"][..., -1] if view == "stacked" else data["obs"]
    assert (obs == data["id"][..., None] % 251).all()
    if batches.mask.ndim == 3:
        consecutive = ids[..., None] + np.arange(batches.mask.shape[-1])
        np.testing.assert_array_equal(data["id"], consecutive * batches.mask)
    if view == "transitions":
        successor = ids + batches.data.steps - batches.terminated
        np.testing.assert_array_equal(batches.data.next["id"], successor)


def assert_same(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(ours), jax.device_get(theirs))


def run_processes(module, *commands, devices):
    """Runs a module once per list of arguments, all at the same time."""
    paths = [pathlib.Path(jaxbuf.__file__).parents[1], ROOT, os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(x) for x in paths if x),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
    }
    processes = [
        subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], env=environment)
        for arguments in commands
    ]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
