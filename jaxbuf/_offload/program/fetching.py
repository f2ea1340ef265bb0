"""Reads the leaves that `Host` and `Disk` move: from the short ring and the chunks together."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, RowRequest, Rows
from jaxbuf._arrays.table import Table
from jaxbuf._offload import handles
from jaxbuf._offload.host import calls
from jaxbuf._offload.native import library
from jaxbuf._offload.plan import RAW, ChunkPlan
from jaxbuf._offload.program import callback, refusal, transfer
from jaxbuf._offload.requests import LeafRead, WantedRows
from jaxbuf._step.spec import Leaves
from jaxbuf._storage.base import HANDLE, StorageState
from jaxbuf._timeline.ring import Ring


class _Fetch(NamedTuple):
    """One leaf of one request."""

    request: int
    leaf: int
    read: LeafRead


class Fetcher:
    """Reads and updates older rows for a `TieredStorage`, whose short ring is `recent`."""

    def __init__(self, geometry: Geometry, plan: ChunkPlan, recent: Table) -> None:
        self._geometry = geometry
        self._plan = plan
        self._recent = recent
        self._leaves = recent.spec.leaves
        self._group = {
            i: group
            for group, record in enumerate(plan.records)
            for i in record.leaves
            if self._leaves[i].nbytes
        }

    def gather(
        self, state: StorageState, ring: Ring, requests: Sequence[RowRequest]
    ) -> list[dict[int, Array]]:
        """Returns the words of each request's leaves that are not resident, fetched together."""
        asked: list[Rows] = []
        fetches = []
        for number, request in enumerate(requests):
            if moved := [i for i in self._group if i in request.leaves]:
                begin = sum(rows.slot.size for rows in asked)
                count = request.rows.slot.size
                fetches += [_Fetch(number, i, self._read(i, begin, count)) for i in moved]
                asked.append(request.rows)
        found: list[dict[int, Array]] = [{} for _ in requests]
        if not fetches:
            return found
        fetches.sort(key=lambda fetch: fetch.read.group)
        leaves = [self._leaves[fetch.leaf] for fetch in fetches]
        fetched = callback.either(
            functools.partial(self._natively, fetches),
            functools.partial(self._portably, fetches),
            [((x.read.rows, y.words), y.word) for x, y in zip(fetches, leaves, strict=True)],
            state[HANDLE],
            *self._wanted(state, ring, asked),
            *state["recent"],
        )
        for fetch, words in zip(fetches, fetched, strict=True):
            shape = requests[fetch.request].rows.slot.shape
            found[fetch.request][fetch.leaf] = words.reshape(*shape, words.shape[1])
        return found

    def _natively(self, fetches: list[_Fetch], handle: Array, *operands: Array) -> list[Array]:
        """Makes one call for each group, which reads the short ring as well as the chunks."""
        wanted = WantedRows(*operands[:4])
        columns = self._recent.matrices(operands[4:])
        found = []
        for group in sorted({fetch.read.group for fetch in fetches}):
            reads = [fetch.read for fetch in fetches if fetch.read.group == group]
            leaves = [self._leaves[fetch.leaf] for fetch in fetches if fetch.read.group == group]
            # Where the words are just a leaf's bits, the results take its dtype at once. The cast
            # back to words then cancels the reader's, which would copy them.
            results = [
                ((read.rows, leaf.words), leaf.dtype if leaf.plain else leaf.word)
                for read, leaf in zip(reads, leaves, strict=True)
            ]
            typed = callback.call_natively(
                functools.partial(calls.gather, reads),
                f"gather {reads}",
                results,
                *(handle, *wanted, *columns),
                kind=library.GATHER if self._plan.kinds[group] == RAW else library.PYTHON,
                group=group,
                rows=wanted.rows.shape[1],
                columns=len(columns),
                reads=reads,
            )
            pairs = zip(typed, leaves, strict=True)
            found += [lax.bitcast_convert_type(x, leaf.word) for x, leaf in pairs]
        return found

    def _portably(self, fetches: list[_Fetch], handle: Array, *operands: Array) -> list[Array]:
        """Reads the chunks on the host and the short ring here. Each gives zeros for the other."""
        wanted = WantedRows(*operands[:4])
        arrays = operands[4:]
        short = self._recent.geometry
        stream, age = wanted.rows
        far = (stream >= 0) & (age > short.rows)
        without_ring = [LeafRead(*fetch.read[:5]) for fetch in fetches]
        words = [self._leaves[fetch.leaf].word for fetch in fetches]
        found = transfer.fetch(handle, wanted, far, without_ring, words)
        row = short.address(stream, short.back(_xla.take(wanted.head, stream), age))
        row = jnp.where((stream >= 0) & ~far, row, short.capacity)
        for number, (_, leaf, read) in enumerate(fetches):
            column = self._recent.columns[read.column]
            found[number] |= column.leaf(column.take(arrays[read.column], row[read.span]), leaf)
        return found

    def update(
        self, state: StorageState, ring: Ring, rows: Rows, leaves: Leaves, handle: Array
    ) -> Array:
        """Has the host write the `[N, words]` of some writable leaves. Returns the next handle."""
        reads = [self._read(i, 0, rows.slot.size) for i in leaves]
        # As in `_natively`, values in their own dtype need no copy.
        values = [
            lax.bitcast_convert_type(x, self._leaves[i].dtype) if self._leaves[i].plain else x
            for i, x in leaves.items()
        ]
        may_refuse = refusal.allowed()
        write = functools.partial(calls.update, reads, may_refuse)
        operands = (handle, *self._wanted(state, ring, [rows]), *values)
        return callback.call_host(write, f"update {reads} {may_refuse}", [handles.TYPE], *operands)[
            0
        ]

    def prefetch(self, state: StorageState, ring: Ring, rows: Rows) -> Array:
        """Has the host start to fetch some rows. Returns a zero that must be used."""
        wanted = self._wanted(state, ring, [rows])
        (zero,) = callback.call_host(
            calls.prefetch,
            "prefetch",
            [((), np.int32)],
            *(state[HANDLE], *wanted),
            kind=library.PREFETCH if self._plan.kinds == (RAW,) else library.PYTHON,
            rows=wanted.rows.shape[1],
        )
        return zero

    def _wanted(self, state: StorageState, ring: Ring, asked: Sequence[Rows]) -> WantedRows:
        def named(stream: Array, slot: Array, mask: Array | None) -> Array:
            age = self._geometry.age(_xla.take(ring.cursor, stream), slot)
            return jnp.stack([stream if mask is None else jnp.where(mask, stream, -1), age])

        rows = jnp.concatenate([named(*rows).reshape(2, -1) for rows in asked], axis=1)
        return WantedRows(rows, state["head"], state["fresh"], state["handed"])

    def _read(self, leaf: int, begin: int, count: int) -> LeafRead:
        group = self._group[leaf]
        column = self._recent.holder[leaf]
        in_ring = self._recent.columns[column].record
        return LeafRead(
            group,
            begin,
            count,
            offset=self._plan.records[group].offset(leaf),
            width=self._leaves[leaf].nbytes,
            column=column,
            column_width=in_ring.nbytes,
            column_offset=in_ring.offset(leaf),
        )
