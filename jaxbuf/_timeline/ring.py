"""Each stream's timeline: where its rows are, and which episode each belongs to.

Every row has a *mark*, which holds its flags and its episode's number. A row that is being written
is named by its *offset* from the old cursor. No counter grows without limit, so a stream can run
for 2^32 laps of its ring in int32.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, Rows, WrittenStreams
from jaxbuf._xla.order import move_cursors, ordered_read

# A row's mark is a uint16: four flags, and above them its episode's number modulo 4096. `FIRST` and
# `LAST` are set on an episode's first and last row, and the last may be a closing row.
TERMINATED, TRUNCATED, FIRST, LAST = 1, 2, 4, 8
EPISODE_SHIFT = 4
EPISODE_NUMBERS = 1 << 12

LONG_EPISODE = 1 << 29
"""A running episode's row count is exact up to here, and beyond it only modulo the stride."""


def has(marks: Array, flags: int) -> Array:
    """Returns whether each mark has any of `flags`."""
    return marks & flags != 0


def is_closing(marks: Array) -> Array:
    """Returns whether each mark is a closing row's: `LAST`, but not terminated or truncated."""
    return marks & (TERMINATED | TRUNCATED | LAST) == LAST


@struct.dataclass
class Ring:
    """The bookkeeping of all streams. `marks` has one value per row, the rest one per stream."""

    cursor: Array
    """The slot that the next row will take."""
    lap: Array
    """How often the cursor has come back to slot 0."""
    size: Array
    """How many rows are stored."""
    open_rows: Array
    """How many rows the running episode has so far. Saved states fix this field's name."""
    episode: Array
    """The number of that episode."""
    marks: Array

    @classmethod
    def empty(cls, geometry: Geometry) -> "Ring":
        count = jnp.zeros(geometry.streams, np.int32)
        marks = jnp.zeros(geometry.capacity, np.uint16)
        return cls(count, count.astype(np.uint32), count, count, count, marks)

    def replace(self, **fields: Array) -> "Ring":  # Declared for type checkers; flax supplies it.
        return dataclasses.replace(self, **fields)

    def of(self, streams: WrittenStreams) -> "Ring":
        """Returns the ring with the counters of the written streams alone, and all the marks."""
        counters = (self.cursor, self.lap, self.size, self.open_rows, self.episode)
        return Ring(*map(streams.take, counters), marks=self.marks)  # type: ignore[misc]

    def lap_of(self, stream: Array, slot: Array) -> Array:
        """Returns the lap in which a slot was last written."""
        behind = slot >= _xla.take(self.cursor, stream)
        return _xla.take(self.lap, stream) - behind.astype(np.uint32)


class Flags(NamedTuple):
    """The flags that came with `[T, streams]` steps. Without a `mask` all of the steps count."""

    terminated: Array
    truncated: Array
    mask: Array | None
    given: bool
    """Whether the caller gave a flag. If not, no episode ends."""
    closes: bool
    """Whether a closing row follows each step that ends an episode."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """Says where `[T, streams]` steps go, as offsets from the old cursor."""

    offset: Array
    """The offset of each step's row."""
    rows: Array
    """The rows that a step takes: 0 if it is masked, 2 if it has a closing row, and else 1."""
    begin: Array
    """The offset of the first row of the step's episode."""
    ended: Array
    """Whether the step ends its episode, by termination or by truncation."""
    terminated: Array
    closes: bool
    """Whether a closing row follows each step that ends an episode."""
    count: Array
    """`[streams]`: how many rows are written in all."""
    size: Array
    """`[streams]`: the ring's new sizes, in a form that fuses with their computation."""
    limit: int
    """The most that `count` can be."""
    streams: WrittenStreams


