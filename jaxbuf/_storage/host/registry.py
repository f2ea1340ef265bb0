"""Finds a state's store from the handle in the state. These are the functions that XLA calls.

A handle is the store's random 64-bit name and its version. Each change of the store needs the
current version and yields the next, so of two futures of one state only the first can offload.
"""

import atexit
import os
import pathlib
import secrets
from collections.abc import Sequence

import numpy as np

from jaxbuf._storage.host import reading
from jaxbuf._storage.host.namespace import Namespace
from jaxbuf._storage.host.plan import Plan
from jaxbuf._storage.host.store import Store

HANDLE_SHAPE = ((1, 3), np.uint32)
_stores: dict[int, Store] = {}
if hasattr(os, "register_at_fork"):
    # A forked child, such as an environment's worker, has no writer thread to wait for at exit.
    os.register_at_fork(after_in_child=_stores.clear)


def create(plan: Plan, directory: pathlib.Path | None) -> np.ndarray:
    """The handle of a new, empty store."""
    name = secrets.randbits(64)
    _stores[name] = Store(plan, None if directory is None else Namespace(directory, name))
    return np.array([[name >> 32, name & 0xFFFFFFFF, 0]], np.uint32)


def _name(handle: np.ndarray) -> int:
    high, low, _ = handle[0].tolist()
    return high << 32 | low


def find(handle: np.ndarray) -> Store:
    if (store := _stores.get(_name(handle))) is None:
        raise RuntimeError(
            "This state's chunks are not in this process: it was closed, or it was saved as a "
            "plain pytree, which leaves the chunks out. Save a Host or Disk buffer with "
            "jaxbuf.save or jaxbuf.SaveArgs."
        )
    return store


def receive(operands: list[np.ndarray], results: list[np.ndarray]) -> None:
    """Each column holds equally many rows of each stream, whose blocks start at `begins`."""
    handle, (gives, keeps, begins), *columns = operands
    store = find(handle)
    rows = store.plan.block_rows
    # This leaves out the blank row, if there is one.
    blocks = [x[: len(x) - len(x) % rows].reshape(-1, rows, x.shape[1]) for x in columns]
    version = store.receive(int(handle[0, 2]), gives, keeps, begins // rows, blocks)
    results[0][0] = (*handle[0, :2], version)


def read(
    reads: Sequence[reading.Read], operands: list[np.ndarray], results: list[np.ndarray]
) -> None:
    handle, place, *near = operands
    reading.fill(find(handle), place, near, reads, results)


def close(handles: np.ndarray) -> None:
    """Takes one handle, or an array of them."""
    for handle in handles.reshape(-1, *HANDLE_SHAPE[0]):
        if (store := _stores.pop(_name(handle), None)) is not None:
            store.close()


@atexit.register
def drain() -> None:
    """Waits for every file that is being written or deleted."""
    for store in list(_stores.values()):
        store.drain()
