"""A buffer's state: arrays, and a static note of the buffer and the step they belong to."""

import dataclasses
import hashlib
import json
from typing import Any, NamedTuple

from flax import struct
from jax import Array

from jaxbuf import _display
from jaxbuf._ring import Geometry, Ring
from jaxbuf._spec import Spec, show

LAYOUT_VERSION = 1
"""Raise it whenever an array of the state changes its meaning."""


class Parts(NamedTuple):
    """The arrays. Each has a leading axis that a sharded buffer splits."""

    ring: Ring
    starts: Any
    sampler: dict[str, Any]
    storage: dict[str, Any]
    counters: dict[str, Array]
    shard: Array | None = None
    """On a mesh, each shard's number. A CPU loop that asks the mesh can take twice as long."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """Everything that decides what the arrays mean."""

    name: str
    spec: Spec
    config: str
    """JSON."""

    @classmethod
    def of(cls, config: dict[str, Any], spec: Spec, geometry: Geometry) -> "Layout":
        text = json.dumps(config)
        leaves = [(leaf.path, str(leaf)) for leaf in spec.leaves]
        digest = hashlib.sha256(f"{text}{leaves}{geometry}".encode()).hexdigest()[:16]
        return cls(f"jaxbuf_layout_{LAYOUT_VERSION}_{digest}", spec, text)

    def __hash__(self) -> int:
        return hash(self.name)


@struct.dataclass
class State:
    """What a `Buffer` holds: an immutable pytree of arrays. Its fields are private.

    Always rebind it: `state = buffer.add(state, ...)`, `state, batch = buffer.sample(state, ...)`.
    """

    # The only key is the layout's name. A plain Orbax checkpoint stores keys, so one from another
    # layout fails to restore even where all shapes agree.
    _arrays: dict[str, Parts]
    _layout: Layout = struct.field(pytree_node=False)

    @classmethod
    def _of(cls, layout: Layout, parts: Parts) -> "State":
        return cls({layout.name: parts}, layout)

    @property
    def _parts(self) -> Parts:
        return self._arrays[self._layout.name]

    def _after_read(self, cursor: Array, changed: dict[str, Any] | None = None) -> "State":
        """With the cursors that a read returned, and the sampler's entries that it changed."""
        parts = self._parts
        ring, sampler = parts.ring.replace(cursor=cursor), parts.sampler | (changed or {})
        return State._of(self._layout, parts._replace(ring=ring, sampler=sampler))

    def _table(self) -> _display.Table:
        config = json.loads(self._layout.config)
        parts = (config[part]["type"] for part in ("view", "sampler", "storage"))
        title = f"State: {config['capacity']:,} rows, streams={config['streams']}, "
        leaves = self._layout.spec.leaves
        rows = [(show(leaf.path), str(list(leaf.shape)), str(leaf.dtype)) for leaf in leaves]
        return _display.Table(title + ", ".join(parts), rows)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def differences(theirs: Any, ours: Any, owner: str, name: str = "") -> list[str]:
    """Where a description that `owner` holds differs from this buffer's, in words."""
    both = isinstance(theirs, dict) and isinstance(ours, dict)
    if both and theirs.get("type") == ours.get("type"):
        return [
            found
            for key in ours | theirs
            for found in differences(theirs.get(key), ours.get(key), owner, f"{name} {key}".strip())
        ]
    if theirs == ours:
        return []
    theirs, ours = (x.get("type", x) if isinstance(x, dict) else x for x in (theirs, ours))
    return [f"{name} is {theirs} in {owner}, but {ours} here"]
