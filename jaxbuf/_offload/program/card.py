"""Calls from a program on a CUDA card to the handler in `native/cuda/`.

That handler decides at run time which bytes cross the bus, so these calls need no conditional.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._offload.host import calls
from jaxbuf._offload.native import library
from jaxbuf._offload.plan import ChunkPlan
from jaxbuf._offload.program import callback, lanes
from jaxbuf._offload.program.lanes import Lanes
from jaxbuf._offload.requests import HostFunction, LeafRead, Shapes, WantedRows


@dataclasses.dataclass(frozen=True)
class CardCall:
    """One kind of call. `library.describe` takes the `fields`."""

    plan: ChunkPlan
    function: HostFunction
    name: str
    fields: dict[str, Any]

    def __call__(
        self,
        results: Shapes,
        *operands: Array,
        host_shapes: Shapes | None = None,
        card_shapes: Shapes | None = None,
        device_rows: int | None = None,
    ) -> Sequence[Array]:
        """Makes the call.

        The keywords are for a `Layout` (see `card.h`) that is not simply that of the call and the
        plan. The shapes are those of the operands and the results, as each side keeps them.
        """
        given = _shapes(*operands)
        host_shapes = host_shapes or [*given, *results]
        card_shapes = card_shapes or [*given, *results]
        plan = self.plan
        sizes = [plan.streams, plan.block_rows, device_rows or plan.device_rows]
        sizes += [len(operands), len(host_shapes)]
        sizes += [_bytes(*x) for pair in zip(host_shapes, card_shapes, strict=True) for x in pair]

        def in_lanes(each: Lanes, *operands: Array) -> Sequence[Array]:
            wide = lanes.shapes(each, host_shapes)
            function = callback.logged(self.function)
            key = library.expose(function, self.name, wide[: len(given)], wide[len(given) :])
            types = [jax.ShapeDtypeStruct(*result) for result in lanes.shapes(each, results)]
            return jax.ffi.ffi_call(callback.CARD_TARGET, types)(
                *(jnp.broadcast_to(x, each + x.shape[len(each) :]) for x in operands),
                call=library.describe(key, **self.fields),
                layout=np.array([math.prod(each), *sizes], np.int64),
            )

        return lanes.together(in_lanes, *operands)


def nothing_to_start(*_: Array) -> Sequence[Array]:
    """Is the route of a draw that has no work for the host."""
    return [jnp.zeros((), np.int32)]


def _shapes(*arrays: Array) -> list[Any]:
    return [(array.shape, array.dtype) for array in arrays]


def _bytes(shape: tuple[int, ...], dtype: Any) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


class CardRead:
    """Brings the far rows of some leaves to the card. `fetch.c` says in which form."""

    def __init__(self, plan: ChunkPlan, words: dict[LeafRead, np.dtype]) -> None:
        """`words` has the dtype of each read's result."""
        self._plan = plan
        self._words = words

    def fetch(self, handle: Array, wanted: WantedRows) -> dict[LeafRead, Array]:
        """Returns each read's `[rows, words]`, with zeros in the rows that are not far."""
        if not self._words:
            return {}
        call = self._call(library.GATHER, wanted)
        host_shapes = _shapes(handle, *wanted) + self._results(wanted)
        *packed, places = call(
            self._results(wanted, room=2), handle, *wanted, host_shapes=host_shapes
        )
        return {
            read: _xla.where_rows(places[read.span] >= 0, _xla.take(rows, places[read.span]))
            for read, rows in zip(self._words, packed, strict=True)
        }

    def start(self, handle: Array, *rows_and_counters: Array) -> Sequence[Array]:
        """Starts what `fetch` will do. Its one result is a zero."""
        if not self._words:
            return nothing_to_start()
        wanted = WantedRows(*rows_and_counters)
        buffers = _shapes(handle, *wanted) + self._results(wanted)
        call = self._call(library.PREFETCH, wanted)
        return call([((), np.int32)], handle, *wanted, host_shapes=buffers, card_shapes=buffers)

    def _results(self, wanted: WantedRows, room: int = 1) -> list[Any]:
        """Returns the shapes of the packed rows, with `room` times their number, and the places."""
        reads = self._words.items()
        packed = [((room * x.rows, x.width // word.itemsize), word) for x, word in reads]
        return [*packed, ((wanted.rows.shape[1],), np.int32)]

    def _call(self, kind: int, wanted: WantedRows) -> CardCall:
        reads = list(self._words)
        fields = {"kind": kind, "rows": wanted.rows.shape[1], "reads": reads}
        gather = functools.partial(calls.gather_for_card, reads)
        return CardCall(self._plan, gather, f"gather for a card {reads}", fields)
