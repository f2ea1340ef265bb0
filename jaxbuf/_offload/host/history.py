"""A store's one history: its version, and the errors for states that have fallen behind it."""

from jaxbuf._offload.native.structs import HistoryStruct

_SUPERSEDED = (
    "This state has been superseded by a newer one: a later state of the same Host or Disk buffer "
    "{}. Once steps have left the device, always continue from the newest state. To branch a run, "
    "use jaxbuf.save and jaxbuf.restore. Under pmap or shard_map, spread the state over the "
    "devices before you fill it."
)
_LANES = (
    " Under vmap, a cond or a while_loop whose condition differs between the members of the vmap "
    "writes in all of them. Use mask= instead (with jaxbuf.flashbax, pass it to "
    "buffer.wrapped.extend)."
)
GONE = _SUPERSEDED.format("has overwritten steps that it needs") + (
    " This also happens if the state that sample or read returned is dropped before clear, or "
    f"before a write of more rows than device_steps.{_LANES} Clear all members of a vmap together."
)
_MOVED = _SUPERSEDED.format("has already moved its steps off the device, or updated them there") + (
    " This also happens when JAX runs a write a second time, so keep add and extend out of "
    "jax.checkpoint. jax_debug_nans and jax_debug_infs also run a program again, so debug with "
    f"storage=Device().{_LANES}"
)
_UPDATED = _SUPERSEDED.format("has written to the writable leaves that it needs") + (
    " This also happens if the state that sample or read returned is dropped before update."
    + _LANES
)
ABSENT = (
    "This state's chunks are not in this process: it was closed, or it was saved as a plain "
    "pytree, which leaves the chunks out. Save a Host or Disk buffer with jaxbuf.save or "
    "jaxbuf.SaveArgs."
)


class History(HistoryStruct):
    """Counts a store's changes. The store's lock guards it.

    Each change needs the current version and yields the next. So if two writes start from one
    state, only the first can go on.
    """

    version: int
    changes_since_update: int
    half_updated: int
    """Whether the native library has written some of an update's rows, and failed on others."""

    def __init__(self) -> None:
        super().__init__(changes_since_update=2**32)
        self.closed = False

    def check_not_closed(self) -> None:
        if self.closed:
            raise RuntimeError(ABSENT)

    def check_current(self, version: int) -> None:
        self.check_not_closed()
        if version != self.version:
            raise RuntimeError(_MOVED)

    def check_not_updated(self, version: int) -> None:
        """Raises if the writable leaves have been written since the store had `version`."""
        if self.half_updated or (self.version - version) % 2**32 > self.changes_since_update:
            raise RuntimeError(_UPDATED)

    def advance(self, version: int, updates: bool = False) -> int:
        """Moves on from `version`, which must be the current one, and returns the next."""
        self.check_current(version)
        self.version = (version + 1) % 2**32
        self.changes_since_update = 0 if updates else self.changes_since_update + 1
        self.half_updated = False
        return self.version
