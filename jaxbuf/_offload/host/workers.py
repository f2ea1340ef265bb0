"""The background threads that write and fetch files. All the stores of a process share them."""

import concurrent.futures
import contextlib
import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jaxbuf._offload import cpus

T = TypeVar("T")
Future = concurrent.futures.Future


class _Job(NamedTuple):
    due: float
    order: int
    future: Future[Any]
    work: Callable[[], Any]


class Pool:
    """Runs jobs on at most `size` threads, which start when they are needed.

    Unlike a `ThreadPoolExecutor` it can delay a job, and its threads go on working during exit
    handlers, in which a user may still use a buffer. `submit` raises a `RuntimeError` only if the
    pool has no thread and cannot start one. If it `defers`, its threads do not interrupt others.
    """

    def __init__(self, name: str, size: int, defers: bool = False) -> None:
        self._name = name
        self._size = size
        self._defers = defers
        self.reset()

    def reset(self) -> None:
        """Forgets all threads and jobs. A forked child has none of its parent's."""
        self._lock = threading.Lock()
        self._jobs: list[_Job] = []
        self._order = itertools.count()
        self._threads: set[threading.Thread] = set()
        self._idle: list[threading.Condition] = []
        """What each idle thread waits on. The last to fall idle wakes first: its core is warm."""

    def submit(self, work: Callable[[], T], delay: float = 0.0) -> Future[T]:
        """Runs `work` on the first thread that is free after `delay` seconds."""
        job = _Job(time.monotonic() + delay, next(self._order), Future(), work)
        with self._lock:
            if self._idle:
                self._idle.pop().notify()
            elif len(self._threads) < (1 if delay else self._size):
                self._add_thread()
            heapq.heappush(self._jobs, job)
        return job.future

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python is ending, or the system allows no more threads.
            if not self._threads:
                raise
        else:
            self._threads.add(thread)

    def dismiss(self) -> None:
        """Ends the threads and waits for them, unless a job is still to run."""
        with self._lock:
            if not all(job.future.cancelled() for job in self._jobs):
                return
            dismissed = self._threads
            self._threads = set()
            self._jobs.clear()
            while self._idle:
                self._idle.pop().notify()
        for thread in dismissed:
            thread.join()

    def _serve(self) -> None:
        if self._defers:
            _defer_to_running_threads()
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Waits for a job and runs it. Returns False if this thread was dismissed instead."""
        job = self._next_job()
        if job is not None and job.future.set_running_or_notify_cancel():
            try:
                job.future.set_result(job.work())
            except BaseException as error:
                job.future.set_exception(error)
        return job is not None

    def _next_job(self) -> _Job | None:
        thread = threading.current_thread()
        with self._lock:
            while thread in self._threads:
                remaining = self._jobs[0].due - time.monotonic() if self._jobs else None
                if remaining is not None and remaining <= 0:
                    return heapq.heappop(self._jobs)
                wakeup = threading.Condition(self._lock)
                self._idle.append(wakeup)
                wakeup.wait(remaining)
                if wakeup in self._idle:
                    self._idle.remove(wakeup)
        return None


def _defer_to_running_threads() -> None:
    """Keeps this thread from taking, when it wakes, the core of the program that has woken it."""
    if hasattr(os, "SCHED_BATCH"):  # It keeps its fair share of the CPU.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


WRITING = Pool("jaxbuf-writer", min(max(cpus.usable(), 2), 8), defers=True)
"""Seals full chunks, and deletes dead ones."""
FETCHING = Pool("jaxbuf-prefetch", 4)
"""Waits for the disk on behalf of `draw`."""
POOLS = (WRITING, FETCHING)
