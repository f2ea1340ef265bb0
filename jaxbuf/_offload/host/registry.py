"""The stores of this process. It alone makes and closes them, and finds them by their handles.

Every store belongs to a *family*: the one in the blank handle that it was made from. `init` and a
restore each begin a family. A family can have children, so that a caller can tell the stores that
it has caused from those of the other states that stem from the same `init`.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
import pathlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._offload import handles
from jaxbuf._offload.host import ending, receiving, workers, writer
from jaxbuf._offload.host.history import ABSENT
from jaxbuf._offload.host.reading import StoreReader
from jaxbuf._offload.host.run_folder import RunFolder
from jaxbuf._offload.host.store import ChunkStore, not_fully_mapped
from jaxbuf._offload.native import library
from jaxbuf._offload.plan import ChunkPlan


class Recipe(NamedTuple):
    """How to make a state's store, in a process that has so many `devices`."""

    plan: ChunkPlan
    directory: pathlib.Path | None
    devices: int


class Registered(NamedTuple):
    store: ChunkStore
    reader: StoreReader
    recipe: Recipe
    families: frozenset[int]
    """The store's family and that family's ancestors. The store of blank handles has none."""
    lanes: int
    """Among how many lanes of a `vmap` it was made."""


_registered: dict[int, Registered] = {}
_blank_names: dict[Recipe, int] = {}
_family_numbers = itertools.count()
_parents: dict[int, tuple[int, ...]] = {}
"""The parents of each family that has any."""
_lingering: set[ChunkStore] = set()
"""Closed stores in which a save still holds a chunk."""
_last_sizes: collections.deque[tuple[int, int]] = collections.deque(maxlen=4096)
"""The names and sizes of the last stores to close. Nothing orders `stats` before `close`."""


def new_family(parents: Collection[int] = ()) -> int:
    family = next(_family_numbers) % 2**32
    if parents:
        _parents[family] = tuple(parents)
    return family


def _with_ancestors(family: int) -> frozenset[int]:
    found: set[int] = set()
    generation = {family}
    while generation:
        found |= generation
        generation = {parent for child in generation for parent in _parents.get(child, ())} - found
    return frozenset(found)


def blank(recipe: Recipe, family: int) -> np.ndarray:
    """Returns a blank handle, from which `branch` makes stores."""
    if recipe not in _blank_names:
        empty = dataclasses.replace(recipe.plan, rows=0, grace_blocks=0, in_place=False)
        name = handles.new_name(blank=True)
        _register(name, ChunkStore(name, empty, None), recipe, frozenset())
        _blank_names[recipe] = name
    return handles.make(_blank_names[recipe], family)


def branch(handle: np.ndarray, lanes: int) -> np.ndarray:
    """Returns the handle of a new store with the same blocks, for one of so many lanes."""
    source = find(handle)
    recipe = source.recipe
    name = handles.new_name(blank=False)
    folder = None if recipe.directory is None else RunFolder(recipe.directory, name)
    store = ChunkStore(name, recipe.plan.among(recipe.devices * lanes), folder)
    families = source.families or _with_ancestors(handles.number(handle))
    _register(name, store, recipe, families, lanes)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(close, {name})
        if folder is not None:
            with contextlib.suppress(OSError):  # The writer tries again, and the chunks wait.
                folder.make()
        if source.families:
            receiving.copy(source.store, handles.number(handle), into=store)
        on_failure.pop_all()
    return handles.make(name, 0)


def _register(
    name: int, store: ChunkStore, recipe: Recipe, families: frozenset[int], lanes: int = 1
) -> None:
    ending.at_the_very_end(_close_at_exit)
    _registered[name] = Registered(store, StoreReader(store), recipe, families, lanes)


def lookup(handle: np.ndarray) -> Registered | None:
    return _registered.get(handles.name(handle))


def find(handle: np.ndarray) -> Registered:
    """Is `lookup`, but raises if the store is not in this process."""
    found = lookup(handle)
    if found is None:
        raise RuntimeError(ABSENT)
    return found


def version(name: int) -> int | None:
    """Returns a store's present version, or None if it is closed."""
    found = _registered.get(name)
    return None if found is None else found.store.history.version


def stored_bytes(handle: np.ndarray) -> int:
    """Returns the bytes of a store's chunks, or what they were if it has just been closed."""
    found = lookup(handle)
    size = None if found is None else found.store.stored_bytes()
    if lookup(handle) is None:
        size = dict(_last_sizes.copy()).get(handles.name(handle))
    if size is None:
        raise RuntimeError(ABSENT)
    return size


def names(families: Collection[int] | None = None, most_lanes: float = math.inf) -> set[int]:
    """Returns the names of the stores that are still to be closed: all, or some families'."""
    return {
        name
        for name, found in _registered.copy().items()
        if found.families and found.lanes <= most_lanes
        if families is None or not found.families.isdisjoint(families)
    }


def close(closing: Collection[int]) -> None:
    """Closes the stores that have these names. After the last store, the threads end too."""
    with _interrupts.Deferred():
        for name in closing:
            found = _registered.get(name)
            if found is None or not found.families:
                continue
            _last_sizes.append((name, found.store.stored_bytes()))
            if _registered.pop(name, None):
                found.store.close()
                found.reader.close()
                _lingering.add(found.store)
        for store in _lingering.copy():
            store.settle_dropped_pins()
            if store.is_freed:
                _lingering.discard(store)
        if not names():
            for pool in workers.POOLS:
                pool.dismiss()


def drain() -> None:
    """Waits for every file that is being written or deleted."""
    for found in _registered.copy().values():
        found.store.drain()


def _close_at_exit() -> None:
    library.stop()
    close(names())
    for store in _lingering.copy():  # No save can finish any more.
        if store.folder:
            store.folder.remove()


def _forget_in_child() -> None:
    """Drops the stores in a forked child, which has none of the threads and does not own them."""
    for store in (*(found.store for found in _registered.values()), *_lingering):
        if store.folder:
            store.folder.unlock()
    for known in (_registered, _blank_names, _lingering, writer.failing, not_fully_mapped):
        known.clear()
    for pool in workers.POOLS:
        pool.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
