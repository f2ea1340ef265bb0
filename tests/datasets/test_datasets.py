"""Datasets in, and every stored row compared with what the files mean.

An observation holds `100 * episode + t`, the action taken there `t`, and its reward `t + 0.5`.
"""

import json
import shutil
import types
import weakref

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf import Buffer, Online, Slices, _display
from jaxbuf.datasets import _loader, _vault, load_dreamer, load_minari, load_vault

ROWS = Slices(1, cross_episodes=True)  # Every row is an item, closing rows too.
ONE = Buffer(60, view=ROWS, sampler=Online(None))
TWO = Buffer(60, streams=2, view=ROWS, sampler=Online(None))
STEPS = Buffer(60, sampler=Online(None))
LENGTHS = (3, 1, 11, 4)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that episodes straddle pieces and blocks."""
    monkeypatch.setattr(_loader, "_PIECE_STEPS", 4)
    monkeypatch.setattr(_vault, "PIECE_BYTES", 1)


def expected(episode, length, terminated, closing=True):
    rows = [(100 * episode + t, t, t + 0.5, "") for t in range(length)]
    rows[-1] = (*rows[-1][:3], "terminated" if terminated else "truncated")
    return rows + [(100 * episode + length, 0, 0.0, "final")] * closing


def everything(closing=True):
    return [expected(i, length, i % 2 == 0, closing) for i, length in enumerate(LENGTHS)]


def stored(buffer, state, read=lambda x: (x["obs"], x["action"], x["reward"])):
    """The episodes in a buffer, sorted, as `expected` spells them."""
    batch = jax.device_get(buffer.sample(state, jax.random.key(0), 64)[1])
    ends = np.select(
        [batch.terminated, batch.truncated, batch.final], ["terminated", "truncated", "final"], ""
    )
    columns = [x.reshape(64, -1)[:, 0].tolist() for x in (*read(batch.data), ends)]
    episodes = []
    for i in np.argsort(batch.index._stream, kind="stable"):
        if batch.mask[i].all():
            episodes += [[]] * bool(batch.first[i].all())
            episodes[-1].append(tuple(column[i] for column in columns))
    return sorted(episodes)


def episode(number, length, **changes):
    t = np.arange(length)
    fields = {
        "observations": 100.0 * number + np.arange(length + 1),
        "actions": t,
        "rewards": t + 0.5,
        "terminations": (t == length - 1) & (number % 2 == 0),
        "truncations": (t == length - 1) & (number == 1),  # Episode 3 ends with neither.
    }
    return types.SimpleNamespace(**fields | changes)


def episodes():
    return [episode(i, length) for i, length in enumerate(LENGTHS)]


@pytest.mark.parametrize("buffer", [ONE, TWO, STEPS])
def test_minari_episodes(buffer):
    assert stored(buffer, load_minari(buffer, iter(episodes()))) == everything(buffer != STEPS)


def test_transitions_on_disk_end_in_the_final_observation(tmp_path):
    view, disk = jaxbuf.Transitions(gamma=0.5), jaxbuf.Disk(tmp_path, device_steps=1)
    buffer = Buffer(600, streams=2, view=view, sampler=Online(None), storage=disk)
    state = load_minari(buffer, [episode(i, 70 + i) for i in range(6)])
    assert buffer.stats(state)["disk_rows"] > 0
    state, batch = buffer.sample(state, jax.random.key(0), 435)
    assert batch.mask.all() and buffer.num_items(state) == 0
    np.testing.assert_array_equal(batch.data.next["obs"], batch.data.first["obs"] + 1)
    ends = batch.data.next["obs"][batch.data.discount == 0]
    assert sorted(ends.tolist()) == [70, 272, 474]
    buffer.close(state)


def test_a_dataset_joins_no_open_episode():
    step = {"obs": 900.0, "action": 0, "reward": 0.5}
    state = ONE.add(ONE.init(step), step, terminated=False)
    found = stored(ONE, load_minari(ONE, episodes(), state))
    assert found == [*everything(), expected(9, 1, False, closing=False)]


def test_transform_gives_the_structure_and_drops_text():
    def transform(steps):
        return {"obs": steps["obs"]["x"], "action": steps["action"], "reward": steps["reward"]}

    data = episodes()
    for x in data:
        x.observations = {"x": x.observations, "mission": ["go"] * len(x.observations)}
    assert stored(ONE, load_minari(ONE, data, transform=transform)) == everything()
    with pytest.raises(TypeError, match="obs/mission"):
        load_minari(ONE, data)
    with pytest.raises(ValueError, match="leading time axis"):
        load_minari(ONE, data, transform=lambda steps: steps["reward"].sum())


def test_holds_few_episodes_and_writes_one_shape(monkeypatch):
    alive, most, shapes, extend = [], [], set(), Buffer.extend

    def record(self, state, steps, **flags):
        shapes.add(steps["obs"].shape)
        return extend(self, state, steps, **flags)

    def data():
        for i in range(100):
            new = episode(i, 5 + i % 7)
            alive.append(weakref.ref(new.observations))
            most.append(sum(x() is not None for x in alive))
            yield new

    monkeypatch.setattr(Buffer, "extend", record)
    state = load_minari(TWO, data(), overwrite=True)
    assert TWO.size(state) == 60 and len(shapes) == 1 and max(most) <= 8


def test_a_dataset_that_does_not_fit():
    assert ONE.size(load_minari(ONE, [episode(0, 29), episode(1, 29)])) == 60
    with pytest.raises(ValueError, match="does not fit: 31 rows must go to one stream"):
        load_minari(TWO, [episode(0, 30)])
    state = load_minari(ONE, episodes())
    before = int(ONE.size(state))
    with pytest.raises(ValueError, match="does not fit") as raised:
        load_minari(ONE, [episode(0, 9)] * 4, state)
    assert "is usable, and has gained" in raised.value.__notes__[0]
    assert before < ONE.size(state) <= 60


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([], ValueError, "has no steps"),
        ("door/human-v2", TypeError, "minari.load_dataset"),
        ([{"rewards": [1]}], TypeError, "without .observations"),
        ([episode(0, 3, observations=np.zeros(2))], ValueError, "damaged.*need 4 rows"),
        ([episode(0, 3, truncations=np.ones(3))], ValueError, "damaged.*ends after 1"),
        ([episode(0, 3), episode(1, 3, actions=np.ones(3))], TypeError, "'action' is float64"),
    ],
)
def test_bad_episodes(data, error, message):
    with pytest.raises(error, match=message):
        load_minari(ONE, data)


def test_progress(monkeypatch, capsys):
    monkeypatch.setattr(_display, "_QUIET_SECONDS", 0)
    load_minari(ONE, episodes(), progress=False)
    assert not capsys.readouterr().err
    load_minari(ONE, episodes())
    assert "Loading: 19 steps" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and the like.
def test_a_dataset_that_minari_recorded(tmp_path, monkeypatch):
    minari, gym = pytest.importorskip("minari"), pytest.importorskip("gymnasium")
    pytest.importorskip("h5py")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    class Counter(gym.Env):
        box = gym.spaces.Box(0, 1000, (2,))
        observation_space = gym.spaces.Dict(a=box, b=gym.spaces.Tuple([box, box]))
        action_space, episode = gym.spaces.Discrete(20), -1

        def observe(self):
            obs = np.full(2, 100 * self.episode + self.t, np.float32)
            return {"a": obs, "b": (obs, obs)}

        def reset(self, **options):
            self.episode, self.t = self.episode + 1, 0
            return self.observe(), {}

        def step(self, action):
            self.t += 1
            done, even = self.t == LENGTHS[self.episode], self.episode % 2 == 0
            return self.observe(), action + 0.5, done and even, done and not even, {}

    env = minari.DataCollector(Counter())
    for length in LENGTHS:
        env.reset()
        for t in range(length):
            env.step(t)
    env.create_dataset("counter-v0")
    dataset = minari.load_dataset("counter-v0")

    def read(data):
        return data["obs"]["b"][1], data["action"], data["reward"]

    assert stored(TWO, load_minari(TWO, dataset), read) == everything()
    short = dataset.filter_episodes(lambda x: len(x) < 4)
    assert stored(TWO, load_minari(TWO, short), read) == everything()[:2]
    with pytest.raises(ValueError, match="19 steps take 23 rows, and the buffer has 22 free"):
        load_minari(Buffer(22, view=ROWS), dataset)
    (file,) = (tmp_path / "counter-v0").rglob("*.hdf5")
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(ValueError, match="is damaged"):
        load_minari(TWO, dataset)


def arrival_rows(numbers):
    """Episodes as DreamerV3 and dm_env store them. Episode 3 never gets its `is_last`."""
    rows = []
    for i in numbers:
        for t in range(LENGTHS[i] + 1):
            last = t == LENGTHS[i]
            row = {"obs": 100.0 * i + t, "action": 0 if last else t, "reward": t and t - 0.5}
            flags = {"is_first": t == 0, "is_last": last and i != 3}
            rows.append(row | flags | {"is_terminal": last and i % 2 == 0})
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def write_chunks(folder, worker, rows, size=5):
    """Names sort against the chain's order, which only the successors tell."""
    rows = rows | {"stepid": np.zeros((len(rows["obs"]), 20), np.uint8)}
    for i, begin in enumerate(range(0, len(rows["obs"]), size)):
        chunk = {key: value[begin : begin + size] for key, value in rows.items()}
        uuids = f"{worker}{99 - i}-{worker}{98 - i}"
        np.savez_compressed(folder / f"20250101T000000F000000-{uuids}-{len(chunk['obs'])}", **chunk)


