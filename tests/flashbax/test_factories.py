"""`jaxbuf.flashbax`, held to Flashbax itself on the same adds."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxbuf
import jaxbuf.flashbax as ours
from tests.support.devices import assert_same, broadcast, keys
from tests.support.disk_rig import WORK

pytestmark = pytest.mark.usefixtures("lenient")
BATCH, DRAWS, KEY = 8, 2048, jax.random.PRNGKey(0)
EXAMPLE = {"id": jnp.int32(0), "obs": jnp.zeros(3)}
DISK = jaxbuf.Disk(WORK, device_steps=16)
# A factory's name without `make_` and `_buffer`, its arguments, and the leading axes of an add.
CASES = {
    "item": ("item", (20, 4, BATCH), ()),
    "item_batches": ("item", (20, 7, BATCH, False, True), (3,)),
    "item_sequences": ("item", (20, 7, BATCH, True, False), (3,)),
    "item_both": ("item", (20, 7, BATCH, True, True), (2, 3)),
    "flat": ("flat", (12, 3, BATCH), ()),
    "flat_batches": ("flat", (31, 8, BATCH, False, 3), (3,)),
    "flat_sequences": ("flat", (13, 5, BATCH, True), (3,)),
    "flat_both": ("flat", (30, 9, BATCH, True, 2), (2, 4)),
    "trajectory": ("trajectory", (2, BATCH, 3, 1, 5, None, 14), (2, 3)),
    "trajectory_of_one": ("trajectory", (3, BATCH, 1, 1, 1, 25), (3, 1)),
    "trajectory_period": ("trajectory", (2, BATCH, 4, 2, 1, None, 16), (2, 3)),
    "trajectory_odd_period": ("trajectory", (2, BATCH, 2, 3, 4, None, 17), (2, 5)),
}
QUICK = {"item_both", "flat_batches", "trajectory_period"}


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("flashbax")


def build(module, case, prioritised=False, **more):
    name, arguments, _ = CASES[case]
    with warnings.catch_warnings(action="ignore"):
        return getattr(module, f"make_{'prioritised_' * prioritised}{name}_buffer")(
            *arguments, **more
        )


def steps(case, number):
    leading = CASES[case][2]
    name = 100 * (number + 1) + jnp.arange(np.prod(leading, dtype=int)).reshape(leading)
    return {"id": name, "obs": name[..., None] + jnp.arange(3.0)}


def many(buffer):
    """Returns a `sample` of `DRAWS` items. Flashbax refuses a batch that exceeds the capacity."""

    def sample(state, key):
        batches = jax.vmap(buffer.sample, (None, 0))(state, jax.random.split(key, DRAWS // BATCH))
        return jax.tree.map(lambda x: x.reshape(DRAWS, *x.shape[2:]), batches)

    return sample


def items(sample):
    """Each item of a sample as a tuple of all its values."""
    leaves = [np.reshape(x, (DRAWS, -1)) for x in jax.tree.leaves(sample.experience)]
    return list(map(tuple, np.concatenate(leaves, axis=1).tolist()))


def forms(sample):
    names = ("experience", "indices", "probabilities")
    found = {name: getattr(sample, name) for name in names if hasattr(sample, name)}
    return [
        (jax.tree_util.keystr(k), x.shape, x.dtype) for k, x in jax.tree.leaves_with_path(found)
    ]


def jitted(buffer):
    buffer = buffer.replace(sample=many(buffer))
    names = ("add", "sample", "can_sample", "set_priorities")
    return buffer.replace(**{x: jax.jit(getattr(buffer, x)) for x in names if hasattr(buffer, x)})


def grid(quick):
    return pytest.mark.parametrize(
        "case", [pytest.param(x, marks=() if x in quick else pytest.mark.full) for x in CASES]
    )


def variants():
    """Each case comes with both samplers and on both storages, which take turns."""
    for number, case in enumerate(CASES):
        for prioritised in (False, True):
            on_disk = number % 2 == prioritised
            sampler = "prioritised" if prioritised else "uniform"
            name = f"{case}-{sampler}-{'disk' if on_disk else 'device'}"
            marks = () if case in QUICK and not prioritised else pytest.mark.full
            storage = DISK if on_disk else jaxbuf.Device()
            yield pytest.param(case, prioritised, storage, id=name, marks=marks)


@pytest.mark.parametrize(("case", "prioritised", "storage"), list(variants()))
@pytest.mark.quick_cases(
    "flat_batches-uniform-device", "item_both-uniform-device", "trajectory_period-uniform-disk"
)
def test_the_same_items_can_be_drawn_after_every_add(case, prioritised, storage, theirs):
    buffers = [build(ours, case, prioritised, storage=storage), build(theirs, case, prioritised)]
    buffers, compared = list(map(jitted, buffers)), 0
    states = [x.init(EXAMPLE) for x in buffers]
    for number in range(45):
        pairs = list(zip(buffers, states, strict=True))
        assert_same(*((x.can_sample(y), y.current_index, y.is_full) for x, y in pairs))
        if buffers[1].can_sample(states[1]):
            samples, compared = [x.sample(y, KEY) for x, y in pairs], compared + 1
            assert forms(samples[0]) == forms(samples[1])
            assert set(items(samples[0])) == set(items(samples[1]))
        if storage != DISK:
            assert_same(*(x.experience for x in states))
        states = [x.add(y, steps(case, number)) for x, y in pairs]
    assert compared > 30 and states[0].is_full
    buffers[0].close(states[0])


@grid(QUICK)
@pytest.mark.quick_cases("trajectory_period")
def test_indices_and_probabilities_are_the_same(case, theirs):
    def history(buffer):
        state = buffer.init(EXAMPLE)
        for number in range(30):
            state = buffer.add(state, steps(case, number))
            if buffer.can_sample(state):
                sample = buffer.sample(state, KEY)
                values = zip(sample.indices.tolist(), sample.probabilities.tolist(), strict=True)
                yield dict(zip(items(sample), values, strict=True))
                # Whole numbers, since Flashbax rounds down the priority that it gives new items.
                state = buffer.set_priorities(
                    state, sample.indices, 1.0 + (sample.indices + number) % 3
                )

    runs = [history(jitted(build(x, case, True, priority_exponent=1.0))) for x in (ours, theirs)]
    pairs = list(zip(*runs, strict=True))
    assert len(pairs) > 20
    for found, expected in pairs:
        assert found.keys() == expected.keys()
        np.testing.assert_allclose([found[x] for x in expected], list(expected.values()), 1e-5)


@pytest.mark.parametrize("name", ours.__all__)
def test_the_factories_take_the_same_arguments(name, theirs):
    def parameters(module):
        return [
            (x.name, x.default)
            for x in inspect.signature(getattr(module, name)).parameters.values()
        ]

    assert parameters(ours) == [*parameters(theirs), ("storage", jaxbuf.Device())]


@pytest.mark.parametrize("exponent", [0.0, 0.6])
@pytest.mark.quick_cases("0.6")
def test_a_priority_of_zero_is_never_drawn(exponent):
    buffer = ours.make_prioritised_item_buffer(8, 1, 256, True, priority_exponent=exponent)
    state = buffer.add(buffer.init(0), jnp.arange(8))
    state = buffer.set_priorities(state, jnp.arange(4), jnp.zeros(4))
    assert set(buffer.sample(state, KEY).experience.tolist()) == {4, 5, 6, 7}


@pytest.mark.parametrize("period", [1, 3])
@pytest.mark.quick_cases("3")
def test_a_cleared_state_goes_on_as_a_new_one(period):
    buffer = ours.make_prioritised_trajectory_buffer(2, 256, 2, period, 6, None, 12, 1.0)
    buffer, names = (
        buffer.replace(add=jax.jit(buffer.add), sample=jax.jit(buffer.sample)),
        np.arange(80, dtype=np.int32).reshape(2, 8, 5),
    )
    used = buffer.add(buffer.init(0), names[:, 0])
    states = [buffer.init(0), buffer.wrap(buffer.wrapped.clear(used.wrapped))]
    for time in range(8):
        states = [buffer.add(x, names[:, time]) for x in states]
        states[1] = buffer.wrap(states[1].wrapped) if time % 4 == 0 else states[1]
        assert [buffer.can_sample(x) for x in states] == [time > 0] * 2
        # `wrap` may begin a full time axis at another place.
        assert_same(*(np.roll(x.experience, -int(x.current_index), axis=1) for x in states))
        sample = buffer.sample(states[1], KEY)
        best = sample["experience"][:, 0] == sample.experience[100, 0]
        state = buffer.set_priorities(states[1], sample.indices, jnp.where(best, 1e9, 1e-3))
        assert (buffer.sample(state, KEY).experience == sample.experience[100]).all()
        assert state.sum_tree_state.masses.argmax() == sample.indices[100]


def test_no_function_consumes_a_state():
    buffer = build(ours, "item_both", True)
    state = buffer.add(buffer.init(EXAMPLE), steps("item_both", 0))
    sample = buffer.sample(state, KEY)
    buffer.add(state, steps("item_both", 1))
    buffer.set_priorities(state, sample.indices, jnp.zeros(BATCH))
    assert_same(buffer.sample(state, KEY), sample)


def learn(buffer, state, key, first=0):
    """Samples inside a `cond` and keeps no state from it, as most agents do."""

    def iteration(state, number):
        state = buffer.add(state, jax.tree.map(lambda x: x + key[1], steps("flat_batches", number)))
        sample = functools.partial(buffer.sample, state, jax.random.fold_in(key, number))
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample))
        return state, jax.lax.cond(buffer.can_sample(state), sample, lambda: nothing)

    return jax.lax.scan(iteration, state, first + jnp.arange(33))


@pytest.mark.quick_cases("native")
def test_seeds_on_disk_draw_what_they_would_on_the_device_across_a_checkpoint(path, tmp_path):
    def run(storage):
        buffer = build(ours, "flat_batches", True, storage=storage)
        train = jax.jit(jax.vmap(functools.partial(learn, buffer), (0, 0, None)))
        seeds, folder = (
            jax.random.key_data(keys(3)).astype(np.uint32),
            tmp_path / type(storage).__name__,
        )
        state, before = train(broadcast(buffer.init(EXAMPLE), 3), seeds, 0)
        jaxbuf.save(folder, buffer, state)
        buffer.close(state)
        restored = jaxbuf.restore(folder, buffer)
        assert_same(*((x.current_index, x.is_full) for x in (restored, state)))
        state, after = train(restored, seeds, 33)
        buffer.close(state)
        return before, after

    assert_same(run(DISK), run(jaxbuf.Device()))


def test_can_sample_stays_unmapped_so_that_a_cond_runs_one_branch():
    buffer = build(ours, "item")

    def ready(step):
        return buffer.can_sample(buffer.add(buffer.init(0), step))

    assert not jax.vmap(ready, out_axes=None)(jnp.arange(3))


@pytest.mark.parametrize("adds", [0, 2, 7, 9])
def test_a_checkpoint_manager_restores_the_state(adds, tmp_path):
    buffer = build(ours, "trajectory", storage=DISK)
    state = buffer.init(EXAMPLE)
    for number in range(adds):
        state = buffer.add(state, steps("trajectory", number))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(replay=jaxbuf.SaveArgs(buffer, state)))
        manager.wait_until_finished()
        restored = manager.restore(0, args=ocp.args.Composite(replay=jaxbuf.RestoreArgs(buffer)))
    states = restored["replay"], state
    assert_same(*((x.current_index, x.is_full, buffer.sample(x, KEY)) for x in states))
    with pytest.raises(AttributeError, match=r"Only a Device state.*iter_rows"):
        _ = state.experience
    with pytest.raises(TypeError, match="its own buffer's functions"):
        ours.trajectory_buffer.sample(state, KEY, BATCH, 3, 1)
    for state in states:
        buffer.close(state)


def test_what_is_not_offered_names_the_call_to_use():
    buffer = build(ours, "item_batches")
    state = buffer.add(buffer.init(EXAMPLE), steps("item_batches", 0))
    for owner, name, call in (
        (state, "sum_tree_state", "prioritised state"),
        (state, "replace", "clear"),
        (buffer, "set_priorities", "make_prioritised_"),
        (ours, "make_trajectory_queue", "Online"),
        (ours, "make_mixer", "jaxbuf.mix"),
    ):
        with pytest.raises(AttributeError, match=f"{name}.*{call}"):
            getattr(owner, name)
    (rows,) = buffer.wrapped.iter_rows(state.wrapped, progress=False)
    assert rows.data["id"].tolist() == [100, 101, 102]
    assert buffer.wrap(buffer.wrapped.clear(state.wrapped)).current_index == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.make_item_buffer(4, 5, 1), "Lower the minimum length"),
        (lambda: ours.make_trajectory_buffer(1, 1, 1, 1, 1), "either max_size or"),
        (lambda: ours.make_trajectory_buffer(1, 1, 1, 0, 1, 8), "period must be positive"),
        (lambda: ours.make_prioritised_item_buffer(4, 1, 1, priority_exponent=2), "from 0 to 1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_input():
    buffer = build(ours, "trajectory")
    state = buffer.init(EXAMPLE)
    with pytest.raises(ValueError, match=r"\['id'\] has shape \(3,\).*add_batch_size=2, time"):
        buffer.add(state, steps("flat_batches", 0))
    with pytest.raises(ValueError, match="add_batch_size=2, time"):
        buffer.add(state, jax.tree.map(lambda x: x[..., None], steps("trajectory", 0)))
    with pytest.raises(TypeError, match=r"buffer\.wrap\(state\)"):
        buffer.sample(state.wrapped, KEY)
