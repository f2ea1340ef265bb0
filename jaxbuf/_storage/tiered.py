"""The device's side of `Host` and `Disk`: a short ring, and the calls that reach older rows."""

import functools
import pathlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _chunks, _xla
from jaxbuf._chunks import HANDLE_SHAPE, Plan
from jaxbuf._records import Piece, Source
from jaxbuf._ring import Geometry, Ring, Rows
from jaxbuf._spec import Leaves
from jaxbuf._storage import callback
from jaxbuf._storage.base import HANDLE, Arrays
from jaxbuf._storage.columns import Span, export_rows, load_rows
from jaxbuf._storage.device import Resident
from jaxbuf._storage.fetching import Fetcher
from jaxbuf._storage.table import Table


class Tiered(Resident):
    """Each stream has a short ring on the device, made of blocks.

    Before a write would overrun rows that the host has not got, every stream hands over its oldest
    such blocks: as many as the fullest stream must, if it has them. The state's entries, beside the
    resident columns:

    - `recent`, `head`: the short ring's columns and cursors. Masked rows read its blank last row.
    - `fresh`: how many of its rows the host has not got.
    - `handed`: how many blocks the host was given, which numbers them; it wraps.
    - `HANDLE`: the name of the host's store, and how often that has changed.
    """

    def __init__(self, geometry: Geometry, plan: Plan, directory: pathlib.Path | None) -> None:
        spec = plan.records[0].spec
        self._moved = moved = [i for record in plan.records for i in record.leaves]
        super().__init__(geometry, spec, (i for i in range(len(spec.leaves)) if i not in moved))
        self.plan, self.directory, self.max_rows = plan, directory, plan.write_rows
        short = Geometry(geometry.streams, plan.device_rows, time_major=False)
        self.recent = Table(short, spec, moved, spare=1)
        self._fetcher, self.prefers_runs = Fetcher(geometry, plan, self.recent), False

    def _local_plan(self) -> Plan:
        return self.plan.among(jax.local_device_count())

    def empty(self) -> Arrays:
        create = functools.partial(_chunks.create, self._local_plan(), self.directory)
        zero = jnp.zeros(self.geometry.streams, np.int32)
        # Two calls of `init` must not be merged into one.
        handle = callback.call_for_effect(create, jax.ShapeDtypeStruct(*HANDLE_SHAPE))
        counts = {"head": zero, "fresh": zero, "handed": zero}
        return super().empty() | counts | {"recent": self.recent.empty(), HANDLE: handle}

    def write(
        self, state: Arrays, ring: Ring, count: Array, writes: Sequence[tuple[Rows, Leaves]]
    ) -> tuple[Arrays, Array]:
        state, _ = super().write(state, ring, count, writes)
        short, block = self.recent.geometry, self.plan.block_rows
        excess = jnp.max(state["fresh"] + count) - short.rows
        due = _xla.quotient(jnp.maximum(excess + block - 1, 0), block)
        gives = jnp.minimum(_xla.quotient(state["fresh"], block), due)
        most = -(-sum(len(rows.slot) for rows, _ in writes) // block)
        staying = jnp.minimum(ring.size, self.geometry.rows - count) + _after_reads(ring)
        handle = lax.cond(
            due > 0, lambda: self._hand_over(state, staying, gives, most), lambda: state[HANDLE]
        )
        done = (handle[0, 0] == 0).astype(np.int32)  # No store's name begins with 0.

        recent, head = state["recent"], state["head"] + done
        for rows, leaves in writes:
            slot = short.forward(head[None], self.geometry.back(rows.slot, ring.cursor[None]))
            recent = self.recent.write(recent, rows._replace(slot=slot), leaves)
        return state | {
            "recent": recent,
            "head": short.forward(head, count),
            "fresh": state["fresh"] - gives * block + count,
            "handed": state["handed"] + gives,
            HANDLE: handle,
        }, done

    def _hand_over(self, state: Arrays, staying: Array, gives: Array, most: int) -> Array:
        """Gives the host `gives` blocks of each stream, never over `most`. Returns the handle.

        The host drops the blocks that hold none of the newest `staying` rows.
        """
        short, block = self.recent.geometry, self.plan.block_rows
        on_host = staying - (state["fresh"] - gives * block)
        keeps = jnp.where(on_host > 0, _xla.quotient(on_host - 1, block) + 1, 0)
        begins = short.back(state["head"], state["fresh"])
        counts = jnp.stack([gives, keeps + self.plan.grace_blocks, begins])

        def portably(handle: Array, counts: Array, *columns: Array) -> Sequence[Array]:
            # The host gets these blocks, not the whole ring.
            slot = short.forward(counts[2][:, None], _xla.iota(most * block)[None])
            rows = Rows(lax.broadcasted_iota(np.int32, slot.shape, 0), slot, None)
            blocks = self.recent.gather(columns, rows, self._moved).values()
            operands = (handle, counts.at[2].set(0), *(x.reshape(slot.size, -1) for x in blocks))
            return callback.call_portably(_chunks.receive, [HANDLE_SHAPE], *operands)

        natively = functools.partial(
            callback.call_natively, _chunks.receive, "receive", [HANDLE_SHAPE]
        )
        operands = (state[HANDLE], counts, *state["recent"])
        return callback.either(natively, portably, [HANDLE_SHAPE], *operands)[0]

    def gather(
        self,
        state: Arrays,
        ring: Ring,
        requests: Sequence[tuple[tuple[int, ...], Rows]],
        unbroken: bool = False,
    ) -> list[Leaves]:
        residents = super().gather(state, ring, requests)
        moved = self._fetcher.gather(state, ring, requests)
        return [{**x, **y} for x, y in zip(residents, moved, strict=True)]

    def prefetch(self, state: Arrays, ring: Ring, rows: Callable[[], Rows]) -> Array | None:
        """`Host`'s chunks are in memory already."""
        return None if self.directory is None else self._fetcher.prefetch(state, ring, rows())

    def cleared(self, state: Arrays, ring: Ring) -> Arrays:
        operands = (state[HANDLE], jnp.stack([_after_reads(ring)] * 3))
        (handle,) = callback.call_host(_chunks.receive, [HANDLE_SHAPE], *operands)
        return state | {HANDLE: handle}

    def tiers(self, state: Arrays, ring: Ring) -> dict[str, Array]:
        near = jnp.minimum(ring.size, self.plan.device_rows)
        far = "host_rows" if self.directory is None else "disk_rows"
        return super().tiers(state, ring) | {"device_rows": near, far: ring.size - near}

    def memory(self) -> tuple[int, int]:
        plan = self.plan
        if self.directory is None:
            return plan.stored_bytes + plan.index_bytes + plan.write_chunks * plan.chunk_bytes, 0
        return plan.index_bytes + plan.pending_bytes, plan.stored_bytes

    def close(self, state: Arrays, ring: Ring) -> None:
        callback.call_for_effect(
            lambda x, _: _chunks.close(np.asarray(x)), None, state[HANDLE], ring.cursor
        )

    def check(self, state: Arrays) -> bool:
        handle = state[HANDLE]
        if isinstance(handle, np.ndarray):
            _chunks.check(handle)
        elif isinstance(handle, jax.core.Tracer) or not handle.is_ready():
            return False  # A program is making it, and waiting for that would stall the caller.
        elif handle.is_fully_addressable or not handle.is_fully_replicated:
            for shard in handle.addressable_shards:
                _chunks.check(np.asarray(shard.data))
        return True

    def closer(self, state: Arrays) -> Callable[[], None]:
        shards = jnp.asarray(state[HANDLE]).addressable_shards
        return functools.partial(_chunks.close, np.stack([np.asarray(x.data) for x in shards]))

    def export(self, state: Arrays, ring: Ring) -> list[Piece]:
        size = np.asarray(ring.size)
        fresh = np.minimum(state["fresh"], size)
        chunks = _chunks.export(state[HANDLE], state["handed"], size - fresh)
        recent = export_rows(self.recent, state["recent"], Span(state["head"], ring.size, fresh))
        return chunks + recent + super().export(state, ring)

    def load(self, source: Source, ring: Ring) -> Arrays:
        handle, size = _chunks.create(self._local_plan(), self.directory), np.asarray(ring.size)
        try:
            fresh = size - _chunks.load(handle, source, size)
            head = fresh % self.plan.device_rows
            span = Span(head, ring.size, np.minimum(size, self.plan.device_rows))
            counts = {"head": head, "fresh": fresh, "handed": np.zeros_like(fresh)}
            recent = load_rows(self.recent, source, span)
            return super().load(source, ring) | counts | {"recent": recent, HANDLE: handle}
        except BaseException:
            _chunks.close(handle)
            raise


def _after_reads(ring: Ring) -> Array:
    """`[streams]` zeros that wait for every earlier read, for a call that drops blocks."""
    return jnp.minimum(ring.cursor, 0)
