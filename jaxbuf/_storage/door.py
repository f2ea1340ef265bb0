"""The protocols through which the package reaches the steps that have left the device.

`jaxbuf._offload` implements them.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
from jax import Array

from jaxbuf._files.exchange import PendingFile, SavedSteps

StorageState = dict[str, Any]
T = TypeVar("T")


class Claim(Protocol):
    """The right to free some chunks. It holds no array, so it outlasts a state that is donated.

    It covers the chunks that a state *had* when the claim was taken. Some claims also cover those
    that are *made* later, for the states that descend from that one.
    """

    def close(self) -> None:
        """Frees all the chunks that it covers."""

    def close_made(self) -> None:
        """Frees only the chunks that were made later."""

    def is_current(self) -> bool:
        """Returns whether the chunks that the state had are still as they were."""


class NoClaim:
    """The claim of a state whose steps never leave the device."""

    def close(self) -> None:
        return

    def close_made(self) -> None:
        return

    def is_current(self) -> bool:
        return True


class Offload(Protocol):
    """Saves, restores, measures and frees the leaves that a storage moves off the device.

    Unless a method says otherwise, it runs on the host and takes a state that is not traced.
    """

    @property
    def reads_can_fail(self) -> bool:
        """Whether a read could now meet a damaged chunk. It is cheap to ask."""

    @property
    def may_lack_room(self) -> bool:
        """Whether `check_room` could raise now. It is cheap to ask, and needs no state."""

    def memory(self) -> tuple[int, int]:
        """Returns the bytes that one full shard takes on the host and on disk."""

    def counts(self, size: Array) -> dict[str, Array]:
        """Divides each stream's `size` rows among the tiers, for `stats`. It may be traced."""

    def check_present(self, state: StorageState) -> bool:
        """Raises if the state's chunks are not in this process. Returns False if it cannot tell."""

    def check_room(self, state: StorageState) -> None:
        """Raises an `OSError`, and changes nothing, if the disk will not take another write."""

    def never_refused(self, write: Callable[..., T]) -> Callable[..., T]:
        """Returns a version of a traced write that a lack of disk space does not stop.

        It is for callers that have called `check_room` first.
        """

    def export(self, state: StorageState, size: np.ndarray) -> list[PendingFile]:
        """Returns files that hold one shard's rows as they are now, despite later writes."""

    def load(self, source: SavedSteps, size: np.ndarray, lanes: int, claim: Any) -> StorageState:
        """Builds one shard's storage state from saved steps, for one of `lanes` lanes.

        `size` is each stream's number of rows, and `claim` must come from `new_claim`.
        """

    def new_claim(self) -> Claim:
        """Returns a new claim, which will cover all the chunks that `load` makes with it."""

    def claim(self, state: StorageState, descendants: bool) -> Claim:
        """Returns the claim on a state's own chunks.

        With `descendants`, and if no write has led to the state, the claim also covers the chunks
        of all states that descend from it. It covers descendants that a `vmap` made only if `state`
        has as many lanes as they do. Otherwise `state` could be just one of those lanes.
        """

    def claim_of_init(self, state: StorageState) -> Claim:
        """Returns the claim on all that will descend from a state that `init` has just made."""

    def adopt(self, state: StorageState) -> tuple[StorageState, Claim]:
        """Returns an equal state, and a claim on only its chunks and those of its descendants."""

    def close_in_program(self, state: StorageState) -> None:
        """Frees a traced state's own chunks, after all the earlier reads and writes."""
