"""Reads a batch's rows from compressed parts: each bundle once, on several threads."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxbuf._chunks import bundles
from jaxbuf._chunks.bundles import Bundles
from jaxbuf._chunks.threads import Task

BundleName = tuple[Bundles, int]
Copy = tuple[memoryview, int, int, int]
"""A result, the byte in it to copy to, the byte of a bundle to copy from, and how many."""


class Decoder:
    """Keeps what it decodes for the last `ahead` draws, since their reads are still to come."""

    def __init__(self, ahead: int) -> None:
        self._most = ahead
        # For each draw and each bundle: the task that decodes it, and its place in the result.
        self._ahead: collections.deque[dict[BundleName, tuple[Task, int]]] = collections.deque()

    def prefetch(self, sources: Mapping[int, Bundles], owner: np.ndarray, row: np.ndarray) -> None:
        """Starts to decode the rows `row` of the chunks `owner`, for those chunks in `sources`."""
        names = _needed(sources, owner, row)[1]
        started = self._started(names)
        for batch in _batches([name for name in names if name not in started]):
            task = Task(functools.partial(bundles.decode, batch))
            started |= {name: (task, i) for i, name in enumerate(batch)}
        self._ahead.append(started)
        while len(self._ahead) > self._most:
            for task, _ in self._ahead.popleft().values():
                task.cancel()

    def gather(
        self,
        sources: Mapping[int, Bundles],
        owner: np.ndarray,
        row: np.ndarray,
        reads: Sequence[tuple[int, int, int, int]],
        outs: Sequence[np.ndarray],
    ) -> None:
        """Fills those rows of `outs` that are in `sources`, as `LeafRead`s without a group say."""
        copies = _copies(sources, owner, row, reads, outs)
        started = self._started(list(copies))

        def copy(name: BundleName, content: memoryview) -> None:
            for into, at, start, size in copies[name]:
                into[at : at + size] = content[start : start + size]

        def decode_and_copy(batch: list[BundleName]) -> None:
            # Freed at once, the same memory serves the next batch, and is still in the cache.
            for name, content in zip(batch, bundles.decode(batch), strict=True):
                copy(name, content)

        missing = _batches([name for name in copies if name not in started])
        tasks = [Task(functools.partial(decode_and_copy, batch)) for batch in missing]
        try:
            for name, (task, number) in started.items():
                copy(name, task.result()[number])
            for task in tasks:
                task.wait()
                task.result()
        finally:  # After an error too, no thread may write to `outs` once this has returned.
            for task in tasks:
                if not task.cancel():
                    task.wait()

    def _started(self, names: Sequence[BundleName]) -> dict[BundleName, tuple[Task, int]]:
        return {x: draw[x] for draw in list(self._ahead) for x in names if x in draw}


def _batches(names: Sequence[BundleName]) -> Iterator[list[BundleName]]:
    """Cuts bundles into lists that one call can decode."""
    by_dictionary = collections.defaultdict(list)
    for name in names:
        by_dictionary[name[0].dictionary].append(name)
    for some in by_dictionary.values():
        step = bundles.batch_size(some[0][0].each * some[0][0].row_bytes)
        yield from (some[i : i + step] for i in range(0, len(some), step))


def _needed(
    sources: Mapping[int, Bundles], owner: np.ndarray, row: np.ndarray
) -> tuple[np.ndarray, list[BundleName], np.ndarray]:
    """Returns which rows are in `sources`, the distinct bundles, and each such row's bundle."""
    places = np.flatnonzero(np.isin(owner, list(sources)))
    each = next((source.each for source in sources.values()), 1)
    keys, which = np.unique(owner[places] << 32 | row[places] // each, return_inverse=True)
    return places, [(sources[key >> 32], key & 0xFFFFFFFF) for key in keys.tolist()], which


def _copies(
    sources: Mapping[int, Bundles],
    owner: np.ndarray,
    row: np.ndarray,
    reads: Sequence[tuple[int, int, int, int]],
    outs: Sequence[np.ndarray],
) -> dict[BundleName, list[Copy]]:
    """Plans the copies out of each bundle. Rows that follow each other on both sides are one."""
    places, names, which = _needed(sources, owner, row)
    copies: list[list[Copy]] = [[] for _ in names]
    for (begin, count, offset, width), out in zip(reads, outs, strict=True):
        if not (some := (places >= begin) & (places < begin + count)).any():
            continue
        source, into = names[0][0], out.reshape(-1).data
        at, bundle = (places[some] - begin) * width, which[some]
        start = row[places[some]] % source.each * source.row_bytes + offset
        joined = (np.diff(bundle) == 0) & (np.diff(at) == width) & (np.diff(start) == width)
        first = np.flatnonzero(np.append(True, ~joined))
        columns = (bundle[first], at[first], start[first], np.diff(first, append=len(at)) * width)
        for number, *copy in zip(*(x.tolist() for x in columns), strict=True):
            copies[number].append((into, *copy))
    return dict(zip(names, copies, strict=True))
