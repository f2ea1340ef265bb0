"""Keeps track of which writer each stream of a `ReplayBuffer` belongs to."""

import numpy as np


class Lease:
    """One writer's right to add to some streams."""

    def __init__(self, streams: range) -> None:
        self.streams = streams
        self.ended: str | None = None
        """Once the lease has ended, a message that says why."""

    def check(self) -> None:
        if self.ended is not None:
            raise RuntimeError(self.ended)


class Leases:
    """The leases that have not ended. The caller holds the buffer's lock around every use."""

    def __init__(self, streams: int) -> None:
        self._holders: list[Lease | None] = [None] * streams

    def held(self, lease: Lease | None = None) -> np.ndarray:
        """Returns a mask of the streams that `lease` holds, or without it, that any lease does."""
        return np.array([x is not None and lease in (None, x) for x in self._holders])

    def affected_by(self, streams: range) -> np.ndarray:
        """Returns a mask of `streams`, and of all streams whose lease `grant` would end."""
        mask = np.zeros(len(self._holders), bool)
        mask[streams] = True
        for lease in self._overlapping(streams):
            mask[lease.streams] = True
        return mask

    def grant(self, streams: range) -> Lease:
        """Returns a new lease, and ends those that hold any of its streams."""
        for old in self._overlapping(streams):
            self.end(
                old,
                f"This writer of the streams {old.streams} was taken over by a newer writer of "
                f"{streams}, so it can add no more. Give each running actor streams of its own.",
            )
        lease = Lease(streams)
        for stream in streams:
            self._holders[stream] = lease
        return lease

    def end(self, lease: Lease, message: str) -> None:
        lease.ended = message
        for stream in lease.streams:
            self._holders[stream] = None

    def _overlapping(self, streams: range) -> set[Lease]:
        return set(filter(None, (self._holders[stream] for stream in streams)))
