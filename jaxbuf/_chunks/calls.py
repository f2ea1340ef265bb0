"""What programs and checkpoints ask of a state's store, which they name by its handle.

The functions of `operands` and `results` are those that XLA calls. Under `vmap`, each array has one
more leading axis per `vmap`, of size 1 where the lanes share an operand.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxbuf._chunks import handles, saving, updating
from jaxbuf._chunks.handles import find
from jaxbuf._chunks.reading import LeafRead, WantedRows
from jaxbuf._files.npy import PendingFile, SavedSteps

Arrays = list[np.ndarray]


def _each_lane(operands: Arrays, results: Arrays, rank: int = 2) -> Iterable[tuple[Arrays, Arrays]]:
    """Returns each lane's operands and results. In one lane, the first operand has `rank` axes."""
    if not (lanes := results[0].shape[: operands[0].ndim - rank]):
        return [(operands, results)]
    whole = [np.broadcast_to(x, lanes + x.shape[len(lanes) :]) for x in operands]
    return (([x[i] for x in whole], [x[(*i, ...)] for x in results]) for i in np.ndindex(lanes))


def _each_writer(operands: Arrays, results: Arrays) -> Iterable[tuple[Arrays, Arrays]]:
    """Is `_each_lane` for a call that changes stores, and so needs no two lanes to share one."""
    if results[0].ndim > 2:
        own = handles.separated(np.broadcast_to(operands[0], results[0].shape))
        operands = [own, *operands[1:]]
    return _each_lane(operands, results)


def receive(operands: Arrays, results: Arrays) -> None:
    """Stores new blocks and drops old ones. It writes the next handle into `results`.

    The operands are the handle; for each stream the blocks that it gives, the blocks to keep, and
    the row at which the given ones begin; and columns with equally many rows of each stream.
    """
    for (handle, (gives, keeps, begins), *columns), (after,) in _each_writer(operands, results):
        blank, due = handles.is_blank(handle), gives.any()
        if not due and (blank or columns):  # With columns, it is another lane's turn.
            after[:] = handle
            continue
        if blank:
            handle = handles.branch(handle, lanes=math.prod(results[0].shape[:-2]))
        store = find(handle).store
        rows = store.plan.block_rows
        # This leaves out the blank row, if there is one.
        blocks = [x[: len(x) - len(x) % rows].reshape(-1, rows, x.shape[1]) for x in columns]
        blocks = [x.view(np.uint8) for x in blocks]
        version = store.receive(int(handle[0, 2]), gives, keeps, begins // rows, blocks)
        after[0] = (*handle[0, :2], version)


def gather(reads: Sequence[LeafRead], operands: Arrays, results: Arrays) -> None:
    """Fills one result for each read. The operands are the handle, `WantedRows` and any columns."""
    for (handle, *rest), outs in _each_lane(operands, results):
        reader, wanted, columns = find(handle), WantedRows(*rest[:4]), rest[4:]
        for group in sorted({read.group for read in reads}):
            some = [pair for pair in zip(reads, outs, strict=True) if pair[0].group == group]
            own, into = zip(*some, strict=True)
            reader.gather(int(handle[0, 2]), own, wanted, columns, into)


def gather_packed(reads: Sequence[LeafRead], operands: Arrays, results: Arrays) -> None:
    """Is `gather` with one operand and one result, each of which holds all the others' words."""
    ends = np.cumsum([read.rows * read.width for read in reads])
    for (request,), (packed,) in _each_lane(operands, results, rank=1):
        handle = request[None, :3].view(np.uint32)
        streams = find(handle).store.plan.streams
        fresh, handed, rows = np.split(request[3:], [streams, 2 * streams])
        outs = np.split(packed.view(np.uint8), ends[:-1])
        gather(reads, [handle, rows.reshape(2, -1), np.zeros_like(fresh), fresh, handed], outs)


def update(leaves: Sequence[LeafRead], operands: Arrays, results: Arrays) -> None:
    """Writes rows. The operands are the handle, `WantedRows` and each leaf's new values."""
    for (handle, *rest), (after,) in _each_writer(operands, results):
        after[:] = handle
        if not handles.is_blank(handle):
            wanted, values = WantedRows(*rest[:4]), [x.view(np.uint8) for x in rest[4:]]
            store, version = find(handle).store, int(handle[0, 2])
            after[0, 2] = updating.update(store, version, wanted, leaves, values)


def stored_bytes(operands: Arrays, results: Arrays) -> None:
    """Sets the result to the size of the chunks of the store that the operand names."""
    for (handle,), (size,) in _each_lane(operands, results):
        size[...] = handles.size(handle)


def prefetch(operands: Arrays, results: Arrays) -> None:
    """Starts to fetch rows. The operands are the handle and `WantedRows`, and the result is 0."""
    results[0][...] = 0
    for (handle, *wanted), _ in _each_lane(operands, results):
        if reader := handles.lookup(handle):
            reader.prefetch(WantedRows(*wanted))


def export(handle: np.ndarray, handed: np.ndarray, rows: np.ndarray) -> list[PendingFile]:
    """Pins and returns, for a save, each stream's last `rows` rows before block `handed`."""
    return saving.export(find(handle).store, int(handle[0, 2]), handed, rows)


def load(handle: np.ndarray, source: SavedSteps, size: np.ndarray) -> np.ndarray:
    """Loads the older of each stream's `size` saved rows into a new store, and returns how many."""
    return saving.load(find(handle).store, source, size)
