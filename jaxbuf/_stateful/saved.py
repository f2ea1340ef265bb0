"""Saves and loads a `ReplayBuffer`: a checkpoint's files, and one more that holds its key."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbuf._batch import Draw, Index
from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import format
from jaxbuf._checkpoint.folder import Folder
from jaxbuf._checkpoint.load import load, opened
from jaxbuf._checkpoint.snapshot import Snapshot
from jaxbuf._state import State

_FILE = "replay.json"


def take(buffer: Buffer, state: State, key: Any, ahead: Draw | None) -> Snapshot:
    """Returns a snapshot of a state, a key and the draw made ahead, to be written later."""
    document = {"format": format.VERSION, "key": jax.device_get(key).tolist()}
    if ahead is not None:
        document["ahead"] = [x.tolist() for x in jax.device_get(jax.tree.leaves(ahead))]
    return Snapshot(buffer, state, {_FILE: document})


class Loaded(NamedTuple):
    state: State
    key: np.ndarray | None
    """None for a checkpoint that `jaxbuf.save` wrote."""
    ahead: Draw | None


def read(folder: Folder, buffer: Buffer, example: Any, known_nesting: Any = None) -> Loaded:
    """Loads what `take` saved. `example` and `known_nesting` mean what they do for `load`."""
    with opened(folder, buffer) as checkpoint:
        if checkpoint.lanes:
            raise ValueError(
                f"{folder.describe('')} holds one buffer for each member of a vmap or pmap of "
                f"shape {checkpoint.lanes}, but a ReplayBuffer holds only one. Use jaxbuf.restore "
                "and assign one member's state to `.state`, or merge the buffers with "
                "jaxbuf.datasets.load_checkpoint."
            )
        document = checkpoint.document(_FILE) if _FILE in checkpoint.documents else {}
        key = np.array(document["key"], np.uint32) if document else None
        ahead = _draw(document.get("ahead"))
        return Loaded(load(checkpoint, buffer, example, known_nesting), key, ahead)


def _draw(arrays: list[Any] | None) -> Draw | None:
    if arrays is None:
        return None
    dtypes = (np.int32, np.int32, np.uint32, np.float32, bool)
    fields: list[Any] = [np.array(x, dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
    return Draw(Index(*fields[:3]), *fields[3:])
