"""How a view reads rows around its starts, without knowing where they are stored."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, RowRequest, Rows
from jaxbuf._step.spec import Spec
from jaxbuf._timeline.ring import Ring, read_marks
from jaxbuf._views import stack as stacking

Values = dict[int, tuple[Array, ...]]
"""What a request gives for each leaf: its rows, or one array of stacks for each of its picks."""
Gather = Callable[[Sequence[RowRequest], Rows | None], tuple[Sequence[Values], Array | None]]
"""The type of `Gatherer.gather`, which serves requests and reads some marks along with them."""


class Window(NamedTuple):
    """Asks for consecutive rows, from `offset` rows after each start on."""

    offset: Array | int
    mask: Array
    """Which rows are wanted: `[N, L]`, or `[N]` for one row with no time axis."""
    only: tuple[int, ...] | None = None
    """If given, just these leaves are read, without stacking. The others come back as zeros."""
    within: int = 0
    """If above 0, this window is one row, at most `within` rows after the previous window's.

    Both are in one episode, as a transition's `next` and `first` are. The frames that their stacks
    share are then read only once.
    """


class LeafWindow(NamedTuple):
    """Asks for some leaves at any rows around each start."""

    leaves: tuple[int, ...]
    offsets: Array | None
    """`[N, K]` distances from the starts, of either sign. None is the starts, with no time axis."""
    mask: Array
    """`[N, K]`: which rows are wanted. The others come back as zeros."""


class _Frames(NamedTuple):
    """Says where the frames of `[N, L]` stacks are among the `[N, W]` rows of a request."""

    source: Array
    """`[N, L, frames]` positions. A frame from before the episode gets the episode's first."""
    exists: Array
    """False for the frames from before the episode."""


_Plan = list[tuple[RowRequest, list[int]]]
"""The requests to the storage, each with the numbers of the windows that it serves."""


