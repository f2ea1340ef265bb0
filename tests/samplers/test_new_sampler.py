"""A sampler that only declares its state is ordered, cleared, saved and resharded all the same."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf._arrays.entries import PerRow, PerShard, PerStream
from jaxbuf._samplers.base import Picks, Sampler
from tests.runtime import test_no_copy
from tests.support.devices import assert_same, mesh_of


@dataclasses.dataclass(frozen=True)
class Newest(Sampler):
    """Gives each stream's newest item in turn. Its `probability` is the item's serial number."""

    def _entries(self, geometry):
        return {"serial": PerRow(), "arrived": PerStream(), "draws": PerShard(resharded="sum")}

    def _observe(self, context, state, change):
        rows = change.admitted()
        before = state["serial"].get(rows.stream, context.geometry.back(rows.slot[:1], 1))
        counts = jnp.cumsum(rows.mask, 0, dtype=np.int32)
        serial = state["serial"].set(rows, before + counts)
        return {"serial": serial, "arrived": state["arrived"] + counts[-1]}

    def _draw(self, context, state, request):
        starts = request.starts
        stream = jax.lax.broadcasted_iota(np.int32, request.shape, 1) % context.geometry.streams
        slot, valid = starts.slot(stream, starts.count[stream] - 1), starts.count[stream] > 0
        serial = state["serial"].get(stream, slot).astype(np.float32)
        return {"draws": state["draws"] + 1}, Picks(stream, slot, valid, serial, valid & False)

    def _stats(self, context, state, count):
        totals = {"draws": state["draws"], "arrived": state["arrived"].sum()}
        return jax.tree.map(context.shards.sum, totals)


def make(mesh=None):
    sharding = mesh and jax.NamedSharding(mesh, jax.P("data"))
    return jaxbuf.Buffer(8, streams=2, sampler=Newest(), sharding=sharding)


def seen(buffer, state):
    state, batch = buffer.sample(state, jax.random.key(0), 2)
    stats = buffer.stats(state)
    return state, (batch.probability.tolist(), int(stats["arrived"]), int(stats["draws"]))


def test_its_state_is_saved_resharded_and_cleared(tmp_path):
    buffer, mask = make(mesh_of()), np.arange(4)[:, None] < [4, 1]
    state = buffer.extend(buffer.init(0.0), np.zeros((4, 2)), mask=mask)
    state, found = seen(buffer, buffer.add(state, np.zeros(2)))
    assert found == ([5, 2], 7, 2)
    jaxbuf.save(tmp_path / "saved", buffer, state)
    assert_same(jaxbuf.restore(tmp_path / "saved", buffer), state)

    state, found = seen(make(), jaxbuf.restore(tmp_path / "saved", make()))
    assert found == ([5, 2], 7, 3)
    assert seen(make(), make().add(make().clear(state), np.zeros(2)))[1] == ([1, 1], 2, 1)


@pytest.mark.optimized
def test_its_rows_are_not_copied():
    buffer = jaxbuf.Buffer(test_no_copy.CAPACITY, streams=test_no_copy.STREAMS, sampler=Newest())
    used = test_no_copy.temporary_bytes(buffer, "sample", "add", "add", "sample", "clear?")
    assert used < test_no_copy.smallest_copy(buffer)
