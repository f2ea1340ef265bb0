"""`draw` and `read`. The model's tests hold their values."""

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf._storage.base import ShardStorage
from tests.support import numbered
from tests.support.devices import BATCH, assert_same, make, mesh_of, trained
from tests.support.numbered import key, write


def test_a_draw_rides_in_a_carry_and_reads_as_on_the_device(path, tmp_path):
    def batches(storage):
        buffer = jaxbuf.Buffer(32, view=jaxbuf.Transitions(2, gamma=0.5), storage=storage)

        def body(carry, time):
            state, drawn = carry
            step = {"number": time, "reward": np.float32(1)}
            state = buffer.add(state, step, terminated=time % 7 == 0)
            state, following = buffer.draw(state, jax.random.key(time), 64)
            state, batch = buffer.read(state, drawn)
            return (state, following), batch

        carry = buffer.draw(buffer.init(numbered.EXAMPLE), key(), 64)
        (state, _), batches = jax.lax.scan(body, carry, np.arange(100, dtype=np.int32))
        buffer.close(state)
        return jax.device_get(batches)

    ours = batches(jaxbuf.Disk(tmp_path, device_steps=8))
    assert_same(ours, batches(jaxbuf.Device()))
    assert 0.9 < ours.mask[40:].mean() < 1  # The oldest item goes between its draw and its read.


def test_a_read_sees_updates_and_masks_what_was_overwritten():
    buffer = jaxbuf.Buffer(8, sampler=jaxbuf.WithoutReplacement())
    state, drawn = buffer.draw(write(buffer, None, range(8)), key(), 8)
    numbers = np.asarray(buffer.read(state, drawn)[1].data["number"])
    state = buffer.update(state, drawn.index, {"reward": numbers.astype(np.float32)})
    state, batch = buffer.read(write(buffer, state, [8, 9, 10]), drawn)
    assert batch.mask.tolist() == (numbers >= 3).tolist()
    assert batch.data["reward"].tolist() == (numbers * (numbers >= 3)).tolist()
    assert batch.probability.tolist() == ((numbers >= 3) / 8).tolist()
    assert batch.epoch_end.tolist() == [False] * 7 + [True]
    assert not buffer.read(buffer.clear(state), drawn)[1].mask.any()


@pytest.mark.parametrize("part", [0, slice(0, 0), slice(1, 3)])
@pytest.mark.quick_cases("part1")
def test_a_part_of_a_draw_can_be_read(part):
    storage, view = jaxbuf.Host(device_steps=8), jaxbuf.Transitions(gamma=1, stack={"number": 2})
    buffer = jaxbuf.Buffer(32, view=view, storage=storage)
    state, drawn = buffer.draw(write(buffer, None, range(32)), key(), 4)
    some = buffer.read(state, jax.tree.map(lambda x: x[part], drawn))[1]
    assert_same(some, jax.tree.map(lambda x: x[part], buffer.read(state, drawn)[1]))
    buffer.close(state)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_each_shard_reads_its_own_part(tmp_path):
    buffer = make("slices", storage=jaxbuf.Disk(tmp_path, device_steps=8), mesh=mesh_of())
    state, _ = trained(buffer)
    state, drawn = buffer.draw(state, key(), BATCH)
    assert_same(buffer.read(state, drawn)[1], buffer.sample(state, key(), BATCH)[1])
    swapped = jax.tree.map(lambda x: np.asarray(x)[::-1], drawn)
    assert not buffer.read(state, swapped)[1].mask.any()
    buffer.close(state)


@pytest.mark.parametrize(("n", "frames"), [(1, 5), (3, 7), (4, 8), (6, 8)])
@pytest.mark.quick_cases("6-8", "3-7")
def test_a_stacked_transition_reads_each_frame_once(n, frames, monkeypatch):
    asked, gather = [], ShardStorage.gather

    def counted(self, state, ring, requests, *more):
        for leaves, rows, *_ in requests:
            if leaves == (0,):
                jax.debug.callback(lambda *x: asked.append(x), rows.slot, rows.mask)
        return gather(self, state, ring, requests, *more)

    monkeypatch.setattr(ShardStorage, "gather", counted)
    buffer = jaxbuf.Buffer(61, view=jaxbuf.Transitions(n, gamma=0.25, stack={"number": 4}))
    numbered.draw(buffer, write(buffer, None, range(60), terminated=[20, 22], final=True), 512)
    jax.effects_barrier()
    ((slots, masks),) = jax.device_get(asked)
    assert slots.shape == (512, frames)
    assert all(len(set(x[mask])) == mask.sum() for x, mask in zip(slots, masks, strict=True))


def test_bad_items_are_refused():
    buffer = jaxbuf.Buffer(8)
    state = write(buffer, None, range(8))
    _, drawn = result = buffer.draw(state, key(), 4)
    with pytest.raises(TypeError, match="unpack it"):
        buffer.read(state, result)
    with pytest.raises(TypeError, match=r"batch\.index"):
        buffer.read(state, buffer.sample(state, key(), 4)[1])
    with pytest.raises(ValueError, match="differ in shape"):
        buffer.read(state, drawn.replace(probability=drawn.probability[:2]))
    with pytest.raises(ValueError, match="gamma= is for"):
        buffer.read(state, drawn, gamma=0.5)
