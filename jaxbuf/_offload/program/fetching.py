"""Reads the leaves that `Host` and `Disk` move: from the short ring and the chunks together."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays import frames
from jaxbuf._arrays.geometry import Geometry, RowRequest, Rows
from jaxbuf._arrays.table import Table
from jaxbuf._offload import handles
from jaxbuf._offload.host import calls
from jaxbuf._offload.native import library
from jaxbuf._offload.plan import WRITABLE
from jaxbuf._offload.program import callback, refusal, transfer
from jaxbuf._offload.program.callback import Routes
from jaxbuf._offload.program.card import CardRead, nothing_to_start
from jaxbuf._offload.program.routing import Router
from jaxbuf._offload.requests import LeafRead, WantedRows
from jaxbuf._step.spec import Leaves
from jaxbuf._storage.base import HANDLE, Gathered, StorageState
from jaxbuf._timeline.ring import Ring

_ZERO = [((), np.int32)]


class _Fetch(NamedTuple):
    """One result of a gather: one leaf of one request, as its rows or as one of its stacks."""

    request: int
    leaf: int
    read: LeafRead
    """The read of the request's own rows."""
    stack: int | None = None
    """For stacks: the position of their picks among those of all requests."""
    axis: int = 0


class Fetcher:
    """Reads and updates older rows for a `TieredStorage`, whose short ring is `recent`."""

    def __init__(self, geometry: Geometry, router: Router, recent: Table) -> None:
        self._geometry = geometry
        self._router = router
        self._plan = router.plan
        self._recent = recent
        self._leaves = recent.spec.leaves
        self._group = {
            i: group
            for group, record in enumerate(self._plan.records)
            for i in record.leaves
            if self._leaves[i].nbytes
        }

    def gather(
        self, state: StorageState, ring: Ring, requests: Sequence[RowRequest]
    ) -> list[Gathered]:
        """Returns each request's leaves that are not resident, fetched together."""
        found: list[Gathered] = [{} for _ in requests]
        fetches, asked, picks = self._fetches(requests)
        if not fetches:
            return found
        routes = Routes(
            functools.partial(self._natively, fetches),
            functools.partial(self._portably, fetches),
            functools.partial(self._on_card, fetches) if self._router.uses_card() else None,
        )
        fetched = callback.either(
            routes,
            [(self._result_shape(x, picks), self._leaves[x.leaf].word) for x in fetches],
            state[HANDLE],
            *self._wanted(state, ring, asked),
            *state["recent"],
            *picks,
        )
        for fetch, words in zip(fetches, fetched, strict=True):
            own = found[fetch.request]
            if fetch.stack is None:
                shape = requests[fetch.request].rows.slot.shape
                own[fetch.leaf] = words.reshape(*shape, words.shape[1])
            else:
                own[fetch.leaf] = (*own.get(fetch.leaf, ()), words)
        return found

    def _fetches(
        self, requests: Sequence[RowRequest]
    ) -> tuple[list[_Fetch], list[Rows], list[Array]]:
        """Returns what to fetch, in the order of the groups, with the rows and picks for that."""
        fetches: list[_Fetch] = []
        asked: list[Rows] = []
        picks: list[Array] = []
        for number, request in enumerate(requests):
            moved = [i for i in self._group if i in request.leaves]
            if not moved:
                continue
            begin = sum(rows.slot.size for rows in asked)
            own = [_Fetch(number, i, self._read(i, begin, request.rows.slot.size)) for i in moved]
            asked.append(request.rows)
            if not request.picks:
                fetches += own
            for stacks in request.picks:
                fetches += [x._replace(stack=len(picks), axis=request.axis(x.leaf)) for x in own]
                picks.append(stacks)
        return sorted(fetches, key=lambda fetch: fetch.read.group), asked, picks

    def _result_shape(self, fetch: _Fetch, picks: Sequence[Array]) -> tuple[int, int]:
        words = self._leaves[fetch.leaf].words
        if fetch.stack is None:
            return fetch.read.rows, words
        items, length, depth = picks[fetch.stack].shape
        return items * length, depth * words

    def _split(self, operands: Sequence[Array]) -> tuple[WantedRows, list[Array], list[Array]]:
        """Returns the wanted rows, the short ring's arrays and the picks."""
        ring_end = 4 + len(self._recent.columns)
        return WantedRows(*operands[:4]), list(operands[4:ring_end]), list(operands[ring_end:])

    def _natively(self, fetches: list[_Fetch], handle: Array, *operands: Array) -> list[Array]:
        """Makes one call, which reads the short ring as well as the chunks.

        It asks for every frame of every stack, so the handler writes the stacks themselves.
        """
        wanted, arrays, picks = self._split(operands)
        spans: list[Array] = []
        begins: dict[tuple[int, int | None], int] = {}
        reads = []
        for fetch in fetches:
            read = fetch.read
            span = (fetch.request, fetch.stack)
            if span not in begins:
                begins[span] = sum(rows.shape[1] for rows in spans)
                rows = wanted.rows[:, read.span]
                spans.append(rows if fetch.stack is None else _each_frame(rows, picks[fetch.stack]))
            if fetch.stack is not None:
                stacks = picks[fetch.stack]
                piece = frames.piece_bytes(self._leaves[fetch.leaf], fetch.axis)
                if piece == read.width:  # Whole frames follow each other, and need no interleaving.
                    piece = 0
                read = read._replace(rows=stacks.size, frames=stacks.shape[2], piece=piece)
            reads.append(read._replace(begin=begins[span]))
        wanted = wanted._replace(rows=jnp.concatenate(spans, axis=1))

        leaves = [self._leaves[fetch.leaf] for fetch in fetches]
        # Where the words are just a leaf's bits, the results take its dtype at once. The cast
        # back to words then cancels the reader's, which would copy them.
        results = [
            (self._result_shape(fetch, picks), leaf.dtype if leaf.plain else leaf.word)
            for fetch, leaf in zip(fetches, leaves, strict=True)
        ]
        typed = callback.call_natively(
            functools.partial(calls.gather, reads),
            f"gather {reads}",
            results,
            *(handle, *wanted, *self._recent.matrices(arrays)),
            kind=library.GATHER,
            rows=wanted.rows.shape[1],
            columns=len(arrays),
            reads=reads,
        )
        return [lax.bitcast_convert_type(x, y.word) for x, y in zip(typed, leaves, strict=True)]

    def _portably(self, fetches: list[_Fetch], handle: Array, *operands: Array) -> list[Array]:
        wanted, _, _ = self._split(operands)
        stream, age = wanted.rows
        far = (stream >= 0) & (age > self._recent.geometry.rows)
        words = self._words(fetches)
        found = transfer.fetch(handle, wanted, far, list(words), list(words.values()))
        return self._with_near_rows(fetches, dict(zip(words, found, strict=True)), operands)

    def _on_card(self, fetches: list[_Fetch], handle: Array, *operands: Array) -> list[Array]:
        wanted, _, _ = self._split(operands)
        fixed, writable = (read.fetch(handle, wanted) for read in self._card_reads(fetches))
        return self._with_near_rows(fetches, fixed | writable, operands)

    def _card_reads(self, fetches: list[_Fetch]) -> tuple[CardRead, CardRead]:
        """Returns the read of the leaves that never change, and that of the writable ones.

        They are apart since a draw can start only the first.
        """
        writable = [x for x in fetches if self._plan.kinds[x.read.group] == WRITABLE]
        fixed = [x for x in fetches if x not in writable]
        return CardRead(self._plan, self._words(fixed)), CardRead(self._plan, self._words(writable))

    def _words(self, fetches: list[_Fetch]) -> dict[LeafRead, np.dtype]:
        """Returns the reads of the chunks that some fetches need, each with its result's dtype."""
        return {_without_ring(x.read): self._leaves[x.leaf].word for x in fetches}

    def _with_near_rows(
        self, fetches: list[_Fetch], from_chunks: dict[LeafRead, Array], operands: Sequence[Array]
    ) -> list[Array]:
        """Fills in the rows of the short ring, for which the host has given zeros.

        Each frame has crossed to the device once, and the stacks are built here.
        """
        wanted, arrays, picks = self._split(operands)
        short = self._recent.geometry
        stream, age = wanted.rows
        row = short.address(stream, short.back(_xla.take(wanted.head, stream), age))
        row = jnp.where((stream >= 0) & (age <= short.rows), row, short.capacity)
        rows_of = {}
        for read, leaf in {fetch.read: fetch.leaf for fetch in fetches}.items():
            column = self._recent.columns[read.column]
            near_rows = column.leaf(column.take(arrays[read.column], row[read.span]), leaf)
            rows_of[read] = from_chunks[_without_ring(read)] | near_rows
        return [
            rows_of[x.read]
            if x.stack is None
            else frames.stack_words(self._leaves[x.leaf], rows_of[x.read], picks[x.stack], x.axis)
            for x in fetches
        ]

    def update(
        self, state: StorageState, ring: Ring, rows: Rows, leaves: Leaves, handle: Array
    ) -> Array:
        """Has the host write the `[N, words]` of some writable leaves. Returns the next handle."""
        reads = [self._read(i, 0, rows.slot.size) for i in leaves]
        # The scatter into the short ring takes this shape too, so XLA computes the values once.
        values = [words[:, None] for words in leaves.values()]
        may_refuse = refusal.allowed()
        (next_handle,) = self._router.call(
            functools.partial(calls.update, reads, may_refuse),
            f"update {reads} {may_refuse}",
            [handles.TYPE],
            *(handle, *self._wanted(state, ring, [rows]), *values),
            kind=library.UPDATE,
            rows=rows.slot.size,
            columns=len(reads),
            reads=reads,
        )
        return next_handle

    def prefetch(
        self, state: StorageState, ring: Ring, requests: Sequence[RowRequest], has_files: bool
    ) -> Array | None:
        """Has the host start to fetch the rows of a `gather` that is to come.

        On a card it also uploads them. It returns a zero that must be used, or None if the gather
        needs no chunk.
        """
        fetches, asked, _ = self._fetches(requests)
        if not fetches:
            return None
        wanted = self._wanted(state, ring, asked)
        routes = Routes(nothing_to_start, nothing_to_start)
        if has_files:
            reads = list(self._words(fetches))
            routes = callback.host_routes(
                functools.partial(calls.prefetch, reads),
                f"prefetch {reads}",
                _ZERO,
                kind=library.PREFETCH,
                rows=wanted.rows.shape[1],
                reads=reads,
            )
        if self._router.uses_card():
            fixed, _ = self._card_reads(fetches)
            routes = routes._replace(on_card=fixed.start)
        return callback.either(routes, _ZERO, state[HANDLE], *wanted)[0]

    def column_places(self) -> tuple[LeafRead, ...]:
        """Returns where each column of the short ring belongs in a chunk's rows."""
        places = []
        for number, column in enumerate(self._recent.columns):
            first = next(i for i in column.record.leaves if i in self._group)
            read = self._read(first, 0, 0)
            places.append(LeafRead(*read[:4], width=column.record.nbytes, column=number))
        return tuple(sorted(places))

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


def _without_ring(read: LeafRead) -> LeafRead:
    return LeafRead(*read[:5])


def _each_frame(rows: Array, picks: Array) -> Array:
    """Returns the `[2, N]` wanted rows for all the frames of some stacks, one after the other."""
    picks = picks.reshape(-1)
    stream, age = (_xla.take(x, picks) for x in rows)
    return jnp.stack([jnp.where(picks >= 0, stream, -1), age])
