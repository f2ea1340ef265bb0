"""Finds the checkpoint in a folder, and tells a finished one from what a killed save left."""

import contextlib
import json
import re

import jax
from etils import epath

from jaxbuf._checkpoint import format
from jaxbuf._checkpoint.folder import Directory, exists, is_folder

TEMPORARY = ".orbax-checkpoint-tmp"
_PROCESS = re.compile(r"process-\d{5,}")
_BEGUN = "_CHECKPOINT_METADATA"
_COMMITTED = "commit_success.txt"
_WRITTEN = re.compile(rf"shard-\d{{5,}}|jaxbuf\.json|replay\.json|no-steps\.json|{_BEGUN}")


def process_folder() -> str:
    """Returns the subfolder for this process, for when each process saves a state of its own."""
    return f"process-{jax.process_index():05d}"


def uncommitted(path: epath.Path) -> bool:
    """Returns whether Orbax began a save in this very folder, and has not finished it."""
    # An object store cannot rename a folder, so there Orbax writes in place and then adds a file.
    if not exists(path / _BEGUN) or exists(path / _COMMITTED):
        return False
    try:
        return not json.loads((path / _BEGUN).read_text()).get("commit_timestamp_nsecs")
    except (ValueError, AttributeError):  # Locally, a power cut after the commit can leave it so.
        return Directory(path).remote


def replaceable(folder: Directory) -> bool:
    """Returns whether an existing folder holds nothing but what a killed `save` left."""
    if not is_folder(folder.path):
        return False
    names = [x.name for x in folder.path.iterdir()]
    if not names:
        return folder.remote
    return all(map(_WRITTEN.fullmatch, names)) and uncommitted(folder.path)


def has_marker(path: epath.Path) -> bool:
    """Returns whether a folder has the file that a save writes last."""
    return exists(path / format.MANIFEST) or exists(path / format.NO_STEPS)


def holds_buffer(path: epath.Path) -> bool:
    """Returns whether a buffer was saved to this very folder, even if files are now missing."""
    if has_marker(path) or exists(path / format.shard_folder(0)):
        return True
    return any(_PROCESS.fullmatch(x.name) for x in path.iterdir())


def has_begun(path: epath.Path) -> bool:
    """Returns whether Orbax began a save in this very folder."""
    with contextlib.suppress(PermissionError):  # A folder further up may be unreadable.
        return exists(path / _BEGUN)
    return False


def _unfinished(path: epath.Path) -> bool:
    """Returns whether the save of `path`, or of the manager's step around it, is unfinished."""
    above = path.parent.parent if _PROCESS.fullmatch(path.name) else path.parent
    begun = [x for x in (path, path.parent, above) if has_begun(x)]
    if not begun:
        return False
    return uncommitted(begun[0])  # The innermost save decides.


def locate(folder: Directory, *, or_no_steps: bool = False) -> Directory:
    """Returns the folder with this process's manifest. Raises if it is missing or unfinished.

    With `or_no_steps`, the folder may have `format.NO_STEPS` in place of a manifest.
    """
    path = folder.path
    if not is_folder(path):
        raise FileNotFoundError(f"There is no checkpoint at {path}: no such folder.")
    if _unfinished(path):
        raise FileNotFoundError(
            f"The checkpoint at {path} is unfinished: its save was killed, or is still running. "
            "Restore an earlier checkpoint."
        )
    if exists(path / format.MANIFEST):
        return folder
    if exists(path / format.NO_STEPS):
        if or_no_steps:
            return folder
        raise ValueError(
            f"{path} holds a ReplayBuffer that was saved before its first step, so it has only a "
            "key. Restore it with jaxbuf.RestoreArgs(replay) or replay.restore(path), or choose a "
            "later checkpoint."
        )
    if names := sorted(x.name for x in path.iterdir() if _PROCESS.fullmatch(x.name)):
        if len(names) == jax.process_count() == 1:
            return locate(Directory(path / names[0]), or_no_steps=or_no_steps)
        if process_folder() in names and len(names) in (1, jax.process_count()):
            return locate(Directory(path / process_folder()), or_no_steps=or_no_steps)
        raise ValueError(
            f"{path} holds a buffer from each of {', '.join(names)}, but this is process "
            f"{jax.process_index()} of {jax.process_count()}. Restore it with the processes that "
            f"saved it, or name the one you want, such as {path / names[0]}."
        )
    hint = "Save with jaxbuf.save or jaxbuf.SaveArgs."
    if inside := checkpoints_in(folder):
        hint = f"Did you mean {inside[-1].path}?"
    raise FileNotFoundError(
        f"{path} is not a jaxbuf checkpoint: {format.MANIFEST} is missing. {hint}"
    )


def checkpoints_in(folder: Directory, depth: int = 2) -> list[Directory]:
    """Returns the finished checkpoints in a `CheckpointManager`'s steps or items, oldest first.

    A checkpoint that has lost its manifest is included, so that the caller reports the damage.
    """
    found = []
    for path in sorted(folder.path.iterdir(), key=lambda x: (len(x.name), x.name)):
        if TEMPORARY in path.name or not (depth > 0 or _PROCESS.fullmatch(path.name)):
            continue
        # The path may be a file, an unreadable folder, or a step that its manager has just deleted.
        with contextlib.suppress(NotADirectoryError, PermissionError, FileNotFoundError):
            if _unfinished(path):
                continue
            if any(exists(path / name) for name in (format.MANIFEST, format.shard_folder(0))):
                found.append(Directory(path))
            elif depth > 0:
                found += checkpoints_in(Directory(path), depth - 1)
    return found
