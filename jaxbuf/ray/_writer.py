"""The writer that an actor holds. It checks and batches steps with NumPy alone."""

import math
import time
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike
from ray import cloudpickle

from jaxbuf._runtime.adding import AddArguments, StepRules, check_truncation_mask
from jaxbuf._step.spec import Spec, Step, is_key, show
from jaxbuf.ray._batching import Batcher, StepBatch
from jaxbuf.ray._link import Link
from jaxbuf.ray._messages import Control, Describe, Truncate

SEND_SECONDS = 0.1
"""A call that comes so long after the last batch was sent sends the next, if the hub is ready."""
LATEST_SEND_SECONDS = 2.0
"""A call that comes so long after it waits for the hub, and so finds out if the hub is gone."""


class RemoteWriter:
    """Adds steps to some streams of a buffer in another process. Get one from `Hub.writer`.

    Pass it to a Ray task or actor, and use it there from one thread. Each copy that arrives in this
    way is a new writer, which takes over the streams when it first writes. Leaving a `with`
    statement closes the writer.

    It checks and copies the steps during each call, and sends them in batches. It holds at most two
    batches, so a call waits while the learner is behind. Only `flush` and `close` confirm that the
    steps have arrived. In the shapes below, `S` is the number of the writer's own streams.

    Any method may raise one of the errors below. An `add` or `extend` that raises has not taken its
    steps, and the writer keeps its earlier ones, so you can repeat the call.

    Raises:
        ConnectionError: The hub is closed, the learner has ended, or nothing was heard from the
            learner for the hub's `timeout`.
        RuntimeError: A newer writer has taken over any of the streams.
        OSError: The learner's disk is full.
        ValueError: The learner has closed the buffer.
    """

    def __init__(
        self, mailbox: Any, streams: range, rules: StepRules, spec: Spec | None, timeout: float
    ) -> None:
        self._arguments = (mailbox, streams, rules, spec, timeout)
        self._streams = streams
        self._rules = rules
        self._spec = spec
        self._link = Link(mailbox, streams, timeout)
        self._batcher = Batcher()
        self._sent_at = -math.inf
        self._has_written = False
        self._closed = False

    @property
    def streams(self) -> range:
        """The numbers of the writer's streams."""
        return self._streams

    @property
    def takes_final(self) -> bool:
        """Whether the buffer's view accepts `final`, as every view but `Steps` does."""
        return self._rules.takes_final

    def add(
        self,
        step: Step,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> None:
        """Appends one step to each of the writer's streams.

        Args:
            step: The step, with leaves of shape `[S, ...]`.
            terminated: As for `ReplayBuffer.add`, of shape `[S]`.
            truncated: As for `ReplayBuffer.add`, of shape `[S]`.
            final: As for `ReplayBuffer.add`, with leaves of shape `[S, ...]`.
            mask: As for `ReplayBuffer.add`, of shape `[S]`.
            priority: As for `ReplayBuffer.add`, of shape `[S]` or as one number.
        """
        given = AddArguments(step, terminated, truncated, final, mask, priority)
        spec = self._spec or self._ask_for_spec(given, timed=False)
        self._write(spec, given, self._rules.has_time_axis(spec, step, self._streams))

    def extend(
        self,
        steps: Step,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> None:
        """Appends `T` steps to each of the writer's streams.

        Args:
            steps: The steps, with leaves of shape `[T, S, ...]`.
            terminated: As for `add`, of shape `[T, S]`.
            truncated: As for `add`, of shape `[T, S]`.
            final: As for `add`, with leaves of shape `[T, S, ...]`.
            mask: As for `add`, of shape `[T, S]`.
            priority: As for `add`, of shape `[T, S]` or as one number.
        """
        given = AddArguments(steps, terminated, truncated, final, mask, priority)
        self._write(self._spec or self._ask_for_spec(given, timed=True), given, timed=True)

    def truncate(self, mask: ArrayLike | None = None) -> None:
        """Ends the running episodes of the writer's streams as truncated.

        Call it when you reset an environment in mid-episode.

        Args:
            mask: Which of the writer's streams to truncate, of shape `[S]`. By default it is all.
        """
        self._check_not_closed()
        chosen = np.asarray(jax.device_get(check_truncation_mask(mask, self._streams)))
        self._send_batch()
        self._send(Truncate(chosen))

    def flush(self) -> None:
        """Sends the steps that the writer still holds, and waits until all are in the buffer."""
        self._check_not_closed()
        if self._batcher:
            self._send_batch()
        elif self._has_written:
            self._send(Control.FLUSH)  # It finds out whether the writer was taken over.
        self._link.settle()

    def close(self) -> None:
        """Flushes, ends the streams' running episodes as truncated, and gives the streams up.

        If this raises, some steps may not have arrived, and you can call it again.
        """
        if self._has_written and not self._closed:
            self._send_batch()
            self._send(Control.CLOSE)
            self._link.settle()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # If the writer's own failure ended the block, closing would only fail again, or wait.
        if not self._link.has_raised(error):
            self.close()

    def __repr__(self) -> str:
        return f"<a jaxbuf writer for the streams {self._streams}, over Ray>"

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteWriter, self._arguments

    def _check_not_closed(self) -> None:
        if self._closed:
            raise RuntimeError("This writer is closed. Get a new one for its streams.")

    def _ask_for_spec(self, given: AddArguments, timed: bool) -> Spec:
        """Learns what a step is. If the buffer does not know that yet, `given` decides it."""
        self._check_not_closed()
        example = self._rules.example(given.steps, self._streams, timed)
        proposed = Spec.of(example)
        _refuse_keys(proposed)
        self._rules.check(proposed, given, timed=timed, stream=self._streams)
        self._link.settle()
        self._link.keep(Describe(cloudpickle.dumps(example)))
        try:
            spec: Spec = cloudpickle.loads(self._link.settle().spec)
        finally:
            self._link.abandon()  # An example that was refused must not be sent again.
        self._spec = spec
        return spec

    def _write(self, spec: Spec, given: AddArguments, timed: bool) -> None:
        self._check_not_closed()
        checked = self._rules.check(spec, given, timed=timed, stream=self._streams)
        if not self._has_written:
            _refuse_keys(spec)
        part = StepBatch.of(jax.tree.map(_on_host if timed else _with_time_axis, checked))
        if not self._batcher.accepts(part):
            self._send_batch()
        is_due = self._batcher.is_full_with(part) or self._is_time_to_send()
        if is_due:
            self._link.settle()  # Whatever can raise comes before the steps are taken.
        self._batcher.append(part)
        if is_due:
            self._send_batch()

    def _is_time_to_send(self) -> bool:
        """A busy hub gets fewer and larger batches, since much of its cost is for each batch."""
        seconds = time.monotonic() - self._sent_at
        if seconds >= LATEST_SEND_SECONDS:
            return True
        return seconds >= SEND_SECONDS and not self._link.is_waiting()

    def _send_batch(self) -> None:
        if self._batcher:
            self._send(self._batcher.joined())
            self._sent_at = time.monotonic()

    def _send(self, body: Any) -> None:
        """Sends the batcher's steps, or any other request once the batcher is empty."""
        self._link.settle()
        emptied = Batcher()
        self._has_written = True
        self._link.keep(body)
        self._batcher = emptied  # If Ray is interrupted below, only the link may have the steps.
        self._link.start()


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else np.asarray(jax.device_get(array))


def _with_time_axis(array: Any) -> np.ndarray:
    return _on_host(array)[None]


def _refuse_keys(spec: Spec) -> None:
    for leaf in spec.leaves:
        if is_key(leaf.dtype):
            raise TypeError(
                f"The leaf '{show(leaf.path)}' is a typed PRNG key, which NumPy cannot hold, so it "
                "cannot be sent over Ray. Store jax.random.key_data(key) instead."
            )
