"""The interface to the runtime that `Buffer`, checkpoints, datasets and `ReplayBuffer` share."""

import functools
import json
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxbuf._arrays.entries import Entries
from jaxbuf._arrays.geometry import Geometry
from jaxbuf._arrays.sum_tree import Masses
from jaxbuf._runtime.adding import StepRules
from jaxbuf._runtime.engine import Engine
from jaxbuf._runtime.mesh import MeshLayout
from jaxbuf._runtime.programs import Programs
from jaxbuf._samplers.base import Sampler
from jaxbuf._state import State, StateArrays, StateLayout, Unrestored, differences
from jaxbuf._step import advice
from jaxbuf._step.spec import Spec
from jaxbuf._storage.base import Storage
from jaxbuf._storage.door import Claim, NoClaim
from jaxbuf._views.base import View
from jaxbuf._views.steps import Steps


class Configuration(Protocol):
    """The fields of a `Buffer`, which are all that the runtime needs of one."""

    @property
    def capacity(self) -> int: ...
    @property
    def streams(self) -> int | None: ...
    @property
    def view(self) -> View: ...
    @property
    def sampler(self) -> Sampler: ...
    @property
    def storage(self) -> Storage: ...
    @property
    def sharding(self) -> NamedSharding | None: ...
    @property
    def donate(self) -> bool: ...
    def __hash__(self) -> int: ...


