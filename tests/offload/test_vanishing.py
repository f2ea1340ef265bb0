"""Offloaded steps come along, or their loss is an error that comes early and names its cause."""

import copy
import operator
import os
import pathlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxbuf
from jaxbuf._offload.host import registry, run_folder
from tests.support.disk_rig import (
    DEVICE,
    DISK,
    EXAMPLE,
    HOST,
    ROWS,
    WORK,
    Run,
    assert_same,
    output_of,
    steps_named,
)

both = pytest.mark.parametrize("buffer", [HOST, DISK], ids=["host", "disk"])
COPIES = [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy]
STEPS = steps_named(np.arange(400, dtype=np.int32).reshape(100, 4))


@pytest.mark.parametrize("duplicate", [*COPIES, serialization.to_bytes])
def test_an_offloaded_state_is_not_copied_without_its_chunks(duplicate):
    run = Run(HOST).advance(ROWS)
    with pytest.raises(TypeError, match=r"would leave out.*jaxbuf\.save"):
        duplicate({"replay": run.state})
    run.copy(state=copy.copy(run.state)).check().close()


@pytest.mark.parametrize(
    "duplicate", [*COPIES, lambda x: serialization.from_bytes(x, serialization.to_bytes(x))]
)
def test_a_device_state_is_copied_whole(duplicate):
    run = Run(DEVICE).advance(ROWS)
    run.copy(state=duplicate(run.state)).check()


@pytest.mark.parametrize(
    "call",
    [HOST.size, HOST.can_sample, HOST.stats, HOST.truncate, lambda x: HOST.extend(x, STEPS)],
)
def test_the_first_call_on_a_state_from_a_plain_checkpoint_raises(call, tmp_path):
    run, fresh = Run(HOST).advance(ROWS), HOST.init(EXAMPLE)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"replay": run.state})
        checkpointer.wait_until_finished()
        run.close()  # As in a new process.
        restored = checkpointer.restore(tmp_path / "saved", {"replay": fresh})["replay"]
    with pytest.raises(RuntimeError, match=r"plain pytree.*jaxbuf\.save"):
        call(jax.block_until_ready(restored))
    assert HOST.size(run.state) == 4 * ROWS  # The state that was closed still knows its size.
    HOST.close(fresh)


class Tagged(jaxbuf.ReplayBuffer):
    def __init__(self, storage):
        buffer = jaxbuf.Buffer(64, sampler=jaxbuf.Prioritized(), storage=storage)
        super().__init__(buffer, batch_size=16, seed=3, transform=operator.neg, prefetch=True)
        self.tag = ["mine"]


@pytest.mark.parametrize("duplicate", COPIES, ids=["pickle", "deepcopy"])
@pytest.mark.parametrize(
    "storage", [jaxbuf.Device(), jaxbuf.Disk(WORK, device_steps=8)], ids=lambda x: type(x).__name__
)
@pytest.mark.quick_cases("Disk-pickle")
def test_a_copy_of_a_replay_buffer_is_equal_and_independent(storage, duplicate):
    with Tagged(storage) as replay:
        assert len(duplicate(replay)) == 0
        replay.extend(np.arange(100))
        next(iter(replay))
        replay.add(100)
        with duplicate(replay) as other:
            assert other.tag == replay.tag and other.tag is not replay.tag
            assert_same(*([next(iter(x)), x.sample()] for x in (other, replay)))
            other.extend(np.zeros(99, int))
        assert set(replay.sample(4096).data.tolist()) == set(range(-100, -36))
    with pytest.raises(ValueError, match="closed"):
        duplicate(replay)


def test_with_frees_the_chunks_after_an_error(tmp_path):
    with pytest.raises(KeyError), Tagged(jaxbuf.Disk(tmp_path, device_steps=8)) as replay:
        replay.extend(np.arange(100))
        raise KeyError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shards", [1, 2])
