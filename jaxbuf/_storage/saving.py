"""Moves the rows of a table on the device into and out of a checkpoint's files."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._arrays.table import Column, Table
from jaxbuf._files import exchange, npy
from jaxbuf._files.compressing import Compressor
from jaxbuf._files.encodings import FileContents, Raw
from jaxbuf._files.exchange import PendingFile, SavedSteps
from jaxbuf._step.row_format import RowFormat

_READERS = 2
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class _Stretch:
    """For each stream, `count` rows from its row number `first` on."""

    first: np.ndarray
    count: np.ndarray

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the stream and the number of each row."""
        stream = np.repeat(np.arange(len(self.count)), self.count)
        return stream, np.arange(len(stream)) + (self.first - self._rows_before())[stream]

    def segments(self) -> np.ndarray:
        """Returns the segments of a file that holds just these rows."""
        stream = np.arange(len(self.count))
        row = self._rows_before()
        return exchange.segments(stream=stream, first=self.first, count=self.count, row=row)

    def _rows_before(self) -> np.ndarray:
        return self.count.cumsum() - self.count


class NewestRows:
    """The newest `count` of each stream's `size` rows, which end at `cursor`."""

    def __init__(self, cursor: Any, size: Any, count: Any) -> None:
        self._cursor, self._size, self._count = np.array([cursor, size, count], np.int64)

    def stretches(self, row_bytes: int) -> Iterator[_Stretch]:
        """Yields about one file's worth of rows at a time."""
        # Addresses take 8 bytes a row, several times over, and are to stay small too.
        step = max(1, npy.FILE_BYTES // (max(row_bytes, 64) * len(self._size)))
        for begin in range(0, int(self._count.max()), step):
            first = self._size - self._count + begin
            yield _Stretch(first, np.clip(self._count - begin, 0, step))

    def addresses(self, table: Table, stream: np.ndarray, row: np.ndarray) -> np.ndarray:
        """Returns where some rows are in `table`. `row` is 0 for a stream's oldest stored row."""
        slot = (self._cursor[stream] - (self._size[stream] - row)) % table.geometry.rows
        return table.geometry.address(stream, slot)  # type: ignore[arg-type, return-value]


def export_rows(
    table: Table,
    arrays: Sequence[np.ndarray],
    newest: NewestRows,
    compressed: Collection[RowFormat] = (),
) -> list[PendingFile]:
    """Returns one pending file for each column and stretch of time.

    The files of the columns whose format is in `compressed` are compressed, and the others raw.
    """

    def contents(column: Column, array: np.ndarray, stretch: _Stretch) -> FileContents:
        address = newest.addresses(table, *stretch.rows())
        taken = np.take(column.matrix(array), address, axis=0, mode="clip")
        rows = taken.view(np.uint8)[:, column.record_bytes()]
        if column.record in compressed:
            return Compressor(column.record.nbytes, table.spec.nbytes).compress(rows)
        return Raw().contents(column.record.dtype(), rows)

    files = []
    for column, array in zip(table.columns, arrays, strict=True):
        for stretch in newest.stretches(column.record.nbytes):
            later = functools.partial(contents, column, array, stretch)
            files.append(PendingFile(column.record, stretch.segments(), later))
    return files


def load_rows(
    table: Table, source: SavedSteps, newest: NewestRows, lent: bool = False
) -> tuple[np.ndarray, ...]:
    """Reads the table's columns from a checkpoint, as NumPy arrays.

    With `lent` they are aligned, so that JAX on a CPU uses their memory without copying it. The
    first write to the buffer then makes the copy.
    """
    zeros: Any = _aligned_zeros if lent else np.zeros
    arrays = tuple(zeros(column.shape, column.word) for column in table.columns)

    def fill(column: Column, array: np.ndarray, stretch: _Stretch) -> None:
        stream, row = stretch.rows()
        leaves = column.record.leaves
        found = zip(leaves, source.read(leaves, stream, row), strict=True)
        words = [data.view(table.spec.leaves[i].word) for i, data in found]
        joined = np.hstack(words) if len(words) > 1 else words[0]
        column.matrix(array)[newest.addresses(table, stream, row)] = joined

    with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
        for column, array in zip(table.columns, arrays, strict=True):
            stretches = newest.stretches(column.record.nbytes)
            list(_interrupts.checking(pool.map(functools.partial(fill, column, array), stretches)))
    return arrays


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns zeros whose memory begins at a multiple of `_ALIGNMENT` bytes."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    begin = -memory.ctypes.data % _ALIGNMENT
    return memory[begin : begin + size].view(dtype).reshape(shape)
