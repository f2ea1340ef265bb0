"""Real SIGINTs at seeded moments: each call happens wholly or not at all, and nothing hangs."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import types

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf import _interrupts
from jaxbuf._offload.host import registry
from jaxbuf.datasets import _loader, load_minari
from tests.support.disk_rig import DISK, EXAMPLE, WORK, steps_named, store_of

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
SENDER = """
import os, signal, sys, time
for line in sys.stdin:
    time.sleep(float(line))
    os.kill(os.getppid(), signal.SIGINT)
    print(flush=True)
"""


@pytest.fixture
def interrupt():
    """Repeats a function until another process's SIGINT, within `seconds`, has ended it."""
    rng, before = np.random.default_rng(0), signal.signal(signal.SIGINT, signal.default_int_handler)
    command, pipe = [sys.executable, "-S", "-c", SENDER], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as sender:

        def repeat(work, seconds, lost):
            """A function of its own, since in Python 3.13 a loop's jump can escape its `try`."""
            deadline = time.monotonic() + 120
            sender.stdin.write(b"%f\n" % rng.uniform(2e-4, seconds))
            while not lost:
                work()
                assert time.monotonic() < deadline, "The interrupt never arrived."

        def run(work, seconds):
            lost, hook = [], sys.unraisablehook  # Python drops what is raised in a finalizer.
            sys.unraisablehook = lambda x: x.exc_type is KeyboardInterrupt and lost.append(x)
            try:
                repeat(work, seconds, lost)
            except KeyboardInterrupt:
                pass
            finally:
                sys.unraisablehook = hook
            assert not any("ctypes" in str(x.err_msg) for x in lost)
            sender.stdout.readline()

        yield run
    signal.signal(signal.SIGINT, before)


def is_free(lock):
    def take():
        with lock:
            pass

    thread = threading.Thread(target=take, daemon=True)
    thread.start()
    thread.join(60)
    return not thread.is_alive()


def duration(work):
    work()
    begin = time.perf_counter()
    work()
    return time.perf_counter() - begin + 1e-3


def numbers_in(buffer, state):
    """What a queue holds, oldest first, without taking it."""
    batch = jax.device_get(buffer.sample(state, np.zeros(2, np.uint32), buffer.capacity)[1])
    return jax.tree.leaves(batch.data)[-1][batch.mask].tolist()


@pytest.mark.parametrize(
    ("storage", "path"),
    [
        pytest.param(jaxbuf.Device(), "native", id="device-native"),
        pytest.param(jaxbuf.Device(), "portable", id="device-portable", marks=pytest.mark.full),
        pytest.param(jaxbuf.Disk(WORK, device_steps=16), "native", id="disk-native"),
        pytest.param(jaxbuf.Disk(WORK, device_steps=16), "portable", id="disk-portable"),
    ],
    indirect=["path"],
)
@pytest.mark.quick_cases("disk-native")
def test_a_replay_buffer_holds_each_step_once(storage, path, interrupt, effort):
    buffer = jaxbuf.Buffer(64, sampler=jaxbuf.Online(jaxbuf.Prioritized()), storage=storage)
    replay = jaxbuf.ReplayBuffer(buffer, np.int32(0), batch_size=4, prefetch=True)
    progress = types.SimpleNamespace(done=0, trying=0)

    def write(method, count):
        progress.trying = count
        steps = np.arange(progress.done, progress.done + count, dtype=np.int32)
        method(steps if count > 1 else steps[0])
        progress.done, progress.trying = progress.done + count, 0

    def turn():
        for _ in range(4):
            write(replay.add, 1)
        assert replay.can_sample()
        write(replay.extend, 5)
        batch = replay.read(replay.draw(online=False))
        replay.update_priorities(batch.index, np.ones(4))
        replay.sample(online=False), replay.stats(), len(replay)
        replay.truncate()

    def check():
        assert is_free(replay._lock)
        found = sorted(set(np.asarray(replay.sample(4096, online=False).data).tolist()))
        assert found[-1] + 1 in (progress.done, progress.done + progress.trying)
        progress.done, progress.trying = found[-1] + 1, 0
        assert found == list(range(progress.done - 64, progress.done))

    for _ in range(8):
        turn()
    check()
    seconds = 2 * duration(turn)
    for _ in range(effort(quick=60, full=150) if path == "native" else 40):
        interrupt(turn, seconds)
        check()
    replay.close()


