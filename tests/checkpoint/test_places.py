"""Checkpoints behind symbolic links, on a mock object store, and through both of Orbax's APIs."""

import collections
import json
import os
import shutil
import tracemalloc

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils.epath import backend, gpath
from flax.core import FrozenDict
from orbax.checkpoint import v1

import jaxbuf
from jaxbuf.__main__ import main
from tests.support.disk_rig import DEVICE, DISK, HOST, ROWS, WORK, Run, files_in, output_of

every = pytest.mark.parametrize("buffer", [DEVICE, HOST, DISK], ids=["device", "host", "disk"])


@pytest.mark.parametrize("relative", [False, True], ids=["absolute", "relative"])
def test_a_checkpoint_of_symbolic_links(relative, tmp_path):
    saved = Run().advance(ROWS + 9).save(tmp_path / "original")
    for file in files_in(saved.path):
        link = tmp_path / "links" / file.relative_to(saved.path)
        link.parent.mkdir(exist_ok=True, parents=True)
        link.symlink_to(os.path.relpath(file, link.parent) if relative else file)
    run = saved.restore(path=tmp_path / "links").check()
    again = run.save(tmp_path / "again")
    shutil.rmtree(saved.path)
    run.check().close()
    assert not any(x.is_symlink() for x in again.path.rglob("*"))
    again.restore().check().close()


@pytest.fixture
def store(tmp_path, monkeypatch):
    """`s3://mock/` as a local folder, with a count of the reads of each file."""
    reads, root = collections.Counter(), tmp_path / "store"
    root.mkdir()

    class Mock:
        def __getattr__(self, name):
            def call(*arguments, **options):
                if name == "open" and "r" in arguments[1]:
                    reads[arguments[0]] += 1
                local = (
                    str(x).replace("s3://mock", str(root)) if "s3:" in str(x) else x
                    for x in arguments
                )
                return getattr(backend.os_backend, name)(*local, **options)

            return call

    monkeypatch.setattr(gpath, "_PREFIX_TO_BACKEND", {None: backend.os_backend, "s3": Mock()})
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    return root, reads


@every
def test_a_remote_restore_reads_each_file_once(buffer, store):
    (root, reads), run = store, Run()
    for _ in range(20):
        run.advance([32, 1, 8, 3])
    saved, before = run.save(root / "saved"), set(WORK.iterdir())
    saved.restore(buffer, "s3://mock/saved").check().close()
    assert len(reads) > 15 and set(reads.values()) == {1}
    assert set(WORK.iterdir()) == before
    run.close()


def kill_before_commit(path):
    """What Orbax leaves on an object store, where it writes in place."""
    (path / "commit_success.txt").unlink(missing_ok=True)
    metadata = json.loads((path / "_CHECKPOINT_METADATA").read_text())
    (path / "_CHECKPOINT_METADATA").write_text(
        json.dumps(metadata | {"commit_timestamp_nsecs": None})
    )


def test_a_killed_save_to_an_object_store_is_unfinished_and_can_be_tried_again(store, capsys):
    root, run = store[0], Run().advance(ROWS)
    kill_before_commit(run.save(root / "saved").path)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        jaxbuf.restore("s3://mock/saved", DISK)
    assert main(["verify", "s3://mock/saved"]) == 1 and "unfinished" in capsys.readouterr().err
    run.advance(9).save("s3://mock/saved").restore().check().close()
    with pytest.raises(FileExistsError):
        run.save("s3://mock/saved")
    run.close()


