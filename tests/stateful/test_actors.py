"""Actors that add to their own streams, and a learner that is held to a ratio with them."""

import concurrent.futures
import math
import pickle
import signal
import threading
import time

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf._stateful import pacing
from tests.support.disk_rig import WORK, assert_same, output_of

LONG = 120
"""Seconds that only a hang takes."""


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield pool


def in_thread(function):
    """Runs a function on a thread that ends with it, unlike a pool's."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def paced(ratio=2.0, min_items=4, streams=None, **options):
    buffer = jaxbuf.Buffer(3000, streams=streams)
    return jaxbuf.ReplayBuffer(
        buffer, np.int32(0), batch_size=8, samples_per_insert=ratio, min_items=min_items, **options
    )


def until_blocked(call):
    """Returns how often a call goes ahead without the other side."""
    for count in range(1000):
        try:
            call(timeout=0)
        except TimeoutError:
            return count
    raise AssertionError("It never waits.")


def forever(call):
    while True:
        call()


@pytest.mark.parametrize(
    "storage", [jaxbuf.Device(), jaxbuf.Disk(WORK, device_steps=24)], ids=["device", "disk"]
)
@pytest.mark.quick_cases("device")
def test_calls_for_one_stream_equal_masked_calls(storage, effort):
    buffer = jaxbuf.Buffer(
        90,
        streams=3,
        view=jaxbuf.Slices(2),
        sampler=jaxbuf.Prioritized(),
        storage=storage,
    )
    rng, taken = np.random.default_rng(0), 0
    # Each count is a few programs to compile. 0 is `add`, and 40 is more than a stream holds.
    counts = effort(quick=[0, 0, 0, 0, 3, 3, 3, 40], full=[0, 0, 0, 0, 1, 3, 7, 40])
    with jaxbuf.ReplayBuffer(buffer) as ours, jaxbuf.ReplayBuffer(buffer) as masked:
        for call in range(250):
            stream, count = int(rng.integers(3)), rng.choice(counts)
            shape = (count,) if count else ()
            number = (taken + np.arange(count or 1, dtype=np.int32)).reshape(shape)
            taken += number.size
            step = jax.device_put(number) if call % 7 == 0 else number
            more = {
                "terminated": rng.random(shape) < 0.1,
                "truncated": rng.random(shape) < 0.1,
                "final": {"id": -number},
                "priority": np.float32(1 + number % 3),
            }
            mask = rng.random(shape) < 0.9 if call % 5 == 0 else None
            (ours.extend if count else ours.add)({"id": step}, stream=stream, mask=mask, **more)
            wide = jax.tree.map(lambda x: np.stack([x] * 3, -1), ({"id": number}, more))
            only = np.broadcast_to(np.arange(3) == stream, (*shape, 3))
            only = only if mask is None else only & np.asarray(mask)[..., None]
            (masked.extend if count else masked.add)(wide[0], mask=only, **wide[1])
            if call % 50 == 49:
                assert_same(ours.size(per_stream=True), masked.size(per_stream=True))
                assert_same(ours.sample(512), masked.sample(512))


def test_calls_with_and_without_a_stream_keep_their_order():
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(2000, streams=2))
    for number in range(0, 900, 3):
        replay.add(number, stream=1)
        replay.add(np.array([number, number + 1]))
        replay.add(number + 2, stream=1)
    stored = [np.concatenate([x.data for x in replay.iter_rows(stream=i)]) for i in range(2)]
    assert [x.tolist() for x in stored] == [list(range(0, 900, 3)), list(range(900))]


def test_bad_arguments():
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(20, streams=2), np.zeros(3), min_items=3)
    for stream in (2, -1):
        with pytest.raises(ValueError, match="stream"):
            replay.add(np.zeros(3), stream=stream)
    with pytest.raises(ValueError, match="with stream=, extend takes"):
        replay.extend(np.zeros((5, 2, 3)), stream=0)
    replay.add(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="fewer than 3 items"):
        replay.sample(1)
    assert not replay.can_sample() and replay.size() == 2
    for ratio in (0, -1, math.nan):
        with pytest.raises(ValueError, match="samples_per_insert"):
            paced(ratio)
    with pytest.raises(ValueError, match="min_items"):
        paced(min_items=3001)
    with pytest.raises(ValueError, match="timeout"):
        paced().sample(timeout=-1)


@pytest.mark.parametrize("ratio", [0.25, 6.0])
@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("slow", ["actors", "learner"])
def test_the_ratio_holds_throughout(ratio, prefetch, slow, threads):
    replay, added, seen = paced(ratio, 30, streams=3, prefetch=prefetch), [0, 0, 0], []

    def act(stream):
        while True:
            replay.add(np.int32(stream), stream=stream)
            added[stream] += 1
            time.sleep(0.001 * (slow == "actors"))

    with replay:
        actors = [threads.submit(act, stream) for stream in range(3)]
        for batches, _ in zip(range(1, 40), replay, strict=False):
            time.sleep(0.002 * (slow == "learner"))
            seen.append(ratio * (sum(added) - 30) - 8 * batches)
    # Each actor may have one step in flight, and the learner one batch.
    assert -8 - 3 * ratio <= min(seen) and max(seen) <= 3 * 8 + ratio
    assert all("closed" in str(x.exception(LONG)) for x in actors)


def test_each_side_waits_for_the_other_and_a_timeout_loses_nothing():
    replay = paced()
    with pytest.raises(TimeoutError, match="min_items=4"):
        replay.sample(timeout=0.01)
    assert until_blocked(lambda **x: replay.add(np.int32(1), **x)) == len(replay) == 4 + 9
    assert until_blocked(replay.sample) == 3  # Those steps paid for 18 items.
    with pytest.raises(TimeoutError, match=r"another thread to add.*samples_per_insert=2\.0"):
        replay.draw(timeout=0.01)
    replay.extend(np.arange(100, dtype=np.int32), mask=np.arange(100) < 43)
    assert until_blocked(replay.sample) == 11


def test_a_queue_that_runs_dry_lets_the_actors_go_on(threads):
    buffer = jaxbuf.Buffer(1000, sampler=jaxbuf.Online(None))
    with jaxbuf.ReplayBuffer(buffer, batch_size=4, samples_per_insert=5, min_items=4) as replay:
        actor = threads.submit(lambda: [replay.add(x) for x in range(200)])
        drawn = [replay.sample(timeout=LONG).data.tolist() for _ in range(45)]
        assert np.ravel(drawn).tolist() == list(range(180))
    actor.exception(LONG)


@pytest.mark.parametrize("side", ["add", "sample"])
def test_close_wakes_every_waiting_call(side, threads):
    replay = paced()
    call = (lambda: replay.add(np.int32(0))) if side == "add" else replay.sample
    waiting = [threads.submit(forever, call) for _ in range(3)]
    assert not concurrent.futures.wait(waiting, 0.3).done
    replay.close()
    assert all("is closed" in str(x.exception(LONG)) for x in waiting)


@pytest.mark.parametrize("fails", [False, True], ids=["stops", "fails"])
@pytest.mark.parametrize("side", ["add", "sample"])
def test_a_side_whose_threads_have_ended_is_not_waited_for(side, fails, monkeypatch):
    monkeypatch.setattr(pacing, "GRACE_SECONDS", 0.1)
    replay = paced()
    calls = {"add": lambda **x: replay.add(np.int32(0), **x), "sample": replay.sample}
    ending, lasting = calls.pop(side), calls.popitem()[1]

    def end():
        for _ in range(20):
            ending()
        return 1 / (not fails)

    ended, left = in_thread(end), in_thread(lambda: forever(lasting))
    assert f"no other thread is left to call {side}" in str(left.exception(LONG))
    assert bool(ended.exception(LONG)) == fails

    patient = in_thread(lambda: lasting(timeout=math.inf))
    assert not concurrent.futures.wait([patient], 0.3).done
    until_blocked(ending)
    assert patient.exception(LONG) is None


@pytest.mark.full
def test_a_side_that_never_came_is_waited_for_only_while_a_thread_could_become_it():
    script = """
