"""The device's side of `Host` and `Disk`: a short ring, and the calls that reach older rows."""

import functools
import math
import pathlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from jaxbuf import _xla
from jaxbuf._records import Piece, Source
from jaxbuf._ring import Geometry, Ring, Rows
from jaxbuf._spec import Leaves
from jaxbuf._storage import callback
from jaxbuf._storage.base import HANDLE, Arrays
from jaxbuf._storage.columns import Span, export_rows, load_rows
from jaxbuf._storage.device import Resident
from jaxbuf._storage.host import refill, registry
from jaxbuf._storage.host.plan import Plan
from jaxbuf._storage.host.reading import Read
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
        spec, moved = plan.record.spec, plan.record.leaves
        super().__init__(geometry, spec, (i for i in range(len(spec.leaves)) if i not in moved))
        self.plan, self.directory, self.max_rows = plan, directory, plan.write_rows
        short = Geometry(geometry.streams, plan.device_rows, time_major=False)
        self.recent, self._blank = Table(short, spec, moved, spare=1), short.capacity

    def empty(self) -> Arrays:
        create = functools.partial(registry.create, self.plan, self.directory)
        zero = jnp.zeros(self.geometry.streams, np.int32)
        # The one callback with an effect: two calls of `init` must not be merged into one.
        handle = io_callback(create, jax.ShapeDtypeStruct(*registry.HANDLE_SHAPE))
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
        _, done = _xla.fence(lambda: None, ring.cursor + (handle[0, 0] == 0).astype(np.int32))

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
        begins, columns = short.back(state["head"], state["fresh"]), state["recent"]
        if not callback.shares_memory():  # Then send the host these blocks, not the whole ring.
            slot = short.forward(begins[:, None], _xla.iota(most * block)[None])
            rows = Rows(lax.broadcasted_iota(np.int32, slot.shape, 0), slot, None)
            columns = self.recent.gather(columns, rows, self.plan.record.leaves).values()
            columns = [x.reshape(slot.size, -1) for x in columns]
            begins = jnp.zeros_like(begins)
        on_host = staying - (state["fresh"] - gives * block)
        keeps = jnp.where(on_host > 0, _xla.quotient(on_host - 1, block) + 1, 0)
        operands = (state[HANDLE], jnp.stack([gives, keeps, begins]), *columns)
        return callback.call_host(registry.receive, [registry.HANDLE_SHAPE], *operands)[0]

    def gather(
        self, state: Arrays, ring: Ring, requests: Sequence[tuple[tuple[int, ...], Rows]]
    ) -> list[Leaves]:
        wanted = [(self.recent.holding(leaves), rows) for leaves, rows in requests]
        fetched = iter(self._fetch(state, ring, [x for x in wanted if x[0]]))
        residents = super().gather(state, ring, requests)
        return [
            {**resident, **self.recent.unpack({c: next(fetched) for c in columns}, leaves)}
            for (leaves, _), (columns, _), resident in zip(requests, wanted, residents, strict=True)
        ]

    def _fetch(
        self, state: Arrays, ring: Ring, wanted: list[tuple[list[int], Rows]]
    ) -> list[Array]:
        """Each of some columns at some rows, from both tiers, in one call of the host."""
        if not wanted:
            return []
        recent, reads, shapes, begin = state["recent"], [], [], 0
        for columns, rows in wanted:
            for c in columns:
                offset = self.plan.record.offset(self.recent.records[c].leaves[0])
                reads.append(Read(slice(begin, begin + rows.slot.size), c, offset))
                shapes.append(((*rows.slot.shape, recent[c].shape[1]), recent[c].dtype))
            begin += rows.slot.size
        places = zip(*(self._locate(state, ring, rows) for _, rows in wanted), strict=True)
        stream, number, row = (jnp.concatenate(x, axis=None) for x in places)

        def call(row: Array, near: Sequence[Array]) -> list[Array]:
            flat = [((math.prod(shape[:-1]), shape[-1]), dtype) for shape, dtype in shapes]
            operands = (state[HANDLE], jnp.stack([stream, number, row]), *near)
            return callback.call_host(functools.partial(registry.read, reads), flat, *operands)

        if callback.shares_memory():  # The host reads the short ring too, which saves a pass.
            found = call(row, recent)
        else:  # Each side reads the blank row in place of the other's rows.
            far = call(jnp.where(stream < 0, 0, row), [x[-1:] for x in recent])
            row = jnp.where(stream < 0, row, self._blank)
            near = (_xla.take(recent[read.column], row[read.rows]) for read in reads)
            found = [x | y for x, y in zip(far, near, strict=True)]
        return [x.reshape(shape) for x, (shape, _) in zip(found, shapes, strict=True)]

    def _locate(self, state: Arrays, ring: Ring, rows: Rows) -> tuple[Array, Array, Array]:
        """Each row's stream, block number and row in the block, or -1 and its place in `recent`."""
        stream, slot, mask = rows
        assert mask is not None
        short, block = self.recent.geometry, self.plan.block_rows
        age = self.geometry.age(_xla.take(ring.cursor, stream), slot)
        far = mask & (age > short.rows)
        near = short.address(stream, short.back(_xla.take(state["head"], stream), age))
        near = jnp.clip(near, 0, self._blank)  # The host reads there with no check of its own.
        behind = age - _xla.take(state["fresh"], stream) - 1
        blocks = _xla.quotient(behind, block)
        number = _xla.take(state["handed"], stream) - 1 - blocks
        row = jnp.where(far, (blocks + 1) * block - 1 - behind, jnp.where(mask, near, self._blank))
        return jnp.where(far, stream, -1), number, row

    def cleared(self, state: Arrays, ring: Ring) -> Arrays:
        operands = (state[HANDLE], jnp.stack([_after_reads(ring)] * 3))
        (handle,) = callback.call_host(registry.receive, [registry.HANDLE_SHAPE], *operands)
        return state | {HANDLE: handle}

    def tiers(self, state: Arrays, ring: Ring) -> dict[str, Array]:
        near = jnp.minimum(ring.size, self.plan.device_rows)
        far = "host_rows" if self.directory is None else "disk_rows"
        return super().tiers(state, ring) | {"device_rows": near, far: ring.size - near}

    def memory(self) -> tuple[int, int]:
        plan = self.plan
        if self.directory is None:
            return plan.stored_bytes + plan.index_bytes + plan.chunk_bytes, 0
        return plan.index_bytes + plan.pending_bytes, plan.stored_bytes

    def closer(self, state: Arrays) -> Callable[[], None]:
        shards = jnp.asarray(state[HANDLE]).addressable_shards
        return functools.partial(registry.close, np.stack([np.asarray(x.data) for x in shards]))

    def export(self, state: Arrays, ring: Ring) -> list[Piece]:
        size = np.asarray(ring.size)
        fresh = np.minimum(state["fresh"], size)
        chunks = registry.find(state[HANDLE]).export(state["handed"], size - fresh)
        recent = export_rows(self.recent, state["recent"], Span(state["head"], ring.size, fresh))
        return chunks + recent + super().export(state, ring)

    def load(self, source: Source, ring: Ring) -> Arrays:
        handle, size = registry.create(self.plan, self.directory), np.asarray(ring.size)
        try:
            fresh = size - refill.refill(registry.find(handle), source, size)
            head = fresh % self.plan.device_rows
            span = Span(head, ring.size, np.minimum(size, self.plan.device_rows))
            counts = {"head": head, "fresh": fresh, "handed": np.zeros_like(fresh)}
            recent = load_rows(self.recent, source, span)
            return super().load(source, ring) | counts | {"recent": recent, HANDLE: handle}
        except BaseException:
            registry.close(handle)
            raise


def _after_reads(ring: Ring) -> Array:
    """`[streams]` zeros that wait for every earlier read, for a call that drops blocks."""
    return jnp.minimum(ring.cursor, 0)
