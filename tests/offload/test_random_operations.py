"""Seeded random operations give the same batches on `Host` and `Disk` as on `Device`."""

import functools
import shutil

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.snapshot import Snapshot
from tests.support.devices import broadcast, lane, mesh_of
from tests.support.disk_rig import WORK, assert_same

STREAMS, ROWS, PIECE, BATCH, LANES = 4, 40, 12, 256, 3
OPTIONS = {"device_steps": 8 * STREAMS, "compress": "frame", "writable": "latent"}
STORAGES = {
    "host": jaxbuf.Host(**OPTIONS),
    "disk": jaxbuf.Disk(WORK, resident="reward", **OPTIONS),
}


def steps(name):
    name = np.asarray(name, np.int32)
    return {
        "name": name,
        "reward": name.astype(np.float32),
        "frame": (name[..., None] + np.arange(70)).astype(np.uint8),
        "latent": -name[..., None] + np.arange(3, dtype=np.int32),
    }


@functools.cache
def method_of(buffer, name, mapped):
    """A method whose arguments are all arrays. With `mapped` they have an axis of lanes."""
    method = {
        "extend": lambda x, new, ends, mask: buffer.extend(x, new, terminated=ends, mask=mask),
        "sample": lambda x, key: buffer.sample(x, key, BATCH),
        "draw": lambda x, key: buffer.draw(x, key, BATCH),
        "read": buffer.read,
        "update": lambda x, index, new, mask: buffer.update(x, index, {"latent": new}, mask=mask),
        "clear": buffer.clear,
    }[name]
    return jax.jit(jax.vmap(method)) if mapped else method


class Pair:
    """An offloading buffer and a `Device` one, which get the same operations."""

    def __init__(self, storage, layout, seed, folder):
        sharding = jax.NamedSharding(mesh_of(), jax.P("data")) if layout == "shards" else None
        view = jaxbuf.Slices(3, cross_episodes=True)
        self.buffers = [
            jaxbuf.Buffer(STREAMS * ROWS, streams=STREAMS, view=view, storage=x, sharding=sharding)
            for x in (storage, jaxbuf.Device())
        ]
        self.lanes = (LANES,) if layout == "lanes" else ()
        self.states = [buffer.init(steps(0)) for buffer in self.buffers]
        if self.lanes:
            self.states = [broadcast(state, LANES) for state in self.states]
        self.random = np.random.default_rng(seed)
        self.folder = folder
        self.names = 1
        self.rates = np.ones(STREAMS)
        self.drawn = None
        self.saves = []

    def call(self, name, *arguments):
        """Calls both buffers, and returns what both gave beside their state."""
        pairs = zip(self.buffers, self.states, strict=True)
        results = [method_of(x, name, bool(self.lanes))(y, *arguments) for x, y in pairs]
        if isinstance(results[0], jaxbuf.State):
            self.states = jax.block_until_ready(results)
            return None
        self.states, found = map(list, zip(*results, strict=True))
        assert_same(*found)
        return found[1]

    def chance(self, probability, *shape):
        return self.random.random((*self.lanes, *shape)) < probability

    def key(self):
        return self.random.integers(0, 2**32, (*self.lanes, 2), np.uint32)

    def extend(self):
        shape = (*self.lanes, PIECE, STREAMS)
        names = self.names + np.arange(np.prod(shape)).reshape(shape)
        self.names += names.size
        ends = self.chance(0.1, PIECE, STREAMS)
        self.call("extend", steps(names), ends, self.chance(self.rates, PIECE, STREAMS))

    def change_rates(self):
        """Streams that lag or stop make the store compact its chunks."""
        self.rates = self.random.choice([0, 0.1, 1, 1], STREAMS)

    def sample(self):
        return self.call("sample", self.key())

    def update(self):
        new = self.random.integers(0, 10**6, (*self.lanes, BATCH, 3, 3), np.int32)
        mask = self.chance(self.random.choice([0.02, 1]), BATCH, 3)
        self.call("update", self.sample().index, new, mask)

    def read_and_draw(self):
        if self.drawn is not None:
            self.call("read", self.drawn)
        self.drawn = self.call("draw", self.key())

    def clear(self):
        self.call("clear")

    def begin_save(self):
        """Takes a snapshot, as an asynchronous save does. Later operations run before its write."""
        pairs = zip(self.buffers, self.states, strict=True)
        self.saves.append([Snapshot(buffer, state) for buffer, state in pairs])

    def go_back_to_a_save(self):
        if not self.saves:
            self.begin_save()
        snapshots = self.saves.pop(self.random.integers(len(self.saves)))
        for side, buffer in enumerate(self.buffers):
            if close_first := self.random.random() < 0.5:
                buffer.close(self.states[side])
            snapshots[side].write(Directory(self.folder))
            if not close_first:
                buffer.close(self.states[side])
            self.states[side] = jaxbuf.restore(self.folder, buffer)
            shutil.rmtree(self.folder)

    def replace_a_lane(self):
        if self.lanes:
            worst, best = self.random.permutation(LANES)[:2]
            self.buffers[0].close(lane(self.states[0], worst))
            order = np.where(np.arange(LANES) == worst, best, np.arange(LANES))
            self.states = [lane(state, order) for state in self.states]
            self.update()  # The copy gets chunks of its own, before either can be closed.

    def close(self):
        self.buffers[0].close(self.states[0])
        for snapshots in self.saves:
            snapshots[0].close()


WEIGHTS = {
    Pair.extend: 16,
    Pair.change_rates: 2,
    Pair.update: 5,
    Pair.read_and_draw: 4,
    Pair.clear: 0.5,
    Pair.begin_save: 1.5,
    Pair.go_back_to_a_save: 1.5,
    Pair.replace_a_lane: 1,
}
QUICK = [("disk", "plain")]
FULL = [
    pytest.param(storage, layout, seed, 300, marks=pytest.mark.full)
    for storage in STORAGES
    for layout in ("plain", "lanes", "shards")
    for seed in (1, 2)
]


@pytest.mark.parametrize(
    ("storage", "layout", "seed", "count"), [(*x, 0, 80) for x in QUICK] + FULL
)
def test_random_operations_equal_the_devices(storage, layout, seed, count, tmp_path):
    if layout == "shards" and jax.device_count() < 2:
        pytest.skip("needs two devices")
    pair = Pair(STORAGES[storage], layout, seed, tmp_path / "saved")
    chances = np.array(list(WEIGHTS.values())) / sum(WEIGHTS.values())
    operations = [*pair.random.choice(list(WEIGHTS), count, p=chances), *WEIGHTS]
    supplied = 0
    for operation in [Pair.extend, *operations]:
        operation(pair)
        supplied += bool(np.asarray(pair.sample().mask).all())
    pair.close()
    assert supplied > count / 2
