"""What a `ReplayBuffer` saves: a checkpoint's files, and one more with its key and structure."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbuf._batch import Draw, Index
from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import format
from jaxbuf._checkpoint.folder import Folder
from jaxbuf._checkpoint.load import load
from jaxbuf._checkpoint.reading import Checkpoint
from jaxbuf._checkpoint.snapshot import Snapshot
from jaxbuf._state import State

_FILE = "replay.json"
_KEY_KINDS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


class Saved:
    """A state and a key as they are now, to be written later."""

    def __init__(self, buffer: Buffer, state: State, key: Any, ahead: Draw | None) -> None:
        self._snapshot, self._key = Snapshot(buffer, state), np.asarray(key).tolist()
        self._ahead = ahead and [np.asarray(x).tolist() for x in jax.tree.leaves(ahead)]
        tree = state._layout.spec.tree
        self.structure = tree.unflatten(range(tree.num_leaves))
        """A step whose leaves are their positions in the manifest."""

    def write(self, folder: Folder) -> None:
        try:
            structure = _to_json(self.structure)
        except TypeError:
            structure = None
        document = {"format": format.VERSION, "key": self._key, "structure": structure}
        ahead = {"ahead": self._ahead} if self._ahead else {}
        self._snapshot.write(folder, {_FILE: document | ahead})


class Loaded(NamedTuple):
    state: State
    key: np.ndarray | None
    """None for a checkpoint that `jaxbuf.save` wrote."""
    ahead: Draw | None


def read(folder: Folder, buffer: Buffer, example: Any, structure: Any = None) -> Loaded:
    """Without an `example`, steps take `structure`, or else the one in the files."""
    checkpoint = Checkpoint(folder)
    leaves = checkpoint.manifest["leaves"]
    document = format.read_json(folder, _FILE) if _FILE in checkpoint.documents else {}
    if example is None:
        structure = _from_json(document.get("structure")) if structure is None else structure
        if structure is None:
            raise ValueError(
                f"{folder.describe('')} does not say how a step is nested: it holds your own "
                "classes, or jaxbuf.save wrote it. Make the ReplayBuffer with an example."
            )
        example = jax.tree.map(lambda i: _like(leaves[i]), structure)
    key = np.array(document["key"], np.uint32) if document else None
    return Loaded(load(folder, buffer, example), key, _draw(document.get("ahead")))


def _draw(arrays: list[Any] | None) -> Draw | None:
    if arrays is None:
        return None
    dtypes = (np.int32, np.int32, np.uint32, np.float32, bool)
    fields: list[Any] = [np.array(x, dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
    return Draw(Index(*fields[:3]), *fields[3:])


def _like(leaf: dict[str, Any]) -> jax.ShapeDtypeStruct:
    kind = _KEY_KINDS.get(leaf["dtype"])
    dtype = jax.random.key(0, impl=kind).dtype if kind else jnp.dtype(leaf["dtype"])
    return jax.ShapeDtypeStruct(tuple(leaf["shape"]), dtype)


def _to_json(node: Any) -> Any:
    """Raises `TypeError` for a container that only a pickle could name."""
    if node is None or type(node) is int:
        return node
    if type(node) is dict and all(type(key) in (str, int) for key in node):
        return {"dict": [[key, _to_json(value)] for key, value in node.items()]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_to_json(value) for value in node]}
    raise TypeError(type(node))


def _from_json(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, items),) = node.items()
    if kind == "dict":
        return {key: _from_json(value) for key, value in items}
    return {"list": list, "tuple": tuple}[kind](map(_from_json, items))
