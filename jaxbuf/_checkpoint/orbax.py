"""The handlers for Orbax's two APIs. Orbax supplies commits, background saves and retention."""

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

_TYPE = "jaxbuf.ReplayHandler"  # Stored in checkpoints, so it must stay as it is.
_attempts: collections.Counter[str] = collections.Counter()
"""How often each path was saved to, so that every save's barrier has a name of its own."""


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
    """Saves and restores a buffer as one item of a `Checkpointer` or a `CheckpointManager`."""

    @classmethod
    def typestr(cls) -> str:
        return _TYPE

    def save(self, directory: epath.Path, args: "SaveArgs | _Taken") -> None:
        _write(args.snapshot if isinstance(args, _Taken) else args._snapshot(), directory)

    async def async_save(self, directory: epath.Path, args: "SaveArgs") -> list[Any]:
        with orbax_failure.looking_up():
            commit_future = ocp.future.CommitFutureAwaitingContractedSignals
        # The snapshot is taken now, but written later, once Orbax has made the directory.
        snapshot = args._snapshot()

        async def write() -> None:
            await asyncio.to_thread(_write, snapshot, directory)

        return [commit_future(write(), name="jaxbuf")]

    def restore(self, directory: epath.Path, args: Any = None) -> Any:
        if not args or args.buffer is None:
            return _restore(directory, None)
        return _restore(directory, args)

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
    """Saves a buffer through your own Orbax `CheckpointManager` or checkpointer.

    Use it to save the buffer in the same step as your agent:

    ```python
    replay = jaxbuf.SaveArgs(buffer, state)
    manager.save(step, args=ocp.args.Composite(params=..., replay=replay))
    ```

    The checkpoint includes the steps that `Host` or `Disk` keeps off the device. An asynchronous
    save holds the state as it is at the call, so training can go on at once. A `SaveArgs` is also a
    checkpointable of `orbax.checkpoint.v1`.

    `SaveArgs(replay)` saves a `ReplayBuffer` as it is at one instant during `manager.save`, with
    its random key and any prefetched batch. Other threads can go on adding and sampling.

    Args:
        buffer: A `Buffer`, a buffer from `jaxbuf.flashbax`, or a `ReplayBuffer`.
        state: The state to save. Leave it out for a `ReplayBuffer`, which keeps its own.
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
    """Restores what `SaveArgs` saved, through either of Orbax's APIs.

    With a `Buffer`, the restored item is its state, and the rules of `restore` apply.
    `RestoreArgs(replay)` restores the steps and the saved random key into that `ReplayBuffer`, and
    the restored item is that same object.

    Args:
        buffer: The `Buffer`, buffer from `jaxbuf.flashbax` or `ReplayBuffer` to restore for. Orbax
            leaves it out for an item that it was not told how to restore. The restored item is then
            only a placeholder.
        example: As for `restore`.
    """

    buffer: Any = None
    example: Any = None


@dataclasses.dataclass
class _Taken(ocp.args.CheckpointArgs):
    """The argument with which `write_through_orbax` gives Orbax a snapshot that already exists."""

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
