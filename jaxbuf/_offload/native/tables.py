"""The Python side of `tables.c`. It keeps alive all the memory that C has an address of."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbuf._offload.native import library
from jaxbuf._offload.plan import ChunkPlan
from jaxbuf._offload.requests import LeafRead, WantedRows


class AddressTable:
    """The address of each block of one group of leaves, in the store called `name`.

    Its methods take blocks as `[3, N]` int64 arrays: their cells, their numbers, and their
    positions in their chunk.
    """

    def __init__(
        self, loaded: ctypes.CDLL, name: int, plan: ChunkPlan, group: int, has_files: bool
    ) -> None:
        self._library = loaded
        self._name = name
        self._group = group
        self._held: dict[int, np.ndarray | None] = {}
        """The array that C points into, for each chunk's number."""
        sizes = (plan.streams, plan.cells, plan.block_rows, plan.device_rows)
        if not loaded.jaxbuf_open(name, group, *sizes, plan.records[group].nbytes, has_files):
            raise MemoryError("There is no memory for the index of the chunks.")

    def point(self, chunk: int, blocks: np.ndarray, contents: np.ndarray | None) -> None:
        """Says that some blocks of a chunk lie in `contents`, or with None that C cannot read them.

        If the chunk had other contents before, `blocks` must be all of its live blocks.
        """
        self._set(blocks, None if contents is None else contents.ctypes.data)
        self._held[chunk] = contents

    def remove(self, cells: np.ndarray) -> None:
        """Says that the blocks in some cells are gone."""
        self._set(np.array([cells] * 3, np.int64), None)

    def release(self, chunk: int) -> None:
        """Lets go of a chunk, all of whose blocks were removed or pointed elsewhere."""
        self._held.pop(chunk, None)

    def close(self) -> None:
        self._library.jaxbuf_close(self._name, self._group)
        self._held.clear()

    def gather(
        self,
        reads: Sequence[LeafRead],
        wanted: WantedRows,
        columns: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
    ) -> bool:
        """Fills `outs` and returns True, or returns False if a block is missing."""
        return self._run(self._library.jaxbuf_gather, reads, wanted, columns, outs)

    def prefetch(self, reads: Sequence[LeafRead], wanted: WantedRows) -> None:
        """Brings the rows from the disk into memory."""
        self._run(self._library.jaxbuf_prefetch, reads, wanted, (), (), True)

    def _set(self, blocks: np.ndarray, base: int | None) -> None:
        self._library.jaxbuf_point(self._name, self._group, blocks.tobytes(), blocks.shape[1], base)

    def _run(
        self,
        function: Any,
        reads: Sequence[LeafRead],
        wanted: WantedRows,
        columns: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
        *more: int,
    ) -> bool:
        rows = wanted.rows.shape[1]
        call = library.describe(0, library.PYTHON, self._group, rows, len(columns), reads)
        handle = np.array(divmod(self._name, 2**32), np.uint32)
        counters = (np.ascontiguousarray(x, np.int32) for x in wanted)
        buffers = _Pointers([handle, *counters, *columns, *outs])
        return bool(function(call.tobytes(), buffers, *more))


class _Pointers:
    """An argument of a C function: the addresses of some arrays, which it keeps alive."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays
        self._as_parameter_ = (ctypes.c_void_p * len(arrays))(*[x.ctypes.data for x in arrays])
