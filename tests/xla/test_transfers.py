"""A tour of the public API under `jax.transfer_guard("disallow")`."""

import copy
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxbuf
import jaxbuf.flashbax as fbx
from jaxbuf import _xla, datasets
from jaxbuf._stateful import live
from tests.datasets import test_datasets, test_episode_files
from tests.support import devices, transfers
from tests.support.transfers import ImplicitRead

STREAMS, ROWS, BATCH, LENGTH = 2, 48, 4, 40
EXAMPLE = {"obs": np.zeros(256, np.uint8), "reward": 0.0}
STORAGES = ["device", "host", "disk", "compressed"]
READS = {
    "asarray": np.asarray,
    "int": int,
    "bool": bool,
    "float": float,
    "tolist": lambda x: x.tolist(),
    "item": lambda x: x.item(),
    "index": lambda x: range(x),
    "ufunc": np.sqrt,
    "list": lambda x: np.array([x, x]),
    "pickle": pickle.dumps,
    "async": lambda x: x.copy_to_host_async(),
}
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The real guard sees reads.")


@pytest.fixture
def guard():
    with transfers.guarded():
        yield


def unguarded():
    """For a test's own work, which is not jaxbuf's to declare."""
    return jax.transfer_guard("allow")


def new_key(*lanes):
    with unguarded():
        return devices.keys(*lanes) if lanes else jax.random.key(0)


def steps(*leading):
    obs = np.ones((*leading, 256), np.uint8)
    return {"obs": obs, "reward": np.ones(leading, np.float32)}


def storage_of(name, folder):
    options = {"device_steps": 8, "writable": ["reward"]}
    if name == "device":
        return jaxbuf.Device()
    if name == "host":
        return jaxbuf.Host(**options)
    compress = ["obs"] if name == "compressed" else False
    return jaxbuf.Disk(folder / "chunks", compress=compress, **options)


def make(storage, folder, layout="plain", **parts):
    sharding = None
    if layout != "plain":
        if jax.device_count() < 2:
            pytest.skip("It needs two devices.")
        mesh = devices.mesh_of(getattr(jax.sharding.AxisType, layout.title()))
        sharding = jax.NamedSharding(mesh, jax.P("data"))
    parts = {"view": jaxbuf.Transitions(2, gamma=0.5), "sampler": jaxbuf.Prioritized()} | parts
    storage = storage_of(storage, folder)
    return jaxbuf.Buffer(
        STREAMS * ROWS, streams=STREAMS, storage=storage, sharding=sharding, **parts
    )


def filled(buffer):
    ends = np.arange(LENGTH * STREAMS).reshape(LENGTH, STREAMS) % 7 == 6
    return buffer.extend(buffer.init(EXAMPLE), steps(LENGTH, STREAMS), terminated=ends)


def size(buffer, state):
    return jax.device_get(buffer.size(state))


def grid(*quick):
    """Runs a test on each storage and layout; without `--full`, only on the `quick` ones."""
    cases = [(storage, "plain") for storage in STORAGES]
    cases += [("device", "auto"), ("host", "auto"), ("disk", "explicit")]
    marked = [
        pytest.param(*x, marks=() if "-".join(x) in quick else pytest.mark.full) for x in cases
    ]
    return pytest.mark.parametrize(("storage", "layout"), marked)


@on_cpu
@pytest.mark.parametrize("name", READS)
def test_the_detector_catches_a_read(name):
    array = jnp.int32(4)
    with pytest.raises(ImplicitRead, match="reads int32"), transfers.reads_refused(by=__file__):
        READS[name](array)
    READS[name](array)
    assert memoryview(array).nbytes == 4


@on_cpu
def test_the_detector_spares_explicit_reads_and_other_code():
    array = jnp.arange(3)
    with transfers.reads_refused(by=__file__):
        assert jax.device_get(array).tolist() == [0, 1, 2]
    with transfers.reads_refused():
        assert array.tolist() == [0, 1, 2]


@on_cpu
def test_the_detector_reports_a_read_whose_error_was_swallowed():
    with (
        pytest.raises(ImplicitRead, match="These places"),
        transfers.reads_refused(by=__file__),
        pytest.raises(ImplicitRead),
    ):
        int(jnp.int32(4))


