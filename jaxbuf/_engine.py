"""The way of a step through one shard: written, admitted as a start, drawn, gathered.

Everything here is traced, and takes inputs that have been checked.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _ring, _xla
from jaxbuf._batch import Batch, Draw, Index
from jaxbuf._peers import Peers
from jaxbuf._random import Seed
from jaxbuf._ring import Flags, Geometry, Placement, Ring, Rows
from jaxbuf._samplers.base import Context, Picks, Request, Sampler, one_in
from jaxbuf._spec import Leaves, Spec
from jaxbuf._state import Parts
from jaxbuf._storage.base import Storage
from jaxbuf._views import future
from jaxbuf._views.base import MAX_LENGTH, Read, View
from jaxbuf._views.reader import Reader
from jaxbuf._views.starts import Grid, Listed
from jaxbuf._views.steps import Steps


class Input(NamedTuple):
    """Steps and what came with them. Every array begins with the same axes."""

    leaves: list[Array]
    terminated: Array | None
    truncated: Array | None
    mask: Array | None
    final: dict[int, Array] | None


class Engine:
    """One view, one sampler and one storage, on the `streams` streams of one shard."""

    def __init__(
        self,
        streams: int,
        rows: int,
        spec: Spec,
        view: View,
        sampler: Sampler,
        storage: Storage,
        peers: Peers,
    ) -> None:
        view._check(spec)
        self.geometry = Geometry(streams, rows, time_major=view._span + view._lookback <= 2)
        self.spec, self.view, self.sampler, self.peers = spec, view, sampler, peers
        self.starts: Any = (Listed if view._episodic else Grid)(self.geometry, view)
        self.context = Context(self.geometry, peers, view._spacing)
        self.storage = storage._bind(self.geometry, spec, peers.count)
        self.counters = ("misplaced_updates",) if peers.axes else ()

    def init(self, shard: Array | None) -> Parts:
        counters = {name: jnp.zeros(1, np.uint32) for name in self.counters}
        ring, sampler = Ring.empty(self.geometry), self.sampler._empty(self.context)
        starts, storage = self.starts.empty(), self.storage.empty()
        return _xla.vary(Parts(ring, starts, sampler, storage, counters, shard))

    def clear(self, parts: Parts) -> Parts:
        # The cursors stay where they are, so earlier indices stay too old for ever.
        ring, none = parts.ring, jnp.zeros_like(parts.ring.size)
        return Parts(
            ring.replace(size=none, open_rows=none),
            self.starts.cleared(parts.starts),
            self.sampler._cleared(self.context, parts.sampler, ring.cursor),
            self.storage.cleared(parts.storage, ring),
            jax.tree.map(jnp.zeros_like, parts.counters),
            parts.shard,
        )

    def extend(self, parts: Parts, steps: Input) -> Parts:
        """Appends `[T, streams]` steps, in pieces if one write cannot take them all."""
        parts, length = _xla.vary(parts, like=(parts, steps)), len(steps.leaves[0])
        piece = min(self.storage.max_rows, MAX_LENGTH // 2) // (1 if steps.final is None else 2)
        if length <= piece:
            return self._write(parts, steps) if length else parts

        def write_piece(parts: Parts, due: Array) -> tuple[Parts, None]:
            # The last piece overlaps the one before it, and masks the overlap.
            begin = jnp.minimum(due, length - piece)
            some = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, begin, piece), steps)
            if length % piece:
                row = lax.broadcasted_iota(np.int32, (piece, self.geometry.streams), 0)
                new = begin + row >= due
                some = some._replace(mask=new if some.mask is None else new & _flag(some.mask))
            return self._write(parts, some), None

        return lax.scan(write_piece, parts, _xla.iota(-(-length // piece)) * piece)[0]

    def _write(self, parts: Parts, steps: Input) -> Parts:
        shape = steps.leaves[0].shape[:2]
        flags = Flags(
            jnp.zeros(shape, bool) if steps.terminated is None else _flag(steps.terminated),
            jnp.zeros(shape, bool) if steps.truncated is None else _flag(steps.truncated),
            None if steps.mask is None else _flag(steps.mask),
            given=steps.terminated is not None or steps.truncated is not None,
            closes=steps.final is not None,
        )
        ring, placed, rows = _ring.append(self.geometry, parts.ring, flags, self.view._stride)
        values = [self._encode(dict(enumerate(steps.leaves)), 2)]
        if steps.final is not None:
            values.append(jax.tree.map(jnp.zeros_like, values[0]) | self._encode(steps.final, 2))
        writes = list(zip(rows, values, strict=True))
        storage, done = self.storage.write(parts.storage, parts.ring, placed.count, writes)
        return self._admit(parts._replace(storage=storage), ring.after(done), placed)

    def truncate(self, parts: Parts, mask: Array | None) -> Parts:
        parts = _xla.vary(parts, like=(parts, mask))
        mask = jnp.ones(self.geometry.streams, bool) if mask is None else _flag(mask)
        return self._admit(parts, *_ring.truncate(self.geometry, parts.ring, mask))

    def _admit(self, parts: Parts, ring: Ring, placed: Placement) -> Parts:
        starts, change, listed = self.starts.advance(parts.starts, parts.ring, ring, placed)
        sampler, observed = self.sampler._observe(self.context, parts.sampler, change)
        return parts._replace(ring=ring.after(listed + observed), starts=starts, sampler=sampler)

    def _encode(self, leaves: Leaves, axes: int) -> dict[int, Array]:
        """As words, with the first `axes` axes made one."""
        return {
            i: self.spec.leaves[i].encode(x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:]))
            for i, x in leaves.items()
        }

    def sample(
        self, parts: Parts, key: Array, gamma: Array | None, shape: tuple[int, ...], online: bool
    ) -> tuple[Array, dict[str, Any], Batch]:
        """The new cursors, the sampler's entries that changed, and the batch."""
        parts = _xla.vary(parts, like=(parts, key))
        changed, picks, done = self._pick(parts, key, shape, online)
        reader = self._reader(parts, Rows(picks.stream, picks.slot, picks.valid))
        batch = self._batch(parts, picks, self.view._read(reader, gamma), shape)
        return parts.ring.cursor + (done + reader.done), changed, batch

    def _pick(
        self, parts: Parts, key: Array, shape: tuple[int, ...], online: bool
    ) -> tuple[dict[str, Any], Picks, Array]:
        def pick() -> tuple[dict[str, Any], Picks]:
            request = Request(_seed(parts, key), (math.prod(shape[:-1]), shape[-1]), online)
            items = self.starts.items(parts.starts, parts.ring)
            changed, picks = self.sampler._draw(self.context, parts.sampler, items, request)
            picks = Picks(*(x.reshape(-1) for x in picks))
            probability = _xla.where_rows(picks.valid, picks.probability)
            return changed, picks._replace(probability=probability)

        (changed, picks), done = _xla.fence(pick, parts.ring.cursor)
        return changed, picks, done

    def draw(
        self, parts: Parts, key: Array, shape: tuple[int, ...], online: bool
    ) -> tuple[Array, dict[str, Any], Draw]:
        """The new cursors, the sampler's entries that changed, and the items."""
        parts = _xla.vary(parts, like=(parts, key))
        changed, picks, done = self._pick(parts, key, shape, online)
        reader = self._reader(parts, Rows(picks.stream, picks.slot, picks.valid))
        hinted = self.storage.prefetch(parts.storage, parts.ring, lambda: self.view._needs(reader))
        if hinted is not None:  # The hint is kept if either the state or the items are.
            done, picks = done + reader.done + hinted, picks._replace(slot=picks.slot + hinted)
        drawn = Draw(self._index(parts, picks), picks.probability, picks.epoch_end)
        return parts.ring.cursor + done, changed, jax.tree.map(lambda x: x.reshape(shape), drawn)

    def read(self, parts: Parts, items: Draw | Index, gamma: Array | None) -> tuple[Array, Batch]:
        """The new cursors and the batch."""
        parts = _xla.vary(parts, like=(parts, items))
        index = items.index if isinstance(items, Draw) else items
        reader = self._reader(parts, at := self._rows_of(parts, index))
        valid = reader.valid & self.view._is_start(reader) & reader.has_frames(self.view._lookback)
        if isinstance(items, Draw):
            probability, epoch_end = items.probability.reshape(-1), items.epoch_end.reshape(-1)
        else:
            probability = jnp.full(valid.shape, one_in(self.stats(parts)["num_items"]))
            epoch_end = jnp.zeros_like(valid)
        picks = Picks(at.stream, at.slot, valid, _xla.where_rows(valid, probability), epoch_end)
        reader.valid = valid
        batch = self._batch(parts, picks, self.view._read(reader, gamma), index._slot.shape)
        return parts.ring.cursor + reader.done, batch

    def sample_future(
        self, parts: Parts, key: Array, gamma: Array | None, index: Index
    ) -> tuple[Array, Batch]:
        """The new cursors and the batch."""
        parts = _xla.vary(parts, like=(parts, key, index))
        ring, at, lookback = parts.ring, self._rows_of(parts, index), self.view._lookback
        (rows, probability), done = _xla.fence(
            lambda: future.draw(self.geometry, ring, at, _seed(parts, key), gamma, lookback),
            ring.cursor,
        )
        assert rows.mask is not None
        reader = self._reader(parts, rows)
        drawn = Picks(rows.stream, rows.slot, rows.mask, probability, jnp.zeros_like(rows.mask))
        batch = self._batch(parts, drawn, Steps()._read(reader, None), index._slot.shape)
        return parts.ring.cursor + (done + reader.done), batch

    def _reader(self, parts: Parts, starts: Rows) -> Reader:
        gather = functools.partial(self.storage.gather, parts.storage, parts.ring)
        return Reader(
            self.geometry,
            parts.ring,
            self.spec,
            self.view._stacks,
            gather,
            starts,
            self.storage.prefers_runs,
        )

    def _index(self, parts: Parts, picks: Picks) -> Index:
        stream = jnp.where(picks.valid, picks.stream + self._first_stream(parts), -1)
        lap = _xla.where_rows(picks.valid, parts.ring.lap_of(picks.stream, picks.slot))
        return Index(stream, _xla.where_rows(picks.valid, picks.slot), lap)

    def _batch(self, parts: Parts, drawn: Picks, read: Read, shape: tuple[int, ...]) -> Batch:
        batch = Batch(
            data=read.data,
            mask=read.mask,
            terminated=_ring.has(read.marks, _ring.TERMINATED),
            truncated=_ring.has(read.marks, _ring.TRUNCATED),
            first=_ring.has(read.marks, _ring.FIRST),
            final=_ring.is_closing(read.marks),
            index=self._index(parts, drawn),
            probability=drawn.probability,
            epoch_end=drawn.epoch_end,
        )
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), batch)

    def _first_stream(self, parts: Parts) -> Array | int:
        return 0 if parts.shard is None else parts.shard[0] * self.geometry.streams

    def _rows_of(self, parts: Parts, index: Index) -> Rows:
        """The first rows of the items, flat, masked unless they are this shard's and live."""
        ring = parts.ring
        stream, slot, lap = (x.reshape(-1) for x in jax.tree.leaves(index))
        stream -= self._first_stream(parts)
        own = (stream >= 0) & (stream < self.geometry.streams)
        own &= (slot >= 0) & (slot < self.geometry.rows)
        slot = _xla.where_rows(own, slot)  # Samplers give it to fences, which take no negatives.
        age = self.geometry.age(_xla.take(ring.cursor, stream), slot)
        stored = age <= _xla.take(ring.size, stream)
        return Rows(stream, slot, own & stored & (ring.lap_of(stream, slot) == lap))

    def update_priorities(self, parts: Parts, index: Index, priorities: Array) -> Parts:
        parts = _xla.vary(parts, like=(parts, index, priorities))
        priorities = lax.stop_gradient(priorities)
        # An index that was sliced or reshaped may have reached another shard, so all see all.
        index, priorities = jax.tree.map(self.peers.each, (index, priorities.astype(np.float32)))
        at = self._rows_of(parts, index)
        sampler, done = self.sampler._prioritize(
            self.context, parts.sampler, at, priorities.reshape(-1)
        )
        return parts._replace(ring=parts.ring.after(done), sampler=sampler)

    def update(self, parts: Parts, index: Index, fields: Leaves, mask: Array | None) -> Parts:
        parts = _xla.vary(parts, like=(parts, index, fields, mask))
        reader = self._reader(parts, self._rows_of(parts, index))
        covered = self.view._covered(reader)
        if mask is not None:
            covered &= _flag(mask).reshape(len(covered), -1)
        stream, slot, _ = reader.rows(0, covered.shape[1])
        stream, slot, covered = stream.reshape(-1), slot.reshape(-1), covered.reshape(-1)
        rows = Rows(stream, slot, _last_of_each(self.geometry.address(stream, slot), covered))
        leaves = self._encode(fields, index._slot.ndim + (self.view._length is not None))
        counters = parts.counters
        if parts.shard is not None:
            shard = _xla.quotient(index._stream, self.geometry.streams)
            misplaced = _xla.total((index._stream >= 0) & (shard != parts.shard[0]))
            counters = {
                "misplaced_updates": counters["misplaced_updates"] + misplaced.astype(np.uint32)
            }
        storage = self.storage.overwrite(parts.storage, rows, leaves)
        return parts._replace(
            ring=parts.ring.after(reader.done), storage=storage, counters=counters
        )

    def stats(self, parts: Parts) -> dict[str, Array]:
        count = parts.starts.count
        per_stream = {
            "size": parts.ring.size,
            "num_items": self.sampler._available(self.context, parts.sampler, count),
            **self.storage.tiers(parts.storage, parts.ring),
        }
        totals = {name: self.peers.sum(_xla.total(x)) for name, x in per_stream.items()}
        totals |= {name: self.peers.sum(x[0]) for name, x in parts.counters.items()}
        return totals | self.sampler._stats(self.context, parts.sampler, count)


def _seed(parts: Parts, key: Array) -> Seed:
    return Seed.of(key) if parts.shard is None else Seed.of(key).fold(parts.shard[0])


def _flag(values: Array) -> Array:
    return values.astype(bool)


def _last_of_each(address: Array, mask: Array) -> Array:
    """`mask`, less every row whose address comes again later, so that no scatter has to choose."""
    keys, order = lax.sort((jnp.where(mask, address, -1), _xla.iota(len(mask))), num_keys=2)
    last = keys != jnp.append(keys[1:], np.int32(-1))
    return _xla.put(jnp.zeros_like(mask), order, last) & mask
