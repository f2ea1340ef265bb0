"""Writes a snapshot to a new folder, which counts as a checkpoint only once it is whole."""

import contextlib
import os

from etils import epath

from jaxbuf import _interrupts
from jaxbuf._checkpoint import finding, format, orbax_module
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.snapshot import Snapshot


def commit(path: str | os.PathLike[str], snapshot: Snapshot) -> None:
    with _interrupts.Deferred(), contextlib.closing(snapshot):
        target = Directory(path)
        try:
            (_commit_alone if snapshot.process else _commit_together)(target, snapshot)
        except OSError as error:
            if error.errno is not None and error.filename is None:  # From one of Orbax's files.
                error.filename = str(target.path)
            raise
        with contextlib.suppress(PermissionError):
            Directory(target.path.parent).sync("")  # The folder has got its name.


def _commit_together(target: Directory, snapshot: Snapshot) -> None:
    path = target.path
    exists = path.exists()
    if exists and not finding.replaceable(target):
        raise _exists(path)
    orbax_module().write_through_orbax(path, snapshot, force=exists)


def _commit_alone(target: Directory, snapshot: Snapshot) -> None:
    """Commits without Orbax, which would wait for the other processes and merge their saves."""
    own = target.path / snapshot.process
    names = [x.name for x in target.path.iterdir()] if target.path.exists() else []
    if any(not name.startswith("process-") for name in names) or (own / format.MANIFEST).exists():
        raise _exists(target.path)
    # An object store cannot rename a folder. There the manifest, which comes last, commits it.
    draft = own if target.remote else target.path / (own.name + finding.TEMPORARY)
    if draft.exists():
        draft.rmtree()
    snapshot.write(Directory(draft))
    if draft != own:
        draft.rename(own)
        target.sync("")


def _exists(path: epath.Path) -> FileExistsError:
    return FileExistsError(
        f"{path} already exists, and save overwrites nothing. Choose a new path, or let an Orbax "
        "CheckpointManager with jaxbuf.SaveArgs keep the latest few."
    )