def test_a_declared_upload_counts_as_explicit_and_ends_with_its_call():
    negate = _xla.jit(jnp.negative)
    with jax.transfer_guard("disallow"):
        negate(np.ones(3, np.float32))
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
            jnp.negative(np.ones(3, np.float32))
    with (
        jax.transfer_guard("disallow_explicit"),
        pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"),
    ):
        negate(np.ones(3, np.float32))


def test_the_users_functions_stay_guarded(guard, tmp_path):
    def upload(data):
        return {"reward": jnp.negative(np.ones(len(data["reward"]), np.float32))}

    buffer = make("device", tmp_path)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
        buffer.relabel(filled(buffer), upload)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
        datasets.load_minari(buffer, test_datasets.episodes(), transform=upload)


@grid("device-plain")
def test_a_buffers_methods(guard, storage, layout, tmp_path):
    buffer, key = make(storage, tmp_path, layout), new_key()
    state = filled(buffer)
    for step in (steps(STREAMS), jax.device_put(steps(STREAMS))):
        final = {"obs": step["obs"]}
        state = buffer.add(state, step, terminated=False, final=final, mask=True, priority=2.0)
    state, batch = buffer.sample(state, key, BATCH, gamma=0.9, n=1)
    state, drawn = buffer.draw(state, np.zeros(2, np.uint32), BATCH)
    state, _ = buffer.read(state, drawn, gamma=0.9)
    state, _ = buffer.sample_future(state, key, batch.index, gamma=0.9)
    for offset in (-1, buffer.remaining(state, batch.index)):
        moved = buffer.shift(state, batch.index, offset)
    state, _ = buffer.read(state, moved, view=jaxbuf.Windows({"obs": [-1, 1]}), leaves=["obs"])
    for position in ([0, -1], jax.device_put(np.arange(2, dtype=np.uint32))):
        state, _ = buffer.read(state, buffer.index(state, 0, position))
    for priorities in (1.0, batch.weights(0.4), jax.device_put(np.float32(2))):
        state = buffer.update_priorities(state, batch.index, priorities)
    state = buffer.update(state, batch.index, {"reward": np.zeros(BATCH)}, mask=True)
    state = buffer.truncate(state, [True, False])
    assert jax.device_get(buffer.can_sample(state, 3))
    assert jax.device_get(buffer.stats(state))["size"] == (LENGTH + 2) * STREAMS
    assert buffer.memory(EXAMPLE).device
    assert all(map(repr, (buffer, state, batch)))
    assert state._repr_html_() and batch._repr_html_()
    state = buffer.clear(state)
    assert size(buffer, state) == 0
    buffer.close(state)


@grid("host-auto")
def test_going_through_all_rows(guard, storage, layout, tmp_path):
    buffer = make(storage, tmp_path, layout)
    state = buffer.relabel(filled(buffer), lambda data: {"reward": -data["reward"]})
    for batches in (buffer.iter_rows(state), buffer.iter_episodes(state)):
        assert sum(x.data["reward"].sum() for x in batches) == -LENGTH * STREAMS
    buffer.close(state)


@grid("host-auto")
def test_checkpoints(guard, storage, layout, tmp_path):
    buffer = make(storage, tmp_path, layout)
    state = filled(buffer)
    jaxbuf.save(tmp_path / "saved", buffer, state)
    with ocp.CheckpointManager(tmp_path / "managed") as manager:
        manager.save(0, args=jaxbuf.SaveArgs(buffer, state))
        manager.wait_until_finished()
        managed = manager.restore(0, args=jaxbuf.RestoreArgs(buffer, EXAMPLE))
    for owner, loaded in (
        (buffer, managed),
        (buffer, jaxbuf.restore(tmp_path / "saved", buffer)),
        jaxbuf.open(tmp_path / "saved"),
        (buffer, datasets.load_checkpoint(buffer, tmp_path / "saved")),
        (buffer, state),
    ):
        assert size(owner, loaded) == LENGTH * STREAMS
        owner.close(loaded)


