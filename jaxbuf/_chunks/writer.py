"""Seals full chunks in the background, by compressing and writing them, and deletes dead ones."""

import contextlib
import threading
import warnings
from collections.abc import Callable

from jaxbuf._chunks import plan
from jaxbuf._chunks.chunk import Chunk
from jaxbuf._chunks.run_folder import RunFolder

_RETRY_SECONDS = 0.25
_IDLE_SECONDS = 0.1
"""How long the thread waits for more work, since starting one holds up the program."""


class ChunkWriter:
    """Runs a writing thread while there is work. Call every method with `lock` held.

    Each new chunk takes the place of a dead one, if there is one. The other dead chunks are deleted
    when the thread runs out of work. `unpin` is called, with the lock, after each attempt to write
    a chunk.
    """

    def __init__(
        self, folder: RunFolder | None, lock: threading.Condition, unpin: Callable[[Chunk], None]
    ) -> None:
        self._folder, self._lock, self._unpin = folder, lock, unpin
        self.keep_open = False
        """Whether to map each file as soon as it is written."""
        self._waiting: list[Chunk] = []
        self._dead: list[Chunk] = []
        self._failure: str | None = None
        self._attempts = self._draining = 0
        self._running = False

    def write(self, chunk: Chunk) -> None:
        if chunk not in self._waiting:
            self._waiting.append(chunk)
        self._start()
        self._lock.notify_all()

    def forget(self, chunk: Chunk) -> None:
        """Cancels the write of `chunk`, if it is still waiting."""
        if chunk in self._waiting:
            self._waiting.remove(chunk)
            self._lock.notify_all()

    def delete(self, chunk: Chunk) -> None:
        self._dead.append(chunk)
        self._start()

    def make_room(self) -> None:
        """Returns once one more chunk may wait, or raises if the disk will not take any."""
        self._lock.wait_for(lambda: len(self._waiting) < plan.IN_FLIGHT or self._failure)
        if len(self._waiting) < plan.BACKLOG:
            return
        stale = self._attempts + 1
        self._lock.notify_all()
        # An attempt may be under way that began before room came back, so wait for the next too.
        self._lock.wait_for(
            lambda: len(self._waiting) < plan.BACKLOG or (self._failure and self._attempts > stale)
        )
        if len(self._waiting) >= plan.BACKLOG:
            raise OSError(
                f"{self._failure}, and the backlog of {plan.BACKLOG} chunks in memory is full. "
                "Make room or restore access, then go on from a checkpoint."
            )

    def drain(self) -> None:
        """Waits until all work is done, or the disk fails."""
        self._draining += 1
        try:
            self._lock.notify_all()
            self._lock.wait_for(lambda: not self._running or (self._failure and self._waiting))
        finally:
            self._draining -= 1

    def wait_for(self, chunk: Chunk) -> None:
        """Waits for one chunk's write, or a disk failure. `drain` may never end while training."""
        self._lock.wait_for(lambda: chunk not in self._waiting or self._failure)

    def _start(self) -> None:
        if not self._running:
            threading.Thread(target=self._run, name="jaxbuf-writer", daemon=True).start()
            self._running = True

    def _run(self) -> None:
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._waiting or self._draining, _IDLE_SECONDS)
                if not self._waiting and not self._dead:
                    self._running = False
                    self._lock.notify_all()
                    return
                chunk = self._waiting[0] if self._waiting else None
                old = self._dead.pop() if chunk and self._dead else None
                dead = []
                if chunk is None or self._failure:
                    dead, self._dead = self._dead, []
                if chunk is not None:
                    chunk.pins += 1
            _delete(dead)
            if chunk is not None:
                self._attempt(chunk, old)

    def _attempt(self, chunk: Chunk, old: Chunk | None) -> None:
        failure, replaced = None, old.parts if old else []
        try:
            for group, part in enumerate(chunk.parts):
                path = self._folder.chunk(chunk.number, group) if self._folder else None
                if not part.stored:
                    part.write(path, replaced[group] if replaced else None, self.keep_open)
                elif replaced:
                    replaced[group].delete()
        except Exception as error:  # If this thread died, the program would wait for ever.
            _delete([old] if old else [])
            what = f"write the chunk {path}" if path else "compress a chunk"
            failure = f"Cannot {what}: {getattr(error, 'strerror', None) or error}"
            if self._failure is None:
                with contextlib.suppress(Warning):  # A filter may turn it into an exception.
                    message = f"{failure}. It waits in memory and is tried again."
                    warnings.warn(message, stacklevel=1)
        with self._lock:
            self._failure, self._attempts = failure, self._attempts + 1
            # An update may have taken a part's new file away again.
            if failure is None and (not self._folder or all(part.stored for part in chunk.parts)):
                self.forget(chunk)
            self._unpin(chunk)
            self._lock.notify_all()
            if failure is not None and self._waiting:
                self._lock.wait(_RETRY_SECONDS)


def _delete(chunks: list[Chunk]) -> None:
    for chunk in chunks:
        for part in chunk.parts:
            part.delete()
