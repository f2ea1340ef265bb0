"""The Atari example, on real games: its batches are what was played, and it resumes."""

import dataclasses
import importlib
import itertools
import signal
import sys

import jax
import numpy as np
import pytest

import jaxbuf
from tests.support import ROOT

pytest.importorskip("ale_py")
pytest.importorskip("gymnasium")
pytest.importorskip("optax")

ENVS = 2


@pytest.fixture
def atari(monkeypatch, lenient):
    """The example, small. A random game of Breakout takes about as long as this time limit."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = importlib.import_module("atari")
    small = {"ENVS": ENVS, "CAPACITY": 2048, "DEVICE_STEPS": 32, "MAX_FRAMES": 720}
    for name, value in (small | {"BATCH": 4, "ROUND": 20, "WARM_UP": 8}).items():
        monkeypatch.setattr(module, name, value)
    handler = signal.getsignal(signal.SIGINT)
    yield module
    signal.signal(signal.SIGINT, handler)


def test_every_stack_is_the_one_that_the_policy_saw(atari, tmp_path):
    buffer = dataclasses.replace(atari.make_buffer(tmp_path), sampler=jaxbuf.WithoutReplacement())
    state = buffer.init(atari.EXAMPLE | {"time": 0, "env": 0})
    games, random = atari.Games("breakout", seed=0), np.random.default_rng(0)
    seen, lives, played = [games.stacks.copy()], [games.lives.copy()], []
    for time in range(900):
        step, keywords, _ = games.step(random.integers(games.actions, size=ENVS))
        step |= {"time": np.full(ENVS, time), "env": np.arange(ENVS)}
        state = buffer.add(state, step, **keywords)
        seen.append(games.stacks.copy())
        lives.append(games.lives.copy())
        played.append((step["reward"], keywords["terminated"], keywords["truncated"]))
    seen, lost = np.array(seen), np.diff(lives, axis=0) < 0
    reward, terminated, truncated = map(np.array, zip(*played, strict=True))
    over = terminated | truncated
    assert terminated.any() and (truncated & ~terminated).any() and (lost & ~over).sum() > 20
    stats = buffer.stats(state)
    assert stats["disk_rows"] > 1700
    assert stats["stored_bytes"] < int(stats["disk_rows"]) * 84 * 84 / 5

    def expected(time, env, n):
        total, discount = 0.0, 1.0
        for t in range(time, time + n):
            total += discount * reward[t, env]
            discount *= 0.0 if lost[t, env] or terminated[t, env] else atari.GAMMA
            if over[t, env]:
                break
        return t + 1 - time, total, discount

    for n in (1, atari.N_LAST, atari.N_FIRST):
        visited = np.zeros_like(over)
        for i in itertools.count():
            state, batch = buffer.sample(state, jax.random.key(i), 256, n=n)
            data = jax.tree.map(lambda x, mask=batch.mask: np.asarray(x)[mask], batch.data)
            time, env = data.first["time"], data.first["env"]
            wanted = np.array([expected(*x, n) for x in zip(time, env, strict=True)]).T
            np.testing.assert_allclose([data.steps, data.reward, data.discount], wanted, rtol=1e-5)
            assert np.array_equal(data.first["obs"], seen[time, env])
            assert np.array_equal(data.next["obs"], seen[time + data.steps, env])
            visited[time, env] = True
            if batch.epoch_end.any():
                break
        # Every step starts an item, but for the calls that only reset, and the newest.
        assert np.array_equal(visited[1 : -atari.N_FIRST], ~over[: -atari.N_FIRST - 1])
    buffer.close(state)


@pytest.mark.full
@pytest.mark.optimized
def test_it_stops_and_resumes(atari, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["atari.py", "--rounds", "3", "--out", str(tmp_path)])
    step, seen, traces = atari.Games.step, [], []
    annealed_n = atari.annealed_n

    def interrupted(games, action):
        seen.append(games.stacks.copy())
        if len(seen) == 30:
            signal.raise_signal(signal.SIGINT)
        return step(games, action)

    monkeypatch.setattr(atari.Games, "step", interrupted)
    monkeypatch.setattr(atari, "annealed_n", lambda x: traces.append(x) or annealed_n(x))
    with pytest.raises(SystemExit, match="130"):
        atari.main()
    assert "Stopped after round 2" in capsys.readouterr().out
    assert len(traces) == 1, "annealing n compiled again"
    atari.main()
    assert "Resuming after round 2 of 3" in capsys.readouterr().out
    atari.main()
    assert "already finished" in capsys.readouterr().out and len(seen) == 60

    # The last checkpoint has both runs' stacks, and none that joins them.
    buffer = atari.make_buffer(tmp_path / "replay")
    state = jaxbuf.restore(tmp_path / "checkpoints" / "3" / "replay", buffer)
    stats = buffer.stats(state)
    assert stats["size"] == 60 * ENVS and stats["disk_rows"] and stats["max_priority"] > 1
    state, batch = buffer.sample(state, jax.random.key(0), 1024, n=1)
    pairs = {
        seen[t][env].tobytes() + seen[t + 1][env].tobytes()
        for t in (*range(39), *range(40, 59))
        for env in range(ENVS)
    }
    first, following = np.asarray(batch.data.first["obs"]), np.asarray(batch.data.next["obs"])
    assert {a.tobytes() + b.tobytes() for a, b in zip(first, following, strict=True)} <= pairs
    buffer.close(state)


def test_n_falls_from_the_first_to_the_last(atari):
    n = np.asarray(atari.annealed_n(np.linspace(0, 1, 200)))
    assert (np.diff(n) <= 0).all() and set(n) == {*range(atari.N_LAST, atari.N_FIRST + 1)}


def test_returns_are_shared_between_their_nearest_atoms(atari):
    returns, chances = np.array([[0.1, 50.0]]), np.array([[0.8, 0.2]])
    wanted = np.zeros((1, 51))
    wanted[0, [25, 26, 50]] = 0.6, 0.2, 0.2  # The atoms 0, 0.4 and 10.
    projected = atari.rainbow_agent.project(jax.numpy.asarray(returns), chances)
    np.testing.assert_allclose(projected, wanted, atol=1e-5)
