"""Hands blocks of the short ring to the host, on each of the three routes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.table import Table
from jaxbuf._offload import handles
from jaxbuf._offload.host import calls
from jaxbuf._offload.native import library
from jaxbuf._offload.program import callback, refusal
from jaxbuf._offload.program.callback import Route, Routes
from jaxbuf._offload.program.card import CardCall
from jaxbuf._offload.program.routing import Router
from jaxbuf._offload.requests import LeafRead

MOST_STREAMS_COPIED_APART = 64
"""With more streams, a card packs their blocks first. That is quicker than a copy for each."""


class BlockSender:
    """Makes one hand-over, of at most `most` blocks of each stream of the short ring `recent`.

    Each route takes the handle, the counts of a `HandOver` and the ring's arrays.
    """

    def __init__(
        self, router: Router, recent: Table, places: tuple[LeafRead, ...], most: int
    ) -> None:
        self._router = router
        self._recent = recent
        self._places = places
        self._rows = most * router.plan.block_rows
        may_refuse = refusal.allowed()
        self._receive = functools.partial(calls.receive, places, may_refuse)
        self._name = f"receive {places} {may_refuse}"

    def send(self, handle: Array, counts: Array, arrays: Sequence[Array]) -> Array:
        """Returns the next handle.

        Unless the router `uses_card`, call it only if a block is due. The handler for CUDA finds
        that out by itself, which spares the program a conditional.
        """
        routes = Routes(self._natively, self._portably)
        if self._router.uses_card():
            routes = Routes(_if_due(self._natively), _if_due(self._portably), self._on_card)
        return callback.either(routes, [handles.TYPE], handle, counts, *arrays)[0]

    def _natively(self, handle: Array, counts: Array, *arrays: Array) -> Sequence[Array]:
        operands = (handle, counts, *self._recent.matrices(arrays))
        fields = self._fields(self._recent.geometry.rows)
        return callback.call_natively(
            self._receive, self._name, [handles.TYPE], *operands, **fields
        )

    def _portably(self, handle: Array, counts: Array, *arrays: Array) -> Sequence[Array]:
        return callback.call_portably(
            self._receive, [handles.TYPE], handle, *self._packed(counts, arrays)
        )

    def _on_card(self, handle: Array, counts: Array, *arrays: Array) -> Sequence[Array]:
        call = CardCall(self._router.plan, self._receive, self._name, self._fields(self._rows))
        streams = self._recent.geometry.streams
        if streams > MOST_STREAMS_COPIED_APART:
            packed = self._packed(counts, arrays)
            return call([handles.TYPE], handle, *packed, device_rows=self._rows)
        rings = self._recent.matrices(arrays)
        blocks = [((streams * self._rows, ring.shape[1]), ring.dtype) for ring in rings]
        shapes = [handles.TYPE, (counts.shape, counts.dtype), *blocks, handles.TYPE]
        return call([handles.TYPE], handle, counts, *rings, host_shapes=shapes)

    def _fields(self, rows: int) -> dict[str, Any]:
        """Describes a hand-over whose columns have so many rows of each stream."""
        columns = len(self._recent.columns)
        return {"kind": library.RECEIVE, "rows": rows, "columns": columns, "reads": self._places}

    def _packed(self, counts: Array, arrays: Sequence[Array]) -> list[Array]:
        """Returns the counts and the columns of a ring that has only the blocks that may be due."""
        short = self._recent.geometry
        slot = short.forward(counts[2][:, None], _xla.iota(self._rows)[None])
        address = short.address(lax.broadcasted_iota(np.int32, slot.shape, 0), slot)
        pairs = zip(self._recent.columns, arrays, strict=True)
        blocks = [column.take(array, address).reshape(slot.size, -1) for column, array in pairs]
        return [counts.at[2].set(0), *blocks]


def _if_due(route: Route) -> Route:
    def conditional(handle: Array, counts: Array, *arrays: Array) -> Sequence[Array]:
        def send() -> list[Array]:
            return list(route(handle, counts, *arrays))

        is_idle = _xla.everywhere(jnp.all(counts[0] == 0))
        return _xla.switch(is_idle.astype(np.int32), [send, lambda: [handle]], (handle, counts))

    return conditional
