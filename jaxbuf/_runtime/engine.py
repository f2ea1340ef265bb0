"""The operations of one shard, in which a step is written, admitted as a start, drawn and read.

Everything here is traced, and takes inputs that have already been checked.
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
from jaxbuf._arrays.geometry import Geometry, RowRequest, Rows, WrittenStreams
from jaxbuf._batch import Batch, Draw, Index
from jaxbuf._runtime.adding import NewSteps
from jaxbuf._runtime.gathering import Gatherer, requests_of, stop_at_gather
from jaxbuf._samplers.base import DrawRequest, Picks, Sampler, SamplerContext, SamplerState, one_in
from jaxbuf._state import StateArrays
from jaxbuf._step.choice import LeafChoice, chosen
from jaxbuf._step.spec import Leaves, Spec
from jaxbuf._storage.base import Storage
from jaxbuf._timeline import extent, future
from jaxbuf._timeline import ring as rings
from jaxbuf._timeline.cuts import EpisodeCuts
from jaxbuf._timeline.episodic import EpisodeStarts
from jaxbuf._timeline.ring import FIRST, TERMINATED, TRUNCATED, Flags, Placement, Ring
from jaxbuf._timeline.strided import StridedStarts
from jaxbuf._views import stack as stacking
from jaxbuf._views.base import MAX_LENGTH, ItemData, Overrides, View
from jaxbuf._views.reader import Gather, ItemReader
from jaxbuf._views.steps import Steps
from jaxbuf._xla.collectives import Collectives
from jaxbuf._xla.order import ordered_read, ordering, wait_for
from jaxbuf._xla.seed import Seed

MISPLACED = "misplaced_updates"


def _writes(method: Callable[..., StateArrays]) -> Callable[..., StateArrays]:
    """Decorates an operation that returns a new state, so that its writes wait for its reads.

    `_xla/order.py` explains why. The state's cursors become the token that carries the order on.
    """

    @functools.wraps(method)
    def ordered(
        self: "Engine", arrays: StateArrays, *arguments: Any, **options: Any
    ) -> StateArrays:
        with ordering(arrays.ring.cursor) as order:
            arrays = method(self, arrays, *arguments, **options)
        return arrays.changed(order.token, {})

    return ordered


def _reads(method: Callable[..., tuple[SamplerState, Any]]) -> Callable[..., Any]:
    """Decorates an operation that only reads the large arrays, so that later writes wait for it.

    The method returns the entries that changed and its result. The decorated one returns the
    cursors first, which are the token of `_xla/order.py`, and then those two.
    """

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
        self.spec = spec
        self.view = view
        self.sampler = sampler
        self.shards = shards
        item = view._shape()
        self.item = item
        self.by_episode = sampler._by_episode
        self.geometry = Geometry(streams, rows, time_major=item.span + item.lookback <= 2)
        kind_of_starts = EpisodeStarts if item.episodes else StridedStarts
        self.starts: Any = kind_of_starts(self.geometry, item)
        self.storage = storage._bind(self.geometry, spec, shards.count)
        self._compresses = storage._compresses
        self.entries = sampler._entries(self.geometry)
        if shards.axes:
            self.entries = self.entries | {MISPLACED: entries.PerShard(np.uint32)}
        self._context = SamplerContext(self.geometry, shards, item.spacing)

    def init(self, shard: Array | None) -> StateArrays:
        ring = Ring.empty(self.geometry)
        geometry = self.geometry
        cuts = EpisodeCuts(Fifo.empty(geometry), ring.size) if self.by_episode else None
        declared = {name: entry.empty(geometry) for name, entry in self.entries.items()}
        return StateArrays(ring, self.starts.empty(), cuts, declared, self.storage.empty(), shard)

    @_writes
    def clear(self, arrays: StateArrays) -> StateArrays:
        # The cursors stay where they are, so an index from before the clear stays stale for ever.
        none = jnp.zeros_like(arrays.ring.size)
        cuts = arrays.cuts
        return arrays._replace(
            ring=arrays.ring.replace(size=none, open_rows=none),
            starts=self.starts.cleared(arrays.starts),
            cuts=None if cuts is None else EpisodeCuts(cuts.queue.cleared(), cuts.origin),
            entries=entries.cleared(self.entries, self.geometry, arrays.entries),
            storage=self.storage.cleared(arrays.storage),
        )

    def extend(
        self, arrays: StateArrays, steps: NewSteps, numbers: Array | None = None
    ) -> StateArrays:
        """Appends `[T, streams]` steps, in pieces if one write cannot take them all.

        With `numbers`, the steps are for those streams alone, which may lie in any shard.
        """
        streams = WrittenStreams(self.geometry.streams)
        if numbers is not None:
            streams = WrittenStreams(self.geometry.streams, numbers - self._first_stream(arrays))
        if numbers is not None and arrays.shard is not None:
            stream = streams.grid(len(steps.leaves[0]))
            own = (stream >= 0) & (stream < self.geometry.streams)
            steps = steps._replace(mask=own if steps.mask is None else own & steps.mask)
        length = len(steps.leaves[0])
        rows_per_step = 1 if steps.final is None else 2
        piece = min(self.storage.max_rows, MAX_LENGTH // 2) // rows_per_step
        if length <= piece:
            return self._write(arrays, steps, streams) if length else arrays

        def write_piece(arrays: StateArrays, due: Array) -> tuple[StateArrays, None]:
            # The last piece overlaps the one before it, and masks the overlap.
            begin = jnp.minimum(due, length - piece)
            some = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, begin, piece), steps)
            if length % piece:
                row = lax.broadcasted_iota(np.int32, some.leaves[0].shape[:2], 0)
                new = begin + row >= due
                some = some._replace(mask=new if some.mask is None else new & some.mask)
            return self._write(arrays, some, streams), None

        return lax.scan(write_piece, arrays, _xla.iota(-(-length // piece)) * piece)[0]

    @_writes
    def _write(self, arrays: StateArrays, steps: NewSteps, streams: WrittenStreams) -> StateArrays:
        """Appends `[T, streams]` steps that the storage can take in one write."""
        no = jnp.zeros(steps.leaves[0].shape[:2], bool)
        flags = Flags(
            no if steps.terminated is None else steps.terminated,
            no if steps.truncated is None else steps.truncated,
            steps.mask,
            given=steps.terminated is not None or steps.truncated is not None,
            closes=steps.final is not None,
        )
        ring, placed, rows = rings.append(
            self.geometry, arrays.ring, flags, self.item.stride, streams
        )
        values = [self._encode(dict(enumerate(steps.leaves)), 2)]
        if steps.final is not None:
            values.append(jax.tree.map(jnp.zeros_like, values[0]) | self._encode(steps.final, 2))
        writes = list(zip(rows, values, strict=True))
        storage = self.storage.write(arrays.storage, arrays.ring, placed, writes)
        arrays = arrays._replace(storage=storage)
        priority = lax.stop_gradient(steps.priority)
        return self._admit(arrays, ring, placed, written=rows, priority=priority)

    @_writes
    def truncate(self, arrays: StateArrays, mask: Array | None) -> StateArrays:
        mask = jnp.ones(self.geometry.streams, bool) if mask is None else mask
        ring, placed = rings.truncate(self.geometry, arrays.ring, mask)
        return self._admit(arrays, ring, placed)

    def _admit(
        self, arrays: StateArrays, ring: Ring, placed: Placement, **more: Any
    ) -> StateArrays:
        """Brings the starts and the sampler up to date with a write that has led to `ring`.

        `more` has the fields of `StartsChange` that only the caller knows.
        """
        starts, change = self.starts.advance(arrays.starts, ring, placed)
        change = dataclasses.replace(change, **more)
        cuts = None if arrays.cuts is None else arrays.cuts.advance(change)
        changed = self.sampler._observe(self._context, self._sampler_state(arrays), change)
        return self._with_entries(arrays._replace(ring=ring, starts=starts, cuts=cuts), changed)

    def _sampler_state(self, arrays: StateArrays) -> SamplerState:
        return entries.shown(self.entries, arrays.entries)

    def _with_entries(self, arrays: StateArrays, changed: SamplerState) -> StateArrays:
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
        reader = self._reader(arrays, _starts_of(picks), leaves=overrides.leaves)
        data = self.view._read(reader, overrides)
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
            changed, picks = self.sampler._draw(self._context, self._sampler_state(arrays), request)
            chex.assert_shape(list(picks), request.shape)
            picks = Picks(*(x.reshape(-1) for x in picks))
            probability = _xla.where_rows(picks.valid, picks.probability)
            return changed, picks._replace(probability=probability)

        return ordered_read(pick)

    @_reads
    def draw(
        self,
        arrays: StateArrays,
        key: Array,
        *,
        leaves: LeafChoice | None,
        shape: tuple[int, ...],
        online: bool,
    ) -> tuple[SamplerState, Draw]:
        changed, picks = self._pick(arrays, key, shape, online)

        def requests() -> Sequence[RowRequest]:
            reader = self._reader(arrays, _starts_of(picks), leaves=leaves, gather=stop_at_gather)
            return requests_of(lambda: self.view._read(reader, Overrides()))

        zero = self.storage.prefetch(arrays.storage, arrays.ring, requests)
        if zero is not None:
            # Both the state and the items depend on the zero, so the compiler keeps the prefetch
            # if the caller uses either of them.
            wait_for(zero)
            picks = picks._replace(slot=picks.slot + zero)
        drawn = Draw(self._index(arrays, picks), picks.probability, picks.epoch_end)
        return changed, jax.tree.map(lambda x: x.reshape(shape), drawn)

    @_reads
    def index(
        self, arrays: StateArrays, stream: Array, position: Array, *, rows: bool
    ) -> tuple[SamplerState, Index]:
        """Turns streams and positions into an `Index`.

        Every shard gets all the positions, and resolves those of its own streams. It gives zeros
        for the others, so a sum over the shards combines the results.
        """
        ring = arrays.ring
        starts = self.starts.valid(arrays.starts, arrays.ring)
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
        at = self._rows_of(arrays, index)
        reader = self._reader(arrays, at, view, overrides.leaves)
        reader = reader.masked(self._is_item(arrays, at, reader, view))
        valid = reader.valid
        if isinstance(items, Draw):
            probability = items.probability.reshape(-1)
            epoch_end = items.epoch_end.reshape(-1)
        else:
            probability = jnp.full(valid.shape, one_in(self.stats(arrays)["num_items"]))
            epoch_end = jnp.zeros_like(valid)
        picks = Picks(at.stream, at.slot, valid, _xla.where_rows(valid, probability), epoch_end)
        return {}, self._batch(arrays, picks, view._read(reader, overrides), index._slot.shape)

    @_reads
    def sample_future(
        self,
        arrays: StateArrays,
        key: Array,
        index: Index,
        *,
        gamma: Any,
        leaves: LeafChoice | None,
    ) -> tuple[SamplerState, Batch]:
        at = self._rows_of(arrays, index)
        seed = _seed(arrays, key)
        lookback = stacking.lookback(self.view.stack)
        rows, probability = ordered_read(
            lambda: future.draw(self.geometry, arrays.ring, at, seed, gamma, lookback)
        )
        reader = self._reader(arrays, rows, leaves=leaves)
        picks = Picks(
            rows.stream, rows.slot, reader.valid, probability, jnp.zeros_like(reader.valid)
        )
        return {}, self._batch(arrays, picks, Steps()._read(reader, Overrides()), index._slot.shape)

    @_reads
    def remaining(self, arrays: StateArrays, index: Index) -> tuple[SamplerState, Array]:
        at = self._rows_of(arrays, index)
        later = ordered_read(lambda: extent.later_rows(self.geometry, arrays.ring, at))
        return {}, later.reshape(index._slot.shape)

    @_reads
    def shift(self, arrays: StateArrays, index: Index, offset: Array) -> tuple[SamplerState, Index]:
        """Moves each row within its episode. `offset` has the shape of the result."""
        at = jax.tree.map(lambda x: x.reshape(index._slot.shape), self._rows_of(arrays, index))
        clamped = ordered_read(lambda: extent.clamp(self.geometry, arrays.ring, at, offset))
        stream, slot, valid = jax.tree.map(lambda x: jnp.broadcast_to(x, offset.shape), at)
        slot = self.geometry.moved(slot, clamped)
        return {}, self._index(arrays, Picks(stream, slot, valid, valid, valid))

    def _reader(
        self,
        arrays: StateArrays,
        starts: Rows,
        view: View | None = None,
        leaves: LeafChoice | None = None,
        gather: Gather | None = None,
    ) -> ItemReader:
        """Returns a reader with the stacks of `view`. By default it gathers from the storage."""
        gather = gather or Gatherer(self.storage, arrays.storage, arrays.ring).gather
        stacks = (view or self.view).stack
        wanted = chosen(self.spec, leaves)
        return ItemReader(self.geometry, arrays.ring, self.spec, stacks, gather, starts, wanted)

    def _is_item(self, arrays: StateArrays, at: Rows, reader: ItemReader, view: View) -> Array:
        """Returns whether complete items of `view` start at the rows `at`, ignoring its stride."""
        valid = view._is_start(reader)
        lookback = view._shape().lookback
        if lookback:
            valid &= rings.has_frames(self.geometry, arrays.ring, at.stream, at.slot, lookback)
        return valid

    def _index(self, arrays: StateArrays, picks: Picks) -> Index:
        """Returns the `Index` of some picks, with streams that are numbered over all shards."""
        stream = jnp.where(picks.valid, picks.stream + self._first_stream(arrays), -1)
        lap = _xla.where_rows(picks.valid, arrays.ring.lap_of(picks.stream, picks.slot))
        return Index(stream, _xla.where_rows(picks.valid, picks.slot), lap)

    def _batch(
        self, arrays: StateArrays, picks: Picks, items: ItemData, shape: tuple[int, ...]
    ) -> Batch:
        """Assembles a batch from flat picks and items, and gives it the leading axes `shape`."""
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
            inside=items.inside,
        )
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), batch)

    def _first_stream(self, arrays: StateArrays) -> Array | int:
        """Returns the number that this shard's first stream has among all the buffer's streams."""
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
        # An index that was sliced or reshaped may have reached another shard than the one that
        # holds its rows. So every shard gets the indices and priorities of all.
        index, priority = jax.tree.map(self.shards.each, (index, lax.stop_gradient(priority)))
        at = self._rows_of(arrays, index)
        state = self._sampler_state(arrays)
        changed = self.sampler._prioritize(self._context, state, at, priority.reshape(-1))
        return self._with_entries(arrays, changed)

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
        at = self._rows_of(arrays, index)
        reader = self._reader(arrays, at)
        is_own_view = view is None
        view = view or self.view
        timed = view._shape().length is not None
        if not is_own_view:
            reader = reader.masked(self._is_item(arrays, at, reader, view))
        elif timed:
            # If the buffer's own view writes single rows, they need not be starts: the index may
            # be a goal's, from `sample_future`. Only items with a time axis are checked.
            reader = reader.masked(view._is_start(reader))
        covered = view._covered(reader)
        if mask is not None:
            covered &= mask.reshape(len(covered), -1)
        item_rows = reader.rows(0, covered.shape[1])
        stream = item_rows.stream.reshape(-1)
        slot = item_rows.slot.reshape(-1)
        covered = covered.reshape(-1)
        rows = Rows(stream, slot, _last_of_each(self.geometry.address(stream, slot), covered))
        leaves = self._encode(fields, index._slot.ndim + timed)
        storage = self.storage.overwrite(arrays.storage, arrays.ring, rows, leaves)
        arrays = arrays._replace(storage=storage)
        if arrays.shard is None:
            return arrays
        shard = _xla.quotient(index._stream, self.geometry.streams)
        misplaced = _xla.total((index._stream >= 0) & (shard != arrays.shard[0])).astype(np.uint32)
        return self._with_entries(
            arrays, {MISPLACED: self._sampler_state(arrays)[MISPLACED] + misplaced}
        )

    def counts(self, arrays: StateArrays) -> dict[str, Array]:
        """Returns the statistics that have a value for each stream."""
        size = arrays.ring.size
        count = arrays.starts.count
        counts = {"size": size, "num_items": count, "device_rows": size}
        counts |= dict.fromkeys(("host_rows", "disk_rows"), jnp.zeros_like(size))
        offload = self.storage.offload
        if offload:
            counts |= offload.counts(size)
        own = self.sampler._stats(self._context, self._sampler_state(arrays), count)
        return counts | {name: x for name, x in own.items() if x.ndim}

    def stats(self, arrays: StateArrays) -> dict[str, Array]:
        """Returns the scalars of `Buffer.stats`, over all shards."""
        state = self._sampler_state(arrays)
        counts = self.counts(arrays).items()
        totals = {name: self.shards.sum(x.sum(dtype=x.dtype)) for name, x in counts}
        if self._compresses:
            totals["stored_bytes"] = self.shards.sum(self.storage.stored_bytes(arrays.storage))
        if MISPLACED in state:
            totals[MISPLACED] = self.shards.sum(state[MISPLACED])
        return self.sampler._stats(self._context, state, arrays.starts.count) | totals


def _starts_of(picks: Picks) -> Rows:
    return Rows(picks.stream, picks.slot, picks.valid)


def _seed(arrays: StateArrays, key: Array) -> Seed:
    """Returns this shard's seed. All shards get one key, and must draw differently from it."""
    return Seed.of(key) if arrays.shard is None else Seed.of(key).fold(arrays.shard[0])


def _last_of_each(address: Array, mask: Array) -> Array:
    """Returns `mask` with only the last row of each address left true.

    A scatter with repeated addresses could otherwise write any one of their values.
    """
    keys, order = lax.sort((jnp.where(mask, address, -1), _xla.iota(len(mask))), num_keys=2)
    last = keys != jnp.append(keys[1:], np.int32(-1))
    return _xla.put(jnp.zeros_like(mask), order, last) & mask