def test_an_unfinished_step_of_a_manager_is_passed_over(tmp_path, capsys):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(
                step, args=ocp.args.Composite(replay=jaxbuf.SaveArgs(DEVICE, Run(DEVICE).state))
            )
    kill_before_commit(tmp_path / "2")
    assert main(["verify", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{tmp_path}/1/replay: ok\n"
    with pytest.raises(FileNotFoundError, match="unfinished"):
        jaxbuf.restore(tmp_path / "2/replay", DEVICE)


PARAMS = {"w": np.arange(3.0, dtype=np.float32)}


def save_with_manager(path, run):
    with ocp.CheckpointManager(path) as manager:
        replay = jaxbuf.SaveArgs(run.buffer, run.state)
        manager.save(
            1, args=ocp.args.Composite(params=ocp.args.StandardSave(PARAMS), replay=replay)
        )


@every
def test_orbax_v1_saves_the_state_as_it_is_at_the_call(buffer, tmp_path):
    run = Run(buffer).advance(ROWS + 3)
    moment, items = run.copy(), {"params": PARAMS, "replay": jaxbuf.SaveArgs(buffer, run.state)}
    response = v1.save_checkpointables_async(tmp_path / "saved", items)
    run.advance(2 * ROWS).close()
    response.result()
    wanted = {"params": None, "replay": jaxbuf.RestoreArgs(buffer)}
    loaded = v1.load_checkpointables(tmp_path / "saved", wanted)
    assert loaded["params"]["w"].tolist() == [0, 1, 2]
    moment.copy(state=loaded["replay"]).check().close()
    moment.restore(path=tmp_path / "saved/replay").check().close()


def test_each_api_loads_what_the_other_saved(tmp_path):
    run = Run().advance(ROWS)
    save_with_manager(tmp_path / "old", run)
    loaded = v1.load_checkpointables(tmp_path / "old/1", {"replay": jaxbuf.RestoreArgs(DISK)})
    run.copy(state=loaded["replay"]).check().close()
    with v1.training.Checkpointer(tmp_path / "new") as checkpointer:
        checkpointer.save_checkpointables(1, {"replay": jaxbuf.SaveArgs(DISK, run.state)})
    with ocp.CheckpointManager(tmp_path / "new") as manager:
        state = manager.restore(1, args=ocp.args.Composite(replay=jaxbuf.RestoreArgs(DISK))).replay
    run.copy(state=state).check().close()
    run.close()


def test_the_other_items_come_back_without_arguments(tmp_path):
    save_with_manager(tmp_path, Run(DEVICE).advance(8))
    program = f"""
import jaxbuf, orbax.checkpoint as ocp
with ocp.CheckpointManager({str(tmp_path)!r}) as manager:
    for loaded in manager.restore(1), ocp.v1.load_checkpointables({str(tmp_path / "1")!r}):
        print("got", loaded["params"]["w"].tolist())
"""
    assert output_of("-c", program).count("got [0.0, 1.0, 2.0]") == 2
    with pytest.raises(TypeError, match=r"not restored: use jaxbuf\.restore"):
        DEVICE.size(v1.load_checkpointables(tmp_path / "1")["replay"])


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    "example",
    [
        0.5,
        {"b": (np.int8(1), [None, np.zeros((2, 0))]), "a": {3: jax.numpy.bfloat16(1)}},
        collections.OrderedDict(b=1, a=FrozenDict(k=2.0)),
    ],
    ids=["bare", "nested", "mappings"],
)
def test_restore_needs_no_example(example, tmp_path):
    buffer = jaxbuf.Buffer(4)
    state = buffer.add(buffer.init(example), example)
    jaxbuf.save(tmp_path / "saved", buffer, state)
    restored = jaxbuf.restore(tmp_path / "saved", buffer)
    jax.tree.map(np.testing.assert_array_equal, restored, state)


def test_the_users_own_classes_need_an_example(tmp_path):
    buffer = jaxbuf.Buffer(4)
    jaxbuf.save(tmp_path / "saved", buffer, buffer.init(Pair(0, 0.0)))
    with pytest.raises(ValueError, match=r"your own classes\. Pass an example"):
        jaxbuf.restore(tmp_path / "saved", buffer)
    assert buffer.size(jaxbuf.restore(tmp_path / "saved", buffer, Pair(0, 0.0))) == 0


def test_a_reward_function_is_told_from_a_key_but_not_from_another_function(tmp_path):
    def buffer(reward):
        return jaxbuf.Buffer(4, view=jaxbuf.Transitions(gamma=1, reward=reward))

    for name, reward in (("key", "reward"), ("function", lambda x: x["reward"])):
        jaxbuf.save(tmp_path / name, buffer(reward), buffer(reward).init({"reward": 0.0}))
    other = buffer(lambda x: -x["reward"])
    with pytest.raises(
        ValueError, match="the leaf 'reward' in the checkpoint, but a function here"
    ):
        jaxbuf.restore(tmp_path / "key", other)
    assert other.size(jaxbuf.restore(tmp_path / "function", other)) == 0


def test_set_state_with_another_alpha_is_a_whole_sentence():
    saved, other = (
        jaxbuf.ReplayBuffer(jaxbuf.Buffer(4, sampler=jaxbuf.Prioritized(x)), 0) for x in (0.5, 0.7)
    )
    with pytest.raises(ValueError, match=r"^The checkpoint does not fit .*snapshot: sampler alpha"):
        other.set_state(saved.get_state())


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_one_buffer_per_device_is_refused_with_a_way_that_works(tmp_path):
    mesh, split = jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x")
    buffer = jaxbuf.Buffer(32, storage=jaxbuf.Host(device_steps=8))
    fill = jax.shard_map(
        lambda x: buffer.extend(buffer.init(0), x), mesh=mesh, in_specs=split, out_specs=split
    )
    state = jax.jit(fill)(np.arange(64, dtype=np.int32))
    with pytest.raises(ValueError, match=r"concatenated.*x\.reshape\(n, -1, \*x\.shape\[1:\]\)"):
        jaxbuf.save(tmp_path / "saved", buffer, state)
    jaxbuf.save(
        tmp_path / "saved", buffer, jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), state)
    )
    buffer.close(state)
    state = jaxbuf.restore(tmp_path / "saved", buffer)
    _, batch = jax.pmap(lambda x: buffer.sample(x, jax.random.key(0), 999))(state)
    assert [set(x) for x in batch.data.tolist()] == [set(range(32)), set(range(32, 64))]
    buffer.close(state)


