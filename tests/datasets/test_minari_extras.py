"""Minari's infos, and its episodes that lack an observation."""

import types

import numpy as np
import pytest

from jaxbuf import Buffer, Transitions
from jaxbuf.datasets import load_minari
from tests.datasets import rows
from tests.datasets.rows import LENGTHS, ONE, TWO, episode, everything, stored

pytestmark = pytest.mark.filterwarnings("error:Episode")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    rows.shrink(monkeypatch)


def dataset(short=(), kept=slice(-1)):
    """Of the episodes in `short`, only the observations and infos in `kept` remain."""
    episodes = []
    for number, length in enumerate(LENGTHS):
        t, seen = np.arange(length), 100.0 * number + np.arange(length + 1)
        seen = seen[kept] if number in short else seen
        fields = {"observations": seen, "actions": t + 1, "rewards": t + 0.5}
        fields["terminations"] = (t == length - 1) & (number % 2 == 0)
        fields["truncations"] = (t == length - 1) & (number % 2 == 1)
        episodes.append(types.SimpleNamespace(**fields, infos={"state": {"x": seen}}))
    return episodes


def by_info(data):
    return data["info"]["state"]["x"], data["action"], data["reward"]


@pytest.mark.parametrize("buffer", [ONE, TWO])
def test_a_missing_last_observation_warns_once_and_is_not_invented(buffer):
    with pytest.warns(UserWarning, match="Episode 2.*missing='first'") as caught:
        state = load_minari(buffer, dataset(short=(2, 3)))
    assert [x.filename for x in caught] == [__file__]
    wanted = everything()[:2] + everything(closing=False)[2:]
    assert stored(buffer, state) == wanted
    state = load_minari(buffer, dataset(short=(2, 3)), missing="last", infos=True)
    assert stored(buffer, state, by_info) == wanted


def test_only_a_truncated_step_needs_the_missing_observation():
    buffer = Buffer(60, view=Transitions(gamma=0.5))
    state = load_minari(buffer, dataset(short=range(4)), missing="last")
    data = buffer.read(state, buffer.index(state, 0, np.arange(17)))[1].data
    assert buffer.num_items(state) == 17 and (data.discount == 0).sum() == 2
    going_on = np.asarray(data.discount > 0)
    np.testing.assert_array_equal(data.next["obs"][going_on], data.first["obs"][going_on] + 1)


def test_a_missing_first_observation_costs_the_first_step():
    state = load_minari(TWO, dataset((1, 2), slice(1, None)), missing="first", infos=True)
    wanted = [episode(0, 3), episode(2, 11)[1:], episode(3, 4)]
    assert stored(TWO, state) == stored(TWO, state, by_info) == wanted


def test_infos_are_loaded_on_request():
    data = dataset()
    for x in data:
        x.infos |= {"success": np.ones(len(x.rewards), bool), "text": ["go"] * len(x.observations)}
    assert "info" not in next(ONE.iter_rows(load_minari(ONE, data))).data
    state = load_minari(ONE, data, infos=["state", "success"])
    assert stored(ONE, state, by_info) == everything()
    # The reset gave no "success", so the first row has none.
    assert next(ONE.iter_episodes(state)).data["info"]["success"].tolist() == [0, 1, 1, 1]
    with pytest.raises(TypeError, match="info/text"):
        load_minari(ONE, data, infos=True)


def test_an_info_key_names_those_that_go_on_from_it_with_a_slash():
    data = dataset()
    for x in data:
        x.infos = {"state/x": x.observations}
    assert stored(ONE, load_minari(ONE, data, infos=["state"]), by_info) == everything()


@pytest.mark.parametrize(
    ("infos", "options", "message"),
    [
        (None, {"infos": True}, "Episode 0 .* has no infos"),
        ({"a": np.zeros(4)}, {"infos": ["b"]}, "lacks 'b'. Its keys are: a"),
        ({"a": np.zeros(2)}, {"infos": True}, r"info 'a' has shape \(2,\).*infos=\["),
        (None, {"missing": "middle"}, "'first', 'last' or None"),
    ],
)
def test_bad_input(infos, options, message):
    data = dataset()[:1]
    data[0].infos = infos
    with pytest.raises(ValueError, match=message):
        load_minari(ONE, data, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and the like.
def test_infos_that_minari_recorded(tmp_path, monkeypatch):
    minari, gym = pytest.importorskip("minari"), pytest.importorskip("gymnasium")
    pytest.importorskip("h5py")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    class Counter(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(20)
        number = -1

        def reset(self, **options):
            self.number += 1
            return 0, {"state": {"x": 100.0 * self.number}}

        def step(self, action):
            done, even = action == LENGTHS[self.number], self.number % 2 == 0
            info = {"state": {"x": 100.0 * self.number + action}}
            return 0, action - 0.5, done and even, done and not even, info

    env = minari.DataCollector(Counter(), record_infos=True)
    for length in LENGTHS:
        env.reset()
        for t in range(length):
            env.step(t + 1)
    state = load_minari(TWO, env.create_dataset("counter-v0"), infos=True)
    assert stored(TWO, state, by_info) == everything()
