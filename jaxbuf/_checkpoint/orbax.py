"""The handlers for Orbax's two APIs. It supplies commits, background saves and retention."""

import asyncio
import collections
import dataclasses
import functools
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, runtime_checkable

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import finding, format
from jaxbuf._checkpoint.commit import commit
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.load import load, opened
from jaxbuf._checkpoint.snapshot import Snapshot
from jaxbuf._runtime.core import Core
from jaxbuf._state import State, Unrestored

_TYPE = "jaxbuf.ReplayHandler"  # Stored in checkpoints, so it must not follow the module.
_attempts: collections.Counter[str] = collections.Counter()


@runtime_checkable
class Wrapper(Protocol):
    """Another interface to a `Buffer`, as in `jaxbuf.flashbax`. Its states have `wrapped` too."""

    @property
    def wrapped(self) -> Buffer: ...

    def wrap(self, state: State) -> Any: ...


def _write(snapshot: Snapshot, directory: epath.Path) -> None:
    snapshot.write(Directory(directory / snapshot.process if snapshot.process else directory))


def _restore(directory: epath.Path, args: Any) -> State | Unrestored:
    if not isinstance(args, RestoreArgs):
        return Unrestored(str(directory))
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
        snapshot = args._snapshot()  # It is taken now; the directory exists when the future runs.

        async def write() -> None:
            await asyncio.to_thread(_write, snapshot, directory)

        return [ocp.future.CommitFutureAwaitingContractedSignals(write(), name="jaxbuf")]

    def restore(self, directory: epath.Path, args: Any = None) -> State | Unrestored:
        return _restore(directory, args if args and args.buffer is not None else None)

    def metadata(self, directory: epath.Path) -> dict[str, Any]:
        return _manifest(directory)


def _barrier(name: str) -> Callable[[], Awaitable[None]]:
    """Returns a function that waits for the other processes that take part in a v1 save."""
    if jax.process_count() == 1:
        return functools.partial(asyncio.sleep, 0)
    context = sys.modules[ocp.v1.Context.__module__].get_context()  # It has no public name.
    _attempts[name] += 1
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
        snapshot, wait_for_all = checkpointable._snapshot(), _barrier(str(directory.path))

        async def write() -> None:
            await asyncio.to_thread(_write, snapshot, await directory.await_creation())
            await wait_for_all()  # Orbax commits as soon as its primary process has returned.

        return write()

    async def load(self, directory: epath.Path, abstract_checkpointable: Any = None) -> Any:
        async def read() -> State | Unrestored:
            return _restore(directory, abstract_checkpointable)

        return read()

    async def metadata(self, directory: epath.Path) -> Unrestored:
        return Unrestored(str(directory))

    def is_handleable(self, checkpointable: Any) -> bool:
        return isinstance(checkpointable, SaveArgs)

    def is_abstract_handleable(self, abstract_checkpointable: Any) -> bool:
        return isinstance(abstract_checkpointable, RestoreArgs | Unrestored)


# Orbax stores the class's module and name, which must stay as they are wherever the class goes.
CheckpointableHandler.__module__, CheckpointableHandler.__qualname__ = _TYPE.split(".")
ocp.v1.handlers.register_handler(CheckpointableHandler)


@ocp.args.register_with_handler(ReplayHandler, for_save=True)
@dataclasses.dataclass
class SaveArgs(ocp.args.CheckpointArgs):
    """Saves a state, with its chunks, through your own `CheckpointManager` or checkpointer.

    An asynchronous save holds the state as it is at the call, so training can go on at once:
    `manager.save(step, args=ocp.args.Composite(params=..., replay=SaveArgs(buffer, state)))`.
    It is also a checkpointable of `orbax.checkpoint.v1`.
    """

    buffer: Any
    state: Any

    def __post_init__(self) -> None:
        if isinstance(self.buffer, Wrapper):
            self.buffer, self.state = (
                self.buffer.wrapped,
                getattr(self.state, "wrapped", self.state),
            )
        if not isinstance(self.buffer, Buffer):
            raise TypeError(f"`buffer` must be a jaxbuf.Buffer; got {type(self.buffer).__name__}.")
        Core.of(self.buffer).open_whole(self.state)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.buffer, self.state)


@ocp.args.register_with_handler(ReplayHandler, for_restore=True)
@dataclasses.dataclass
class RestoreArgs(ocp.args.CheckpointArgs):
    """Restores what `SaveArgs` saved, with either of Orbax's APIs. See `restore`.

    Orbax makes one without a buffer for an item that it was not told how to restore. The result is
    then a placeholder.
    """

    buffer: Any = None
    example: Any = None


@dataclasses.dataclass
class _Taken(ocp.args.CheckpointArgs):
    snapshot: Snapshot


def write_through_orbax(path: epath.Path, snapshot: Snapshot, force: bool) -> None:
    """Has Orbax commit a snapshot, together with the other processes."""
    with ocp.Checkpointer(ReplayHandler()) as checkpointer:
        checkpointer.save(path, args=_Taken(snapshot), force=force)


def save(path: str | os.PathLike[str], buffer: Buffer | Wrapper, state: Any) -> None:
    """Writes a checkpoint that is complete in itself, and returns when it is on disk.

    `path` must not exist yet. Sealed chunks are hard-linked where the filesystem allows it, and
    otherwise copied. All processes that a buffer is sharded over call it, with one path. Processes
    with a buffer each may use one path, or one each. A state with the leading axes of `vmap` or
    `pmap` is saved whole, and is restored with them.
    """
    commit(path, SaveArgs(buffer, state)._snapshot())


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
    if isinstance(buffer, Wrapper):
        return buffer.wrap(restore(path, buffer.wrapped, example))
    with opened(Directory(path), buffer) as checkpoint:
        return load(checkpoint, buffer, example)
