"""Moves a shard's steps into and out of a checkpoint: the resident leaves, and all the others."""

from typing import Any

from jaxbuf._files.exchange import PendingFile, SavedSteps
from jaxbuf._storage.base import ShardStorage, StorageState
from jaxbuf._storage.door import Claim
from jaxbuf._storage.saving import NewestRows, export_rows, load_rows


def export(storage: ShardStorage, state: StorageState, ring: Any) -> list[PendingFile]:
    """Returns the files to write. They hold the rows as they are now, despite later writes."""
    resident = export_rows(storage.resident, state["columns"], _all_rows(ring))
    offloaded = storage.offload.export(state, ring.size) if storage.offload else []
    return offloaded + resident


def load(
    storage: ShardStorage, source: SavedSteps, ring: Any, lanes: int, claim: Claim
) -> StorageState:
    """Builds one shard's storage from saved steps.

    `lanes` is the number of lanes in the state. `claim` owns any chunks that this makes, so that
    they are freed if the restore fails.
    """
    offloaded = storage.offload.load(source, ring.size, lanes, claim) if storage.offload else {}
    return offloaded | {"columns": load_rows(storage.resident, source, _all_rows(ring))}


def _all_rows(ring: Any) -> NewestRows:
    return NewestRows(ring.cursor, ring.size, ring.size)
