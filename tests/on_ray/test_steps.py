"""What remote writers add is what local ones would, and a bad step harms only its own call."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from tests.on_ray.rig import LEFT, LONG, RIGHT, held_by, steps_of, write
from tests.support.disk_rig import assert_same


class Step(NamedTuple):
    obs: Any
    reward: Any


def random_calls(writer, name, count):
    """Makes the same calls for the same `name`, and spoils its arrays after each."""
    rng = np.random.default_rng(name)
    is_short = count < 100  # It then has fewer kinds of call, since each kind must be compiled.
    number = 0
    for call in range(count):
        length = rng.choice([1, 1, 1, 5] if is_short else [1, 1, 1, 1, 0, 5])
        numbers = number if length == 1 else np.c_[number : number + length]
        number += length
        obs = steps_of(name, writer.streams, numbers, width=3)
        shape = obs["number"].shape
        obs["half"] = (rng.random(shape).astype(jnp.bfloat16), rng.random(shape) < 0.5)
        given = {
            "terminated": rng.random(shape) < 0.1,
            "truncated": rng.random(shape) < 0.1,
            "mask": rng.random(shape) < 0.8,
            "priority": rng.integers(1, 9, shape) if call // 20 % 2 else None,
            "final": [None, {"obs": {"number": -obs["number"]}}, Step(obs, None)][rng.integers(3)],
        }
        if is_short and (given["priority"] is None or isinstance(given["final"], Step)):
            given["final"] = None
        if call == 20:
            given["priority"] = 9  # Later steps without a priority all get this, the highest.
        step = Step(obs, rng.random(shape))
        (writer.add if length == 1 else writer.extend)(step, **given)
        for array in jax.tree.leaves((step, given)):
            if isinstance(array, np.ndarray):
                array[...] = 0
        if call % 25 == 24:
            writer.truncate(rng.random(len(writer.streams)) < 0.5)
    writer.flush()


@contextlib.contextmanager
def no_implicit_transfers():
    """Unlike `jax.transfer_guard`, it also holds on the hub's threads."""
    before = jax.config.jax_transfer_guard
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        yield
    finally:
        jax.config.update("jax_transfer_guard", before)


@pytest.mark.parametrize(
    ("streams", "rows", "calls"),
    [
        (4, 256, 60),
        pytest.param(4, 4096, 1500, marks=pytest.mark.full),
        pytest.param(None, 8, 200, marks=pytest.mark.full, id="batches longer than the ring"),
    ],
)
def test_actors_add_what_local_writers_do(streams, rows, calls, ray, actors, make_hub):
    buffer = jaxbuf.Buffer(
        rows * (streams or 1), streams=streams, view=jaxbuf.Slices(2), sampler=jaxbuf.Prioritized()
    )
    ranges = [range(0, 4, 2), range(1, 4, 2)] if streams else [range(1)]
    with jaxbuf.ReplayBuffer(buffer) as remote, jaxbuf.ReplayBuffer(buffer) as local:
        with no_implicit_transfers(), make_hub(remote) as hub:
            writers = [hub.writer(x) for x in ranges]  # The buffer does not know a step yet.
            for name, writer in enumerate(writers):
                actors[name].hold.remote(writer)
                ray.get(actors[name].call.remote(random_calls, name, calls), timeout=LONG)
        for name, own in enumerate(ranges):
            with local.writer(own) as writer:
                random_calls(writer, name, calls)
        ours, theirs = (list(x.iter_rows(progress=False)) for x in (remote, local))
        assert_same(ours, theirs)
        assert any(x.final.any() for x in ours) and isinstance(ours[0].data, Step)
        assert_same(remote.sample(1024), local.sample(1024))


def bad_calls(writer):
    """Returns calls that must fail, each with its error and a part of its message."""
    good = steps_of(9, writer.streams, 0)

    def add(step=good, **given):
        return functools.partial(writer.add, step, **{"terminated": False} | given)

    return [
        (add(good | {"pixels": good["pixels"][:, 1:]}), ValueError, "'pixels' has shape"),
        (add(good | {"number": np.full(2, 0.5)}), TypeError, "'number' is float64"),
        (add(good | {"number": np.full(2, 2**40)}), ValueError, "'number' holds"),
        (add(good | {"stream": np.array(["a", "b"])}), TypeError, "'stream'"),
        (add(good | {"extra": np.zeros(2)}), ValueError, "unexpected 'extra'"),
        (add(good | {"writer": None}), ValueError, "lacks 'writer'"),
        (add(steps_of(9, range(4), 0)), ValueError, "'number' has shape"),
        (add(final={"other": np.zeros(2)}), ValueError, "'other'"),
        (add(mask=np.ones(3, bool)), ValueError, "`mask`"),
        (add(terminated=None), ValueError, "terminated="),
        (functools.partial(writer.truncate, np.ones(4, bool)), ValueError, "`mask`"),
    ]


def write_among_bad_calls(writer):
    with writer:
        for number in range(3):
            for call, error, message in bad_calls(writer):
                with pytest.raises(error, match=message):
                    call()
            write(writer, 1, number)


