"""The threads on which all stores decode and copy."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
COUNT = min(os.cpu_count() or 1, 8)


@functools.cache
def _pool(process: int) -> concurrent.futures.Executor:  # A forked child needs its own.
    return concurrent.futures.ThreadPoolExecutor(COUNT, "jaxbuf-worker")


class Task(Generic[T]):
    """Work that begins in the background. Whoever needs it before it has begun does it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._results = work, list[T]()
        try:
            self._future = _pool(os.getpid()).submit(self._work)
        except RuntimeError:  # Python is ending.
            self._future = concurrent.futures.Future()
            self._future.cancel()

    def cancel(self) -> bool:
        return self._future.cancel()

    def wait(self) -> None:
        """Waits until the threads have ended the work, unless it was cancelled."""
        with contextlib.suppress(concurrent.futures.CancelledError):
            self._future.exception()

    def result(self) -> T:
        if not self.cancel():
            return self._future.result()
        self._results = self._results or [self._work()]
        return self._results[0]
