"""Each flushed step is there once and in order, whichever process dies."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import jaxbuf
from tests.offload.test_ownership import full_disk
from tests.on_ray import rig
from tests.on_ray.rig import (
    LEFT,
    LONG,
    RIGHT,
    held_by,
    kill,
    produce,
    seconds_to_fail,
    until,
    write,
)
from tests.support.disk_rig import WORK

RANGES = (LEFT, RIGHT)


@contextlib.contextmanager
def producing(ray, actors, hub, replay, journals):
    """Has two actors write meanwhile, and then checks that the buffer holds all their steps."""
    runs = []
    for actor, streams, journal in zip(actors, RANGES, journals, strict=True):
        actor.hold.remote(hub.writer(streams))
        runs.append(actor.call.remote(produce, journal, streams.start))
    yield
    for run, streams, journal in zip(runs, RANGES, journals, strict=True):
        journal.wait_for_more()
        journal.stop()
        count = ray.get(run, timeout=LONG)
        assert list(held_by(replay, streams).values()) == [count]


def test_killed_actors_lose_only_what_they_had_not_flushed(ray, hub, replay, journals, effort):
    kills = effort(quick=1, full=20)
    restarting = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(rig.Actor)

    def torment(streams, journal):
        rng = np.random.default_rng(streams.start)
        actor = restarting.remote(hub.writer(streams))
        run = actor.call.remote(produce, journal, streams.start)
        for turn in range(kills):
            until(lambda turn=turn: len(journal.flushed()) > turn)
            if turn % 2 == 0:  # The others may die during their first request.
                journal.wait_for_more()
            time.sleep(rng.random() * rng.choice([0.01, 0.3]))
            kill(list(journal.flushed())[-1])
        until(lambda: len(journal.flushed()) > kills)
        journal.wait_for_more()
        journal.stop()
        return ray.get(run, timeout=LONG)

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        counts = list(threads.map(torment, RANGES, journals))
    for streams, journal, count in zip(RANGES, journals, counts, strict=True):
        found, flushed = held_by(replay, streams), journal.flushed()
        assert list(found) == [pid for pid in flushed if pid in found]
        assert all(found.get(pid, 0) >= least for pid, least in flushed.items())
        assert len(found) > kills // 2 and list(found.values())[-1] == count


def test_killing_the_hubs_actor_loses_and_doubles_nothing(
    ray, actors, hub, replay, journals, effort
):
    rng = np.random.default_rng(0)
    pids = set()
    with producing(ray, actors, hub, replay, journals):
        for turn in range(kills := effort(quick=1, full=20)):
            pid = ray.get(hub._mailbox.__ray_call__.remote(lambda _: os.getpid()), timeout=LONG)
            pids.add(pid)
            if turn % 3 < 2:  # The others hit it while the writers repeat their requests.
                for journal in journals:
                    journal.wait_for_more()
            # With the lock held, the hub has taken requests whose replies will be lost.
            is_held = turn % 2 == 0
            with replay._lock if is_held else contextlib.nullcontext():
                time.sleep(0.3 * is_held + 0.2 * rng.random())
                kill(pid)
    assert len(pids) == kills


def test_a_request_that_is_sent_twice_is_added_once(hub, replay):
    with hub.writer(LEFT) as writer:
        write(writer, 1, range(5))
        request = writer._link._request
        writer.flush()
        for begin in (5, 10):
            hub._mailbox.put.remote(request)
            hub._requests.put(request)  # As from a mailbox that has forgotten it.
            write(writer, 1, range(begin, begin + 5))
            writer.flush()
    assert held_by(replay, LEFT) == {1: 15}


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_batch_that_ray_fails_to_take_is_added_once(error, hub, replay, monkeypatch):
    class Failing:
        def remote(self, request):
            raise error

    writer = hub.writer(LEFT)
    write(writer, 1, range(5))
    writer.flush()
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(writer._link, "_mailbox", type("Mailbox", (), {"put": Failing()}))
        write(writer, 1, range(5, 10))
        writer.flush()
    writer.close()
    assert held_by(replay, LEFT) == {1: 10}


def test_checkpoints_and_a_full_disk(ray, actors, make_hub, journals, tmp_path, effort):
    storage = jaxbuf.Disk(WORK, device_steps=256)
    buffer = jaxbuf.Buffer(4 * 16384, streams=4, view=jaxbuf.Slices(2), storage=storage)
    with jaxbuf.ReplayBuffer(buffer, rig.EXAMPLE) as replay, make_hub(replay) as hub:
        saved = {}
        with producing(ray, actors, hub, replay, journals):
            for turn in range(effort(quick=1, full=10)):
                for journal in journals:
                    journal.wait_for_more()
                saved[tmp_path / str(turn)] = [x.flushed() for x in journals]
                replay.save(tmp_path / str(turn))
        for path, flushed in saved.items():
            with jaxbuf.ReplayBuffer(buffer) as restored:
                restored.restore(path)
                for streams, least in zip(RANGES, flushed, strict=True):
                    found = held_by(restored, streams, ended=False)
                    assert found.keys() == least.keys()
                    assert all(found[pid] >= least[pid] for pid in found)

        replay.clear()
        writer = hub.writer(range(4))  # It takes half the capacity to fill the disk's backlog.
        count = 0
        with full_disk():
            with pytest.raises(OSError, match="no step is lost"):
                while count < 16000:
                    write(writer, 1, range(count, count + 64))
                    count += 64
            with pytest.raises(OSError, match="no step is lost"):
                writer.flush()
            assert 0 < held_by(replay, range(4), ended=False)[1] < count
        write(writer, 1, range(count, count + 64))
        writer.close()
        assert held_by(replay, range(4)) == {1: count + 64}


@contextlib.contextmanager
def learner(ray):
    """A Ray driver of its own, which gives the actor "left" a writer."""
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "tests.on_ray.learner", address]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as process:

        def ask(order):
            print(order, file=process.stdin)
            return process.stdout.readline().strip()

        try:
            assert process.stdout.readline() == "ready\n"
            yield process, ask
        finally:
            process.kill()


def test_a_frozen_learner_and_a_killed_one(ray, actors):
    def call(*arguments):
        return ray.get(actors[0].call.remote(*arguments), timeout=LONG)

    with learner(ray) as (process, ask):
        call(write, 1, 0)
        call(lambda writer: writer.flush())
        process.send_signal(signal.SIGSTOP)
        count, seconds, message = call(seconds_to_fail, 1)
        assert "not answered for 3 seconds" in message and 2 < seconds < rig.TIMEOUT + 2
        process.send_signal(signal.SIGCONT)
        call(write, 1, count)
        call(lambda writer: writer.flush())
        assert ask("count") == str({1: count + 1})
        process.kill()
        _, seconds, message = call(seconds_to_fail, count + 1)
        assert "The hub" in message and seconds < rig.TIMEOUT + 2


@pytest.mark.full
@pytest.mark.parametrize("order", ["shutdown", "exit"])
def test_a_learner_that_ends_without_closing_its_hub(order, ray, actors):
    with learner(ray) as (process, ask):
        ray.get(actors[0].call.remote(write, 1, 0), timeout=LONG)
        failure = actors[0].call.remote(seconds_to_fail, 1)
        assert ask(order) == {"shutdown": "Ray stays down", "exit": ""}[order]
        assert process.wait(LONG) == 0
        assert ray.get(failure, timeout=LONG)[1] < rig.TIMEOUT + 2
