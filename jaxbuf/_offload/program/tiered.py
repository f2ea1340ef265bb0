"""The device's side of `Host` and `Disk`: a short ring, and the calls that reach older rows."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, RowRequest, Rows
from jaxbuf._offload import handles
from jaxbuf._offload.door import Door
from jaxbuf._offload.host import calls
from jaxbuf._offload.program import callback
from jaxbuf._offload.program.fetching import Fetcher
from jaxbuf._offload.program.handing import BlockSender
from jaxbuf._offload.program.routing import Router
from jaxbuf._step.spec import Leaves
from jaxbuf._storage.base import HANDLE, DrawnRequests, Gathered, ShardStorage, StorageState
from jaxbuf._timeline.ring import Placement, Ring


class TieredStorage(ShardStorage):
    """Keeps each stream's newest rows in a short ring on the device, and older ones on the host.

    Before a write would overwrite rows that were not handed over, each stream hands over its oldest
    blocks: as many as the fullest stream must, if it has them. Beside the resident columns, the
    state has these keys:

    - `recent`: the short ring's columns. Masked rows read its blank last row.
    - `head`: the short ring's cursors. Until the first write they hold `Door.unwritten_head`.
    - `fresh`: how many of the short ring's rows have not been handed over.
    - `handed`: how many blocks the host was given, which numbers them; it wraps.
    - `HANDLE`: names the host's store, and the version of its contents.
    """

    offload: Door

    def __init__(self, geometry: Geometry, door: Door, uses_card: Callable[[], bool]) -> None:
        callback.require_cpu()
        spec = door.recent.spec
        resident = (i for i in range(len(spec.leaves)) if i not in door.recent.holder)
        super().__init__(geometry, spec, resident)
        self.offload = door
        self.max_rows = door.plan.write_rows
        self._plan = door.plan
        self._recent = door.recent
        self._router = Router(door.plan, uses_card)
        self._fetcher = Fetcher(geometry, self._router, door.recent)

    def empty(self) -> StorageState:
        begin = functools.partial(self.offload.begin_family, jax.local_device_count())
        zero = jnp.zeros(self.geometry.streams, np.int32)
        return super().empty() | {
            "recent": self._recent.empty(),
            "head": zero + self.offload.unwritten_head,
            "fresh": zero,
            "handed": zero,
            # Two calls of `init` must not be merged into one.
            HANDLE: callback.call_for_effect(begin, jax.ShapeDtypeStruct(*handles.TYPE)),
        }

    def written(self, state: StorageState) -> StorageState:
        head = state["head"]
        return state | {"head": jnp.where(head == self.offload.unwritten_head, 0, head)}

    def write(
        self,
        state: StorageState,
        ring: Ring,
        placed: Placement,
        writes: Sequence[tuple[Rows, Leaves]],
    ) -> StorageState:
        state = super().write(state, ring, placed, writes)
        streams = placed.streams
        count = streams.spread(placed.count)
        short = self._recent.geometry
        block_rows = self._plan.block_rows
        # `due`, `gives` and `most` count blocks; `excess` and `staying` count rows.
        excess = jnp.max(state["fresh"] + count) - short.rows
        due = _xla.quotient(jnp.maximum(excess + block_rows - 1, 0), block_rows)
        gives = jnp.minimum(_xla.quotient(state["fresh"], block_rows), due)
        most = -(-sum(len(rows.slot) for rows, _ in writes) // block_rows)
        staying = jnp.minimum(ring.size, self.geometry.rows - count)
        hand_over = functools.partial(self._hand_over, state, staying, gives, most)
        when = None if self._router.uses_card() else due > 0
        handle = callback.change(hand_over, state[HANDLE], when)
        recent = state["recent"]
        for rows, leaves in writes:
            offset = self.geometry.back(rows.slot, streams.take(ring.cursor)[None])
            slot = short.forward(streams.take(state["head"])[None], offset)
            recent = self._recent.write(recent, rows._replace(slot=slot), leaves)
        return state | {
            "recent": recent,
            "head": short.forward(state["head"], count),
            "fresh": state["fresh"] - gives * block_rows + count,
            "handed": state["handed"] + gives,
            HANDLE: handle,
        }

    def _hand_over(
        self, state: StorageState, staying: Array, gives: Array, most: int, handle: Array
    ) -> Array:
        """Hands over `gives` blocks of each stream, at most `most`, and returns the next handle.

        The host drops the blocks that hold none of the newest `staying` rows.
        """
        short = self._recent.geometry
        block_rows = self._plan.block_rows
        on_host = staying - (state["fresh"] - gives * block_rows)
        keeps = jnp.where(on_host > 0, _xla.quotient(on_host - 1, block_rows) + 1, 0)
        begins = short.back(state["head"], state["fresh"])
        counts = jnp.stack([gives, keeps + self._plan.grace_blocks, begins])
        sender = BlockSender(self._router, self._recent, self._fetcher.column_places(), most)
        return sender.send(handle, counts, state["recent"])

    def gather(
        self, state: StorageState, ring: Ring, requests: Sequence[RowRequest], unbroken: bool
    ) -> list[Gathered]:
        residents = super().gather(state, ring, requests, unbroken)
        moved = self._fetcher.gather(state, ring, requests)
        return [{**x, **y} for x, y in zip(residents, moved, strict=True)]

    def prefetch(self, state: StorageState, ring: Ring, drawn: DrawnRequests) -> Array | None:
        has_files = not self.offload.rows_are_in_memory
        if not has_files and not self._router.uses_card():
            return None
        return self._fetcher.prefetch(state, ring, drawn(), has_files)

    def overwrite(
        self, state: StorageState, ring: Ring, rows: Rows, leaves: Leaves
    ) -> StorageState:
        state = super().overwrite(state, ring, rows, leaves)
        moved = {i: x for i, x in leaves.items() if i in self._recent.holder and x.size}
        if not moved:
            return state
        # A row that was handed over can still be in the short ring, and then both copies change.
        short = self._recent.geometry
        age = self.geometry.age(_xla.take(ring.cursor, rows.stream), rows.slot)
        slot = short.back(_xla.take(state["head"], rows.stream), age)
        near = Rows(rows.stream, slot, (age <= short.rows) & jnp.asarray(rows.mask))
        write = functools.partial(self._fetcher.update, state, ring, rows, moved)
        handle = callback.change(write, state[HANDLE])
        recent = self._recent.overwrite(state["recent"], near, moved)
        return state | {"recent": recent, HANDLE: handle}

    def stored_bytes(self, state: StorageState) -> Array:
        size = [((), np.float32)]
        return self._router.call(calls.stored_bytes, "stored_bytes", size, state[HANDLE])[0]

    def cleared(self, state: StorageState) -> StorageState:
        # The counters go on: no read reaches beyond the ring's size, which is now 0.
        def keep_nothing(handle: Array) -> Array:
            counts = jnp.zeros((3, self.geometry.streams), np.int32)
            receive = functools.partial(calls.receive, (), False)
            return self._router.call(receive, "clear", [handles.TYPE], handle, counts)[0]

        return state | {HANDLE: callback.change(keep_nothing, state[HANDLE])}
