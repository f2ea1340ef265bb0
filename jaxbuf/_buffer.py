"""`Buffer`: wires one view, one sampler and one storage together, and checks every call."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxbuf import _arguments, _inputs, _interrupts, _ring, _xla
from jaxbuf._batch import Batch, Draw, Index
from jaxbuf._engine import Engine, Input
from jaxbuf._mesh import Spread
from jaxbuf._programs import Programs
from jaxbuf._samplers.base import Sampler
from jaxbuf._samplers.uniform import Uniform
from jaxbuf._spec import Spec
from jaxbuf._state import Layout, Parts, State, Unrestored, differences
from jaxbuf._storage.base import Memory, Storage
from jaxbuf._storage.device import Device
from jaxbuf._views.base import View
from jaxbuf._views.stack import stacked_leaves
from jaxbuf._views.steps import Steps


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A replay buffer: frozen, hashable configuration whose methods are pure functions of a state.

    Always rebind the state, also after `sample`. The methods work inside `jit`, `scan`, `cond` and
    `while_loop`; outside, each is compiled once per shape. Below, `[S]` is the stream axis.

    >>> buffer = jaxbuf.Buffer(1000)
    >>> state = buffer.init({"obs": jnp.zeros(3), "reward": 0.0})
    >>> state = buffer.add(state, {"obs": jnp.ones(3), "reward": 1.0})
    >>> state, batch = buffer.sample(state, jax.random.key(0), 32)
    >>> batch.data["obs"].shape
    (32, 3)

    Args:
        capacity: The rows over all streams. Each stream is a ring of `capacity // streams`.
        streams: Parallel environments, each its own timeline. None is one stream whose inputs have
            no stream axis.
        view: What one item is: `Steps`, `Slices`, `Episodes` or `Transitions`.
        sampler: Which items are drawn: `Uniform`, `Prioritized`, `WithoutReplacement` or `Online`.
        storage: Where the bytes live: `Device`, `Host` or `Disk`. It never changes a batch.
        sharding: Splits the streams, and each batch, over an axis of a mesh.
        donate: Whether methods that write consume the state they are given outside jit, instead of
            copying it.
    """

    capacity: int
    _: dataclasses.KW_ONLY
    streams: int | None = None
    view: View = dataclasses.field(default_factory=Steps)
    sampler: Sampler = dataclasses.field(default_factory=Uniform)
    storage: Storage = dataclasses.field(default_factory=Device)
    sharding: NamedSharding | None = None
    donate: bool = True

    def __post_init__(self) -> None:
        _arguments.settle(self, capacity=_arguments.integer("capacity", self.capacity))
        if self.streams is not None:
            _arguments.settle(self, streams=_arguments.integer("streams", self.streams))
        _arguments.one_of("donate", self.donate, True, False)
        for name, kind, example in (
            ("view", View, "Slices(32)"),
            ("sampler", Sampler, "Prioritized()"),
            ("storage", Storage, "Device()"),
        ):
            if not isinstance(part := getattr(self, name), kind):
                raise TypeError(
                    f"{name} must be an instance such as jaxbuf.{example}; got {part!r}."
                )
        streams, needed = self.streams or 1, self.view._span + self.view._lookback
        if self._rows < needed:
            raise ValueError(
                f"capacity {self.capacity} over {streams} stream(s) gives rings of {self._rows} "
                f"rows, but one item needs {needed}. Raise the capacity to {needed * streams} or "
                "more."
            )
        if streams % (shards := Spread.of(self.sharding).peers.count):
            raise ValueError(
                f"streams={self.streams} does not divide over {shards} "
                f"shards. Use a multiple of {shards}."
            )
        crossing = self.sampler._by_episode and not self.view._episodic
        if crossing and self.view._stride >= _ring.EPISODE_NUMBERS:
            raise ValueError(
                f"Sampling over episodes needs a stride below {_ring.EPISODE_NUMBERS} when slices "
                f"cross them; got {self.view._stride}."
            )

    def __deepcopy__(self, memo: Any) -> "Buffer":
        return self  # It is immutable, and the devices of a mesh cannot be copied.

    def init(self, example: Any) -> State:
        """An empty state. Works inside jit.

        Args:
            example: One step, without a stream axis: any pytree of arrays, Python scalars or
                `ShapeDtypeStruct`s. It fixes the structure, shapes and dtypes.
        """
        programs = _programs(self, Spec.of(example))
        with _interrupts.Deferred():
            if not _xla.tracing():
                self.storage._prepare()
            return State._of(programs.layout, programs.init())

    def add(
        self,
        state: State,
        step: Any,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
    ) -> State:
        """Appends one step per stream.

        Args:
            state: Consumed, outside jit, unless `donate=False`.
            step: `[S, ...]`: an observation, the action taken there and the reward that followed.
            terminated: `[S]`: what `env.step` returned for that action.
            truncated: `[S]`: likewise. Where both are set, the step is terminated.
            final: Part of a step, such as `{"obs": next_obs}`. Where a flag is set it is stored as
                a closing row after the step, with the other leaves zero.
            mask: `[S]`: a stream whose mask is false is left as it is.
        """
        programs, parts = self._open(state)
        checked = self._input(state._layout.spec, step, (terminated, truncated, mask), final, False)
        return State._of(state._layout, programs.add(parts, checked))

    def extend(
        self,
        state: State,
        steps: Any,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
    ) -> State:
        """`add` for `[T, S, ...]`, time first as `lax.scan` stacks it. Equal to T adds."""
        programs, parts = self._open(state)
        checked = self._input(state._layout.spec, steps, (terminated, truncated, mask), final, True)
        return State._of(state._layout, programs.extend(parts, checked))

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: int | tuple[int, ...],
        *,
        gamma: ArrayLike | None = None,
        online: bool = True,
    ) -> tuple[State, Batch]:
        """Draws a batch. Rows that the buffer cannot supply are masked.

        Args:
            state: Not consumed, but go on with the one that is returned: that keeps a compiled
                loop from copying the ring, and carries an epoch or a queue forward.
            key: A typed or legacy PRNG key.
            batch_size: A number, or a shape such as `(updates, batch)` for several batches as if
                from successive calls.
            gamma: For `Transitions`: replaces its gamma, and may be traced.
            online: For `Online`: False draws from the fallback alone, for evaluation.
        """
        programs, parts = self._open(state)
        request = self._request(programs, batch_size, online)
        cursor, changed, batch = programs.sample(
            parts, _inputs.key(key), self._gamma(gamma), *request
        )
        return state._after_read(cursor, changed), batch

    def draw(
        self, state: State, key: Array, batch_size: int | tuple[int, ...], *, online: bool = True
    ) -> tuple[State, Draw]:
        """The first half of `sample`: picks items, and leaves reading them to `read`.

        `Disk` starts to fetch their rows in the background, so draw the next batch before you train
        on this one. A draw that is never read does no harm. The arguments are those of `sample`.
        """
        programs, parts = self._open(state)
        request = self._request(programs, batch_size, online)
        cursor, changed, drawn = programs.draw(parts, _inputs.key(key), *request)
        return state._after_read(cursor, changed), drawn

    def read(
        self, state: State, items: Draw | Index, *, gamma: ArrayLike | None = None
    ) -> tuple[State, Batch]:
        """The second half of `sample`: some items, with their steps as they are now.

        An item is masked, with probability 0, if a row that it needs has been overwritten, or if
        its row starts no item. On a sharded buffer each shard serves its own part of `items`.

        Args:
            state: As for `sample`.
            items: A `Draw`; or an `Index`, whose items get the probability `1 / num_items`.
            gamma: As for `sample`.
        """
        programs, parts = self._open(state)
        items = _inputs.items(items)
        self._rows_index(programs, items.index if isinstance(items, Draw) else items)
        cursor, batch = programs.read(parts, items, self._gamma(gamma))
        return state._after_read(cursor), batch

    def sample_future(
        self, state: State, key: Array, index: Index, *, gamma: ArrayLike | None = None
    ) -> tuple[State, Batch]:
        """For each item, one row after its first in the same episode: a hindsight goal.

        The batch holds single steps, whatever the view; a closing row can be one. It is masked
        where the index is stale or no later row exists. `probability` is the chance of that row.

        Args:
            state: As for `sample`.
            key: A typed or legacy PRNG key.
            index: `batch.index`.
            gamma: None draws uniformly. Otherwise the row d steps on has a chance in proportion to
                `gamma ** d`, among those that exist.
        """
        programs, parts = self._open(state)
        index = self._rows_index(programs, index)
        cursor, batch = programs.sample_future(parts, _inputs.key(key), _inputs.gamma(gamma), index)
        return state._after_read(cursor), batch

    def update_priorities(self, state: State, index: Index, priorities: ArrayLike) -> State:
        """Sets the priorities of sampled items. Without a prioritized sampler it does nothing.

        Stale and masked items are skipped, and among repeats the largest wins. NaN and infinite
        priorities are ignored, and counted in `stats`.
        """
        programs, parts = self._open(state)
        index = _inputs.index(index)
        priorities = _inputs.priorities(priorities, index._slot.shape)
        if not self.sampler._prioritized or not index._slot.size:
            return state
        return State._of(state._layout, programs.update_priorities(parts, index, priorities))

    def update(
        self, state: State, index: Index, fields: Any, *, mask: ArrayLike | None = None
    ) -> State:
        """Overwrites some leaves at the steps that were sampled; for `Transitions`, the first step.

        Padding, masked and stale rows write nothing. Among repeats of a row the last in row-major
        order wins. Stacked leaves are refused, and on `Host` and `Disk` all but `resident` ones.

        Args:
            state: Consumed, outside jit, unless `donate=False`.
            index: `batch.index`.
            fields: Part of a step, shaped as in `batch.data`.
            mask: Shaped as `batch.mask`, or one per item.
        """
        programs, parts = self._open(state)
        index, spec = self._rows_index(programs, index), state._layout.spec
        items, length = index._slot.shape, self.view._length
        rows = items if length is None else (*items, length)
        hint = f"the index and the view make the leading axes {rows}"
        stacked, fixed = stacked_leaves(self.view._stacks, spec), self.storage._fixed(spec)
        leaves = _inputs.writable(spec, fields, rows, hint, stacked, fixed)
        mask = _inputs.flag(mask, (rows, items), "mask", hint)
        if not leaves or not index._slot.size:
            return state
        return State._of(state._layout, programs.update(parts, index, leaves, mask))

    def truncate(self, state: State, mask: ArrayLike | None = None) -> State:
        """Ends each stream's open episode as truncated: for a resume with fresh environments.

        With a `[S]` mask, only where that is true.
        """
        programs, parts = self._open(state)
        mask = _inputs.flag(mask, (self._stream_shape,), "mask", f"streams={self.streams}")
        return State._of(state._layout, programs.truncate(parts, mask))

    def size(self, state: State) -> Array:
        """The stored rows, closing rows included."""
        programs, parts = self._open(state)
        return programs.stat(parts, "size")

    def num_items(self, state: State) -> Array:
        """The valid items, or with `Online(None)` those that are waiting."""
        programs, parts = self._open(state)
        return programs.stat(parts, "num_items")

    def can_sample(self, state: State, min_items: ArrayLike = 1) -> Array:
        """Whether `num_items(state) >= min_items`."""
        return self.num_items(state) >= min_items

    def clear(self, state: State) -> State:
        """Empty again, in the same memory. Earlier indices go stale."""
        programs, parts = self._open(state)
        return State._of(state._layout, programs.clear(parts))

    def stats(self, state: State) -> dict[str, Array]:
        """Scalars for logging, usable under jit.

        Always `size`, `num_items`, and the rows in each tier: `device_rows`, `host_rows` and
        `disk_rows`. `Prioritized` adds `max_priority` and `ignored_priorities`, `Online` adds
        `queued` and `dropped`, and `sharding` adds `misplaced_updates`. Counters wrap at 2^32.
        """
        programs, parts = self._open(state)
        return programs.stats(parts)

    def memory(self, example: Any) -> Memory:
        """The `device`, `host` and `disk` bytes that a full buffer takes. Allocates nothing."""
        programs = _programs(self, Spec.of(example))
        state = sum(
            math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(programs.shard_shapes)
        )
        devices = programs.spread.peers.count * programs.spread.replicas
        host, disk = programs.engine.storage.memory()
        return Memory(state * devices, host * devices, disk * devices)

    def close(self, state: State) -> None:
        """Frees the state's chunks on the host or disk. Checkpoints are untouched.

        It also takes a state with leading device axes, as `pmap` returns it. Inside jit it frees
        them after all the calls that led to this state, so pass the last one.
        """
        programs, parts = self._open(state, mapped=True)
        if isinstance(parts.ring.cursor, jax.core.Tracer):
            programs.close(parts)
            return
        close = self._closer(state._trusted())
        jax.block_until_ready(state)
        close()

    def _closer(self, state: State) -> Callable[[], None]:
        """What closes the state and all later ones, even after a call that failed consumed them."""
        programs, parts = self._open(state, mapped=True)
        return programs.engine.storage.closer(parts.storage)

    @property
    def _rows(self) -> int:
        return self.capacity // (self.streams or 1)

    @property
    def _stream_shape(self) -> tuple[int, ...]:
        return () if self.streams is None else (self.streams,)

    @property
    def _needs_flags(self) -> bool:
        return self.view._episodic or bool(self.view._stacks) or self.sampler._by_episode

    def _describe(self) -> dict[str, Any]:
        return {
            "capacity": self.capacity,
            "streams": self.streams,
            "view": self.view._describe(),
            "sampler": self.sampler._describe(),
            "storage": self.storage._describe(),
            "shards": Spread.of(self.sharding).peers.count,
        }

    def _open(self, state: State, mapped: bool = False) -> tuple[Programs, Parts]:
        """The programs and arrays of a state that must be this buffer's, and usable."""
        if not isinstance(state, State):
            fix = " sample returns (state, batch): unpack it." if isinstance(state, tuple) else ""
            came = repr(state) if isinstance(state, Unrestored) else type(state).__name__
            raise TypeError(f"`state` must come from Buffer.init; got {came}.{fix}")
        programs = _programs(self, state._layout.spec)
        if programs.layout.name != state._layout.name:
            found = differences(json.loads(state._layout.config), self._describe(), "the state")
            raise ValueError(f"This state belongs to another buffer: {'; '.join(found)}.")
        parts = state._parts
        marks = parts.ring.marks
        if marks.ndim != 1 and not mapped:
            raise ValueError(
                "This state has extra leading axes, as one from vmap or pmap does. Call the method "
                "under the same vmap or pmap, or take one state with jax.tree.map."
            )
        concrete = isinstance(marks, Array) and not isinstance(marks, jax.core.Tracer)
        if concrete and marks.is_deleted():
            raise RuntimeError(
                "This state was donated to an earlier call, which deleted it. Always rebind the "
                "state, as in `state = buffer.add(state, step)`, or use Buffer(..., donate=False)."
            )
        if not state._checked and not mapped and programs.engine.storage.check(parts.storage):
            state._trusted()
        return programs, parts

    def _open_whole(self, state: State) -> tuple[Programs, Parts]:
        """`_open` for a state that is to be saved, and so must be one buffer's alone."""
        _, parts = self._open(state, mapped=True)
        if parts.ring.cursor.shape != (self.streams or 1,):
            raise ValueError(
                "This state holds one buffer per device or lane, as one from shard_map, pmap or "
                "vmap does, and a checkpoint holds one. Save each by itself: after pmap or vmap "
                "take jax.tree.map(lambda x: x[i], state), and after shard_map over n devices "
                "jax.tree.map(lambda x: np.split(np.asarray(x), n)[i], state). Or give the Buffer "
                "sharding=, which saves all shards together."
            )
        return self._open(state)

    def _input(
        self, spec: Spec, step: Any, flags: tuple[Any, ...], final: Any, timed: bool
    ) -> Input:
        argument, leading = "steps" if timed else "step", self._stream_shape
        leaves = _inputs.flatten(spec, step, argument)
        hint = _inputs.axes_hint(self.streams, timed)
        if timed:
            leading = (_inputs.length(spec, leaves), *leading)
        leaves = [
            _inputs.conform(leaf, value, leading, argument, hint)
            for leaf, value in zip(spec.leaves, leaves, strict=True)
        ]
        terminated, truncated, mask = (
            _inputs.flag(value, (leading,), name, hint)
            for name, value in zip(("terminated", "truncated", "mask"), flags, strict=True)
        )
        self._check_episode_ends(terminated is not None or truncated is not None, final is not None)
        closing = None if final is None else _inputs.subtree(spec, final, leading, "final", hint)
        return Input(leaves, terminated, truncated, mask, closing)

    def _check_episode_ends(self, flagged: bool, closes: bool) -> None:
        if closes and not self.view._takes_final:
            raise ValueError(
                "Steps() has no use for `final`, since no item reads a next observation. Leave it "
                "out, or use view=Transitions(...)."
            )
        if closes and self._rows < 2:
            raise ValueError("`final` needs rings of at least 2 rows. Raise the capacity.")
        if not flagged and (closes or self._needs_flags):
            raise ValueError(
                "This buffer needs to know where episodes end: pass terminated= and truncated= as "
                "env.step returned them. For data without episodes, pass terminated=False."
            )

    def _request(
        self, programs: Programs, batch_size: Any, online: Any
    ) -> tuple[tuple[int, ...], bool]:
        shape = _arguments.batch_shape("batch_size", batch_size)
        self._check_divides(programs, shape, "batch_size")
        if not isinstance(online, bool | np.bool_):
            raise TypeError(f"online must be True or False, known before tracing; got {online!r}.")
        return shape, bool(online)

    def _gamma(self, gamma: Any) -> Any:
        if gamma is not None and not self.view._takes_gamma:
            raise ValueError(f"gamma= is for view=Transitions(...), but the view is {self.view}.")
        return _inputs.gamma(gamma)

    def _rows_index(self, programs: Programs, index: Index) -> Index:
        index = _inputs.index(index)
        if index._slot.ndim:
            self._check_divides(programs, index._slot.shape, "The index's size")
        elif programs.spread.peers.axes:
            raise ValueError("On a sharded buffer the index needs its batch axis.")
        return index

    @staticmethod
    def _check_divides(programs: Programs, shape: tuple[int, ...], what: str) -> None:
        if shape[-1] % (shards := programs.spread.peers.count):
            raise ValueError(
                f"{what} {shape[-1]} does not divide over {shards} shards, which each take an "
                f"equal share. Use a multiple of {shards}."
            )


@functools.lru_cache(maxsize=256)
def _programs(buffer: Buffer, spec: Spec) -> Programs:
    """Equal buffers share their compiled programs."""
    spread = Spread.of(buffer.sharding)
    streams = (buffer.streams or 1) // spread.peers.count
    engine = Engine(
        streams, buffer._rows, spec, buffer.view, buffer.sampler, buffer.storage, spread.peers
    )
    layout = Layout.of(buffer._describe(), spec, engine.geometry)
    return Programs(engine, layout, spread, buffer.streams is not None, buffer.donate)
