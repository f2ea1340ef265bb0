"""The checkpoints of each format in `stored/` open whole, on every storage and with NumPy."""

import copy
import dataclasses
import json
import pickle
import re
import shutil

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf.__main__ import main
from tests.checkpoint.stored.write import (
    FRAMES,
    KINDS,
    MORE,
    NO_REWARD,
    WINDOWS,
    buffer_of,
    step,
    storage_of,
    wide_buffer,
    wide_steps,
)
from tests.support import ROOT
from tests.support.devices import lane
from tests.support.disk_rig import ROWS, WORK, Run, assert_same, files_in, flip, make, steps_named
from tests.support.frames import game

STORED = ROOT / "tests/checkpoint/stored"
FOLDER = STORED / "format-1"
LAST_12 = [base + time for base in (100, 200) for time in range(3, 15)]
WITH_CLOSING_ROWS = [5, 6, 7, 1007, 8, 9, 10, 11, 1011, 12, 13, 14]
every_storage = pytest.mark.parametrize("storage", KINDS)
OF_KIND = {kind: [f"format-{version}/{kind}" for version in (1, 2, 3)] for kind in KINDS}
for name in ("host_packed", "disk_packed"):
    OF_KIND[MORE[name]] += [f"format-2/{name}", f"format-3/{name}"]


def every_checkpoint(kind):
    return pytest.mark.parametrize("saved", OF_KIND[kind])


def drawn_before(saved, kind):
    return json.loads(((STORED / saved).parent / "drawn.json").read_text())[kind]


def sampled(saved, kind, storage, size, tmp_path):
    # A copy, so that the restore makes no links into the repository.
    buffer, path = buffer_of(kind, storage_of(storage, WORK)), tmp_path / kind
    state = jaxbuf.restore(shutil.copytree(STORED / saved, path), buffer, step(0))
    state, batch = buffer.sample(state, jax.random.key(1), size)
    stats = jax.device_get(buffer.stats(state))
    buffer.close(state)
    assert stats["size"] == 24
    return jax.device_get(batch), stats


@every_storage
@every_checkpoint("device")
def test_priorities_and_closing_rows(saved, storage, tmp_path):
    batch, stats = sampled(saved, "device", storage, 256, tmp_path)
    names, starts = batch.data.first["name"], [x for x in LAST_12 if 5 <= x % 100 < 14]
    assert sorted(set(names)) == starts
    assert_same(batch.data.first, step(names))
    np.testing.assert_allclose(batch.probability, names / sum(starts), rtol=1e-6)
    assert stats["max_priority"] == 213

    terminated, truncated = names % 100 == 7, names % 100 == 11
    following = step(names + np.where(terminated | truncated, 1000, 1))
    following["reward"][terminated | truncated] = 0
    assert_same(batch.data.next, following)
    assert_same((batch.terminated, batch.truncated), (terminated, truncated))
    np.testing.assert_array_equal(batch.first, np.isin(names % 100, [8, 12]))


@every_storage
@every_checkpoint("host")
def test_a_queue_goes_on(saved, storage, tmp_path):
    batch, stats = sampled(saved, "host", storage, 8, tmp_path)
    assert drawn_before(saved, "host") == [[104, 105], [204, 205], [106, 107]]
    starts = np.array([206, 108, 208, 110, 210, 112, 212])
    assert batch.mask.all(1).tolist() == [True] * 7 + [False]
    assert_same(jax.tree.map(lambda x: x[:7], batch.data), step(starts[:, None] + np.arange(2)))
    assert (stats["queued"], stats["dropped"]) == (0, 4)


@every_storage
@every_checkpoint("disk")
def test_an_epoch_goes_on(saved, storage, tmp_path):
    batch, _ = sampled(saved, "disk", storage, 24, tmp_path)
    data = jax.tree.map(lambda x: x[batch.mask], batch.data)
    assert sorted(data["name"].tolist() + drawn_before(saved, "disk")) == LAST_12
    assert_same(data, step(data["name"]))
    assert np.flatnonzero(batch.epoch_end).tolist() == [20]


@pytest.fixture(scope="module")
def read_steps():
    """The reader in the documentation."""
    page = ROOT / "docs/reference/format.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    (source,), namespace = [x for x in blocks if "def read_steps" in x], {}
    assert not re.search("import jax|from jax", source)
    exec(source, namespace)
    return namespace["read_steps"]


