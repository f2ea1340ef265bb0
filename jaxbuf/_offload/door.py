"""The one object through which the rest of the package reaches offloading."""

import dataclasses
import pathlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _interrupts, _xla
from jaxbuf._arrays.table import Table
from jaxbuf._files.exchange import PendingFile, SavedSteps
from jaxbuf._offload import handles
from jaxbuf._offload.claims import StoreClaim
from jaxbuf._offload.host import registry, restoring, run_folder, saving, writer
from jaxbuf._offload.host.store import not_fully_mapped
from jaxbuf._offload.native import library
from jaxbuf._offload.plan import COMPRESSED, ChunkPlan
from jaxbuf._offload.program import callback, refusal
from jaxbuf._storage.base import HANDLE, StorageState
from jaxbuf._storage.saving import NewestRows, export_rows, load_rows

T = TypeVar("T")
_REFUSED = (
    "The write was refused before it began, so no step is lost. Free disk space or restore access, "
    "and try again."
)


class Door:
    """Implements `Offload`, which says what each method is for.

    Args:
        plan: The sizes of blocks and chunks.
        recent: The short ring, which holds the newest rows on the device.
        directory: Where `Disk` keeps its chunks. None for `Host`.
    """

    def __init__(self, plan: ChunkPlan, recent: Table, directory: pathlib.Path | None) -> None:
        self.plan = plan
        self.recent = recent
        self._directory = directory
        self.unwritten_head = plan.device_rows
        """The short ring's cursor in a state that no write has led to. In the ring's arithmetic it
        equals 0, and no write gives it, so the mark takes no array of its own."""

    @property
    def reads_can_fail(self) -> bool:
        if COMPRESSED in self.plan.kinds:
            return True
        if self._directory is None:
            return False
        folders = (store.folder for store in not_fully_mapped.copy())
        return any(folder and folder.directory == self._directory for folder in folders)

    @property
    def rows_are_in_memory(self) -> bool:
        """Whether no row is in a file, so that fetching ahead gains nothing."""
        return not (self._directory or self.plan.in_place)

    @property
    def may_lack_room(self) -> bool:
        return bool(writer.failing)

    def memory(self) -> tuple[int, int]:
        return self.plan.memory(files=self._directory is not None)

    def counts(self, size: Array) -> dict[str, Array]:
        on_device = jnp.minimum(size, self.plan.device_rows)
        tier = "disk_rows" if self._directory else "host_rows"
        return {"device_rows": on_device, tier: size - on_device}

    def check_present(self, state: StorageState) -> bool:
        handle = state[HANDLE]
        if isinstance(handle, jax.core.Tracer):
            return False
        if not isinstance(handle, np.ndarray):
            if not handle.is_ready():
                return False  # A program is making it, and waiting would stall the caller.
            if handle.is_fully_replicated and not handle.is_fully_addressable:
                return True  # Only the first process has the store.
        for own in _local_handles(state):
            registry.find(own)
        return True

    def check_room(self, state: StorageState) -> None:
        if not self.may_lack_room or isinstance(state[HANDLE], jax.core.Tracer):
            return
        with _interrupts.Deferred():
            for handle in _local_handles(state):
                found = registry.lookup(handle)
                if found and found.store.writer:
                    with found.store.lock:
                        found.store.writer.check_room(_REFUSED)

    def never_refused(self, write: Callable[..., T]) -> Callable[..., T]:
        return refusal.ruled_out(write)

    def export(self, state: StorageState, size: np.ndarray) -> list[PendingFile]:
        groups = zip(self.plan.records, self.plan.kinds, strict=True)
        compressed = [record for record, kind in groups if kind == COMPRESSED]
        fresh = np.minimum(state["fresh"], size)
        newest = NewestRows(state["head"], size, fresh)
        from_device = export_rows(self.recent, state["recent"], newest, compressed)
        handle = state[HANDLE]
        store = registry.find(handle).store
        from_host = saving.export(store, handles.number(handle), state["handed"], size - fresh)
        return from_host + from_device

    def load(
        self, source: SavedSteps, size: np.ndarray, lanes: int, claim: StoreClaim
    ) -> StorageState:
        (family,) = claim.families
        handle = registry.blank(self._recipe(jax.local_device_count()), family)
        fresh = size.copy()
        if size.max() > self.plan.device_rows:
            handle = registry.branch(handle, lanes)
            fresh -= restoring.load(registry.find(handle).store, source, size)
        head = fresh % self.plan.device_rows
        newest = NewestRows(head, size, np.minimum(size, self.plan.device_rows))
        return {
            "recent": load_rows(self.recent, source, newest, lent=self.plan.in_place),
            "head": head,
            "fresh": fresh,
            "handed": np.zeros_like(fresh),
            HANDLE: handle,
        }

    def new_claim(self) -> StoreClaim:
        self._prepare()
        return StoreClaim({}, frozenset({registry.new_family()}))

    def claim(self, state: StorageState, descendants: bool) -> StoreClaim:
        own = _local_handles(state)
        if not descendants or (_local_values(state["head"]) != self.unwritten_head).any():
            return StoreClaim.of(own)
        # One unwritten lane of a `vmap` looks like the state that all the lanes began from.
        return dataclasses.replace(self.claim_of_init(state), most_lanes=len(own))

    def claim_of_init(self, state: StorageState) -> StoreClaim:
        own = _local_handles(state)
        return StoreClaim.of(own, _families(own))

    def adopt(self, state: StorageState) -> tuple[StorageState, StoreClaim]:
        own = _local_handles(state)
        family = registry.new_family(parents=_families(own))
        adopted = state | {HANDLE: _in_family(state[HANDLE], np.uint32(family))}
        return adopted, StoreClaim.of(own, frozenset({family}))

    def close_in_program(self, state: StorageState) -> None:
        def close(own: Any) -> None:
            # Not its descendants: other devices may still be running on states from this `init`.
            StoreClaim.of(np.asarray(own)).close()

        callback.call_for_effect(close, None, state[HANDLE])

    def begin_family(self, devices: int) -> np.ndarray:
        """Returns the blank handle for `init`, in a process that has so many devices."""
        self._prepare()
        return registry.blank(self._recipe(devices), registry.new_family())

    def _prepare(self) -> None:
        """Raises now if no store could be made later."""
        library.get()
        if self._directory is not None:
            run_folder.prepare(self._directory)

    def _recipe(self, devices: int) -> registry.Recipe:
        return registry.Recipe(self.plan, self._directory, devices)


def _local_values(array: Any) -> np.ndarray:
    """Returns a flat copy of the elements that this process's devices hold."""
    parts = [x.data for x in array.addressable_shards] if isinstance(array, Array) else [array]
    return np.concatenate(jax.device_get(parts), axis=None)


def _local_handles(state: StorageState) -> np.ndarray:
    return handles.each(_local_values(state[HANDLE]))


def _families(own: np.ndarray) -> frozenset[int]:
    """Returns the families of the blank handles. Those of another process mean nothing here."""
    blank = (handle for handle in own if handles.is_blank(handle) and registry.lookup(handle))
    return frozenset(map(handles.number, blank))


@_xla.jit
def _in_family(handle: Array, family: Array) -> Array:
    """Moves the blank handles in an array to another family. The array stays on its devices."""
    is_number = jnp.broadcast_to(np.array([False, False, True]), handle.shape)
    return jnp.where(is_number & handles.is_blank(handle)[..., None], family, handle)
