"""Seals a store's full chunks in the background, and deletes the files of its dead ones."""

import collections
import contextlib
import threading
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jaxbuf._files.system import reason
from jaxbuf._offload import plan
from jaxbuf._offload.host import workers
from jaxbuf._offload.host.chunk import Body, Chunk, InMemory, Unmapped
from jaxbuf._offload.host.groups import DeadPart, LeafGroup
from jaxbuf._offload.host.run_folder import RunFolder

_RETRY_SECONDS = 0.25
_REUSE_SECONDS = 0.1
"""How long dead files are kept after the last turn, in case new parts can be written over them."""
_PARTS_PER_TURN = 16
"""Passing a store to another thread takes time, but other stores are waiting too."""

failing: set["ChunkWriter"] = set()
"""The writers whose last attempt failed. While it is empty, no call needs to look for room."""


class Store(Protocol):
    """What a writer needs of its `ChunkStore`."""

    lock: threading.Condition
    folder: RunFolder | None
    maps_at_once: bool

    @property
    def groups(self) -> Sequence[LeafGroup]: ...

    def unsealed_group(self, chunk: Chunk) -> int | None: ...

    def swap(self, chunk: Chunk, group: int, body: Body) -> None: ...

    def free_if_unused(self, chunk: Chunk) -> None: ...


class Sealing(NamedTuple):
    """The part that the writer is working on."""

    chunk: Chunk
    group: int