@pytest.mark.parametrize(("kind", "saved"), [(k, x) for k in KINDS for x in OF_KIND[k]])
def test_the_documented_reader_reads_the_stored_checkpoints(kind, saved, read_steps):
    streams = read_steps(STORED / saved)
    for base, (stream, flags) in zip((100, 200), streams, strict=True):
        names = base + np.array(WITH_CLOSING_ROWS if kind == "device" else range(3, 15))
        np.testing.assert_array_equal(stream["name"], names)
        np.testing.assert_array_equal(stream["obs"], step(names)["obs"].view(np.uint16))
        np.testing.assert_array_equal(flags["final"], names > 1000)


@every_storage
@pytest.mark.parametrize("version", [2, 3])
def test_the_stored_lanes(version, storage, read_steps, tmp_path):
    path = shutil.copytree(STORED / f"format-{version}/disk_lanes", tmp_path / "saved")
    expected = [LAST_12, [name + 1 for name in LAST_12]]
    assert np.reshape([x["name"] for x, _ in read_steps(path)], (2, -1)).tolist() == expected
    buffer = buffer_of("disk", storage_of(storage, WORK))
    state = jaxbuf.restore(path, buffer)
    for number, names in enumerate(np.reshape(expected, (2, 2, -1))):
        rows = buffer.iter_rows(lane(state, number))
        assert_same([x.data for x in rows], [step(x) for x in names])
    buffer.close(state)


def test_format_2_passes_verify_and_its_packed_leaves_can_be_written(tmp_path):
    folder = shutil.copytree(STORED / "format-2", tmp_path / "saved")
    assert [main(["verify", str(folder / x)]) for x in (*KINDS, *MORE)] == [0] * 6
    for name in ("host_packed", "disk_packed"):
        assert "bundle_rows" in (folder / name / "shard-00000/index.json").read_text()
        buffer, state = jaxbuf.open(folder / name)
        state = buffer.relabel(state, lambda steps: {"reward": -steps["reward"]})
        for rows in buffer.iter_rows(state):
            steps = jax.tree.map(lambda x, rows=rows: x[~rows.final], rows.data)
            assert_same(steps, step(steps["name"]) | {"reward": step(-steps["name"])["reward"]})
        buffer.close(state)


def test_what_format_3_added(read_steps, tmp_path):
    folder = shutil.copytree(STORED / "format-3", tmp_path / "saved")
    assert main(["verify", str(folder)]) == 0
    assert_same(read_steps(folder / "disk_wide")[0][0], wide_steps(range(6, 30)))

    assert '"deltas": true' in (folder / "disk_windows/shard-00000/index.json").read_text()
    buffer, state = jaxbuf.open(folder / "disk_windows")
    assert buffer.view == WINDOWS
    name = np.arange(len(FRAMES))
    data = buffer.read(state, buffer.index(state, 0, name))[1].data
    np.testing.assert_array_equal(data["name"].T, [(name + 2) * (name % 64 < 62), name])
    np.testing.assert_array_equal(data["frame"][:, 1], FRAMES)
    np.testing.assert_array_equal(data["frame"][:, 0], FRAMES[name - 1] * (name % 64 > 0)[:, None])
    buffer.close(state)

    buffer, state = jaxbuf.open(folder / "no_reward")
    assert buffer.view == NO_REWARD
    assert [x.data.tolist() for x in buffer.iter_rows(state)] == [[0, 1, 2]]

    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(4))
    replay.restore(folder / "no_steps")
    assert replay.get_state() == jaxbuf.ReplayBuffer(jaxbuf.Buffer(4), seed=7).get_state()


@pytest.mark.parametrize("way", ["open", "disk", "host", "device"])
def test_a_large_leaf_that_format_2_stored_beside_a_small_one(way, read_steps, tmp_path):
    def leaves_of_chunks(path):
        index = json.loads((path / "shard-00000/index.json").read_text())
        return {tuple(sorted(x["leaves"])) for x in index["steps"] if x["block_rows"]}

    path = shutil.copytree(STORED / "format-2/disk_wide", tmp_path / "saved")
    assert leaves_of_chunks(path) == {(0, 1), (2,)}
    assert_same(read_steps(path)[0][0], wide_steps(range(6, 30)))
    if way == "open":
        buffer, state = jaxbuf.open(path)
    else:
        buffer = wide_buffer(WORK)
        if way != "disk":
            storage = jaxbuf.Device() if way == "device" else jaxbuf.Host(device_steps=8)
            buffer = dataclasses.replace(buffer, storage=storage)
        state = jaxbuf.restore(path, buffer)
    assert_same([x.data for x in buffer.iter_rows(state)], [wide_steps(range(6, 30))])
    state = buffer.extend(state, wide_steps(range(30, 35)))
    jaxbuf.save(tmp_path / "again", buffer, state)
    buffer.close(state)
    if way == "disk":
        assert leaves_of_chunks(tmp_path / "again") == {(0,), (1,), (2,)}
    buffer, state = jaxbuf.open(tmp_path / "again")
    assert_same([x.data for x in buffer.iter_rows(state)], [wide_steps(range(11, 35))])
    buffer.close(state)


