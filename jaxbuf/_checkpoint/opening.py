"""Rebuilds a buffer, as well as its state, from a checkpoint alone."""

import contextlib
import dataclasses
import os
from typing import Any

from jaxbuf import _interrupts
from jaxbuf._arrays.table import SMALL_LEAF_BYTES
from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import finding, format, load, managers, nesting, structure
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.reading import Checkpoint
from jaxbuf._files import system
from jaxbuf._offload import Host, InPlace
from jaxbuf._state import State
from jaxbuf._step.spec import Step
from jaxbuf._storage.base import Storage
from jaxbuf._storage.device import Device


def open(
    path: str | os.PathLike[str], *, storage: Storage | None = None, example: Step = None
) -> tuple[Buffer, State]:
    """Opens a checkpoint without needing the configuration of the buffer that saved it.

    It rebuilds the buffer on one device, after checking the checkpoint's files. Use it to look at
    saved steps, or to sample from them.

    Steps that `Host` or `Disk` had moved off the device are sampled straight from the checkpoint's
    files, which are never changed. So the checkpoint can be larger than memory, and its folder can
    be read-only. Keep the folder for as long as you use the state. Steps that you add or update go
    to host memory. On Windows, and from an object store, all the steps are read into memory
    instead.

    Args:
        path: A checkpoint, as for `restore`. It can also be a step of a `CheckpointManager` that
            holds one buffer, or the manager's folder, which means its newest finished step.
        storage: A storage to restore the steps into, as `restore` would, instead of sampling them
            from the checkpoint's files.
        example: One step, as for `Buffer.init`. Give it if a step holds your own classes, which
            otherwise come back as dicts.

    Returns:
        The buffer and its state.

    Raises:
        FileNotFoundError: If there is no finished checkpoint at `path`, or it lacks a file.
        ValueError: If a file is damaged, or `path` holds several buffers.
    """
    with _interrupts.Deferred():
        folder = finding.locate(managers.buffer_in(Directory(path)))
        checkpoint = Checkpoint(folder)
    buffer = structure.buffer_of(checkpoint.manifest)
    in_place = system.IS_POSIX and not folder.remote
    storage = _saved_storage(checkpoint, in_place) if storage is None else storage
    buffer = dataclasses.replace(buffer, storage=storage)
    source: Any = (
        load.opened(folder, buffer) if folder.remote else contextlib.nullcontext(checkpoint)
    )
    with _interrupts.Deferred(), source as checkpoint:
        nested = nesting.resolve(checkpoint, or_dicts=True) if example is None else None
        return buffer, load.load(checkpoint, buffer, example, nested, same_buffer=True)


def _saved_storage(checkpoint: Checkpoint, in_place: bool) -> Storage:
    """Returns a storage whose chunks have the form of the saved ones, and that writes no file."""
    saved = checkpoint.manifest["buffer"]["storage"]
    if "device_steps" not in saved:
        return Device()
    with format.blaming(checkpoint.folder, format.MANIFEST):
        options = {
            name: _leaves_named(saved[name], checkpoint.manifest)
            for name in ("resident", "compress", "writable")
            if saved.get(name)
        }
        with format.refusing(*format.ARGUMENT_ERRORS):
            host = Host(device_steps=saved["device_steps"], **options)
    if not in_place:
        return host
    files = (x.description for shard in range(checkpoint.shards) for x in checkpoint.steps(shard))
    chunks = [x for x in files if x["block_rows"]]
    if not chunks:
        return host
    block = chunks[0]["block_rows"]
    most = max(x["rows"] for x in chunks)
    sizes = [leaf["bytes"] for leaf in checkpoint.manifest["leaves"]]
    shared = (x["leaves"] for x in chunks if len(x["leaves"]) > 1)
    joined = any(sizes[leaf] > SMALL_LEAF_BYTES for leaves in shared for leaf in leaves)
    return InPlace(**vars(host), block_rows=block, chunk_blocks=-(-most // block), joined=joined)


def _leaves_named(names: Any, manifest: dict[str, Any]) -> Any:
    """Converts a saved option of a storage, which is True or a list of names, to its argument."""
    if names is True:
        return True
    are_names = type(names) is list and all(type(name) is str for name in names)
    format.need(are_names, f"{names!r:.80} is not a list of leaves")
    return [structure.path_named(name, manifest) for name in names]
