"""Runs a function at the very end of the process, when nothing can use a buffer any more."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import threading
from collections.abc import Callable

_arranged: set[tuple[int, Callable[[], None]]] = set()


def at_the_very_end(function: Callable[[], None]) -> None:
    """Has this process call `function` after its threads and its exit handlers have ended."""
    if (os.getpid(), function) in _arranged:
        return
    _arranged.add((os.getpid(), function))
    atexit.register(id, _CallWhenDropped(function))
    if multiprocessing.parent_process() is not None:
        # A child that `multiprocessing` has forked may end without any exit handler.
        multiprocessing.util.Finalize(None, _call_if_alone, [function], exitpriority=-100)


class _CallWhenDropped:
    """`atexit` lets go of its arguments only after it has called every handler, in any order."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._process = os.getpid()

    def __del__(self) -> None:
        if os.getpid() == self._process:  # `multiprocessing` drops the parent's in a child.
            self._function()


def _call_if_alone(function: Callable[[], None]) -> None:
    """Calls `function` in a forked child, unless one of the user's threads is still working."""
    forked = multiprocessing.get_start_method(allow_none=True) != "spawn"
    others = set(threading.enumerate()) - {threading.current_thread()}
    if forked and all(thread.daemon for thread in others):
        function()
