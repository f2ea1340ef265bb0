"""Finds where episodes end in flat arrays, and how."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from jaxbuf.datasets._table import Table

Terminals = Literal["terminated", "truncated", "final"]
FLAGS = ("terminals", "timeouts", "episode_terminals", "valids", "masks")


class Span(NamedTuple):
    """The rows of one episode."""

    begin: int
    end: int
    terminated: bool
    final: Any
    """The one row of `next_observations` that closes the episode, or None."""


def meaning(keys: Mapping[str, Any], given: Terminals | None, time_limit: int | None) -> Terminals:
    """Returns what `terminals` marks. Unless that is given, the keys tell whose arrays they are."""
    if given is not None:
        if given not in get_args(Terminals):
            raise ValueError(
                f"`terminals` must be one of {get_args(Terminals)}; got {given!r:.80}."
            )
        return given
    if "valids" in keys:
        return "final"
    if "timeouts" in keys or "episode_terminals" in keys or time_limit is not None:
        return "terminated"
    if "next_observations" in keys:
        return "terminated" if "rewards" in keys and "masks" not in keys else "truncated"
    if "rewards" not in keys:
        return "final"
    raise ValueError(
        "The arrays have neither 'timeouts' nor 'next_observations', so a time limit may be "
        "unmarked, or marked as a termination. If it is unmarked, as in D4RL's first files, pass "
        "time_limit=, the most steps of an episode. If 'terminals' marks every end, say as what: "
        "terminals='terminated', 'truncated', or 'final' for a row that holds only the final "
        "observation."
    )


def spans(table: Table, terminals: Terminals, time_limit: int | None) -> Iterator[Span]:
    """Yields the episodes of a table of flags, with both kinds of observations if there are two."""
    start = 0
    for begin in range(0, table.rows, table.block_rows):
        end = min(begin + table.block_rows, table.rows)
        rows = table.read(begin, min(end + 1, table.rows))
        last, dead = _flags(rows, terminals)
        cut = np.zeros_like(last)
        if "next_observations" in rows:
            cut[:-1], cut[-1] = _differ(rows["next_observations"], rows["observations"]), True
        last |= cut
        last[-1] = True  # This is the dataset's last row, or else the next block's first.
        marked = (np.flatnonzero(last[: end - begin]) + begin + 1).tolist()
        for mark in [*marked, end + 1]:
            timed = range(start + time_limit, mark, time_limit) if time_limit else ()
            for stop in [*timed, mark] if mark <= end else timed:
                row = stop - 1 - begin
                # A next observation that equals the following row may be the next episode's first.
                final = _row(rows["next_observations"], row) if cut[row] else None
                yield Span(start, stop, bool(dead[row]), final)
                start = stop


def _flags(rows: dict[str, Any], terminals: Terminals) -> tuple[np.ndarray, np.ndarray]:
    """Returns which rows are flagged as an episode's last, and which would terminate it."""
    flags = {key: rows[key].reshape(-1) != 0 for key in FLAGS if key in rows}
    never = np.zeros_like(flags["terminals"])
    if terminals == "final":
        # OGBench's compact form sets `terminals` on the last step as well as on the row after it.
        last = ~flags["valids"] if "valids" in flags else flags["terminals"]
        dead = never
    else:
        last = flags["terminals"]
        dead = last if terminals == "terminated" else ~flags.get("masks", ~never)
    return last | flags.get("timeouts", never) | flags.get("episode_terminals", never), dead


def _differ(nexts: Any, observations: Any) -> np.ndarray:
    """Returns for each row but the last whether its next observation is not the following row's."""

    def differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype.kind == b.dtype.kind == "f":
            narrow = min(a.dtype, b.dtype, key=lambda x: x.itemsize)
            a, b = a.astype(narrow, copy=False), b.astype(narrow, copy=False)
            unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
        else:
            unequal = a != b
        return np.asarray(unequal.any(tuple(range(1, a.ndim))))

    pairs = zip(jax.tree.leaves(nexts), jax.tree.leaves(observations), strict=True)
    return np.asarray(np.any([differ(a[:-1], b[1:]) for a, b in pairs], 0))


def _row(rows: Any, row: int) -> Any:
    return jax.tree.map(lambda x: x[row : row + 1].copy(), rows)
