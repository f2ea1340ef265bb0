"""A checkpoint whose checksums are right is still refused if it makes no sense."""

import json
import re
import shutil
import tracemalloc
import zlib

import jax
import numpy as np
import pytest
import xxhash

import jaxbuf
from jaxbuf.__main__ import main
from tests.support.disk_rig import WORK

EXAMPLE = {"name": np.int32(0), "twice": np.zeros(2, np.int16), "reward": np.float32(0)}
SHARD = "shard-00000"
KINDS = {
    "transitions": (jaxbuf.Transitions(2, gamma=1), jaxbuf.Online(jaxbuf.Prioritized())),
    "slices": (jaxbuf.Slices(3, stride=2, pad=True), jaxbuf.Uniform("episodes")),
    "crossing": (jaxbuf.Slices(3, cross_episodes=True), jaxbuf.WithoutReplacement()),
}


def buffer_of(kind, storage=None):
    view, sampler = KINDS[kind]
    storage = storage or jaxbuf.Disk(WORK, device_steps=16)
    return jaxbuf.Buffer(64, streams=2, view=view, sampler=sampler, storage=storage)


def step(name):
    twice = np.stack([name, name], -1).astype(np.int16)
    return {"name": name, "twice": twice, "reward": np.ones(name.shape, np.float32)}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, time = tmp_path_factory.mktemp("originals"), np.arange(45, dtype=np.int32)[:, None]
    for kind in KINDS:
        buffer, name = buffer_of(kind), time + np.int32([1000, 2000])
        state = buffer.extend(
            buffer.init(EXAMPLE), step(name), terminated=name % 7 == 0, mask=time < [[45, 27]]
        )
        jaxbuf.save(folder / kind, buffer, buffer.sample(state, jax.random.key(0), 4)[0])
        buffer.close(state)
    return folder


def edit(path, name, change):
    """Applies `change` to a file's contents, and makes every checksum right again."""
    if name.endswith(".json"):
        document = json.loads((path / name).read_text())
        del document["checksum"]
        change(document)
        document["checksum"] = zlib.crc32(json.dumps(document, sort_keys=True).encode())
        (path / name).write_text(json.dumps(document))
        return
    array = np.load(path / name)
    np.save(path / name, array if (changed := change(array)) is None else changed)
    data = (path / name).read_bytes()
    entry = {"bytes": len(data), "checksum": xxhash.xxh3_64_intdigest(data)}
    edit(path, f"{SHARD}/index.json", lambda x: x["arrays"][(path / name).stem].update(entry))


def put(*keys, value):
    def change(node):
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = value(node[keys[-1]]) if callable(value) else value

    return change


INDEX, STREAMS, FLAGS, SEGMENTS, MASS = (
    f"{SHARD}/{x}" for x in ("index.json", "streams.npy", "flags.npy", "segments.npy", "mass.npy")
)
EDITS = {
    "a wrong size": (STREAMS, put("size", 1, value=26)),
    "a size of 1e9": (STREAMS, put("size", 0, value=10**9)),
    "a total of 1e9": (INDEX, put("size", value=10**9)),
    "a capacity of 1e9": ("jaxbuf.json", put("buffer", "capacity", value=10**9)),
    "a missing segment": (SEGMENTS, lambda x: x[1:]),
    "a repeated segment": (SEGMENTS, lambda x: x[[0, *range(len(x))]]),
    "a stream out of range": (SEGMENTS, put("stream", 0, value=2)),
    "records used twice": (SEGMENTS, lambda x: put("row", -1, value=x["row"][-2])(x)),
    "no shards": ("jaxbuf.json", put("buffer", "shards", value=0)),
    "a leaf of 0 bytes": ("jaxbuf.json", put("leaves", 0, "bytes", value=0)),
    "another nesting": ("jaxbuf.json", put("structure", value={"list": [0, 1, 2]})),
    "a document outside": ("jaxbuf.json", put("documents", value=["../x.json"])),
    "a file outside": (INDEX, put("steps", 0, "file", value="../../x.npy")),
    "an array outside": (INDEX, put("arrays", "../../x", value={"bytes": 99, "checksum": 0})),
    "swapped leaves": (INDEX, put("steps", 0, "leaves", value=lambda x: x[::-1])),
    "a start at the newest row": (FLAGS, put((1, 26), value=lambda x: x | 16)),
    "an episode that does not end": (FLAGS, put(0, value=lambda x: x & 0xF4)),
    "a mass of NaN": (MASS, put((0, 1), value=np.nan)),
    "a mass where no item starts": (MASS, put((1, 26), value=1)),
    "a queue beyond its stream": (STREAMS, put("queue_front", 0, value=99)),
    "a turn of no stream": (INDEX, put("values", "queue_turn", value=2)),
}


