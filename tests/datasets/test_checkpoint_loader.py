"""`load_checkpoint`. Steps are numbered as in `rows`, so each item shows whether it is true."""

import dataclasses
import itertools
import re
import shutil
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbuf
from jaxbuf import Buffer, Episodes, Prioritized, Slices, Steps, Transitions
from jaxbuf.datasets import _loader, load_checkpoint
from tests.checkpoint.stored import write as kept
from tests.datasets.rows import stored
from tests.support import ROOT, numbered
from tests.support.devices import mesh_of

STACK, PIECE = {"obs": 3}, 4
PLAIN = Buffer(48, streams=2, view=Transitions(1, gamma=0.5), sampler=Prioritized(0.5))
LARGER = Buffer(90, streams=3, view=Transitions(2, gamma=0.5), sampler=Prioritized(1.0, eps=0))
SPLIT = NamedSharding(mesh_of(), P("data"))


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(_loader, "_PIECE_STEPS", PIECE)


def step(obs):
    obs = np.asarray(obs, np.int32)
    return {"obs": obs, "action": obs % 100 + 1, "reward": (obs % 100 + 0.5).astype(np.float32)}


def priority(obs):
    return (1 + np.asarray(obs) % 7 / 2).astype(np.float32)


def play(buffer, seed, pieces, state=None, first=1, ending=0.2, closing=0.7):
    """Adds random episodes, numbered from `first`. Only some of them get a closing row."""
    rng, streams = np.random.default_rng(seed), buffer.streams or 1
    state = buffer.init(step(0)) if state is None else state
    numbers = itertools.count(100 * first, 100)
    now = [next(numbers) for _ in range(streams)]
    for _ in range(pieces):
        mask = rng.random((PIECE, streams)) < 0.85
        ends = mask & (rng.random(mask.shape) < ending)
        obs = np.zeros(mask.shape, np.int32)
        for time, stream in zip(*np.nonzero(mask), strict=True):
            obs[time, stream] = now[stream]
            now[stream] = next(numbers) if ends[time, stream] else now[stream] + 1
        dead = obs // 100 % 2 == 0
        given = {"steps": step(obs), "mask": mask, "priority": priority(obs)}
        given |= {"terminated": ends & dead, "truncated": ends & ~dead}
        if rng.random() < closing and not isinstance(buffer.view, Steps):
            given["final"] = {"obs": obs + 1}
        given = given if buffer.streams else jax.tree.map(lambda x: x[:, 0], given)
        state = buffer.extend(state, **given)
    return state


def save(path, buffer, state):
    """Saves and closes a state, and returns its episodes."""
    episodes = stored(buffer, state)
    jaxbuf.save(path, buffer, state)
    buffer.close(state)
    return episodes


def ended(episodes, buffer):
    """Saved episodes as they must arrive if none is cut."""
    result = []
    for episode in episodes:
        rows = [x for x in episode if x[3] != "final"]
        if rows:
            rows[-1] = (*rows[-1][:3], rows[-1][3] or "truncated")
            result.append(rows + episode[len(rows) :] * (not isinstance(buffer.view, Steps)))
    return sorted(result)


def steps_of(episodes):
    return sorted(row[0] for episode in episodes for row in episode if row[3] != "final")