def append(
    geometry: Geometry, before: Ring, flags: Flags, stride: int, streams: WrittenStreams
) -> tuple[Ring, Placement, list[Rows]]:
    """Moves the cursors over new steps and writes their marks.

    Also returns the rows of the steps and, if `flags.closes`, those of the closing rows. At most
    `geometry.rows` rows per stream may be written at once.
    """
    ring = before.of(streams)
    shape = flags.terminated.shape
    live = jnp.ones(shape, bool) if flags.mask is None else flags.mask
    terminated = flags.terminated & live
    ended = terminated | (flags.truncated & live)
    rows = live.astype(np.int32) + (ended.astype(np.int32) if flags.closes else 0)
    if flags.mask is None and not flags.closes:
        offset = lax.broadcasted_iota(np.int32, shape, 0)
    else:
        offset = _xla.sum_before(rows)
    count = offset[-1] + rows[-1]

    # An episode begins where the latest one before it ended.
    ends = jnp.where(ended, offset + rows, -ring.open_rows[None])
    if flags.given and len(ends) > 1:
        ends = lax.cummax(ends)
    begin = jnp.concatenate([-ring.open_rows[None], ends[:-1]])
    episode = ring.episode[None] + _xla.sum_before(ended)

    def flag(where: Array, bits: int) -> Array:
        return where.astype(np.int32) * bits

    number = episode << EPISODE_SHIFT
    mark = number | flag(offset == begin, FIRST) | flag(terminated, TERMINATED)
    mark |= flag(ended & ~terminated, TRUNCATED) | flag(ended, 0 if flags.closes else LAST)
    running_rows = count - ends[-1]
    shortened = running_rows - LONG_EPISODE // stride * stride
    counters = {
        "cursor": geometry.forward(ring.cursor, count),
        "lap": ring.lap + (count >= geometry.rows - ring.cursor).astype(np.uint32),
        "size": jnp.minimum(ring.size, geometry.rows - count) + count,
        "open_rows": jnp.where(running_rows > 2 * LONG_EPISODE, shortened, running_rows),
    }
    if flags.given:
        counters["episode"] = (episode[-1] + ended[-1].astype(np.int32)) & (EPISODE_NUMBERS - 1)
    stream = streams.grid(shape[0])
    slot = geometry.forward(ring.cursor[None], offset)
    new_marks = [mark, number | LAST][: 1 + flags.closes]
    size = counters["size"]
    counters, slot, new_marks, begin = _xla.together(
        (counters, slot, new_marks, begin), ring.cursor
    )
    counters = {name: streams.put(getattr(before, name), x) for name, x in counters.items()}
    move_cursors(counters["cursor"])
    placement = Placement(
        offset, rows, begin, ended, terminated, flags.closes, count, size,
        limit=shape[0] * (1 + flags.closes), streams=streams,
    )  # fmt: skip

    written = [Rows(stream, slot, flags.mask)]
    if flags.closes:
        written.append(Rows(stream, geometry.forward(slot, 1), ended))
    marks = ring.marks
    for at, values in zip(written, new_marks, strict=True):
        address = geometry.address(stream, at.slot)
        marks = _xla.put(marks, address, values.astype(np.uint16), at.mask)
    return before.replace(marks=marks, **counters), placement, written


def truncate(geometry: Geometry, ring: Ring, mask: Array) -> tuple[Ring, Placement]:
    """Ends the running episodes of the streams in `mask` at their newest row."""
    ended = mask & (ring.open_rows > 0)
    mark = ring.episode << EPISODE_SHIFT | TRUNCATED | LAST
    mark = jnp.where(ring.open_rows == 1, mark | FIRST, mark).astype(np.uint16)
    newest = geometry.address(_xla.iota(geometry.streams), geometry.back(ring.cursor, 1))
    running_rows = jnp.where(ended, 0, ring.open_rows)
    none = jnp.zeros_like(ring.cursor)
    # To the views this is one step that takes no rows.
    placement = Placement(
        none[None], none[None], -ring.open_rows[None], ended[None], jnp.zeros_like(ended)[None],
        closes=False, count=none, size=ring.size, limit=0,
        streams=WrittenStreams(geometry.streams),
    )  # fmt: skip
    ring = ring.replace(
        open_rows=running_rows,
        episode=(ring.episode + ended.astype(np.int32)) & (EPISODE_NUMBERS - 1),
        marks=_xla.put(ring.marks, newest, mark, ended),
    )
    return ring, placement


def read_marks(geometry: Geometry, ring: Ring, stream: Array, slot: Array) -> Array:
    """Returns the marks of some rows."""
    return ordered_read(lambda: _xla.take_few(ring.marks, geometry.address(stream, slot)))


def has_frames(geometry: Geometry, ring: Ring, stream: Array, slot: Array, lookback: int) -> Array:
    """Returns whether each of `[N]` rows still has the earlier frames that its stack needs."""
    back = _xla.iota(lookback + 1)[None]
    marks = read_marks(geometry, ring, stream[:, None], geometry.back(slot[:, None], back))
    needed = jnp.min(jnp.where(has(marks, FIRST), back, lookback), axis=1)
    age = geometry.age(_xla.take(ring.cursor, stream), slot)
    return age <= _xla.take(ring.size, stream) - needed


def lacking_frames(geometry: Geometry, ring: Ring, lookback: int, streams: WrittenStreams) -> Array:
    """Returns how many of each written stream's oldest rows fail `has_frames`.

    `ring` has the counters of those streams alone.
    """

    def lacking() -> Array:
        position = _xla.iota(lookback)[:, None]
        slot = geometry.forward(geometry.back(ring.cursor, ring.size)[None], position)
        marks = read_marks(geometry, ring, streams.grid(1), slot)
        return jnp.min(jnp.where(has(marks, FIRST), position, lookback), axis=0)

    return ordered_read(lacking) if lookback else jnp.int32(0)
