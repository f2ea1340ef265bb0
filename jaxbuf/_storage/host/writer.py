"""Writes and deletes chunk files in the background."""

import contextlib
import threading
import warnings
from collections.abc import Callable

from jaxbuf._records import Sealed
from jaxbuf._storage.host import plan
from jaxbuf._storage.host.chunk import Chunk
from jaxbuf._storage.host.namespace import Namespace

_RETRY_SECONDS = 0.25
_IDLE_SECONDS = 0.1
"""How long the thread waits for more work, since starting one holds up the program."""


class Writer:
    """A thread that exists while there is work. Call every method with `lock` held.

    `finished` is called, with the lock, after each attempt to write a chunk: with its file, or with
    None. It must release the pin that the writer took.
    """

    def __init__(
        self,
        namespace: Namespace,
        lock: threading.Condition,
        finished: Callable[[Chunk, Sealed | None], None],
    ) -> None:
        self.namespace, self._lock, self._finished = namespace, lock, finished
        self._waiting: list[Chunk] = []
        self._dead: list[Chunk] = []
        self._failure: str | None = None
        self._attempts = 0
        self._running = self._busy = False

    def write(self, chunk: Chunk) -> None:
        self._waiting.append(chunk)
        self._wake()

    def forget(self, chunk: Chunk) -> None:
        """Does not write `chunk` after all."""
        if chunk in self._waiting:
            self._waiting.remove(chunk)
            self._lock.notify_all()

    def delete(self, chunk: Chunk) -> None:
        self._dead.append(chunk)
        self._wake()

    def make_room(self) -> None:
        """Returns once one more chunk may wait, or raises if the disk will not take any."""
        self._lock.wait_for(lambda: len(self._waiting) < plan.IN_FLIGHT or self._failure)
        if len(self._waiting) < plan.BACKLOG:
            return
        tried = self._attempts
        self._lock.notify_all()
        # An attempt may be under way that began before room came back, so wait for the next too.
        self._lock.wait_for(
            lambda: (
                len(self._waiting) < plan.BACKLOG or (self._failure and self._attempts > tried + 1)
            )
        )
        if len(self._waiting) >= plan.BACKLOG:
            raise OSError(
                f"{self._failure}, and the backlog of {plan.BACKLOG} chunks in memory is full. "
                "Make room or restore access, then go on from a checkpoint."
            )

    def drain(self) -> None:
        """Waits until all work is done, or the disk fails."""
        self._lock.wait_for(lambda: not self._busy or (self._failure and self._waiting))

    def wait_for(self, chunk: Chunk) -> None:
        """Waits until `chunk` has its file, if it is to get one and the disk works.

        Unlike `drain`, this ends even if training keeps the writer busy for ever.
        """
        self._lock.wait_for(lambda: chunk not in self._waiting or self._failure)

    def _wake(self) -> None:
        if not self._running:
            threading.Thread(target=self._run, name="jaxbuf-writer", daemon=True).start()
        elif not self._busy:
            self._lock.notify_all()
        self._running = self._busy = True

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._dead and not self._waiting:
                    self._busy = False
                    self._lock.notify_all()
                    self._running = self._lock.wait_for(lambda: self._busy, _IDLE_SECONDS)
                    if self._running:
                        continue
                    return
                dead, self._dead = self._dead, []
                chunk = None if dead else self._waiting[0]
                if chunk is not None:
                    chunk.pins += 1
            for old in dead:
                old.delete()
            if chunk is not None:
                self._attempt(chunk)

    def _attempt(self, chunk: Chunk) -> None:
        path, sealed, failure = self.namespace.chunk(chunk.number), None, None
        try:
            sealed = chunk.write(path)
        except Exception as error:  # If this thread died, the program would wait for ever.
            failure = f"Cannot write the chunk {path}: {getattr(error, 'strerror', None) or error}"
            if self._failure is None:
                with contextlib.suppress(Warning):  # A filter may turn it into an exception.
                    warnings.warn(
                        f"{failure}. It waits in memory and is tried again.", stacklevel=1
                    )
        with self._lock:
            self._failure, self._attempts = failure, self._attempts + 1
            if sealed is not None:
                self.forget(chunk)
            self._finished(chunk, sealed)
            self._lock.notify_all()
            if failure is not None and self._waiting:
                self._lock.wait(_RETRY_SECONDS)
