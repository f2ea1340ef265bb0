"""`Windows` by example, its refusals and its checkpoints. `runtime/test_model.py` has the rest."""

import dataclasses
import json
import pickle

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf import Windows

EXAMPLE = {"obs": {"arm": 0, "eye": 0}, "action": 0, "reward": 0.0}
VIEW = Windows({"obs": [-1, 0, 2], ("obs", "eye"): [0], "action": range(3)}, final=["obs"])
BUFFER = jaxbuf.Buffer(16, view=VIEW)


def filled(buffer=BUFFER):
    """Steps 1 to 3 terminate and have the closing row 4. Steps 11 to 13 are still running."""
    number = np.array([1, 2, 3, 11, 12, 13])
    steps = {"obs": {"arm": number, "eye": -number}, "action": number, "reward": number / 2}
    final = {"obs": {"arm": number + 1}}
    return buffer.extend(buffer.init(EXAMPLE), steps, terminated=number == 3, final=final)


def every_item(buffer, state):
    return buffer.read(state, buffer.index(state, 0, np.arange(4)))[1]


def test_each_leaf_has_its_own_offsets_and_its_own_end():
    state = filled()
    assert BUFFER.num_items(state) == 4  # Steps 12 and 13 wait for two more.
    batch = every_item(BUFFER, state)
    assert batch.data["obs"]["arm"].tolist() == [[1, 1, 3], [1, 2, 4], [2, 3, 4], [11, 11, 13]]
    assert batch.data["obs"]["eye"].tolist() == [[-1], [-2], [-3], [-11]]
    assert batch.data["action"].tolist() == [[1, 2, 3], [2, 3, 3], [3, 3, 3], [11, 12, 13]]
    assert batch.data["reward"].tolist() == [0.5, 1, 1.5, 5.5]
    assert batch.inside["obs"]["arm"].tolist() == [[0, 1, 1], [1, 1, 1], [1, 1, 0], [0, 1, 1]]
    assert batch.inside["action"].tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 1, 1]]
    assert batch.inside["reward"] is None
    assert batch.terminated.tolist() == [True, True, True, False]
    assert batch.first.tolist() == [True, False, False, True]
    assert "inside/action" in repr(batch)


def test_inside_is_the_last_field_and_none_for_other_views():
    state = filled()
    batch = BUFFER.read(state, every_item(BUFFER, state).index, view=jaxbuf.Steps())[1]
    assert batch.inside is None
    fields = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    assert jaxbuf.Batch(*fields[:-1]).inside is None


def test_equal_offsets_make_equal_views_that_can_be_copied():
    same = {"action": np.arange(3), ("obs", "eye"): (0,), "obs": iter([-1, 0, 2])}
    assert Windows(same, final="obs") == VIEW == pickle.loads(pickle.dumps(VIEW))
    assert dataclasses.replace(VIEW, fill="zeros").offsets == VIEW.offsets


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"offsets": [0, 1]}, TypeError, "map leaves to lists"),
        ({"offsets": {"action": 50}}, TypeError, r"'action' must be a list.*range\(50\)"),
        ({"offsets": {"action": np.array(5)}}, TypeError, "'action' must be a list"),
        ({"offsets": {"action": {0, 1}}}, TypeError, "'action' must be a list"),
        ({"offsets": {"action": [0.1]}}, TypeError, "offset of 'action' must be a Python integer"),
        ({"offsets": {"action": []}}, ValueError, "'action' has no offsets"),
        ({"offsets": {"action": [10**6]}}, ValueError, "offset of 'action' must be between"),
        ({"offsets": {"action": [-8, 8]}}, ValueError, "17"),
        ({"offsets": {"image": [0]}}, ValueError, "offsets names 'image'"),
        ({"offsets": {}, "final": ["image"]}, ValueError, "final names 'image'"),
        ({"offsets": {}, "final": True}, TypeError, "final lists leaves"),
        ({"offsets": {}, "fill": "first"}, ValueError, "'edge', 'zeros'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        jaxbuf.Buffer(16, view=Windows(**arguments)).init(EXAMPLE)


def test_a_checkpoint_keeps_the_view_and_refuses_another(tmp_path):
    jaxbuf.save(tmp_path / "saved", BUFFER, state := filled())
    buffer, reopened = jaxbuf.open(tmp_path / "saved")
    assert buffer == BUFFER
    jax.tree.map(
        np.testing.assert_array_equal, every_item(buffer, reopened), every_item(BUFFER, state)
    )
    other = dataclasses.replace(BUFFER, view=dataclasses.replace(VIEW, final=()))
    with pytest.raises(ValueError, match="view final is"):
        jaxbuf.restore(tmp_path / "saved", other)


def test_no_reward_is_not_saved_as_a_reward_function(tmp_path):
    absent = jaxbuf.Buffer(16, view=jaxbuf.Transitions(gamma=0.5, reward=None))
    state = absent.extend(absent.init(0), np.arange(3), terminated=np.arange(3) == 2)
    jaxbuf.save(tmp_path / "saved", absent, state)
    manifest = json.loads((tmp_path / "saved" / "jaxbuf.json").read_text())
    assert manifest["buffer"]["view"]["reward"] is False
    buffer, state = jaxbuf.open(tmp_path / "saved")
    data = buffer.read(state, buffer.index(state, 0, np.arange(3)))[1].data
    assert buffer == absent and data.reward is None
    assert (data.next.tolist(), data.discount.tolist()) == ([1, 2, 2], [0.5, 0.5, 0])
    function = jaxbuf.Buffer(16, view=jaxbuf.Transitions(gamma=0.5, reward=abs))
    with pytest.raises(ValueError, match=r"reward is absent in .*, but a function here"):
        jaxbuf.restore(tmp_path / "saved", function)


def test_a_loader_refuses_a_closing_row_that_the_view_would_read_as_zeros():
    buffer = jaxbuf.Buffer(16, view=Windows({"image": [0, 1]}, final=["obs", "image"]))
    episode = {"obs": np.arange(5), "image": np.arange(4)}
    with pytest.raises(ValueError, match="lets 'image' read closing rows"):
        jaxbuf.datasets.load_episodes(buffer, [episode], final=["obs"])
