"""Stores some of a step's leaves on the device, for every row of a ring."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._step.row_format import RowFormat
from jaxbuf._step.spec import Leaves, Spec
from jaxbuf._xla import tiles

SMALL_LEAF_BYTES = 256
_SMALL_ROW_BYTES = 512
_MOST_WASTE_BYTES = 6


class Column:
    """Describes a `[rows, width]` matrix of words, in which some leaves lie side by side.

    The array itself is in the state. On a TPU it is `tiled`, which means cut into lines as
    `_xla/tiles.py` describes.
    """

    def __init__(self, spec: Spec, leaves: Sequence[int], rows: int) -> None:
        self.record = RowFormat(spec, tuple(leaves))
        self.rows = rows
        self.tiled = _xla.tiled()
        self._leaves = {i: spec.leaves[i] for i in leaves}
        self.word = max((x.word for x in self._leaves.values()), key=lambda x: x.itemsize)
        *begins, self.width = np.cumsum([0, *(x.words for x in self._leaves.values())]).tolist()
        self._begin = dict(zip(leaves, begins, strict=True))
        self.shape = tiles.shape_of(rows, self.width) if self.tiled else (rows, self.width)

    def take(self, array: Array, address: Array, unbroken: bool = False) -> Array:
        """Returns the rows at `address`. `unbroken` is as for `Table.gather`."""
        if self.tiled:
            return tiles.take_rows(array, address, self.width)
        if unbroken:
            return _xla.take_runs(array, address[:, 0], address.shape[1])
        runs = address.shape[-1] > 1  # The CPU prefetches consecutive rows by itself.
        return _xla.take(array, address if runs else _xla.prefetch(array, address))

    def put(self, array: Array, address: Array, leaves: Leaves, mask: Array | None) -> Array:
        """Writes the `[N, words]` of some leaves that are neighbours in the column."""
        words = jnp.concatenate([x.astype(self.word) for x in leaves.values()], 1)
        begin = self._begin[next(iter(leaves))]
        if self.tiled:
            return tiles.put_rows(array, address, words, mask, self.width, begin)
        return _xla.put(array, address.reshape(-1), words, mask, column=begin)

    def leaf(self, rows: Array, i: int) -> Array:
        """Returns one leaf's words from rows of the column."""
        leaf = self._leaves[i]
        begin = self._begin[i]
        return rows[..., begin : begin + leaf.words].astype(leaf.word)

    def matrix(self, array: Any) -> Any:
        """Returns the `[rows, width]` matrix that an array holds. For NumPy it is a view."""
        flat = array.reshape(-1)[: self.rows * self.width] if self.tiled else array
        return flat.reshape(self.rows, self.width)

    def record_bytes(self) -> Any:
        """Returns the subscript that selects the record's bytes from those of a row of the column.

        They differ only if `arrange` has widened some leaves.
        """
        if self.record.nbytes == self.width * self.word.itemsize:
            return slice(None)
        sizes = [x.word.itemsize for x in self._leaves.values() for _ in range(x.words)]
        return np.flatnonzero(np.arange(self.word.itemsize) < np.array(sizes)[:, None])


def arrange(spec: Spec, leaves: Iterable[int], widen: bool = False) -> list[tuple[int, ...]]:
    """Divides `leaves` among columns, and returns the leaves of each column.

    Small leaves with one word size share a column, so that they take one write, one gather and few
    cache lines. A large leaf has a column of its own, so it need not be packed with others. With
    `widen`, one or two one-byte leaves such as flags each take a 32-bit word instead of a column of
    their own, if that adds little to a row.
    """
    groups: dict[object, list[int]] = {}
    for i in leaves:
        small = spec.leaves[i].nbytes <= SMALL_LEAF_BYTES
        groups.setdefault(spec.leaves[i].word.name if small else i, []).append(i)
    sizes = {name: sum(spec.leaves[i].nbytes for i in group) for name, group in groups.items()}
    waste = 3 * sizes.get("uint8", 0)
    if widen and "uint32" in groups and waste <= min(sum(sizes.values()) // 32, _MOST_WASTE_BYTES):
        groups["uint32"] += groups.pop("uint8", ())
    return [tuple(x) for x in groups.values() if any(spec.leaves[i].nbytes for i in x)]


class Table:
    """Holds each group of leaves in a column, which ends in `spare` rows that stay zero."""

    def __init__(
        self, geometry: Geometry, spec: Spec, groups: Iterable[Any], spare: int = 0
    ) -> None:
        self.geometry = geometry
        self.spec = spec
        self.columns = [Column(spec, group, geometry.capacity + spare) for group in groups]
        self.holder = {i: c for c, x in enumerate(self.columns) for i in x.record.leaves}
        """The number of the column that holds each leaf."""

    def empty(self) -> tuple[Array, ...]:
        return tuple(jnp.zeros(x.shape, x.word) for x in self.columns)

    def matrices(self, arrays: Sequence[Any]) -> list[Any]:
        return [column.matrix(x) for column, x in zip(self.columns, arrays, strict=True)]

    def write(self, arrays: Sequence[Array], rows: Rows, leaves: Leaves) -> tuple[Array, ...]:
        """Replaces all the leaves that the table holds, at some rows."""
        address = self.geometry.address(rows.stream, rows.slot)
        return tuple(
            column.put(array, address, {i: leaves[i] for i in column.record.leaves}, rows.mask)
            for column, array in zip(self.columns, arrays, strict=True)
        )

    def overwrite(self, arrays: Sequence[Array], rows: Rows, leaves: Leaves) -> tuple[Array, ...]:
        """Replaces only the given leaves at some rows. Leaves that it does not hold are skipped."""
        address = self.geometry.address(rows.stream, rows.slot)
        updated = list(arrays)
        for i, words in leaves.items():
            c = self.holder.get(i)
            if c is not None and words.size:
                updated[c] = self.columns[c].put(updated[c], address, {i: words}, rows.mask)
        return tuple(updated)

    @property
    def prefers_runs(self) -> bool:
        """Whether it gathers unbroken runs of rows faster than it gathers any rows."""
        short = all(x.record.nbytes <= _SMALL_ROW_BYTES for x in self.columns)
        small = all(x.rows * x.width < 2**31 for x in self.columns)
        return short and small and not self.geometry.time_major

    def gather(
        self, arrays: Sequence[Array], rows: Rows, leaves: Iterable[int], unbroken: bool = False
    ) -> dict[int, Array]:
        """Returns the words of those `leaves` that it holds, with zeros where rows are masked.

        `unbroken` promises `[N, L]` rows whose slots count up from each first one.
        """
        address = self.geometry.address(rows.stream, rows.slot)
        held = {i: self.holder[i] for i in leaves if i in self.holder}
        taken = {c: self.columns[c].take(arrays[c], address, unbroken) for c in set(held.values())}
        if rows.mask is not None:
            taken = {c: _xla.where_rows(rows.mask, x) for c, x in taken.items()}
        return {i: self.columns[c].leaf(taken[c], i) for i, c in held.items()}
