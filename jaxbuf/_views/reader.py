"""How a view reads rows around its starts, without knowing where they are stored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbuf import _ring, _xla
from jaxbuf._ring import Geometry, Ring, Rows
from jaxbuf._spec import Leaves, Spec
from jaxbuf._views import stack as stacking

Request = tuple[tuple[int, ...], Rows]
Gather = Callable[[Sequence[Request]], list[Leaves]]
"""Gives the words of some leaves at some rows, with zeros in masked rows."""


class Window(NamedTuple):
    """Consecutive rows, from `offset` rows after each start."""

    offset: Array | int
    mask: Array
    """`[N, L]`, or `[N]` for one row with no time axis."""
    only: tuple[int, ...] | None = None
    """Read just these leaves, without stacking. The others come back as zeros."""


class Reader:
    """Reads at `[N]` starts. `done` orders later writes after all that it has read."""

    def __init__(
        self,
        geometry: Geometry,
        ring: Ring,
        spec: Spec,
        stacks: stacking.Stacks,
        gather: Gather,
        starts: Rows,
    ) -> None:
        assert starts.mask is not None
        self.spec, self.valid, self.done = spec, starts.mask, jnp.int32(0)
        self._geometry, self._ring, self._gather, self._starts = geometry, ring, gather, starts
        self._stacks = stacking.stacked_leaves(stacks, spec)
        self._marks: dict[int, Array] = {}

    def marks(self, length: int) -> Array:
        """`[N, length]` marks from each start on. Those past the newest row are arbitrary."""
        if length not in self._marks:
            self._marks[length] = self._read_marks(self.rows(0, length))
        return self._marks[length]

    def rows(self, offset: Array | int, length: int, before: int = 0) -> Rows:
        """`[N, before + length]` rows, of which row `before` is `offset` after the start."""
        geometry, slot = self._geometry, self._starts.slot
        if not isinstance(offset, int) or offset:
            slot = geometry.forward(slot, offset)
        if before:
            slot = geometry.back(slot, before)
        slot = slot[:, None]
        if before + length > 1:
            slot = geometry.forward(slot, _xla.iota(before + length)[None])
        return Rows(jnp.broadcast_to(self._starts.stream[:, None], slot.shape), slot, None)

    def steps(self, *windows: Window, marks: int = 0) -> list[Any]:
        """Each window's rows in the example's structure, from one request to the storage.

        The same fence reads ahead for a later call of `self.marks(marks)`.
        """
        plans = [self._plan(window) for window in windows]
        requests = [request for plan in plans for request, _ in plan]
        ahead = {marks: self.rows(0, marks)} if marks and marks not in self._marks else {}

        def read() -> tuple[Sequence[Leaves], dict[int, Array]]:
            found = [{i: self._early(i, x) for i, x in y.items()} for y in self._gather(requests)]
            return found, {length: self._marks_at(rows) for length, rows in ahead.items()}

        found, more_marks = self.fence(read)
        self._marks |= more_marks
        gathered, steps = iter(found), []
        for window, plan in zip(windows, plans, strict=True):
            mask = _with_time_axis(window.mask)
            values = {
                i: self._late(i, x, floor, mask)
                for _, floor in plan
                for i, x in next(gathered).items()
            }
            step = self.spec.tree.unflatten(
                values[i] if i in values else x.decode(jnp.zeros((*mask.shape, x.words), x.word))
                for i, x in enumerate(self.spec.leaves)
            )
            steps.append(step if window.mask.ndim == 2 else jax.tree.map(lambda x: x[:, 0], step))
        return steps

    def _is_vector(self, i: int) -> bool:
        return len(self.spec.leaves[i].shape) <= 1 and i not in self._stacks

    def _early(self, i: int, words: Array) -> Array:
        """Inside the fence a vector is decoded, which fuses with its gather. The rest leave flat.

        On the CPU, a reshape to more axes would make the gather three times slower, and a time
        axis of 1 would cost a copy.
        """
        if self._is_vector(i):
            return self.spec.leaves[i].decode(words)
        return lax.collapse(words, 0, 2)

    def _late(self, i: int, early: Array, floor: Array | None, mask: Array) -> Array:
        if self._is_vector(i):
            return early
        leaf, before = self.spec.leaves[i], 0 if floor is None else self._stacks[i].frames - 1
        words = early.reshape(len(mask), before + mask.shape[1], leaf.words)
        if floor is None:
            return leaf.decode(words)
        return stacking.build(self._stacks[i], leaf, words, floor, mask)

    def fence(self, compute: Callable[[], Any]) -> Any:
        """`compute()`, evaluated once and before any later write."""
        result, done = _xla.fence(compute, self._ring.cursor)
        self.done += done
        return result

    def _marks_at(self, rows: Rows) -> Array:
        return _ring.read_marks(self._geometry, self._ring, rows.stream, rows.slot)

    def _read_marks(self, rows: Rows) -> Array:
        return self.fence(lambda: self._marks_at(rows))

    def _plan(self, window: Window) -> list[tuple[Request, Array | None]]:
        """One request per depth of stack, with the floors that its stacks are built from."""
        mask = _with_time_axis(window.mask)
        length = mask.shape[1]
        depths: dict[int | None, list[int]] = {}
        for i in range(len(self.spec.leaves)) if window.only is None else window.only:
            stacked = window.only is None and i in self._stacks
            depths.setdefault(self._stacks[i].frames - 1 if stacked else None, []).append(i)
        plan: list[tuple[Request, Array | None]] = []
        for before, leaves in depths.items():
            rows = self.rows(window.offset, length, before or 0)
            floor, wanted = None, mask
            if before is not None:
                floor = stacking.episode_floor(self._read_marks(rows))[:, before:]
                earlier = mask[:, :1] & (_xla.iota(before)[None] >= floor[:, :1])
                wanted = jnp.concatenate([earlier, mask], axis=1)
            plan.append(((tuple(leaves), rows._replace(mask=wanted)), floor))
        return plan


def _with_time_axis(mask: Array) -> Array:
    return mask if mask.ndim == 2 else mask[:, None]
