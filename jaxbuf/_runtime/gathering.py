"""Gathers the rows that a view asks for as one read, in the form that compiles best."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import chex
import jax.numpy as jnp
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays import frames
from jaxbuf._arrays.geometry import RowRequest, Rows
from jaxbuf._step.spec import Leaf
from jaxbuf._storage.base import Gathered, ShardStorage, StorageState
from jaxbuf._timeline.ring import Ring, read_marks
from jaxbuf._views.reader import Values
from jaxbuf._xla.order import ordered_read

_LONG_RUN = 16


class Gatherer:
    """Serves an `ItemReader` from one state of a storage."""

    def __init__(self, storage: ShardStorage, state: StorageState, ring: Ring) -> None:
        self._storage = storage
        self._state = state
        self._ring = ring
        self._geometry = storage.geometry
        self._leaves = storage.spec.leaves

    def gather(
        self, requests: Sequence[RowRequest], marked: Rows | None
    ) -> tuple[Sequence[Values], Array | None]:
        """Returns each request's `[N, L, ...]` values, and the marks of any `marked` rows."""

        asked = [_frame_by_frame(x) if self._is_frame_by_frame(x) else x for x in requests]

        def gather(unbroken: bool) -> list[Gathered]:
            found = self._storage.gather(self._state, self._ring, asked, unbroken)
            return [
                {i: self._early(request, i, words) for i, words in leaves.items()}
                for request, leaves in zip(asked, found, strict=True)
            ]

        def in_runs() -> list[Gathered]:
            """Gathers each item as one run of memory, unless some item wraps around its ring."""
            slot = requests[0].rows.slot
            unbroken = _xla.everywhere(jnp.all(slot[:, 0] <= self._geometry.rows - slot.shape[1]))
            return lax.cond(unbroken, lambda: gather(True), lambda: gather(False))

        def read() -> tuple[list[Gathered], Array | None]:
            if asked and self._worth_runs(asked):
                found = _xla.choose(cpu=in_runs, accelerator=lambda: gather(False))
            else:
                found = gather(False)
            if marked is None:
                return found, None
            return found, read_marks(self._geometry, self._ring, marked.stream, marked.slot)

        found, marks = ordered_read(read)
        values = [
            {i: self._late(request, i, early) for i, early in leaves.items()}
            for request, leaves in zip(requests, found, strict=True)
        ]
        return values, marks

    def _is_frame_by_frame(self, request: RowRequest) -> bool:
        """Returns whether to gather a request's stacks directly, as they share no rows anyway.

        That spares a pass over the frames. An offloading storage builds its stacks itself.
        """
        has_one_stack = len(request.picks) == 1 and request.picks[0].shape[1] == 1
        return has_one_stack and self._storage.offload is None

    def _worth_runs(self, requests: Sequence[RowRequest]) -> bool:
        """Returns whether to try `in_runs`: the items are long, and in most batches none wraps."""
        slot = requests[0].rows.slot
        storage = self._storage
        runs = len(requests) == 1 and requests[0].consecutive and slot.shape[1] >= _LONG_RUN
        faster = storage.offload is None and storage.resident.prefers_runs
        return faster and runs and slot.size <= self._geometry.rows

    def _early(self, request: RowRequest, i: int, words: Any) -> Any:
        """Does the part of decoding a leaf's words that belongs inside the ordered read.

        That is as much as fuses with the gather; `_late` does the rest. Leaves with several axes
        stay flat here. On the CPU, a reshape to more axes would make the gather three times slower,
        and a time axis of 1 would cost a copy.
        """
        leaf = self._leaves[i]
        if isinstance(words, tuple):
            return tuple(_typed(leaf, stacks) for stacks in words)
        chex.assert_shape(words, (*request.rows.slot.shape, leaf.words))
        if request.picks:
            return lax.collapse(words, 0, 2)
        if len(leaf.shape) <= 1:
            return leaf.decode(words)
        return _typed(leaf, lax.collapse(words, 0, 2))

    def _late(self, request: RowRequest, i: int, early: Any) -> tuple[Array, ...]:
        """Shapes the result of `_early`, and builds any stacks that the storage did not."""
        leaf = self._leaves[i]
        if not request.picks:
            if len(leaf.shape) <= 1:
                return (early,)
            return (_shaped(leaf, early, request.rows.slot.shape),)
        axis = request.axis(i)
        if self._is_frame_by_frame(request):
            values = (
                early if len(leaf.shape) <= 1 else _shaped(leaf, early, request.rows.slot.shape)
            )
            return (jnp.moveaxis(values[:, None], 2, axis + 2),)
        if not isinstance(early, tuple):
            return tuple(frames.stack_values(leaf, early, picks, axis) for picks in request.picks)
        stacked = frames.stacked_leaf(leaf, request.picks[0].shape[2], axis)
        pairs = zip(early, request.picks, strict=True)
        return tuple(_shaped(stacked, stacks, picks.shape[:2]) for stacks, picks in pairs)


def _frame_by_frame(request: RowRequest) -> RowRequest:
    """Turns a request for one stack of each item into a plain one for the stacks' frames."""
    picks = request.picks[0][:, 0]
    slot = _xla.take(request.rows.slot.reshape(-1), picks)
    rows = Rows(request.rows.stream, slot, picks >= 0)
    return RowRequest(request.leaves, rows, consecutive=False)


class _Gathers(Exception):
    """Carries a view's requests out of its read."""


def stop_at_gather(requests: Sequence[RowRequest], marked: Rows | None) -> NoReturn:
    """Replaces `Gatherer.gather` for `requests_of`, and stops the read by raising its requests."""
    raise _Gathers(requests)


def requests_of(read: Callable[[], object]) -> Sequence[RowRequest]:
    """Traces a view's read up to its gather, and returns what it asks for there.

    The rest of the read, which may have the user's own functions, is not traced.
    """
    try:
        read()
    except _Gathers as gather:
        return gather.args[0]
    return []


def _typed(leaf: Leaf, words: Array) -> Array:
    """Gives `[N, words]` words the leaf's dtype, if they are just its bits."""
    return lax.bitcast_convert_type(words, leaf.dtype) if leaf.plain else words


def _shaped(leaf: Leaf, typed: Array, leading: tuple[int, ...]) -> Array:
    """Turns the result of `_typed` into values of the shape `[*leading, *leaf.shape]`."""
    if leaf.plain:
        return typed.reshape(*leading, *leaf.shape)
    return leaf.decode(typed.reshape(*leading, leaf.words))
