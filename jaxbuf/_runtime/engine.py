"""The way of a step through one shard: it is written, admitted as a start, drawn and gathered.

Everything here is traced, and takes inputs that have been checked.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays import entries
from jaxbuf._arrays.fifo import Fifo
from jaxbuf._arrays.geometry import Geometry, RowRequest, Rows
from jaxbuf._batch import Batch, Draw, Index
from jaxbuf._runtime.adding import NewSteps
from jaxbuf._runtime.gathering import Gatherer, requests_of, stop_at_gather
from jaxbuf._samplers.base import DrawRequest, Picks, Sampler, SamplerContext, SamplerState, one_in
from jaxbuf._state import StateArrays
from jaxbuf._step.spec import Leaves, Spec
from jaxbuf._storage.base import DrawnRows, Storage
from jaxbuf._timeline import future
from jaxbuf._timeline import ring as rings
from jaxbuf._timeline.cuts import EpisodeCuts
from jaxbuf._timeline.episodic import EpisodeStarts
from jaxbuf._timeline.ring import FIRST, TERMINATED, TRUNCATED, Flags, Placement, Ring
from jaxbuf._timeline.strided import StridedStarts
from jaxbuf._views.base import MAX_LENGTH, ItemData, Overrides, View
from jaxbuf._views.reader import ItemReader
from jaxbuf._views.steps import Steps
from jaxbuf._xla.collectives import Collectives
from jaxbuf._xla.order import ordered_read, ordering, wait_for
from jaxbuf._xla.seed import Seed

MISPLACED = "misplaced_updates"


def _writes(method: Callable[..., StateArrays]) -> Callable[..., StateArrays]:
    """Orders an operation that returns the whole new state."""

    @functools.wraps(method)
    def ordered(
        self: "Engine", arrays: StateArrays, *arguments: Any, **options: Any
    ) -> StateArrays:
        with ordering(arrays.ring.cursor) as order:
            arrays = method(self, arrays, *arguments, **options)
        return arrays.changed(order.token, {})

    return ordered


def _reads(method: Callable[..., tuple[SamplerState, Any]]) -> Callable[..., Any]:
    """Orders an operation that only reads the large arrays. It gains the cursors as a result."""

    @functools.wraps(method)
    def ordered(self: "Engine", arrays: StateArrays, *arguments: Any, **options: Any) -> Any:
        with ordering(arrays.ring.cursor) as order:
            changed, result = method(self, arrays, *arguments, **options)
        return order.token, entries.stored(self.entries, changed), result

    return ordered


class Engine:
    """Runs one view, one sampler and one storage on the `streams` streams of one shard."""

    def __init__(
        self,
        streams: int,
        rows: int,
        spec: Spec,
        view: View,
        sampler: Sampler,
        storage: Storage,
        shards: Collectives,
    ) -> None:
        view._check(spec)
        self.spec, self.view, self.sampler, self.shards = spec, view, sampler, shards
        self.item = item = view._shape()
        self.by_episode = sampler._by_episode
        self.geometry = Geometry(streams, rows, time_major=item.span + item.lookback <= 2)
        self.starts: Any = (EpisodeStarts if item.episodes else StridedStarts)(self.geometry, item)
        self.storage = storage._bind(self.geometry, spec, shards.count)
        self._compresses = storage._compresses
        self.entries = sampler._entries(self.geometry)
        if shards.axes:
            self.entries = self.entries | {MISPLACED: entries.PerShard(np.uint32)}
        self._context = SamplerContext(self.geometry, shards, item.spacing)

    def init(self, shard: Array | None) -> StateArrays:
        ring, geometry = Ring.empty(self.geometry), self.geometry
        cuts = EpisodeCuts(Fifo.empty(geometry), ring.size) if self.by_episode else None
        declared = {name: entry.empty(geometry) for name, entry in self.entries.items()}
        return StateArrays(ring, self.starts.empty(), cuts, declared, self.storage.empty(), shard)

    @_writes
    def clear(self, arrays: StateArrays) -> StateArrays:
        # The cursors stay where they are, so earlier indices stay too old for ever.
        none, cuts = jnp.zeros_like(arrays.ring.size), arrays.cuts
        return arrays._replace(
            ring=arrays.ring.replace(size=none, open_rows=none),
            starts=self.starts.cleared(arrays.starts),
            cuts=cuts and EpisodeCuts(cuts.queue.cleared(), cuts.origin),
            entries=entries.cleared(self.entries, self.geometry, arrays.entries),
            storage=self.storage.cleared(arrays.storage),
        )

    def extend(self, arrays: StateArrays, steps: NewSteps) -> StateArrays:
        """Appends `[T, streams]` steps, in pieces if one write cannot take them all."""
        length = len(steps.leaves[0])
        piece = min(self.storage.max_rows, MAX_LENGTH // 2) // (1 if steps.final is None else 2)
        if length <= piece:
            return self._write(arrays, steps) if length else arrays

        def write_piece(arrays: StateArrays, due: Array) -> tuple[StateArrays, None]:
            # The last piece overlaps the one before it, and masks the overlap.
            begin = jnp.minimum(due, length - piece)
            some = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, begin, piece), steps)
            if length % piece:
                row = lax.broadcasted_iota(np.int32, (piece, self.geometry.streams), 0)
                new = begin + row >= due
                some = some._replace(mask=new if some.mask is None else new & some.mask)
            return self._write(arrays, some), None

        return lax.scan(write_piece, arrays, _xla.iota(-(-length // piece)) * piece)[0]

    @_writes
    def _write(self, arrays: StateArrays, steps: NewSteps) -> StateArrays:
        no = jnp.zeros(steps.leaves[0].shape[:2], bool)
        flags = Flags(
            no if steps.terminated is None else steps.terminated,
            no if steps.truncated is None else steps.truncated,
            steps.mask,
            given=steps.terminated is not None or steps.truncated is not None,
            closes=steps.final is not None,
        )
        ring, placed, rows = rings.append(self.geometry, arrays.ring, flags, self.item.stride)
        values = [self._encode(dict(enumerate(steps.leaves)), 2)]
        if steps.final is not None:
            values.append(jax.tree.map(jnp.zeros_like, values[0]) | self._encode(steps.final, 2))
        writes = list(zip(rows, values, strict=True))
        storage = self.storage.write(arrays.storage, arrays.ring, placed.count, writes)
        arrays, priority = arrays._replace(storage=storage), lax.stop_gradient(steps.priority)
        return self._admit(arrays, ring, placed, written=rows, priority=priority)

    @_writes
    def truncate(self, arrays: StateArrays, mask: Array | None) -> StateArrays:
        mask = jnp.ones(self.geometry.streams, bool) if mask is None else mask
        return self._admit(arrays, *rings.truncate(self.geometry, arrays.ring, mask))

    def _admit(
        self, arrays: StateArrays, ring: Ring, placed: Placement, **more: Any
    ) -> StateArrays:
        """Brings the starts and the sampler up to date with a write that has led to `ring`."""
        starts, change = self.starts.advance(arrays.starts, ring, placed)
        change = dataclasses.replace(change, **more)
        cuts = arrays.cuts and arrays.cuts.advance(change)
        changed = self.sampler._observe(self._context, self._shown(arrays), change)
        return self._with(arrays._replace(ring=ring, starts=starts, cuts=cuts), changed)

    def _shown(self, arrays: StateArrays) -> SamplerState:
        return entries.shown(self.entries, arrays.entries)

    def _with(self, arrays: StateArrays, changed: SamplerState) -> StateArrays:
        return arrays._replace(entries=arrays.entries | entries.stored(self.entries, changed))

    def _encode(self, leaves: Leaves, axes: int) -> dict[int, Array]:
        """Returns the leaves as words, with their first `axes` axes made into one."""
        return {
            i: self.spec.leaves[i].encode(x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:]))
            for i, x in leaves.items()
        }

    @_reads
    def sample(
        self,
        arrays: StateArrays,
        key: Array,
        *,
        overrides: Overrides,
        shape: tuple[int, ...],
        online: bool,
    ) -> tuple[SamplerState, Batch]:
        changed, picks = self._pick(arrays, key, shape, online)
        data = self.view._read(self._reader(arrays, Rows(*picks[:3])), overrides)
        return changed, self._batch(arrays, picks, data, shape)

    def _pick(
        self, arrays: StateArrays, key: Array, shape: tuple[int, ...], online: bool
    ) -> tuple[SamplerState, Picks]:
        """Returns the sampler's entries that changed, and its picks as flat arrays."""

        def pick() -> tuple[SamplerState, Picks]:
            starts = self.starts.valid(arrays.starts, arrays.ring)
            starts = dataclasses.replace(starts, episodes=arrays.cuts)
            batches = (math.prod(shape[:-1]), shape[-1])
            request = DrawRequest(starts, _seed(arrays, key), batches, online)
            changed, picks = self.sampler._draw(self._context, self._shown(arrays), request)
            chex.assert_shape(list(picks), request.shape)
            picks = Picks(*(x.reshape(-1) for x in picks))
            probability = _xla.where_rows(picks.valid, picks.probability)
            return changed, picks._replace(probability=probability)

        return ordered_read(pick)

    @_reads
    def draw(
        self, arrays: StateArrays, key: Array, *, shape: tuple[int, ...], online: bool
    ) -> tuple[SamplerState, Draw]:
        changed, picks = self._pick(arrays, key, shape, online)

        def needed() -> Rows:
            reader, (lookback, span, *_) = self._reader(arrays, Rows(*picks[:3])), self.item
            covered = jnp.broadcast_to(self.view._covered(reader), (len(picks.valid), span))
            earlier = jnp.broadcast_to(picks.valid[:, None], (len(picks.valid), lookback))
            return reader.rows(0, span, lookback)._replace(mask=jnp.hstack([earlier, covered]))

        def requests() -> Sequence[RowRequest]:
            starts = Rows(*picks[:3])
            stacks = self.view.stack
            reader = ItemReader(
                self.geometry, arrays.ring, self.spec, stacks, stop_at_gather, starts
            )
            return requests_of(lambda: self.view._read(reader, Overrides()))

        zero = self.storage.prefetch(arrays.storage, arrays.ring, DrawnRows(needed, requests))
        if zero is not None:
            wait_for(zero)  # The compiler keeps the call if the state or the items are kept.
            picks = picks._replace(slot=picks.slot + zero)
        drawn = Draw(self._index(arrays, picks), picks.probability, picks.epoch_end)
        return changed, jax.tree.map(lambda x: x.reshape(shape), drawn)

    @_reads
    def index(
        self, arrays: StateArrays, stream: Array, position: Array, *, rows: bool
    ) -> tuple[SamplerState, Index]:
        """Every shard gets all positions, names those that are its own, and adds to the others."""
        ring, starts = arrays.ring, self.starts.valid(arrays.starts, arrays.ring)
        stream -= self._first_stream(arrays)
        count = _xla.take(ring.size if rows else starts.count, stream)
        rank = jnp.where(position < 0, position + count, position)
        valid = (stream >= 0) & (stream < self.geometry.streams) & (rank >= 0) & (rank < count)
        rank = _xla.where_rows(valid, rank)
        if rows:
            slot = self.geometry.back(_xla.take(ring.cursor, stream), count - rank)
        else:
            slot = starts.slot(stream, rank)
        own = self._index(arrays, Picks(stream, slot, valid, valid, valid))
        named, slot, lap = map(self.shards.sum, (own._stream + 1, own._slot, own._lap))
        return {}, Index(named - 1, slot, lap)

    @_reads
    def read(
        self, arrays: StateArrays, items: Draw | Index, *, view: View, overrides: Overrides
    ) -> tuple[SamplerState, Batch]:
        index = items.index if isinstance(items, Draw) else items
        reader = self._reader(arrays, at := self._rows_of(arrays, index), view)
        valid = (reader := reader.masked(self._is_item(arrays, at, reader, view))).valid
        if isinstance(items, Draw):
            probability, epoch_end = items.probability.reshape(-1), items.epoch_end.reshape(-1)
        else:
            probability = jnp.full(valid.shape, one_in(self.stats(arrays)["num_items"]))
            epoch_end = jnp.zeros_like(valid)
        picks = Picks(at.stream, at.slot, valid, _xla.where_rows(valid, probability), epoch_end)
        return {}, self._batch(arrays, picks, view._read(reader, overrides), index._slot.shape)

    @_reads
    def sample_future(
        self, arrays: StateArrays, key: Array, index: Index, *, gamma: Any
    ) -> tuple[SamplerState, Batch]:
        at, seed, lookback = self._rows_of(arrays, index), _seed(arrays, key), self.item.lookback
        rows, probability = ordered_read(
            lambda: future.draw(self.geometry, arrays.ring, at, seed, gamma, lookback)
        )
        reader = self._reader(arrays, rows)
        picks = Picks(*rows[:2], reader.valid, probability, jnp.zeros_like(reader.valid))
        return {}, self._batch(arrays, picks, Steps()._read(reader, Overrides()), index._slot.shape)

    def _reader(self, arrays: StateArrays, starts: Rows, view: View | None = None) -> ItemReader:
        gather = Gatherer(self.storage, arrays.storage, arrays.ring).gather
        stacks = (view or self.view).stack
        return ItemReader(self.geometry, arrays.ring, self.spec, stacks, gather, starts)

    def _is_item(self, arrays: StateArrays, at: Rows, reader: ItemReader, view: View) -> Array:
        """Returns whether some rows would start whole items of a view, strides aside."""
        valid = view._is_start(reader)
        if lookback := view._shape().lookback:
            valid &= rings.has_frames(self.geometry, arrays.ring, *at[:2], lookback)
        return valid

    def _index(self, arrays: StateArrays, picks: Picks) -> Index:
        stream = jnp.where(picks.valid, picks.stream + self._first_stream(arrays), -1)
        lap = _xla.where_rows(picks.valid, arrays.ring.lap_of(picks.stream, picks.slot))
        return Index(stream, _xla.where_rows(picks.valid, picks.slot), lap)

    def _batch(
        self, arrays: StateArrays, picks: Picks, items: ItemData, shape: tuple[int, ...]
    ) -> Batch:
        chex.assert_equal_shape([items.mask, items.marks])
        batch = Batch(
            data=items.data,
            mask=items.mask,
            terminated=rings.has(items.marks, TERMINATED),
            truncated=rings.has(items.marks, TRUNCATED),
            first=rings.has(items.marks, FIRST),
            final=rings.is_closing(items.marks),
            index=self._index(arrays, picks),
            probability=picks.probability,
            epoch_end=picks.epoch_end,
        )
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), batch)

    def _first_stream(self, arrays: StateArrays) -> Array | int:
        return 0 if arrays.shard is None else arrays.shard[0] * self.geometry.streams

    def _rows_of(self, arrays: StateArrays, index: Index) -> Rows:
        """Returns the items' first rows, flat, and masked unless this shard still stores them."""
        ring = arrays.ring
        stream, slot, lap = (x.reshape(-1) for x in jax.tree.leaves(index))
        stream -= self._first_stream(arrays)
        own = (stream >= 0) & (stream < self.geometry.streams)
        own &= (slot >= 0) & (slot < self.geometry.rows)
        slot = _xla.where_rows(own, slot)
        age = self.geometry.age(_xla.take(ring.cursor, stream), slot)
        stored = age <= _xla.take(ring.size, stream)
        return Rows(stream, slot, own & stored & (ring.lap_of(stream, slot) == lap))

    @_writes
    def update_priorities(self, arrays: StateArrays, index: Index, priority: Array) -> StateArrays:
        # An index that was sliced or reshaped may have reached another shard, so all see all.
        index, priority = jax.tree.map(self.shards.each, (index, lax.stop_gradient(priority)))
        at, state = self._rows_of(arrays, index), self._shown(arrays)
        changed = self.sampler._prioritize(self._context, state, at, priority.reshape(-1))
        return self._with(arrays, changed)

    @_writes
    def update(
        self,
        arrays: StateArrays,
        index: Index,
        fields: Leaves,
        mask: Array | None,
        *,
        view: View | None,
    ) -> StateArrays:
        reader, own = self._reader(arrays, at := self._rows_of(arrays, index)), view is None
        view = view or self.view
        timed = view._shape().length is not None
        if not own:
            reader = reader.masked(self._is_item(arrays, at, reader, view))
        elif timed:  # One row of the buffer's own view may be any row, such as a goal.
            reader = reader.masked(view._is_start(reader))
        covered = view._covered(reader)
        if mask is not None:
            covered &= mask.reshape(len(covered), -1)
        stream, slot, _ = reader.rows(0, covered.shape[1])
        stream, slot, covered = stream.reshape(-1), slot.reshape(-1), covered.reshape(-1)
        rows = Rows(stream, slot, _last_of_each(self.geometry.address(stream, slot), covered))
        leaves = self._encode(fields, index._slot.ndim + timed)
        storage = self.storage.overwrite(arrays.storage, arrays.ring, rows, leaves)
        arrays = arrays._replace(storage=storage)
        if arrays.shard is None:
            return arrays
        shard = _xla.quotient(index._stream, self.geometry.streams)
        misplaced = _xla.total((index._stream >= 0) & (shard != arrays.shard[0])).astype(np.uint32)
        return self._with(arrays, {MISPLACED: self._shown(arrays)[MISPLACED] + misplaced})

    def counts(self, arrays: StateArrays) -> dict[str, Array]:
        """Returns the statistics that have a value for each stream."""
        size, count = arrays.ring.size, arrays.starts.count
        counts = {"size": size, "num_items": count, "device_rows": size}
        counts |= dict.fromkeys(("host_rows", "disk_rows"), jnp.zeros_like(size))
        if offload := self.storage.offload:
            counts |= offload.counts(size)
        own = self.sampler._stats(self._context, self._shown(arrays), count)
        return counts | {name: x for name, x in own.items() if x.ndim}

    def stats(self, arrays: StateArrays) -> dict[str, Array]:
        state, counts = self._shown(arrays), self.counts(arrays).items()
        totals = {name: self.shards.sum(x.sum(dtype=x.dtype)) for name, x in counts}
        if self._compresses:
            totals["stored_bytes"] = self.shards.sum(self.storage.stored_bytes(arrays.storage))
        if MISPLACED in state:
            totals[MISPLACED] = self.shards.sum(state[MISPLACED])
        return self.sampler._stats(self._context, state, arrays.starts.count) | totals


def _seed(arrays: StateArrays, key: Array) -> Seed:
    return Seed.of(key) if arrays.shard is None else Seed.of(key).fold(arrays.shard[0])


def _last_of_each(address: Array, mask: Array) -> Array:
    """Unmasks only the last of the rows with one address, so that no scatter has to choose."""
    keys, order = lax.sort((jnp.where(mask, address, -1), _xla.iota(len(mask))), num_keys=2)
    last = keys != jnp.append(keys[1:], np.int32(-1))
    return _xla.put(jnp.zeros_like(mask), order, last) & mask
