"""The host functions that compiled programs call. Each finds its store by the handle.

Under `vmap`, each operand and result has one more leading axis per `vmap`. An operand that the
lanes share has size 1 there.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxbuf._offload import handles
from jaxbuf._offload.host import receiving, registry, updating
from jaxbuf._offload.host.receiving import HandOver
from jaxbuf._offload.requests import LeafRead, WantedRows

Arrays = list[np.ndarray]
Lanes = Iterable[tuple[Arrays, Arrays]]
"""The operands and the results of each lane."""


def _each_lane(operands: Arrays, results: Arrays, rank: int = 2) -> Lanes:
    """Splits a call into its lanes. In one lane, the first operand has `rank` axes."""
    lanes = results[0].shape[: operands[0].ndim - rank]
    if not lanes:
        return [(operands, results)]
    wide = [np.broadcast_to(x, lanes + x.shape[len(lanes) :]) for x in operands]
    return (([x[i] for x in wide], [x[(*i, ...)] for x in results]) for i in np.ndindex(lanes))


class _Change:
    """One call that changes stores. If it fails, it closes the stores that it has made."""

    def __init__(self, operands: Arrays, results: Arrays) -> None:
        self._operands = operands
        self._results = results
        self._made: set[int] = set()

    def __enter__(self) -> "_Change":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and self._made:
            registry.close(self._made)

    def branch(self, handle: np.ndarray) -> np.ndarray:
        new = registry.branch(handle, lanes=math.prod(self._results[0].shape[:-2]))
        self._made.add(handles.name(new))
        return new

    def lanes(self) -> Lanes:
        """Splits the call into its lanes. One that shares an earlier lane's store gets a copy."""
        shape = self._results[0].shape
        if len(shape) == 2:
            return [(self._operands, self._results)]
        own = np.broadcast_to(self._operands[0], shape).copy()
        seen = set()
        for handle in handles.each(own):
            name = handles.name(handle)
            if name in seen and not handles.is_blank(handle):
                handle[:] = self.branch(handle)
            seen.add(name)
        return _each_lane([own, *self._operands[1:]], self._results)


def receive(may_refuse: bool, operands: Arrays, results: Arrays) -> None:
    """Stores new blocks and drops old ones. It writes the next handle into `results`.

    The operands are the handle; for each stream the blocks that it gives, the blocks to keep, and
    the row at which the given ones begin; and columns with equally many rows of each stream.
    `clear` passes no columns.
    """
    with _Change(operands, results) as change:
        for (handle, (gives, keeps, begins), *columns), (after,) in change.lanes():
            found = registry.find(handle)
            blank = not found.families
            if not gives.any() and (blank or columns):  # With columns, it is another lane's turn.
                after[:] = handle
                continue
            if blank:
                handle = change.branch(handle)
                found = registry.find(handle)
            block_rows = found.store.plan.block_rows
            blocks = [_as_blocks(column, block_rows) for column in columns]
            hand_over = HandOver(gives, keeps, begins // block_rows, blocks)
            version = receiving.receive(found.store, handles.number(handle), hand_over, may_refuse)
            after[:] = handle
            after[0, 2] = version


def _as_blocks(column: np.ndarray, block_rows: int) -> np.ndarray:
    """Returns a column as `[blocks, rows, bytes]`, without its blank last row if it has one."""
    rows = column[: len(column) - len(column) % block_rows]
    return rows.reshape(-1, block_rows, column.shape[1]).view(np.uint8)


def update(leaves: Sequence[LeafRead], may_refuse: bool, operands: Arrays, results: Arrays) -> None:
    """Writes rows. The operands are the handle, `WantedRows` and each leaf's new values."""
    with _Change(operands, results) as change:
        for (handle, *rest), (after,) in change.lanes():
            after[:] = handle
            found = registry.find(handle)
            if found.families:
                wanted = WantedRows(*rest[:4])
                values = [x.view(np.uint8) for x in rest[4:]]
                version = handles.number(handle)
                after[0, 2] = updating.update(
                    found.store, version, wanted, leaves, values, may_refuse
                )


def gather(reads: Sequence[LeafRead], operands: Arrays, results: Arrays) -> None:
    """Fills one result for each read. The operands are the handle, `WantedRows` and any columns."""
    for (handle, *rest), outs in _each_lane(operands, results):
        reader = registry.find(handle).reader
        wanted = WantedRows(*rest[:4])
        for group in sorted({read.group for read in reads}):
            own = [i for i, read in enumerate(reads) if read.group == group]
            own_reads = [reads[i] for i in own]
            own_outs = [outs[i] for i in own]
            reader.gather(handles.number(handle), own_reads, wanted, rest[4:], own_outs)


def gather_packed(reads: Sequence[LeafRead], operands: Arrays, results: Arrays) -> None:
    """Runs `gather` with one transfer each way.

    The operand is the handle, the counters and the rows, flattened. The result is the leaves'
    bytes, joined.
    """
    ends = np.cumsum([read.rows * read.width for read in reads])
    for (request,), (packed,) in _each_lane(operands, results, rank=1):
        handle = request[None, :3].view(np.uint32)
        streams = registry.find(handle).store.plan.streams
        fresh, handed, rows = np.split(request[3:], [streams, 2 * streams])
        wanted = WantedRows(rows.reshape(2, -1), np.zeros_like(fresh), fresh, handed)
        gather(reads, [handle, *wanted], np.split(packed.view(np.uint8), ends[:-1]))


def prefetch(operands: Arrays, results: Arrays) -> None:
    """Starts to fetch rows. The operands are the handle and `WantedRows`, and the result is 0."""
    results[0][...] = 0
    for (handle, *wanted), _ in _each_lane(operands, results):
        if found := registry.lookup(handle):
            found.reader.prefetch(WantedRows(*wanted))


def stored_bytes(operands: Arrays, results: Arrays) -> None:
    """Sets the result to the size of the chunks of the store that the operand names."""
    for (handle,), (size,) in _each_lane(operands, results):
        size[...] = registry.stored_bytes(handle)
