"""One state's chunks on the host: which body each part has, and when a chunk can go."""

import collections
import ctypes
import threading
from typing import Any

import numpy as np

from jaxbuf._offload.host.chunk import Body, Chunk, InMemory, Unmapped, file_of, size_of
from jaxbuf._offload.host.compressed import CompressedGroup
from jaxbuf._offload.host.groups import DeadPart, LeafGroup
from jaxbuf._offload.host.history import History
from jaxbuf._offload.host.raw import RawGroup
from jaxbuf._offload.host.run_folder import RunFolder
from jaxbuf._offload.host.table import BlockTable, ChunkSlots
from jaxbuf._offload.host.writer import ChunkWriter
from jaxbuf._offload.native import library
from jaxbuf._offload.native.access import NativeStore
from jaxbuf._offload.native.structs import StoreStruct
from jaxbuf._offload.plan import COMPRESSED, RAW, WRITABLE, ChunkPlan

_KINDS = (RAW, COMPRESSED, WRITABLE)
"""In the order of their numbers in `jaxbuf.h`."""

not_fully_mapped: set["ChunkStore"] = set()
"""The stores that may have a file which is still to be mapped, which a read may find damaged."""


class ChunkStore:
    """Holds the chunks of one state. Without a `folder`, it writes no file.

    The modules `receiving`, `reading`, `updating`, `saving` and `restoring` work on it. They hold
    its `lock` whenever they use an attribute, or call a method that does not take the lock itself.
    """

    def __init__(self, name: int, plan: ChunkPlan, folder: RunFolder | None) -> None:
        self.plan = plan
        self.folder = folder
        self.has_files = folder is not None or plan.in_place
        """Whether it reads files: its own, or those of a checkpoint that was opened in place."""
        self.history = History()
        self.chunks: dict[int, Chunk] = {}
        """The chunks that have live blocks or are being filled, by their number."""
        self._struct = self._new_struct(name)
        self.table = BlockTable(plan, self._struct)
        self._slots = ChunkSlots(self.chunks, self._struct)
        loaded = library.get()
        self.native = NativeStore(loaded, self._struct) if loaded else None
        lock: Any = self.native or threading.RLock()
        self.lock = threading.Condition(lock)
        has_writer = folder is not None or COMPRESSED in plan.kinds
        self.groups: list[LeafGroup] = [
            (CompressedGroup if kind == COMPRESSED else RawGroup)(plan, group, has_writer)
            for group, kind in enumerate(plan.kinds)
        ]
        self.writer = ChunkWriter(self) if has_writer else None
        self.maps_at_once = False
        """Whether files are mapped as soon as they are written. The first read turns it on."""
        self.dropped_pins: collections.deque[Chunk] = collections.deque()
        """Chunks whose pin was given up where the lock could not be taken."""
        self._chunks_made = 0
        self._chunks_freed = 0
        if folder is not None:
            not_fully_mapped.add(self)

    def _new_struct(self, name: int) -> StoreStruct:
        plan = self.plan
        groups = zip(plan.records, plan.kinds, strict=True)
        self._group_structs = np.array([(x.nbytes, _KINDS.index(y)) for x, y in groups], np.int64)
        return StoreStruct(
            name=name,
            streams=plan.streams,
            cells=plan.cells,
            block_rows=plan.block_rows,
            device_rows=plan.device_rows,
            chunk_blocks=plan.chunk_blocks,
            has_files=self.has_files,
            group_count=len(plan.records),
            groups=self._group_structs.ctypes.data,
            history=ctypes.addressof(self.history),
            filling=-1,
        )

    @property
    def filling(self) -> Chunk | None:
        """The chunk that takes the next block."""
        return self.chunks.get(self._struct.filling)

    @filling.setter
    def filling(self, chunk: Chunk | None) -> None:
        self._struct.filling = -1 if chunk is None else chunk.number

    def new_chunk(self, bodies: list[Body]) -> Chunk:
        chunk = Chunk(self._slots.new_number(), self.plan.chunk_blocks, len(bodies))
        for group, body in enumerate(bodies):
            self._set_body(chunk, group, body)
        self.chunks[chunk.number] = chunk
        self._slots.add(chunk)
        self._chunks_made += 1
        return chunk

    def swap(self, chunk: Chunk, group: int, body: Body) -> None:
        """Gives a part a new body with the same rows. No other code replaces a body."""
        old = chunk.bodies[group]
        self._set_body(chunk, group, body)
        if not chunk.pins:  # Otherwise a save may be reading the old memory.
            self.groups[group].recycle(old)

    def _set_body(self, chunk: Chunk, group: int, body: Body) -> None:
        updates_file = self.folder is not None and self.plan.kinds[group] == WRITABLE
        chunk.set_body(group, body, updates_file)

    def readable(self, chunk: Chunk, group: int) -> Body:
        """Returns a part's body, after mapping its file if that is still to do."""
        body = chunk.bodies[group]
        if isinstance(body, Unmapped):
            self.swap(chunk, group, self.groups[group].map(body.file))
        return chunk.bodies[group]

    def map_all(self) -> None:
        """Maps every file, now and from now on, so that the native library can read them all."""
        if self.maps_at_once:
            return
        self.maps_at_once = True
        all_mapped = True
        for chunk in self.chunks.values():
            for group in range(len(self.groups)):
                try:
                    self.readable(chunk, group)
                except OSError:  # The read that needs the file will say why.
                    all_mapped = False
        if all_mapped:
            not_fully_mapped.discard(self)

    def unsealed_group(self, chunk: Chunk) -> int | None:
        """Returns the first group whose part of a full chunk is not in its lasting form yet."""
        for group, body in chunk.bodies.items():
            moves = self.folder is not None or self.plan.kinds[group] == COMPRESSED
            if moves and isinstance(body, InMemory):
                return group
        return None

    def retire(self, chunk: Chunk) -> None:
        """Takes out a chunk that has no live block. It is freed once its last pin has gone."""
        del self.chunks[chunk.number]
        self._slots.remove(chunk)
        if self.writer:
            self.writer.cancel(chunk)
        self.free_if_unused(chunk)

    def free_if_unused(self, chunk: Chunk) -> None:
        if chunk.pins or chunk.number in self.chunks:
            return
        for group, body in chunk.bodies.items():
            self.groups[group].recycle(body)
            if self.writer and self.folder and file_of(body):
                self.writer.discard(group, DeadPart(body, reusable=not chunk.shared))
        chunk.bodies = {}
        self._chunks_freed += 1

    def settle_dropped_pins(self) -> None:
        with self.lock:
            while self.dropped_pins:
                chunk = self.dropped_pins.popleft()
                chunk.pins -= 1
                self.free_if_unused(chunk)
            if self.is_freed and self.folder:
                self.folder.remove()

    @property
    def is_freed(self) -> bool:
        """Whether it is closed, and no save holds a chunk any more."""
        return self.history.closed and self._chunks_freed == self._chunks_made

    def stored_bytes(self) -> int:
        with self.lock:
            used = (chunk for chunk in self.chunks.values() if chunk.filled)
            return sum(size_of(body) for chunk in used for body in chunk.bodies.values())

    def drain(self) -> None:
        """Waits until every full chunk is sealed and every dead one deleted, or the disk fails."""
        with self.lock:
            if self.writer:
                self.writer.drain()

    def close(self) -> None:
        """Frees every chunk. Those that a running save needs are freed when that save ends."""
        with self.lock:
            self.history.closed = True
            not_fully_mapped.discard(self)
            if self.native:
                self.native.close()
            self.filling = None
            self.table.close()
            if self.writer:
                self.writer.stop()
            for chunk in list(self.chunks.values()):
                self.retire(chunk)
            for group in self.groups:
                group.free_spare_memory()
            self.settle_dropped_pins()
