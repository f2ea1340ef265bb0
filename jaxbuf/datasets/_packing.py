"""Packs runs of steps from any source into the arguments of `extend`.

Each call of `extend` gets one *piece*: `[length, streams]` steps, padded and masked. All pieces
have one shape, so that `extend` is not compiled again.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbuf._step.spec import Spec, is_key
from jaxbuf._timeline.ring import TERMINATED, TRUNCATED

CLOSED = 1 << 7
"""The bit of `StepRun.ends` for a last step whose closing row is to be stored too."""

LeafReader = Callable[[np.ndarray], list[Any]]
"""A function that returns each leaf's `[N, ...]` values at `[N]` addresses of a source."""


class StepRun(NamedTuple):
    """Some steps that follow each other in one stream. They may span many episodes."""

    read: LeafReader
    """Runs that share a reader are read in one call, with the steps before the closing rows."""
    addresses: np.ndarray
    """Where `read` finds each step. A step's closing row is at the next address."""
    ends: np.ndarray
    """For each step that ends an episode, `TERMINATED` or `TRUNCATED`, and perhaps `CLOSED`."""
    priorities: np.ndarray | None = None
    """Either all the runs of a load have priorities, or none has."""

    def part(self, steps: slice) -> "StepRun":
        priorities = None if self.priorities is None else self.priorities[steps]
        return StepRun(self.read, self.addresses[steps], self.ends[steps], priorities)


class Packer:
    """Keeps a queue of runs for each stream, and cuts pieces of `length` steps from their fronts.

    One `extend` gives a closing row to all the episodes that it ends, or to none of them. `closes`
    says which kind of piece to make until the steps call for the other.
    """

    def __init__(self, spec: Spec, length: int, streams: int, closes: bool) -> None:
        self._spec = spec
        self._length = length
        self._closes = closes
        self._queues = [_Queue(length) for _ in range(streams)]
        self._piece_order = np.arange(length * streams, dtype=np.int32).reshape(length, streams).T
        """For each stream and time, the step's place in a flattened piece."""

    def add(self, stream: int, runs: Iterator[StepRun]) -> None:
        """Appends runs to a stream's queue. They are taken from the iterator only as needed."""
        self._queues[stream].add(runs)

    def is_full(self, stream: int) -> bool:
        """Returns whether a stream has enough steps to fill its part of a piece."""
        return self._queues[stream].steps >= self._length

    def has_steps(self) -> bool:
        return any(queue.steps for queue in self._queues)

    def pack(self) -> dict[str, Any]:
        """Takes the next piece from the queues, and returns it as the arguments of `extend`."""
        ends = np.zeros((len(self._queues), self._length), np.uint8)
        for queue, row in zip(self._queues, ends, strict=True):
            queue.copy_ends(row)
        counts = self._choose_counts(ends)
        mask = np.arange(self._length) < counts[:, None]
        ends *= mask
        runs = []
        for queue, count in zip(self._queues, counts.tolist(), strict=True):
            runs += queue.take(count)

        arguments = self._read(runs, self._piece_order[mask], ends[mask] & CLOSED != 0)
        arguments["terminated"] = ends.T & TERMINATED != 0
        arguments["truncated"] = ends.T & TRUNCATED != 0
        arguments["mask"] = mask.T
        if given := [run.priorities for run in runs if run.priorities is not None]:
            priorities = np.zeros(mask.shape, np.float32)
            priorities[mask] = np.concatenate(given)
            arguments["priority"] = priorities.T
        return arguments

    def _choose_counts(self, ends: np.ndarray) -> np.ndarray:
        """Decides whether the piece closes its episodes, and returns each stream's steps in it.

        A stream stops before an end of the other kind. The kind that lets more steps through wins.
        """
        waiting = np.minimum([queue.steps for queue in self._queues], self._length)

        def counts_if(closes: bool) -> np.ndarray:
            stops = (ends != 0) & ((ends & CLOSED != 0) != closes)
            return np.where(stops.any(axis=1), stops.argmax(axis=1), waiting)

        counts = counts_if(self._closes)
        if counts.sum() < waiting.sum():
            others = counts_if(not self._closes)
            if others.sum() > counts.sum():
                self._closes = not self._closes
                return others
        return counts

    def _read(self, runs: list[StepRun], places: np.ndarray, closed: np.ndarray) -> dict[str, Any]:
        """Reads `runs` into the arguments `steps` and, if the piece closes its episodes, `final`.

        `places` and `closed` have an element for each step of the runs.
        """
        streams = len(self._queues)
        steps = _Padded(self._spec, self._length, streams)
        finals = _Padded(self._spec, self._length, streams) if self._closes else None
        begin = 0
        for read, group in itertools.groupby(runs, operator.attrgetter("read")):
            addresses = np.concatenate([run.addresses for run in group])
            count = len(addresses)
            own = slice(begin, begin + count)
            (closing,) = closed[own].nonzero()
            if closing.size:
                addresses = np.concatenate([addresses, addresses[closing] + 1])
            leaves = read(addresses)
            steps.fill(places[own], leaves, slice(count))
            if finals is not None and closing.size:
                finals.fill(places[own][closing], leaves, slice(count, None))
            begin += count
        if finals is None:
            return {"steps": steps.tree()}
        return {"steps": steps.tree(), "final": finals.tree()}


