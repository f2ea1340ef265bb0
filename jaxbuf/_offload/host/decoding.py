"""Reads a batch's rows from compressed parts: each bundle once, on several threads.

A bundle's *name* is its chunk's number times 2^32, plus its number in that chunk. A batch has
hundreds of them, and as plain integers they do not set off Python's garbage collector.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxbuf._files import bundles
from jaxbuf._files.bundles import Bundles
from jaxbuf._offload.host.index import RowPlaces
from jaxbuf._offload.host.workers import Task
from jaxbuf._offload.requests import LeafRead

Sources = Mapping[int, Bundles]
"""The encoded parts, by their chunks' numbers."""
Started = dict[int, Task[dict[int, memoryview]]]
"""For each bundle's name, the task that decodes it together with others."""


class Decoder:
    """Keeps what it decodes for the last few draws, since their reads are still to come."""

    def __init__(self, most_draws: int) -> None:
        self._most_draws = most_draws
        self._draws: collections.deque[Started] = collections.deque()

    def prefetch(self, sources: Sources, places: RowPlaces) -> None:
        """Starts to decode those of the rows that are in `sources`."""
        _, names = _bundle_names(sources, places)
        needed = np.unique(names).tolist()
        started = self._started(needed)
        for batch in _batches(sources, (name for name in needed if name not in started)):
            started |= dict.fromkeys(batch, Task(functools.partial(_decode, sources, batch)))
        self._draws.append(started)
        self._keep_newest(self._most_draws)

    def gather(
        self,
        sources: Sources,
        places: RowPlaces,
        reads: Sequence[LeafRead],
        outs: Sequence[np.ndarray],
    ) -> None:
        """Fills those rows of `outs` that are in `sources`."""
        if not sources:
            return
        copies = _Copies(sources, places, reads, outs)
        started = self._started(copies.needed)

        def decode_and_copy(batch: list[int]) -> None:
            # Freed at once, the same memory serves the next batch, and is still in the cache.
            for name, content in _decode(sources, batch).items():
                copies.run(name, content)

        missing = _batches(sources, (name for name in copies.needed if name not in started))
        tasks = [Task(functools.partial(decode_and_copy, batch)) for batch in missing]
        try:
            for name, decoding in started.items():
                copies.run(name, decoding.result()[name])
            for task in tasks:
                task.wait()
                task.result()
        finally:  # After an error too, no thread may write to `outs` once this has returned.
            for task in tasks:
                task.cancel()
                task.wait()

    def close(self) -> None:
        self._keep_newest(0)

    def _keep_newest(self, draws: int) -> None:
        while len(self._draws) > draws:
            for task in set(self._draws.popleft().values()):
                task.cancel()

    def _started(self, names: Sequence[int]) -> Started:
        return {name: draw[name] for draw in list(self._draws) for name in names if name in draw}


class _Copies:
    """Plans which bytes of each decoded bundle go to which place in the results."""

    def __init__(
        self,
        sources: Sources,
        places: RowPlaces,
        reads: Sequence[LeafRead],
        outs: Sequence[np.ndarray],
    ) -> None:
        encoded, names = _bundle_names(sources, places)
        source = next(iter(sources.values()))
        row_start = places.row[encoded] % source.bundle_rows * source.row_bytes
        runs = np.hstack([_runs(i, x, encoded, names, row_start) for i, x in enumerate(reads)])
        runs = runs[:, np.argsort(runs[0])]
        needed, firsts = np.unique(runs[0], return_index=True)
        self.needed: list[int] = needed.tolist()
        bounds = itertools.pairwise([*firsts.tolist(), runs.shape[1]])
        self._runs_of = dict(zip(self.needed, itertools.starmap(range, bounds), strict=True))
        self._columns = runs[1:].tolist()
        self._outs = [out.reshape(-1).data for out in outs]

    def run(self, name: int, content: memoryview) -> None:
        """Copies the wanted rows out of one decoded bundle."""
        results, targets, starts, sizes = self._columns
        for i in self._runs_of[name]:
            run = content[starts[i] : starts[i] + sizes[i]]
            self._outs[results[i]][targets[i] : targets[i] + sizes[i]] = run


def _runs(
    result: int, read: LeafRead, encoded: np.ndarray, names: np.ndarray, row_start: np.ndarray
) -> np.ndarray:
    """Returns one read's copies. Rows that follow each other on both sides make one copy.

    Its five rows are the bundle's name, the result's number, the place in the result, the place in
    the bundle, and the size.
    """
    own = (encoded >= read.begin) & (encoded < read.begin + read.rows)
    name = names[own]
    target = (encoded[own] - read.begin) * read.width
    start = row_start[own] + read.offset
    continues = np.diff(name) == 0
    continues &= (np.diff(target) == read.width) & (np.diff(start) == read.width)
    first = np.flatnonzero(np.append(True, ~continues)[: len(name)])
    size = np.diff(first, append=len(name)) * read.width
    return np.array([name[first], np.full(len(first), result), target[first], start[first], size])


def _bundle_names(sources: Sources, places: RowPlaces) -> tuple[np.ndarray, np.ndarray]:
    """Returns which of the rows are in `sources`, and the name of each such row's bundle."""
    encoded = np.flatnonzero(np.isin(places.chunk, list(sources)))
    bundle_rows = next((source.bundle_rows for source in sources.values()), 1)
    return encoded, places.chunk[encoded] << 32 | places.row[encoded] // bundle_rows


def _batches(sources: Sources, names: Iterable[int]) -> Iterator[list[int]]:
    """Cuts bundles into lists that one call can decode."""
    by_dictionary = collections.defaultdict(list)
    for name in names:
        by_dictionary[sources[name >> 32].dictionary].append(name)
    for some in by_dictionary.values():
        source = sources[some[0] >> 32]
        step = bundles.batch_size(source.bundle_rows * source.row_bytes)
        yield from (some[i : i + step] for i in range(0, len(some), step))


def _decode(sources: Sources, names: list[int]) -> dict[int, memoryview]:
    found = bundles.decode([(sources[name >> 32], name & 0xFFFFFFFF) for name in names])
    return dict(zip(names, found, strict=True))
