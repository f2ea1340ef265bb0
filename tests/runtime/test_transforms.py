"""A buffer without `sharding` inside the user's own `vmap`, `pmap` and `shard_map`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxbuf
from tests.support import compiler, devices
from tests.support.devices import (
    COVER,
    EXAMPLE,
    FULL,
    HOST,
    MAPS,
    assert_same,
    broadcast,
    check_batches,
    cover,
    keys,
    lane,
    make,
    mesh_of,
    shard_mapped,
    train,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
LENGTHS = np.stack([FULL, np.array([0, 30, 5, 47], np.int32)])


def from_scratch(buffer):
    return lambda key, lengths: train(buffer, buffer.init(EXAMPLE), key, lengths)


def check_lanes(view, sampler, batches):
    for i, lengths in enumerate(LENGTHS):
        check_batches(view, lane(batches, i), lengths)
        assert_same(lane(batches, i), devices.trained(make(view, sampler), lengths, seed=i)[1])


@cover("transitions")
def test_each_vmap_lane_equals_a_run_of_its_own(view, sampler):
    check_lanes(view, sampler, MAPS["vmap"](from_scratch(make(view, sampler)))(keys(2), LENGTHS)[1])


@pytest.mark.full
@pytest.mark.parametrize("name", ["pmap", "shard_map"])
def test_each_device_equals_a_run_of_its_own(name):
    _, batches = MAPS[name](from_scratch(make("slices", "online")))(keys(2), LENGTHS)
    check_lanes("slices", "online", batches)


@pytest.mark.parametrize(("view", "sampler"), COVER)
@pytest.mark.quick_cases("slices-online", "stacked-epochs")
def test_every_method_keeps_the_carry_type_under_shard_map(view, sampler):
    buffer = make(view, sampler, HOST if view in ("steps", "transitions") else None)
    mapped = shard_mapped(lambda key: devices.use_every_method(buffer, buffer.init(EXAMPLE), key))
    _, (batch, _, _) = mapped.lower(keys(2)).out_info
    assert batch.probability.shape == (2, 2, 2, devices.BATCH)


@cover("slices")
def test_a_replicated_state_stays_replicated_under_shard_map(view, sampler):
    buffer = make(view, sampler)
    every = functools.partial(devices.use_every_method, buffer)
    mapped = jax.shard_map(every, mesh=mesh_of(), in_specs=P(), out_specs=P())
    _, (batch, _, _) = jax.eval_shape(
        mapped, jax.eval_shape(lambda: buffer.init(EXAMPLE)), jax.random.key(0)
    )
    assert batch.probability.shape == (2, 2, devices.BATCH)


def test_devices_draw_from_one_replicated_state_with_their_own_keys():
    buffer = make()
    state, _ = devices.trained(buffer)

    def draw(state, key):
        return devices.first_ids(buffer.sample(state, key[0], 8)[1])

    mapped = jax.shard_map(draw, mesh=mesh_of(), in_specs=(P(), P("data")), out_specs=P("data"))
    ours, theirs = np.asarray(jax.jit(mapped)(jax.device_get(state), keys(2))).reshape(2, 8)
    assert {*ours, *theirs} <= devices.items("steps", FULL)
    assert (ours != theirs).any()


def test_a_replicated_state_is_carried_through_a_loop_once_it_is_marked_as_varying():
    buffer = make("stacked", "epochs")

    def run(state, key):
        state = jax.lax.pcast(state, "data", to="varying")
        return devices.first_ids(devices.use_every_method(buffer, state, key[0])[1][0])

    mapped = jax.shard_map(run, mesh=mesh_of(), in_specs=(P(), P("data")), out_specs=P("data"))
    state = jax.eval_shape(lambda: buffer.init(EXAMPLE))
    assert jax.eval_shape(mapped, state, keys(2)).shape == (4, 2, devices.BATCH)


def test_pmap_of_scan_of_vmap_with_a_broadcast_state():
    buffer = make("transitions", "prioritized")

    def iteration(state, key, lengths, time):
        step, terminated = devices.step_at(time)
        state = buffer.add(state, step, terminated=terminated, mask=time < lengths)
        state, batch = buffer.sample(state, jax.random.fold_in(key, time), devices.BATCH)
        return buffer.update_priorities(state, batch.index, batch.weights(1.0)), batch

    @jax.pmap
    def learn(state, key, lengths):
        lanes = jax.vmap(iteration, (0, 0, 0, None), axis_name="batch")
        return jax.lax.scan(lambda s, t: lanes(s, key, lengths, t), state, jnp.arange(70))

    lengths = np.stack([LENGTHS, LENGTHS[::-1]])
    state, batches = learn(broadcast(buffer.init(EXAMPLE), 2, 2), keys(2, 2), lengths)
    for i, j in itertools.product(range(2), range(2)):
        check_batches("transitions", lane(batches, i, slice(None), j), lengths[i, j])
        assert buffer.size(lane(state, i, j)) == np.minimum(lengths[i, j], devices.ROWS).sum()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU compiler's buffers")
@cover("steps", "transitions")
@pytest.mark.optimized(quick=False)
def test_sample_then_add_copies_no_ring_under_vmap(view, sampler):
    rows = 1 << 20
    buffer = make(view, sampler, rows=rows)

    def iteration(carry, key):
        state, batch = buffer.sample(carry[0], key, 4)
        state = buffer.update_priorities(state, batch.index, batch.probability)
        step, terminated = devices.step_at(jax.random.randint(key, (), 0, 9))
        return (buffer.add(state, step, terminated=terminated), batch), None

    def empty(key):
        state = buffer.init(EXAMPLE)
        return state, buffer.sample(state, key, 4)[1]

    loop = jax.jit(jax.vmap(functools.partial(jax.lax.scan, iteration)), donate_argnums=0)
    program = loop.lower(jax.eval_shape(jax.vmap(empty), keys(2)), keys(2, 5))
    # Even the narrowest array with an entry per row is larger than this.
    assert compiler.temporary_bytes(program) < devices.STREAMS * rows


@pytest.mark.parametrize("name", [pytest.param("pmap", marks=pytest.mark.full), "shard_map"])
def test_offloading_with_one_init_per_device(name, tmp_path):
    buffer = make(storage=jaxbuf.Disk(tmp_path, device_steps=8))
    state, batches = MAPS[name](from_scratch(buffer))(keys(2), LENGTHS)
    check_lanes("steps", "uniform", batches)
    assert len({path.parent for path in tmp_path.rglob("*.npy")}) == 2
    buffer.close(state)
    assert not list(tmp_path.rglob("*.npy"))


def test_a_mapped_state_outside_its_map_is_refused():
    buffer = make()
    with pytest.raises(ValueError, match="same vmap or pmap"):
        buffer.size(broadcast(buffer.init(EXAMPLE), 2))
