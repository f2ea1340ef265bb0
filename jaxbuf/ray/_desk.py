"""Carries out the writers' requests on the learner's buffer, each of them once."""

import contextlib
import logging
from collections.abc import Callable

from ray import cloudpickle

from jaxbuf._stateful.replay_buffer import ReplayBuffer
from jaxbuf._stateful.writers import Writer
from jaxbuf.ray._batching import StepBatch
from jaxbuf.ray._messages import Control, Describe, Reply, Request, Truncate

_PACE_SECONDS = 0.1
"""How often an `extend` that waits for the learner looks whether the hub is closing."""
_EXPECTED_ERRORS = (OSError, RuntimeError, TypeError, ValueError)


class Desk:
    """Keeps a local `Writer` for each remote one. Only one thread at a time uses it."""

    def __init__(self, replay: ReplayBuffer, is_closing: Callable[[], bool]) -> None:
        self._replay = replay
        self._is_closing = is_closing
        self._writers: dict[str, Writer] = {}
        self._done: dict[str, int] = {}
        """The number of each writer's last request that was carried out."""

    def announce(self) -> None:
        """Tells a `sample` that waits for steps that the calling thread may still add some."""
        with contextlib.suppress(TimeoutError, ValueError):  # It need not wait, nor be open.
            self._replay._wait_to_add(timeout=0)

    def serve(self, request: Request) -> Reply:
        """Carries out a request, unless it has done so before. An error goes into the reply."""
        try:
            if isinstance(request.body, Describe):
                spec = self._replay._spec_or(cloudpickle.loads(request.body.example))
                return Reply(spec=cloudpickle.dumps(spec))
            if request.number > self._done.get(request.writer, 0):
                self._carry_out(request)
                self._done[request.writer] = request.number
        except Exception as error:
            return Reply(_portable(error))
        return Reply()

    def close(self) -> None:
        """Ends the running episodes of all writers as truncated."""
        for writer in self._writers.values():
            writer.close()

    def _carry_out(self, request: Request) -> None:
        if request.writer not in self._writers:
            self._writers[request.writer] = self._replay.writer(request.streams)
        writer = self._writers[request.writer]
        body = request.body
        if isinstance(body, StepBatch):
            self._extend(writer, body)
        elif isinstance(body, Truncate):
            writer.truncate(body.mask)
        elif body is Control.FLUSH:
            writer.flush()
        else:
            writer.close()
            del self._writers[request.writer]

    def _extend(self, writer: Writer, batch: StepBatch) -> None:
        arguments = batch.padded().arguments(self._replay._known())
        while not self._is_closing():
            try:
                return writer.extend(**arguments, timeout=_PACE_SECONDS)
            except TimeoutError:
                continue
        raise ConnectionError("The hub was closed before these steps were added.")


def _portable(error: Exception) -> Exception:
    """Returns a built-in exception with the same message, which any process can unpickle."""
    if type(error).__module__ == "builtins" and isinstance(error, _EXPECTED_ERRORS):
        return error
    logging.getLogger("jaxbuf").error("A remote writer's steps were not added.", exc_info=error)
    return RuntimeError(f"The learner could not add the steps: {error!r}")
