"""`state.experience`, states of plain arrays, Vaults, and the functions without a factory."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
import jaxbuf.flashbax as fbx
from jaxbuf.flashbax.buffers import prioritised_trajectory_buffer as prioritised
from jaxbuf.flashbax.buffers import sum_tree, trajectory_buffer
from tests.support import transfers
from tests.support.devices import assert_same

pytestmark = pytest.mark.usefixtures("lenient")
KEY = jax.random.key(0)
DRAWS = 512


def steps(number, length=5):
    """Step `t` of stream `s` is `1000 * s + t + 1`."""
    times = number * length + np.arange(length) + 1
    return np.stack([times, 1000 + times]).astype(np.int32)


def plain(experience, current_index=0, is_full=True):
    return fbx.TrajectoryBufferState(
        experience=experience, current_index=np.int32(current_index), is_full=np.bool_(is_full)
    )


def drawn(sample):
    return set(map(tuple, jax.device_get(sample.experience).tolist()))


def test_a_vault_is_written_from_a_state_and_sampled_by_a_smaller_buffer(tmp_path):
    pytest.importorskip("flashbax")
    buffer = fbx.make_trajectory_buffer(2, DRAWS, 3, 1, 3, max_length_time_axis=8)
    state = buffer.init({"id": 0})
    vault = fbx.vault.Vault("steps", state.experience, rel_dir=str(tmp_path))
    for number in range(3):
        state = buffer.add(state, {"id": steps(number)})
        vault.write(state)
    read = vault.read()
    np.testing.assert_array_equal(read.experience["id"], steps(0, 15))
    assert buffer.can_sample(read)
    found = jax.jit(buffer.sample)(read, KEY).experience["id"]
    expected = {(x, x + 1, x + 2) for x in steps(0, 13).flat}
    assert set(map(tuple, found.tolist())) == expected
    after = jax.jit(buffer.add)(read, {"id": steps(3)})
    assert jax.tree.structure(after) == jax.tree.structure(read)
    np.testing.assert_array_equal(after.experience["id"][:, :5], steps(3))


@pytest.mark.full
def test_experience_has_the_lanes_of_a_vmap_in_front():
    buffer = fbx.make_prioritised_trajectory_buffer(2, 4, 2, 1, 2, max_length_time_axis=5)
    batches = np.stack([steps(number) for number in range(3)])
    state = jax.vmap(lambda batch: buffer.add(buffer.init(0), batch))(batches)
    np.testing.assert_array_equal(state.experience, batches)
    assert state.sum_tree_state.nodes[:, 0].tolist() == [8, 8, 8]


def test_experience_is_read_only():
    state = plain(steps(0))
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.experience = steps(1)
    with pytest.raises(TypeError, match="read-only"):
        dataclasses.replace(state, experience=steps(1))


@pytest.mark.full
def test_item_and_flat_buffers_take_plain_arrays():
    state = plain(steps(0)[:1], 2, False)
    items = fbx.make_item_buffer(99, 1, DRAWS)
    assert set(items.sample(items.add(state, 9), KEY).experience.tolist()) == {1, 2, 9}
    pair = fbx.make_flat_buffer(99, 1, 1).sample(state, KEY).experience
    assert (pair.first.tolist(), pair.second.tolist()) == ([1], [2])


@pytest.mark.parametrize(("length", "period"), [(5, 2), (1, 1), (5, 3), (14, 1)])
@pytest.mark.full
def test_the_functions_without_a_factory_agree_with_a_buffer(length, period):
    buffer = fbx.make_trajectory_buffer(2, DRAWS, 3, period, 3, max_length_time_axis=11)
    add = jax.jit(trajectory_buffer.add)
    sample = jax.jit(lambda state: trajectory_buffer.sample(state, KEY, DRAWS, 3, period))
    buffer_sample = jax.jit(buffer.sample)
    states = [buffer.init(0), trajectory_buffer.init(0, 2, 11)]
    for number in range(13):
        states = [add(state, steps(number, length)) for state in states]
        assert_same(*((x.experience, x.current_index, x.is_full) for x in states))
        if trajectory_buffer.can_sample(states[1], 3):
            expected = drawn(buffer_sample(states[0], KEY))
            assert [drawn(sample(state)) for state in states] == [expected] * 2
    assert [fbx.utils.get_timestep_count(state) for state in states] == [22, 22]


@pytest.mark.parametrize(("length", "period"), [(5, 2), (1, 1), (5, 3), (14, 1)])
@pytest.mark.quick_cases("5-2")
def test_the_prioritised_functions_without_a_factory_agree_with_a_buffer(length, period):
    buffer = fbx.make_prioritised_trajectory_buffer(2, DRAWS, 3, period, 3, None, 12, 0.5)

    @jax.jit
    def turn(state, batch, priorities):
        state = prioritised.prioritised_add(state, batch, 3, period, "cpu")
        state = prioritised.set_priorities(state, jnp.array([0, 2, 2]), priorities, 0.5, "cpu")
        return state, prioritised.prioritised_sample(state, KEY, DRAWS, 3, period)

    buffer_sample = jax.jit(buffer.sample)
    states = [buffer.init(0), prioritised.prioritised_init(0, 2, 12, period)]
    for number in range(13):
        priorities = np.float32([np.nan if number % 2 else 0, 1, 2 + number])
        results = [turn(state, steps(number, length), priorities) for state in states]
        states = [state for state, _ in results]
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, rtol=1e-6),
            *(state.sum_tree_state for state in states),
        )
        if buffer.can_sample(states[0]):
            expected = drawn(buffer_sample(states[0], KEY))
            assert [drawn(sample) for _, sample in results] == [expected] * 2
    sample = results[1][1]
    tree = states[1].sum_tree_state
    shares = sum_tree.get(tree, sample.indices) / tree.nodes[0]
    np.testing.assert_allclose(sample.probabilities, shares, rtol=1e-5)


def test_bad_input(tmp_path):
    state = plain(steps(0))
    on_disk = fbx.make_item_buffer(99, 1, 1, storage=jaxbuf.Disk(tmp_path, device_steps=16))
    for buffer in (on_disk, fbx.make_prioritised_item_buffer(99, 1, 1)):
        with pytest.raises(TypeError, match="uniform buffer on Device"):
            buffer.sample(state, KEY)
    with pytest.raises(ValueError, match="6 steps do not fit"):
        trajectory_buffer.sample(state, KEY, 1, 6, 1)
    with pytest.raises(ValueError, match=r"shape \(1, 5\), but \(2, 5\) was expected"):
        trajectory_buffer.add(state, steps(0)[:1])
    with pytest.raises(TypeError, match="prioritised_init"):
        prioritised.prioritised_sample(state, KEY, 1, 1, 1)
    with_priorities = prioritised.prioritised_init(0, 2, 12, 2)
    with pytest.raises(TypeError, match="prioritised_add"):
        trajectory_buffer.add(with_priorities, steps(0))
    with pytest.raises(ValueError, match="another period"):
        prioritised.prioritised_add(with_priorities, steps(0), 3, 3, "cpu")
    with pytest.raises(TypeError, match="needs experience, current_index and is_full"):
        fbx.TrajectoryBufferState(experience=steps(0))


@pytest.mark.full
def test_all_of_it_works_under_the_transfer_guard():
    uniform = fbx.make_trajectory_buffer(2, 4, 2, 2, 2, max_length_time_axis=8)
    weighted = fbx.make_prioritised_trajectory_buffer(2, 4, 2, 2, 2, max_length_time_axis=8)
    with transfers.guarded():
        for state in (uniform.init(0), trajectory_buffer.init(0, 2, 8), plain(steps(0))):
            state = uniform.add(trajectory_buffer.add(state, steps(0)), steps(1))
            assert drawn(uniform.sample(state, KEY))
            assert drawn(trajectory_buffer.sample(state, KEY, 4, 2, 2))
            assert jax.device_get(trajectory_buffer.can_sample(state, 2))
            assert jax.device_get(fbx.utils.get_timestep_count(state)) == state.experience.size
        for state in (weighted.init(0), prioritised.prioritised_init(0, 2, 8, 2)):
            state = prioritised.prioritised_add(state, steps(0), 2, 2, "cpu")
            sample = prioritised.prioritised_sample(state, KEY, 4, 2, 2)
            state = prioritised.set_priorities(state, sample.indices, np.ones(4), 0.6, "cpu")
            assert jax.device_get(sum_tree.get(state.sum_tree_state, 0)) == 1
            assert jax.device_get(state.sum_tree_state.nodes)[0] == 4


@pytest.mark.parametrize(
    ("held", "added"), [(np.int32, 1.7), (np.uint8, 300), (np.uint8, -1), (np.int32, 2**32 + 5)]
)
def test_a_plain_state_refuses_a_value_that_its_dtype_would_change(held, added):
    state = plain(np.zeros((2, 4), held))
    with pytest.raises((TypeError, ValueError), match=r"could change a value|does not fit"):
        trajectory_buffer.add(state, np.full((2, 1), added))
    assert trajectory_buffer.add(state, np.full((2, 1), 7)).experience[:, 0].tolist() == [7, 7]