@pytest.mark.quick_cases("portable-host")
@pytest.mark.parametrize("storage", STORAGES)
def test_lanes(guard, path, storage, tmp_path):
    buffer, keys = make(storage, tmp_path, sampler=jaxbuf.Uniform()), new_key(2)

    def train(key):
        return buffer.sample(filled(buffer), key, BATCH)[0]

    state = jax.jit(jax.vmap(train))(keys)
    jaxbuf.save(tmp_path / "saved", buffer, state)
    restored = jaxbuf.restore(tmp_path / "saved", buffer)
    sizes = jax.vmap(buffer.size)(restored)
    assert jax.device_get(sizes).tolist() == [LENGTH * STREAMS] * 2
    buffer.close(restored)
    jax.jit(jax.vmap(buffer.close))(state)


@pytest.mark.full
def test_lanes_without_jit(guard, tmp_path):
    buffer, keys = make("host", tmp_path), new_key(2)
    state = jax.vmap(lambda _: filled(buffer))(keys)
    state = jax.vmap(lambda x: buffer.add(x, steps(STREAMS), terminated=False))(state)
    state, _ = jax.vmap(lambda x, key: buffer.sample(x, key, BATCH, gamma=0.9))(state, keys)
    buffer.close(state)


@pytest.mark.full
def test_under_the_callers_mesh(guard, tmp_path):
    buffer = make("host", tmp_path, "explicit")
    with jax.set_mesh(buffer.sharding.mesh):
        empty = buffer.init(EXAMPLE)
        buffer.extend(empty, steps(LENGTH, STREAMS), terminated=False)
        buffer.close(empty)


@grid("host-plain")
def test_a_replay_buffer(guard, storage, layout, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "_TURNS_BEFORE_FUSING", 1)
    buffer = make(storage, tmp_path, layout)

    def copied(replay):  # The devices of a mesh cannot be pickled.
        return copy.deepcopy(replay) if buffer.sharding else pickle.loads(pickle.dumps(replay))

    with jaxbuf.ReplayBuffer(buffer, batch_size=BATCH, prefetch=True) as replay:
        assert copied(replay).state is None
        replay.extend(steps(LENGTH, STREAMS), terminated=False)
        for _ in range(4):
            replay.add(steps(STREAMS), terminated=np.zeros(STREAMS, bool))
            batch = replay.sample(gamma=0.9)
        replay.update_priorities(batch.index, 2.0)
        next(iter(replay))
        assert len(replay) and replay.can_sample() and replay.stats() and repr(replay)
        replay.save(tmp_path / "saved")
        replay.restore(tmp_path / "saved")
        with copied(replay) as twin:
            assert twin.size(per_stream=True).tolist() == [LENGTH + 4] * STREAMS


