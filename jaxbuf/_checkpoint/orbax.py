"""The handlers for Orbax's two APIs. It supplies commits, background saves and retention."""

import asyncio
import collections
import dataclasses
import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxbuf._checkpoint import finding, format, orbax_failure
from jaxbuf._checkpoint.commit import AnySnapshot
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.saving import StateOwner, restore, save, unwrapped
from jaxbuf._checkpoint.snapshot import Snapshot
from jaxbuf._state import Unrestored

__all__ = ["RestoreArgs", "SaveArgs", "restore", "save", "write_through_orbax"]

_TYPE = "jaxbuf.ReplayHandler"  # Stored in checkpoints, so it must not follow the module.
_attempts: collections.Counter[str] = collections.Counter()


def _write(snapshot: AnySnapshot, directory: epath.Path) -> None:
    snapshot.write(Directory(directory / snapshot.process if snapshot.process else directory))


def _restore(directory: epath.Path, args: Any) -> Any:
    """Returns the item: a state, the `ReplayBuffer` that was given, or a placeholder."""
    if not isinstance(args, RestoreArgs):
        return Unrestored(str(directory))
    if isinstance(args.buffer, StateOwner):
        args.buffer._restore_from(Directory(directory), args.example)
        return args.buffer
    return restore(directory, args.buffer, args.example)


def _manifest(directory: epath.Path) -> dict[str, Any]:
    """Returns the manifest, or {}: Orbax also asks during a save, before the manifest exists."""
    for folder in (directory, directory / finding.process_folder()):
        if (folder / format.MANIFEST).exists():
            return format.read_json(Directory(folder), format.MANIFEST)
    return {}


class ReplayHandler(ocp.AsyncCheckpointHandler):
    @classmethod
    def typestr(cls) -> str:
        return _TYPE

    def save(self, directory: epath.Path, args: "SaveArgs | _Taken") -> None:
        _write(args.snapshot if isinstance(args, _Taken) else args._snapshot(), directory)

    async def async_save(self, directory: epath.Path, args: "SaveArgs") -> list[Any]:
        with orbax_failure.looking_up():
            commit_future = ocp.future.CommitFutureAwaitingContractedSignals
        snapshot = args._snapshot()  # It is taken now; the directory exists when the future runs.

        async def write() -> None:
            await asyncio.to_thread(_write, snapshot, directory)

        return [commit_future(write(), name="jaxbuf")]

    def restore(self, directory: epath.Path, args: Any = None) -> Any:
        return _restore(directory, args if args and args.buffer is not None else None)

    def metadata(self, directory: epath.Path) -> dict[str, Any]:
        return _manifest(directory)


def _barrier(name: str) -> Callable[[], Awaitable[None]]:
    """Returns a function that waits for the other processes that take part in a v1 save."""
    if jax.process_count() == 1:
        return functools.partial(asyncio.sleep, 0)
    _attempts[name] += 1
    with orbax_failure.looking_up():
        context = sys.modules[ocp.v1.Context.__module__].get_context()  # It has no public name.
        return functools.partial(
            ocp.v1.multihost.sync_global_processes,
            f"jaxbuf {name}",
            operation_id=str(_attempts[name]),
            timeout=context.async_options.timeout_secs,
            processes=context.multiprocessing_options.active_processes,
        )


class CheckpointableHandler:
    """The counterpart of `ReplayHandler` for `orbax.checkpoint.v1`."""

    async def save(self, directory: Any, checkpointable: "SaveArgs") -> Awaitable[None]:
        with orbax_failure.looking_up():
            name = str(directory.path)
            await_creation = directory.await_creation
        wait_for_all = _barrier(name)
        snapshot = checkpointable._snapshot()

        async def write() -> None:
            await asyncio.to_thread(_write, snapshot, await await_creation())
            await wait_for_all()  # Orbax commits as soon as its primary process has returned.

        return write()

    async def load(self, directory: epath.Path, abstract_checkpointable: Any = None) -> Any:
        async def read() -> Any:
            return _restore(directory, abstract_checkpointable)

        return read()

    async def metadata(self, directory: epath.Path) -> Unrestored:
        return Unrestored(str(directory))

    def is_handleable(self, checkpointable: Any) -> bool:
        return isinstance(checkpointable, SaveArgs)

    def is_abstract_handleable(self, abstract_checkpointable: Any) -> bool:
        return isinstance(abstract_checkpointable, RestoreArgs | Unrestored)


@ocp.args.register_with_handler(ReplayHandler, for_save=True)
@dataclasses.dataclass
class SaveArgs(ocp.args.CheckpointArgs):
    """Saves a state, with its chunks, through your own `CheckpointManager` or checkpointer.

    An asynchronous save holds the state as it is at the call, so training can go on at once:
    `manager.save(step, args=ocp.args.Composite(params=..., replay=SaveArgs(buffer, state)))`.
    It is also a checkpointable of `orbax.checkpoint.v1`.

    `SaveArgs(replay)` saves a `ReplayBuffer` as it is at one instant during `manager.save`, with
    its key and any prefetched batch. Other threads can go on adding and sampling.
    """

    buffer: Any
    state: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.buffer, StateOwner) or self.state is not None:
            self.buffer, self.state = unwrapped(self.buffer, self.state)

    def _snapshot(self) -> AnySnapshot:
        if isinstance(self.buffer, StateOwner):
            return self.buffer._take_snapshot()
        return Snapshot(self.buffer, self.state)


@ocp.args.register_with_handler(ReplayHandler, for_restore=True)
@dataclasses.dataclass
class RestoreArgs(ocp.args.CheckpointArgs):
    """Restores what `SaveArgs` saved, with either of Orbax's APIs. See `restore`.

    `RestoreArgs(replay)` restores into that `ReplayBuffer`, with the saved key, and the item comes
    back as the same object.

    Orbax makes one without a buffer for an item that it was not told how to restore. The result is
    then a placeholder.
    """

    buffer: Any = None
    example: Any = None


@dataclasses.dataclass
class _Taken(ocp.args.CheckpointArgs):
    snapshot: AnySnapshot


def write_through_orbax(path: epath.Path, snapshot: AnySnapshot, force: bool) -> None:
    """Has Orbax commit a snapshot, together with the other processes."""
    with ocp.Checkpointer(ReplayHandler()) as checkpointer:
        checkpointer.save(path, args=_Taken(snapshot), force=force)


# This comes last: Orbax asks a registered handler about every item of the user's own saves too,
# so a module whose import fails must not have left one behind.
# Orbax stores the class's module and name, which must stay as they are wherever the class goes.
CheckpointableHandler.__module__, CheckpointableHandler.__qualname__ = _TYPE.split(".")
ocp.v1.handlers.register_handler(CheckpointableHandler)
