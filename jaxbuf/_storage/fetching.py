"""Reads the leaves that `Host` and `Disk` move: from the short ring and the chunks together."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _chunks, _xla
from jaxbuf._arrays.geometry import Geometry, RowRequest, Rows
from jaxbuf._arrays.table import Table
from jaxbuf._chunks import HANDLE_SHAPE, RAW, ChunkPlan, LeafRead, WantedRows, native
from jaxbuf._step.spec import Leaves
from jaxbuf._storage import transfer
from jaxbuf._storage.base import HANDLE, StorageState
from jaxbuf._timeline.ring import Ring
from jaxbuf._xla import callback


class Fetcher:
    """Reads and updates older rows for a `TieredStorage`, whose short ring is `recent`."""

    def __init__(self, geometry: Geometry, plan: ChunkPlan, recent: Table) -> None:
        self.geometry, self.plan, self.recent, self.spec = geometry, plan, recent, recent.spec
        self._group = {
            i: group
            for group, record in enumerate(plan.records)
            for i in record.leaves
            if self.spec.leaves[i].nbytes
        }

    def gather(
        self, state: StorageState, ring: Ring, requests: Sequence[RowRequest]
    ) -> list[dict[int, Array]]:
        """Returns the words of each request's leaves that are not resident, fetched together."""
        found: list[dict[int, Array]] = [{} for _ in requests]
        asked, results, begin = [], [], 0
        for into, (leaves, rows, *_) in zip(found, requests, strict=True):
            if moved := [i for i in self._group if i in leaves]:
                asked.append(rows)
                results += [(i, begin, rows.slot.shape, into) for i in moved]
                begin += rows.slot.size
        if results:
            results.sort(key=lambda x: self._group[x[0]])
            reads = [(i, self._read(i, begin, math.prod(shape))) for i, begin, shape, _ in results]
            fetched = self._fetch(state, self._wanted(state, ring, asked), reads)
            for (i, _, shape, into), words in zip(results, fetched, strict=True):
                into[i] = words.reshape(*shape, words.shape[1])
        return found

    def _wanted(self, state: StorageState, ring: Ring, asked: Sequence[Rows]) -> WantedRows:
        def named(stream: Array, slot: Array, mask: Array | None) -> Array:
            age = self.geometry.age(_xla.take(ring.cursor, stream), slot)
            return jnp.stack([stream if mask is None else jnp.where(mask, stream, -1), age])

        rows = jnp.concatenate([named(*rows).reshape(2, -1) for rows in asked], axis=1)
        return WantedRows(rows, state["head"], state["fresh"], state["handed"])

    def _read(self, i: int, begin: int, count: int) -> LeafRead:
        group, column = self._group[i], self.recent.holder[i]
        far, near = self.plan.records[group], self.recent.columns[column].record
        place = (far.offset(i), self.spec.leaves[i].nbytes)
        return LeafRead(group, begin, count, *place, column, near.nbytes, near.offset(i))

    def _fetch(
        self, state: StorageState, wanted: WantedRows, reads: list[tuple[int, LeafRead]]
    ) -> list[Array]:
        """Returns `[count, words]` for each (leaf, read) pair. `reads` must be sorted by group."""
        leaves, short = [self.spec.leaves[i] for i, _ in reads], self.recent.geometry
        results = [((x.rows, y.words), y.word) for (_, x), y in zip(reads, leaves, strict=True)]

        def natively(*operands: Array) -> list[Array]:
            # Where the words are just a leaf's bits, the results take its dtype at once. The cast
            # back to words then cancels the reader's, which would copy them.
            dtypes = (x.dtype if x.plain else x.word for x in leaves)
            typed = [(shape, dtype) for (shape, _), dtype in zip(results, dtypes, strict=True)]
            found: list[Array] = []
            operands = (*operands[:5], *self.recent.matrices(operands[5:]))
            for group in sorted({read.group for _, read in reads}):
                some = [read for _, read in reads if read.group == group]
                found += callback.call_natively(
                    functools.partial(_chunks.gather, some),
                    f"gather {some}",
                    typed[len(found) :][: len(some)],
                    *operands,
                    kind=native.GATHER if self.plan.kinds[group] == RAW else native.PYTHON,
                    group=group,
                    rows=operands[1].shape[1],
                    columns=len(self.recent.columns),
                    reads=some,
                )
            return [lax.bitcast_convert_type(x, y.word) for x, y in zip(found, leaves, strict=True)]

        def portably(handle: Array, *operands: Array) -> list[Array]:
            # Each side gives zeros in place of the other's rows.
            wanted, arrays = WantedRows(*operands[:4]), operands[4:]
            (stream, age), alone = wanted.rows, [LeafRead(*read[:5]) for _, read in reads]
            far = (stream >= 0) & (age > short.rows)
            found = transfer.fetch(handle, wanted, far, alone, [x.word for x in leaves])
            row = short.address(stream, short.back(_xla.take(wanted.head, stream), age))
            row = jnp.where((stream >= 0) & ~far, row, short.capacity)
            for number, (i, read) in enumerate(reads):
                column = self.recent.columns[read.column]
                near = column.take(arrays[read.column], row[read.begin : read.begin + read.rows])
                found[number] |= column.leaf(near, i)
            return found

        operands = (state[HANDLE], *wanted, *state["recent"])
        return callback.either(natively, portably, results, *operands)

    def update(
        self, state: StorageState, ring: Ring, rows: Rows, leaves: Leaves, handle: Array
    ) -> Array:
        """Has the host write the `[N, words]` of some writable leaves. Returns the next handle."""
        reads = [self._read(i, 0, rows.slot.size) for i in leaves]
        # As in `_fetch`, values in their own dtype need no copy.
        typed = {i: self.spec.leaves[i] for i in leaves if self.spec.leaves[i].plain}
        values = [
            lax.bitcast_convert_type(x, typed[i].dtype) if i in typed else x
            for i, x in leaves.items()
        ]
        write, results = functools.partial(_chunks.update, reads), [HANDLE_SHAPE]
        natively = functools.partial(callback.call_natively, write, f"update {reads}", results)
        portably = functools.partial(callback.call_portably, write, results)
        operands = (handle, *self._wanted(state, ring, [rows]), *values)
        return callback.either(natively, portably, results, *operands)[0]

    def prefetch(self, state: StorageState, ring: Ring, rows: Rows) -> Array:
        """Has the host start to fetch some rows. Returns a zero that must be used."""
        wanted, results = self._wanted(state, ring, [rows]), [((), np.int32)]
        natively = functools.partial(
            callback.call_natively,
            *(_chunks.prefetch, "prefetch", results),
            kind=native.PREFETCH if self.plan.kinds == (RAW,) else native.PYTHON,
            rows=wanted.rows.shape[1],
        )
        portably = functools.partial(callback.call_portably, _chunks.prefetch, results)
        return callback.either(natively, portably, results, state[HANDLE], *wanted)[0]
