"""Says whether the write that is being traced may be refused when the disk's backlog is full.

A write inside the user's compiled loop must be, or the backlog would grow without limit. That ends
the program half way, and loses the state. A write that is called from Python is checked before it
begins instead. Its steps are in memory already, so the store can take them all.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_allowed = contextvars.ContextVar("refusal_allowed", default=True)


def allowed() -> bool:
    return _allowed.get()


def ruled_out(write: Callable[..., T]) -> Callable[..., T]:
    """Returns a new function, to be jitted by itself, in which no write is refused."""

    @functools.wraps(write)
    def never_refused(*arguments: Any) -> T:
        previous = _allowed.set(False)
        try:
            return write(*arguments)
        finally:
            _allowed.reset(previous)

    return never_refused
