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
Gather = Callable[[Sequence[Request], bool], list[Leaves]]
"""Gives the words of some leaves at some rows, with zeros in masked rows: `Bound.gather`."""
_LONG_RUN = 16


class Window(NamedTuple):
    """Consecutive rows, from `offset` rows after each start."""

    offset: Array | int
    mask: Array
    """`[N, L]`, or `[N]` for one row with no time axis."""
    only: tuple[int, ...] | None = None
    """Read just these leaves, without stacking. The others come back as zeros."""
    within: int | None = None
    """For one row that follows the one row of the window before, in its episode: the most that
    `offset` can be. The frames that their stacks share are then read once."""


class _Frames(NamedTuple):
    """Where the frames of `[N, L]` stacks are among the `[N, W]` rows of a request."""

    source: Array
    """`[N, L, frames]`. A frame from before the episode has the episode's first in its place."""
    exists: Array


class _Use(NamedTuple):
    """The part of a request that serves one window."""

    window: int
    frames: _Frames | None = None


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
        prefers_runs: bool,
    ) -> None:
        assert starts.mask is not None
        self.spec, self.valid, self.done = spec, starts.mask, jnp.int32(0)
        self._geometry, self._ring, self._gather, self._starts = geometry, ring, gather, starts
        self._stacks = stacking.stacked_leaves(stacks, spec)
        self._prefers_runs = prefers_runs
        self._marks: dict[int, Array] = {}

    @property
    def age(self) -> Array:
        """`[N]`: how many rows exist from each start on."""
        return self._geometry.age(
            _xla.take(self._ring.cursor, self._starts.stream), self._starts.slot
        )

    @property
    def finished(self) -> Array:
        """`[N]`: whether each start's episode has ended."""
        return self.age > _xla.take(self._ring.open_rows, self._starts.stream)

    def has_frames(self, lookback: int) -> Array:
        """`[N]`: whether the `lookback` rows that each start stacks are still stored."""
        if not lookback:
            return self.valid
        at = self._starts[:2]
        return self.fence(lambda: _ring.has_frames(self._geometry, self._ring, *at, lookback))

    def marks(self, length: int) -> Array:
        """`[N, length]` marks from each start on. Those past the newest row are arbitrary."""
        if longer := [x for x in self._marks if x > length]:
            return self._marks[longer[0]][:, :length]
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
        plan = self._plan(windows)
        requests = [request for request, _ in plan]
        ahead = {marks: self.rows(0, marks)} if marks > max(self._marks, default=0) else {}

        def gather(unbroken: bool) -> list[dict[int, Array]]:
            found = self._gather(requests, unbroken)
            return [{i: self._early(i, x) for i, x in leaves.items()} for leaves in found]

        def in_runs() -> list[dict[int, Array]]:
            slot = requests[0][1].slot
            unbroken = _xla.everywhere(jnp.all(slot[:, 0] <= self._geometry.rows - slot.shape[1]))
            return lax.cond(unbroken, lambda: gather(True), lambda: gather(False))

        def read() -> tuple[Sequence[Leaves], dict[int, Array]]:
            if self._worth_runs(windows, requests):
                found = lax.platform_dependent(cpu=in_runs, default=lambda: gather(False))
            else:
                found = gather(False)
            return found, {length: self._marks_at(rows) for length, rows in ahead.items()}

        found, more_marks = self.fence(read)
        self._marks |= more_marks
        values: list[dict[int, Array]] = [{} for _ in windows]
        for leaves, (_, uses) in zip(found, plan, strict=True):
            for number, frames in uses:
                mask = _with_time_axis(windows[number].mask)
                values[number] |= {i: self._late(i, x, frames, mask) for i, x in leaves.items()}
        return [self._step(x, window.mask) for x, window in zip(values, windows, strict=True)]

    def _worth_runs(self, windows: Sequence[Window], requests: Sequence[Request]) -> bool:
        """Whether it reads long runs, of which in most batches none passes the end of its ring."""
        slot = requests[0][1].slot if len(windows) == len(requests) == 1 else None
        long = slot is not None and slot.shape[1] >= _LONG_RUN and slot.size <= self._geometry.rows
        return self._prefers_runs and long

    def _step(self, values: dict[int, Array], mask: Array) -> Any:
        shape = _with_time_axis(mask).shape
        step = self.spec.tree.unflatten(
            values[i] if i in values else x.decode(jnp.zeros((*shape, x.words), x.word))
            for i, x in enumerate(self.spec.leaves)
        )
        return step if mask.ndim == 2 else jax.tree.map(lambda x: x[:, 0], step)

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

    def _late(self, i: int, early: Array, frames: _Frames | None, mask: Array) -> Array:
        if self._is_vector(i):
            return early
        leaf = self.spec.leaves[i]
        if frames is None:
            return leaf.decode(early.reshape(*mask.shape, leaf.words))
        return stacking.build(self._stacks[i], leaf, early, *frames, mask)

    def fence(self, compute: Callable[[], Any]) -> Any:
        """`compute()`, evaluated once and before any later write."""
        result, done = _xla.fence(compute, self._ring.cursor)
        self.done += done
        return result

    def _marks_at(self, rows: Rows) -> Array:
        return _ring.read_marks(self._geometry, self._ring, rows.stream, rows.slot)

    def _read_marks(self, rows: Rows) -> Array:
        return self.fence(lambda: self._marks_at(rows))

    def _plan(self, windows: Sequence[Window]) -> list[tuple[Request, list[_Use]]]:
        """The requests: for each window, one per depth of stack."""
        plan: list[tuple[Request, list[_Use]]] = []
        for number, window in enumerate(windows):
            mask = _with_time_axis(window.mask)
            depths: dict[int | None, list[int]] = {}
            for i in range(len(self.spec.leaves)) if window.only is None else window.only:
                stacked = window.only is None and i in self._stacks
                depths.setdefault(self._stacks[i].frames if stacked else None, []).append(i)
            for depth, leaves in depths.items():
                if depth is None:
                    rows = self.rows(window.offset, mask.shape[1])._replace(mask=mask)
                    plan.append(((tuple(leaves), rows), [_Use(number)]))
                elif window.within is None:
                    follower = next((x for x in windows[number + 1 :][:1] if x.within), None)
                    rows, frames = self._stacked(window, depth, follower)
                    uses = [_Use(number + later, x) for later, x in enumerate(frames)]
                    plan.append(((tuple(leaves), rows), uses))
        return plan

    def _stacked(
        self, window: Window, depth: int, follower: Window | None
    ) -> tuple[Rows, list[_Frames]]:
        """The rows that hold a window's stacks of `depth` frames, and those of its follower."""
        mask, before = _with_time_axis(window.mask), depth - 1
        rows = self.rows(window.offset, mask.shape[1], before)
        floor = stacking.episode_floor(self._read_marks(rows))[:, before:, None]
        earlier = mask[:, :1] & (_xla.iota(before)[None] >= floor[:, 0])
        rows = rows._replace(mask=jnp.concatenate([earlier, mask], axis=1))
        wanted = (_xla.iota(mask.shape[1])[:, None] + _xla.iota(depth)[None])[None]
        frames = [_Frames(jnp.maximum(wanted, floor), wanted >= floor)]
        if follower is None:
            return rows, frames

        # Only the follower's newest frames can be new. They go behind the others.
        assert follower.within is not None
        count, later = min(follower.within, depth), jnp.asarray(follower.offset - window.offset)
        new = follower.mask[:, None] & (_xla.iota(count)[None] >= count - later[:, None])
        more = self.rows(follower.offset, 1, count - 1)._replace(mask=new)
        moved = wanted + later[:, None, None]
        source = jnp.where(moved < depth, jnp.maximum(moved, floor), wanted + count)
        rows = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), rows, more)
        return rows, [*frames, _Frames(source, moved >= floor)]


def _with_time_axis(mask: Array) -> Array:
    return mask if mask.ndim == 2 else mask[:, None]