@pytest.fixture
def chunks(tmp_path):
    write_chunks(tmp_path, "a", arrival_rows([3, 0]))
    write_chunks(tmp_path, "b", arrival_rows([1, 2]))
    for stray in ("notes.txt", "my-eval-scores-1.npz", "._20250101T000000F000000-x-y-5.npz"):
        (tmp_path / stray).write_text("stray")
    return tmp_path


@pytest.mark.parametrize("buffer", [ONE, TWO, STEPS])
def test_dreamer_rewards_move_to_their_actions(chunks, buffer):
    assert stored(buffer, load_dreamer(buffer, chunks)) == everything(buffer != STEPS)


def test_dreamer_rows_can_be_kept(tmp_path):
    rows = arrival_rows([0, 3])
    write_chunks(tmp_path, "a", rows | {"dyn/deter": rows["obs"]})
    state = load_dreamer(ONE, tmp_path, keep_rows=True)
    first, second = stored(ONE, state, lambda x: (x["dyn/deter"], x["is_last"], x["reward"]))
    assert first == [(0, 0, 0, ""), (1, 0, 0.5, ""), (2, 0, 1.5, ""), (3, 1, 2.5, "terminated")]
    assert second[-1] == (304, False, 3.5, "truncated")


def test_a_lost_dreamer_chunk_joins_no_rows(tmp_path):
    write_chunks(tmp_path, "a", arrival_rows([2]))
    next(tmp_path.glob("*-a98-a97-*")).unlink()
    whole = expected(2, 11, True)
    before, after = stored(ONE, load_dreamer(ONE, tmp_path))
    assert [row[0] for row in before] == [200, 201, 202, 203, 204]
    assert [row[3] for row in before[-2:]] == ["truncated", "final"] and after == whole[10:]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A dataset was unpickled.",)


