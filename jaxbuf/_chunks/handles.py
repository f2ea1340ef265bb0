"""The stores of this process, and the handles by which states name them.

A handle is a store's random 64-bit name and its version. Each change of the store needs the current
version and yields the next, so if two writes start from one state, only the first can go on.

A state gets its store when its first block leaves the device. Until then it can be copied freely,
as over the devices of a `pmap`. Its handle is *blank*: it names a store that stays empty, and in
place of a version it holds the number of its *family*, which is all that stems from one `init`.
"""

import atexit
import collections
import dataclasses
import itertools
import math
import os
import pathlib
import secrets
from typing import NamedTuple

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._chunks import native
from jaxbuf._chunks.plan import ChunkPlan
from jaxbuf._chunks.reading import StoreReader
from jaxbuf._chunks.run_folder import RunFolder, prepare
from jaxbuf._chunks.store import ABSENT, ChunkStore

HANDLE_SHAPE = ((1, 3), np.uint32)


class Recipe(NamedTuple):
    """How to make a state's store, in a process that has so many `devices`."""

    plan: ChunkPlan
    directory: pathlib.Path | None
    devices: int


class Entry(NamedTuple):
    reader: StoreReader
    recipe: Recipe
    family: tuple[int, int] | None
    """The blank handle's name and number. None for the empty store that such handles name."""
    lanes: int
    """Among how many lanes of a `vmap` it was made."""


_entries: dict[int, Entry] = {}
_blanks: dict[Recipe, int] = {}
_families = itertools.count()
_last_sizes: collections.deque[tuple[int, int]] = collections.deque(maxlen=4096)
"""The names and sizes of the last stores to close. Nothing orders `stats` before `close`."""


def _forget_in_child() -> None:
    """Drops the stores in a forked child, which has no writer thread and does not own them."""
    for entry in _entries.values():
        if folder := entry.reader.store.folder:
            folder.disown()
    _entries.clear()
    _blanks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def _handle(name: int, number: int) -> np.ndarray:
    return np.array([[name >> 32, name & 0xFFFFFFFF, number]], np.uint32)


def _name(handle: np.ndarray) -> int:
    high, low, _ = handle[0].tolist()
    return high << 32 | low


def _register(
    plan: ChunkPlan, recipe: Recipe, family: tuple[int, int] | None = None, lanes: int = 1
) -> int:
    name, directory = secrets.randbits(64) | 1 << 63, recipe.directory if family else None
    folder = None if directory is None else RunFolder(directory, name)
    _entries[name] = Entry(StoreReader(ChunkStore(name, plan, folder)), recipe, family, lanes)
    return name


def create(plan: ChunkPlan, directory: pathlib.Path | None, devices: int = 1) -> np.ndarray:
    """Returns the blank handle of a new family. It raises now if no store could be made later."""
    native.library()
    if directory is not None:
        prepare(directory)
    if (recipe := Recipe(plan, directory, devices)) not in _blanks:
        empty = dataclasses.replace(plan, rows=0, grace_blocks=0, in_place=False)
        _blanks[recipe] = _register(empty, recipe)
    return _handle(_blanks[recipe], next(_families) % 2**32)


def _entry(handle: np.ndarray) -> Entry:
    if (entry := _entries.get(_name(handle))) is None:
        raise RuntimeError(ABSENT)
    return entry


def find(handle: np.ndarray) -> StoreReader:
    return _entry(handle).reader


def lookup(handle: np.ndarray) -> StoreReader | None:
    """Is `find`, but returns None if the store is absent."""
    entry = _entries.get(_name(handle))
    return entry and entry.reader


def is_blank(handle: np.ndarray) -> bool:
    return _entry(handle).family is None


def branch(handle: np.ndarray, lanes: int) -> np.ndarray:
    """Returns the handle of a new store with the same blocks, for one of so many lanes."""
    reader, recipe, family, _ = _entry(handle)
    plan, number = recipe.plan.among(recipe.devices * lanes), int(handle[0, 2])
    new = _handle(_register(plan, recipe, family or (_name(handle), number), lanes), 0)
    if family is not None:
        try:
            reader.store.copy_into(find(new).store, number)
        except BaseException:
            close(new)
            raise
    return new


def separated(handles: np.ndarray) -> np.ndarray:
    """Returns some lanes' handles, with a copy for each that shares an earlier one's store."""
    own, seen = handles.reshape(-1, *HANDLE_SHAPE[0]).copy(), set()
    for handle in own:
        if (name := _name(handle)) in seen and not is_blank(handle):
            handle[:] = branch(handle, math.prod(handles.shape[:-2]))
        seen.add(name)
    return own.reshape(handles.shape)


def check(handles: np.ndarray) -> None:
    """Raises unless one handle, or each of an array of them, names a store of this process."""
    for handle in handles.reshape(-1, *HANDLE_SHAPE[0]):
        find(handle)


def size(handle: np.ndarray) -> int:
    """Returns the bytes of a store's chunks, or what they were if it has just been closed."""
    reader, name = lookup(handle), _name(handle)
    found = None if reader is None else reader.store.stored_bytes()
    if name not in _entries:
        found = dict(_last_sizes.copy()).get(name)
    if found is None:
        raise RuntimeError(ABSENT)
    return found


def close(handles: np.ndarray, families: bool = True) -> None:
    """Closes the store of one handle, or of each in an array of them.

    With `families`, a blank handle closes the stores that stem from it. That frees the chunks of a
    run whose later states were lost. But a lane that lags is blank too, and must not close those of
    its neighbours, so the stores of a `vmap` need as many handles as it has lanes, all blank.
    """
    with _interrupts.Deferred():
        named = [(_name(x), int(x[0, 2])) for x in handles.reshape(-1, *HANDLE_SHAPE[0])]
        names, roots = {name for name, _ in named}, set(named if families else ())
        widest = len(named) if names <= set(_blanks.values()) else 1
        for name, (reader, _, family, lanes) in _entries.copy().items():
            if family is not None and (name in names or (family in roots and lanes <= widest)):
                _last_sizes.append((name, reader.store.stored_bytes()))
                if _entries.pop(name, None):
                    reader.close()


def names() -> set[int]:
    """Returns the names of the stores that `close` has yet to free."""
    return {name for name, entry in _entries.copy().items() if entry.family is not None}


@atexit.register
def drain() -> None:
    """Waits for every file that is being written or deleted."""
    for entry in _entries.copy().values():
        entry.reader.store.drain()