class ChunkWriter:
    """Works in *turns* on the shared threads, one turn at a time. Hold the store's lock to call it.

    A turn seals the oldest waiting chunks. If no chunk waits, it deletes the dead files.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = store.lock
        self.waiting: list[Chunk] = []
        self.sealing: Sealing | None = None
        self._dead: dict[int, list[DeadPart]] = collections.defaultdict(list)
        """The dead parts of each group."""
        self._failure: str | None = None
        """Why the last attempt failed, if it did."""
        self._failures = 0
        self._next_turn: workers.Future[None] | None = None
        self._next_turn_due = 0.0
        self._idle_check: workers.Future[None] | None = None
        self._last_turn_ended = 0.0
        self._in_turn = False
        self._stopped = False

    def seal(self, chunk: Chunk) -> None:
        if chunk not in self.waiting:
            self.waiting.append(chunk)
        self._schedule()

    def cancel(self, chunk: Chunk) -> None:
        """Takes `chunk` off the waiting list, if it is there."""
        if chunk in self.waiting:
            self.waiting.remove(chunk)
            if not self.waiting:
                self._set_failure(None)
            self._lock.notify_all()

    def discard(self, group: int, part: DeadPart) -> None:
        if self._stopped:
            part.delete()
        else:
            self._dead[group].append(part)
            self._check_idle_later()

    def keep_pace(self) -> None:
        """Waits until few chunks are waiting, unless the disk is failing."""
        self._lock.wait_for(lambda: len(self.waiting) < plan.IN_FLIGHT or self._failure)

    def check_room(self, consequence: str) -> None:
        """Raises an error that ends in `consequence` if the backlog is full and cannot shrink."""
        # An attempt that is under way may have begun before the disk was mended.
        tolerated = self._failures + self._in_turn
        while len(self.waiting) >= plan.BACKLOG:
            if self._failure and self._failures > tolerated:
                raise OSError(
                    f"{self._failure}, and the backlog of {plan.BACKLOG} chunks in memory is full. "
                    f"{consequence}"
                )
            self._wait_for_turn()

    def wait_for(self, chunk: Chunk) -> None:
        """Waits until one chunk is sealed, or the disk fails. `drain` may never end in training."""
        self._lock.wait_for(lambda: chunk not in self.waiting or self._failure)

    def drain(self) -> None:
        """Waits until all work is done, or the disk fails."""
        while not self._failure and (self._in_turn or self.waiting or any(self._dead.values())):
            self._wait_for_turn()

    def stop(self) -> None:
        """Waits for the turn that is under way, and takes no more."""
        self._stopped = True
        self.waiting.clear()
        self._lock.wait_for(lambda: not self._in_turn)
        for planned in (self._next_turn, self._idle_check):
            if planned is not None:
                planned.cancel()
        self._set_failure(None)
        for part in self._take_dead():
            part.delete()
        self._lock.notify_all()

    def _schedule(self, delay: float = 0.0) -> None:
        """Makes sure that a turn begins within `delay` seconds, or follows the one under way."""
        if self._in_turn or self._stopped:
            return
        due = time.monotonic() + delay
        planned = self._next_turn
        if planned is not None and (self._next_turn_due <= due or not planned.cancel()):
            return
        self._next_turn = None
        self._next_turn_due = due
        try:
            self._next_turn = workers.WRITING.submit(self._turn, delay)
        except RuntimeError as error:
            self._failures += 1
            self._set_failure(f"Cannot start a thread to write chunks: {error}")

    def _wait_for_turn(self) -> None:
        self._schedule()
        if self._in_turn or self._next_turn is not None:
            self._lock.wait()

    def _check_idle_later(self) -> None:
        if self._idle_check is None and not self._stopped:
            with contextlib.suppress(RuntimeError):  # The files then go at the latest in `stop`.
                self._idle_check = workers.WRITING.submit(self._delete_if_idle, _REUSE_SECONDS)

    def _delete_if_idle(self) -> None:
        with self._lock:
            self._idle_check = None
            if not any(self._dead.values()):
                return
            if self._in_turn or time.monotonic() - self._last_turn_ended < _REUSE_SECONDS:
                self._check_idle_later()
            else:
                self._schedule()

    def _turn(self) -> None:
        with self._lock:
            self._next_turn = None
            if self._stopped:
                return
            self._in_turn = True
            # On a full disk, the dead files may hold the space that the next attempt needs.
            doomed = self._take_dead() if self._failure or not self.waiting else []
        try:
            for part in doomed:
                part.delete()
            for _ in range(_PARTS_PER_TURN):
                if not self._seal_next():
                    break
        finally:
            with self._lock:
                self._in_turn = False
                self._last_turn_ended = time.monotonic()
                self._lock.notify_all()
                if self.waiting:
                    self._schedule(_RETRY_SECONDS if self._failure else 0.0)
                elif any(self._dead.values()):
                    self._check_idle_later()

    def _seal_next(self) -> bool:
        """Tries to seal one part, and returns whether to go on with another."""
        store = self._store
        with self._lock:
            if not self.waiting:
                return False
            chunk = self.waiting[0]
            group = store.unsealed_group(chunk)
            assert group is not None
            body = chunk.bodies[group]
            assert isinstance(body, InMemory)
            dead = self._dead[group].pop() if self._dead[group] else None
            chunk.pins += 1
            self.sealing = Sealing(chunk, group)

        sealed = self._attempt(chunk, group, body, dead)

        with self._lock:
            self.sealing = None
            chunk.pins -= 1
            if isinstance(sealed, str):
                self._failures += 1
                self._set_failure(sealed if self.waiting else None)
            else:
                self._set_failure(None)
                store.swap(chunk, group, sealed)
                if store.unsealed_group(chunk) is None:
                    self.cancel(chunk)
            store.free_if_unused(chunk)
            self._lock.notify_all()
            return self._failure is None and bool(self.waiting)

    def _attempt(
        self, chunk: Chunk, group: int, body: InMemory, dead: DeadPart | None
    ) -> Body | str:
        """Returns the sealed body, or the reason why there is none. It runs without the lock."""
        folder = self._store.folder
        leaves = self._store.groups[group]
        path = folder.chunk(chunk.number, group) if folder else None
        try:
            if folder:
                folder.make()
            sealed = leaves.seal(body, path, dead)
            must_be_mapped = leaves.is_always_mapped or self._store.maps_at_once
            if isinstance(sealed, Unmapped) and must_be_mapped:
                return leaves.map(sealed.file)
            return sealed
        except Exception as error:  # Whatever it is, the program must not wait for ever.
            if dead is not None:
                dead.delete()
            what = f"write the chunk {path}" if path else "compress a chunk"
            failure = f"Cannot {what}: {reason(error)}"
        if self._failure is None:
            with contextlib.suppress(Warning):  # A filter may turn it into an exception.
                warnings.warn(f"{failure}. It waits in memory and is tried again.", stacklevel=1)
        return failure

    def _set_failure(self, failure: str | None) -> None:
        self._failure = failure
        if failure is None:
            failing.discard(self)
        else:
            failing.add(self)

    def _take_dead(self) -> list[DeadPart]:
        dead = [part for parts in self._dead.values() for part in parts]
        self._dead.clear()
        return dead