def test_bad_steps_raise_in_their_own_call(ray, actors, hub, replay):
    actors[0].hold.remote(hub.writer(LEFT))
    with hub.writer(RIGHT) as other:
        write(other, 2, 0)
        ray.get(actors[0].call.remote(write_among_bad_calls), timeout=LONG)
        write(other, 2, 1)
    assert held_by(replay, LEFT) == {1: 3} and held_by(replay, RIGHT) == {2: 2}


def test_a_writer_whose_calls_were_all_bad_takes_nothing_over(hub, replay):
    with hub.writer(LEFT) as running:
        write(running, 1, 0)
        running.flush()
        with hub.writer(LEFT) as bad:
            for call, error, message in bad_calls(bad):
                with pytest.raises(error, match=message):
                    call()
        write(running, 1, 1)
    assert held_by(replay, LEFT) == {1: 2}


def test_a_bad_first_step_does_not_decide_what_a_step_is(make_hub):
    buffer = jaxbuf.Buffer(64, streams=4, view=jaxbuf.Transitions(gamma=0.9))
    good = {"obs": np.arange(2), "reward": np.ones(2)}
    bad = [
        (good | {"obs": np.zeros(3)}, ValueError, "'obs' has shape"),
        (good | {"obs": np.array(["a", "b"])}, TypeError, "'obs'"),
        (good | {"obs": np.full(2, 2**40)}, ValueError, "'obs' holds"),
        ({"obs": np.zeros(2)}, ValueError, "'reward'"),  # Only the learner can find this fault.
        (good | {"key": jax.random.split(jax.random.key(0))}, TypeError, "'key' is a typed PRNG"),
    ]
    with jaxbuf.ReplayBuffer(buffer) as replay, make_hub(replay) as hub:
        first, second = hub.writer(LEFT), hub.writer(RIGHT)
        for step, error, message in bad:
            with pytest.raises(error, match=message):
                first.add(step, terminated=False)
            assert replay.state is None
        first.add(jax.tree.map(jnp.asarray, good), terminated=False)
        with pytest.raises(ValueError, match="'obs' has shape"):
            second.add(good | {"obs": np.zeros((2, 3))}, terminated=False)
        second.add(good, terminated=False)
        first.flush()
        second.flush()
        assert [x.data["obs"].tolist() for x in replay.iter_rows()] == [[0], [1], [0], [1]]
        replay.close()
        with pytest.raises(ValueError, match="ReplayBuffer is closed"):
            first.add(good, terminated=False)
            first.flush()


@pytest.mark.parametrize("streams", [LEFT, range(1, 3)], ids=["same", "overlapping"])
def test_a_newer_writer_takes_over_when_it_first_writes(streams, hub, replay):
    old, new = hub.writer(LEFT), hub.writer(streams)
    write(old, 1, range(5))
    old.flush()
    write(new, 2, range(3))
    new.flush()
    with pytest.raises(RuntimeError, match="taken over"), old:
        write(old, 1, 5)
        old.flush()
    with pytest.raises(RuntimeError, match="taken over"):
        old.flush()
    write(new, 2, 3)
    new.close()
    for stream in range(4):
        expected = [(1, 5)] * (stream in LEFT) + [(2, 4)] * (stream in streams)
        assert list(held_by(replay, [stream]).items()) == expected
    with pytest.raises(RuntimeError, match="writer is closed"):
        write(new, 2, 4)


@pytest.mark.full
def test_each_task_gets_a_writer_of_its_own(ray, hub, replay):
    @ray.remote
    def task(writer, name):
        write(writer, name, range(5))
        writer.flush()

    shared = ray.put(hub.writer(LEFT))
    for name in range(3):
        ray.get(task.remote(shared, name), timeout=LONG)
    assert held_by(replay, LEFT, ended=False) == {0: 5, 1: 5, 2: 5}


def test_a_writer_starts_no_backend(ray, actors, hub):
    def use(writer):
        from jax._src import xla_bridge

        with writer:
            step = steps_of(1, writer.streams, 0) | {"number": np.zeros(2)}
            writer.add(step, terminated=True, final={"pixels": step["pixels"]}, priority=1.0)
            writer.truncate()
            writer.truncate([True, False])
            write(writer, 1, range(5))
        return xla_bridge.backends_are_initialized()

    # The actors have also made all the calls of the tests above.
    actors[0].hold.remote(hub.writer(LEFT))
    assert ray.get(actors[0].call.remote(use), timeout=LONG) is False

    def in_mailbox(_):
        from jax._src import xla_bridge

        return xla_bridge.backends_are_initialized()

    assert ray.get(hub._mailbox.__ray_call__.remote(in_mailbox), timeout=LONG) is False


def test_bad_arguments_for_a_hub(hub, replay, make_hub):
    with pytest.raises(TypeError, match=r"takes a jaxbuf\.ReplayBuffer"):
        make_hub(replay.buffer)
    with pytest.raises(ValueError, match="timeout"):
        make_hub(replay, timeout=0)
    with pytest.raises(ValueError, match=r"range\(4\)"):
        hub.writer(range(3, 5))
    with pytest.raises(TypeError, match="must be a range"):
        hub.writer([0, 1])
