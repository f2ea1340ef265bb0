"""Keeps Ctrl-C out of code that must run completely or not at all.

Python can raise `KeyboardInterrupt` on its main thread between any two operations. That could be
after a state was donated and before the new one is kept, or after a lock was taken and before its
`with` has begun.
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
    """Within `with Deferred():`, Ctrl-C waits until the outermost such statement has ended.

    The outermost instance installs itself as the SIGINT handler, and later passes the signal on to
    the handler that it replaced. Long work stays responsive by calling `check` wherever it is safe
    to stop.
    """

    _outer: Handler | None = None
    """The handler that this one replaced. It is None if this one was not installed."""
    _arrived = False
    """Whether a Ctrl-C is waiting."""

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
            self._since = time.monotonic()  # It is set first, since a second Ctrl-C may read it.
            self._arrived = True
        elif time.monotonic() - self._since > PATIENCE_SECONDS:
            self._deliver()

    def _deliver(self) -> None:
        """Passes a waiting Ctrl-C on to the replaced handler, which usually raises."""
        if self._arrived and self._outer is not None:
            self._arrived = False
            self._outer(_SIGINT, sys._getframe())


def pending() -> bool:
    """Returns whether a Ctrl-C is waiting for this thread's `with Deferred()` to end."""
    handler = _signal.getsignal(_SIGINT)
    return isinstance(handler, Deferred) and handler._arrived and _on_main_thread()


def check() -> None:
    """Lets a Ctrl-C that is waiting take effect now."""
    if pending():
        _signal.getsignal(_SIGINT)._deliver()


def checking(results: Any) -> Iterator[Any]:
    """Yields the results of a pool's `map`, and lets a waiting Ctrl-C take effect before each.

    A Ctrl-C also cancels the tasks that have not begun.
    """
    with contextlib.closing(results):
        for result in results:
            check()
            yield result


def guard_callbacks() -> None:
    """Makes every later Ctrl-C that lands in a JAX callback wait until the program has returned.

    If it were raised inside the callback, it would reach the user as the text of another error. A
    `with Deferred()` cannot cover JAX's own code around a callback, so this handler stays
    installed. It passes every other Ctrl-C straight on.
    """
    handler = _signal.getsignal(_SIGINT)
    if callable(handler) and not isinstance(handler, Deferred | _Guard) and _on_main_thread():
        _signal.signal(_SIGINT, _Guard(handler))


class _Guard:
    """The SIGINT handler that `guard_callbacks` installs in front of the `outer` one."""

    def __init__(self, outer: Handler) -> None:
        self._outer = outer

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _in_callback(frame):
            sys.setprofile(self._watch)  # Nothing else tells Python that the program has returned.
        else:
            self._outer(number, frame)

    def _watch(self, frame: FrameType, *_: object) -> None:
        """Runs as a profile function, and delivers the Ctrl-C once Python has left the callback."""
        if not _in_callback(frame):
            sys.setprofile(None)
            _signal.getsignal(_SIGINT)(_SIGINT, frame)


def _in_callback(frame: FrameType | None) -> bool:
    """Returns whether `frame`, or any frame that called it, is JAX's code for host callbacks."""
    while frame is not None and frame.f_globals.get("__name__") != "jax._src.callback":
        frame = frame.f_back
    return frame is not None
