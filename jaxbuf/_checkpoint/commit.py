"""Writes a snapshot to a new folder, which counts as a checkpoint only once it is whole."""

import contextlib
import os
from collections.abc import Iterator

import jax
from etils import epath

from jaxbuf import _interrupts
from jaxbuf._checkpoint import finding, orbax_module
from jaxbuf._checkpoint.folder import Directory, exists
from jaxbuf._checkpoint.no_steps import KeySnapshot
from jaxbuf._checkpoint.snapshot import Snapshot

AnySnapshot = Snapshot | KeySnapshot


def commit(path: str | os.PathLike[str], snapshot: AnySnapshot) -> None:
    """Writes `snapshot` to a new checkpoint at `path`, and closes it whether or not that works."""
    with _interrupts.Deferred(), contextlib.closing(snapshot):
        target = Directory(path)
        try:
            if snapshot.process:
                _commit_alone(target, snapshot)
            else:
                _commit_together(target, snapshot)
        except OSError as error:
            if error.errno is not None and error.filename is None:  # From one of Orbax's files.
                error.filename = str(target.path)
            raise


def _commit_together(target: Directory, snapshot: AnySnapshot) -> None:
    """Commits through Orbax, together with any other processes that hold shards of the state."""
    path = target.path
    is_there = exists(path)
    if is_there and not finding.replaceable(target):
        raise _already_there(path)
    # With several processes, another may still be writing to the draft when this one fails.
    draft = path.parent / (path.name + finding.TEMPORARY) if jax.process_count() == 1 else None
    with _undone_on_failure(draft, path):
        orbax_module().write_through_orbax(path, snapshot, force=is_there)
        _sync_name(path)


def _commit_alone(target: Directory, snapshot: AnySnapshot) -> None:
    """Commits a state that only this process holds, into a subfolder for this process.

    It does not use Orbax, which would wait for the other processes and merge their saves.
    """
    own = target.path / snapshot.process
    names = [x.name for x in target.path.iterdir()] if exists(target.path) else []
    if any(not name.startswith("process-") for name in names) or finding.has_marker(own):
        raise _already_there(target.path)
    # An object store cannot rename a folder. There the manifest, which comes last, commits it.
    draft = own if target.remote else target.path / (own.name + finding.TEMPORARY)
    if exists(draft):
        draft.rmtree()
    with _undone_on_failure(draft, own):
        snapshot.write(Directory(draft))
        if draft != own:
            draft.rename(own)
            target.sync("")
        _sync_name(target.path)


def _sync_name(path: epath.Path) -> None:
    """Waits until a folder's name would survive a power cut, unless its parent is unreadable."""
    with contextlib.suppress(PermissionError):
        Directory(path.parent).sync("")


@contextlib.contextmanager
def _undone_on_failure(draft: epath.Path | None, final: epath.Path) -> Iterator[None]:
    """Removes a failed save's local draft. If the draft had become `final`, the error says so."""
    try:
        yield
    except BaseException as error:
        if draft is not None:
            Directory(draft).discard("")
        with contextlib.suppress(OSError):
            if finding.has_marker(final) and not finding.uncommitted(final):
                error.add_note(
                    f"The checkpoint at {final} was written, but may not survive a power cut."
                )
        raise


def _already_there(path: epath.Path) -> FileExistsError:
    return FileExistsError(
        f"{path} already exists, and save overwrites nothing. Choose a new path, or let an Orbax "
        "CheckpointManager with jaxbuf.SaveArgs keep the latest few."
    )