class _Queue:
    """The runs that wait for one stream. It takes runs until it holds `ahead` steps."""

    def __init__(self, ahead: int) -> None:
        self._ahead = ahead
        self._runs: collections.deque[StepRun] = collections.deque()
        self._later: collections.deque[Iterator[StepRun]] = collections.deque()
        self.steps = 0
        """The steps that it holds, not counting those that the iterators have yet to yield."""

    def add(self, runs: Iterator[StepRun]) -> None:
        self._later.append(runs)
        self._refill()

    def copy_ends(self, into: np.ndarray) -> None:
        """Copies the `ends` of the first steps, as many as fit."""
        at = 0
        for run in self._runs:
            ends = run.ends[: len(into) - at]
            into[at : at + len(ends)] = ends
            at += len(ends)

    def take(self, count: int) -> list[StepRun]:
        """Removes the first `count` steps, and returns them."""
        taken = []
        self.steps -= count
        while count:
            run = self._runs.popleft()
            if len(run.ends) > count:
                self._runs.appendleft(run.part(slice(count, None)))
                run = run.part(slice(count))
            taken.append(run)
            count -= len(run.ends)
        self._refill()
        return taken

    def _refill(self) -> None:
        while self._later and self.steps < self._ahead:
            run = next(self._later[0], None)
            if run is None:
                self._later.popleft()
            elif len(run.ends):
                self._runs.append(run)
                self.steps += len(run.ends)


class _Padded:
    """The leaves of one piece. They are zero wherever no step is filled in."""

    def __init__(self, spec: Spec, length: int, streams: int) -> None:
        self._spec = spec
        self._length = length
        self._streams = streams
        self._keys = {i for i, leaf in enumerate(spec.leaves) if is_key(leaf.dtype)}
        """NumPy cannot hold random keys, so these leaves are kept as their `key_data`."""
        self._columns = []
        for i, leaf in enumerate(spec.leaves):
            shape = (length * streams, *leaf.shape)
            if i in self._keys:
                self._columns.append(np.zeros((*shape, leaf.dtype.itemsize // 4), np.uint32))
            else:
                self._columns.append(np.zeros(shape, leaf.dtype))

    def fill(self, places: np.ndarray, leaves: list[Any], rows: slice) -> None:
        """Copies some `rows` of each leaf to `places` in the flattened piece."""
        where = self._slice_if_regular(places)
        for i, leaf in enumerate(leaves):
            values = jax.random.key_data(leaf) if i in self._keys else leaf
            if not isinstance(values, np.ndarray):
                values = jax.device_get(values)
            self._columns[i][where] = values[rows]

    def _slice_if_regular(self, places: np.ndarray) -> np.ndarray | slice:
        """Returns `places` as a slice, which is faster, if they follow each other in one stream."""
        first = int(places[0])
        last = int(places[-1])
        # Places are sorted by stream and then by time, so the first and the last decide it.
        if last - first == (len(places) - 1) * self._streams:
            return slice(first, last + 1, self._streams)
        return places

    def tree(self) -> Any:
        """Returns the piece as steps with the leading axes `[length, streams]`."""
        leaves: list[Any] = [
            column.reshape(self._length, self._streams, *column.shape[1:])
            for column in self._columns
        ]
        for i in self._keys:
            data = jax.device_put(leaves[i])
            leaves[i] = jax.random.wrap_key_data(data, dtype=self._spec.leaves[i].dtype)
        return self._spec.tree.unflatten(leaves)
