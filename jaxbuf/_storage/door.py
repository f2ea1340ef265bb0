"""The one door to the steps that have left the device. `jaxbuf._offload` implements it."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
from jax import Array

from jaxbuf._files.exchange import PendingFile, SavedSteps

StorageState = dict[str, Any]
T = TypeVar("T")


class Claim(Protocol):
    """The right to free some chunks. It holds no array, so it outlasts a state that is donated.

    It covers the chunks that a state *had* when the claim was taken, and perhaps those that are
    *made* later for the state's descendants.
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
        """Whether a read could now meet a damaged chunk. Asking takes no time."""

    @property
    def may_lack_room(self) -> bool:
        """Whether `check_room` could raise now. Asking takes neither a state nor any time."""

    def memory(self) -> tuple[int, int]:
        """Returns the bytes that one full shard takes on the host and on disk."""

    def counts(self, size: Array) -> dict[str, Array]:
        """Divides each stream's `size` rows among the tiers, for `stats`. It may be traced."""

    def check_present(self, state: StorageState) -> bool:
        """Raises if the state's chunks are not in this process. Returns False if it cannot tell."""

    def check_room(self, state: StorageState) -> None:
        """Raises an `OSError`, and changes nothing, if the disk will not take another write."""

    def never_refused(self, write: Callable[..., T]) -> Callable[..., T]:
        """Returns a version of a traced write for calls that `check_room` comes before."""

    def export(self, state: StorageState, size: np.ndarray) -> list[PendingFile]:
        """Returns files that hold one shard's rows as they are now, despite later writes."""

    def load(self, source: SavedSteps, size: np.ndarray, lanes: int, claim: Any) -> StorageState:
        """Builds one shard of one of so many lanes. `claim` must come from `new_claim`."""

    def new_claim(self) -> Claim:
        """Returns the claim on all that `load` makes with it."""

    def claim(self, state: StorageState, descendants: bool) -> Claim:
        """Returns the claim on a state's own chunks.

        With `descendants`, and if no write has led to the state, it covers all that stem from it.
        For those that a `vmap` made, it needs as many lanes, since it could be one of them.
        """

    def claim_of_init(self, state: StorageState) -> Claim:
        """Returns the claim on all that will stem from a state that `init` has just made."""

    def adopt(self, state: StorageState) -> tuple[StorageState, Claim]:
        """Returns an equal state, and the claim on its own chunks and its descendants' alone."""

    def close_in_program(self, state: StorageState) -> None:
        """Frees a traced state's own chunks, after all the earlier reads and writes."""
