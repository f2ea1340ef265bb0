"""A writer's connection to the mailbox, which gets one request at a time answered."""

import contextlib
import time
import uuid
from typing import Any

import ray

from jaxbuf.ray._mailbox import POLL_SECONDS
from jaxbuf.ray._messages import Reply, Request, Waiting


class Link:
    """Numbers a writer's requests, and keeps each until the hub has carried it out."""

    def __init__(self, mailbox: Any, streams: range, timeout: float) -> None:
        self._mailbox = mailbox
        self._streams = streams
        self._timeout = timeout
        self._writer = uuid.uuid4().hex
        self._number = 0
        self._error: Exception | None = None
        self._request: Request | None = None
        self._call: Any = None
        """The `ObjectRef` of the running call for that request, or None if it must be put again."""

    def keep(self, body: Any) -> None:
        """Makes `body` the next request, without sending it. The previous one must be settled."""
        assert self._request is None
        self._number += 1
        self._request = Request(self._writer, self._number, self._streams, body)

    def start(self) -> None:
        """Sends the request, and does not wait for it."""
        # The writer has taken its steps by now, so a failure is left for `settle` to meet again.
        with contextlib.suppress(Exception):
            _check_ray()
            self._call = self._mailbox.put.remote(self._request)

    def settle(self) -> Reply:
        """Waits until the hub has carried out the last request, and returns its reply.

        If this raises, the request is kept, and the next call tries it again.
        """
        if self._request is None:
            return Reply()
        try:
            reply = self._wait(self._request)
        except ConnectionError as error:
            reply = Reply(error)
        self._error = reply.error
        if reply.error is not None:
            raise reply.error
        self._request = None
        return reply

    def is_waiting(self) -> bool:
        """Returns at once whether the hub is not yet known to have answered the last request."""
        if self._call is None or not ray.is_initialized():
            return False
        try:
            return isinstance(ray.get(self._call, timeout=0), Waiting)
        except ray.exceptions.GetTimeoutError:
            return True
        except ray.exceptions.RayError:
            return False  # `settle` reports it.

    def has_raised(self, error: BaseException | None) -> bool:
        """Returns whether `error` is the one that `settle` raised last."""
        return error is not None and error is self._error

    def abandon(self) -> None:
        """Forgets the last request, whether or not the hub has carried it out."""
        self._request = None
        self._call = None

    def _wait(self, request: Request) -> Reply:
        heard = time.monotonic()  # When the hub was last known to be there.
        while time.monotonic() - heard < self._timeout:
            _check_ray()
            if self._call is None:
                self._call = self._mailbox.put.remote(request)
            try:
                answer = ray.get(self._call, timeout=POLL_SECONDS)
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayError as error:
                self._call = None
                raise ConnectionError(
                    "The hub is gone: it was closed, or the learner has ended. Steps that this "
                    "writer had not flushed may be lost. Get a new writer from a new Hub."
                ) from error
            self._call = None
            if isinstance(answer, Reply):
                return answer
            if isinstance(answer, Waiting):
                heard = max(heard, time.monotonic() - answer.silence)
                self._call = self._mailbox.ask.remote(request.writer, request.number)
        raise ConnectionError(
            f"The hub has not answered for {self._timeout:g} seconds, so the learner or the "
            "network is down. The writer keeps its steps, and you can repeat this call. To wait "
            "longer, raise the Hub's timeout=."
        )


def _check_ray() -> None:
    """Raises if Ray is not running, since any call to it would then start a new instance."""
    if not ray.is_initialized():
        raise ConnectionError(
            "Ray is not running in this process, so the writer cannot reach its hub. Close writers "
            "before ray.shutdown(), and use them only in Ray's tasks, actors and drivers."
        )