@pytest.mark.parametrize("streams", [pytest.param(1, marks=pytest.mark.full), 128])
@pytest.mark.optimized  # Without optimizations, the extend takes longer than they do.
@pytest.mark.full
def test_a_restore_of_tiny_rows_takes_one_extra_copy(streams, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxbuf._files.npy.FILE_BYTES", 1 << 20)  # In proportion to 1e8 rows.
    monkeypatch.setattr("jaxbuf._checkpoint.format._TILE_ROWS", 1 << 14)
    rows, view = 2**21 // streams, jaxbuf.Slices(2)
    buffer = jaxbuf.Buffer(2**21, streams=streams, view=view, sampler=jaxbuf.Prioritized())
    steps = np.arange((rows + 5) * streams).reshape(-1, streams)
    state = buffer.extend(
        buffer.init(np.uint8(0)), steps.astype(np.uint8), terminated=steps % 1009 == 0
    )
    jaxbuf.save(tmp_path / "saved", buffer, state)
    tracemalloc.start()
    try:
        restored = jaxbuf.restore(tmp_path / "saved", buffer)
        peak = tracemalloc.get_traced_memory()[1]  # Of NumPy's arrays: the state itself is JAX's.
    finally:
        tracemalloc.stop()
    assert peak < 1.25 * buffer.memory(np.uint8(0)).device
    batches = (buffer.sample(x, jax.random.key(0), 4096)[1] for x in (state, restored))
    jax.tree.map(np.testing.assert_array_equal, *batches)


def test_save_replaces_no_unfinished_folder_that_holds_anything_else(tmp_path):
    run = Run(DEVICE)
    kill_before_commit(run.save(tmp_path / "saved").path)
    (tmp_path / "saved/params").write_text("mine")
    with pytest.raises(FileExistsError):
        run.save(tmp_path / "saved")
    (tmp_path / "saved/_CHECKPOINT_METADATA").write_text("")  # As after a power cut.
    assert DEVICE.size(jaxbuf.restore(tmp_path / "saved", DEVICE)) == 0


def test_a_subclass_of_a_view_restores(tmp_path):
    class Pairs(jaxbuf.Slices):
        pass

    buffer = jaxbuf.Buffer(8, view=Pairs(2))
    jaxbuf.save(
        tmp_path / "saved", buffer, buffer.extend(buffer.init(0), np.arange(5), terminated=False)
    )
    assert buffer.num_items(jaxbuf.restore(tmp_path / "saved", buffer)) == 4
