"""A `ReplayBuffer` as an item of both of Orbax's APIs."""

import concurrent.futures
import itertools
import threading
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxbuf
from jaxbuf._checkpoint import format
from jaxbuf._checkpoint.folder import Directory
from tests.support import transfers

BUFFER = jaxbuf.Buffer(64)


class Classic:
    @staticmethod
    def save(folder, step, item):
        with ocp.CheckpointManager(folder) as manager:
            manager.save(step, args=ocp.args.Composite(replay=item))

    @staticmethod
    def restore(folder, step, item):
        with ocp.CheckpointManager(folder) as manager:
            return manager.restore(step, args=ocp.args.Composite(replay=item)).replay


class V1:
    @staticmethod
    def save(folder, step, item):
        with ocp.v1.training.Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpointables_async(step, {"replay": item}).result()

    @staticmethod
    def restore(folder, step, item):
        with ocp.v1.training.Checkpointer(folder) as checkpointer:
            return checkpointer.load_checkpointables(step, {"replay": item})["replay"]


both_apis = pytest.mark.parametrize("api", [Classic, V1])


def fill(replay):
    for t in range(20):  # They wait on the host until something reads the buffer.
        replay.add({"t": np.full(4, t, np.int32)})
    return replay


def new(buffer=BUFFER, **options):
    return jaxbuf.ReplayBuffer(buffer, batch_size=8, **options)


def draws(replay):
    return [jax.device_get(batch.data["t"]).tolist() for batch in itertools.islice(replay, 3)]


@pytest.mark.parametrize(("writer", "reader"), [(Classic, V1), (V1, Classic)])
def test_it_goes_on_bit_for_bit_with_its_key_and_prefetched_batch(writer, reader, tmp_path):
    with transfers.guarded():
        replay = fill(new(prefetch=True))
        item = jaxbuf.SaveArgs(replay)  # The instant is that of the save, not of this line.
        first = draws(replay)
        writer.save(tmp_path, 1, item)
        resumed = new(prefetch=True, seed=1)
        assert reader.restore(tmp_path, 1, jaxbuf.RestoreArgs(resumed)) is resumed
        assert draws(fill(resumed)) == draws(fill(replay)) != first


@both_apis
@pytest.mark.parametrize("storage", ["device", pytest.param("disk", marks=pytest.mark.full)])
def test_each_save_is_one_instant_while_an_actor_adds(api, storage, tmp_path):
    disk = jaxbuf.Disk(tmp_path / "chunks", device_steps=16)
    buffer = BUFFER if storage == "device" else jaxbuf.Buffer(64, storage=disk)
    width = 4 if storage == "device" else 256
    started = threading.Event()
    stop = threading.Event()

    def act():
        for t in itertools.count():
            replay.add({"t": np.full(width, t, np.int32)})
            replay.size()  # It writes the step, which donates the state.
            started.set()
            if stop.wait(0.001):
                return

    with new(buffer) as replay, concurrent.futures.ThreadPoolExecutor(1) as pool:
        actor = pool.submit(act)
        try:
            assert started.wait(120)
            for step in range(3):
                api.save(tmp_path / "run", step, jaxbuf.SaveArgs(replay))
        finally:
            stop.set()
        actor.result()
        for step in range(3):
            api.restore(tmp_path / "run", step, jaxbuf.RestoreArgs(replay))
            rows = np.concatenate([x.data["t"] for x in replay.iter_rows(progress=False)])
            assert (np.diff(rows, axis=0) == 1).all()
            assert len(rows) == min(rows[-1, 0] + 1, 64)


@both_apis
def test_before_the_first_step_the_key_is_saved(api, tmp_path):
    with transfers.guarded():
        replay = new(seed=5)
        api.save(tmp_path, 0, jaxbuf.SaveArgs(replay))
        expected = draws(fill(replay))
        for resumed in (new(), replay):
            assert api.restore(tmp_path, 0, jaxbuf.RestoreArgs(resumed)) is resumed
            assert len(resumed) == 0
            assert draws(fill(resumed)) == expected
    for read in (jaxbuf.open, lambda path: jaxbuf.restore(path / "0/replay", BUFFER)):
        with pytest.raises(ValueError, match=r"before its first step.*RestoreArgs\(replay\)"):
            read(tmp_path)


def test_its_own_save_also_works_before_the_first_step(tmp_path):
    path = tmp_path / "saved"
    new(seed=5).save(path)
    resumed = new()
    resumed.restore(path)
    assert draws(fill(resumed)) == draws(fill(new(seed=5)))
    format.write_json(Directory(path), format.NO_STEPS, {"format": 3, "key": [1]})
    with pytest.raises(ValueError, match=r"no-steps\.json.*key is not two numbers"):
        resumed.restore(path)
    assert len(resumed) == 20


def test_a_state_and_a_replay_buffer_read_each_others_items(tmp_path):
    replay = fill(new())
    Classic.save(tmp_path, 1, jaxbuf.SaveArgs(replay))
    state = Classic.restore(tmp_path, 1, jaxbuf.RestoreArgs(BUFFER))
    Classic.save(tmp_path, 2, jaxbuf.SaveArgs(BUFFER, state))
    assert draws(Classic.restore(tmp_path, 2, jaxbuf.RestoreArgs(new()))) == draws(replay)


class Own(NamedTuple):
    t: np.ndarray


def test_an_example_gives_the_users_own_classes(tmp_path):
    example = Own(np.zeros(4, np.int32))
    Classic.save(tmp_path, 1, jaxbuf.SaveArgs(new(example=example)))
    resumed = Classic.restore(tmp_path, 1, jaxbuf.RestoreArgs(new(), example))
    resumed.add(example)
    assert isinstance(resumed.sample().data, Own)


def test_misuse(tmp_path):
    replay = fill(new())
    with pytest.raises(TypeError, match="pass no `state`"):
        jaxbuf.SaveArgs(replay, replay.state)
    with pytest.raises(TypeError, match=r"SaveArgs\(buffer, state\)"):
        jaxbuf.SaveArgs(BUFFER)
    with pytest.raises(TypeError, match=r"replay\.restore\(path\)"):
        jaxbuf.restore(tmp_path, replay)
    Classic.save(tmp_path, 1, jaxbuf.SaveArgs(replay))
    with pytest.raises(ValueError, match="does not fit"):
        Classic.restore(tmp_path, 1, jaxbuf.RestoreArgs(new(jaxbuf.Buffer(32))))
    replay.close()
    with pytest.raises(ValueError, match="is closed"):
        Classic.save(tmp_path, 2, jaxbuf.SaveArgs(replay))
