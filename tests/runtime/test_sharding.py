"""`Buffer(sharding=...)` on two devices."""

import contextlib
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbuf
from tests.support import devices
from tests.support.devices import (
    BATCH,
    COVER,
    EXAMPLE,
    FULL,
    HOST,
    STREAMS,
    assert_same,
    check_batches,
    first_ids,
    items,
    make,
    mesh_of,
    trained,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
UNEQUAL, ONE_EMPTY = [60, 9, 5, 2], [0, 0, 60, 9]
KEY = np.array([0, 7], np.uint32)


def sharded(view="steps", sampler="uniform", storage=None, kind=AxisType.Auto):
    return make(view, sampler, storage, mesh_of(kind))


def by_shard(ids):
    return [{x for x in ids if (x // 1000 - 1) // 2 == shard} for shard in range(2)]


def is_split(array, mesh, axis=0):
    return array.sharding.is_equivalent_to(
        NamedSharding(mesh, P(*[None] * axis, "data")), array.ndim
    )


# With COVER, each sampler meets a view that keeps a list of starts and one that does not.
MORE = list(
    zip(
        devices.VIEWS,
        ["prioritized", "queue", "by_episode", "online", "uniform", "epochs"],
        strict=True,
    )
)


@pytest.mark.parametrize(
    ("view", "sampler"), COVER + [pytest.param(*pair, marks=pytest.mark.full) for pair in MORE]
)
@pytest.mark.quick_cases("transitions-prioritized", "stacked-epochs", "episodes-queue")
def test_each_shard_draws_all_its_own_items_and_no_others(view, sampler):
    buffer = sharded(view, sampler)
    for lengths in FULL, UNEQUAL, ONE_EMPTY:
        _, batches = trained(buffer, lengths)
        check_batches(view, batches, lengths, shards=2)
        assert items(view, lengths) <= set(np.ravel(first_ids(batches)))
        assert all(is_split(x, mesh_of(), axis=1) for x in jax.tree.leaves(batches))


@pytest.mark.parametrize(
    ("view", "sampler", "on_disk"),
    [
        pytest.param(*pair, i % 2, marks=() if i == 0 else pytest.mark.full)
        for i, pair in enumerate(COVER)
    ],
)
def test_the_storage_does_not_change_a_sharded_batch(view, sampler, on_disk, tmp_path):
    buffer = sharded(view, sampler, jaxbuf.Disk(tmp_path, device_steps=8) if on_disk else HOST)
    for lengths in FULL, ONE_EMPTY:
        state, batches = trained(buffer, lengths)
        assert_same(batches, trained(sharded(view, sampler), lengths)[1])
        assert buffer.stats(state)["disk_rows" if on_disk else "host_rows"] > 0
        buffer.close(state)
    assert not list(tmp_path.rglob("*.npy"))


@pytest.mark.parametrize("storage", [None, HOST])
@pytest.mark.optimized(quick=False)
def test_the_state_is_created_sharded(storage):
    buffer = sharded(storage=storage)
    state = buffer.init(EXAMPLE)
    assert all(is_split(x, mesh_of()) for x in jax.tree.leaves(state))
    assert sum(x.nbytes for x in jax.tree.leaves(state)) == buffer.memory(EXAMPLE).device
    usage = jax.jit(lambda: buffer.init(EXAMPLE)).lower().compile().memory_analysis()
    assert (
        usage.output_size_in_bytes + usage.temp_size_in_bytes < 0.6 * buffer.memory(EXAMPLE).device
    )


def collectives(function, *arguments):
    """The number of elements in each array that the compiled program passes between devices."""
    text = function.lower(*arguments).compile().as_text()
    found = re.findall(r"= (.*?) (?:all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\(", text)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(found))
    return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]


@pytest.mark.parametrize(("view", "sampler"), COVER)
def test_only_bookkeeping_crosses_devices(view, sampler):
    buffer = sharded(view, sampler)
    sizes = collectives(devices.trainer(buffer), buffer.init(EXAMPLE), jax.random.key(0), FULL)
    if sampler in ("uniform", "by_episode"):
        assert not sizes
    else:
        assert 0 < max(sizes) <= BATCH  # An index or a priority per item; one step is far larger.


def test_updates_and_goals_cross_no_device():
    buffer = sharded()

    @jax.jit
    def relabel(state):
        state, batch = buffer.sample(state, KEY, BATCH)
        state, goals = buffer.sample_future(state, KEY, batch.index)
        return buffer.update(state, batch.index, goals.data)

    state = buffer.init(EXAMPLE)
    assert not collectives(relabel, state)
    reverse = jax.jit(lambda x: x[::-1], in_shardings=buffer.sharding)
    assert max(collectives(reverse, np.zeros((2, 99), np.uint8))) >= 99  # The search finds one.


def test_shards_draw_independently():
    _, batches = trained(sharded(), [60] * STREAMS)
    ids = np.asarray(first_ids(batches))[60:]
    # Both shards hold the same 48 places, so 800 pairs agree 17 times on average.
    assert 3 < (ids[:, :8] + 2000 == ids[:, 8:]).sum() < 40


@pytest.mark.parametrize("lengths", [UNEQUAL, ONE_EMPTY])
def test_probability_and_weights_are_for_the_whole_buffer(lengths):
    batch = jax.tree.map(lambda x: np.asarray(x)[-1], trained(sharded(), lengths)[1])
    counts = np.repeat([len(x) for x in by_shard(items("steps", lengths))], BATCH // 2)
    np.testing.assert_array_equal(batch.mask, counts > 0)
    expected = np.where(counts > 0, 1 / (2 * np.maximum(counts, 1)), 0)
    np.testing.assert_allclose(batch.probability, expected, rtol=1e-6)
    np.testing.assert_allclose(batch.weights(1.0), counts / counts.max(), rtol=1e-6)


@pytest.mark.parametrize("lengths", [UNEQUAL, ONE_EMPTY])
def test_prioritized_probability_is_the_share_of_the_shards_mass(lengths):
    batch = jax.tree.map(
        lambda x: np.asarray(x)[-1], trained(sharded("transitions", "prioritized"), lengths)[1]
    )
    mass = [
        sum(x % 2 + 1 for x in ids) or math.inf for ids in by_shard(items("transitions", lengths))
    ]
    expected = (np.asarray(first_ids(batch)) % 2 + 1) / np.repeat(mass, BATCH // 2) / 2
    np.testing.assert_allclose(batch.probability, expected, rtol=1e-6)
    supplied = expected > 0
    weights = np.asarray(batch.weights(1.0))
    np.testing.assert_allclose(
        weights[supplied], expected[supplied].min() / expected[supplied], 1e-5
    )


@pytest.mark.parametrize("lengths", [FULL, UNEQUAL, ONE_EMPTY])
def test_an_epoch_covers_all_shards_once(lengths):
    batches = jax.device_get(trained(sharded("stacked", "epochs"), lengths)[1])
    ids, expected = first_ids(batches), sorted(items("stacked", lengths))
    ends = [time for time in np.nonzero(batches.epoch_end)[0] if time > max(lengths)]
    assert len(ends) > 5
    for before, last in itertools.pairwise(ends):
        epoch = ids[before + 1 : last + 1]
        assert sorted(epoch[epoch > 0]) == expected
    np.testing.assert_allclose(batches.probability[-1][ids[-1] > 0], 1 / len(expected), rtol=1e-6)


@pytest.mark.parametrize("lengths", [UNEQUAL, ONE_EMPTY])
def test_a_queue_serves_each_item_once_and_in_order(lengths):
    buffer = sharded("episodes", "queue")
    state, batches = trained(buffer, lengths)
    ids = np.ravel(first_ids(batches))
    ever = set().union(*(items("episodes", np.minimum(lengths, t)) for t in range(61)))
    assert sorted(ids[ids > 0], key=lambda x: x // 1000) == sorted(ever)
    assert buffer.num_items(state) == 0


@pytest.mark.parametrize(
    ("kind", "rearrange"),
    [
        pytest.param(AxisType.Explicit, lambda x: x[..., None], id="a new axis"),
        pytest.param(AxisType.Explicit, lambda x: np.asarray(x)[0, 8:], id="one shard's rows"),
        pytest.param(AxisType.Auto, lambda x: x[0, 9], id="one", marks=pytest.mark.full),
        pytest.param(AxisType.Auto, lambda x: x[1, :4:-1], id="reversed", marks=pytest.mark.full),
        pytest.param(AxisType.Auto, lambda x: x.reshape(8, 4), id="folded", marks=pytest.mark.full),
    ],
)
def test_a_rearranged_index_reaches_the_right_shard(rearrange, kind):
    buffer = sharded("steps", "prioritized", kind=kind)
    state = buffer.init(EXAMPLE)
    for time in range(3):
        state = buffer.add(state, devices.step_at(time, np)[0])
    state, batch = buffer.sample(state, KEY, (2, BATCH))

    index, chosen = jax.tree.map(rearrange, (batch.index, batch.data["id"]))
    state = buffer.update_priorities(state, index, np.full(chosen.shape, 2, np.float32))
    priority = {x: 1 + (x in np.asarray(chosen)) for x in items("steps", [3] * STREAMS)}
    share = {
        x: priority[x] / sum(map(priority.get, ids)) for ids in by_shard(priority) for x in ids
    }
    _, batch = buffer.sample(state, KEY, (2, BATCH))
    expected = [share[x] / 2 for x in np.ravel(batch.data["id"])]
    np.testing.assert_allclose(np.ravel(batch.probability), expected, rtol=1e-6)


def test_update_counts_rows_that_sit_on_another_shard():
    buffer = sharded()
    state, _ = trained(buffer, [2] * STREAMS)
    state, batch = buffer.sample(state, KEY, 128)
    index, ids = jax.tree.map(
        lambda x: np.asarray(x)[[0, 64, 1, 65]], (batch.index, batch.data["id"])
    )
    state = buffer.update(state, index, {"reward": np.full(4, 5, np.float32)})
    assert buffer.stats(state)["misplaced_updates"] == 2
    data = jax.device_get(buffer.sample(state, KEY, 128)[1].data)
    np.testing.assert_array_equal(data["reward"], np.where(np.isin(data["id"], ids[[0, 3]]), 5, 1))


CONTEXTS = [
    pytest.param(AxisType.Auto, False, marks=pytest.mark.full),
    pytest.param(AxisType.Auto, True, marks=pytest.mark.full),
    pytest.param(AxisType.Explicit, False, marks=pytest.mark.full),
    (AxisType.Explicit, True),
]


@pytest.mark.parametrize(("kind", "set_mesh"), CONTEXTS)
def test_every_method_from_python(kind, set_mesh):
    buffer, mesh = sharded(storage=HOST, kind=kind), mesh_of(kind)
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        steps = jax.tree.map(
            lambda *x: np.stack(x), *(devices.step_at(t, np)[0] for t in range(30))
        )
        state = buffer.extend(buffer.init(EXAMPLE), steps)
        step = jax.device_put(devices.step_at(30, np)[0], buffer.sharding)
        state = buffer.truncate(buffer.add(state, step))
        state, batch = buffer.sample(state, jax.random.key(0), BATCH)
        state = buffer.update(state, batch.index, {"reward": 3 * batch.weights(1.0)})
        state, goals = buffer.sample_future(state, jax.random.key(1), batch.index)
        state, again = buffer.sample(state, jax.random.key(0), BATCH)
        assert buffer.can_sample(state, 96) and buffer.size(state) == 96
        assert all(is_split(x, mesh) for x in jax.tree.leaves((state, batch, goals)))
        state = buffer.clear(state)
        assert not buffer.can_sample(state)
        buffer.close(state)
    ids, later = np.asarray(batch.data["id"]), np.asarray(goals.data["id"])
    assert set(ids) <= items("steps", [31] * STREAMS)
    assert np.where(ids % 1000 < 30, (later > ids) & (later < ids + 24), later == 0).all()
    np.testing.assert_array_equal(again.data["reward"], 3)


@pytest.mark.parametrize(
    ("kind", "set_mesh"),
    [
        pytest.param(AxisType.Auto, True, marks=pytest.mark.full),
        pytest.param(AxisType.Explicit, False, marks=pytest.mark.full),
        pytest.param(AxisType.Explicit, True, marks=pytest.mark.full),
    ],
)
def test_the_kind_of_mesh_does_not_change_a_compiled_loop(kind, set_mesh):
    with jax.set_mesh(mesh_of(kind)) if set_mesh else contextlib.nullcontext():
        _, batches = trained(sharded("transitions", "prioritized", kind=kind))
    assert_same(batches, trained(sharded("transitions", "prioritized"))[1])


def test_every_method_keeps_the_carry_type_on_explicit_axes():
    buffer = sharded("slices", "online", HOST, AxisType.Explicit)
    with jax.set_mesh(buffer.sharding.mesh):
        run = jax.jit(lambda key: devices.use_every_method(buffer, buffer.init(EXAMPLE), key))
        _, (batch, _, _) = run.eval_shape(jax.random.key(0))
    assert batch.probability.sharding.spec == P(None, None, "data")


@pytest.mark.full
def test_vmap_over_a_sharded_buffer():
    buffer = sharded()
    run = jax.jit(jax.vmap(lambda key: devices.train(buffer, buffer.init(EXAMPLE), key, FULL)[1]))
    batches = run(jax.vmap(jax.random.key)(jnp.arange(2)))
    assert_same(jax.tree.map(lambda x: x[1], batches), trained(buffer, seed=1)[1])


@pytest.mark.full
@pytest.mark.parametrize("storage", [None, HOST])
def test_a_buffer_without_sharding_works_under_set_mesh(storage):
    buffer = make(storage=storage)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        state, batches = trained(buffer)
        check_batches("steps", batches)
        buffer.close(state)


@pytest.mark.parametrize("set_mesh", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_buffer_without_sharding_takes_sharded_steps(set_mesh):
    buffer, mesh = make(), mesh_of(AxisType.Explicit)
    step = jax.device_put(devices.step_at(0, np)[0], NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        _, batch = buffer.sample(buffer.add(buffer.init(EXAMPLE), step), KEY, 64)
    assert set(np.asarray(batch.data["id"])) == items("steps", [1] * STREAMS)


@pytest.mark.parametrize("on_disk", [False, True])
def test_checkpoints_move_between_one_device_and_two(on_disk, tmp_path):
    storage = jaxbuf.Disk(tmp_path / "chunks", device_steps=8) if on_disk else None
    one, two = make("transitions", "prioritized"), sharded("transitions", "prioritized")
    state, _ = trained(two, UNEQUAL)
    jaxbuf.save(tmp_path / "first", two, state)
    for buffer, source, target in [
        (make("transitions", "prioritized", storage), "first", "from one"),
        (sharded("transitions", "prioritized", storage, AxisType.Explicit), "from one", "from two"),
    ]:
        restored = jaxbuf.restore(tmp_path / source, buffer, EXAMPLE)
        jaxbuf.save(tmp_path / target, buffer, restored)
        buffer.close(restored)

    back = jaxbuf.restore(tmp_path / "from two", two, EXAMPLE)
    assert all(is_split(x, mesh_of()) for x in jax.tree.leaves(back))
    assert_same(*(devices.trainer(two)(x, jax.random.key(1), FULL * 0)[1] for x in (back, state)))

    _, batch = one.sample(jaxbuf.restore(tmp_path / "first", one, EXAMPLE), KEY, 256)
    ids, expected = np.asarray(first_ids(batch)), items("transitions", UNEQUAL)
    assert set(ids) == expected
    mass = sum(x % 2 + 1 for x in expected)
    np.testing.assert_allclose(batch.probability, (ids % 2 + 1) / mass, rtol=1e-6)


@pytest.mark.full
def test_on_other_shards_a_queue_carries_over_and_an_epoch_begins_anew(tmp_path):
    for sampler, expected in ("queue", 12), ("epochs", 20):
        two, one = sharded(sampler=sampler), make(sampler=sampler)
        state = two.init(EXAMPLE)
        for time in range(5):
            state = two.add(state, devices.step_at(time, np)[0])
        state, before = two.sample(state, KEY, 8)
        jaxbuf.save(tmp_path / sampler, two, state)
        _, after = one.sample(jaxbuf.restore(tmp_path / sampler, one, EXAMPLE), KEY, 32)
        before, after = (np.asarray(x.data["id"]) for x in (before, after))
        assert np.count_nonzero(after) == expected
        assert {*before, *after} - {0} == items("steps", [5] * STREAMS)


def test_sizes_that_do_not_divide_are_refused():
    buffer = sharded()
    for streams in 3, None:
        with pytest.raises(ValueError, match=f"streams={streams} does not divide over 2 shards"):
            jaxbuf.Buffer(96, streams=streams, sharding=buffer.sharding)
    state, batch = buffer.sample(buffer.init(EXAMPLE), KEY, 128)
    for size in 7, (2, 7):
        with pytest.raises(ValueError, match="batch_size 7 does not divide over 2 shards"):
            buffer.sample(state, KEY, size)
    index = jax.tree.map(lambda x: np.asarray(x)[:3], batch.index)
    with pytest.raises(ValueError, match="size 3 does not divide over 2 shards"):
        buffer.update(state, index, {"reward": np.zeros(3, np.float32)})


def test_a_sharding_must_split_the_streams():
    for spec in P(), P(None, "data"):
        with pytest.raises(ValueError, match="must name the mesh axis"):
            jaxbuf.Buffer(96, streams=4, sharding=NamedSharding(mesh_of(), spec))
    with pytest.raises(TypeError, match="NamedSharding"):
        jaxbuf.Buffer(96, streams=4, sharding=mesh_of())


def test_a_sharded_buffer_inside_pmap_or_shard_map_is_refused():
    def init(_):
        return sharded().init(EXAMPLE)

    for mapped in jax.pmap(init), jax.shard_map(init, mesh=mesh_of(), in_specs=P(), out_specs=P()):
        with pytest.raises(ValueError, match="leave out sharding="):
            jax.eval_shape(mapped, np.zeros(2))
