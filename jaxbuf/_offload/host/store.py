"""One state's chunks on the host: which body each part has, and when a chunk can go."""

import collections
import contextlib
import threading

from jaxbuf._offload.host.chunk import Body, Chunk, InMemory, Unmapped, file_of, size_of
from jaxbuf._offload.host.compressed import CompressedGroup
from jaxbuf._offload.host.groups import DeadPart, LeafGroup
from jaxbuf._offload.host.history import History
from jaxbuf._offload.host.index import BlockIndex
from jaxbuf._offload.host.raw import RawGroup
from jaxbuf._offload.host.run_folder import RunFolder
from jaxbuf._offload.host.writer import ChunkWriter
from jaxbuf._offload.native import library
from jaxbuf._offload.native.tables import AddressTable
from jaxbuf._offload.plan import COMPRESSED, ChunkPlan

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
        self.lock = threading.Condition()
        self.history = History()
        has_writer = folder is not None or COMPRESSED in plan.kinds
        self.groups: list[LeafGroup] = [
            (CompressedGroup if kind == COMPRESSED else RawGroup)(plan, group, has_writer)
            for group, kind in enumerate(plan.kinds)
        ]
        self.writer = ChunkWriter(self) if has_writer else None
        self.index = BlockIndex(plan, _address_tables(name, plan, self.has_files))
        self.chunks: dict[int, Chunk] = {}
        """The chunks that have live blocks, by their number."""
        self.filling: Chunk | None = None
        """The chunk that takes the next block."""
        self.maps_at_once = False
        """Whether files are mapped as soon as they are written. The first read turns it on."""
        self.dropped_pins: collections.deque[Chunk] = collections.deque()
        """Chunks whose pin was given up where the lock could not be taken."""
        self._chunks_made = 0
        self._chunks_freed = 0
        if folder is not None:
            not_fully_mapped.add(self)

    def new_chunk(self, bodies: list[Body]) -> Chunk:
        chunk = Chunk(self._chunks_made, self.plan.chunk_blocks, bodies)
        self.chunks[chunk.number] = chunk
        self._chunks_made += 1
        return chunk

    def swap(self, chunk: Chunk, group: int, body: Body) -> None:
        """Gives a part a new body with the same rows. No other code replaces a body."""
        old = chunk.bodies[group]
        chunk.bodies[group] = body
        if chunk.number in self.chunks:
            self.index.repoint(chunk, group)
        if not chunk.pins:  # Otherwise a save may be reading the old memory.
            self.groups[group].recycle(old)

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
        for group, body in enumerate(chunk.bodies):
            moves = self.folder is not None or self.plan.kinds[group] == COMPRESSED
            if moves and isinstance(body, InMemory):
                return group
        return None

    def retire(self, chunk: Chunk) -> None:
        """Takes out a chunk that has no live block. It is freed once its last pin has gone."""
        del self.chunks[chunk.number]
        self.index.release(chunk)
        if self.writer:
            self.writer.cancel(chunk)
        self.free_if_unused(chunk)

    def free_if_unused(self, chunk: Chunk) -> None:
        if chunk.pins or chunk.number in self.chunks:
            return
        for group, body in enumerate(chunk.bodies):
            self.groups[group].recycle(body)
            if self.writer and self.folder and file_of(body):
                self.writer.discard(group, DeadPart(body, reusable=not chunk.shared))
        chunk.bodies = []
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
            return sum(size_of(body) for chunk in self.chunks.values() for body in chunk.bodies)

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
            self.filling = None
            self.index.close()
            if self.writer:
                self.writer.stop()
            for chunk in list(self.chunks.values()):
                self.retire(chunk)
            for group in self.groups:
                group.free_spare_memory()
            self.settle_dropped_pins()


def _address_tables(name: int, plan: ChunkPlan, has_files: bool) -> list[AddressTable]:
    """Returns a table for each group, or none if there is no native library."""
    loaded = library.get()
    if loaded is None:
        return []
    with contextlib.ExitStack() as on_failure:
        tables = []
        for group in range(len(plan.records)):
            tables.append(AddressTable(loaded, name, plan, group, has_files))
            on_failure.callback(tables[-1].close)
        on_failure.pop_all()
    return tables
