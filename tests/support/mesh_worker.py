"""What `runtime/test_processes.py` runs in processes of their own, on other numbers of devices."""

import pathlib
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbuf
from jaxbuf._checkpoint.snapshot import Snapshot
from tests.support import devices
from tests.support.devices import EXAMPLE, FULL, STREAMS, assert_same, make, mesh_of, trained

STEPS = 40


def fill(buffer, state, times):
    """Each process passes only the steps of its own streams."""
    share = STREAMS // jax.process_count()

    def own(x):
        local = x[jax.process_index() * share :][:share]
        return jax.make_array_from_process_local_data(buffer.sharding, local)

    for tick in times:
        step, terminated = devices.step_at(tick, np)
        if buffer.sharding is not None:
            step, terminated = jax.tree.map(own, (step, terminated))
        state = buffer.add(state, step, terminated=terminated)
    return state


def draw(buffer, state):
    _, batch = buffer.sample(state, np.array([0, 1], np.uint32), 2048)
    return multihost_utils.process_allgather(batch.data, tiled=True)


def check_holds(buffer, state, steps):
    data = draw(buffer, state)
    assert set(data["id"]) == devices.items("steps", [steps] * STREAMS)
    assert (data["obs"] == data["id"][:, None] % 251).all()


def one_of_two_processes(folder, port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    chunks = folder / f"chunks-{rank}"
    storage = jaxbuf.Disk(chunks, device_steps=8)
    buffer = make("steps", "prioritized", storage, mesh_of(data=jax.device_count()))

    state = fill(buffer, buffer.init(EXAMPLE), range(STEPS))
    state, batch = buffer.sample(state, np.array([0, 1], np.uint32), 2048)
    state = buffer.update_priorities(state, batch.index, 1 + batch.data["id"] % 2)
    check_holds(buffer, state, STEPS)
    assert buffer.stats(state)["size"] == STREAMS * devices.ROWS

    jaxbuf.save(folder / "from-two", buffer, state)
    expected = draw(buffer, state)
    weights = jax.device_put(np.arange(4, dtype=np.float32), buffer.sharding)
    with ocp.CheckpointManager(folder / "manager") as manager:
        replay = jaxbuf.SaveArgs(buffer, state)
        manager.save(
            1, args=ocp.args.Composite(params=ocp.args.StandardSave([weights]), replay=replay)
        )
        state = fill(buffer, state, range(STEPS, 2 * STEPS))
        manager.wait_until_finished()
        replay = jaxbuf.RestoreArgs(buffer, EXAMPLE)
        restored = manager.restore(1, args=ocp.args.Composite(replay=replay)).replay
    assert_same(draw(buffer, restored), expected)
    check_holds(buffer, state, 2 * STEPS)

    resumed = jaxbuf.restore(folder / "from-one", buffer, EXAMPLE)
    resumed = fill(buffer, resumed, range(STEPS, STEPS + 5))
    check_holds(buffer, resumed, STEPS + 5)

    files = [np.load(path) for path in chunks.rglob("*.npy")]
    ids = np.concatenate([rows["id"].ravel() for rows in files if "id" in rows.dtype.names])
    assert set(ids[ids > 0] // 1000 - 1) == {2 * int(rank), 2 * int(rank) + 1}
    for each in state, restored, resumed:
        buffer.close(each)
    assert not list(chunks.rglob("*.npy"))
    with_a_buffer_each(folder, int(rank))


def with_a_buffer_each(folder, rank):
    buffer = jaxbuf.Buffer(32, storage=jaxbuf.Disk(folder / "own", device_steps=8))
    numbers = np.arange(32, dtype=np.int32) + 100 * rank
    state = buffer.extend(buffer.init(0), numbers)

    def check(state):
        assert set(buffer.sample(state, jax.random.key(0), 999)[1].data.tolist()) == set(numbers)
        buffer.close(state)

    for _ in range(rank):  # One process may save more often than another.
        jaxbuf.save(folder / "extra", buffer, state)
    for name in ("one-path", f"path-{rank}"):
        jaxbuf.save(folder / name, buffer, state)
        check(jaxbuf.restore(folder / name, buffer))
        with pytest.raises(FileExistsError):
            jaxbuf.save(folder / name, buffer, state)
    with ocp.CheckpointManager(folder / "each") as manager:
        manager.save(1, args=ocp.args.Composite(replay=jaxbuf.SaveArgs(buffer, state)))
        manager.wait_until_finished()
        check(manager.restore(1, args=ocp.args.Composite(replay=jaxbuf.RestoreArgs(buffer))).replay)
    with pytest.MonkeyPatch.context() as patch:  # The commit must wait for the slower process.
        write = Snapshot.write
        patch.setattr(Snapshot, "write", lambda *x: time.sleep(rank) or write(*x))
        ocp.v1.save_checkpointables(folder / "v1", {"replay": jaxbuf.SaveArgs(buffer, state)})
    check(
        ocp.v1.load_checkpointables(folder / "v1", {"replay": jaxbuf.RestoreArgs(buffer)})["replay"]
    )
    with pytest.raises(ValueError, match="this is process"):
        jaxbuf.restore(folder / f"path-{1 - rank}", buffer)

    replay = jaxbuf.ReplayBuffer(buffer)
    replay.state = state
    replay.save(folder / "replay")
    replay.restore(folder / "replay")
    check(replay.state)


def two_axes(folder):
    """Streams are split along `data`, and a model's weights along `model`."""
    expected = trained(make("steps", "prioritized", mesh=mesh_of()))[1]
    chunks = folder / "chunks"
    mesh = mesh_of(AxisType.Explicit, model=2, data=2)
    buffer = make("steps", "prioritized", jaxbuf.Disk(chunks, device_steps=8), mesh)
    state, batches = trained(buffer)
    assert_same(batches, expected)
    assert len({path.parent for path in chunks.rglob("*.npy")}) == 4  # Replicas have their own.
    held = sum(s.data.nbytes for x in jax.tree.leaves(state) for s in x.addressable_shards)
    assert held == buffer.memory(EXAMPLE).device

    @jax.jit
    def forward(state, weights):
        _, batch = buffer.sample(state, jax.random.key(0), 8)
        return batch.data["id"], batch.data["obs"].astype(np.float32) @ weights

    weights = jax.device_put(
        np.eye(devices.WIDTH, 2, dtype=np.float32), NamedSharding(mesh, P(None, "model"))
    )
    ids, outputs = forward(state, weights)
    assert outputs.sharding.spec == P("data", "model")
    assert (np.asarray(outputs) == np.asarray(ids)[:, None] % 251).all()

    jaxbuf.save(folder / "saved", buffer, state)
    restored = jaxbuf.restore(folder / "saved", buffer, EXAMPLE)
    assert_same(forward(restored, weights), (ids, outputs))
    buffer.close(state)
    buffer.close(restored)
    assert not list(chunks.rglob("*.npy"))

    over_both = make(storage=devices.HOST, mesh=mesh_of(data=2, model=2), axis=("model", "data"))
    devices.check_batches("steps", trained(over_both)[1], FULL, shards=4)
    restored = jaxbuf.restore(
        folder / "saved",
        buffer := make("steps", "prioritized", devices.HOST, mesh_of(data=2, model=2)),
        EXAMPLE,
    )
    assert_same(buffer.sample(restored, jax.random.key(0), 8)[1].data["id"], ids)


if __name__ == "__main__":
    globals()[sys.argv[1]](pathlib.Path(sys.argv[2]), *sys.argv[3:])
