"""Demonstrations without rewards, runs of terminal rows, tensors, and d3rlpy 2's dumps."""

import types

import numpy as np
import pytest

from jaxbuf import Buffer, Transitions
from jaxbuf.datasets import load_arrays, load_minari, load_vault
from tests.datasets import rows
from tests.datasets.rows import LENGTHS, ONE, TWO, everything, stored
from tests.datasets.test_arrays import d4rl
from tests.datasets.test_datasets import write_vault
from tests.step.tensor import Tensor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TERMINALS = np.array([0, 1, 1, 0, 0, 1, 1, 1, 0, 1], bool)
RUNS = {
    "first": [[0, 1], [3, 4, 5], [8, 9]],
    "last": [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9]],
    "split": [[0, 1], [2], [3, 4, 5], [6], [7], [8, 9]],
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    rows.shrink(monkeypatch)


def numbered(terminals=TERMINALS, **more):
    time = np.arange(len(terminals))
    arrays = {"observations": 1.0 * time, "actions": time, "rewards": 1.0 * time}
    return arrays | {"terminals": terminals, "timeouts": np.zeros_like(terminals)} | more


def terminated_episodes(state):
    episodes = list(ONE.iter_episodes(state))
    assert all(x.terminated.tolist() == [False] * (len(x.mask) - 1) + [True] for x in episodes)
    return [x.data["obs"].tolist() for x in episodes]


def test_demonstrations_without_rewards_warn_and_the_cure_keeps_each_action():
    arrays = {"observations": np.arange(4.0), "actions": np.ones(4), "terminals": [0, 1, 0, 1]}
    with pytest.warns(UserWarning, match="no 'rewards'.*terminals='terminated'") as caught:
        state = load_arrays(ONE, arrays)
    assert [x.filename for x in caught] == [__file__]
    assert next(ONE.iter_rows(state)).data["action"].tolist() == [1, 0, 1, 0]
    for meaning, actions in (("final", [1, 0, 1, 0]), ("terminated", [1, 1, 1, 1])):
        state = load_arrays(ONE, arrays, terminals=meaning)
        assert next(ONE.iter_rows(state)).data["action"].tolist() == actions


@pytest.mark.parametrize("block_bytes", [1, 10_000])
@pytest.mark.parametrize("more", [{}, {"episode_terminals": TERMINALS}], ids=["d4rl", "d3rlpy"])
def test_runs_of_terminals_warn_and_can_be_settled(more, block_bytes, monkeypatch, tmp_path):
    rows.shrink(monkeypatch, block_bytes)
    np.savez_compressed(path := tmp_path / "data.npz", **numbered(**more))
    with pytest.warns(UserWarning, match="3 of the dataset's 6 .*terminal_runs='first'") as caught:
        assert terminated_episodes(load_arrays(ONE, path)) == RUNS["split"]
    assert [x.filename for x in caught] == [__file__]
    for choice, episodes in RUNS.items():
        assert terminated_episodes(load_arrays(ONE, path, terminal_runs=choice)) == episodes


def test_a_time_limit_or_a_break_in_the_observations_ends_a_run():
    terminals = np.array([0, 1, 1], bool)
    timed_out = numbered(terminals, timeouts=np.array([0, 1, 0]))
    shuffled = numbered(terminals, next_observations=np.array([1.0, 7.0, 8.0]))
    for arrays in (timed_out, shuffled):
        for choice in (None, "first", "last"):
            state = load_arrays(ONE, arrays, terminal_runs=choice)
            assert len(list(ONE.iter_episodes(state))) == 2


def test_a_bandits_data_does_not_warn():
    assert terminated_episodes(load_arrays(ONE, numbered(np.ones(3)))) == [[0], [1], [2]]


def test_a_wrong_terminal_runs_is_refused():
    with pytest.raises(ValueError, match="`terminal_runs` must be one of"):
        load_arrays(ONE, numbered(), terminal_runs="merge")
    with pytest.raises(ValueError, match="`terminal_runs` is for flags that mark a last step"):
        load_arrays(ONE, numbered(), terminals="final", terminal_runs="first")


@pytest.mark.full
def test_runs_in_a_vault(tmp_path, lenient):
    path = write_vault(tmp_path, {"obs": np.arange(10, dtype="f4")[None], "done": TERMINALS[None]})
    with pytest.warns(UserWarning, match="3 of the dataset's 6 .*`terminated`"):
        assert terminated_episodes(load_vault(ONE, path, terminated="done")) == RUNS["split"]
    for choice, episodes in RUNS.items():
        state = load_vault(ONE, path, terminated="done", terminal_runs=choice)
        assert terminated_episodes(state) == episodes


def test_arrays_may_be_tensors_and_columns():
    arrays = d4rl()
    arrays |= {key: arrays[key][:, None] for key in ("rewards", "terminals", "timeouts")}
    tensors = {key: Tensor(x, requires_grad=key == "rewards") for key, x in arrays.items()}
    assert stored(TWO, load_arrays(TWO, tensors)) == everything()


def test_episodes_of_tensors_load_and_a_column_of_rewards_warns():
    episode = types.SimpleNamespace(
        observations=Tensor(np.arange(3.0)),
        actions=Tensor(np.ones(2), requires_grad=True),
        rewards=Tensor(np.ones((2, 1))),
        terminations=Tensor([[False], [True]]),
        truncations=Tensor([[False], [False]]),
    )
    buffer = Buffer(8, view=Transitions(gamma=0.5))
    with pytest.warns(UserWarning, match=r"reward has shape \(1,\)") as caught:
        assert buffer.num_items(load_minari(buffer, [episode] * 2)) == 4
    assert [x.filename for x in caught] == [__file__]


def d3rlpy_dump(parts=0):
    """The keys that d3rlpy 2.8's `dump` writes. With `parts`, an observation is a tuple."""
    dump = {
        "columns": [b"observations", b"actions", b"rewards", b"terminated"],
        "num_episodes": len(LENGTHS),
        "version": "2.1",
    }
    for i, length in enumerate(LENGTHS):
        time = np.arange(length)
        for j, suffix in enumerate([f"_{j}" for j in range(parts)] or [""]):
            dump[f"observations_{i}{suffix}"] = 100.0 * i + time + j
        dump[f"actions_{i}"] = time[:, None] + 1
        dump[f"rewards_{i}"] = time[:, None] + 0.5
        dump[f"terminated_{i}"] = i % 2 == 0
    return dump


@pytest.mark.parametrize("parts", [0, 2])
def test_a_d3rlpy_2_dump(parts, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "dump.h5", "w") as file:
        file.update(d3rlpy_dump(parts))

    def transform(steps):
        obs = steps["obs"][1] - 1 if parts else steps["obs"]
        return steps | {"obs": obs, "action": steps["action"][:, 0]}

    with h5py.File(tmp_path / "dump.h5") as file:
        state = load_arrays(TWO, file, transform=transform)
    assert stored(TWO, state) == everything(closing=False)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_episodes": 5}, "lacks 'actions_4'"),
        ({"num_episodes": 0}, "no episodes"),
        ({"rewards_2": np.zeros((3, 1))}, r"'rewards_2' has shape \(3, 1\)"),
        ({"actions_1": 0}, "'actions_1' has no rows"),
    ],
)
def test_a_damaged_dump_is_named(changes, cause):
    with pytest.raises(ValueError, match=f"d3rlpy dump is damaged.*{cause}"):
        load_arrays(TWO, d3rlpy_dump() | changes)
