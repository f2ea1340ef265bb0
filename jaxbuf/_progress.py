"""A progress line on standard error, for work that turns out to be long."""

import sys
import time
from typing import Self

_QUIET_SECONDS = 1.0


class Progress:
    """A context manager that stays silent for the first second.

    On a terminal or in a notebook it redraws one line; into a log it writes a line now and then.
    """

    def __init__(self, label: str, total: int | None, unit: str, enabled: bool = True) -> None:
        self._label, self._total, self._unit, self._enabled = label, total, unit, enabled
        self._done, self._shown = 0, False
        self._due = time.monotonic() + _QUIET_SECONDS
        self._redraws = sys.stderr.isatty() or "ipykernel" in sys.modules

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._enabled and time.monotonic() >= self._due:
            self._due = time.monotonic() + (0.2 if self._redraws else 10.0)
            self._draw()

    def _draw(self) -> None:
        text = f"{self._done:,}"
        if self._total:
            filled = min(24, 24 * self._done // self._total)
            text = f"[{'#' * filled:<24}] {text} of {self._total:,}"
        begin, end = ("\r", "") if self._redraws else ("", "\n")
        print(f"{begin}{self._label} {text} {self._unit}", end=end, file=sys.stderr, flush=True)
        self._shown = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._shown:
            self._draw()
            if self._redraws:
                print(file=sys.stderr)