def test_an_opened_buffer_that_release_0_2_pickled_keeps_its_layout(tmp_path):
    path = shutil.copytree(STORED / "format-2/disk_wide", tmp_path / "saved")
    buffer, state = jaxbuf.open(path)
    buffer.close(state)
    old = copy.copy(buffer.storage)
    del vars(old)["joined"]
    assert pickle.loads(pickle.dumps(old)) == buffer.storage


@pytest.mark.parametrize("width", [300, 515, 1024])
def test_the_documented_reader_reads_deltas(width, read_steps, tmp_path):
    frames = game(1003, width)
    buffer = jaxbuf.Buffer(1000, storage=jaxbuf.Disk(WORK, device_steps=100, compress=True))
    state = buffer.extend(buffer.init(frames[0]), frames)
    jaxbuf.save(tmp_path / "saved", buffer, state)
    buffer.close(state)
    assert '"deltas": true' in (tmp_path / "saved/shard-00000/index.json").read_text()
    np.testing.assert_array_equal(read_steps(tmp_path / "saved")[0][0]["step"], frames[3:])
    assert main(["verify", str(tmp_path / "saved")]) == 0


def test_the_documented_reader_reads_and_checks_a_new_checkpoint(read_steps, tmp_path):
    saved = Run().advance([2 * ROWS + 3, ROWS, 7, 0]).save(tmp_path / "saved")
    names = np.concatenate([stream["name"] for stream, _ in read_steps(saved.path)])
    np.testing.assert_array_equal(np.sort(names), saved.expected())
    flip(saved.path / "shard-00000/steps-00001.npy", 1000)
    with pytest.raises(ValueError, match="steps-00001"):
        read_steps(saved.path)


@pytest.mark.parametrize("capacity", [512, 8192], ids=["one_bundle", "many_bundles"])
def test_the_documented_reader_reads_compressed_files(capacity, read_steps, tmp_path):
    storage = jaxbuf.Disk(WORK, device_steps=capacity // 4, compress=True, writable="half")
    run = Run(make(storage, capacity=capacity)).advance([capacity // 2 + 3, 99, 7, 0], stride=64)
    streams = read_steps(run.save(tmp_path / "saved").path)
    run.close()
    assert "bundle_rows" in (tmp_path / "saved/shard-00000/index.json").read_text()
    found = {name: np.concatenate([x[name] for x, _ in streams]) for name in streams[0][0]}
    np.testing.assert_array_equal(np.sort(found["name"]), run.expected())
    expected = steps_named(found["name"])
    assert_same(found, expected | {"half": expected["half"].view(np.uint16)})


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_passes_verify_and_saves_again_in_the_newest_format(kind, tmp_path):
    path, buffer = (
        shutil.copytree(FOLDER / kind, tmp_path / kind),
        buffer_of(kind, storage_of("disk", WORK)),
    )
    with pytest.raises(ValueError, match=r"format 1\. Pass an example"):
        jaxbuf.restore(path, buffer)
    states = [jaxbuf.restore(path, buffer, step(0))]
    jaxbuf.save(tmp_path / "again", buffer, states[0])
    assert main(["verify", str(tmp_path)]) == 0
    states.append(jaxbuf.restore(tmp_path / "again", buffer))
    assert_same(*(buffer.sample(x, jax.random.key(0), 24)[1] for x in states))
    for state in states:
        buffer.close(state)


def test_a_checkpoint_names_no_path_and_no_host(tmp_path):
    run = Run().advance(ROWS)
    owner = json.loads((run.folder / "owner.json").read_text())
    stored = [x for version in (1, 2, 3) for x in files_in(STORED / f"format-{version}")]
    assert {file.suffix for file in stored} == {".json", ".npy"}
    for file in files_in(run.save(tmp_path / "saved").path) + stored:
        if file.suffix == ".json":
            assert "/" not in file.read_text() and f'"{owner["host"]}"' not in file.read_text()
