"""The device's side of `Host` and `Disk`: a short ring, and the calls that reach older rows."""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _chunks, _xla
from jaxbuf._arrays.geometry import Geometry, RowRequest, Rows
from jaxbuf._arrays.table import Table
from jaxbuf._chunks import COMPRESSED, HANDLE_SHAPE, ChunkPlan
from jaxbuf._step.spec import Leaves
from jaxbuf._storage.base import HANDLE, Offload, ShardStorage, StorageState
from jaxbuf._storage.fetching import Fetcher
from jaxbuf._timeline.ring import Ring
from jaxbuf._xla import callback


class TieredStorage(ShardStorage):
    """Keeps each stream's newest rows in a short ring on the device, and older ones on the host.

    Before a write would overwrite rows that were not handed over, each stream hands over its oldest
    blocks: as many as the fullest stream must, if it has them. Beside the resident columns, the
    state has these entries:

    - `recent`, `head`: the short ring's columns and cursors. Masked rows read its blank last row.
    - `fresh`: how many of the short ring's rows have not been handed over.
    - `handed`: how many blocks the host was given, which numbers them; it wraps.
    - `HANDLE`: names the host's store, and the version of its contents.
    """

    def __init__(
        self,
        geometry: Geometry,
        plan: ChunkPlan,
        columns: list[Any],
        directory: pathlib.Path | None,
    ) -> None:
        callback.require_cpu()
        spec = plan.records[0].spec
        moved = [i for record in plan.records for i in record.leaves]
        super().__init__(geometry, spec, (i for i in range(len(spec.leaves)) if i not in moved))
        self.plan, self.directory, self.max_rows = plan, directory, plan.write_rows
        short = Geometry(geometry.streams, plan.device_rows, time_major=False)
        self.recent = Table(short, spec, columns, spare=1)
        self.offload = Offload(self.recent, plan, directory)
        self._fetcher = Fetcher(geometry, plan, self.recent)

    def empty(self) -> StorageState:
        devices = jax.local_device_count()
        create = functools.partial(_chunks.create, self.plan, self.directory, devices)
        zero = jnp.zeros(self.geometry.streams, np.int32)
        # Two calls of `init` must not be merged into one.
        handle = callback.call_for_effect(create, jax.ShapeDtypeStruct(*HANDLE_SHAPE))
        counts = {"head": zero, "fresh": zero, "handed": zero}
        return super().empty() | counts | {"recent": self.recent.empty(), HANDLE: handle}

    def write(
        self, state: StorageState, ring: Ring, count: Array, writes: Sequence[tuple[Rows, Leaves]]
    ) -> StorageState:
        state = super().write(state, ring, count, writes)
        short, block = self.recent.geometry, self.plan.block_rows
        # `due`, `gives` and `most` count blocks; `excess` and `staying` count rows.
        excess = jnp.max(state["fresh"] + count) - short.rows
        due = _xla.quotient(jnp.maximum(excess + block - 1, 0), block)
        gives = jnp.minimum(_xla.quotient(state["fresh"], block), due)
        most = -(-sum(len(rows.slot) for rows, _ in writes) // block)
        staying = jnp.minimum(ring.size, self.geometry.rows - count)
        hand_over = functools.partial(self._hand_over, state, staying, gives, most)
        handle = callback.change(hand_over, state[HANDLE], when=due > 0)
        recent, head = state["recent"], state["head"]
        for rows, leaves in writes:
            slot = short.forward(head[None], self.geometry.back(rows.slot, ring.cursor[None]))
            recent = self.recent.write(recent, rows._replace(slot=slot), leaves)
        return state | {
            "recent": recent,
            "head": short.forward(head, count),
            "fresh": state["fresh"] - gives * block + count,
            "handed": state["handed"] + gives,
            HANDLE: handle,
        }

    def _hand_over(
        self, state: StorageState, staying: Array, gives: Array, most: int, handle: Array
    ) -> Array:
        """Hands over `gives` blocks of each stream, at most `most`, and returns the next handle.

        The host drops the blocks that hold none of the newest `staying` rows.
        """
        short, block = self.recent.geometry, self.plan.block_rows
        on_host = staying - (state["fresh"] - gives * block)
        keeps = jnp.where(on_host > 0, _xla.quotient(on_host - 1, block) + 1, 0)
        begins = short.back(state["head"], state["fresh"])
        counts = jnp.stack([gives, keeps + self.plan.grace_blocks, begins])

        def portably(handle: Array, counts: Array, *columns: Array) -> Sequence[Array]:
            # The host gets just these blocks, not the whole ring, so they begin at row 0.
            slot = short.forward(counts[2][:, None], _xla.iota(most * block)[None])
            address = short.address(lax.broadcasted_iota(np.int32, slot.shape, 0), slot)
            blocks = (x.take(y, address) for x, y in zip(self.recent.columns, columns, strict=True))
            operands = (handle, counts.at[2].set(0), *(x.reshape(slot.size, -1) for x in blocks))
            return callback.call_portably(_chunks.receive, [HANDLE_SHAPE], *operands)

        def natively(handle: Array, counts: Array, *columns: Array) -> Sequence[Array]:
            operands = (handle, counts, *self.recent.matrices(columns))
            return callback.call_natively(_chunks.receive, "receive", [HANDLE_SHAPE], *operands)

        operands = (handle, counts, *state["recent"])
        return callback.either(natively, portably, [HANDLE_SHAPE], *operands)[0]

    def gather(
        self, state: StorageState, ring: Ring, requests: Sequence[RowRequest], unbroken: bool
    ) -> list[Leaves]:
        residents = super().gather(state, ring, requests, unbroken)
        moved = self._fetcher.gather(state, ring, requests)
        return [{**x, **y} for x, y in zip(residents, moved, strict=True)]

    def prefetch(self, state: StorageState, ring: Ring, rows: Callable[[], Rows]) -> Array | None:
        if not (self.directory or self.plan.in_place or COMPRESSED in self.plan.kinds):
            return None  # The rows are ready in memory.
        return self._fetcher.prefetch(state, ring, rows())

    def overwrite(
        self, state: StorageState, ring: Ring, rows: Rows, leaves: Leaves
    ) -> StorageState:
        state = super().overwrite(state, ring, rows, leaves)
        if not (moved := {i: x for i, x in leaves.items() if i in self.recent.holder and x.size}):
            return state
        # A row that was handed over can still be in the short ring, and then both copies change.
        short, age = (
            self.recent.geometry,
            self.geometry.age(_xla.take(ring.cursor, rows.stream), rows.slot),
        )
        slot = short.back(_xla.take(state["head"], rows.stream), age)
        near = Rows(rows.stream, slot, (age <= short.rows) & jnp.asarray(rows.mask))
        write = functools.partial(self._fetcher.update, state, ring, rows, moved)
        handle = callback.change(write, state[HANDLE])
        return state | {
            "recent": self.recent.overwrite(state["recent"], near, moved),
            HANDLE: handle,
        }

    def stored_bytes(self, state: StorageState) -> Array:
        return callback.call_host(_chunks.stored_bytes, [((), np.float32)], state[HANDLE])[0]

    def cleared(self, state: StorageState) -> StorageState:
        # The counters go on: no read reaches beyond the ring's size, which is now 0.
        def keep_nothing(handle: Array) -> Array:
            counts = jnp.zeros((3, self.geometry.streams), np.int32)
            return callback.call_host(_chunks.receive, [HANDLE_SHAPE], handle, counts)[0]

        return state | {HANDLE: callback.change(keep_nothing, state[HANDLE])}

    @staticmethod
    def close(state: StorageState) -> None:
        def close(handles: Any) -> None:
            # Other devices may still be running on states from the same `init`.
            _chunks.close(np.asarray(handles), families=False)

        callback.call_for_effect(close, None, state[HANDLE])
