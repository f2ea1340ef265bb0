"""The learner's end of the connection: one thread receives requests, and another serves them."""

import atexit
import contextlib
import itertools
import logging
import queue
import threading
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from jaxbuf._stateful.replay_buffer import ReplayBuffer
from jaxbuf._step import checks
from jaxbuf.ray._desk import Desk
from jaxbuf.ray._mailbox import POLL_SECONDS, Mailbox
from jaxbuf.ray._messages import Request
from jaxbuf.ray._writer import RemoteWriter

_MOST_WAITING_CALLS = 100_000
"""Each waiting writer has one call in the mailbox, and those must never crowd out the hub's."""


class Hub:
    """Lets Ray tasks and actors add steps to a `ReplayBuffer` that stays in this process.

    Make it in the learner's process, after `ray.init`, and hand out writers from `writer`. It adds
    their steps in the background, while you sample and save the buffer as usual. Leaving a `with`
    statement closes the hub, but not the buffer.

    The hub starts one small Ray actor on this node, which takes no CPU slot and which Ray restarts
    if it dies. Ray trusts its network: anyone who can reach the cluster can add steps and run code.

    Args:
        replay: The buffer. Give it an `example`, or the first step of any writer decides what a
            step is.
        timeout: The seconds after which a writer that hears nothing from the learner's process
            raises a `ConnectionError`. A learner that is only slow makes writers wait for as long
            as it takes.

    Raises:
        RuntimeError: Ray has not been started.
    """

    def __init__(self, replay: ReplayBuffer, *, timeout: float = 60.0) -> None:
        if not isinstance(replay, ReplayBuffer):
            raise TypeError(
                "Hub takes a jaxbuf.ReplayBuffer, as in Hub(jaxbuf.ReplayBuffer(buffer)); got "
                f"{type(replay).__name__}."
            )
        self._timeout = checks.real("Hub's timeout", timeout, minimum=4 * POLL_SECONDS)
        if not ray.is_initialized():
            raise RuntimeError("Ray is not running. Call ray.init() before you make a Hub.")
        self._replay = replay
        self._closing = threading.Event()
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._mailbox = _start_mailbox()
        self._threads = [
            threading.Thread(target=self._receive, name="jaxbuf-hub", daemon=True),
            threading.Thread(target=self._serve, name="jaxbuf-hub-writes", daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)

    def writer(self, streams: range) -> RemoteWriter:
        """Returns a writer for some streams, which you can pass to any Ray task or actor.

        Args:
            streams: The numbers of the streams, such as `range(8, 16)`.

        Returns:
            The writer. It takes over the streams when it first writes, and so does each copy of it
                that Ray makes, for example to restart an actor.
        """
        rules = self._replay._rules
        streams = rules.check_range("streams", streams)
        if self._closing.is_set():
            raise RuntimeError("This Hub is closed. Make a new one.")
        return RemoteWriter(self._mailbox, streams, rules, self._replay._spec, self._timeout)

    def close(self) -> None:
        """Stops taking steps, and ends the running episodes of its writers as truncated.

        Steps that a writer has not flushed may be lost. The writers raise a `ConnectionError` when
        they next send a batch.
        """
        self._closing.set()
        atexit.unregister(self.close)
        receiving, serving = self._threads
        receiving.join(4 * POLL_SECONDS)  # A call that `ray.shutdown` cuts off may never return.
        self._requests.put(None)
        serving.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _is_over(self) -> bool:
        """After `ray.shutdown`, any call to Ray would start a new instance."""
        return self._closing.is_set() or not ray.is_initialized()

    def _receive(self) -> None:
        """Fetches requests. It never waits for the buffer, so it shows that the learner lives."""
        try:
            turns = itertools.count()
            while not self._is_over():
                for request in self._take(next(turns)):
                    self._requests.put(request)
        except Exception:
            if not self._is_over():
                logging.getLogger("jaxbuf").exception(
                    "The Hub has lost its Ray actor for good, and has closed. Make a new Hub."
                )
        finally:
            self._closing.set()
            self._requests.put(None)

    def _take(self, turn: int) -> list[Request]:
        call = self._mailbox.take.remote(turn)
        # The call is left to end, since Ray logs an error for one that `close` cuts off.
        while not self._is_over():
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(call, timeout=2 * POLL_SECONDS)
        return []

    def _serve(self) -> None:
        """Carries out requests. However it ends, it stops the mailbox so that no writer waits."""
        desk = Desk(self._replay, self._closing.is_set)
        try:
            desk.announce()
            for request in iter(self._requests.get, None):
                reply = desk.serve(request)
                if ray.is_initialized():
                    self._mailbox.reply.remote(request.writer, request.number, reply)
        except Exception:
            if not self._is_over():
                logging.getLogger("jaxbuf").exception(
                    "The Hub could not answer a writer, and has closed. Make a new Hub."
                )
        finally:
            self._closing.set()
            if ray.is_initialized():
                with contextlib.suppress(ray.exceptions.RayError):  # It may be a new instance.
                    ray.kill(self._mailbox)
            desk.close()


def _start_mailbox() -> Any:
    """Starts the mailbox beside the learner, and waits for it so that no writer has to."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options: Any = {
        "num_cpus": 0,
        "max_restarts": -1,
        "max_task_retries": -1,
        "max_concurrency": _MOST_WAITING_CALLS,
        "scheduling_strategy": here,
    }
    mailbox: Any = ray.remote(Mailbox).options(**options).remote()
    ray.get(mailbox.ask.remote("", 0))
    return mailbox
