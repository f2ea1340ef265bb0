"""A loop that adds and samples in the same way gets one program for both, with the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf import Buffer, ReplayBuffer
from jaxbuf._stateful import live
from tests.support.disk_rig import assert_same

PAIRS = jaxbuf.Transitions(2, gamma=0.5)
HOST = jaxbuf.Host(device_steps=16)


def step(time, streams=2):
    number = np.arange(streams) + 10 * time if streams else np.int64(10 * time)
    return {
        "flag": number % 3 == 0,
        "half": np.asarray(number, jnp.bfloat16),
        "nibble": np.asarray(number % 7, jnp.int4),
        "none": np.zeros((*np.shape(number), 0), np.float32),
        "obs": np.asarray(number, np.uint8)[..., None] + np.arange(3, dtype=np.uint8),
        "phase": np.asarray(number + 1j, np.complex64),
        "reward": number / 4,
    }


def one_step(replay, time):
    ends = np.array([time % 5 == 4, False])
    replay.add(step(time), terminated=ends, final={"obs": step(-time)["obs"]})


def three_steps(replay, time):
    for i in range(3):
        replay.add(step(3 * time + i), mask=np.array([True, i != 1]), priority=np.full(2, time + 1))


def by_stream(replay, time):
    for stream in (0, 1, 1)[time % 2 :]:
        replay.add(step(time + stream, streams=0), stream=stream, truncated=time % 7 == 6)


CASES = {
    "one_step": (one_step, Buffer(32, streams=2, view=PAIRS)),
    "three_steps": (three_steps, Buffer(32, streams=2, sampler=jaxbuf.Prioritized())),
    "by_stream": (by_stream, Buffer(32, streams=2, sampler=jaxbuf.WithoutReplacement())),
    "host": (one_step, Buffer(64, streams=2, view=PAIRS, storage=HOST)),
    "queue": (one_step, Buffer(32, streams=2, view=PAIRS, sampler=jaxbuf.Online())),
    "kept": (by_stream, Buffer(32, streams=2, donate=False)),
}


def loop(name, turns_before_fusing, monkeypatch):
    """The batches of a loop, its buffer's last statistics, and how many turns were fused."""
    add, buffer = CASES[name]
    fused, run_fused = [], live.LiveState._run_fused
    with monkeypatch.context() as patch:
        patch.setattr(live, "_TURNS_BEFORE_FUSING", turns_before_fusing)
        patch.setattr(live.LiveState, "_run_fused", lambda *x: fused.append(1) or run_fused(*x))
        with ReplayBuffer(buffer, step(0, streams=0), batch_size=3) as replay:
            for time in range(10):
                add(replay, time)
            batches = []
            for time in range(10, 70):
                add(replay, time)
                batches.append(jax.device_get(replay.sample()))
            return batches, jax.device_get(replay.stats()), len(fused)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_cases("one_step", "by_stream", "host")
def test_fused_turns_give_the_same_batches(name, monkeypatch):
    *expected, none = loop(name, 10**9, monkeypatch)
    *found, many = loop(name, 2, monkeypatch)
    assert none == 0 and many >= 10
    assert_same(found, expected)


def warmed_up(monkeypatch, view=PAIRS, transform=None):
    """A buffer that would fuse its next turn, and has a step waiting."""
    monkeypatch.setattr(live, "_TURNS_BEFORE_FUSING", 1)
    replay = ReplayBuffer(Buffer(1000, view=view), batch_size=8, transform=transform)
    replay.extend({"reward": np.full(100, np.nan, np.float32)}, terminated=False)
    for _ in range(5):
        jax.block_until_ready(replay.sample(gamma=0.5))
        replay.add({"reward": np.float32(np.nan)}, terminated=False)
    return replay


@pytest.mark.parametrize("where", ["transform", "reward"])
def test_a_callback_that_fails_once_loses_no_step(where, monkeypatch):
    faults = []

    def through_host(reward):
        def on_host(values):
            if faults:
                raise faults.pop()
            return values

        return jax.pure_callback(on_host, reward, reward, vmap_method="expand_dims")

    if where == "transform":
        replay = warmed_up(monkeypatch, transform=lambda data: through_host(data.reward))
    else:
        view = jaxbuf.Transitions(gamma=0.5, reward=lambda step: through_host(step["reward"]))
        replay = warmed_up(monkeypatch, view)
    faults.append(OSError("one bad batch"))
    with pytest.raises(Exception, match="one bad batch"):
        jax.block_until_ready(replay.sample(gamma=0.5))
    assert replay.size() == 105


@pytest.mark.full
def test_debugging_nans_and_taking_gradients_lose_no_step(monkeypatch):
    replay = warmed_up(monkeypatch)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        replay.sample(gamma=0.5)
    replay.add({"reward": np.float32(1)}, terminated=False)
    assert jax.grad(lambda gamma: replay.sample(gamma=gamma).data.discount.sum())(0.5) == 8
    assert replay.size() == 106


def test_a_fused_loop_refuses_a_transformation_and_a_state_that_was_taken(monkeypatch):
    monkeypatch.setattr(live, "_TURNS_BEFORE_FUSING", 1)
    replay = ReplayBuffer(Buffer(1000), np.int32(0), batch_size=8)
    replay.extend(np.arange(100))
    for number in range(100, 104):
        replay.add(number)
        replay.sample()
    replay.add(104)
    with pytest.raises(TypeError, match="cannot be used inside jit"):
        jax.jit(replay.sample)()
    assert len(replay) == 105
    replay.buffer.add(replay.state, 105)
    replay.add(106)
    with pytest.raises(Exception, match="donated"):
        replay.sample()