@pytest.mark.parametrize("fault", ["cut", "flipped", "short", "key", "pickle", "circle", "twice"])
def test_a_damaged_dreamer_chunk_is_named(chunks, fault):
    path = next(chunks.glob("*-b98-b97-5.npz"))
    with np.load(path) as archive:
        arrays, contents = dict(archive), bytearray(path.read_bytes())
    if fault == "cut":
        path.write_bytes(contents[:-40])
    elif fault == "flipped":
        contents[80] ^= 0xFF
        path.write_bytes(contents)
    elif fault in ("circle", "twice"):
        name = {"circle": "c1-c1", "twice": "b98-b99"}[fault]
        path = shutil.copy(path, path.with_name(path.name.replace("b98-b97", name)))
    else:
        change = {"short": {"obs": np.zeros(4)}, "key": {"more": np.zeros(5)}}
        np.savez(path, **arrays | change.get(fault, {"obs": np.array([Trap()] * 5)}))
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        load_dreamer(ONE, chunks)


def test_dreamer_refuses_before_it_consumes_the_state(chunks):
    state = load_dreamer(TWO, chunks)
    state = load_dreamer(TWO, chunks, state)
    with pytest.raises(ValueError, match="does not fit"):
        load_dreamer(TWO, chunks, state)
    assert TWO.size(state) == 46


@pytest.mark.parametrize("load", [load_dreamer, load_vault])
def test_a_folder_without_a_dataset(load, tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=path.name):
            load(ONE, path)