def assert_parts(found, episodes):
    """Each found episode is a part of one of `episodes`, and truncated where that goes on."""
    by_number = {x[0][0] // 100: x for x in episodes}
    for part in found:
        whole = by_number[part[0][0] // 100]
        begin = part[0][0] - whole[0][0]
        expected = whole[begin : begin + len(part)]
        expected[-1] = (*expected[-1][:3], expected[-1][3] or "truncated")
        assert begin >= 0 and part == expected
        assert [x[3] for x in whole[begin + len(part) :]] != ["final"], "a closing row is lost"
    assert len(set(steps_of(found))) == len(steps_of(found))


def items_of(view, episodes):
    """The observations of every item that a view has in some episodes, by its first one."""
    items = {}
    for episode in episodes:
        obs, ends = [x[0] for x in episode], [x[3] for x in episode]
        steps, headless = len(obs) - ends.count("final"), obs[0] % 100 > 0
        for t in range(2 * (headless and bool(view.stack)), steps):
            if isinstance(view, Steps):
                items[obs[t]] = [obs[t]]
            elif isinstance(view, Episodes):
                if obs[t] % 100 == 0 and ends[-1]:
                    items[obs[t]] = obs[: view.max_length]
            elif isinstance(view, Slices):
                if t + view.length <= len(obs) or (view.pad and ends[-1]):
                    items[obs[t]] = obs[t : t + view.length]
            elif t + (1 if ends[-1] else view.n) < len(obs) or ends[t] == "terminated":
                items[obs[t]] = [obs[t], obs[min(t + view.n, len(obs) - 1)]]
    return items


def assert_frames(frames, mask):
    """Stacks hold the frames that were really seen. Returns the newest of each."""
    newest = frames[..., -1:]
    true = np.maximum(newest - [2, 1, 0], newest // 100 * 100)
    np.testing.assert_array_equal(frames[mask], true[mask])
    return newest[..., 0]


def unpacked(buffer, batch):
    """The observations of a batch's items, and their chances. Stacked frames are checked."""
    if isinstance(buffer.view, Transitions):
        obs = np.stack([batch.data.first["obs"], batch.data.next["obs"]], 1)
        mask = np.stack([batch.mask] * 2, 1)
    else:
        obs, mask = batch.data["obs"], batch.mask
        obs, mask = (obs, mask) if mask.ndim == 2 else (obs[:, None], mask[:, None])
    if buffer.view.stack:
        obs = assert_frames(obs, mask)
    _, rows = np.unique(np.column_stack([obs, mask]), axis=0, return_index=True)
    rows = [i for i in rows if mask[i, 0]]
    items = {int(obs[i, 0]): obs[i][mask[i]].tolist() for i in rows}
    assert len(items) == len(rows)
    return items, {int(obs[i, 0]): float(batch.probability[i]) for i in rows}


def assert_items(buffer, state):
    """The buffer samples exactly the items of its episodes. Returns the state and their chances."""
    expected = items_of(buffer.view, stored(buffer, state))
    assert buffer.num_items(state) == len(expected)
    state, batch = buffer.sample(state, numbered.key(), 4096)
    items, chances = unpacked(buffer, jax.device_get(batch))
    assert items == expected
    return state, chances


def left_out(caplog):
    counts = re.findall(r"Leaving out (\d+)", caplog.text)
    caplog.clear()
    return sum(map(int, counts))


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    """Returns the path and episodes of a random checkpoint: short or wrapped, by its seed."""
    folder, made = tmp_path_factory.mktemp("histories"), {}

    def history(seed):
        if seed not in made:
            pieces, ending = (11, 3, 14, 5)[seed % 4], (0.2, 0.5, 0.04)[seed % 3]
            made[seed] = save(folder / str(seed), PLAIN, play(PLAIN, seed, pieces, ending=ending))
        return folder / str(seed), made[seed]

    return history


def check_load(buffer, path, episodes, seed, caplog):
    """Loads into a new or a used state, and checks all that must hold whatever the placing."""
    state = play(buffer, seed, 1 + seed % 3, first=500) if seed // 2 % 2 else None
    before = [] if state is None else stored(buffer, state)
    wanted, free = ended(episodes, buffer), buffer.capacity - sum(map(len, before))
    rows, overwrite = sum(map(len, wanted)), False
    needs_beginnings = buffer.view.stack or isinstance(buffer.view, Episodes)
    try:
        state = load_checkpoint(buffer, path, state)
        assert rows <= free
    except ValueError as error:
        assert "does not fit" in str(error)
        # A stream may be left with one row, or be too short for an episode that must stay whole.
        assert rows > free - (buffer.streams or 1) or needs_beginnings
        assert state is None or stored(buffer, state) == before
        state, overwrite = load_checkpoint(buffer, path, state, overwrite=True), True
    found, lost = stored(buffer, state), left_out(caplog)
    old, new = ([x for x in found if (x[0][0] >= 50_000) == y] for y in (True, False))
    assert_parts(new, wanted)
    assert_parts([x for x in old if x[0][3] != "final"], ended(before, buffer))
    if not overwrite:
        assert old == ended(before, buffer)
        assert len(steps_of(new)) + lost == len(steps_of(wanted))
    if not needs_beginnings:
        assert not lost
        assert sum(map(len, new)) > min(rows, buffer.capacity) - 2 * (buffer.streams or 1)
    state, chances = assert_items(buffer, state)
    if isinstance(buffer.sampler, Prioritized) and buffer.sharding is None:
        expected = priority(list(chances))
        np.testing.assert_allclose(list(chances.values()), expected / expected.sum(), 1e-4)
    return state


TARGETS = {
    "larger": LARGER,
    "stacked": Buffer(60, streams=2, view=Steps(stack=STACK)),
    "episodes": Buffer(45, streams=3, view=Episodes(9)),
    "small": Buffer(30, view=Transitions(1, gamma=0.5, stack=STACK)),
    "same": dataclasses.replace(PLAIN, sampler=LARGER.sampler),
    "steps": Buffer(40, streams=4, sampler=Prioritized(1.0, eps=0)),
    "slices": Buffer(50, streams=5, view=Slices(3), sampler=jaxbuf.WithoutReplacement()),
    "padded": Buffer(64, streams=4, view=Slices(3, pad=True, stack=STACK), donate=False),
    "by_episode": Buffer(60, view=Slices(2), sampler=jaxbuf.Uniform(over="episodes")),
    "online": Buffer(60, streams=2, view=Slices(2, stack=STACK), sampler=jaxbuf.Online()),
    "stacked_episodes": Buffer(70, view=Episodes(9, stack=STACK)),
    "host": dataclasses.replace(LARGER, storage=jaxbuf.Host(device_steps=24)),
    "sharded": dataclasses.replace(LARGER, capacity=80, streams=4, sharding=SPLIT),
}


@pytest.mark.parametrize(
    ("name", "seeds"), [*((x, 8) for x in list(TARGETS)[:3]), *(full(x, 48) for x in TARGETS)]
)
@pytest.mark.quick_cases("episodes-8", "stacked-8")
def test_random_checkpoints_give_true_items(name, seeds, histories, caplog, tmp_path):
    buffer = TARGETS[name]
    for seed in range(seeds):
        state = check_load(buffer, *histories(seed), seed, caplog)
        if seeds > 8:  # The result passes the checks of a restore.
            jaxbuf.save(tmp_path / str(seed), buffer, state)
            buffer.close(state)
            state, _ = assert_items(buffer, jaxbuf.restore(tmp_path / str(seed), buffer))
        for more in range(3):  # Training goes on, over the loaded rows.
            state = play(buffer, seed + more, 2, buffer.truncate(state), 600 + 50 * more)
            state, _ = assert_items(buffer, state)
        buffer.close(state)


@pytest.mark.parametrize("kind", ["disk", full("host"), full("sharded"), full("steps")])
def test_every_source(kind, tmp_path):
    options = {"device_steps": 16, "compress": "obs", "writable": "reward"}
    changes = {
        "disk": {"storage": jaxbuf.Disk(tmp_path / "run", **options)},
        "host": {"storage": jaxbuf.Host(**options)},
        "sharded": {"sharding": SPLIT, "storage": jaxbuf.Disk(tmp_path / "run", **options)},
        "steps": {"view": Steps(), "streams": None},
    }
    source = dataclasses.replace(PLAIN, **changes[kind])
    state = play(source, 0, 15, closing=1)
    state = source.relabel(state, lambda x: {"reward": -x["reward"]})
    episodes = save(tmp_path / "saved", source, state)
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    state = load_checkpoint(LARGER, tmp_path / "saved")
    assert stored(LARGER, state) == ended(episodes, LARGER)
    _, chances = assert_items(LARGER, state)
    expected = priority(list(chances))
    np.testing.assert_allclose(list(chances.values()), expected / expected.sum(), 1e-4)


@pytest.mark.parametrize("kind", kept.KINDS)
def test_format_1(kind):
    def convert(rows):
        assert (rows["obs"][:, 0].astype(int) == rows["name"] % 100).all()
        return step(rows["name"]) | {"reward": rows["reward"]}

    path = ROOT / "tests/checkpoint/stored/format-1" / kind
    state = load_checkpoint(LARGER, path, transform=convert)
    closed, expected = kind == "device", []
    for base, (begin, end, flag) in itertools.product(
        (100, 200), [(3 + 2 * closed, 7, "terminated"), (8, 11, "truncated"), (12, 14, "truncated")]
    ):
        rows = [(x, x / 4, flag * (x == base + end)) for x in range(base + begin, base + end + 1)]
        expected.append(rows + [(1000 + base + end, 0, "final")] * (closed and end < 14))
    assert stored(LARGER, state, lambda x: (x["obs"], x["reward"])) == expected
    chances = unpacked(LARGER, jax.device_get(LARGER.sample(state, numbered.key(), 4096)[1]))[1]
    assert chances[208] / chances[108] == pytest.approx(208 / 108 if closed else 1, 1e-4)


def test_streams_stay_as_they_are_if_they_can(histories):
    path, episodes = histories(0)
    state, restored = load_checkpoint(PLAIN, path), jaxbuf.restore(path, PLAIN)
    assert stored(PLAIN, state) == ended(episodes, PLAIN)
    for ours, theirs in zip(PLAIN.iter_rows(state), PLAIN.iter_rows(restored), strict=True):
        for field in (lambda x: x.data["obs"], lambda x: x.first):
            assert field(ours)[~ours.final].tolist() == field(theirs)[~theirs.final].tolist()


def test_two_checkpoints_merge(histories, tmp_path):
    path, episodes = histories(1)
    others = save(tmp_path / "other", PLAIN, play(PLAIN, 1, 3, first=500))
    state = load_checkpoint(LARGER, tmp_path / "other", load_checkpoint(LARGER, path))
    assert stored(LARGER, state) == ended(episodes + others, LARGER)


def test_the_highest_priority_outlives_its_step(tmp_path):
    state, batch = PLAIN.sample(play(PLAIN, 0, 2), numbered.key(), 4096)
    state = PLAIN.update_priorities(state, batch.index, np.full(4096, 50, np.float32))
    save(tmp_path / "saved", PLAIN, play(PLAIN, 0, 12, PLAIN.truncate(state), first=100))
    assert LARGER.stats(load_checkpoint(LARGER, tmp_path / "saved"))["max_priority"] == 50


def test_steps_that_started_no_item_get_the_highest_priority(tmp_path):
    """As after `restore` and `truncate`, which make starts of an open episode's newest steps."""
    steps, flags = step(np.arange(PIECE)[:, None] + [100, 200, 300]), np.zeros((PIECE, 3), bool)
    state = LARGER.extend(LARGER.init(step(0)), steps, terminated=flags)
    state = LARGER.update_priorities(state, LARGER.index(state, 0, 0), 9.0)
    jaxbuf.save(tmp_path / "saved", LARGER, state)
    _, chances = assert_items(LARGER, load_checkpoint(LARGER, tmp_path / "saved"))
    assert chances == pytest.approx(assert_items(LARGER, LARGER.truncate(state))[1])
    assert chances[100] == pytest.approx(chances[202]) == pytest.approx(9 * chances[200])


def test_a_stack_never_begins_where_an_episode_was_cut(tmp_path, caplog):
    state, flags = PLAIN.init(step(0)), np.zeros((PIECE, 2), bool)
    for begin in range(100, 120, PIECE):
        steps = step(np.arange(begin, begin + PIECE)[:, None] + [0, 0])
        state = PLAIN.extend(state, steps, terminated=flags, mask=flags | [True, False])
    jaxbuf.save(tmp_path / "saved", PLAIN, state)
    buffer = TARGETS["stacked"]
    state = play(buffer, 0, 4, first=500)
    sizes = buffer.size(state, per_stream=True)
    assert sizes.min() > 10 and sizes.sum() <= 40  # The 20 steps fit, but in neither stream.
    with pytest.raises(ValueError, match="20 rows must go to one stream"):
        load_checkpoint(buffer, tmp_path / "saved", state)
    state = load_checkpoint(buffer, tmp_path / "saved", state, overwrite=True)
    assert steps_of(stored(buffer, state))[:20] == list(range(100, 120)) and not left_out(caplog)
    assert_items(buffer, state)


def test_overwrite_keeps_the_newest_rows_of_each_stream(histories):
    buffer, (path, _) = TARGETS["small"], histories(0)
    with pytest.raises(ValueError, match=r"does not fit.*30 free.*overwrite=True"):
        load_checkpoint(buffer, path)
    newest = [
        obs
        for rows in PLAIN.iter_rows(jaxbuf.restore(path, PLAIN))
        for obs in rows.data["obs"][-15:][~rows.final[-15:]].tolist()
    ]
    state = play(buffer, 0, 2, first=500)
    found = stored(buffer, load_checkpoint(buffer, path, state, overwrite=True))
    # One ring has room for one episode without its beginning.
    assert set(steps_of(found)) <= set(newest)
    assert {x for x in newest if x // 100 * 100 in newest} <= set(steps_of(found))


@pytest.mark.full
def test_steps_without_flags_spread_over_the_streams(tmp_path):
    source, buffer = Buffer(32), TARGETS["steps"]
    save(tmp_path / "saved", source, source.extend(source.init(step(0)), step(np.arange(50))))
    state = load_checkpoint(buffer, tmp_path / "saved")
    assert buffer.size(state, per_stream=True).tolist() == [8] * 4
    assert steps_of(stored(buffer, state)) == list(range(18, 50))


def test_an_empty_checkpoint_gives_an_empty_state(tmp_path):
    save(tmp_path / "saved", PLAIN, PLAIN.init(step(0)))
    state = load_checkpoint(LARGER, tmp_path / "saved")
    assert LARGER.size(state) == 0
    assert stored(LARGER, play(LARGER, 0, 1, state)) == stored(LARGER, play(LARGER, 0, 1))


def test_open_episodes_end_even_if_no_step_is_loaded(tmp_path):
    save(tmp_path / "saved", PLAIN, PLAIN.init(step(0)))
    state = play(LARGER, 0, 1, ending=0)
    before = stored(LARGER, state)
    state = load_checkpoint(LARGER, tmp_path / "saved", state)
    assert stored(LARGER, state) == ended(before, LARGER) != before


@pytest.mark.full
@pytest.mark.parametrize(
    "view",
    [
        Slices(3, cross_episodes=True),
        Slices(3, stride=2, cross_episodes=True, stack=STACK),
        Slices(3, stride=2, pad=True),
        Slices(4, stride=3, pad=False, stack=STACK),
    ],
    ids=str,
)
def test_strided_and_crossing_slices_mark_every_break(view, histories, tmp_path):
    buffer = Buffer(90, streams=3, view=view, sampler=jaxbuf.Uniform(over="episodes"))
    for seed in range(16):
        state = play(buffer, seed, 1, first=500) if seed % 8 > 3 else None
        jaxbuf.save(
            tmp_path / str(seed), buffer, load_checkpoint(buffer, histories(seed)[0], state)
        )
        state = jaxbuf.restore(tmp_path / str(seed), buffer)
        count = buffer.num_items(state)
        batch = jax.device_get(buffer.sample(state, numbered.key(), 4096)[1])
        obs, mask = batch.data["obs"], batch.mask
        if view.stack:
            obs = assert_frames(obs, mask)
        follows = np.diff(obs) == 1
        assert (follows | (batch.first[:, 1:] & view.cross_episodes) | ~mask[:, 1:]).all()
        assert len(np.unique(jax.tree.leaves(batch.index), axis=1).T) == count > 0


class Own(NamedTuple):
    seed: Any
    obs: Any


@pytest.mark.full
def test_own_classes_and_keys(tmp_path):
    buffer, keys = Buffer(8), jax.random.split(jax.random.key(0), 5)
    example, steps = Own(keys[0], np.int32(0)), Own(keys, np.arange(5, dtype=np.int32))
    jaxbuf.save(tmp_path / "saved", buffer, buffer.extend(buffer.init(example), steps))
    for options in ({}, {"example": example}, {"state": buffer.init(example)}):
        (rows,) = buffer.iter_rows(load_checkpoint(buffer, tmp_path / "saved", **options))
        assert isinstance(rows.data, Own if options else dict)
        data = rows.data if options else Own(**rows.data)
        assert (data.seed == keys).all() and data.obs.tolist() == list(range(5))


def test_a_damaged_file_leaves_the_state_untouched(histories, tmp_path):
    path = shutil.copytree(histories(0)[0], tmp_path / "saved")
    state = play(LARGER, 0, 2, first=500)
    before, files = stored(LARGER, state), sorted(path.rglob("*.npy"))
    assert len(files) >= 5
    for file in files:
        good = file.read_bytes()
        for bad in (good[:-1], good[:-1] + bytes([good[-1] ^ 1])):
            file.write_bytes(bad)
            with pytest.raises(ValueError, match=file.name):
                load_checkpoint(LARGER, path, state)
        file.write_bytes(good)
    assert stored(LARGER, state) == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"example": {"obs": 0}}, ValueError, "`example` has the leaves obs, but"),
        ({"transform": lambda x: {"obs": x["obs"]}}, (TypeError, ValueError), "action"),
        ({"transform": lambda x: x | {"obs": x["reward"]}}, (TypeError, ValueError), "obs"),
        ({"transform": 3}, TypeError, "must be a function"),
    ],
)
def test_bad_input_leaves_the_state_untouched(options, error, message, histories):
    state = play(LARGER, 0, 2, first=500)
    before = stored(LARGER, state)
    with pytest.raises(error, match=message):
        load_checkpoint(LARGER, histories(0)[0], state, **options)
    assert stored(LARGER, state) == before
