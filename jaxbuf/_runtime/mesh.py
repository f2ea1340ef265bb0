"""How a buffer is laid over a mesh of devices."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxbuf import _xla
from jaxbuf._state import StateArrays
from jaxbuf._storage.base import HANDLE
from jaxbuf._xla.collectives import Collectives


@dataclasses.dataclass(frozen=True)
class MeshLayout:
    """Splits streams and batches over some axes of a mesh. Without a mesh it does nothing."""

    devices: Any = None
    """The `jax.sharding.Mesh`, or None for a buffer without `sharding`."""
    shards: Collectives = dataclasses.field(default_factory=Collectives)

    @classmethod
    def of(cls, sharding: Any) -> "MeshLayout":
        if sharding is None:
            return cls()
        spec = tuple(sharding.spec) if isinstance(sharding, NamedSharding) else ()
        if not spec or not isinstance(spec[0], str | tuple) or any(spec[1:]):
            kind_of_error = ValueError if isinstance(sharding, NamedSharding) else TypeError
            raise kind_of_error(
                "sharding must name the mesh axis that splits the streams, as in "
                f"NamedSharding(mesh, PartitionSpec('data')); got {sharding!r}."
            )
        axes = (spec[0],) if isinstance(spec[0], str) else spec[0]
        count = math.prod(sharding.mesh.shape[x] for x in axes)
        return cls(sharding.mesh, Collectives(axes, count))

    def number(self, *numbers: int) -> Any:
        """Returns `StateArrays.shard` for these shards."""
        return None if self.devices is None else np.array(numbers, np.int32)

    def split(self, axis: int = 0) -> P:
        """Returns the partition spec of arrays whose `axis` is split."""
        return P(*[None] * axis, self.shards.axes or None)

    def of_state(self, state: StateArrays) -> StateArrays:
        """Returns the partition specs of a state."""
        storage = dict.fromkeys(state.storage, self.split())
        if HANDLE in storage and self.devices is not None:
            # Replicas of a shard each have a chunk store, so the handle is split over every axis.
            others = (name for name in self.devices.axis_names if name not in self.shards.axes)
            storage[HANDLE] = P((*self.shards.axes, *others))
        return StateArrays(*[self.split()] * len(state))._replace(storage=storage)  # type: ignore[arg-type]

    def run(self, function: Callable[..., Any], *arguments: tuple[Any, Any], out: Any) -> Any:
        """Runs `function` on each shard. Each argument is a value and its partition specs."""
        values = tuple(value for value, _ in arguments)
        if self.devices is None:
            return function(*jax.tree.map(_replicated, values))
        if _xla.manual_axes():
            raise ValueError(
                "A sharded buffer spreads itself over the devices, so call it under a plain jit. "
                "Inside your own pmap or shard_map, leave out sharding= and give each device a "
                "buffer of its own."
            )
        specs = tuple(spec for _, spec in arguments)
        values = jax.tree.map(self._reshard, specs, values, is_leaf=lambda x: isinstance(x, P))
        on_shards = jax.shard_map(
            function, mesh=self.devices, in_specs=specs, out_specs=out, check_vma=False
        )
        return on_shards(*values)

    def replicated(self, tree: Any) -> Any:
        """Returns `tree` in a layout that can take any reshape."""
        return self._reshard(P(), tree)

    def local_shards(self, state: StateArrays) -> dict[int, StateArrays]:
        """Returns the shards that are this process's to save, by their number, on their devices."""
        if (
            self.devices is None
        ):  # In a program that spans_processes processes, the first one has the chunks.
            cursor: Any = state.ring.cursor
            spans_processes = not getattr(cursor, "is_fully_addressable", True)
            if (
                spans_processes
                and min(x.process_index for x in cursor.devices()) != jax.process_index()
            ):
                return {}
            return {0: jax.tree.map(_local, state) if spans_processes else state}
        state = jax.device_put(state, self._shardings(state))
        numbers = self._numbers()

        def on(device: Any) -> StateArrays:
            return jax.tree.map(
                lambda x: next(s.data for s in x.addressable_shards if s.device == device),
                state,
            )

        shards = state.ring.cursor.addressable_shards
        return {numbers[x.device]: on(x.device) for x in shards if x.replica_id == 0}

    def assemble(self, load: Callable[[int], StateArrays], spread: int = 1) -> StateArrays:
        """Builds a state from the NumPy arrays that `load` returns for each shard, one at a time.

        Without a mesh there is one shard. Its first axis, that of a `pmap`, is then split over
        `spread` devices if the process has that many.
        """
        if self.devices is None:
            if not 1 < spread <= jax.local_device_count():
                return jax.device_put(load(0))
            mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:spread]), ("lanes",))
            return jax.device_put(load(0), NamedSharding(mesh, P("lanes")))
        shards = [
            jax.device_put(load(number), device) for device, number in self._numbers().items()
        ]

        axis = shards[0].ring.cursor.ndim - 1

        def join(sharding: NamedSharding, *arrays: jax.Array) -> jax.Array:
            shape = list(arrays[0].shape)
            shape[axis] *= math.prod(
                self.devices.shape[x] for x in jax.tree.leaves(sharding.spec[axis])
            )
            return jax.make_array_from_single_device_arrays(tuple(shape), sharding, list(arrays))

        return jax.tree.map(join, self._shardings(shards[0]), *shards)

    def _numbers(self) -> dict[Any, int]:
        """Returns the number of the shard on each of this process's devices."""
        places = NamedSharding(self.devices, self.split()).addressable_devices_indices_map(
            (self.shards.count,)
        )
        # Each device has a tuple of slices. One that covers all shards has no start.
        return {
            device: (slices[0].start or 0) if slices else 0 for device, slices in places.items()
        }

    def _shardings(self, state: StateArrays) -> StateArrays:
        """Returns the sharding of each of a state's arrays. Leading `vmap` axes are not split."""
        lanes = [None] * (state.ring.cursor.ndim - 1)

        def for_leaves(spec: P, tree: Any) -> Any:
            return jax.tree.map(lambda _: NamedSharding(self.devices, P(*lanes, *spec)), tree)

        return jax.tree.map(
            for_leaves, self.of_state(state), state, is_leaf=lambda x: isinstance(x, P)
        )

    def _reshard(self, spec: P, tree: Any) -> Any:
        """Lays `tree` out as `spec` says, along the mesh's explicit axes.

        Along those axes, `shard_map` refuses an argument that is laid out differently from its
        spec.
        """
        if self.devices is None or AxisType.Explicit not in self.devices.axis_types:
            return tree

        def explicit(names: Any) -> tuple[str, ...] | None:
            names = (names,) if isinstance(names, str) else names or ()
            return tuple(name for name in names if name in self.devices.explicit_axes) or None

        sharding = NamedSharding(self.devices, P(*map(explicit, spec)))
        return jax.tree.map(lambda x: jax.sharding.reshard(x, sharding), tree)


def _replicated(array: jax.Array) -> jax.Array:
    """Replicates an input, since a buffer without `sharding` is complete on every device.

    Along automatic mesh axes the compiler does that itself, but along explicit ones it does not.
    """
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=P())) if any(sharding.spec) else array


def _local(array: jax.Array) -> jax.Array:
    return array.addressable_shards[0].data
