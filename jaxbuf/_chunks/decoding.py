"""Reads a batch's rows from compressed parts: each bundle once, on several threads.

A bundle's *name* is its chunk's number times 2^32, plus its number in that chunk. A batch has
hundreds of them, and as plain integers they do not set off Python's garbage collector.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxbuf._chunks.threads import Task
from jaxbuf._files import bundles
from jaxbuf._files.bundles import Bundles

Sources = Mapping[int, Bundles]
"""The encoded parts, by their chunks' numbers."""


class Decoder:
    """Keeps what it decodes for the last `ahead` draws, since their reads are still to come."""

    def __init__(self, ahead: int) -> None:
        self._most = ahead
        self._ahead: collections.deque[dict[int, Task[dict[int, memoryview]]]] = collections.deque()

    def prefetch(self, sources: Sources, owner: np.ndarray, row: np.ndarray) -> None:
        """Starts to decode the rows `row` of the chunks `owner`, for those chunks in `sources`."""
        names = np.unique(_names(sources, owner, row)[1]).tolist()
        started = self._started(names)
        for batch in _batches(sources, (name for name in names if name not in started)):
            started |= dict.fromkeys(batch, Task(functools.partial(_decode, sources, batch)))
        self._ahead.append(started)
        while len(self._ahead) > self._most:
            for task in set(self._ahead.popleft().values()):
                task.cancel()

    def gather(
        self,
        sources: Sources,
        owner: np.ndarray,
        row: np.ndarray,
        reads: Sequence[tuple[int, int, int, int]],
        outs: Sequence[np.ndarray],
    ) -> None:
        """Fills those rows of `outs` that are in `sources`, as `LeafRead`s without a group say."""
        if not sources:
            return
        names, copy = _plan_copies(sources, owner, row, reads, outs)
        started = self._started(names)

        def decode_and_copy(batch: list[int]) -> None:
            # Freed at once, the same memory serves the next batch, and is still in the cache.
            for name, content in _decode(sources, batch).items():
                copy(name, content)

        missing = _batches(sources, (name for name in names if name not in started))
        tasks = [Task(functools.partial(decode_and_copy, batch)) for batch in missing]
        try:
            for name, task in started.items():
                copy(name, task.result()[name])
            for copying in tasks:
                copying.wait()
                copying.result()
        finally:  # After an error too, no thread may write to `outs` once this has returned.
            for copying in tasks:
                if not copying.cancel():
                    copying.wait()

    def _started(self, names: Sequence[int]) -> dict[int, Task[dict[int, memoryview]]]:
        return {x: draw[x] for draw in list(self._ahead) for x in names if x in draw}


def _decode(sources: Sources, names: list[int]) -> dict[int, memoryview]:
    found = bundles.decode([(sources[name >> 32], name & 0xFFFFFFFF) for name in names])
    return dict(zip(names, found, strict=True))


def _batches(sources: Sources, names: Iterable[int]) -> Iterator[list[int]]:
    """Cuts bundles into lists that one call can decode."""
    by_dictionary = collections.defaultdict(list)
    for name in names:
        by_dictionary[sources[name >> 32].dictionary].append(name)
    for some in by_dictionary.values():
        source = sources[some[0] >> 32]
        step = bundles.batch_size(source.each * source.row_bytes)
        yield from (some[i : i + step] for i in range(0, len(some), step))


def _names(sources: Sources, owner: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns which of the rows are in `sources`, and the name of each such row's bundle."""
    places = np.flatnonzero(np.isin(owner, list(sources)))
    each = next((source.each for source in sources.values()), 1)
    return places, owner[places] << 32 | row[places] // each


def _plan_copies(
    sources: Sources,
    owner: np.ndarray,
    row: np.ndarray,
    reads: Sequence[tuple[int, int, int, int]],
    outs: Sequence[np.ndarray],
) -> tuple[list[int], Callable[[int, memoryview], None]]:
    """Returns the bundles that are needed, and a function that copies one's rows into `outs`."""
    (places, names), source, runs = _names(sources, owner, row), next(iter(sources.values())), []
    for number, (begin, count, offset, width) in enumerate(reads):
        some = (places >= begin) & (places < begin + count)
        at, name = (places[some] - begin) * width, names[some]
        start = row[places[some]] % source.each * source.row_bytes + offset
        # Rows that follow each other on both sides are copied as one run.
        joined = (np.diff(name) == 0) & (np.diff(at) == width) & (np.diff(start) == width)
        first = np.flatnonzero(np.append(True, ~joined)[: len(at)])
        size = np.diff(first, append=len(at)) * width
        runs.append([name[first], np.full(len(first), number), at[first], start[first], size])
    table = np.hstack(runs)
    table = table[:, np.argsort(table[0])]
    needed, firsts = (x.tolist() for x in np.unique(table[0], return_index=True))
    bounds = dict(zip(needed, map(range, firsts, [*firsts[1:], table.shape[1]]), strict=False))
    (results, ats, starts, sizes), views = table[1:].tolist(), [x.reshape(-1).data for x in outs]

    def copy(name: int, content: memoryview) -> None:
        for i in bounds[name]:
            views[results[i]][ats[i] : ats[i] + sizes[i]] = content[
                starts[i] : starts[i] + sizes[i]
            ]

    return needed, copy