@both
@pytest.mark.quick_cases("native-disk-2", "portable-host-1")
def test_close_inside_jit_frees_the_chunks_after_the_last_read(buffer, shards, path):
    if shards > jax.device_count():
        pytest.skip("needs two devices")
    mesh = jax.sharding.Mesh(jax.devices()[:shards], "x")
    sharding = jax.NamedSharding(mesh, jax.P("x")) if shards > 1 else None

    def run(storage):
        own = jaxbuf.Buffer(512, streams=4, storage=storage, sharding=sharding)

        @jax.jit
        def train(key):
            state, batch = own.sample(own.extend(own.init(EXAMPLE), STEPS), key, 256)
            own.close(state)
            return batch.data["name"]

        return [train(jax.random.key(seed)).tolist() for seed in range(3)]

    stores = registry.names()
    assert run(buffer.storage) == run(jaxbuf.Device())
    jax.effects_barrier()
    assert registry.names() == stores


def test_a_write_that_jax_runs_twice_names_the_cause():
    state = Run(HOST).advance(ROWS).state

    @jax.checkpoint
    def loss(weight, state):
        batch = HOST.sample(HOST.extend(state, STEPS), jax.random.key(0), 8)[1]
        return jnp.sin(weight * batch.data["name"].astype(np.float32)).sum()

    with pytest.raises(Exception, match=r"out of jax\.checkpoint"):
        jax.block_until_ready(jax.value_and_grad(loss)(1.0, state))
    HOST.close(state)

    state, train = HOST.init(EXAMPLE), jax.jit(lambda x, y: (HOST.extend(x, STEPS), jnp.log(y)))
    with jax.debug_nans(True):
        state, _ = train(state, 1.0)
        with pytest.raises(Exception, match=r"jax_debug_nans|\(nan\) encountered in log"):
            jax.block_until_ready(train(state, -1.0))
    HOST.close(state)


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
@pytest.mark.full
def test_a_forked_worker_keeps_no_chunk_and_no_lock():
    program = """
import os, pathlib
from tests.support.disk_rig import *
run = Run().advance(ROWS)
run.chunks(), run.check()
def holds():
    links = "".join(os.path.realpath(x) for x in pathlib.Path("/proc/self/fd").iterdir())
    return [str(run.folder) in x for x in (pathlib.Path("/proc/self/maps").read_text(), links)]
folder = run.folder
type(run).folder = folder
if not (child := os.fork()):
    print("child", holds(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print("parent", holds())
"""
    output = output_of("-c", program)
    assert "child [False, False]" in output and "parent [True, True]" in output


def test_the_owner_file_is_written_through_the_descriptor_that_locks_it(tmp_path, monkeypatch):
    opened, original = [], pathlib.Path.open
    monkeypatch.setattr(
        pathlib.Path, "open", lambda x, *y, **z: opened.append(x) or original(x, *y, **z)
    )
    folder = run_folder.RunFolder(tmp_path, 1)
    folder.make()
    assert len(opened) == 1
    assert str(os.getpid()) in (folder.path / "owner.json").read_text()
    folder.remove()


@pytest.mark.parametrize(("devices", "lanes"), [(1, 1), (8, 1), (2, 8), (64, 1)])
def test_all_shards_and_lanes_stay_below_the_limit_of_maps(devices, lanes, monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "local_device_count", lambda: devices)
    buffer = jaxbuf.Buffer(10**7, streams=16, storage=jaxbuf.Disk(tmp_path, device_steps=200))
    state = buffer.init(np.zeros(70_000 + devices, np.uint8))
    handle = np.asarray(state._contents.storage["handle"])
    plan = registry.find(registry.branch(handle, lanes)).store.plan
    buffer.close(state)
    chunks = plan.stored_bytes / plan.chunk_bytes
    stores = devices * lanes
    assert 0.9 * min(4096 * stores, 32_768) < stores * chunks and 1.5 * stores * chunks < 50_000


def test_close_inside_jit_takes_a_state_with_a_device_axis():
    buffer = jaxbuf.Buffer(2000, streams=2, storage=jaxbuf.Host(device_steps=64))
    stores = registry.names()
    state = jax.device_get(
        jax.pmap(lambda x: buffer.extend(buffer.init(0.0), x))(np.ones((2, 99, 2), np.float32))
    )
    assert len(registry.names() - stores) == 2
    jax.jit(buffer.close)(state)
    jax.effects_barrier()
    assert registry.names() == stores
