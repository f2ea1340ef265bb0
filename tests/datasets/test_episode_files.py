"""`load_episode_files` on the layouts of DrQ-v2, ExORL and DreamerV2."""

import numpy as np
import pytest

from jaxbuf import Buffer, Transitions
from jaxbuf.datasets import _loader, load_episode_files
from tests.datasets import rows
from tests.datasets.rows import LENGTHS, ONE, STEPS, TWO, episode, everything, stored


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    rows.shrink(monkeypatch)


def drq(number, length):
    """A row holds the action that led to its observation, and the first a placeholder."""
    t = np.arange(length + 1)
    return {
        "observation": 100.0 * number + t,
        "action": t,
        "reward": np.maximum(t - 0.5, 0)[:, None],
        "discount": 1.0 - ((t == length) & (number % 2 == 0))[:, None],
    }


def dreamer(number, length, early=False):
    arrays, t = drq(number, length), np.arange(length + 1)
    image, discount = arrays.pop("observation"), arrays.pop("discount")[:, 0]
    arrays |= {"image": image, "reward": arrays["reward"][:, 0], "log_reward": t}
    if early:
        return arrays | {"reset": t == 0, "done": t == length, "discount": discount}
    return arrays | {"is_first": t == 0, "is_last": t == length, "is_terminal": discount == 0}


def write(folder, make=drq, change=lambda x: {}, lengths=LENGTHS):
    """The numbers in the names are not padded, so they do not sort as text. None drops a key."""
    for number, length in enumerate(lengths):
        arrays = make(number, length)
        arrays = {key: x for key, x in (arrays | change(arrays)).items() if x is not None}
        np.savez_compressed(folder / f"20250101T000000_{number + 8}_{length}.npz", **arrays)
    return folder


@pytest.mark.parametrize("buffer", [ONE, TWO, STEPS])
def test_actions_and_rewards_move_one_row_back(buffer, tmp_path):
    for stray in ("notes.txt", "._20250101T000000_8_3.npz"):
        (tmp_path / stray).write_text("stray")
    state = load_episode_files(buffer, write(tmp_path, lengths=(*LENGTHS, 0)))
    assert stored(buffer, state) == everything(closing=buffer is not STEPS)


@pytest.mark.parametrize("early", [False, True])
def test_dreamer_v2(early, tmp_path):
    state = load_episode_files(TWO, write(tmp_path, lambda *x: dreamer(*x, early)))
    assert stored(TWO, state) == everything()


def test_several_observations_make_a_dict(tmp_path):
    write(tmp_path, dreamer, lambda x: {"observation": -x["image"]})
    data = next(ONE.iter_episodes(load_episode_files(ONE, tmp_path))).data
    found = {key: x.tolist() for key, x in data["obs"].items()}
    assert found == {"image": [0, 1, 2, 3], "observation": [0, -1, -2, -3]}


def test_exorl_physics_stays_with_its_observation(tmp_path):
    write(tmp_path, change=lambda x: {"physics": x["observation"]})
    assert stored(ONE, load_episode_files(ONE, tmp_path)) == everything()
    state = load_episode_files(ONE, tmp_path, extras=["physics"])
    assert stored(ONE, state, lambda x: (x["physics"], x["action"], x["reward"])) == everything()


def test_files_without_a_flag_are_ambiguous(tmp_path):
    write(tmp_path, change=lambda x: {"discount": None})
    with pytest.raises(ValueError, match=r"neither 'is_terminal' nor 'discount'.*terminated=True"):
        load_episode_files(ONE, tmp_path)
    for terminated in (False, True):
        state = load_episode_files(ONE, tmp_path, terminated=terminated)
        assert stored(ONE, state) == everything(terminated=terminated)


def test_a_first_action_that_is_not_zero_is_ambiguous(tmp_path):
    write(tmp_path, change=lambda x: {"action": x["action"] + 1})
    with pytest.raises(ValueError, match=r"not zero.*shift=\['reward'\]"):
        load_episode_files(ONE, tmp_path)
    assert stored(ONE, load_episode_files(ONE, tmp_path, shift=["reward"])) == everything()
    write(tmp_path, change=lambda x: {"action": x["action"] + 1, "reward": x["action"] + 0.5})
    assert stored(ONE, load_episode_files(ONE, tmp_path, shift=[])) == everything()


@pytest.mark.parametrize("shift", [None, ["action", "reward"]])
def test_other_discounts_are_kept_or_refused(shift, tmp_path):
    write(tmp_path, change=lambda x: {"discount": np.array([1, 0.5, 0, 0.25])}, lengths=[3])
    buffer = Buffer(60, view=Transitions(gamma=0.5, discount="discount"))
    with pytest.raises(ValueError, match=r"extras=\['discount'\]"):
        load_episode_files(buffer, tmp_path, shift=shift)
    state = load_episode_files(buffer, tmp_path, shift=shift, extras=["discount"])
    batch = buffer.read(state, buffer.index(state, 0, np.arange(3)))[1]
    assert batch.data.discount.tolist() == [0.25, 0, 0.125]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": None}, "lacks 'action'"),
        ({"observation": None}, "has no observation"),
        ({"reward": np.zeros((3, 1))}, "is damaged: 'reward' has shape"),
        ({"observation": np.zeros((4, 2))}, "is damaged: its rows have the shapes"),
        ({"observation": np.array([rows.Trap()] * 4)}, "is damaged.*nothing is unpickled"),
        ({"is_first": np.array([1, 0, 1, 0])}, "holds more than one episode.*load_dreamer"),
        (None, "is damaged"),
    ],
)
def test_a_bad_file_is_named_before_the_state_is_consumed(changes, message, tmp_path):
    state, path = load_episode_files(ONE, write(tmp_path)), tmp_path / "last.npz"
    arrays = drq(4, 3) | (changes or {})
    np.savez(path, **{key: x for key, x in arrays.items() if x is not None})
    if changes is None:
        path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"last.npz {message}"):
        load_episode_files(ONE, tmp_path, state)
    assert stored(ONE, state) == everything()


def test_bad_arguments(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=path.name):
            load_episode_files(ONE, path)
    write(tmp_path)
    with pytest.raises(TypeError, match="True, False or None"):
        load_episode_files(ONE, tmp_path, terminated="is_terminal")
    with pytest.raises(ValueError, match="lacks 'actions'"):
        load_episode_files(ONE, tmp_path, shift=["actions"])
    with pytest.raises(ValueError, match="another part of a step"):
        load_episode_files(ONE, tmp_path, extras=["obs"])


def test_a_folder_that_does_not_fit(tmp_path):
    write(tmp_path, lengths=[2, 29, 29])
    with pytest.raises(ValueError, match="60 steps take 63 rows, and the buffer has 60 free"):
        load_episode_files(ONE, tmp_path)
    state = load_episode_files(ONE, tmp_path, overwrite=True)
    assert stored(ONE, state) == [episode(1, 29), episode(2, 29)]


def test_memory_holds_a_small_part_of_one_episode(tmp_path, monkeypatch):
    rows.shrink(monkeypatch, 1 << 17)
    monkeypatch.setattr(_loader, "_PIECE_STEPS", 16)
    wide = np.zeros((1001, 1024))
    write(tmp_path, change=lambda x: {"observation": wide}, lengths=[1000] * 2)
    options = {"overwrite": True, "transform": lambda x: x | {"obs": x["obs"][:, 0]}}
    assert rows.peak_bytes(lambda: load_episode_files(TWO, tmp_path, **options)) < wide.nbytes / 4
