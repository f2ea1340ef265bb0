"""Some leaves of every row of a ring, on the device."""

import concurrent.futures
import functools
from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _records, _xla
from jaxbuf._records import Piece, Record, Source
from jaxbuf._ring import Geometry, Rows
from jaxbuf._spec import Leaves, Spec

_SMALL_LEAF_BYTES = 256
_READERS = 2

Columns = tuple[Array, ...]


class Table:
    """Holds the leaves in *columns*: `[rows, words]` arrays.

    Small leaves with one word size share a column, so that they take one write, one gather and
    few cache lines. A large leaf has its own, which spares copying it to pack and unpack.
    Each column ends in `spare` rows that stay zero.
    """

    def __init__(
        self, geometry: Geometry, spec: Spec, leaves: Iterable[int], spare: int = 0
    ) -> None:
        self.geometry, self.spec, self._rows = geometry, spec, geometry.capacity + spare
        groups: dict[object, list[int]] = {}
        for i in leaves:
            small = spec.leaves[i].nbytes <= _SMALL_LEAF_BYTES
            groups.setdefault(spec.leaves[i].word.str if small else i, []).append(i)
        records = [Record(spec, tuple(group)) for group in groups.values()]
        self.records = [record for record in records if record.nbytes]
        self._words = [spec.leaves[record.leaves[0]].word for record in self.records]

    def _shapes(self) -> list[tuple[tuple[int, int], np.dtype]]:
        pairs = zip(self.records, self._words, strict=True)
        return [((self._rows, record.nbytes // word.itemsize), word) for record, word in pairs]

    def empty(self) -> Columns:
        return tuple(jnp.zeros(*shape) for shape in self._shapes())

    def holding(self, leaves: Iterable[int]) -> list[int]:
        """The columns with any of these leaves."""
        wanted = set(leaves)
        return [c for c, record in enumerate(self.records) if not wanted.isdisjoint(record.leaves)]

    def write(self, columns: Columns, rows: Rows, leaves: Leaves) -> Columns:
        """Replaces whole rows."""
        address = self.geometry.address(rows.stream, rows.slot).reshape(-1)
        return tuple(
            _xla.put(column, address, jnp.concatenate([leaves[i] for i in x.leaves], 1), rows.mask)
            for column, x in zip(columns, self.records, strict=True)
        )

    def overwrite(self, columns: Columns, rows: Rows, leaves: Leaves) -> Columns:
        """Replaces some leaves."""
        address, updated = self.geometry.address(rows.stream, rows.slot), list(columns)
        for i, words in leaves.items():
            for c in self.holding([i]) if words.size else ():
                updated[c] = _xla.put(updated[c], address, words, rows.mask, column=self._at(c, i))
        return tuple(updated)

    def gather(self, columns: Columns, rows: Rows, leaves: Iterable[int]) -> dict[int, Array]:
        """The rows of the columns that hold `leaves`, with zeros where they are masked."""
        address = self.geometry.address(rows.stream, rows.slot)
        runs = address.shape[-1] > 1  # The CPU prefetches those itself.
        taken = {
            c: _xla.take(columns[c], address if runs else _xla.prefetch(columns[c], address))
            for c in self.holding(leaves)
        }
        mask = rows.mask
        return taken if mask is None else {c: _xla.where_rows(mask, x) for c, x in taken.items()}

    def unpack(self, gathered: dict[int, Array], leaves: Iterable[int]) -> dict[int, Array]:
        """Those of `leaves` that are in the gathered columns and are not empty."""
        return {
            i: gathered[c][..., self._at(c, i) : self._at(c, i) + self.spec.leaves[i].words]
            for i in leaves
            for c in self.holding([i])
        }

    def _at(self, column: int, leaf: int) -> int:
        return self.records[column].offset(leaf) // self._words[column].itemsize

    def export(self, columns: Sequence[np.ndarray], span: "Span") -> list[Piece]:
        """On the host: the rows of `span`, one column and one stretch of time per piece."""

        def rows(column: np.ndarray, first: np.ndarray, count: np.ndarray) -> np.ndarray:
            address = self._addresses(span, *expand(first, count))
            return np.take(column, address, axis=0, mode="clip").view(np.uint8)

        return [
            Piece(
                record,
                _records.segments(
                    stream=np.arange(len(count)),
                    first=first,
                    count=count,
                    row=count.cumsum() - count,
                ),
                functools.partial(rows, column, first, count),
            )
            for column, record in zip(columns, self.records, strict=True)
            for first, count in span.stretches(record.nbytes)
        ]

    def load(self, source: Source, span: "Span") -> tuple[np.ndarray, ...]:
        """On the host: columns that hold the rows of `span`."""
        columns = tuple(np.zeros(*shape) for shape in self._shapes())

        def fill(column: np.ndarray, record: Record, stretch: tuple[np.ndarray, ...]) -> None:
            stream, row = expand(*stretch)
            parts = source.read(record.leaves, stream, row)
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
            column.view(np.uint8)[self._addresses(span, stream, row)] = joined

        with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
            for column, record in zip(columns, self.records, strict=True):
                fill_column = functools.partial(fill, column, record)
                list(pool.map(fill_column, span.stretches(record.nbytes)))
        return columns

    def _addresses(self, span: "Span", stream: np.ndarray, row: np.ndarray) -> np.ndarray:
        slot = (span.cursor[stream] - (span.size[stream] - row)) % self.geometry.rows
        return self.geometry.address(stream, slot)  # type: ignore[arg-type, return-value]


class Span:
    """On the host: the newest `count` of each stream's `size` rows, which end at `cursor`."""

    def __init__(self, cursor: Array, size: Array, count: Array | np.ndarray) -> None:
        self.cursor, self.size, self.count = (
            np.asarray(x, np.int64) for x in (cursor, size, count)
        )

    def stretches(self, row_bytes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each stream's first row and row count, for about one file's worth at a time."""
        # Addresses take 8 bytes a row, several times over, and are to stay small too.
        step = max(1, _records.FILE_BYTES // (max(row_bytes, 64) * len(self.size)))
        for begin in range(0, int(self.count.max()), step):
            yield self.size - self.count + begin, np.clip(self.count - begin, 0, step)


def expand(first: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stream and number of each of `count[stream]` rows from `first[stream]` on."""
    stream = np.repeat(np.arange(len(count)), count)
    return stream, np.arange(len(stream)) + (first - (count.cumsum() - count))[stream]
