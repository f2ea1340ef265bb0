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
    """A buffer with another interface around a `Buffer`, as in `jaxbuf.flashbax`.

    Its states also have an attribute `wrapped`, which is the `jaxbuf.State` inside them.
    """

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
    """Writes a checkpoint of a state, and returns once it is on disk.

    The checkpoint is self-contained: it includes the steps that `Host` or `Disk` keeps off the
    device. The finished files of a `Disk` buffer are hard-linked where the filesystem allows it,
    and are copied otherwise.

    If the buffer is sharded over several processes, all of them must call `save` with the same
    path. Processes that each have a buffer of their own may share one path, or use one each.

    Args:
        path: The folder to create. It must not exist yet.
        buffer: The buffer that the state belongs to. It may be one from `jaxbuf.flashbax`.
        state: The state to save, which stays usable. If it has the leading axes of `vmap` or
            `pmap`, all of it is saved, and it is restored with those axes.

    Raises:
        FileExistsError: If `path` already exists. A save overwrites nothing.
    """
    commit(path, Snapshot(*unwrapped(buffer, state)))


def restore(path: str | os.PathLike[str], buffer: Buffer | Wrapper, example: Any = None) -> Any:
    """Reads the state in a checkpoint, after testing its checksums and validating its contents.

    With the same buffer, the run continues bit for bit. The storage, the sharding and gamma may
    differ from those of the buffer that was saved. For any other difference, such as a new
    capacity, use `datasets.load_checkpoint`.

    Args:
        path: The path that `save` was given, or an item's folder in a step of a
            `CheckpointManager`.
        buffer: The buffer that will use the state. It may be one from `jaxbuf.flashbax`.
        example: One step, as for `Buffer.init`. You need it only if a step holds your own classes,
            or if the checkpoint has format 1, which jaxbuf 0.1 wrote.

    Returns:
        A state for `buffer`.

    Raises:
        FileNotFoundError: If there is no finished checkpoint at `path`, or it lacks a file.
        ValueError: If a file is damaged, or the checkpoint does not fit `buffer`.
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
