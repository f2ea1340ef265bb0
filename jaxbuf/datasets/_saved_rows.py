"""A checkpoint's streams as timelines, whose flags, priorities and steps are read in parts."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbuf._checkpoint import structure
from jaxbuf._checkpoint.reading import Checkpoint, ShardSteps
from jaxbuf._step.spec import is_key
from jaxbuf._timeline.ring import FIRST, LAST, TERMINATED, TRUNCATED

_TILE_ROWS = 1 << 18
_MAPPED_BYTES = 1 << 23
_BYTES_PER_TOUCH = 1 << 16
"""What the operating system maps around a page that is read."""


def closing(flags: np.ndarray) -> np.ndarray:
    """Returns which rows are closing rows."""
    return flags & (TERMINATED | TRUNCATED | LAST) == LAST


class SavedRows:
    """Reads a checkpoint's rows, after checking every file.

    Streams are numbered over all shards, and a stream's rows are numbered from its oldest.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        for file in checkpoint.files():
            checkpoint.contents(file)
        self._checkpoint = checkpoint
        shards = range(checkpoint.shards)
        self.sizes = [n for x in shards for n in checkpoint.arrays(x)["streams"]["size"].tolist()]
        self._leaves = [structure.like(x) for x in checkpoint.manifest["leaves"]]
        self._steps = ShardSteps(checkpoint, range(len(self.sizes)), range(len(self._leaves)))
        self._prioritized = checkpoint.sampler._prioritized()
        self.max_priority: float | None = None
        if self._prioritized is not None:
            values = (checkpoint.listing(shard)["values"] for shard in shards)
            self.max_priority = self._prioritized._saved_maximum(values)
        self._mapped: dict[int, dict[str, np.ndarray]] = {}
        self._touched = 0

    def _values(self, name: str, stream: int, begin: int, end: int) -> np.ndarray:
        """Returns a copy of the rows `begin:end` of a stream, from the per-row array `name`."""
        # Pages that were read count as the process's memory until their file is unmapped.
        if self._touched > _MAPPED_BYTES:
            self._mapped = {}
            self._touched = 0
        shard, within = divmod(stream, self._checkpoint.shard_streams)
        if shard not in self._mapped:
            self._mapped[shard] = self._checkpoint.arrays(shard)
        values = self._mapped[shard][name][within, begin:end].copy()
        self._touched += values.nbytes + _BYTES_PER_TOUCH
        return values

    def flags(self, stream: int, begin: int, end: int) -> np.ndarray:
        return self._values("flags", stream, begin, end)

    def tiles(
        self, stream: int, begin: int, end: int, backward: bool = False
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields some rows' flags in growing parts, each with the number of its first row."""
        most = 1024
        while begin < end:
            low = max(begin, end - most) if backward else begin
            high = min(low + most, end)
            yield low, self.flags(stream, low, high)
            begin, end = (begin, low) if backward else (high, end)
            most = min(2 * most, _TILE_ROWS)

    def first(self, stream: int, begin: int, end: int, backward: bool = False) -> int | None:
        """Returns the earliest of some rows that begins an episode, or the latest if `backward`."""
        for low, flags in self.tiles(stream, begin, end, backward):
            found = np.flatnonzero(flags & FIRST)
            if len(found):
                return low + int(found[-1 if backward else 0])
        return None

    def priorities(self, stream: int, begin: int, end: int) -> np.ndarray:
        """Returns some rows' priorities. A row that has none gets the highest saved priority."""
        assert self._prioritized is not None and self.max_priority is not None
        return self._prioritized._saved_priorities(
            lambda name: self._values(name, stream, begin, end), self.max_priority
        )

    def read(self, stream: np.ndarray, row: np.ndarray) -> list[Any]:
        """Returns a copy of each leaf at the `[N]` given streams and rows."""
        raw = (self._steps.read([i], stream, row)[0] for i in range(len(self._leaves)))
        return [_typed(np.array(x), leaf) for x, leaf in zip(raw, self._leaves, strict=True)]

    def zeros(self) -> list[Any]:
        """Returns the leaves of one row of zeros."""
        return [_typed(np.zeros((1, x.size * x.dtype.itemsize), np.uint8), x) for x in self._leaves]


def _typed(raw: np.ndarray, leaf: jax.ShapeDtypeStruct) -> Any:
    """Converts `[N, bytes]` to `[N, *shape]` values."""
    if is_key(leaf.dtype):
        data = raw.view(np.uint32).reshape(len(raw), *leaf.shape, leaf.dtype.itemsize // 4)
        return jax.random.wrap_key_data(jax.device_put(data), dtype=leaf.dtype)
    return raw.view(leaf.dtype).reshape(len(raw), *leaf.shape)
