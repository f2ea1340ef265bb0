"""On the stand-in card, the handler for CUDA gives the batches that `Device` gives."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

import jaxbuf
from jaxbuf._offload import trial
from jaxbuf._offload.program import handing
from tests.offload import test_stacks, test_writable
from tests.runtime.test_model import COVERING, EVERYTHING, hold_to_model, name
from tests.support import cuda
from tests.support.disk_rig import (
    DEVICE,
    DISK,
    HOST,
    ROWS,
    WORK,
    Run,
    assert_equal_to_the_device_at_every_chunk_edge,
    assert_same,
    make,
)
from tests.support.native import needs_library

pytestmark = needs_library
two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


@pytest.mark.parametrize("buffer", [HOST, DISK], ids=["host", "disk"])
@pytest.mark.quick_cases("disk")
def test_at_every_chunk_edge(buffer, card):
    assert_equal_to_the_device_at_every_chunk_edge(buffer)
    assert card.uploaded and card.downloaded and not card.unpinned_copies


@pytest.mark.parametrize("storage", ["host", "disk"])
@pytest.mark.parametrize("packs", [False, True], ids=["from_the_ring", "packed"])
@pytest.mark.quick_cases("packed-disk")
def test_a_loop_that_draws_ahead_and_writes_back(storage, packs, card, monkeypatch):
    if packs:
        monkeypatch.setattr(handing, "MOST_STREAMS_COPIED_APART", 0)
    options = trial.STORAGE_OPTIONS | {"device_steps": 64 + packs}  # So they share no program.
    where = jaxbuf.Host(**options) if storage == "host" else jaxbuf.Disk(WORK, **options)
    assert trial.batches(where) == trial.batches(jaxbuf.Device())
    assert card.copied_on_card > card.uploaded_ahead / 2 > 0


@pytest.mark.full
@pytest.mark.parametrize(
    "view, sampler, storage, rows, streams, calls",
    [x for x in COVERING if x[2] != "device"],
    ids=name,
)
def test_the_model_holds(view, sampler, storage, rows, streams, calls, tmp_path, card):
    hold_to_model(tmp_path, view, sampler, storage, rows, streams, calls, EVERYTHING, runs=3)
    assert card.calls


@pytest.mark.full
@pytest.mark.parametrize("view", test_stacks.VIEWS)
def test_stacks_on_any_axis(view, card):
    test_stacks.test_stacks_equal_the_devices(view, "packed", None)
    assert card.uploaded


@pytest.mark.full
def test_updates_at_every_chunk_edge(card):
    test_writable.test_batches_equal_the_devices_at_every_chunk_edge(test_writable.ON_DISK, None)
    assert card.calls


def test_clear_and_stored_bytes(card):
    buffer = make(jaxbuf.Host(device_steps=128, compress=True))
    run = Run(buffer).advance(ROWS)
    run.store.drain()
    card.reset()
    assert buffer.stats(run.state)["stored_bytes"] == run.store.stored_bytes() > 0
    assert card.uploaded == 4
    run = run.copy(state=buffer.clear(run.state), taken=run.taken * 0, tag=1)
    assert len(run.store.chunks) <= 1
    run.advance(ROWS + 3).check()


def drawing_loop(buffer, state, seed):
    """Adds steps whose number differs by lane, and reads each batch one turn after its draw."""

    def iteration(carry, time):
        state, drawn = carry
        number = 1000 * seed + 4 * time + np.arange(4, dtype=np.int32)
        steps = {"number": number, "wide": number[:, None] + np.zeros((1, 70), np.int32)}
        state = buffer.add(state, steps, mask=(number + time * seed) % 3 > 0)
        state, following = buffer.draw(state, jax.random.key(time + seed), 16)
        state, batch = buffer.read(state, drawn)
        state = buffer.update(state, batch.index, {"number": batch.data["number"] + 1})
        return (state, following), batch.data

    carry = buffer.draw(state, jax.random.key(0), 16)
    (state, _), found = jax.lax.scan(iteration, carry, np.arange(90, dtype=np.int32))
    return state, found


def batches_of(run, **options):
    """What `run(buffer, state)` samples, on the stand-in card and on `Device`."""
    found = []
    for storage in (jaxbuf.Disk(WORK, device_steps=32, writable="number"), jaxbuf.Device()):
        buffer = jaxbuf.Buffer(128, streams=4, storage=storage, **options)
        empty = buffer.init({"number": np.int32(0), "wide": np.zeros(70, np.int32)})
        found.append(jax.device_get(jax.jit(run, static_argnums=0)(buffer, empty)[1]))
        buffer.close(empty)
    return found


@pytest.mark.parametrize("lanes", [(3,), (2, 2)], ids=["vmap", "nested"])
@pytest.mark.quick_cases("vmap")
def test_lanes(lanes, card):
    def run(buffer, state):
        def loop(seed):
            return drawing_loop(buffer, state, seed)

        for _ in lanes:
            loop = jax.vmap(loop)
        return loop(np.arange(np.prod(lanes), dtype=np.int32).reshape(lanes))

    assert_same(*batches_of(run))
    assert card.copied_on_card


@two_devices
def test_shards_on_two_cards(card):
    sharding = NamedSharding(Mesh(jax.devices()[:2], "x"), jax.P("x"))
    assert_same(*batches_of(lambda buffer, x: drawing_loop(buffer, x, 1), sharding=sharding))
    assert card.cards == 2 and card.copied_on_card


@two_devices
def test_a_program_that_xla_partitions_takes_the_portable_path(card):
    everywhere = NamedSharding(Mesh(jax.devices()[:2], "x"), jax.P())
    run = Run()
    run.state = jax.device_put(run.state, everywhere)
    run.advance(ROWS + 9).check()
    assert not card.calls


def test_beyond_the_limit_of_pinned_memory_the_batches_are_the_same(card):
    cuda.limit_pinned_memory(1 << 17)
    ours, theirs = (Run(x).advance(ROWS + 9) for x in (HOST, DEVICE))
    for seed in range(3):
        assert_same(ours.draw(seed), theirs.draw(seed))
    assert 0 < card.pinned_bytes <= 1 << 17 and card.unpinned_copies
