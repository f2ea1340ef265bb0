"""Stores some of a step's leaves on the device, for every row of a ring."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._step.row_format import RowFormat
from jaxbuf._step.spec import Leaves, Spec

_SMALL_LEAF_BYTES = 256
_SMALL_ROW_BYTES = 512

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
        records = [RowFormat(spec, tuple(group)) for group in groups.values()]
        self.records = [record for record in records if record.nbytes]
        self._words = [spec.leaves[record.leaves[0]].word for record in self.records]

    def shapes(self) -> list[tuple[tuple[int, int], np.dtype]]:
        pairs = zip(self.records, self._words, strict=True)
        return [((self._rows, record.nbytes // word.itemsize), word) for record, word in pairs]

    def empty(self) -> Columns:
        return tuple(jnp.zeros(*shape) for shape in self.shapes())

    def holding(self, leaves: Iterable[int]) -> list[int]:
        """Returns the numbers of the columns that hold any of `leaves`."""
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
        """Replaces only the given leaves in some rows."""
        address, updated = self.geometry.address(rows.stream, rows.slot), list(columns)
        for i, words in leaves.items():
            for c in self.holding([i]) if words.size else ():
                offset = self.offset(c, i)
                updated[c] = _xla.put(updated[c], address, words, rows.mask, column=offset)
        return tuple(updated)

    @property
    def prefers_runs(self) -> bool:
        """Whether it gathers unbroken runs of rows faster than it gathers any rows."""
        short = all(record.nbytes <= _SMALL_ROW_BYTES for record in self.records)
        small = all(rows * words < 2**31 for (rows, words), _ in self.shapes())
        return short and small and not self.geometry.time_major

    def gather(
        self, columns: Columns, rows: Rows, leaves: Iterable[int], unbroken: bool = False
    ) -> dict[int, Array]:
        """Returns `rows` of each column that holds any of `leaves`, with zeros for masked rows.

        `unbroken` promises `[N, L]` rows whose slots count up from each first one.
        """
        address = self.geometry.address(rows.stream, rows.slot)
        runs = address.shape[-1] > 1  # The CPU prefetches those itself.

        def take(column: Array) -> Array:
            if unbroken:
                return _xla.take_runs(column, address[:, 0], address.shape[1])
            return _xla.take(column, address if runs else _xla.prefetch(column, address))

        taken = {c: take(columns[c]) for c in self.holding(leaves)}
        mask = rows.mask
        return taken if mask is None else {c: _xla.where_rows(mask, x) for c, x in taken.items()}

    def unpack(self, gathered: dict[int, Array], leaves: Iterable[int]) -> dict[int, Array]:
        """Cuts the words of `leaves` out of the gathered columns. Empty leaves may be left out."""
        return {
            i: gathered[c][..., self.offset(c, i) : self.offset(c, i) + self.spec.leaves[i].words]
            for i in leaves
            for c in self.holding([i])
        }

    def offset(self, column: int, leaf: int) -> int:
        """Returns the word of a column at which a leaf begins."""
        return self.records[column].offset(leaf) // self._words[column].itemsize
