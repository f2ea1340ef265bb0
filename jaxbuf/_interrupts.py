"""Keeps Ctrl-C out of code that must run wholly or not at all.

Python raises `KeyboardInterrupt` on its main thread, between any two operations: after a state was
donated and before the new one is kept, or after a lock was taken and before its `with` has begun.
"""

import _signal  # The wrappers in `signal` take ten times as long, and these calls are frequent.
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_SIGINT = _signal.SIGINT
PATIENCE_SECONDS = 30.0
"""A second Ctrl-C, this long after the first, gets through: something must be stuck."""
Handler = Callable[[int, FrameType | None], Any]


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Deferred:
    """Within `with Deferred():`, Ctrl-C waits for the end of the outermost such block.

    Long work stays responsive by calling `check` wherever it is safe to stop.
    """

    _outer: Handler | None = None
    _arrived = False

    def __enter__(self) -> None:
        if _on_main_thread():
            handler = _signal.getsignal(_SIGINT)
            if callable(handler) and not isinstance(handler, Deferred):
                self._outer = handler
                _signal.signal(_SIGINT, self)

    def __exit__(self, *error: object) -> None:
        if self._outer is not None:
            _signal.signal(_SIGINT, self._outer)
            self._deliver()

    def __call__(self, *_: object) -> None:
        if not self._arrived:
            self._arrived, self._since = True, time.monotonic()
        elif time.monotonic() - self._since > PATIENCE_SECONDS:
            self._deliver()

    def _deliver(self) -> None:
        if self._arrived and self._outer is not None:
            self._arrived = False
            self._outer(_SIGINT, sys._getframe())


def pending() -> bool:
    """Returns whether a Ctrl-C is waiting for this thread's `Deferred` block to end."""
    handler = _signal.getsignal(_SIGINT)
    return isinstance(handler, Deferred) and handler._arrived and _on_main_thread()


def check() -> None:
    """Lets a Ctrl-C that is waiting take effect now."""
    if pending():
        _signal.getsignal(_SIGINT)._deliver()


def checking(results: Any) -> Iterator[Any]:
    """Yields the results of a pool's `map`. Ctrl-C takes effect between two, and ends the rest."""
    with contextlib.closing(results):
        for result in results:
            check()
            yield result


def guard_callbacks() -> None:
    """Makes every later Ctrl-C that lands in a JAX callback wait until the program has returned.

    Raised inside the callback, it would reach the user as the text of another error. JAX's own
    lines around a callback are out of reach of a `with` block, so this handler stays in place. It
    passes every other Ctrl-C straight on.
    """
    handler = _signal.getsignal(_SIGINT)
    if callable(handler) and not isinstance(handler, Deferred | _Guard) and _on_main_thread():
        _signal.signal(_SIGINT, _Guard(handler))


class _Guard:
    def __init__(self, outer: Handler) -> None:
        self._outer = outer

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _in_callback(frame):
            sys.setprofile(self._watch)  # Nothing else tells Python that the program has returned.
        else:
            self._outer(number, frame)

    def _watch(self, frame: FrameType, *_: object) -> None:
        if not _in_callback(frame):
            sys.setprofile(None)
            _signal.getsignal(_SIGINT)(_SIGINT, frame)


def _in_callback(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") != "jax._src.callback":
        frame = frame.f_back
    return frame is not None
