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
        self._storage, self._state, self._ring = storage, state, ring
        self._geometry, self._leaves = storage.geometry, storage.spec.leaves

    def gather(
        self, requests: Sequence[RowRequest], marked: Rows | None
    ) -> tuple[Sequence[Values], Array | None]:
        """Returns each request's `[N, L, ...]` values, and the marks of any `marked` rows."""

        def gather(unbroken: bool) -> list[Gathered]:
            found = self._storage.gather(self._state, self._ring, requests, unbroken)
            pairs = zip(requests, found, strict=True)
            return [{i: self._early(x, i, words) for i, words in y.items()} for x, y in pairs]

        def in_runs() -> list[Gathered]:
            slot = requests[0].rows.slot
            unbroken = _xla.everywhere(jnp.all(slot[:, 0] <= self._geometry.rows - slot.shape[1]))
            return lax.cond(unbroken, lambda: gather(True), lambda: gather(False))

        def read() -> tuple[list[Gathered], Array | None]:
            if self._worth_runs(requests):
                found = _xla.choose(cpu=in_runs, accelerator=lambda: gather(False))
            else:
                found = gather(False)
            return found, marked and read_marks(self._geometry, self._ring, *marked[:2])

        found, marks = ordered_read(read)
        pairs = zip(requests, found, strict=True)
        return [{i: self._late(x, i, early) for i, early in y.items()} for x, y in pairs], marks

    def _worth_runs(self, requests: Sequence[RowRequest]) -> bool:
        """Returns whether these are long runs, of which in most batches none wraps around."""
        slot, storage = requests[0].rows.slot, self._storage
        runs = len(requests) == 1 and requests[0].consecutive and slot.shape[1] >= _LONG_RUN
        faster = storage.offload is None and storage.resident.prefers_runs
        return faster and runs and slot.size <= self._geometry.rows

    def _early(self, request: RowRequest, i: int, words: Any) -> Any:
        """Within the read, decodes as much as fuses with the gather, and flattens the rest.

        On the CPU, a reshape to more axes here would make the gather three times slower, and a time
        axis of 1 would cost a copy.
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
        """After the read, gives the values their shape, and builds the stacks that are missing."""
        leaf = self._leaves[i]
        if not request.picks:
            return (
                early if len(leaf.shape) <= 1 else _shaped(leaf, early, request.rows.slot.shape),
            )
        axis = request.axis(i)
        if not isinstance(early, tuple):
            return tuple(frames.stack_values(leaf, early, picks, axis) for picks in request.picks)
        stacked = frames.stacked_leaf(leaf, request.picks[0].shape[2], axis)
        pairs = zip(early, request.picks, strict=True)
        return tuple(_shaped(stacked, stacks, picks.shape[:2]) for stacks, picks in pairs)


class _Gathers(Exception):
    """Carries a view's requests out of its read."""


def stop_at_gather(requests: Sequence[RowRequest], marked: Rows | None) -> NoReturn:
    """Stands for `Gatherer.gather` in the reader that `requests_of` is to run."""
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
    """Returns the values of what `_typed` gave."""
    if leaf.plain:
        return typed.reshape(*leading, *leaf.shape)
    return leaf.decode(typed.reshape(*leading, leaf.words))