@pytest.mark.full
@pytest.mark.parametrize("storage", ["device", "disk"])
def test_the_rest_of_a_replay_buffer(guard, storage, tmp_path):
    buffer = make(storage, tmp_path)
    with jaxbuf.ReplayBuffer(buffer, EXAMPLE, transform=lambda x: x.reward * 2) as replay:
        for length in (3, 5, 7, 9):
            replay.extend(steps(length), terminated=False, stream=length % 4 // 2)
        replay.add(jax.device_put(steps(STREAMS)), terminated=True)
        batch = replay.read(replay.draw(BATCH), gamma=0.9)
        replay.read(replay.index(0, [0, 1]), view=jaxbuf.Steps())
        replay.sample_future(batch.index, gamma=0.9)
        replay.update(batch.index, {"reward": np.zeros(BATCH)})
        replay.relabel(lambda data: {"reward": -data["reward"]})
        replay.truncate()
        assert list(replay.iter_rows()) and list(replay.iter_episodes()) and replay.memory()
        replay.set_state(replay.get_state())
        replay.clear()


@pytest.mark.quick_cases("False")
@pytest.mark.parametrize("prefetch", [False, True])
def test_epochs_and_pacing(guard, prefetch):
    buffer = jaxbuf.Buffer(ROWS, sampler=jaxbuf.WithoutReplacement())
    options = {"batch_size": BATCH, "prefetch": prefetch, "samples_per_insert": 1.0}
    with jaxbuf.ReplayBuffer(buffer, **options) as replay:
        replay.extend(steps(8), mask=jax.device_put(np.ones(8, bool)))
        assert len(list(itertools.islice(replay, 3))) == 2


@pytest.mark.full
@pytest.mark.parametrize("streams", [None, 1])
def test_steps_that_hold_keys(guard, streams, tmp_path):
    buffer = jaxbuf.Buffer(ROWS, streams=streams)
    keys = new_key(8, 1) if streams else new_key(8)
    state = buffer.extend(buffer.init({"key": new_key()}), {"key": keys})
    assert [len(x.mask) for x in buffer.iter_episodes(state, progress=False)] == [8]
    jaxbuf.save(tmp_path / "saved", buffer, state)
    assert size(*jaxbuf.open(tmp_path / "saved")) == 8
    assert size(buffer, datasets.load_checkpoint(buffer, tmp_path / "saved")) == 8


def test_mix(guard):
    mixed = jaxbuf.mix([jax.device_put(np.arange(2, dtype=np.int32)), np.zeros(2, np.int32)])
    assert jax.device_get(mixed).tolist() == [0, 0, 1, 0]


@grid("device-plain")
def test_the_loaders(guard, storage, layout, tmp_path):
    buffer = make(storage, tmp_path, layout, sampler=jaxbuf.Uniform())
    for name in ("dreamer", "episodes"):
        (tmp_path / name).mkdir()
    test_datasets.write_chunks(tmp_path / "dreamer", "a", test_datasets.arrival_rows([0, 1]))
    test_episode_files.write(tmp_path / "episodes", lengths=(3, 4))
    flat = {name: np.ones(6, np.float32) for name in ("observations", "rewards")}
    flat |= {"actions": np.ones(6, np.int32), "terminals": np.arange(6) % 3 == 2}

    state = datasets.load_minari(buffer, test_datasets.episodes(), transform=jax.device_put)
    sizes = [size(buffer, state)]
    for load, source, options in (
        (datasets.load_arrays, flat, {"terminals": "terminated"}),
        (datasets.load_arrays, jax.device_put(flat), {"terminals": "terminated"}),
        (datasets.load_dreamer, tmp_path / "dreamer", {}),
        (datasets.load_episode_files, tmp_path / "episodes", {}),
    ):
        state = load(buffer, source, state, **options)
        sizes.append(size(buffer, state))
    assert (np.diff(sizes) > 0).all()
    buffer.close(state)


@pytest.mark.full
def test_a_vault(tmp_path, lenient):
    path = test_datasets.write_vault(tmp_path, {"done": np.arange(6)[None] % 3 == 2})
    buffer = jaxbuf.Buffer(ROWS)
    with transfers.guarded():
        state = datasets.load_vault(buffer, path, terminated=lambda x: jax.device_put(x["done"]))
        assert size(buffer, state) == 6


@pytest.mark.quick_cases("prioritised-device")
@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize("kind", ["prioritised", "trajectory", "flat", "item"])
def test_flashbax(guard, kind, storage, tmp_path):
    factory, arguments = {
        "prioritised": (fbx.make_prioritised_trajectory_buffer, (STREAMS, BATCH, 2, 2, 2, 64)),
        "trajectory": (fbx.make_trajectory_buffer, (STREAMS, BATCH, 2, 2, 2, 64)),
        "flat": (fbx.make_flat_buffer, (64, 2, BATCH, True, STREAMS)),
        "item": (fbx.make_item_buffer, (64, 2, BATCH, True, True)),
    }[kind]
    buffer = factory(*arguments, storage=storage_of(storage, tmp_path))
    state = buffer.add(buffer.init(EXAMPLE), jax.device_put(steps(STREAMS, 20)))
    assert jax.device_get(buffer.can_sample(state))
    sample = buffer.sample(state, new_key())
    if kind == "prioritised":
        state = buffer.set_priorities(state, sample.indices, sample.probabilities)
    else:
        state = buffer.wrap(state.wrapped)
    buffer.close(state)