def write_vault(folder, timelines):
    """Flashbax's own writer, from a ring that wraps between its writes."""
    fbx, module = pytest.importorskip("flashbax"), pytest.importorskip("flashbax.vault")
    rows, length = jax.tree.leaves(timelines)[0].shape[:2]
    ring = fbx.make_trajectory_buffer(rows, 1, 1, 1, 1, max_length_time_axis=8)
    state = ring.init(jax.tree.map(lambda x: x[0, 0], timelines))
    vault, add = module.Vault("v", state.experience, str(folder), "0"), jax.jit(ring.add)
    for t in range(length):
        state = add(state, jax.tree.map(lambda x, t=t: x[:, t : t + 1], timelines))
        if t % 7 == 6 or t == length - 1:
            vault.write(state)
    (folder / "v/0/notes.txt").write_text("stray")
    return folder / "v/0"


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    """Two timelines of two agents, with og-marl's float flags. Each ends in an open episode."""

    def timeline(offset):
        rows = [row for episode in everything(closing=False) for row in episode]
        obs, action, reward, end = map(np.array, zip(*rows, strict=True))
        dead, cut = end == "terminated", (end == "truncated") & (obs < 300)
        return {
            "obs": {"agents": np.stack([obs + offset] * 2, -1).astype(np.float32)},
            "action": action.astype(np.int32),
            "reward": reward.astype(np.float32),
            "terminals": np.stack([dead, dead | (obs % 2 == 0)], -1).astype(np.float32),
            "infos": {"cut": cut, "unused": np.zeros_like(cut)},
        }

    timelines = jax.tree.map(lambda *x: np.stack(x), timeline(0), timeline(400))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return write_vault(tmp_path_factory.mktemp("vault"), timelines)


def agents(data):
    return data["obs"]["agents"], data["action"], data["reward"]


@pytest.mark.parametrize(
    ("buffer", "cut"), [(TWO, ("infos", "cut")), (ONE, lambda steps: steps["infos"]["cut"])]
)
def test_a_vault_of_several_agents(vault, buffer, cut):
    state = load_vault(buffer, vault, terminated="terminals", truncated=cut)
    lengths = enumerate(LENGTHS * 2)
    assert stored(buffer, state, agents) == [expected(i, n, i % 2 == 0, False) for i, n in lengths]


def test_a_vault_without_flags_is_one_episode_per_timeline(vault):
    assert list(map(len, stored(TWO, load_vault(TWO, vault), agents))) == [19, 19]
    with pytest.raises(ValueError, match=r"name the flags.*infos/cut"):
        load_vault(Buffer(60, view=Slices(2)), vault)
    pairs = Buffer(60, view=Slices(2))
    assert pairs.num_items(load_vault(pairs, vault, terminated=False)) == 2 * 18
    with pytest.raises(ValueError, match="names 'done', which the Vault does not have"):
        load_vault(TWO, vault, terminated="done")
    with pytest.raises(ValueError, match="must give bools"):
        load_vault(TWO, vault, terminated="reward")
    with pytest.raises(FileNotFoundError, match=f"Did you mean {vault}"):
        load_vault(TWO, vault.parent)


def test_a_vault_of_time_steps_is_converted(tmp_path, lenient):
    path = write_vault(tmp_path, jax.tree.map(lambda x: x[None], arrival_rows(range(4))))
    state = load_vault(
        ONE,
        path,
        terminated="is_terminal",
        truncated="is_last",
        arrival_reward="reward",
        transform=lambda steps: {key: steps[key] for key in ("obs", "action", "reward")},
    )
    assert stored(ONE, state) == everything()


@pytest.mark.parametrize("fault", ["metadata", "manifest", "data", "cut", "index", "version"])
def test_a_damaged_vault(vault, tmp_path, fault, monkeypatch):
    monkeypatch.undo()
    path = shutil.copytree(vault, tmp_path / "copy")
    if fault == "metadata":
        (path / "metadata.json").write_text("{")
    elif fault == "version":
        (path / "metadata.json").write_text(json.dumps({"version": 2.0}))
    elif fault == "manifest":
        (path / "manifest.ocdbt").unlink()
    elif fault == "data":
        shutil.rmtree(path / "d")
    elif fault == "cut":
        for file in (path / "d").iterdir():
            file.write_bytes(file.read_bytes()[:-9])
    else:  # It claims rows that were never written.
        from flashbax.vault import Vault

        Vault("", rel_dir=str(tmp_path), vault_uid="copy")._vault_index_ds.write(10**6).result()
    with pytest.raises(ValueError, match="of version 2" if fault == "version" else "is damaged"):
        load_vault(TWO, path, terminated="terminals")


def test_a_transform_may_work_in_place():
    def double(steps):
        steps["reward"] *= 2
        return steps

    given = episode(0, 3)
    rows = stored(STEPS, load_minari(STEPS, [given], transform=double))
    assert [row[2] for row in rows[0]] == [1, 3, 5]
    assert given.rewards.tolist() == [0.5, 1.5, 2.5]


def test_a_dtype_that_fits_only_at_first_is_refused_before_the_state_is_consumed():
    state = STEPS.init({"obs": 0.0, "action": 0, "reward": 0})
    with pytest.raises(TypeError, match="'reward' is float64"):
        load_minari(STEPS, [episode(0, 11, rewards=np.r_[np.zeros(10), 0.5])], state)
    assert STEPS.size(state) == 0
