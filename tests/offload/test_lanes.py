"""`Host` and `Disk` under `vmap`: each lane has its own chunks, and draws what it would alone."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf.__main__ import main
from jaxbuf._offload.host import calls
from tests.support import devices
from tests.support.devices import (
    EXAMPLE,
    FULL,
    HOST,
    MAPS,
    assert_same,
    broadcast,
    cover,
    keys,
    lane,
    make,
    train,
)
from tests.support.disk_rig import WORK
from tests.support.platforms import pretend

DISK = jaxbuf.Disk(WORK, device_steps=8, resident=["reward"])
# The lanes hand over at different times, and the last one never does.
LENGTHS = np.array([FULL, [0, 30, 5, 47], [70, 2, 9, 33], [1, 0, 1, 0]], np.int32)
TIMES = np.arange(19, dtype=np.int32)
full = functools.partial(pytest.param, marks=pytest.mark.full)


def check(batches, view="steps", sampler="uniform", shape=(4,)):
    """Lane i has the batches of a `Device` buffer with seed i, which is all by itself."""
    for i, index in enumerate(np.ndindex(shape)):
        alone = devices.trained(make(view, sampler), LENGTHS[i], seed=i)[1]
        assert_same(lane(batches, *index), alone)


def run_mapped(buffer):
    learn = jax.jit(jax.vmap(lambda *x: train(buffer, buffer.init(EXAMPLE), *x)))
    state, batches = learn(keys(4), LENGTHS)
    buffer.close(state)
    return batches


@cover("transitions")
@pytest.mark.parametrize("storage", [full(HOST), DISK], ids=["host", "disk"])
@pytest.mark.quick_cases("native-disk-transitions-prioritized")
def test_each_lane_equals_a_run_of_its_own(view, sampler, storage, path):
    check(run_mapped(make(view, sampler, storage)), view, sampler)


@pytest.mark.parametrize("platform", ["gpu", full("tpu")])
@pytest.mark.full
def test_the_forms_for_an_accelerator_agree(platform, monkeypatch):
    pretend(platform, monkeypatch)
    check(run_mapped(make(storage=DISK)))


@pytest.mark.parametrize("outer", ["vmap", "pmap", "shard_map"])
@pytest.mark.full
def test_a_broadcast_state_under_two_maps(outer, path, tmp_path):
    buffer = make(storage=jaxbuf.Disk(tmp_path, device_steps=8))
    learn = MAPS[outer](jax.vmap(functools.partial(train, buffer)))
    empty = broadcast(buffer.init(EXAMPLE), 2, 2)
    state, batches = learn(empty, keys(2, 2), LENGTHS.reshape(2, 2, -1))
    check(batches, shape=(2, 2))
    assert len(list(tmp_path.iterdir())) == 3
    buffer.close(state)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [full({"resident": ["id"]}), {"compress": ["obs"], "writable": ["id"]}],
    ids=["raw", "packed"],
)
@pytest.mark.quick_cases("portable-packed")
def test_lanes_go_on_from_one_state_that_has_chunks(options, path):
    def run(storage):
        buffer = make(storage=storage)
        filled = devices.trained(buffer)[0]

        def go_on(key, lengths):
            state, batch = buffer.sample(filled, key, 64)
            state = buffer.update(state, batch.index, {"id": -batch.data["id"]})
            state, batches = train(buffer, state, key, lengths)
            return state, (batch, batches)

        state, batches = jax.jit(jax.vmap(go_on))(keys(4), LENGTHS // 4)
        buffer.close(state)
        return batches

    batches = run(jaxbuf.Disk(WORK, device_steps=8, **options))
    assert (batches[1].data["id"][:, -1] < 0).any(axis=1).all()
    assert_same(batches, run(jaxbuf.Device()))


@cover("slices")
@pytest.mark.full
def test_the_other_methods_work_in_every_lane(view, sampler):
    def run(storage):
        buffer = make(view, sampler, storage)

        def extend(state, times):
            steps, terminated = jax.vmap(devices.step_at)(times)
            return buffer.extend(state, steps, terminated=terminated)

        def use(key, lengths):
            state, _ = train(buffer, buffer.init(EXAMPLE), key, lengths)
            state = extend(buffer.truncate(state), TIMES)
            state, batch = buffer.read(*buffer.draw(state, key, (2, 8)))
            state, goals = buffer.sample_future(state, key, batch.index)
            state = extend(buffer.clear(state), TIMES + 50)
            state, later = buffer.sample(state, key, 8)
            return state, (batch, goals, later, buffer.stats(state)["size"])

        state, results = jax.jit(jax.vmap(use))(keys(4), LENGTHS)
        buffer.close(state)
        return results

    assert_same(run(DISK), run(jaxbuf.Device()))


def test_the_host_is_called_once_for_all_lanes(monkeypatch):
    pretend("gpu", monkeypatch)
    seen, each_lane = [], calls._each_lane

    def counted(call, rank=2):
        seen.append(call.results[0].shape[: call.operands[0].ndim - rank])
        return each_lane(call, rank)

    monkeypatch.setattr(calls, "_each_lane", counted)
    buffer = make(storage=HOST)
    learn = jax.jit(jax.vmap(jax.vmap(lambda *x: train(buffer, buffer.init(EXAMPLE), *x))))
    buffer.close(learn(keys(2, 2), LENGTHS.reshape(2, 2, -1))[0])
    assert set(seen) <= {(2, 2), ()}  # A packed read goes on to call `gather` for each lane.
    assert devices.ITERATIONS / 2 < seen.count((2, 2)) <= 2 * devices.ITERATIONS


def test_close_inside_the_map_frees_every_lane(tmp_path):
    buffer = make(storage=jaxbuf.Disk(tmp_path, device_steps=8))

    def run(key, lengths):
        state, batches = train(buffer, buffer.init(EXAMPLE), key, lengths)
        buffer.close(state)
        return batches

    check(jax.jit(jax.vmap(run))(keys(4), LENGTHS))
    jax.effects_barrier()
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_a_state_without_chunks_branches_and_closes_its_branches():
    buffer = make(storage=HOST)
    empty, learn = buffer.init(EXAMPLE), jax.jit(functools.partial(train, buffer))
    batches = [learn(empty, jax.random.key(i), x)[1] for i, x in enumerate(LENGTHS)]
    check(jax.tree.map(lambda *x: np.stack(x), *batches))
    buffer.close(empty)


def test_a_write_in_a_cond_that_differs_between_lanes_names_the_fix():
    buffer = make(storage=HOST)

    def run(key, skip):
        def iteration(state, time):
            add = functools.partial(buffer.add, step=devices.step_at(time)[0])
            return jax.lax.cond(skip & (time % 2 == 1), lambda x: x, add, state), None

        state = jax.lax.scan(iteration, empty, jnp.arange(60, dtype=np.int32))[0]
        return buffer.sample(state, key, 8)[1]

    empty = buffer.init(EXAMPLE)
    with pytest.raises(Exception, match="Use mask= instead"):
        jax.block_until_ready(jax.jit(jax.vmap(run))(keys(2), np.array([False, True])))
    buffer.close(broadcast(empty, 2))


@pytest.mark.parametrize(
    ("outer", "shape"), [("vmap", (4,)), ("pmap", (2, 2)), full("shard_map", (2, 2))]
)
@pytest.mark.parametrize(
    ("before", "after"),
    [(DISK, DISK), full(HOST, jaxbuf.Device()), full(jaxbuf.Device(), HOST)],
    ids=["disk", "to_device", "to_host"],
)
@pytest.mark.quick_cases("disk-vmap-shape0")
def test_a_mapped_state_is_saved_and_restored_whole(outer, shape, before, after, tmp_path):
    def learner(buffer):
        learn = functools.partial(train, buffer)
        return MAPS[outer](jax.vmap(learn) if len(shape) > 1 else learn)

    old, new = (make("transitions", "prioritized", x) for x in (before, after))
    lengths, learn = LENGTHS.reshape(*shape, -1), learner(old)
    state, _ = learn(broadcast(old.init(EXAMPLE), *shape), keys(*shape), lengths)
    jaxbuf.save(tmp_path / "saved", old, state)
    state, expected = learn(state, keys(*shape), lengths[::-1] // 8)
    old.close(state)

    state = jaxbuf.restore(tmp_path / "saved", new)
    learn = learn if new == old else learner(new)
    state, batches = learn(state, keys(*shape), lengths[::-1] // 8)
    new.close(state)
    assert_same(batches, expected)
    assert len(list((tmp_path / "saved").glob("shard-*"))) == math.prod(shape)


def test_other_readers_of_a_mapped_checkpoint(tmp_path, capsys):
    buffer, path = make(storage=DISK), tmp_path / "saved"
    state, _ = jax.jit(jax.vmap(functools.partial(train, buffer), (None, 0, 0)))(
        buffer.init(EXAMPLE), keys(4), LENGTHS
    )
    jaxbuf.save(path, buffer, state)
    buffer.close(state)
    sizes = np.minimum(LENGTHS, devices.ROWS).sum(1)

    opened, state = jaxbuf.open(path)
    np.testing.assert_array_equal(jax.vmap(opened.size)(state), sizes)
    batch = jax.vmap(lambda x, key: opened.sample(x, key, 2048)[1])(state, keys(4))
    opened.close(state)
    assert [set(x) for x in batch.data["id"].tolist()] == [
        devices.items("steps", x) for x in LENGTHS
    ]

    merged = jaxbuf.Buffer(1000)
    assert merged.size(jaxbuf.datasets.load_checkpoint(merged, path, progress=False)) == sizes.sum()
    with pytest.raises(ValueError, match="but a ReplayBuffer holds only one"):
        jaxbuf.ReplayBuffer(buffer).restore(path)
    assert main(["verify", str(path)]) == main(["inspect", str(path)]) == 0
    assert "vmap or pmap axes" in capsys.readouterr().out


@pytest.mark.full
def test_a_sharded_buffer_under_vmap_is_saved_whole(tmp_path):
    def run(storage):
        buffer = make(storage=storage, mesh=devices.mesh_of())
        learn = jax.jit(jax.vmap(lambda *x: train(buffer, buffer.init(EXAMPLE), *x)))
        state, _ = learn(keys(3), LENGTHS[:3])
        jaxbuf.save(path := tmp_path / type(storage).__name__, buffer, state)
        restored = jaxbuf.restore(path, buffer)
        sample = jax.jit(jax.vmap(lambda *x: buffer.sample(*x, 64)[1]))
        batches = jax.device_get([sample(x, keys(3)) for x in (state, restored)])
        buffer.close(state), buffer.close(restored)
        return batches

    expected, same = run(jaxbuf.Device())
    assert_same([same, *run(DISK)], [expected] * 3)


@pytest.mark.parametrize("worst", [1, 3], ids=["with_chunks", "blank"])
@pytest.mark.quick_cases("blank")
def test_a_lane_can_be_closed_and_replaced_by_a_copy_of_another(worst):
    def run(storage):
        buffer = make(storage=storage)
        learn = jax.jit(jax.vmap(functools.partial(train, buffer)))
        state, _ = learn(broadcast(buffer.init(EXAMPLE), 4), keys(4), LENGTHS)
        buffer.close(lane(state, worst))
        state = lane(state, np.where(np.arange(4) == worst, 0, np.arange(4)))
        state, batches = learn(state, keys(4), LENGTHS[::-1])
        buffer.close(state)
        return batches

    assert_same(run(DISK), run(jaxbuf.Device()))


def test_replay_buffers_from_one_init_close_only_their_own_chunks():
    buffer = jaxbuf.Buffer(64, storage=jaxbuf.Host(device_steps=8))
    empty, replays = broadcast(buffer.init(0), 2), [jaxbuf.ReplayBuffer(buffer) for _ in range(2)]
    for number, replay in enumerate(replays):
        replay.state = jax.device_put(lane(empty, number))
        replay.extend(np.arange(40) + number)
    for number, replay in enumerate(replays):
        with replay:
            assert set(replay.sample(1024).data.tolist()) == set(range(number, 40 + number))
