"""The protocol of a storage."""

import abc
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxbuf._records import Piece, Source
from jaxbuf._ring import Geometry, Ring, Rows
from jaxbuf._spec import Leaves, Spec

Arrays = dict[str, Any]
"""A storage's part of the state."""
HANDLE = "handle"
"""The entry of `Arrays` that names host resources. Even replicas of a shard each have their own."""


class Memory(NamedTuple):
    """The bytes that a full buffer takes, over all its devices and processes.

    Attributes:
        device: The state's arrays.
        host: The chunks of `Host`; the index of the chunks, and those on their way to the disk.
        disk: The chunks of `Disk`.
    """

    device: int
    host: int
    disk: int


class Storage(abc.ABC):
    """Where steps live."""

    @abc.abstractmethod
    def _bind(self, geometry: Geometry, spec: Spec, shards: int) -> "Bound":
        """The storage for one of `shards` shards, for steps of one structure."""

    @property
    def _directory(self) -> pathlib.Path | None:
        """Where it keeps files, if it does."""
        return None

    def _fixed(self, spec: Spec) -> frozenset[int]:
        """The leaves that cannot be overwritten."""
        return frozenset()

    def _prepare(self) -> None:
        """Raises now what `init` would otherwise raise from inside a compiled program."""
        return

    @abc.abstractmethod
    def _describe(self) -> dict[str, Any]:
        """The type and the arguments that decide the state's layout, as JSON values."""


class Bound(abc.ABC):
    """Writes and gathers the words of rows. It knows nothing of episodes or items."""

    max_rows: int
    """The most rows per stream that one `write` may take."""

    prefers_runs: bool = False
    """Whether `gather` is faster with `unbroken`."""

    @abc.abstractmethod
    def empty(self) -> Arrays: ...

    @abc.abstractmethod
    def write(
        self, state: Arrays, ring: Ring, count: Array, writes: Sequence[tuple[Rows, Leaves]]
    ) -> tuple[Arrays, Array]:
        """Appends `count` rows per stream at `ring`'s cursors. Also returns a fence's `done`.

        Each write has `[T, streams]` rows and all the leaves, as `[T * streams, words]`.
        """

    @abc.abstractmethod
    def gather(
        self,
        state: Arrays,
        ring: Ring,
        requests: Sequence[tuple[tuple[int, ...], Rows]],
        unbroken: bool = False,
    ) -> list[Leaves]:
        """Some leaves at some rows, with zeros in masked rows. It is called inside a fence.

        `unbroken` promises `[N, L]` rows whose slots count up from each first one.
        """

    def prefetch(self, state: Arrays, ring: Ring, rows: Callable[[], Rows]) -> Array | None:
        """Starts to fetch some rows, if that helps. Then it returns a zero that must be used."""
        return None

    @abc.abstractmethod
    def overwrite(self, state: Arrays, rows: Rows, leaves: Leaves) -> Arrays:
        """Replaces some leaves at `[N]` distinct rows."""

    def cleared(self, state: Arrays, ring: Ring) -> Arrays:
        """After the last row has gone."""
        return state

    @abc.abstractmethod
    def tiers(self, state: Arrays, ring: Ring) -> dict[str, Array]:
        """`[streams]`: the rows in each tier."""

    def memory(self) -> tuple[int, int]:
        """The bytes on the host and on disk."""
        return 0, 0

    def close(self, state: Arrays, ring: Ring) -> None:
        """Inside a program: frees what the state's `HANDLE` names, after all reads and writes."""
        return

    # The rest run on the host.

    def check(self, state: Arrays) -> bool:
        """Raises if what the state's `HANDLE` names is absent. False if that is not known yet."""
        return True

    def closer(self, state: Arrays) -> Callable[[], None]:
        """What frees all that the state's `HANDLE` names, on every device of this process."""
        return lambda: None

    @abc.abstractmethod
    def export(self, state: Arrays, ring: Ring) -> list[Piece]:
        """Every stored row, as it is now, whatever is written later."""

    @abc.abstractmethod
    def load(self, source: Source, ring: Ring) -> Arrays:
        """The state that holds the rows of `source`."""