@pytest.mark.parametrize("fault", EDITS)
def test_nonsense_is_refused_quickly_and_its_file_is_named(fault, originals, tmp_path, capsys):
    path = shutil.copytree(originals / "transitions", tmp_path / "saved")
    shutil.copy(path / SHARD / "steps-00000.npy", tmp_path / "x.npy")
    name, change = EDITS[fault]
    edit(path, name, change)
    name = name.split("/")[-1]
    tracemalloc.start()
    try:
        for storage in (jaxbuf.Device(), None):
            with pytest.raises(ValueError, match=re.escape(name)):
                jaxbuf.restore(path, buffer_of("transitions", storage), EXAMPLE)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    if "capacity" not in fault:  # That is a sound checkpoint, of another buffer.
        assert main(["verify", str(path)]) == 1 and name in capsys.readouterr().err


def places(node):
    """The keys that lead to each part of a JSON document."""
    children = node.items() if type(node) is dict else enumerate(node) if type(node) is list else ()
    for key, child in children:
        yield (key,)
        yield from ((key, *keys) for keys in places(child))


def random_edit(rng, name):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    def number(old):
        return pick([old - 1, old + 1, old + 2, old ^ 16, old ^ 8, old ^ 4, 0, -1, 10**9])

    def document(node):
        *keys, last = pick(list(places(node)))
        for key in keys:
            node = node[key]
        if rng.random() < 0.15:
            del node[last]
        elif type(node[last]) is int and rng.random() < 0.7:
            node[last] = number(node[last])
        else:
            node[last] = pick([None, "", "../x", [], {}, 0.5, True, 2**70, [[1]]])

    def array(values):
        if rng.random() < 0.1:
            return pick([values[1:], values[::-1], values[None], np.zeros(values.shape, "<i2")])
        flat = values[pick(values.dtype.names)] if values.dtype.names else values.reshape(-1)
        at = rng.integers(len(flat))
        flat[at] = np.array(number(int(flat[at]))).astype(flat.dtype)

    return document if name.endswith(".json") else array


def assert_consistent(buffer, state, consecutive):
    """It gives whole steps, also after more have been added."""
    for turn in range(2):
        state, batch = buffer.sample(state, jax.random.key(0), 128)
        batch = jax.device_get(batch)
        if isinstance(data := batch.data, jaxbuf.Transition):
            right = data.next["name"] == data.first["name"] + data.steps - batch.terminated
            data = data.first
        else:
            right = data["name"] == (data["name"][:, :1] + np.arange(3)) * batch.mask
        assert right.all() or not consecutive
        assert (data["twice"] == data["name"][..., None]).all()
        assert ((data["name"] >= 1000) == batch.mask).all() and batch.probability.max() <= 1
        name = np.int32([1045, 2027]) + np.arange(4, dtype=np.int32)[:, None] + 4 * turn
        state = buffer.extend(state, step(name), terminated=name % 7 == 0)
    buffer.close(state)


@pytest.mark.parametrize("edits", [60, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick_cases("transitions-60")
def test_any_edit_is_refused_or_leaves_a_consistent_state(kind, edits, originals, tmp_path):
    rng, buffer, refused = np.random.default_rng(edits), buffer_of(kind), 0
    path = shutil.copytree(originals / kind, tmp_path / "saved")
    names = ["jaxbuf.json", INDEX, STREAMS, FLAGS, SEGMENTS, *[MASS] * (path / MASS).exists()]
    for _ in range(edits):
        name = str(rng.choice(names))
        before = {x: (path / x).read_bytes() for x in (name, INDEX)}
        edit(path, name, random_edit(rng, name))
        try:
            state = jaxbuf.restore(path, buffer, EXAMPLE)
        except (ValueError, FileNotFoundError) as error:
            assert str(path) in str(error)
            assert "does not fit this buffer" in str(error) or main(["verify", str(path)]) == 1
            refused += 1
        else:
            # A segment that is pointed at a dead block of a chunk names other, whole steps.
            assert_consistent(buffer, state, consecutive=name != SEGMENTS)
        for x, contents in before.items():
            (path / x).write_bytes(contents)
    assert edits / 2 < refused < edits
