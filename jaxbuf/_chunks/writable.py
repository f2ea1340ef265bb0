"""Stores leaves that `update` can still write after they have left the device."""

import os
import pathlib
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbuf._chunks import mapping
from jaxbuf._chunks.chunk import ChunkPart, LeafGroup
from jaxbuf._chunks.raw import RawPart
from jaxbuf._files.npy import Saver


class RowWrite(NamedTuple):
    """New `[N, bytes]` values for one leaf, at `offset` in the part's N rows from `row` on."""

    row: int
    offset: int
    values: np.ndarray


class _OldRows:
    """The rows that were overwritten since a save began, as they were then."""

    def __init__(self) -> None:
        self.rows: dict[int, np.ndarray] = {}


class WritableGroup(LeafGroup):
    def new_part(self) -> ChunkPart:
        return WritablePart(self)


class WritablePart(RawPart):
    """Its file changes in place, so a checkpoint gets a copy, never a link."""

    def __init__(self, group: LeafGroup) -> None:
        super().__init__(group)
        self._changing = threading.RLock()
        """It keeps updates out while the writer copies the memory into the file."""
        self._saves: weakref.WeakSet[_OldRows] = weakref.WeakSet()

    def write(self, path: pathlib.Path | None, old: ChunkPart | None, keep_open: bool) -> None:
        with self._changing:
            super().write(path, old, keep_open)

    def update(self, writes: Sequence[RowWrite], own_file: bool) -> bool:
        """Writes some rows. The part must be open, and another thread may hold the store's lock.

        It returns False if its file cannot be written, or is not its own: `unseal` must follow.
        """
        with self._changing:
            contents = self.contents()
            assert contents is not None
            rows = contents.reshape(-1, self.group.record.nbytes)
            for save in self._saves:
                touched = {x.row + i for x in writes for i in range(len(x.values))}
                save.rows |= {i: rows[i].copy() for i in touched - save.rows.keys()}
            if self.file is not None:
                return own_file and self._write_through(rows, writes)
            _apply(rows, writes)
            return True

    def unseal(self, writes: Sequence[RowWrite], own_file: bool) -> object:
        """Takes the open part back into memory, and finishes there an `update` that failed.

        It returns an object to hold until no reader can be using the old contents.
        """
        with self._changing:
            contents = self.contents()
            assert contents is not None
            memory = contents.copy() if self.memory is None else self.memory
            _apply(memory.reshape(-1, self.group.record.nbytes), writes)
            if own_file:
                self.delete()
            self.memory, self.file, self._mapped = memory, None, None
            return contents

    def _write_through(self, rows: np.ndarray, writes: Sequence[RowWrite]) -> bool:
        # Writing through the map would kill the process if a copy-on-write filesystem were full.
        assert self.file is not None
        begin = self.file.nbytes - rows.nbytes
        try:
            with open(self.file.path, "r+b", buffering=0) as file:
                for row, offset, values in writes:
                    if values.shape[1] < rows.shape[1]:  # Whole rows take one call.
                        whole = rows[row : row + len(values)].copy()
                        _apply(whole, [RowWrite(0, offset, values)])
                        values = whole
                    if self.memory is not None:
                        _apply(rows, [RowWrite(row, 0, values)])
                    at = begin + row * rows.shape[1]
                    if os.pwrite(file.fileno(), values.data, at) != values.nbytes:
                        return False
        except OSError:
            return False
        return True

    def saver(self, blocks: int) -> Saver:
        with self._changing:
            self._saves.add(old := _OldRows())

        def save() -> np.ndarray:
            with self._changing:
                rows = self._view()[:blocks].reshape(-1, self.group.record.nbytes)
            if self.memory is None:
                mapping.request_all(rows)
            rows = rows.copy()
            with self._changing:  # A row that changed during the copy was noted first.
                self._saves.discard(old)
            for number, row in old.rows.items():
                rows[number : number + 1] = row
            return rows

        return save


def _apply(rows: np.ndarray, writes: Sequence[RowWrite]) -> None:
    for row, offset, values in writes:
        rows[row : row + len(values), offset : offset + values.shape[1]] = values
