"""Holds actors and learners to a ratio of items sampled to steps added, by making them wait."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import tqdm

from jaxbuf import _interrupts
from jaxbuf._step import checks

_POLL_SECONDS = 0.05
"""How often a waiting call looks for Ctrl-C and for threads that have ended."""
GRACE_SECONDS = 5.0
"""How long a side may be without a thread, as while one is restarted."""
WARN_SECONDS = 30.0
_OTHER = {"add": "sample", "sample": "add"}


def _is_users(thread: threading.Thread) -> bool:
    """Leaves out the threads of jaxbuf and tqdm, and those of XLA, which Python calls dummies."""
    return not (thread.name.startswith(("jaxbuf", "Dummy")) or isinstance(thread, tqdm.TMonitor))


class Pace:
    """Keeps a *balance*: the items that the steps so far have paid for, less those sampled.

    A call goes ahead or waits by the balance before it, whatever its size. Sampling waits only
    while that is negative, and adding only while it is above the tolerance, so they never both do.
    The caller holds `lock`, which is free while it waits. `has_items` tells whether the buffer has
    `min_items`.
    """

    def __init__(self, ratio: float, min_items: int, batch: int, lock: Any) -> None:
        self._ratio = ratio
        self._min_items = min_items
        self._tolerance = 2 * batch
        self._changed = threading.Condition(lock)
        self._threads: dict[str, set[threading.Thread]] = {side: set() for side in _OTHER}
        self._balance = 0.0
        self._started = False
        self._steps_to_go = 0
        self._closed = False
        self._warned = False

    def restart(self) -> None:
        """Begins again, for a buffer whose contents were replaced."""
        self._balance = 0.0
        self._started = False
        self._steps_to_go = 0
        self._closed = False
        self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self._changed.notify_all()

    @property
    def allows_sample(self) -> bool:
        return self._balance >= 0

    def wait_to_add(self, has_items: Callable[[], bool], timeout: float | None) -> None:
        self._wait("add", lambda: self._balance <= self._tolerance or not has_items(), timeout)

    def wait_to_sample(self, has_items: Callable[[], bool], timeout: float | None) -> None:
        self._wait("sample", lambda: self.allows_sample and has_items(), timeout)

    def added(self, steps: int, num_items: Callable[[], int]) -> None:
        """Notes some steps. Those that it takes to reach `min_items` pay for nothing."""
        if not self._started:
            self._steps_to_go -= steps
            if self._steps_to_go <= 0:  # Counting waits for the device, so it is done seldom.
                self._steps_to_go = self._min_items - num_items()
            if self._steps_to_go > 0:
                return
            self._started = True
            steps = min(steps, -self._steps_to_go)
        self._balance += self._ratio * steps
        if self.allows_sample:
            self._changed.notify_all()

    def sampled(self, items: int) -> None:
        self._started = True
        self._balance -= items
        self._tolerance = max(self._tolerance, 2 * items)
        self._changed.notify_all()

    def prepare_undo(self) -> Callable[[], None]:
        """Returns a function that takes back all that `sampled` notes from now on.

        The caller must keep the lock until then, so that no other thread's call is taken back.
        """
        started = self._started
        balance = self._balance
        tolerance = self._tolerance

        def undo() -> None:
            self._started = started
            self._balance = balance
            self._tolerance = tolerance

        return undo

    def _wait(self, side: str, ready: Callable[[], bool], timeout: float | None) -> None:
        if timeout is not None and timeout != math.inf:
            checks.real("timeout", timeout)
        thread = threading.current_thread()
        if thread not in self._threads[side]:
            self._threads[side] = {thread, *(x for x in self._threads[side] if x.is_alive())}
        begin = attended = time.monotonic()
        while not self._closed and not ready():
            now = time.monotonic()
            attended = attended if self._deserted(_OTHER[side]) else now
            if timeout is not None and now - begin >= timeout:
                raise TimeoutError(f"{self._cause(side)} It gave up after {timeout} seconds.")
            if timeout is None and now - attended >= GRACE_SECONDS:
                raise RuntimeError(
                    f"{self._cause(side)} But no other thread is left to call {_OTHER[side]}. If "
                    "you will start a new thread, pass timeout=math.inf."
                )
            if timeout is None and now - begin >= WARN_SECONDS and not self._warned:
                self._warned = True
                logging.getLogger("jaxbuf").warning(
                    "%s It has waited %d seconds. If the other thread has stopped, call close.",
                    self._cause(side),
                    now - begin,
                )
            left = math.inf if timeout is None else begin + timeout - now
            self._changed.wait(min(left, _POLL_SECONDS))
            _interrupts.check()
        if self._closed:
            raise ValueError("This ReplayBuffer is closed. Make a new one, or restore it.")

    def _deserted(self, side: str) -> bool:
        """Returns whether a side has lost all its threads, or no thread is left to become one."""
        me = {threading.current_thread()}
        others = self._threads[side] - me or set(filter(_is_users, threading.enumerate())) - me
        return not any(x.is_alive() for x in others)

    def _cause(self, side: str) -> str:
        if side == "sample" and self.allows_sample:
            return f"sample is waiting for the buffer to hold min_items={self._min_items}."
        return (
            f"{side} is waiting for another thread to {_OTHER[side]}, to keep "
            f"samples_per_insert={self._ratio}."
        )
