"""The host functions that compiled programs call. Each finds its store by the handle.

Under `vmap`, each operand and result has one more leading axis per `vmap`. An operand that the
lanes share has size 1 there.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxbuf._offload import handles
from jaxbuf._offload.host import receiving, registry, updating
from jaxbuf._offload.host.receiving import HandOver
from jaxbuf._offload.requests import HostCall, LeafRead, WantedRows

Arrays = list[np.ndarray]
Lanes = Iterable[tuple[Arrays, Arrays]]
"""The operands and the results of each lane."""


def _each_lane(call: HostCall, rank: int = 2) -> Lanes:
    """Returns the lanes that are still to be served. In one, the first operand has `rank` axes."""
    operands, results, first_lane = call
    lanes = results[0].shape[: operands[0].ndim - rank]
    if not lanes:
        return [(operands, results)]
    wide = [np.broadcast_to(x, lanes + x.shape[len(lanes) :]) for x in operands]
    remaining = itertools.islice(np.ndindex(lanes), first_lane, None)
    return (([x[i] for x in wide], [x[(*i, ...)] for x in results]) for i in remaining)


class _Change:
    """One call that changes stores. If it fails, it closes the stores that it has made."""

    def __init__(self, call: HostCall) -> None:
        self._call = call
        self._made: set[int] = set()

    def __enter__(self) -> "_Change":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and self._made:
            registry.close(self._made)

    def branch(self, handle: np.ndarray) -> np.ndarray:
        new = registry.branch(handle, lanes=math.prod(self._call.results[0].shape[:-2]))
        self._made.add(handles.name(new))
        return new

    def lanes(self) -> Lanes:
        """Splits the call into its lanes. One that shares an earlier lane's store gets a copy."""
        operands, results, _ = self._call
        shape = results[0].shape
        if len(shape) == 2:
            return [(operands, results)]
        own = np.broadcast_to(operands[0], shape).copy()
        seen = set()
        for handle in handles.each(own):
            name = handles.name(handle)
            if name in seen and not handles.is_blank(handle):
                handle[:] = self.branch(handle)
            seen.add(name)
        return _each_lane(self._call._replace(operands=[own, *operands[1:]]))


def receive(places: tuple[LeafRead, ...], may_refuse: bool, call: HostCall) -> None:
    """Stores new blocks and drops old ones. The result is the next handle.

    The operands are the handle, and the counts and the columns of a `HandOver`.
    """
    with _Change(call) as change:
        for (handle, counts, *columns), (after,) in change.lanes():
            found = registry.find(handle)
            blank = not found.families
            gives_nothing = not np.count_nonzero(counts[0])
            if gives_nothing and (blank or columns):  # With columns, it is another lane's turn.
                after[:] = handle
                continue
            if blank:
                handle = change.branch(handle)
                found = registry.find(handle)
            hand_over = HandOver(counts, places, columns)
            version = receiving.receive(found.store, handles.number(handle), hand_over, may_refuse)
            after[:] = handle
            after[0, 2] = version


def update(leaves: Sequence[LeafRead], may_refuse: bool, call: HostCall) -> None:
    """Writes rows. The operands are the handle, `WantedRows` and `[N, 1, words]` for each leaf."""
    with _Change(call) as change:
        for (handle, *rest), (after,) in change.lanes():
            after[:] = handle
            found = registry.find(handle)
            if found.families:
                wanted = WantedRows(*rest[:4])
                values = [x[:, 0].view(np.uint8) for x in rest[4:]]
                version = handles.number(handle)
                after[0, 2] = updating.update(
                    found.store, version, wanted, leaves, values, may_refuse
                )


def gather(reads: Sequence[LeafRead], call: HostCall) -> None:
    """Fills one result for each read. The operands are the handle, `WantedRows` and any columns."""
    for (handle, *rest), outs in _each_lane(call):
        reader = registry.find(handle).reader
        reader.gather(handles.number(handle), reads, WantedRows(*rest[:4]), rest[4:], outs)


def gather_packed(reads: Sequence[LeafRead], call: HostCall) -> None:
    """Runs `gather` with one transfer each way.

    The operand is the handle, the counters and the rows, flattened. The result is the leaves'
    bytes, joined.
    """
    ends = np.cumsum([read.rows * read.width for read in reads])
    for (request,), (packed,) in _each_lane(call, rank=1):
        handle = request[None, :3].view(np.uint32)
        streams = registry.find(handle).store.plan.streams
        fresh, handed, rows = np.split(request[3:], [streams, 2 * streams])
        wanted = WantedRows(rows.reshape(2, -1), np.zeros_like(fresh), fresh, handed)
        gather(reads, HostCall([handle, *wanted], np.split(packed.view(np.uint8), ends[:-1])))


def gather_for_card(reads: Sequence[LeafRead], call: HostCall) -> None:
    """Runs `gather` for the CUDA handler, which has filled the last result itself."""
    gather(reads, call._replace(results=call.results[:-1]))


def prefetch(reads: Sequence[LeafRead], call: HostCall) -> None:
    """Starts to fetch rows. The operands are the handle and `WantedRows`, and the result is 0."""
    call.results[0][...] = 0
    for (handle, *wanted), _ in _each_lane(call):
        if found := registry.lookup(handle):
            found.reader.prefetch(reads, WantedRows(*wanted))


def stored_bytes(call: HostCall) -> None:
    """Sets the result to the size of the chunks of the store that the operand names."""
    for (handle,), (size,) in _each_lane(call):
        size[...] = registry.stored_bytes(handle)
