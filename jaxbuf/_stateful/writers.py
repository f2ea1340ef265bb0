"""Writers, each of which adds to its own streams of a `ReplayBuffer`."""

from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxbuf._interrupts import Deferred
from jaxbuf._runtime.adding import check_truncation_mask
from jaxbuf._stateful.leases import Lease
from jaxbuf._step.spec import Step

if TYPE_CHECKING:
    from jaxbuf._stateful.replay_buffer import ReplayBuffer


class Writer:
    """Adds steps to some streams of a `ReplayBuffer`. Get one from `ReplayBuffer.writer`.

    In the shapes below, `S` is the number of the writer's own streams. Leaving a `with` statement
    closes the writer.

    Once a newer writer has taken over any of its streams, every method but `close` raises a
    `RuntimeError`.
    """

    def __init__(self, replay: "ReplayBuffer", lease: Lease) -> None:
        self._replay = replay
        self._lease = lease

    @property
    def streams(self) -> range:
        """The numbers of the writer's streams."""
        return self._lease.streams

    @property
    def takes_final(self) -> bool:
        """Whether the buffer's view accepts `final`, as every view but `Steps` does."""
        return self._replay._rules.takes_final

    def add(
        self,
        step: Step,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Appends one step to each of the writer's streams.

        Args:
            step: The step, with leaves of shape `[S, ...]`.
            terminated: As for `ReplayBuffer.add`, of shape `[S]`.
            truncated: As for `ReplayBuffer.add`, of shape `[S]`.
            final: As for `ReplayBuffer.add`, with leaves of shape `[S, ...]`.
            mask: As for `ReplayBuffer.add`, of shape `[S]`.
            priority: As for `ReplayBuffer.add`, of shape `[S]` or as one number.
            timeout: As for `ReplayBuffer.add`.
        """
        with self._replay._lock:
            self._wait_for_turn(timeout)
            self._replay.add(
                step,
                terminated=terminated,
                truncated=truncated,
                final=final,
                mask=mask,
                priority=priority,
                stream=self._lease.streams,
            )

    def extend(
        self,
        steps: Step,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Appends `T` steps to each of the writer's streams.

        Args:
            steps: The steps, with leaves of shape `[T, S, ...]`.
            terminated: As for `add`, of shape `[T, S]`.
            truncated: As for `add`, of shape `[T, S]`.
            final: As for `add`, with leaves of shape `[T, S, ...]`.
            mask: As for `add`, of shape `[T, S]`.
            priority: As for `add`, of shape `[T, S]` or as one number.
            timeout: As for `ReplayBuffer.add`.
        """
        with self._replay._lock:
            self._wait_for_turn(timeout)
            self._replay.extend(
                steps,
                terminated=terminated,
                truncated=truncated,
                final=final,
                mask=mask,
                priority=priority,
                stream=self._lease.streams,
            )

    def truncate(self, mask: ArrayLike | None = None) -> None:
        """Ends the running episodes of the writer's streams as truncated.

        Call it when you reset an environment in mid-episode.

        Args:
            mask: Which of the writer's streams to truncate, of shape `[S]`. By default it is all.
        """
        chosen = np.zeros(self._replay.buffer.streams or 1, bool)
        chosen[self.streams] = jax.device_get(check_truncation_mask(mask, self.streams))
        with self._replay._lock:
            self._lease.check()
            self._replay._truncate_where(chosen)

    def flush(self) -> None:
        """Confirms that all the writer's steps are in the buffer, and that it can still write.

        A local writer holds no steps back, so this does not wait. It is here so that an actor's
        code also works with a writer from `jaxbuf.ray.Hub`.
        """
        with self._replay._lock, Deferred():
            self._lease.check()
            if self._replay._spec is not None:
                self._replay._live_state()  # It raises if the buffer is closed.

    def close(self) -> None:
        """Ends the running episodes of the writer's streams as truncated, and gives them up.

        It does nothing if the writer was closed or taken over, or if the buffer is closed.
        """
        self._replay._release(self._lease)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<a jaxbuf writer for the streams {self.streams}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A writer from ReplayBuffer.writer cannot be pickled or copied, because the copy would "
            "write to a copy of the buffer. For other processes, use jaxbuf.ray.Hub(replay).writer."
        )

    def _wait_for_turn(self, timeout: float | None) -> None:
        """Returns once the writer may add. The caller holds the lock until it has added."""
        self._lease.check()
        if self._replay._pace:
            self._replay._wait_to_add(timeout)
            self._lease.check()  # The lock was free during the wait.
