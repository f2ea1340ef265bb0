"""`jaxbuf.open`, and what `restore` allows to differ."""

import dataclasses
import pathlib
import shutil
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbuf
from tests.checkpoint.stored import write as stored
from tests.support import ROOT, numbered
from tests.support.devices import assert_same, mesh_of


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def step(name):
    name = np.asarray(name, np.int32)
    return {"name": name, "obs": np.stack([name, -name], -1), "reward": name.astype(np.float32)}


def names(begin, end):
    return np.arange(begin, end)[:, None] + np.array([1000, 2000])


def write(buffer, state, begin, end):
    for time in range(begin, end, 8):
        state = buffer.extend(state, step(names(time, time + 8)))
    return state


def rows(buffer, state):
    return jax.tree.map(lambda *x: np.concatenate(x), *(x.data for x in buffer.iter_rows(state)))


def files(folder):
    found = (x for x in folder.rglob("*") if x.is_file())
    return {x: (x.read_bytes(), x.stat().st_mtime_ns) for x in found}


def saved(tmp_path, sharded=False):
    storage = jaxbuf.Disk(tmp_path / "run", device_steps=16, compress="obs", writable="reward")
    sharding = NamedSharding(mesh_of(), P("data")) if sharded else None
    buffer = jaxbuf.Buffer(128, streams=2, storage=storage, sharding=sharding)
    state = write(buffer, buffer.init(step(0)), 0, 80)
    jaxbuf.save(tmp_path / "first", buffer, state)
    buffer.close(state)
    return tmp_path / "first"


@pytest.mark.parametrize("sharded", [False, full(True)])
def test_an_opened_checkpoint_is_read_in_place_and_never_changes(sharded, tmp_path):
    if sharded and jax.device_count() < 2:
        pytest.skip("needs two devices")
    before = files(path := saved(tmp_path, sharded))
    buffer, state = jaxbuf.open(path)
    assert_same(rows(buffer, state), step(names(16, 80).T.ravel()))
    if (maps := pathlib.Path("/proc/self/maps")).exists():
        assert str(path) in maps.read_text()
    state = buffer.relabel(write(buffer, state, 80, 96), lambda x: {"reward": -x["reward"]})
    expected = step(names(32, 96).T.ravel())
    expected["reward"] *= -1
    jaxbuf.save(tmp_path / "second", buffer, state)
    state = write(buffer, state, 96, 256)
    assert_same(rows(buffer, state), step(names(192, 256).T.ravel()))
    buffer.close(state)
    assert files(path) == before
    shutil.rmtree(path)
    buffer, state = jaxbuf.open(tmp_path / "second")
    assert_same(rows(buffer, state), expected)
    buffer.close(state)


def test_an_opened_buffer_can_be_saved_over_its_own_checkpoint(tmp_path):
    buffer, state = jaxbuf.open(path := saved(tmp_path))
    for end in (88, 96):  # The second time, other chunks have the names of those that are mapped.
        state = write(buffer, state, end - 8, end)
        shutil.rmtree(path)
        jaxbuf.save(path, buffer, state)
    buffer.close(state)
    buffer, state = jaxbuf.open(path)
    assert_same(rows(buffer, state), step(names(32, 96).T.ravel()))
    buffer.close(state)


@pytest.mark.parametrize("kind", [full("device"), full("host"), "disk"])
@pytest.mark.parametrize("storage", [None, full(jaxbuf.Device())])
def test_format_1(kind, storage, tmp_path):
    path = shutil.copytree(ROOT / "tests/checkpoint/stored/format-1" / kind, tmp_path / kind)
    buffer, state = jaxbuf.open(path, storage=storage)
    original = stored.buffer_of(kind, jaxbuf.Device())
    assert buffer.sampler == original.sampler
    restored = jaxbuf.restore(path, original, stored.step(0))
    key = numbered.key()
    assert_same(buffer.sample(state, key, 8)[1], original.sample(restored, key, 8)[1])
    buffer.close(state)


class Step(NamedTuple):
    reward: Any
    obs: Any


@pytest.mark.full
def test_own_classes_and_a_reward_function(tmp_path):
    buffer = jaxbuf.Buffer(8, view=jaxbuf.Transitions(gamma=0.5, reward=lambda x: 2 * x.reward))
    steps = Step(np.float32([1, 2]), np.int32([3, 4]))
    state = buffer.extend(buffer.init(example := Step(0.0, 0)), steps, terminated=False)
    jaxbuf.save(tmp_path / "saved", buffer, state)
    assert_same(rows(*jaxbuf.open(tmp_path / "saved", example=example)), steps)
    buffer, state = jaxbuf.open(tmp_path / "saved")
    assert dict(rows(buffer, state))["obs"].tolist() == [3, 4]
    with pytest.raises(ValueError, match="was a function"):
        buffer.sample(state, numbered.key(), 1)
    view = jaxbuf.Transitions(gamma=0.5)
    assert buffer.read(state, buffer.index(state, 0, 0), view=view)[1].data.reward == 1


def test_another_gamma_and_priorities_that_still_wait(tmp_path):
    view, sampler = jaxbuf.Transitions(3, gamma=0.5), jaxbuf.Prioritized(1.0, eps=0.0)
    buffer = jaxbuf.Buffer(16, view=view, sampler=sampler)
    first, second = numbered.steps([1, 2, 3, 4]), numbered.steps([5, 6, 7, 8])
    state = buffer.init(numbered.EXAMPLE)
    state = buffer.extend(state, first, terminated=False, priority=first["number"])
    jaxbuf.save(path := tmp_path / "saved", buffer, state)
    with pytest.raises(ValueError, match="load_checkpoint"):
        jaxbuf.restore(path, dataclasses.replace(buffer, view=jaxbuf.Transitions(2, gamma=0.5)))
    buffer = dataclasses.replace(buffer, view=jaxbuf.Transitions(3, gamma=1.0))
    state = jaxbuf.restore(path, buffer)
    state = buffer.extend(state, second, terminated=False, priority=second["number"])
    batch = numbered.draw(buffer, state, 30)
    np.testing.assert_allclose(batch.probability, batch.data.first["number"] / 15, rtol=1e-6)
    assert set(batch.data.reward) == {3}
