"""Gathers the rows that a view asks for as one read, in the form that compiles best."""

from collections.abc import Sequence

import chex
import jax.numpy as jnp
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.geometry import RowRequest, Rows
from jaxbuf._step.spec import Leaves
from jaxbuf._storage.base import ShardStorage, StorageState
from jaxbuf._timeline.ring import Ring, read_marks
from jaxbuf._xla.order import ordered_read

_LONG_RUN = 16


class Gatherer:
    """Serves an `ItemReader` from one state of a storage."""

    def __init__(self, storage: ShardStorage, state: StorageState, ring: Ring) -> None:
        self._storage, self._state, self._ring = storage, state, ring
        self._geometry, self._leaves = storage.geometry, storage.spec.leaves

    def gather(
        self, requests: Sequence[RowRequest], marked: Rows | None
    ) -> tuple[Sequence[Leaves], Array | None]:
        """Returns each request's leaves, and the marks of the `marked` rows if there are any.

        A leaf comes as `[N, L, ...]` values, or for a request of frames as `[N * L, words]`.
        """

        def gather(unbroken: bool) -> list[dict[int, Array]]:
            found = self._storage.gather(self._state, self._ring, requests, unbroken)
            pairs = zip(requests, found, strict=True)
            return [{i: self._early(x, i, words) for i, words in y.items()} for x, y in pairs]

        def in_runs() -> list[dict[int, Array]]:
            slot = requests[0].rows.slot
            unbroken = _xla.everywhere(jnp.all(slot[:, 0] <= self._geometry.rows - slot.shape[1]))
            return lax.cond(unbroken, lambda: gather(True), lambda: gather(False))

        def read() -> tuple[list[dict[int, Array]], Array | None]:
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

    def _early(self, request: RowRequest, i: int, words: Array) -> Array:
        """Within the read, decodes a vector, which fuses with its gather, and flattens the rest.

        On the CPU, a reshape to more axes here would make the gather three times slower, and a time
        axis of 1 would cost a copy.
        """
        chex.assert_shape(words, (*request.rows.slot.shape, self._leaves[i].words))
        if len(self._leaves[i].shape) <= 1 and not request.frames:
            return self._leaves[i].decode(words)
        return lax.collapse(words, 0, 2)

    def _late(self, request: RowRequest, i: int, early: Array) -> Array:
        """After the read, decodes what `_early` only flattened, unless it is frames."""
        leaf = self._leaves[i]
        if len(leaf.shape) <= 1 or request.frames:
            return early
        return leaf.decode(early.reshape(*request.rows.slot.shape, leaf.words))
