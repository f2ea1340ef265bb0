"""`remaining` and `shift` in long episodes, on shards and under `vmap`, beside `Windows`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbuf
from tests.support.devices import MAPS, mesh_of
from tests.support.platforms import pretend

STEPS = jaxbuf.Steps()
OFFSETS = np.array([[-3], [0], [2], [50]], np.int32)
two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.full)])
def test_episodes_of_any_length_in_a_wrapped_ring(platform, monkeypatch):
    if platform != "cpu":
        pretend(platform, monkeypatch)
    # After the long episodes come 4,096 of one step, which bring their numbers round again.
    lengths = [5000, 2048, 2049, *[1] * 4096, 3000, 2500]
    ends = np.cumsum(lengths) - 1
    steps = np.arange(ends[-1] + 1, dtype=np.int32)
    buffer = jaxbuf.Buffer(len(steps) - 100)
    state = buffer.extend(buffer.init(0), steps, terminated=np.isin(steps, ends[:-1]))
    index = buffer.index(state, 0, np.arange(buffer.capacity))
    last = np.repeat(ends, lengths)[100:]
    first = np.maximum(np.repeat(ends - lengths + 1, lengths)[100:], 100)
    np.testing.assert_array_equal(buffer.remaining(state, index), last - steps[100:])
    offsets = np.array([[-(2**40)], [-2500], [1], [2**31 - 1]])
    found = buffer.read(state, buffer.shift(state, index, offsets))[1].data
    np.testing.assert_array_equal(found, np.clip(steps[100:] + offsets, first, last))


def goals(buffer, base, key):
    """Step t of stream s is `base + 100 s + t`. Episodes have 5 steps. A ring keeps 12 to 29."""
    time = jnp.arange(30)[:, None] + jnp.zeros((1, 2), int)
    number = base + time + 100 * jnp.arange(2)[None]
    steps = {"number": number, "other": number}
    state = buffer.extend(buffer.init({"number": 0, "other": 0}), steps, truncated=time % 5 == 4)
    state, batch = buffer.sample(state, key, 16)
    remaining = buffer.remaining(state, batch.index)
    moved = buffer.shift(state, batch.index, OFFSETS)
    state, found = buffer.read(state, moved, view=STEPS, leaves=["number"])
    return state, (batch.data, remaining, found.data)


def check_goals(data, remaining, found):
    number = np.asarray(data["number"])
    time = number % 100
    first, last = number - np.minimum(time % 5, time - 12), number + 4 - time % 5
    assert found["other"] is None and (time > 12).all() and len(np.unique(number)) > 5
    np.testing.assert_array_equal(remaining, last - number)
    np.testing.assert_array_equal(found["number"], np.clip(number + OFFSETS, first, last))
    windows = np.clip(number + np.array([[-1], [3]]), first, last)
    np.testing.assert_array_equal(data["other"], windows.T)


def windowed(offloaded, **more):
    storage = jaxbuf.Host(device_steps=0) if offloaded else jaxbuf.Device()
    return jaxbuf.Buffer(
        36, streams=2, view=jaxbuf.Windows({"other": [-1, 3]}), storage=storage, **more
    )


@two_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("offloaded", [False, True], ids=["device", "host"])
@pytest.mark.quick_cases("device-explicit")
def test_on_shards(kind, offloaded):
    buffer = windowed(offloaded, sharding=NamedSharding(mesh_of(kind), P("data")))
    state, results = goals(buffer, 1000, jax.random.key(0))
    check_goals(*results)
    with pytest.raises(ValueError, match="does not divide"):
        buffer.remaining(state, buffer.index(state, 0, np.arange(3)))
    buffer.close(state)


@two_devices
@pytest.mark.parametrize("mapped", MAPS)
@pytest.mark.parametrize("offloaded", [False, True], ids=["device", "host"])
@pytest.mark.quick_cases("host-vmap")
def test_in_lanes(mapped, offloaded):
    buffer = windowed(offloaded)
    run = MAPS[mapped](lambda base, key: goals(buffer, base, key))
    state, results = run(np.int32([1000, 2000]), np.uint32([[0, 1], [0, 2]]))
    for lane in range(2):
        own = jax.tree.map(lambda x, lane=lane: np.asarray(x)[lane], results)
        assert (own[0]["number"] // 1000 == lane + 1).all()
        check_goals(*own)
    buffer.close(state)


def test_a_replay_buffer_has_them_too():
    buffer = dataclasses.replace(windowed(False), streams=None)
    replay = jaxbuf.ReplayBuffer(buffer, batch_size=4)
    replay.extend({"number": np.arange(5), "other": np.arange(5)}, truncated=np.arange(5) == 4)
    index = replay.index(0, np.arange(4))
    assert replay.remaining(index).tolist() == [4, 3, 2, 1]
    found = replay.read(replay.shift(index, 2), view=STEPS, leaves="number").data
    assert found["number"].tolist() == [2, 3, 4, 4] and found["other"] is None
    batches = (
        replay.sample(leaves=["other"]),
        replay.read(replay.draw(leaves=["other"]), leaves=["other"]),
        replay.sample_future(index, leaves=["other"]),
        *replay.iter_rows(leaves=["other"]),
        *replay.iter_episodes(leaves=["other"]),
    )
    assert [x.data["number"] for x in batches] == [None] * 5
    assert all(x.data["other"].any() for x in batches)
    assert replay.sample(leaves=[]).data == {"number": None, "other": None}

    with pytest.raises(ValueError, match=r"do not broadcast.*offset\[:, None\]"):
        replay.shift(index, np.arange(3))
    with pytest.raises(TypeError, match="`offset` must be integers"):
        replay.shift(index, 0.5)
    with pytest.raises(TypeError, match=r"batch\.index"):
        replay.remaining(batches[0])
    with pytest.raises(ValueError, match=r"leaves names 'image'.*number, other"):
        replay.iter_rows(leaves=["image"])
    with pytest.raises(TypeError, match="leaves lists leaves"):
        replay.sample(leaves=True)
