"""The Orbax handler. Orbax supplies atomic commits, background saves, retention and barriers."""

import asyncio
import contextlib
import dataclasses
import os
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.load import load
from jaxbuf._checkpoint.reading import Checkpoint
from jaxbuf._checkpoint.snapshot import Snapshot
from jaxbuf._state import State


class ReplayHandler(ocp.AsyncCheckpointHandler):
    """Saves and restores one buffer's state."""

    @classmethod
    def typestr(cls) -> str:
        return "jaxbuf.ReplayHandler"  # Stored in checkpoints, so it must not follow the module.

    def save(self, directory: epath.Path, args: "SaveArgs") -> None:
        Snapshot(args.buffer, args.state).write(Directory(directory))

    async def async_save(self, directory: epath.Path, args: "SaveArgs") -> list[Any]:
        # The snapshot is taken now; the directory exists only when the future runs.
        snapshot = Snapshot(args.buffer, args.state)

        async def write() -> None:
            await asyncio.to_thread(snapshot.write, Directory(directory))

        return [ocp.future.CommitFutureAwaitingContractedSignals(write(), name="jaxbuf")]

    def restore(self, directory: epath.Path, args: "RestoreArgs | None" = None) -> State:
        if args is None:
            raise ValueError(
                "To restore a replay buffer, pass jaxbuf.RestoreArgs(buffer, example)."
            )
        return load(Directory(directory), args.buffer, args.example)

    def metadata(self, directory: epath.Path) -> dict[str, Any]:
        return Checkpoint(Directory(directory)).manifest


@ocp.args.register_with_handler(ReplayHandler, for_save=True)
@dataclasses.dataclass
class SaveArgs(ocp.args.CheckpointArgs):
    """Saves a state, with its chunks, through your own `CheckpointManager` or checkpointer.

    An asynchronous save holds the state as it is at the call, so training can go on at once:
    `manager.save(step, args=ocp.args.Composite(params=..., replay=SaveArgs(buffer, state)))`.
    """

    buffer: Buffer
    state: State

    def __post_init__(self) -> None:
        if not isinstance(self.buffer, Buffer):
            raise TypeError(f"`buffer` must be a jaxbuf.Buffer; got {type(self.buffer).__name__}.")
        self.buffer._open(self.state)


@ocp.args.register_with_handler(ReplayHandler, for_restore=True)
@dataclasses.dataclass
class RestoreArgs(ocp.args.CheckpointArgs):
    """Restores what `SaveArgs` saved. The arguments are those of `restore`."""

    buffer: Buffer
    example: Any


def save(path: str | os.PathLike[str], buffer: Buffer, state: State) -> None:
    """Writes a checkpoint that is complete in itself, and returns when it is on disk.

    `path` must not exist yet. Sealed chunks are hard-linked where the filesystem allows it, and
    otherwise copied. With several processes, all of them call it.
    """
    commit(path, ReplayHandler(), SaveArgs(buffer, state))


def commit(path: str | os.PathLike[str], handler: ocp.CheckpointHandler, args: Any) -> None:
    """Has `handler` write a folder, which gets the name `path` once it is whole and on disk."""
    target = Directory(path).path
    if target.exists():
        raise FileExistsError(
            f"{target} already exists, and save overwrites nothing. Choose a new path, or "
            "let an Orbax CheckpointManager with jaxbuf.SaveArgs keep the latest few."
        )
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(target, args=args)
    except OSError as error:
        if error.errno is not None and error.filename is None:  # From one of Orbax's own files.
            error.filename = str(target)
        raise
    with contextlib.suppress(PermissionError):
        Directory(target.parent).sync("")  # Orbax has renamed the folder.


def restore(path: str | os.PathLike[str], buffer: Buffer, example: Any) -> State:
    """The state in a checkpoint, checked against its checksums.

    The storage and the sharding may differ from those it was saved with; any other difference is
    an error. With the same buffer, the run continues bit for bit.

    Args:
        path: What `save` was given, or an item's folder in a `CheckpointManager`'s step.
        buffer: The buffer that will use the state.
        example: One step, as for `Buffer.init`.
    """
    return load(Directory(path), buffer, example)