def test_saves_and_restores(interrupt, effort, tmp_path):
    storage = jaxbuf.Disk(tmp_path / "work", device_steps=16)
    buffer = jaxbuf.Buffer(64, sampler=jaxbuf.Online(None), storage=storage)
    replay, names = jaxbuf.ReplayBuffer(buffer, np.int32(0)), itertools.count()
    replay.extend(np.arange(100))

    def turn():
        replay.save(path := tmp_path / "saved" / str(next(names)))
        replay.restore(path)
        replay.set_state(replay.get_state())

    seconds = duration(turn)
    for _ in range(effort(quick=20, full=60)):
        interrupt(turn, seconds)
        assert numbers_in(buffer, replay.state) == list(range(36, 100))
        store = store_of(replay.state)
        store.settle_dropped_pins()
        assert is_free(store.lock) and not any(x.pins for x in store.chunks.values())
        for path in (tmp_path / "saved").iterdir():
            if path.name.isdigit():
                state = jaxbuf.restore(path, buffer)
                assert numbers_in(buffer, state) == list(range(36, 100))
                buffer.close(state)
            shutil.rmtree(path)
    replay.close()
    assert not list((tmp_path / "work").iterdir())


def episodes():
    for first in range(0, 40, 8):
        t = np.arange(first, first + 8.0)
        ends = {"terminations": t == t[-1], "truncations": t < 0}
        yield types.SimpleNamespace(observations=np.arange(9), actions=t, rewards=t, **ends)


@pytest.mark.parametrize("held", [0, 3])
@pytest.mark.parametrize(
    "storage", [jaxbuf.Device(), jaxbuf.Host(device_steps=8)], ids=lambda x: type(x).__name__
)
@pytest.mark.quick_cases("Host-3", "Device-0")
def test_a_loader_leaves_the_given_state_as_it_was_or_full(storage, held, interrupt, monkeypatch):
    monkeypatch.setattr(_loader, "_PIECE_STEPS", 4)
    buffer = jaxbuf.Buffer(64, sampler=jaxbuf.Online(None), storage=storage)
    step, outcomes = {"obs": 0, "action": 0.0, "reward": -1.0}, set()
    replay = jaxbuf.ReplayBuffer(buffer, step)

    def prepare():
        replay.clear()
        for _ in range(held):
            replay.add(step)
        return [True]

    def load():
        if waiting:
            waiting.clear()
            replay.state = load_minari(buffer, episodes(), replay.state)

    def both():
        waiting[:] = prepare()
        load()

    waiting = []
    seconds = 1.5 * duration(both)
    for _ in range(40):
        waiting[:] = prepare()
        interrupt(load, seconds)
        outcomes.add(tuple(numbers_in(buffer, replay.state)))
    before = (-1,) * held
    assert outcomes <= {before, (*before, *range(40))} and (held or before in outcomes)
    replay.close()


def test_a_loader_without_a_state_frees_what_it_made(interrupt):
    buffer = jaxbuf.Buffer(64, storage=jaxbuf.Host(device_steps=8))
    buffer.close(load_minari(buffer, episodes()))
    stores, many = registry.names(), (x for _ in range(10_000) for x in episodes())
    interrupt(lambda: load_minari(buffer, many, overwrite=True), 0.2)
    assert registry.names() == stores


@pytest.mark.quick_cases("portable")
def test_a_compiled_disk_loop_ends_in_keyboard_interrupt(path, interrupt):
    steps = steps_named(np.arange(16, dtype=np.int32).reshape(4, 4))

    @jax.jit
    def train(state):
        def body(i, carry):
            return DISK.sample(DISK.extend(carry[0], steps), jax.random.key(i), 4)

        return jax.lax.fori_loop(0, 5, body, DISK.sample(state, jax.random.key(0), 4))[0]

    def turn():
        state = jax.block_until_ready(train(states[-1]))
        states.append(state)

    states = [DISK.init(EXAMPLE)]
    seconds = 2 * duration(turn)
    for _ in range(100):
        interrupt(turn, seconds)
        assert is_free(store_of(states[0]).lock)
        DISK.close(states[0])
        states = [DISK.init(EXAMPLE)]
    DISK.close(states[0])


def test_a_deferred_interrupt_goes_to_the_users_own_handler():
    seen = []
    before = signal.signal(signal.SIGINT, handler := lambda *_: seen.append("handled"))
    try:
        with _interrupts.Deferred():
            with _interrupts.Deferred():
                signal.raise_signal(signal.SIGINT)
            seen.append("finished")
        assert seen == ["finished", "handled"] and signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_second_interrupt_gets_through_once_the_first_has_waited_too_long(monkeypatch):
    before, reached = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), _interrupts.Deferred():
            for patience in (30, 30, -1):
                monkeypatch.setattr(_interrupts, "PATIENCE_SECONDS", patience)
                signal.raise_signal(signal.SIGINT)
                reached.append(patience)
        assert reached == [30, 30]
    finally:
        signal.signal(signal.SIGINT, before)
