"""The storage that keeps everything in the state."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbuf._records import Piece, Source
from jaxbuf._ring import Geometry, Ring, Rows
from jaxbuf._spec import Leaves, Spec
from jaxbuf._storage.base import Arrays, Bound, Storage
from jaxbuf._storage.columns import Span, export_rows, load_rows
from jaxbuf._storage.table import Table


@dataclasses.dataclass(frozen=True)
class Device(Storage):
    """All steps are in the state, on the device. The compiled program has no host callback."""

    def _bind(self, geometry: Geometry, spec: Spec, shards: int) -> Bound:
        return Resident(geometry, spec, range(len(spec.leaves)))

    def _describe(self) -> dict[str, Any]:
        return {"type": "Device"}


class Resident(Bound):
    """Keeps `leaves` on the device for the full capacity."""

    def __init__(self, geometry: Geometry, spec: Spec, leaves: Iterable[int]) -> None:
        self.geometry, self.spec, self.max_rows = geometry, spec, geometry.rows
        self.resident = Table(geometry, spec, leaves)
        self.prefers_runs = self.resident.prefers_runs

    def empty(self) -> Arrays:
        return {"columns": self.resident.empty()}

    def write(
        self, state: Arrays, ring: Ring, count: Array, writes: Sequence[tuple[Rows, Leaves]]
    ) -> tuple[Arrays, Array]:
        columns = state["columns"]
        for rows, leaves in writes:
            columns = self.resident.write(columns, rows, leaves)
        return state | {"columns": columns}, jnp.int32(0)

    def gather(
        self,
        state: Arrays,
        ring: Ring,
        requests: Sequence[tuple[tuple[int, ...], Rows]],
        unbroken: bool = False,
    ) -> list[Leaves]:
        results: list[Leaves] = []
        for leaves, rows in requests:
            empty = {
                i: jnp.zeros((*rows.slot.shape, 0), self.spec.leaves[i].word)
                for i in leaves
                if not self.spec.leaves[i].nbytes
            }
            gathered = self.resident.gather(state["columns"], rows, leaves, unbroken)
            results.append(empty | self.resident.unpack(gathered, leaves))
        return results

    def overwrite(self, state: Arrays, rows: Rows, leaves: Leaves) -> Arrays:
        return state | {"columns": self.resident.overwrite(state["columns"], rows, leaves)}

    def tiers(self, state: Arrays, ring: Ring) -> dict[str, Array]:
        none = jnp.zeros_like(ring.size)
        return {"device_rows": ring.size, "host_rows": none, "disk_rows": none}

    def export(self, state: Arrays, ring: Ring) -> list[Piece]:
        return export_rows(self.resident, state["columns"], Span(ring.cursor, ring.size, ring.size))

    def load(self, source: Source, ring: Ring) -> Arrays:
        return {
            "columns": load_rows(self.resident, source, Span(ring.cursor, ring.size, ring.size))
        }