import threading, time, jaxbuf, numpy
from jaxbuf._stateful import pacing
pacing.GRACE_SECONDS = 0.1
buffer = jaxbuf.Buffer(100, storage=jaxbuf.Host(device_steps=8, compress=True))
replay = jaxbuf.ReplayBuffer(buffer, 0, batch_size=8, samples_per_insert=1, min_items=99)
replay.extend(numpy.arange(50))
list(replay.iter_rows())
(actor := threading.Thread(target=time.sleep, args=[1])).start()
try:
    replay.sample()
except RuntimeError as error:
    print(actor.is_alive(), error)
"""
    assert "False sample is waiting" in output_of("-c", script)


def test_a_long_wait_is_logged_once(monkeypatch, caplog, threads):
    monkeypatch.setattr(pacing, "WARN_SECONDS", 0.05)
    with paced() as replay:
        waiting = threads.submit(replay.sample)
        time.sleep(0.5)
    assert waiting.exception(LONG) and caplog.text.count("call close") == 1


@pytest.mark.parametrize("side", ["add", "sample"])
def test_ctrl_c_ends_a_wait_and_the_buffer_goes_on(side):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    replay = paced()
    calls = {"add": lambda **x: replay.add(np.int32(0), **x), "sample": replay.sample}
    call, other = calls.pop(side), calls.popitem()[1]
    until_blocked(call)
    size = replay.size()
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        call(timeout=LONG)
    assert replay.size() == size
    assert in_thread(lambda: until_blocked(other)).result(LONG) and until_blocked(call)


def test_after_clear_and_in_a_copy_the_ratio_begins_again():
    replay = paced()
    add = lambda **x: replay.add(np.int32(0), **x)  # noqa: E731
    first = until_blocked(add)
    copy = pickle.loads(pickle.dumps(replay))
    assert until_blocked(copy.sample) == 1
    replay.clear()
    assert until_blocked(replay.sample) == 0 and until_blocked(add) == first
