"""Finds a state's store from the handle in the state. These are the functions that XLA calls.

A handle is the store's random 64-bit name and its version. Each change of the store needs the
current version and yields the next, so if two writes start from one state, only the first can hand
blocks over.
"""

import atexit
import collections
import os
import pathlib
import secrets
from collections.abc import Sequence

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._chunks import native, saving, updating
from jaxbuf._chunks.npy import PendingFile, SavedSteps
from jaxbuf._chunks.plan import ChunkPlan
from jaxbuf._chunks.reading import LeafRead, StoreReader, WantedRows
from jaxbuf._chunks.run_folder import RunFolder
from jaxbuf._chunks.store import ABSENT, ChunkStore

HANDLE_SHAPE = ((1, 3), np.uint32)
_readers: dict[int, StoreReader] = {}
_last_sizes: collections.deque[tuple[int, int]] = collections.deque(maxlen=4096)
"""The names and sizes of the last stores to close. Nothing orders `stats` before `close`."""


def _forget_in_child() -> None:
    """Drops the stores in a forked child, which has no writer thread and does not own them."""
    for reader in _readers.values():
        if reader.store.folder:
            reader.store.folder.disown()
    _readers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def create(plan: ChunkPlan, directory: pathlib.Path | None, devices: int = 1) -> np.ndarray:
    """Creates an empty store and returns its handle. The process may have `devices` of them."""
    name = secrets.randbits(64) | 1 << 63
    native.library()  # If it is required and missing, that is raised before a folder is made.
    folder = None if directory is None else RunFolder(directory, name)
    _readers[name] = StoreReader(ChunkStore(name, plan.among(devices), folder))
    return np.array([[name >> 32, name & 0xFFFFFFFF, 0]], np.uint32)


def _name(handle: np.ndarray) -> int:
    high, low, _ = handle[0].tolist()
    return high << 32 | low


def find(handle: np.ndarray) -> StoreReader:
    if (reader := _readers.get(_name(handle))) is None:
        raise RuntimeError(ABSENT)
    return reader


def check(handles: np.ndarray) -> None:
    """Raises unless one handle, or each of an array of them, names a store of this process."""
    for handle in handles.reshape(-1, *HANDLE_SHAPE[0]):
        find(handle)


def receive(operands: list[np.ndarray], results: list[np.ndarray]) -> None:
    """Stores new blocks and drops old ones. It writes the next handle into `results`.

    The operands are the handle; for each stream the blocks that it gives, the blocks to keep, and
    the row at which the given ones begin; and columns with equally many rows of each stream.
    """
    handle, (gives, keeps, begins), *columns = operands
    store = find(handle).store
    rows = store.plan.block_rows
    # This leaves out the blank row, if there is one.
    blocks = [x[: len(x) - len(x) % rows].reshape(-1, rows, x.shape[1]) for x in columns]
    blocks = [x.view(np.uint8) for x in blocks]
    version = store.receive(int(handle[0, 2]), gives, keeps, begins // rows, blocks)
    results[0][0] = (*handle[0, :2], version)


def gather(
    reads: Sequence[LeafRead], operands: list[np.ndarray], results: list[np.ndarray]
) -> None:
    """Fills one result for each read. The operands are the handle, `WantedRows` and any columns."""
    reader, wanted, columns = find(operands[0]), WantedRows(*operands[1:5]), operands[5:]
    for group in sorted({read.group for read in reads}):
        some = [pair for pair in zip(reads, results, strict=True) if pair[0].group == group]
        version = int(operands[0][0, 2])
        reader.gather(version, [x for x, _ in some], wanted, columns, [out for _, out in some])


def gather_packed(
    reads: Sequence[LeafRead], operands: list[np.ndarray], results: list[np.ndarray]
) -> None:
    """Is `gather` with one operand and one result, each of which holds all the others' words."""
    handle, rest = operands[0][None, :3].view(np.uint32), operands[0][3:]
    streams = find(handle).store.plan.streams
    fresh, handed, rows = np.split(rest, [streams, 2 * streams])
    ends = np.cumsum([read.rows * read.width for read in reads])
    outs = np.split(results[0].view(np.uint8), ends[:-1])
    gather(reads, [handle, rows.reshape(2, -1), np.zeros_like(fresh), fresh, handed], outs)


def update(
    leaves: Sequence[LeafRead], operands: list[np.ndarray], results: list[np.ndarray]
) -> None:
    """Writes rows. The operands are the handle, `WantedRows` and each leaf's new values."""
    handle, wanted = operands[0], WantedRows(*operands[1:5])
    values = [x.view(np.uint8) for x in operands[5:]]
    version = updating.update(find(handle).store, int(handle[0, 2]), wanted, leaves, values)
    results[0][0] = (*handle[0, :2], version)


def stored_bytes(operands: list[np.ndarray], results: list[np.ndarray]) -> None:
    """Sets the result to the size of the chunks of the store that the operand names."""
    name = _name(operands[0])
    reader = _readers.get(name)
    size = None if reader is None else reader.store.stored_bytes()
    if name not in _readers:  # It was closed, perhaps just now.
        size = dict(_last_sizes.copy()).get(name)
    if size is None:
        raise RuntimeError(ABSENT)
    results[0][...] = size


def prefetch(operands: list[np.ndarray], results: list[np.ndarray]) -> None:
    """Starts to fetch rows. The operands are the handle and `WantedRows`, and the result is 0."""
    handle, *wanted = operands
    results[0][...] = 0
    if (reader := _readers.get(_name(handle))) is not None:
        reader.prefetch(WantedRows(*wanted))


def export(handle: np.ndarray, handed: np.ndarray, rows: np.ndarray) -> list[PendingFile]:
    """Pins and returns, for a save, each stream's last `rows` rows before block `handed`."""
    return saving.export(find(handle).store, int(handle[0, 2]), handed, rows)


def load(handle: np.ndarray, source: SavedSteps, size: np.ndarray) -> np.ndarray:
    """Loads the older of each stream's `size` saved rows into a new store, and returns how many."""
    return saving.load(find(handle).store, source, size)


def close(handles: np.ndarray) -> None:
    """Closes the store of one handle, or of each in an array of them."""
    with _interrupts.Deferred():
        for handle in handles.reshape(-1, *HANDLE_SHAPE[0]):
            name = _name(handle)
            if (reader := _readers.get(name)) is not None:
                _last_sizes.append((name, reader.store.stored_bytes()))
            if (reader := _readers.pop(name, None)) is not None:
                reader.close()


@atexit.register
def drain() -> None:
    """Waits for every file that is being written or deleted."""
    for reader in list(_readers.values()):
        reader.store.drain()
