"""Finds where episodes end in flat arrays, and how."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from jaxbuf._step import advice
from jaxbuf.datasets import _terminal_runs
from jaxbuf.datasets._table import BlockReader
from jaxbuf.datasets._terminal_runs import TerminalRuns

Terminals = Literal["terminated", "truncated", "final", "arrival"]
FLAGS = ("terminals", "timeouts", "episode_terminals", "valids")
INLINE = ("final", "arrival")
"""The meanings under which an episode's last row is its final observation, and not a step."""


class Span(NamedTuple):
    """The rows of one episode."""

    begin: int
    end: int
    terminated: bool
    final: Any
    """The one row of `next_observations` that closes the episode, or None."""
    repeats: bool
    """Whether it is a single row that is an episode only because `terminals` is set again."""


def meaning(keys: Container[str], given: Terminals | None, time_limit: int | None) -> Terminals:
    """Returns what `terminals` marks. Unless that is given, the keys tell whose arrays they are."""
    if given is not None:
        if given not in get_args(Terminals):
            raise ValueError(
                f"`terminals` must be one of {get_args(Terminals)}; got {given!r:.80}."
            )
        return given
    if "discrete_action" in keys and "version" not in keys:
        raise ValueError(
            "The arrays have 'discrete_action' but no 'version', like d3rlpy's files from before "
            "1.1. Pass terminals='arrival' if a row holds the reward that arrived with its "
            "observation, as d3rlpy then expected, or 'terminated' if it holds the one that its "
            "action earned."
        )
    if "valids" in keys:
        return "final"
    if "timeouts" in keys or "episode_terminals" in keys or time_limit is not None:
        return "terminated"
    if "next_observations" in keys:
        return "terminated" if "rewards" in keys and "masks" not in keys else "truncated"
    if "rewards" not in keys:
        advice.warn(
            "The arrays have no 'rewards', so they are read as OGBench's: a row with 'terminals' "
            "holds only a final observation, and its action is dropped. If that row is a step, as "
            "in most demonstrations, pass terminals='terminated' or terminals='truncated'. For "
            "OGBench's files, pass terminals='final'."
        )
        return "final"
    raise ValueError(
        "The arrays have neither 'timeouts' nor 'next_observations', so a time limit may be "
        "unmarked, or marked as a termination. If episodes have one, as in D4RL's first files, "
        "pass its steps as time_limit=. Otherwise say what 'terminals' marks: "
        "terminals='terminated', 'truncated', or 'final' for a row that holds only the final "
        "observation."
    )


def spans(table: BlockReader, terminals: Terminals, time_limit: int | None) -> Iterator[Span]:
    """Yields the rows of each episode.

    `table` has the flags. It also has `observations` and `next_observations` if a difference
    between them is to end an episode.
    """
    start = 0
    in_run = False  # Whether nothing but `terminals` ended the episode before.
    for begin in range(0, table.rows, table.block_rows):
        end = min(begin + table.block_rows, table.rows)
        rows = table.read(begin, min(end + 1, table.rows))
        last, terminates = _flags(rows, terminals)
        cut = np.zeros_like(last)
        if "next_observations" in rows:
            cut[:-1] = _differ(rows["next_observations"], rows["observations"])
            cut[-1] = True
        flagged = rows["terminals"].reshape(-1) != 0
        only_flagged = flagged & ~cut
        if "timeouts" in rows:
            only_flagged &= rows["timeouts"].reshape(-1) == 0
        last |= cut
        last[-1] = True  # This is the dataset's last row, or else the next block's first.
        marked = (np.flatnonzero(last[: end - begin]) + begin + 1).tolist()
        # The extra mark ends no episode. It lets the time limit cut the rest of the block.
        for mark in [*marked, end + 1]:
            timed = range(start + time_limit, mark, time_limit) if time_limit else ()
            for stop in [*timed, mark] if mark <= end else timed:
                row = stop - 1 - begin
                # A next observation that equals the following row may be the next episode's first.
                final = _row(rows["next_observations"], row) if cut[row] else None
                # Gym's `done`, which old data holds in `terminals`, is also set by the time limit.
                in_time = stop - start != time_limit
                repeats = in_run and stop - start == 1 and bool(flagged[row])
                terminated = bool(terminates[row]) and in_time
                yield Span(start, stop, terminated, final, repeats)
                in_run = in_time and bool(only_flagged[row])
                start = stop


def settle_runs(found: Iterable[Span], choice: TerminalRuns) -> Iterator[Span]:
    """Drops the spans that repeat `terminals`, joins them to their episode, or leaves them."""
    held = None
    for span in found:
        if held is None or not span.repeats or choice == "split":
            if held is not None:
                yield held
            held = span
        elif choice == "last":
            held = span._replace(begin=held.begin, repeats=False)
    if held is not None:
        yield held


def warn_of_runs(found: Iterable[Span]) -> Iterator[Span]:
    """Yields all spans, and then warns of those that repeat `terminals`."""
    repeats = episodes = rows = 0
    for span in found:
        repeats += span.repeats
        episodes += 1
        rows = span.end
        yield span
    _terminal_runs.warn("'terminals'", repeats, episodes, rows)


def _flags(rows: dict[str, Any], terminals: Terminals) -> tuple[np.ndarray, np.ndarray]:
    """Returns which rows are flagged as an episode's last, and which would terminate it."""
    flags = {key: rows[key].reshape(-1) != 0 for key in FLAGS if key in rows}
    never = np.zeros_like(flags["terminals"])
    last = flags["terminals"]
    terminates = last if terminals in ("terminated", "arrival") else never
    if terminals == "final" and "valids" in flags:
        # OGBench's compact form sets `terminals` on the last step as well as on the row after it.
        last = ~flags["valids"]
    last = last | flags.get("timeouts", never) | flags.get("episode_terminals", never)
    return last, terminates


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