class ItemReader:
    """Reads rows and marks around `[N]` starts. The items that are not `valid` are masked.

    `wanted` has the leaves that the caller has asked for. The others come back as None.
    """

    def __init__(
        self,
        geometry: Geometry,
        ring: Ring,
        spec: Spec,
        stacks: stacking.Stacks,
        gather: Gather,
        starts: Rows,
        wanted: tuple[int, ...],
    ) -> None:
        assert starts.mask is not None
        self.spec = spec
        self.valid = starts.mask
        self.wanted = wanted
        self._geometry = geometry
        self._ring = ring
        self._gather = gather
        self._starts = starts
        self._stacks = stacking.stacked_leaves(stacks, spec)
        self._marks: Array | None = None  # The longest run of marks that was read so far.

    def masked(self, valid: Array) -> "ItemReader":
        """Returns a reader of the same starts, of which fewer are valid."""
        reader = copy.copy(self)
        reader.valid = self.valid & valid
        return reader

    @property
    def age(self) -> Array:
        """How many rows exist from each start on, including the start itself."""
        return self._geometry.age(
            _xla.take(self._ring.cursor, self._starts.stream), self._starts.slot
        )

    @property
    def finished(self) -> Array:
        """Whether each start's episode has ended."""
        return self.age > _xla.take(self._ring.open_rows, self._starts.stream)

    def marks(self, length: int) -> Array:
        """Returns `[N, length]` marks from the starts on. Past the newest row they mean nothing."""
        if self._marks is None or self._marks.shape[1] < length:
            self._marks = self._marks_at(self.rows(0, length))
        return self._marks[:, :length]

    def marks_backwards(self, length: int) -> Array:
        """Returns `[N, length]` marks from each start back. Past the oldest they mean nothing."""
        if length == 1:
            return self.marks(1)
        return self._marks_at(self._at_offsets(-_xla.iota(length)[None]))

    def _at_offsets(self, offsets: Array) -> Rows:
        slot = self._geometry.moved(self._starts.slot[:, None], offsets)
        return Rows(jnp.broadcast_to(self._starts.stream[:, None], slot.shape), slot, None)

    def rows(self, offset: Array | int, length: int, before: int = 0) -> Rows:
        """Returns the `[N, before + length]` rows around `offset` rows after each start.

        They are `length` rows from that point on, preceded by `before` earlier ones.
        """
        geometry = self._geometry
        slot = self._starts.slot
        if not isinstance(offset, int) or offset:
            slot = geometry.forward(slot, offset)
        if before:
            slot = geometry.back(slot, before)
        slot = slot[:, None]
        if before + length > 1:
            slot = geometry.forward(slot, _xla.iota(before + length)[None])
        return Rows(jnp.broadcast_to(self._starts.stream[:, None], slot.shape), slot, None)

    def steps(self, *windows: Window, marks: int = 0) -> list[Any]:
        """Returns each window's rows in the structure of a step, from one visit to the storage.

        A caller that will ask for `self.marks(length)` afterwards saves time with `marks=length`.
        """
        plan = self._plan(windows)
        marks_known = 0 if self._marks is None else self._marks.shape[1]
        rows_for_marks = self.rows(0, marks) if marks > marks_known else None
        found, more_marks = self._gather([request for request, _ in plan], rows_for_marks)
        if more_marks is not None:
            self._marks = more_marks
        values: list[dict[int, Array]] = [{} for _ in windows]
        for leaves, (_, served) in zip(found, plan, strict=True):
            for i, arrays in leaves.items():
                for number, array in zip(served, arrays, strict=True):
                    values[number][i] = array
        return [self._step(x, window) for x, window in zip(values, windows, strict=True)]

    def leaves_in(self, windows: Sequence[LeafWindow]) -> dict[int, Array]:
        """Returns the leaves of all windows by their positions, from one visit to the storage."""
        requests = []
        for leaves, offsets, mask in windows:
            rows = self.rows(0, 1) if offsets is None else self._at_offsets(offsets)
            requests.append(RowRequest(leaves, rows._replace(mask=mask), consecutive=False))
        found, _ = self._gather(requests, None)
        return {
            i: array[:, 0] if window.offsets is None else array
            for window, values in zip(windows, found, strict=True)
            for i, (array,) in values.items()
        }

    def _step(self, values: dict[int, Array], window: Window) -> Any:
        """Gives one window's leaves the structure of a step."""
        if window.only is not None:
            shape = _with_time_axis(window.mask).shape
            unread = ((i, x) for i, x in enumerate(self.spec.leaves) if i not in values)
            values = values | {i: x.decode(jnp.zeros((*shape, x.words), x.word)) for i, x in unread}
        step = self.spec.partial(values)
        return step if window.mask.ndim == 2 else jax.tree.map(lambda x: x[:, 0], step)

    def _marks_at(self, rows: Rows) -> Array:
        return read_marks(self._geometry, self._ring, rows.stream, rows.slot)

    def _plan(self, windows: Sequence[Window]) -> _Plan:
        """Makes one request for each window and each kind of stack among its leaves."""
        plan: _Plan = []
        for number, window in enumerate(windows):
            mask = _with_time_axis(window.mask)
            kinds: dict[stacking.Stack | None, list[int]] = {}
            for i in self.wanted if window.only is None else window.only:
                stack = self._stacks.get(i) if window.only is None else None
                # Stacks that differ only in their axis read the same rows.
                kind = None if stack is None else dataclasses.replace(stack, axis=0)
                kinds.setdefault(kind, []).append(i)
            for stack, leaves in kinds.items():
                if stack is None:
                    rows = self.rows(window.offset, mask.shape[1])._replace(mask=mask)
                    plan.append((RowRequest(tuple(leaves), rows), [number]))
                elif not window.within:  # Otherwise the previous window has asked for its frames.
                    follower = next((x for x in windows[number + 1 :] if x.within), None)
                    request = self._frames_request(tuple(leaves), stack, window, follower)
                    plan.append((request, [number, number + 1] if follower else [number]))
        return plan

    def _frames_request(
        self,
        leaves: tuple[int, ...],
        stack: stacking.Stack,
        window: Window,
        follower: Window | None,
    ) -> RowRequest:
        """Makes the request for the stacked `leaves` of a window and of its `follower`.

        The follower is the next window, if that shares frames with this one (see `Window.within`).
        """
        rows, frames = self._stacked(window, stack.frames, follower)
        masks = (_with_time_axis(x.mask) for x in (window, follower) if x)
        picks = tuple(
            stacking.picks(stack, *own, mask, rows.slot.shape[1])
            for own, mask in zip(frames, masks, strict=True)
        )
        axes = tuple(self._stacks[i].axis % (len(self.spec.leaves[i].shape) + 1) for i in leaves)
        return RowRequest(leaves, rows, picks, axes, consecutive=not follower)

    def _stacked(
        self, window: Window, depth: int, follower: Window | None
    ) -> tuple[Rows, list[_Frames]]:
        """Returns the rows that stacks of `depth` frames need, and where each frame is in them.

        The list has the frames of the window, and then those of its `follower` if there is one.
        """
        mask = _with_time_axis(window.mask)
        before = depth - 1
        rows = self.rows(window.offset, mask.shape[1], before)
        floor = stacking.episode_floor(self._marks_at(rows))[:, before:, None]
        earlier = mask[:, :1] & (_xla.iota(before)[None] >= floor[:, 0])
        rows = rows._replace(mask=jnp.concatenate([earlier, mask], axis=1))
        wanted = (_xla.iota(mask.shape[1])[:, None] + _xla.iota(depth)[None])[None]
        frames = [_Frames(jnp.maximum(wanted, floor), wanted >= floor)]
        if follower is None:
            return rows, frames

        # The follower is `later` rows on. Only its newest `count` frames can be new: append them.
        count = min(follower.within, depth)
        later = jnp.asarray(follower.offset - window.offset)
        new = follower.mask[:, None] & (_xla.iota(count)[None] >= count - later[:, None])
        more = self.rows(follower.offset, 1, count - 1)._replace(mask=new)
        moved = wanted + later[:, None, None]
        source = jnp.where(moved < depth, jnp.maximum(moved, floor), wanted + count)
        rows = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), rows, more)
        return rows, [*frames, _Frames(source, moved >= floor)]


def _with_time_axis(mask: Array) -> Array:
    return mask if mask.ndim == 2 else mask[:, None]
