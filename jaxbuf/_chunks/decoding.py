"""Reads a batch's rows from compressed parts: each bundle once, on several threads."""

import collections
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxbuf._chunks import bundles
from jaxbuf._chunks.bundles import Bundles
from jaxbuf._chunks.threads import Task

BundleName = tuple[Bundles, int]
Decoding = dict[BundleName, tuple[Task[list[memoryview]], int]]
"""For each bundle, the task that decodes it and its place among that task's results."""


class Decoder:
    """Keeps what it decodes for the last `ahead` draws, since their reads are still to come."""

    def __init__(self, ahead: int) -> None:
        self._ahead: collections.deque[Decoding] = collections.deque()
        self._most = ahead

    def prefetch(self, sources: Mapping[int, Bundles], owner: np.ndarray, row: np.ndarray) -> None:
        """Starts to decode the rows `row` of the chunks `owner`, for those chunks in `sources`."""
        self._ahead.append(self._start(_needed(sources, owner, row)[1]))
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
        places, names, which = _needed(sources, owner, row)
        decoding, contents = self._start(names), []
        for name in names:
            task, number = decoding[name]
            contents.append(task.result()[number])
        if not names:
            return
        source = names[0][0]
        byte = row[places] % source.each * source.row_bytes
        for (begin, count, offset, width), out in zip(reads, outs, strict=True):
            some, into = (places >= begin) & (places < begin + count), out.reshape(-1).data
            columns = (which[some], byte[some] + offset, (places[some] - begin) * width)
            for bundle, start, at in zip(*(x.tolist() for x in columns), strict=True):
                into[at : at + width] = contents[bundle][start : start + width]

    def _start(self, names: Sequence[BundleName]) -> Decoding:
        earlier = collections.ChainMap(*list(self._ahead))
        decoding = {name: earlier[name] for name in names if name in earlier} if earlier else {}
        missing = collections.defaultdict(list)
        for name in names:
            if name not in decoding:
                missing[name[0].dictionary].append(name)
        for some in missing.values():
            step = bundles.batch_size(some[0][0].each * some[0][0].row_bytes)
            for batch in (some[i : i + step] for i in range(0, len(some), step)):
                task = Task(functools.partial(bundles.decode, batch))
                decoding |= {name: (task, i) for i, name in enumerate(batch)}
        return decoding


def _needed(
    sources: Mapping[int, Bundles], owner: np.ndarray, row: np.ndarray
) -> tuple[np.ndarray, list[BundleName], np.ndarray]:
    """Returns which rows are in `sources`, the distinct bundles, and each such row's bundle."""
    places = np.flatnonzero(np.isin(owner, list(sources)))
    each = next((source.each for source in sources.values()), 1)
    keys, which = np.unique(owner[places] << 32 | row[places] // each, return_inverse=True)
    return places, [(sources[key >> 32], key & 0xFFFFFFFF) for key in keys.tolist()], which
