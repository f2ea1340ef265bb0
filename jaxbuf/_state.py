"""A buffer's state: its arrays, and a static description of the buffer and step they belong to."""

import dataclasses
import hashlib
import json
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import serialization, struct
from jax import Array

from jaxbuf import _display
from jaxbuf._arrays.geometry import Geometry
from jaxbuf._step.spec import Spec, show
from jaxbuf._storage.base import HANDLE
from jaxbuf._storage.door import Claim
from jaxbuf._timeline.cuts import EpisodeCuts
from jaxbuf._timeline.ring import Ring

LAYOUT_VERSION = 2
"""Raise it whenever an array of the state changes its meaning."""


class StateArrays(NamedTuple):
    """The arrays of a state. Each has a leading axis, which a sharded buffer splits."""

    ring: Ring
    starts: Any
    """The state of `StridedStarts` or of `EpisodeStarts`."""
    cuts: EpisodeCuts | None
    """Where the starts pass from one episode to the next, if the sampler draws by episode."""
    entries: dict[str, Any]
    """The sampler's state by name, and on a mesh also the count of misplaced updates."""
    storage: dict[str, Any]
    """The arrays of the `ShardStorage`, which hold the steps."""
    shard: Array | None = None
    """Each shard's number, on a mesh. Asking the mesh for it can double a CPU loop's time."""

    def changed(self, cursor: Array, entries: dict[str, Any]) -> "StateArrays":
        """Returns the arrays after a read, which changes only the cursors and some entries."""
        return self._replace(ring=self.ring.replace(cursor=cursor), entries=self.entries | entries)


@dataclasses.dataclass(frozen=True)
class StateLayout:
    """Everything that decides what the arrays mean."""

    name: str
    """A digest of the other fields and the geometry. States with equal names are compatible."""
    spec: Spec
    config: str
    """The buffer's description, as JSON."""

    @classmethod
    def of(cls, config: dict[str, Any], spec: Spec, geometry: Geometry) -> "StateLayout":
        text = json.dumps(config)
        leaves = [(leaf.path, str(leaf)) for leaf in spec.leaves]
        digest = hashlib.sha256(f"{text}{leaves}{geometry}".encode()).hexdigest()[:16]
        return cls(f"jaxbuf_layout_{LAYOUT_VERSION}_{digest}", spec, text)

    def table(self, holder: str) -> _display.LeafTable:
        """Returns the table of leaves that the `repr` of the class named `holder` shows."""
        config = json.loads(self.config)
        parts = (config[part]["type"] for part in ("view", "sampler", "storage"))
        title = f"{holder}: {config['capacity']:,} rows, streams={config['streams']}, "
        leaves = self.spec.leaves
        rows = [(show(leaf.path), str(list(leaf.shape)), str(leaf.dtype)) for leaf in leaves]
        return _display.LeafTable(title + ", ".join(parts), rows)

    def __hash__(self) -> int:
        return hash(self.name)


@struct.dataclass
class State:
    """Holds the contents of a `Buffer`, as an immutable pytree of arrays.

    `Buffer.init` creates one. Its fields are private, so use the buffer's methods to look inside.
    Always continue with the state that a method returns, as in `state = buffer.add(state, ...)` and
    `state, batch = buffer.sample(state, ...)`.
    """

    # The only key is the layout's name. A plain Orbax checkpoint stores keys, so one from another
    # layout fails to restore even where all shapes agree.
    _arrays: dict[str, StateArrays]
    _layout: StateLayout = struct.field(pytree_node=False)

    # These describe one Python object and are no part of the pytree, so a state that JAX has
    # rebuilt has the defaults. `_note` sets them.
    _checked: ClassVar[bool] = False
    """Whether this process is known to have the state's chunks, so that no call checks again."""
    _claim: ClassVar[Claim | None] = None
    """The claim through which `close` frees the chunks, even after the arrays were donated."""
    _is_from_init: ClassVar[bool] = False
    """Whether `init` returned it, so that `close` frees all that stems from it."""
    _refilled: ClassVar[bool] = False
    """Whether a failed call has put newer arrays into it."""

    def _note(self, **attributes: Any) -> None:
        """Sets attributes on this one object, although the dataclass is frozen."""
        vars(self).update(attributes)

    def _trusted(self) -> "State":
        """Marks this object as `_checked`, and returns it."""
        object.__setattr__(self, "_checked", True)
        return self

    def _refuse_offloaded(self, how: str) -> None:
        """Raises if the state has steps off the device, which copying it by `how` would miss."""
        if isinstance(self._contents.storage.get(HANDLE), Array | np.ndarray):
            raise TypeError(
                f"{how} would leave out the steps of a Host or Disk state that are off the device. "
                "Use jaxbuf.save or jaxbuf.SaveArgs, and restore that for an independent copy. A "
                "ReplayBuffer can be pickled and copied whole."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse_offloaded("pickle and deepcopy")
        return State, (self._arrays, self._layout)

    def __copy__(self) -> "State":
        return State(dict(self._arrays), self._layout)

    @property
    def _contents(self) -> StateArrays:
        return self._arrays[self._layout.name]

    def __repr__(self) -> str:
        return self._layout.table("State").text()

    def _repr_html_(self) -> str:
        return self._layout.table("State").html()


def _state_dict(state: State) -> dict[str, Any]:
    state._refuse_offloaded("flax.serialization")
    return {"_arrays": serialization.to_state_dict(state._arrays)}


def _from_state_dict(state: State, saved: dict[str, Any]) -> State:
    return State(serialization.from_state_dict(state._arrays, saved["_arrays"]), state._layout)


serialization.register_serialization_state(State, _state_dict, _from_state_dict, override=True)


@dataclasses.dataclass(frozen=True)
class Unrestored:
    """Stands in for a buffer's state when Orbax restores it without `jaxbuf.RestoreArgs`."""

    path: str

    def __repr__(self) -> str:
        return f"<a jaxbuf checkpoint, not restored: use jaxbuf.restore({self.path!r}, buffer)>"


def differences(theirs: Any, ours: Any, owner: str, name: str = "") -> list[str]:
    """Lists, for an error message, how another buffer's description differs from this one's.

    `owner` says where `theirs` comes from, such as "the state". `name` is the path of the part that
    is being compared.
    """
    both_are_dicts = isinstance(theirs, dict) and isinstance(ours, dict)
    if both_are_dicts and theirs.get("type") == ours.get("type"):
        return [
            found
            for key in ours | theirs
            for found in differences(theirs.get(key), ours.get(key), owner, f"{name} {key}".strip())
        ]
    if theirs == ours:
        return []
    theirs, ours = (x.get("type", x) if isinstance(x, dict) else x for x in (theirs, ours))
    if name == "view reward":
        words = {None: "a function", False: "absent"}
        theirs, ours = (words.get(x, f"the leaf '{x}'") for x in (theirs, ours))
    if name == "view discount":
        words = {None: "absent", True: "a function"}
        theirs, ours = (words.get(x, f"the leaf '{x}'") for x in (theirs, ours))
    return [f"{name} is {theirs} in {owner}, but {ours} here"]
