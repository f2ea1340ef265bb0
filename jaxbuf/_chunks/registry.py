"""Finds a state's store from the handle in the state. These are the functions that XLA calls.

A handle is the store's random 64-bit name and its version. Each change of the store needs the
current version and yields the next, so of two futures of one state only the first can offload.
"""

import atexit
import os
import pathlib
import secrets
from collections.abc import Mapping, Sequence

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._chunks import native, saving
from jaxbuf._chunks.npy import PendingFile, SavedSteps
from jaxbuf._chunks.plan import ChunkPlan
from jaxbuf._chunks.reading import LeafRead, StoreReader, WantedRows
from jaxbuf._chunks.run_folder import RunFolder
from jaxbuf._chunks.store import ABSENT, ChunkStore

HANDLE_SHAPE = ((1, 3), np.uint32)
_readers: dict[int, StoreReader] = {}


def _forget_in_child() -> None:
    """A forked child, such as an environment's worker, has no writer thread, and no claim."""
    for reader in _readers.values():
        if reader.store.writer:
            reader.store.writer.folder.disown()
    _readers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def create(plan: ChunkPlan, directory: pathlib.Path | None, devices: int = 1) -> np.ndarray:
    """Returns the handle of a new, empty store, of which the process may have one per device."""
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
    """Takes blocks, and drops old ones. The result is the next handle.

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
    reads: Mapping[int, Sequence[LeafRead]], operands: list[np.ndarray], results: list[np.ndarray]
) -> None:
    """Fills a result for each read of each group, from the handle, `WantedRows` and any columns."""
    handle, wanted, columns = operands[0], WantedRows(*operands[1:5]), operands[5:]
    reader, outs = find(handle), iter(results)
    for group, some in reads.items():
        reader.gather(group, some, wanted, columns, [next(outs) for _ in some])


def prefetch(operands: list[np.ndarray], results: list[np.ndarray]) -> None:
    """Starts to fetch some rows, from the handle and `WantedRows`. The result is 0."""
    handle, *wanted = operands
    results[0][...] = 0
    if (reader := _readers.get(_name(handle))) is not None:
        reader.prefetch(WantedRows(*wanted))


def export(handle: np.ndarray, handed: np.ndarray, rows: np.ndarray) -> list[PendingFile]:
    """Each stream's last `rows` rows before block number `handed`, held for a checkpoint."""
    return saving.export(find(handle).store, handed, rows)


def load(handle: np.ndarray, source: SavedSteps, size: np.ndarray) -> np.ndarray:
    """Gives a new store each stream's older rows of `size`, and returns how many."""
    return saving.load(find(handle).store, source, size)


def close(handles: np.ndarray) -> None:
    """Takes one handle, or an array of them."""
    with _interrupts.Deferred():
        for handle in handles.reshape(-1, *HANDLE_SHAPE[0]):
            if (reader := _readers.pop(_name(handle), None)) is not None:
                reader.close()


@atexit.register
def drain() -> None:
    """Waits for every file that is being written or deleted."""
    for reader in list(_readers.values()):
        reader.store.drain()
