"""Goes through all of a buffer's rows from Python, a bounded number at a time."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbuf import _display, _xla
from jaxbuf._batch import Batch, Index
from jaxbuf._runtime.core import Core
from jaxbuf._runtime.programs import Programs
from jaxbuf._state import State, StateArrays
from jaxbuf._step import checks
from jaxbuf._step.choice import check_leaves, chosen
from jaxbuf._step.spec import Spec, is_key

_PIECE_BYTES = 1 << 23
"""The allocator returns larger pieces to the system, so each would cause new page faults."""
_PIECE_ROWS = 1 << 16

WithState = Callable[[Callable[[State], Any]], Any]
"""Calls a function with the buffer's present state, which stays usable until that returns."""


def piece_rows(row_bytes: int, total: int, max_rows: int | None = None) -> int:
    """Returns how many of `total` rows to take at a time: `max_rows` at most, or about 8 MiB.

    All pieces have this size. It is a power of two if the rows are few, so few programs compile.
    """
    if max_rows is None:
        max_rows = max(1, min(_PIECE_BYTES // (row_bytes or 1), _PIECE_ROWS))
    return min(max_rows, 1 << max(total - 1, 255).bit_length())


def unpack_untraced(name: str, core: Core, state: State) -> tuple[Programs, StateArrays]:
    """Unpacks a state for the method called `name`, which needs one buffer's concrete arrays."""
    programs, arrays = core.unpack(state)
    if isinstance(arrays.ring.cursor, jax.core.Tracer) or _xla.tracing():
        raise TypeError(
            f"{name} goes through the buffer from Python, so call it outside jit. Inside, use "
            "index(..., rows=True) with read or update and view=Steps()."
        )
    if arrays.ring.cursor.shape != (core.streams,):
        raise ValueError(
            f"This state holds one buffer per device, as a state from shard_map does, but {name} "
            "iterates over a single buffer. With n devices, select buffer i with "
            "jax.tree.map(lambda x: np.split(np.asarray(x), n)[i], state). Or pass sharding= to "
            "the Buffer."
        )
    return programs, arrays


def rows(
    core: Core,
    with_state: WithState,
    stream: int | None,
    max_rows: int | None,
    leaves: Any,
    progress: bool,
) -> Iterator[Batch]:
    """Checks the arguments, and returns an iterator over the rows that are stored now."""
    if stream is not None:
        stream = checks.integer("stream", stream, 0, core.streams - 1)
    if max_rows is not None:
        max_rows = checks.integer("max_rows", max_rows)
    choice = check_leaves(leaves)

    def extents(state: State) -> tuple[Spec, dict[int, range]]:
        """Returns the spec, and the range of row numbers that each wanted stream holds now.

        A row's number is `lap * core.rows + slot`, so it stays the same when more rows are added.
        """
        programs, arrays = unpack_untraced("iter_rows", core, state)
        found: dict[int, range] = {}
        for shard, local in sorted(core.mesh.local_shards(arrays).items()):
            counters = jax.device_get([local.ring.lap, local.ring.cursor, local.ring.size])
            lap, cursor, size = (x.astype(np.int64) for x in counters)
            # Laps wrap at 2^32, so adding that names the same rows and keeps the numbers positive.
            ends: Any = (lap + 2**32) * core.rows + cursor
            spans = map(range, (ends - size).tolist(), ends.tolist())
            found |= dict(enumerate(spans, shard * len(ends)))
        return programs.spec, {s: x for s, x in found.items() if stream in (None, s)}

    spec, spans = with_state(extents)
    longest = max(map(len, spans.values()), default=0)
    row_bytes = sum(spec.leaves[i].nbytes for i in chosen(spec, choice))
    size = piece_rows(row_bytes, longest, max_rows)

    def read(stream: int, wanted: range, state: State) -> Batch:
        """Reads the `wanted` rows of a stream to the host, padded with masked rows to `size`."""
        programs, arrays = core.unpack(state)
        local = core.mesh.local_shards(arrays)[stream // programs.engine.geometry.streams]
        lap, slot = np.divmod(
            np.arange(wanted.start, wanted.start + size, dtype=np.uint64), np.uint64(core.rows)
        )
        streams = np.where(np.arange(size) < len(wanted), stream, -1).astype(np.int32)
        index: Any = (streams, slot.astype(np.int32), lap.astype(np.uint32))
        return jax.tree.map(_on_host, programs.shard_rows(local, Index(*index), choice))

    def pieces() -> Iterator[Batch]:
        total = sum(map(len, spans.values()))
        with _display.progress("Reading", "rows", total=total, disable=not progress) as bar:
            for stream, span in spans.items():
                for begin in range(0, len(span), size):
                    wanted = span[begin : begin + size]
                    batch = with_state(functools.partial(read, stream, wanted))
                    bar.update(len(wanted))
                    # A `ReplayBuffer` may have lost rows since the iteration began: its oldest to
                    # new steps, or even its newest to a restore.
                    stored = np.flatnonzero(batch.mask)
                    if len(stored):
                        yield _part(batch, stored[0], stored[-1] + 1)

    return pieces()


def _on_host(array: Any) -> Any:
    return array if is_key(array.dtype) else jax.device_get(array)  # NumPy has no dtype for keys.


def _part(batch: Batch, begin: int, end: int) -> Batch:
    return _xla.part(batch, slice(begin, end))


def episodes(pieces: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """Cuts and joins pieces of rows, from rings of `rows` rows, into one batch for each episode."""

    def joined(parts: list[Batch]) -> Batch:
        def join(*arrays: Any) -> Any:
            return (jnp if is_key(arrays[0].dtype) else np).concatenate(arrays)

        return jax.tree.map(join, *parts)  # It copies, so an episode keeps no piece alive.

    parts: list[Batch] = []
    following = None  # The stream and position of the row that would continue the previous piece.
    for piece in pieces:
        stream, slot, lap = (x.tolist() for x in jax.tree.leaves(_part(piece, 0, 1).index))
        position = (lap[0] * rows + slot[0]) % (rows << 32)
        new_episode = np.array(piece.first)
        new_episode[0] |= (stream, position) != following
        following = (stream, (position + len(new_episode)) % (rows << 32))
        bounds = [0, *(np.flatnonzero(new_episode[1:]) + 1), len(new_episode)]
        for begin, end in itertools.pairwise(bounds):
            if new_episode[begin] and parts:
                yield joined(parts)
                parts = []
            parts.append(_part(piece, begin, end))
    if parts:
        yield joined(parts)
