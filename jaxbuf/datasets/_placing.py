"""Decides which rows of a checkpoint go to which stream of another buffer.

Rows are placed in runs of whole episodes, the newest first. So the number of runs depends on the
number of streams, and not on the number of episodes.

A run is *headless* if it begins in mid-episode. A buffer can record that only for the oldest rows
of a stream. Anywhere else, the run's first row is taken for the beginning of an episode.
"""

import bisect
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._runtime.core import Core
from jaxbuf._timeline.ring import FIRST, LAST
from jaxbuf._views.episodes import Episodes
from jaxbuf.datasets._saved_rows import SavedRows, closing

_RUNS = 8192
"""About how many runs the rows are cut into."""
_RUNS_PER_STREAM = (2, 64)
"""The bounds on each stream's share of those runs."""


class RowRun(NamedTuple):
    """The rows `begin:end` of the saved stream `source`. The first is never a closing row."""

    source: int
    begin: int
    end: int


class DoesNotFit(ValueError):
    """The rows fit the buffer in total, but not its streams."""


class Placing:
    """Places the rows in streams that already hold `sizes` rows, which `overwrite` may replace."""

    def __init__(self, saved: SavedRows, core: Core, sizes: Sequence[int], overwrite: bool) -> None:
        self._saved = saved
        self._core = core
        self._overwrite = overwrite
        self._whole_episodes = isinstance(core.config.view, Episodes)
        self._needs_heads = self._whole_episodes or core.item.lookback > 0
        """Whether the view needs an episode's beginning, to return it whole or to stack frames."""
        capacity = core.rows * core.streams
        timelines = [self._newest(RowRun(i, 0, n), n) for i, n in enumerate(saved.sizes)]
        counts = [self._rows(x) for x in timelines]
        self.clears = overwrite and any(sizes) and sum(counts) >= capacity
        """Whether no row of the given state would remain, so that it is to be cleared first."""
        if overwrite and sum(counts) > capacity:
            counts = _newest_shares(counts, capacity)
            timelines = [self._newest(x, n) for x, n in zip(timelines, counts, strict=True)]
        self._sizes = [0] * core.streams if self.clears else sizes
        self._room = [core.rows - (0 if overwrite else size) for size in self._sizes]
        self._emptiest = sorted((size, stream) for stream, size in enumerate(self._sizes))
        """A heap of `(size, stream)` for the streams that can still take a run."""
        self.runs: list[list[RowRun]] = [[] for _ in sizes]
        """What each stream gets, the newest first."""
        self.left_out = 0
        """The steps that are left out because the view needs their episode's beginning."""
        same = len(counts) == core.streams
        if same and all(n <= room for n, room in zip(counts, self._room, strict=True)):
            self._keep_streams(timelines)
        else:
            self._deal_all(timelines, sum(counts))

    def headless(self) -> np.ndarray:
        """Returns which streams are empty, and get a headless run as their oldest."""
        oldest = zip(self.runs, self._sizes, strict=True)
        return np.array([bool(x) and not size and self._lacks_head(x[-1]) for x, size in oldest])

    def steps(self) -> int:
        """Returns the number of steps that were placed."""
        return sum(count_steps(self._saved, run) for runs in self.runs for run in runs)

    def _keep_streams(self, timelines: list[RowRun]) -> None:
        """Gives each saved stream to the buffer's stream with the same number."""
        for stream, run in enumerate(timelines):
            if self._needs_heads and self._sizes[stream]:
                rest, run = self._split(run)
                self.left_out += count_steps(self._saved, rest)
            if run.begin < run.end:
                self.runs[stream].append(run)

    def _deal_all(self, timelines: list[RowRun], total: int) -> None:
        """Spreads the saved streams over the buffer's: whole episodes first, then headless runs."""
        streams = max(len(timelines), self._core.streams)
        rows = max(total // streams // int(np.clip(_RUNS // streams, *_RUNS_PER_STREAM)), 1)
        headless, whole = zip(*map(self._split, timelines), strict=True)
        sizes = self._saved.sizes
        share = -(-total // self._core.streams)
        batches = (self._batches(run, rows) for run in whole)
        for run in heapq.merge(*batches, key=lambda x: sizes[x.source] - x.end):
            self._deal(run, share)
        if self._needs_heads:
            self._emptiest = sorted(x for x in self._emptiest if not self._sizes[x[1]])
        for run in sorted(headless, key=lambda x: x.begin - x.end):
            self._deal(run, share)

    def _batches(self, run: RowRun, rows: int) -> Iterator[RowRun]:
        """Cuts whole episodes into runs of at least `rows` rows, the newest first."""
        source, begin, end = run
        while begin < end:
            first = self._saved.first(source, begin, end - rows + 1, backward=True) or begin
            yield RowRun(source, first, end)
            end = first

    def _deal(self, run: RowRun, share: int) -> None:
        """Gives a run to the emptiest stream, and any rows that do not fit there to the next.

        `share` is each stream's even share of all rows. It limits only a run that `_spreads`.
        """
        _interrupts.check()
        most = share if self._spreads(run) else self._core.rows
        while run.begin < run.end and self._emptiest:
            size, stream = self._emptiest[0]
            part = self._newest(run, min(self._room[stream], most))
            if part.begin > run.begin:  # Cut between two episodes, if the part has such a place.
                first = self._saved.first(*part)
                if first is not None:
                    part = part._replace(begin=first)
            if part.begin == part.end:
                heapq.heappop(self._emptiest)
                continue
            must_be_oldest = self._needs_heads and self._lacks_head(part)
            if must_be_oldest and (self._sizes[stream] or self._whole_episodes):
                # The view could not use this part, so its episode is left out.
                first = self._saved.first(*run, backward=True)
                if first is not None:
                    self._give_up(run._replace(begin=first))
                    run = run._replace(end=first)
                    continue
            self.runs[stream].append(part)
            rows = self._rows(part)
            self._room[stream] -= rows
            heapq.heappop(self._emptiest)
            if self._room[stream] and not must_be_oldest:
                heapq.heappush(self._emptiest, (size + rows, stream))
            run = run._replace(end=part.begin)
        if run.begin < run.end:
            self._give_up(run)

    def _spreads(self, run: RowRun) -> bool:
        """Returns whether a run may be cut anywhere, to spread it evenly over the streams.

        That holds if its saved stream has no episode ends, and the buffer does not need any.
        """
        if self._core.takes_final or self._core.rules.needs_flags or run.begin == run.end:
            return False
        size = self._saved.sizes[run.source]
        if run.end < size or self._saved.flags(run.source, size - 1, size)[0] & LAST:
            return False
        return self._saved.first(run.source, 1, size, backward=True) is None

    def _give_up(self, run: RowRun) -> None:
        """Leaves out a run that found no place, or raises `DoesNotFit` if that is not allowed."""
        if self._needs_heads and (self._overwrite or self._lacks_head(run)):
            self.left_out += count_steps(self._saved, run)
        elif not self._overwrite:
            raise DoesNotFit(
                f"The dataset does not fit: {self._rows(run):,} rows must go to one stream, and "
                f"the emptiest has {max(self._room):,} of its {self._core.rows:,} free. Raise the "
                "capacity, use fewer streams, or pass overwrite=True to keep the newest."
            )

    def _split(self, run: RowRun) -> tuple[RowRun, RowRun]:
        """Returns a run's headless part and its whole episodes. Either may be empty."""
        first = self._saved.first(*run)
        first = run.end if first is None else first
        return run._replace(end=first), run._replace(begin=first)

    def _lacks_head(self, run: RowRun) -> bool:
        """Returns whether a run begins in mid-episode."""
        return not self._saved.flags(run.source, run.begin, run.begin + 1)[0] & FIRST

    def _rows(self, run: RowRun) -> int:
        """Returns the rows that a run takes in the buffer."""
        return run.end - run.begin if self._core.takes_final else count_steps(self._saved, run)

    def _newest(self, run: RowRun, rows: int) -> RowRun:
        """Returns as many of a run's newest rows as take at most `rows` rows in the buffer."""
        source, begin, end = run
        if self._core.takes_final:
            begin = max(begin, end - rows)
        elif rows < end - begin:
            for low, flags in self._saved.tiles(*run, backward=True):
                steps = np.flatnonzero(~closing(flags))
                if len(steps) > rows:
                    begin = low + int(steps[-1 - rows]) + 1
                    break
                rows -= len(steps)
        # A closing row means nothing without its step.
        if begin < end and closing(self._saved.flags(source, begin, begin + 1))[0]:
            begin += 1
        return RowRun(source, begin, end)


def count_steps(saved: SavedRows, run: RowRun) -> int:
    """Returns how many of a run's rows are not closing rows."""
    return sum(int(np.count_nonzero(~closing(flags))) for _, flags in saved.tiles(*run))


def _newest_shares(counts: list[int], total: int) -> list[int]:
    """Cuts the longest of `counts` to one length, give or take 1, so that their sum is `total`."""
    array = np.array(counts)
    lengths = range(max(counts) + 1)
    most = bisect.bisect_right(lengths, total, key=lambda n: np.minimum(array, n).sum()) - 1
    shares = np.minimum(array, most)
    shares[np.flatnonzero(array > most)[: total - shares.sum()]] += 1
    return shares.tolist()
