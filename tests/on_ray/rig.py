"""Steps that hold their own writer, stream and number, and the actors that add them.

Ray's workers import this module, so it imports neither Ray nor pytest.
"""

import contextlib
import itertools
import os
import signal
import time

import numpy as np

import jaxbuf

LONG = 120
"""Seconds that only a hang takes."""
TIMEOUT = 3
"""The timeout of the hubs in tests that wait for it to pass."""
LEFT, RIGHT = range(2), range(2, 4)
WIDTH = 1024
EPISODE = 50
BUFFER = jaxbuf.Buffer(4 * 32768, streams=4, view=jaxbuf.Slices(2))


def steps_of(writer, stream, number, width=WIDTH):
    writer, stream, number = np.array(np.broadcast_arrays(writer, stream, number), np.int32)
    pixels = (writer + 3 * stream + 7 * number)[..., None] + np.arange(width, dtype=np.int32)
    return {"writer": writer, "stream": stream, "number": number, "pixels": pixels.astype(np.uint8)}


EXAMPLE = steps_of(0, 0, 0)


def write(writer, name, numbers, width=WIDTH):
    """Adds the step with one number, or extends by those with a range of numbers."""
    is_one = isinstance(numbers, int)
    steps = steps_of(name, writer.streams, numbers if is_one else np.c_[numbers], width)
    method = writer.add if is_one else writer.extend
    method(steps, terminated=steps["number"] % EPISODE == EPISODE - 1)


def held(replay, stream, ended=True):
    """Returns how many steps a stream has from each writer, in the order of the writers.

    It checks that each writer's steps are whole, there once and in order, and that they end in an
    episode's end. Without `ended`, the last writer must still be running.
    """
    pieces = list(replay.iter_rows(stream=stream, progress=False))
    if not pieces:
        return {}
    data = {key: np.concatenate([x.data[key] for x in pieces]) for key in EXAMPLE}
    runs = [(name, len(list(run))) for name, run in itertools.groupby(data["writer"].tolist())]
    assert len(dict(runs)) == len(runs), f"A writer came back after another: {runs}"
    number = np.concatenate([np.arange(count) for _, count in runs])
    expected = steps_of(data["writer"], stream, number, data["pixels"].shape[1])
    terminated = number % EPISODE == EPISODE - 1
    last = np.append(number[1:] == 0, ended)
    expected |= {"terminated": terminated, "truncated": last & ~terminated}
    expected["first"] = number % EPISODE == 0
    for flag in ("terminated", "truncated", "first"):
        data[flag] = np.concatenate([getattr(x, flag) for x in pieces])
    for key, values in expected.items():
        assert np.array_equal(data[key], values), f"'{key}' is wrong in stream {stream}: {runs}"
    return dict(runs)


def held_by(replay, streams, ended=True):
    """Returns what `held` does, which must be the same for all the streams."""
    first, *others = (list(held(replay, stream, ended).items()) for stream in streams)
    assert all(other == first for other in others), (first, others)
    return dict(first)


def until(condition):
    deadline = time.monotonic() + LONG
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)
    return result


def kill(pid):
    os.kill(pid, signal.SIGKILL)


class Journal:
    """What the incarnations of one actor have done, in a file that outlives them."""

    def __init__(self, path):
        self._path = path
        self._stop = path.with_suffix(".stop")
        path.touch()

    def note(self, kind, value):
        with self._path.open("a") as file:
            file.write(f"{kind} {os.getpid()} {value}\n")

    def entries(self, kind):
        lines = (line.split() for line in self._path.read_text().split("\n")[:-1])
        return [(int(pid), float(value)) for what, pid, value in lines if what == kind]

    def flushed(self):
        """Returns how many steps each incarnation has flushed, by its process id."""
        return dict(self.entries("flushed"))

    def wait_for_more(self):
        before = len(self.entries("flushed"))
        until(lambda: len(self.entries("flushed")) > before + 1)  # The first may have been late.

    def stop(self):
        self._stop.touch()

    def is_stopped(self):
        return self._stop.exists()


def produce(writer, journal, seed, repeat=()):
    """Adds, extends and flushes at random until it is stopped, and returns its number of steps.

    A call that raises one of the errors in `repeat` is made again.
    """
    rng = np.random.default_rng(seed)

    def call(function, *arguments):
        while True:
            begin = time.monotonic()
            with contextlib.suppress(*repeat):
                return function(*arguments)
            journal.note("raised", time.monotonic() - begin)

    count = 0
    journal.note("flushed", 0)
    while not journal.is_stopped():
        # Ray passes the longest of these through its object store, and the others inline.
        length = int(rng.choice([1, 5, 60], p=[0.85, 0.12, 0.03]))
        call(write, writer, os.getpid(), count if length == 1 else range(count, count + length))
        count += length
        if rng.random() < 0.1:
            call(writer.flush)
            journal.note("flushed", count)
        time.sleep(0.004 * length)
    call(writer.close)
    journal.note("flushed", count)
    return count


def seconds_to_fail(writer, begin):
    """Writes until that raises. Returns the next number, the call's seconds and its message."""
    for number in range(begin, begin + 10_000):
        start = time.monotonic()
        try:
            write(writer, 1, number)
        except ConnectionError as error:
            return number, time.monotonic() - start, str(error)
    raise AssertionError("The writer takes steps without end.")


class Actor:
    """Holds a writer, and calls any function with it."""

    def __init__(self, writer=None):
        self._writer = writer

    def hold(self, writer):
        self._writer = writer

    def call(self, function, *arguments):
        return function(self._writer, *arguments)
