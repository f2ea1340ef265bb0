"""Writers wait for a slow learner with bounded memory, and never for a hub that is gone."""

import concurrent.futures
import contextlib
import threading
import time

import pytest

import jaxbuf
from tests.on_ray.rig import LEFT, LONG, RIGHT, TIMEOUT, held_by, steps_of, until, write
from tests.stateful.test_actors import in_thread

WIDE = 1 << 15
MOST_HELD = 2 * 64
"""Two batches of 4 MiB, in steps of two streams."""
BUFFER = jaxbuf.Buffer(4 * 512, streams=4)


class Flood:
    """Adds steps on a thread as fast as a writer takes them."""

    def __init__(self, writer):
        self.count = 0
        self._stop = threading.Event()
        self.done = in_thread(lambda: self._run(writer))

    def _run(self, writer):
        with writer:
            while not self._stop.is_set():
                write(writer, 1, self.count, WIDE)
                self.count += 1

    def stop(self):
        self._stop.set()


def paced():
    example = steps_of(0, 0, 0, WIDE)
    return jaxbuf.ReplayBuffer(BUFFER, example, batch_size=32, samples_per_insert=1.0)


def assert_waiting(floods, hub, replay, seconds):
    """Lets time pass, and checks that no writer has failed or run ahead."""
    done, _ = concurrent.futures.wait([x.done for x in floods], seconds, "FIRST_COMPLETED")
    assert not done, [x.exception() for x in done]
    for flood, stored in zip(floods, replay.size(per_stream=True)[::2], strict=True):
        assert 0 < flood.count - stored <= MOST_HELD
    assert hub._requests.qsize() <= len(floods)


def test_a_busy_buffer_and_a_slow_learner_make_writers_wait(make_hub, effort):
    with paced() as replay, make_hub(replay, timeout=TIMEOUT) as hub:
        with replay._lock:  # As during `relabel` or `restore`.
            floods = [Flood(hub.writer(x)) for x in (LEFT, RIGHT)]
            assert_waiting(floods, hub, replay, TIMEOUT + 1)
        sampled = 0
        while sampled < 320:
            sampled += len(replay.sample(timeout=LONG).mask)
            # The ratio's tolerance is two of the learner's batches, and one writer's may be added.
            assert sampled - 32 <= replay.size() <= sampled + 2 * 32 + MOST_HELD
        assert_waiting(floods, hub, replay, effort(quick=1, full=TIMEOUT + 1))
        for flood in floods:
            flood.stop()
        while not all(flood.done.done() for flood in floods):
            with contextlib.suppress(TimeoutError):
                replay.sample(timeout=0.05)
        for flood, streams in zip(floods, (LEFT, RIGHT), strict=True):
            flood.done.result()
            assert held_by(replay, streams) == {1: flood.count}


def test_a_busy_hub_gets_larger_batches_and_does_not_hold_the_writer_up(hub, replay, monkeypatch):
    monkeypatch.setattr("jaxbuf.ray._writer.SEND_SECONDS", 0)
    monkeypatch.setattr("jaxbuf.ray._writer.LATEST_SEND_SECONDS", LONG)

    def add_slowly():
        for number in range(10):  # This lasts until the mailbox has answered `Waiting`.
            write(writer, 1, number)
            time.sleep(0.07)

    with hub.writer(LEFT) as writer:
        with replay._lock:
            in_thread(add_slowly).result(10)
        writer.flush()
        assert writer._link._number == 2
        write(writer, 1, 10)  # The hub is ready again, so this step is sent at once.
        assert writer._link._number == 3
    assert held_by(replay, LEFT) == {1: 11}


@pytest.mark.parametrize("how", ["closed", pytest.param("actor gone", marks=pytest.mark.full)])
def test_waiting_writers_raise_once_the_hub_is_gone(how, ray, make_hub, caplog):
    with paced() as replay, make_hub(replay) as hub:
        unused = hub.writer(RIGHT)
        flood = Flood(hub.writer(LEFT))
        until(lambda: replay.size() > 2 * 32)
        if how == "closed":
            hub.close()
        else:
            ray.kill(hub._mailbox)
        # They do not wait for the hub's timeout, which is a minute.
        with pytest.raises(ConnectionError, match=r"hub is gone|hub was closed"):
            flood.done.result(10)
        with pytest.raises(ConnectionError, match="hub is gone"):
            write(unused, 2, 0, WIDE)
            in_thread(unused.flush).result(10)
        until(lambda: not any(thread.is_alive() for thread in hub._threads))
        assert 0 < held_by(replay, LEFT)[1] < flood.count
        with pytest.raises(RuntimeError, match="Hub is closed"):
            hub.writer(LEFT)
    assert ("Make a new Hub" in caplog.text) == (how != "closed")


@pytest.mark.full
def test_a_hub_whose_thread_fails_keeps_no_writer_waiting(make_hub, monkeypatch, caplog):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr("jaxbuf.ray._desk.Desk.serve", fail)
    with paced() as replay, make_hub(replay) as hub:
        with pytest.raises(ConnectionError, match="hub is gone"):
            Flood(hub.writer(LEFT)).done.result(10)
        assert "MemoryError" in caplog.text
