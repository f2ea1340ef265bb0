"""The protocol of a storage, and the shard's storage that keeps its leaves on the device."""

import abc
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbuf._arrays.geometry import Geometry, RowRequest, Rows
from jaxbuf._arrays.table import Table, arrange
from jaxbuf._step.spec import Leaves, Spec
from jaxbuf._storage.door import Offload, StorageState
from jaxbuf._timeline.ring import Placement, Ring

HANDLE = "handle"
"""The key in a `StorageState` of the array that names the state's chunk store.

On a mesh each device has its own, even where several hold replicas of one shard.
"""
Gathered = dict[int, Any]
"""The leaves that a request asked for, each as the `[N, L, words]` words of its rows.

For a request with picks, a storage may instead give a tuple of the stacks themselves, as
`frames.stack_words` builds them.
"""


class Storage(abc.ABC):
    """A storage is a frozen dataclass that says where steps live."""

    @abc.abstractmethod
    def _bind(self, geometry: Geometry, spec: Spec, shards: int) -> "ShardStorage":
        """Returns the storage for one of `shards` shards."""

    def _fixed(self, spec: Spec) -> frozenset[int]:
        """Returns the leaves that `update` cannot write."""
        return frozenset()

    @property
    def _compresses(self) -> bool:
        """Whether it compresses any leaf, so that `stats` has `stored_bytes`."""
        return False

    @property
    def _folder(self) -> pathlib.Path | None:
        """The folder that the user has given it for files, if any."""
        return None

    def _prepare(self) -> None:
        """Checks that folder, so that its errors are raised now and not from inside a program."""
        return

    @abc.abstractmethod
    def _describe(self) -> dict[str, Any]:
        """Returns the type, and the arguments that decide the state's layout, as JSON values."""


DrawnRequests = Callable[[], Sequence[RowRequest]]
"""Returns what `gather` will be asked when some drawn items are read. A call traces that."""


class ShardStorage:
    """Writes and gathers one shard's rows. It knows nothing of episodes or items.

    The `resident` leaves stay on the device for the full capacity, under the state's key `columns`.
    `Host` and `Disk` use a subclass, which moves the other leaves off the device.
    """

    offload: Offload | None = None
    """The way to reach the leaves that are not resident, if there are any."""

    def __init__(self, geometry: Geometry, spec: Spec, resident: Iterable[int]) -> None:
        self.geometry = geometry
        self.spec = spec
        self.resident = Table(geometry, spec, arrange(spec, resident, widen=True))
        self.max_rows = geometry.rows
        """The most rows per stream that one `write` may take."""

    def empty(self) -> StorageState:
        return {"columns": self.resident.empty()}

    def written(self, state: StorageState) -> StorageState:
        """Notes that a write of any kind has led to this state, even one that changed nothing."""
        return state

    def write(
        self,
        state: StorageState,
        ring: Ring,
        placed: Placement,
        writes: Sequence[tuple[Rows, Leaves]],
    ) -> StorageState:
        """Appends the `placed` rows to their streams, at the cursors of `ring`.

        Each write has `[T, streams]` rows and all their leaves, as `[T * streams, words]`.
        """
        columns = state["columns"]
        for rows, leaves in writes:
            columns = self.resident.write(columns, rows, leaves)
        return state | {"columns": columns}

    def gather(
        self, state: StorageState, ring: Ring, requests: Sequence[RowRequest], unbroken: bool
    ) -> list[Gathered]:
        """Returns the words that each request asks for, with zeros in masked rows.

        `unbroken` promises that each item's slots count up without passing the end of the ring.
        """
        results: list[Gathered] = []
        for request in requests:
            leaves = request.leaves
            rows = request.rows
            # A leaf of size 0 is in no column.
            empty = {
                i: jnp.zeros((*rows.slot.shape, 0), self.spec.leaves[i].word)
                for i in leaves
                if not self.spec.leaves[i].nbytes
            }
            results.append(empty | self.resident.gather(state["columns"], rows, leaves, unbroken))
        return results

    def prefetch(self, state: StorageState, ring: Ring, drawn: DrawnRequests) -> Array | None:
        """Starts to fetch the drawn rows in the background, if this storage gains by that.

        It then returns a zero, which the caller must use so that the compiler keeps the fetch.
        Otherwise it returns None.
        """
        return None

    def overwrite(
        self, state: StorageState, ring: Ring, rows: Rows, leaves: Leaves
    ) -> StorageState:
        """Replaces some leaves at `[N]` distinct rows."""
        return state | {"columns": self.resident.overwrite(state["columns"], rows, leaves)}

    def stored_bytes(self, state: StorageState) -> Array:
        """Returns the size of the chunks, as a float32."""
        return jnp.float32(0)

    def cleared(self, state: StorageState) -> StorageState:
        """Frees what it can, once `Buffer.clear` has removed all rows."""
        return state
