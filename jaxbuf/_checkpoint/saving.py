"""`save` and `restore`, and the kinds of buffer that can be saved. It does not import Orbax."""

import os
from typing import Any, Protocol, runtime_checkable

from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint.commit import AnySnapshot, commit
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.load import load, opened
from jaxbuf._checkpoint.snapshot import Snapshot
from jaxbuf._runtime.core import Core
from jaxbuf._state import State


@runtime_checkable
class Wrapper(Protocol):
    """Another interface to a `Buffer`, as in `jaxbuf.flashbax`. Its states have `wrapped` too."""

    @property
    def wrapped(self) -> Buffer: ...

    def wrap(self, state: State) -> Any: ...


@runtime_checkable
class StateOwner(Protocol):
    """A buffer that keeps its own state, as `ReplayBuffer` does. Any thread may call these."""

    def _take_snapshot(self) -> AnySnapshot: ...

    def _restore_from(self, folder: Directory, example: Any) -> None: ...


def unwrapped(buffer: Any, state: Any) -> tuple[Buffer, State]:
    """Returns the `Buffer` and the state to save, after checking that they belong together."""
    if isinstance(buffer, StateOwner):
        raise TypeError(
            "A ReplayBuffer keeps its own state, so pass no `state`. Use jaxbuf.SaveArgs(replay) "
            "or replay.save(path)."
        )
    if isinstance(buffer, Wrapper):
        buffer = buffer.wrapped
        state = getattr(state, "wrapped", state)
    if not isinstance(buffer, Buffer):
        raise TypeError(f"`buffer` must be a jaxbuf.Buffer; got {type(buffer).__name__}.")
    if state is None:
        raise TypeError(
            "A Buffer is saved with its state, as in jaxbuf.SaveArgs(buffer, state). Only a "
            "ReplayBuffer is saved alone, as in jaxbuf.SaveArgs(replay)."
        )
    Core.of(buffer).unpack_for_save(state)
    return buffer, state


def save(path: str | os.PathLike[str], buffer: Buffer | Wrapper, state: Any) -> None:
    """Writes a checkpoint that is complete in itself, and returns when it is on disk.

    `path` must not exist yet. Sealed chunks are hard-linked where the filesystem allows it, and
    otherwise copied. All processes that a buffer is sharded over call it, with one path. Processes
    with a buffer each may use one path, or one each. A state with the leading axes of `vmap` or
    `pmap` is saved whole, and is restored with them.
    """
    commit(path, Snapshot(*unwrapped(buffer, state)))


def restore(path: str | os.PathLike[str], buffer: Buffer | Wrapper, example: Any = None) -> Any:
    """The state in a checkpoint, checked against its checksums and for sense.

    The storage, the sharding and gamma may differ from those it was saved with; for any other
    difference use `datasets.load_checkpoint`. With the same buffer, the run continues bit for bit.

    Args:
        path: What `save` was given, or an item's folder in a `CheckpointManager`'s step.
        buffer: The buffer that will use the state. It may be one from `jaxbuf.flashbax`.
        example: One step, as for `Buffer.init`. It is needed only if a step holds your own
            classes, or if the checkpoint has format 1.
    """
    if isinstance(buffer, StateOwner):
        raise TypeError(
            "`buffer` must be a jaxbuf.Buffer. To restore a ReplayBuffer, use replay.restore(path) "
            "or jaxbuf.RestoreArgs(replay)."
        )
    if isinstance(buffer, Wrapper):
        return buffer.wrap(restore(path, buffer.wrapped, example))
    with opened(Directory(path), buffer) as checkpoint:
        return load(checkpoint, buffer, example)
