"""A warm loop enters Python only to seal or delete a chunk."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf._offload.host import registry
from jaxbuf._offload.host.store import ChunkStore
from jaxbuf._offload.host.writer import ChunkWriter
from jaxbuf._offload.native import library
from tests.support.disk_rig import WORK, assert_same
from tests.support.frames import game
from tests.support.native import needs_library, on_cpu

pytestmark = [needs_library, on_cpu]
STREAMS, ROWS, SHARE = 2, 2048, 32
"""So a block has 2 rows, and a chunk takes 64 hand-overs."""
FRAMES = game(101, 300)
VIEW = jaxbuf.Transitions(2, gamma=0.5, stack={"frame": jaxbuf.Stack(3, axis=-1)})
STORAGES = {
    "host": jaxbuf.Host(device_steps=SHARE, writable="latent"),
    "disk": jaxbuf.Disk(WORK, device_steps=SHARE, writable="latent"),
    "packed_host": jaxbuf.Host(device_steps=SHARE, compress=True, writable="latent"),
    "packed_disk": jaxbuf.Disk(WORK, device_steps=SHARE, compress=True, writable="latent"),
}


class Entries(dict):
    """Stands for the functions that C can call, and notes which of them it does."""

    def __init__(self, functions):
        super().__init__(functions)
        self.counts = collections.Counter()

    def __getitem__(self, key):
        self.counts[key] += 1
        return super().__getitem__(key)


def step(time):
    number = time * STREAMS + jnp.arange(STREAMS, dtype=np.int32)
    reward = number.astype(np.float32)
    return {"frame": jnp.asarray(FRAMES)[number % 101], "reward": reward, "latent": reward}


def looping(buffer):
    """A function that runs some iterations of add, draw, read and update, and their sum."""

    def iteration(time, carry):
        state, total = carry
        state = buffer.add(state, step(time), terminated=jnp.full(STREAMS, time % 50 == 49))
        state, batch = buffer.read(*buffer.draw(state, jax.random.key(time), 16))
        state = buffer.update(state, batch.index, {"latent": batch.data.first["latent"] + 1})
        frames = batch.data.next["frame"].astype(np.int32) * jnp.array([[[1, 2, 3]]], np.int32)
        return state, total + frames.sum() + batch.data.first["latent"].astype(np.int32).sum()

    return jax.jit(lambda carry, begin, end: jax.lax.fori_loop(begin, end, iteration, carry))


def begin(storage):
    buffer = jaxbuf.Buffer(STREAMS * ROWS, streams=STREAMS, view=VIEW, storage=storage)
    state = buffer.init(jax.tree.map(lambda x: x[0], step(0)))
    return buffer, looping(buffer), (state, np.int32(0))


@pytest.mark.parametrize("name", STORAGES)
@pytest.mark.quick_cases("packed_disk")
def test_a_warm_loop_enters_python_only_to_seal_or_delete_a_chunk(name, monkeypatch):
    buffer, loop, carry = begin(STORAGES[name])
    warm, end = ROWS + 100, ROWS + 100 + 1280
    carry = jax.block_until_ready(loop(carry, 0, warm))
    registry.drain()

    chunk_events = []

    def counted(method):
        return lambda *arguments: chunk_events.append(method) or method(*arguments)

    monkeypatch.setattr(ChunkStore, "new_chunk", counted(ChunkStore.new_chunk))
    monkeypatch.setattr(ChunkStore, "retire", counted(ChunkStore.retire))
    # An update waits in Python for a chunk that the writer is working on. Here none is.
    seal = ChunkWriter.seal
    monkeypatch.setattr(ChunkWriter, "seal", lambda self, chunk: (seal(self, chunk), self.drain()))
    monkeypatch.setattr(library, "_exposed", entries := Entries(library._exposed))
    state, total = jax.block_until_ready(loop(carry, warm, end))

    assert len(chunk_events) == 2 * 1280 // 128
    assert len(entries.counts) == 1 and 10 <= entries.counts.total() <= len(chunk_events)
    buffer.close(state)
    _, loop, carry = begin(jaxbuf.Device())
    assert_same(total, loop(carry, 0, end)[1])
