"""`episodes=` on every loader that has it. `rows` says what the numbered episodes hold."""

import signal

import jax
import numpy as np
import pytest

from jaxbuf.datasets import (
    load_arrays,
    load_dreamer,
    load_episode_files,
    load_episodes,
    load_minari,
    load_vault,
)
from jaxbuf.datasets._selection import Selection
from tests.datasets import rows, test_datasets
from tests.datasets.rows import LENGTHS, ONE, TWO, episode, everything, stored
from tests.datasets.test_arrays import d4rl
from tests.datasets.test_episode_files import write


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    rows.shrink(monkeypatch)


def minari_episodes():
    return [
        test_datasets.episode(i, length, actions=np.arange(length) + 1)
        for i, length in enumerate(LENGTHS)
    ]


def plain_episodes():
    return [
        {"obs": x.observations, "action": x.actions, "reward": x.rewards} for x in minari_episodes()
    ]


def is_even(plain):
    return plain["obs"][0] % 200 == 0


def compressed(folder):
    np.savez_compressed(folder / "flat.npz", **d4rl())
    return folder / "flat.npz"


def arrival_rows(numbers):
    found = test_datasets.arrival_rows(numbers)
    lengths = np.take(LENGTHS, found["obs"].astype(int) // 100)
    return found | {"action": np.where(found["obs"] % 100 == lengths, 0, found["action"] + 1)}


def dreamer(folder):
    test_datasets.write_chunks(folder, "a", arrival_rows([0, 1]))
    test_datasets.write_chunks(folder, "b", arrival_rows([2, 3]))
    return folder


SOURCES = {
    "list": lambda _: (load_episodes, plain_episodes(), {"final": "obs", "terminated": is_even}),
    "minari": lambda _: (load_minari, minari_episodes(), {}),
    "arrays": lambda _: (load_arrays, d4rl(), {}),
    "npz": lambda folder: (load_arrays, compressed(folder), {}),
    "files": lambda folder: (load_episode_files, write(folder), {}),
    "dreamer": lambda folder: (load_dreamer, dreamer(folder), {}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_only_the_selected_episodes_are_loaded(kind, tmp_path):
    load, data, options = SOURCES[kind](tmp_path)
    for numbers in ([0], [3, 1], range(2, 4), range(4)):
        state = load(TWO, data, episodes=numbers, **options)
        assert stored(TWO, state) == [everything()[i] for i in sorted(numbers)]


@pytest.mark.parametrize("kind", SOURCES)
def test_a_number_past_the_last_episode(kind, tmp_path):
    load, data, options = SOURCES[kind](tmp_path)
    state = ONE.init({"obs": 0.0, "action": 0, "reward": 0.0})
    with pytest.raises(ValueError, match=r"`episodes` has 4, but .* has 4 episodes"):
        load(ONE, data, state, episodes=[2, 4], **options)
    assert ONE.size(state) == 0


@pytest.mark.parametrize("kind", SOURCES)
def test_only_the_selected_episodes_need_to_fit(kind, tmp_path):
    load, data, options = SOURCES[kind](tmp_path)
    state = load_arrays(ONE, d4rl(lengths=[52]))
    state = load(ONE, data, state, episodes=[1, 3], **options)
    assert ONE.size(state) == 60


def test_episodes_are_loaded_in_the_order_of_the_data():
    state = load_arrays(ONE, d4rl(), episodes=[3, 0, 2])
    assert [x.data["obs"][0] for x in ONE.iter_episodes(state)] == [0, 200, 300]


def test_selected_episodes_of_one_timeline_spread_over_the_streams(tmp_path):
    state = load_dreamer(TWO, dreamer(tmp_path), episodes=[2, 3])
    assert [len(list(TWO.iter_episodes(state, stream=i))) for i in (0, 1)] == [1, 1]


@pytest.mark.full
def test_a_vault_counts_through_one_timeline_after_the_other(tmp_path, lenient):
    flat = d4rl("next_observations")
    first = {"obs": flat["observations"], "action": flat["actions"], "reward": flat["rewards"]}
    first |= {"dead": flat["terminals"], "cut": flat["timeouts"]}
    second = first | {"obs": first["obs"] + 400}
    vault = test_datasets.write_vault(tmp_path, jax.tree.map(lambda *x: np.stack(x), first, second))
    state = load_vault(TWO, vault, terminated="dead", truncated="cut", episodes=[2, 5])
    assert stored(TWO, state) == [episode(2, 11, closing=False), episode(5, 1, closing=False)]


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and the like.
@pytest.mark.parametrize("data_format", ["hdf5", pytest.param("arrow", marks=pytest.mark.full)])
def test_minari_reads_only_the_selected_episodes(data_format, tmp_path, monkeypatch):
    minari, gym = pytest.importorskip("minari"), pytest.importorskip("gymnasium")
    pytest.importorskip("h5py" if data_format == "hdf5" else "pyarrow")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.create_dataset_from_buffers(
        "counter-v0",
        [minari.data_collector.EpisodeBuffer(**vars(x), infos={}) for x in minari_episodes()],
        observation_space=gym.spaces.Discrete(1000),
        action_space=gym.spaces.Discrete(20),
        data_format=data_format,
    )
    part = minari.MinariDataset(dataset.storage, np.array([3, 0, 2]))
    asked, get = [], dataset.storage.get_episodes
    monkeypatch.setattr(dataset.storage, "get_episodes", lambda ids: asked.extend(ids) or get(ids))
    state = load_minari(ONE, part, episodes=[0, 2])
    assert stored(ONE, state) == [episode(2, 11), episode(3, 4)] and asked == [3, 2]
    with pytest.raises(ValueError, match="has 3, but the dataset has 3 episodes"):
        load_minari(ONE, part, episodes=[3])
    with pytest.raises(ValueError, match="its 15 steps take 17 rows"):
        load_minari(ONE, part, load_arrays(ONE, d4rl(lengths=[52])), episodes=[0, 2])


def test_other_files_are_not_opened(tmp_path):
    next(write(tmp_path).glob("*_8_3.npz")).write_text("damaged")
    assert stored(ONE, load_episode_files(ONE, tmp_path, episodes=[1])) == [episode(1, 1)]


def test_a_generator_keeps_the_episodes_after_the_last_selected_one():
    source = (x for x in plain_episodes())
    options = {"final": "obs", "terminated": is_even}
    assert stored(ONE, load_episodes(ONE, source, episodes=[1], **options)) == [episode(1, 1)]
    assert stored(ONE, load_episodes(ONE, source, **options)) == everything()[2:]


def test_flat_arrays_are_counted_after_their_runs_are_settled():
    arrays = d4rl("next_observations")
    arrays["terminals"][13] = True  # Episode 2 then ends with two terminal rows.
    with pytest.warns(UserWarning, match="terminal_runs"):
        load_arrays(ONE, arrays, episodes=[0])
    state = load_arrays(ONE, arrays, terminal_runs="first", episodes=[3])
    assert stored(ONE, state) == [episode(3, 4, closing=False)]


def test_ctrl_c_is_heard_while_episodes_are_skipped():
    def source():
        signal.raise_signal(signal.SIGINT)
        yield from plain_episodes()[:2]
        pytest.fail("The source was read on.")

    with pytest.raises(KeyboardInterrupt):
        load_episodes(ONE, source(), final="obs", episodes=[3])


def test_any_collection_of_integers_will_do():
    on_device = jax.device_put(np.array([4, 1]))
    for numbers in ({4, 1}, range(4, 0, -3), np.array([4, 1], np.uint8), iter([4, 1]), on_device):
        with jax.transfer_guard("disallow"):
            assert list(Selection(numbers).pick("abcdef")) == [(1, "b"), (4, "e")]
    with pytest.raises(ValueError, match="has 999999999999, but the dataset has 1 episode,"):
        Selection(range(10**12)).numbers(1)


@pytest.mark.parametrize(
    ("numbers", "error", "message"),
    [
        (3, TypeError, r"such as range\(10\).*got 3"),
        (slice(3), TypeError, "got slice"),
        ("12", TypeError, "got '12'"),
        ([1.0], TypeError, "it has 1.0"),
        (np.zeros((1, 2), int), TypeError, r"it has \[0, 0\]"),
        (np.array([True, False]), TypeError, "flatnonzero"),
        ([], ValueError, "is empty"),
        (range(0), ValueError, "is empty"),
        ([2, -1], ValueError, "has -1, but episodes are counted from 0"),
        ([1, 2, 1], ValueError, "has 1 more than once"),
    ],
)
def test_bad_numbers(numbers, error, message):
    with pytest.raises(error, match=message):
        load_arrays(ONE, d4rl(), episodes=numbers)