class Core:
    """Holds what follows from a buffer's configuration, and checks and unpacks its states."""

    def __init__(self, config: Configuration) -> None:
        self.config = config
        self.mesh = MeshLayout.of(config.sharding)
        self.streams = config.streams or 1
        self.stream_shape: tuple[int, ...] = () if config.streams is None else (config.streams,)
        """The stream axis of a step's leaves, or no axis with `streams=None`."""
        self.rows = config.capacity // self.streams
        """The rows in each stream's ring."""
        self.item = config.view._shape()
        self.by_episode = config.sampler._by_episode
        needs_flags = bool(self.item.episodes or config.view.stack or self.by_episode)
        self.takes_final = not isinstance(config.view, Steps)
        self.prioritized = any(isinstance(x, Masses) for x in self.entries(1).values())
        self.rules = StepRules(
            config.streams, self.rows, needs_flags, self.takes_final, self.prioritized
        )
        self.directory = config.storage._folder

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(config: Configuration) -> "Core":
        """Returns the one core that equal buffers share, along with its compiled programs."""
        return Core(config)

    def entries(self, streams: int) -> Entries:
        """Returns the sampler's declared state, for a shard of so many streams."""
        return self.config.sampler._entries(Geometry(streams, self.rows))

    def describe(self) -> dict[str, Any]:
        """Returns the configuration as JSON values."""
        return {
            "capacity": self.config.capacity,
            "streams": self.config.streams,
            "view": self.config.view._describe(),
            "sampler": self.config.sampler._describe(),
            "storage": self.config.storage._describe(),
            "shards": self.mesh.shards.count,
        }

    def prepare(self) -> None:
        """Checks a `Disk` directory, so that its errors are raised now and not inside a program."""
        self.config.storage._prepare()

    def programs(self, spec: Spec) -> Programs:
        """Returns the compiled programs for steps of this structure. They are cached."""
        return _programs(self, spec)

    def unpack(self, state: State, mapped: bool = False) -> tuple[Programs, StateArrays]:
        """Returns the programs and the arrays of a state, which must be usable and this buffer's.

        With `mapped` it may have the extra leading axes of `vmap` or `pmap`.
        """
        programs = self._programs_of(state)
        arrays = state._contents
        if arrays.ring.marks.ndim != 1 and not mapped:
            raise ValueError(
                "This state has extra leading axes, as one from vmap or pmap does. Call the method "
                "under the same vmap or pmap, or take one state with jax.tree.map."
            )
        if self.was_donated(state):
            raise RuntimeError(
                "This state was donated to an earlier call, which deleted it. Always rebind the "
                "state, as in `state = buffer.add(state, step)`, or use Buffer(..., donate=False)."
            )
        if not state._checked and not mapped and programs.check_present(arrays):
            state._trusted()
        return programs, arrays

    def _programs_of(self, state: State) -> Programs:
        """Returns a state's programs, after checking that it is a state of this buffer."""
        if not isinstance(state, State):
            fix = " sample returns (state, batch): unpack it." if isinstance(state, tuple) else ""
            came = repr(state) if isinstance(state, Unrestored) else type(state).__name__
            raise TypeError(f"`state` must come from Buffer.init; got {came}.{fix}")
        programs = _programs(self, state._layout.spec)
        if programs.layout.name != state._layout.name:
            found = differences(json.loads(state._layout.config), self.describe(), "the state")
            raise ValueError(f"This state belongs to another buffer: {'; '.join(found)}.")
        return programs

    def was_donated(self, state: State) -> bool:
        """Returns whether an earlier call has consumed the state's arrays."""
        marks = state._contents.ring.marks
        concrete = isinstance(marks, Array) and not isinstance(marks, jax.core.Tracer)
        return concrete and marks.is_deleted()

    def unpack_for_save(self, state: State) -> tuple[Programs, StateArrays]:
        """Unpacks a state that is to be saved, with any leading axes of `vmap` or `pmap`."""
        programs, arrays = self.unpack(state, mapped=True)
        cursor = arrays.ring.cursor
        if cursor.shape[-1:] != (self.streams,):
            raise ValueError(
                "This state holds several buffers concatenated along the first axis, as a state "
                "from shard_map does. With n devices, give the buffers their own axis: "
                "jax.tree.map(lambda x: x.reshape(n, -1, *x.shape[1:]), state). Or pass sharding= "
                "to the Buffer."
            )
        spans_processes = not (
            isinstance(cursor, np.ndarray | jax.core.Tracer) or cursor.is_fully_addressable
        )
        if cursor.ndim > 1 and spans_processes and self.mesh.devices is None:
            raise ValueError(
                "This state comes from a vmap or pmap whose members are in several processes. "
                "Save each process's members separately. To select them, use "
                "jax.experimental.multihost_utils.global_array_to_host_local_array."
            )
        programs.check_present(arrays)
        return programs, arrays

    def unflatten(self, tree: Any, leaves: list[Array]) -> State:
        """Rebuilds a state from the leaves of one that `unpack` has already checked."""
        return tree.unflatten(leaves)._trusted()

    def refill(self, used_up: State, state: State) -> None:
        """Puts the arrays of `state` into the earlier state `used_up`, whose own were donated."""
        used_up._note(_arrays=state._arrays, _refilled=True, _is_from_init=False)

    def refilled(self, state: State) -> bool:
        """Returns whether `refill` has put newer arrays into this very object."""
        return state._refilled

    def claim(self, state: State, descendants: bool = False) -> Claim:
        """Returns the claim on a state's chunks. `Offload.claim` says what `descendants` adds."""
        programs, arrays = self.unpack(state, mapped=True)
        if programs.offload is None:
            return NoClaim()
        return programs.offload.claim(arrays.storage, descendants)

    def adopt(self, state: State) -> tuple[State, Claim]:
        """Returns an equal state, and a claim on only its chunks and those of its descendants."""
        programs, arrays = self.unpack(state)
        if programs.offload is None:
            return state, NoClaim()
        storage, claim = programs.offload.adopt(arrays.storage)
        return programs.state(arrays._replace(storage=storage)), claim

    def remember_claim(self, state: State, claim: Claim) -> None:
        """Lets `close` take this very object even after its arrays were donated."""
        state._note(_claim=claim)

    def remember_init(self, state: State) -> None:
        """Marks this very object as the result of `init`, so that `close` frees its descendants."""
        offload = self._programs_of(state).offload
        claim = offload.claim_of_init(state._contents.storage) if offload else NoClaim()
        state._note(_claim=claim, _is_from_init=True)

    def close(self, state: State) -> None:
        """Frees a state's chunks, as `Buffer.close` describes."""
        programs = self._programs_of(state)
        arrays = state._contents
        if isinstance(arrays.ring.cursor, jax.core.Tracer):
            programs.close(arrays)
        elif not self.was_donated(state) and not state._is_from_init:
            jax.block_until_ready(state)
            self.claim(state, descendants=True).close()
        elif state._claim is not None:
            state._claim.close()
        else:
            raise RuntimeError(
                "This state was donated to an earlier call, which deleted it. Close the newest "
                "state, or the one that init, restore or a loader returned outside jit."
            )

    def check_view(self, view: Any) -> View:
        """Returns the view that a call names, or with None the buffer's own."""
        if view is None:
            return self.config.view
        if not isinstance(view, View):
            raise TypeError(f"view must be an instance such as jaxbuf.Slices(32); got {view!r}.")
        item = view._shape()
        needed = item.span + item.lookback
        if needed > self.rows:
            raise ValueError(
                f"An item of {view} needs {needed} rows, but each stream has only "
                f"{self.rows}. Use a shorter view."
            )
        return view

    def warn_of_pitfall(self, view: View, spec: Spec) -> None:
        """Warns if the batches that `view` makes of such steps are likely to mislead."""
        message = _pitfall(view, spec)
        if message:
            advice.warn(message)


@functools.lru_cache(maxsize=256)
def _pitfall(view: View, spec: Spec) -> str | None:
    view._check(spec)
    return view._pitfall(spec)


@functools.lru_cache(maxsize=256)
def _programs(core: Core, spec: Spec) -> Programs:
    config = core.config
    shards = core.mesh.shards
    streams = core.streams // shards.count
    engine = Engine(streams, core.rows, spec, config.view, config.sampler, config.storage, shards)
    layout = StateLayout.of(core.describe(), spec, engine.geometry)
    return Programs(engine, layout, core.mesh, config.streams is not None, config.donate)
