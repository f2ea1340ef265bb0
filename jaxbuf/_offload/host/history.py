"""A store's one history: its version, and the errors for states that have fallen behind it."""

from jaxbuf._offload.native.structs import HistoryStruct

_SUPERSEDED = (
    "This state has been superseded: a later state of the same Host or Disk buffer {}. Such a "
    "buffer has one live history once steps have left the device. Always rebind the state; to "
    "branch, use jaxbuf.save and jaxbuf.restore; under pmap or shard_map, spread the state over "
    "the devices before you fill it."
)
_LANES = (
    " Under vmap, a cond or a while_loop that differs between lanes writes in all of them: use "
    "mask= instead, which for jaxbuf.flashbax is on buffer.wrapped.extend."
)
GONE = _SUPERSEDED.format("has overwritten steps that it needs") + (
    " This also happens if the state that sample or read returned is dropped before clear, or "
    f"before a write of more rows than device_steps.{_LANES} Clear all lanes together."
)
_MOVED = _SUPERSEDED.format("has already moved its steps off the device, or updated them there") + (
    " The same happens when JAX runs a write a second time: keep add and extend out of "
    "jax.checkpoint, and with jax_debug_nans or jax_debug_infs, which repeat a program that gave "
    f"such a value, look for that value with storage=Device().{_LANES}"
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
