"""`Buffer`: the public methods, which check their arguments and call the compiled programs."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxbuf import _display, _interrupts, _xla
from jaxbuf._batch import Batch, Draw, Index, Memory
from jaxbuf._runtime import iterating
from jaxbuf._runtime.adding import AddArguments
from jaxbuf._runtime.core import Core
from jaxbuf._runtime.custody import Custody
from jaxbuf._samplers.base import Sampler
from jaxbuf._samplers.uniform import Uniform
from jaxbuf._state import State
from jaxbuf._step import checks, inputs
from jaxbuf._step.spec import Spec, Step
from jaxbuf._storage.base import Storage
from jaxbuf._storage.device import Device
from jaxbuf._timeline.ring import EPISODE_NUMBERS
from jaxbuf._views.base import View
from jaxbuf._views.stack import stacked_leaves
from jaxbuf._views.steps import Steps
from jaxbuf._views.transitions import check_overrides


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A replay buffer: frozen, hashable configuration whose methods are pure functions of a state.

    Always rebind the state, also after `sample`. The methods work inside `jit`, `scan`, `cond` and
    `while_loop`; outside, each is compiled once per shape. Below, `[S]` is the stream axis.
    Flags, masks and priorities may have one more last axis, of size 1.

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
        checks.settle(self, capacity=checks.integer("capacity", self.capacity))
        if self.streams is not None:
            checks.settle(self, streams=checks.integer("streams", self.streams))
        checks.one_of("donate", self.donate, True, False)
        for name, kind, example in (
            ("view", View, "Slices(32)"),
            ("sampler", Sampler, "Prioritized()"),
            ("storage", Storage, "Device()"),
        ):
            if not isinstance(part := getattr(self, name), kind):
                raise TypeError(
                    f"{name} must be an instance such as jaxbuf.{example}; got {part!r}."
                )
        core = Core(self)
        streams, item = core.streams, core.item
        if core.rows < (needed := item.span + item.lookback):
            raise ValueError(
                f"capacity {self.capacity} over {streams} stream(s) gives rings of {core.rows} "
                f"rows, but one item needs {needed}. Raise the capacity to {needed * streams} or "
                "more."
            )
        if streams % (shards := core.mesh.shards.count):
            raise ValueError(
                f"streams={self.streams} does not divide over {shards} "
                f"shards. Use a multiple of {shards}."
            )
        if core.by_episode and not item.episodes and item.stride >= EPISODE_NUMBERS:
            raise ValueError(
                f"Sampling over episodes needs a stride below {EPISODE_NUMBERS} when slices "
                f"cross them; got {item.stride}."
            )

    def __deepcopy__(self, memo: Any) -> "Buffer":
        return self  # It is immutable, and the devices of a mesh cannot be copied.

    def init(self, example: Step) -> State:
        """An empty state. Works inside jit.

        Args:
            example: One step, without a stream axis: any pytree of arrays, Python scalars or
                `ShapeDtypeStruct`s. It fixes the structure, shapes and dtypes.
        """
        core = Core.of(self)
        programs = core.programs(Spec.of(example))
        core.warn_of_pitfall(self.view, programs.spec)
        with _interrupts.Deferred():
            if not _xla.tracing():
                core.prepare()
            arrays = programs.init()
            state = programs.state(arrays)
            if not isinstance(arrays.ring.cursor, jax.core.Tracer):
                core.remember_init(state)
            return state

    def add(
        self,
        state: State,
        step: Step,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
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
            priority: `[S]`, or one number: the priority of the item that starts at this step,
                whenever that becomes valid. Without a prioritized sampler it is ignored.
        """
        core = Core.of(self)
        programs, arrays = core.unpack(state)
        given = AddArguments(step, terminated, truncated, final, mask, priority)
        checked = core.check_steps(programs.spec, given, timed=False)
        programs.check_room(arrays)
        return programs.state(programs.add(arrays, checked))

    def extend(
        self,
        state: State,
        steps: Step,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> State:
        """`add` for `[T, S, ...]`, time first as `lax.scan` stacks it. Equal to T adds."""
        core = Core.of(self)
        programs, arrays = core.unpack(state)
        given = AddArguments(steps, terminated, truncated, final, mask, priority)
        checked = core.check_steps(programs.spec, given, timed=True)
        programs.check_room(arrays)
        return programs.state(programs.extend(arrays, checked))

    def sample(
        self,
        state: State,
        key: chex.PRNGKey,
        batch_size: int | tuple[int, ...],
        *,
        gamma: chex.Numeric | None = None,
        n: chex.Numeric | None = None,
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
            n: For `Transitions`: replaces its n by one from 1 up to that, and may be traced. A
                JAX array is clipped to that range. The items start where they would anyway.
            online: For `Online`: False draws from the fallback alone, for evaluation.
        """
        programs, arrays = Core.of(self).unpack(state)
        request = self._request(batch_size, online)
        overrides = check_overrides(self.view, gamma, n)
        *changes, batch = programs.sample(arrays, inputs.key(key), overrides, *request)
        return programs.state(arrays.changed(*changes)), batch

    def draw(
        self,
        state: State,
        key: chex.PRNGKey,
        batch_size: int | tuple[int, ...],
        *,
        online: bool = True,
    ) -> tuple[State, Draw]:
        """The first half of `sample`: picks items, and leaves reading them to `read`.

        `Disk` starts to fetch their rows in the background, so draw the next batch before you train
        on this one. A draw that is never read does no harm. The arguments are those of `sample`.
        """
        programs, arrays = Core.of(self).unpack(state)
        *changes, drawn = programs.draw(arrays, inputs.key(key), *self._request(batch_size, online))
        return programs.state(arrays.changed(*changes)), drawn

    def read(
        self,
        state: State,
        items: Draw | Index,
        *,
        view: View | None = None,
        gamma: chex.Numeric | None = None,
        n: chex.Numeric | None = None,
    ) -> tuple[State, Batch]:
        """The second half of `sample`: some items, with their steps as they are now.

        An item is masked, with probability 0, if a row that it needs has been overwritten, or if
        its row starts no item. On a sharded buffer each shard serves its own part of `items`.

        Args:
            state: As for `sample`.
            items: A `Draw`; or an `Index`, whose items get the probability `1 / num_items`.
            view: Reads another view from the same first rows. An item is masked unless its row
                would start one in that view, strides aside. `Steps()` reads any stored row.
            gamma: As for `sample`.
            n: As for `sample`.
        """
        programs, arrays = Core.of(self).unpack(state)
        items = inputs.items(items)
        self._check_divides(jax.tree.leaves(items)[0].shape)
        view = Core.of(self).check_view(view)
        if view is not self.view:
            Core.of(self).warn_of_pitfall(view, programs.spec)
        *changes, batch = programs.read(arrays, items, check_overrides(view, gamma, n), view)
        return programs.state(arrays.changed(*changes)), batch

    def index(
        self, state: State, stream: ArrayLike, position: ArrayLike, *, rows: bool = False
    ) -> Index:
        """Names items by their position, for `read`, `update` and `update_priorities`.

        The arguments broadcast, and may be traced. A position or stream that is out of range names
        nothing: it reads as masked, and writes nothing.

        >>> buffer = jaxbuf.Buffer(4)
        >>> state = buffer.extend(buffer.init(0), jnp.arange(6))
        >>> buffer.read(state, buffer.index(state, 0, [0, -1]))[1].data.tolist()
        [2, 5]

        Args:
            state: Not consumed.
            stream: With `streams=None` it is 0.
            position: Among the stream's valid items. 0 is the oldest, and -1 the newest.
            rows: Counts the stored rows instead of the items.
        """
        programs, arrays = Core.of(self).unpack(state)
        checks.one_of("rows", rows, False, True)
        stream, position = inputs.integers(stream, "stream"), inputs.integers(position, "position")
        try:
            np.broadcast_shapes(stream.shape, position.shape)
        except ValueError:
            raise ValueError(
                f"`stream` has shape {stream.shape} and `position` {position.shape}, which do not "
                "broadcast. For each position in each stream, pass stream[:, None]."
            ) from None
        return programs.index(arrays, stream, position, bool(rows))

    def sample_future(
        self, state: State, key: chex.PRNGKey, index: Index, *, gamma: chex.Numeric | None = None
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
        programs, arrays = Core.of(self).unpack(state)
        self._check_divides((index := inputs.index(index))._slot.shape)
        key, gamma = inputs.key(key), inputs.gamma(gamma)
        *changes, batch = programs.sample_future(arrays, key, gamma, index)
        return programs.state(arrays.changed(*changes)), batch

    def update_priorities(self, state: State, index: Index, priorities: ArrayLike) -> State:
        """Sets the priorities of sampled items. Without a prioritized sampler it does nothing.

        Stale and masked items are skipped, and among repeats the largest wins. NaN and infinite
        priorities are ignored, and counted in `stats`. One number stands for all.
        """
        programs, arrays = Core.of(self).unpack(state)
        index = inputs.index(index)
        shape = index._slot.shape
        hint = (
            f"the index has {shape}. Give one number per item; for slices, reduce over time first"
        )
        priorities = inputs.priorities(priorities, shape, "priorities", hint)
        if not Core.of(self).prioritized or not index._slot.size:
            return state
        return programs.state(programs.update_priorities(arrays, index, priorities))

    def update(
        self,
        state: State,
        index: Index,
        fields: Step,
        *,
        mask: ArrayLike | None = None,
        view: View | None = None,
    ) -> State:
        """Overwrites some leaves at the steps that were sampled; for `Transitions`, the first step.

        Padding, masked and stale rows write nothing. Among repeats of a row the last in row-major
        order wins. Stacked leaves are refused, and on `Host` and `Disk` those that are
        neither `resident` nor `writable`.

        Args:
            state: Consumed, outside jit, unless `donate=False`.
            index: `batch.index`.
            fields: Part of a step, shaped as in `batch.data`.
            mask: Shaped as `batch.mask`, or one per item.
            view: As for `read`. With `Steps()` it writes single rows, also of stacked leaves.
        """
        programs, arrays = Core.of(self).unpack(state)
        index, spec = inputs.index(index), programs.spec
        shown = Core.of(self).check_view(view)
        items, length = index._slot.shape, shown._shape().length
        self._check_divides(items)
        rows = items if length is None else (*items, length)
        hint = f"the index and the view make the leading axes {rows}"
        stacked, fixed = stacked_leaves(shown.stack, spec), self.storage._fixed(spec)
        leaves = inputs.writable(spec, fields, rows, hint, stacked, fixed)
        mask = inputs.flag(mask, (rows, items), "mask", hint)
        if not leaves or not index._slot.size:
            return state
        programs.check_room(arrays)
        return programs.state(programs.update(arrays, index, leaves, mask, view))

    def truncate(self, state: State, mask: ArrayLike | None = None) -> State:
        """Ends each stream's open episode as truncated: for a resume with fresh environments.

        With a `[S]` mask, only where that is true.
        """
        programs, arrays = Core.of(self).unpack(state)
        mask = inputs.flag(mask, (Core.of(self).stream_shape,), "mask", f"streams={self.streams}")
        return programs.state(programs.truncate(arrays, mask))

    def size(self, state: State, *, per_stream: bool = False) -> Array:
        """The stored rows, closing rows included: in all, or as `[streams]` with `per_stream`."""
        programs, arrays = Core.of(self).unpack(state)
        return programs.stat(arrays, "size", bool(per_stream))

    def num_items(self, state: State, *, per_stream: bool = False) -> Array:
        """The valid items, or with `Online(None)` those that are waiting; counted as in `size`."""
        programs, arrays = Core.of(self).unpack(state)
        return programs.stat(arrays, "num_items", bool(per_stream))

    @_xla.explicit_transfers
    def can_sample(self, state: State, min_items: ArrayLike = 1) -> Array:
        """Whether `num_items(state) >= min_items`."""
        return self.num_items(state) >= min_items

    def iter_rows(
        self,
        state: State,
        *,
        stream: int | None = None,
        max_rows: int | None = None,
        progress: bool = True,
    ) -> Iterator[Batch]:
        """Yields all stored rows as batches of read-only NumPy arrays `[T, ...]`. Not for jit.

        Each stream's rows come oldest first, one stream after the other, for this process's
        shards. Nothing is stacked or padded, and `final` marks the closing rows.

        Args:
            state: Not consumed. Do not write to it before the iteration has ended.
            stream: Only this stream.
            max_rows: The most rows in a batch. By default that is about 8 MiB.
            progress: Shows a progress bar on standard error once it has taken a second.
        """
        return iterating.rows(Core.of(self), lambda use: use(state), stream, max_rows, progress)

    def iter_episodes(
        self, state: State, *, stream: int | None = None, progress: bool = True
    ) -> Iterator[Batch]:
        """`iter_rows` with one batch per episode, the cut oldest and the open one included."""
        rows = self.iter_rows(state, stream=stream, progress=progress)
        return iterating.episodes(rows, Core.of(self).rows)

    def relabel(
        self, state: State, function: Callable[[Step], Step], *, progress: bool = True
    ) -> State:
        """Writes `function(steps)` over every stored step, in bounded memory. Not for jit.

        Closing rows stay as they are. On `Host` and `Disk` the leaves must be `resident` or
        `writable`. If it fails or is interrupted, the given state is usable, and partly relabelled.

        Args:
            state: Consumed, unless `donate=False`.
            function: Maps `[N, ...]` steps, unstacked, to a part of them. It also gets closing rows
                and rows of zeros, whose results are dropped, so it must treat each row by itself.
            progress: As for `iter_rows`.
        """
        return _relabel(self, state, function, progress)

    def clear(self, state: State) -> State:
        """Empty again, in the same memory. Earlier indices go stale."""
        programs, arrays = Core.of(self).unpack(state)
        return programs.state(programs.clear(arrays))

    def stats(self, state: State) -> dict[str, Array]:
        """Scalars for logging, usable under jit.

        Always `size`, `num_items`, and the rows in each tier: `device_rows`, `host_rows` and
        `disk_rows`. `Prioritized` adds `max_priority` and `ignored_priorities`, `Online` adds
        `queued` and `dropped`, and `sharding` adds `misplaced_updates`. Counters wrap at 2^32.
        `compress` adds `stored_bytes`, a float that the host is asked for: the chunks' size now.
        """
        programs, arrays = Core.of(self).unpack(state)
        return programs.stats(arrays)

    def memory(self, example: Step) -> Memory:
        """The `device`, `host` and `disk` bytes that a full buffer takes. Allocates nothing.

        `device` is the size of the state's arrays, as the CPU and GPU compilers count it. A TPU
        pads each array to whole tiles; the large ones are shaped so that this adds little.
        """
        programs = Core.of(self).programs(Spec.of(example))
        state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(programs.shard_shapes))
        host, disk = programs.offload.memory() if programs.offload else (0, 0)
        devices = 1 if self.sharding is None else self.sharding.mesh.size
        return Memory(state * devices, host * devices, disk * devices)

    def close(self, state: State) -> None:
        """Frees the state's chunks on the host or disk. Checkpoints are untouched.

        It frees the state's own chunks, and never those of another state from the same `init`. The
        exception is a state that no write has led to, such as the one that `init` returned: closing
        that frees the chunks of all the states that stem from it. Closing the result of `init`,
        `restore` or a loader after it was donated does the same.

        It also takes a state with the leading axes of `vmap` or `pmap`, and frees every lane.
        Inside jit it frees only the state's own chunks, after all the calls that led to this state,
        so pass the last one.
        """
        Core.of(self).close(state)

    def _request(self, batch_size: Any, online: Any) -> tuple[tuple[int, ...], bool]:
        shape = checks.batch_shape("batch_size", batch_size)
        self._check_divides(shape, "batch_size")
        if not isinstance(online, bool | np.bool_):
            raise TypeError(f"online must be True or False, known before tracing; got {online!r}.")
        return shape, bool(online)

    def _check_divides(self, shape: tuple[int, ...], what: str = "The index's size") -> None:
        if self.sharding is None:
            return
        if not shape:
            raise ValueError("On a sharded buffer the index needs its batch axis.")
        if shape[-1] % (shards := Core.of(self).mesh.shards.count):
            raise ValueError(
                f"{what} {shape[-1]} does not divide over {shards} shards, which each take an "
                f"equal share. Use a multiple of {shards}."
            )


def _relabel(
    buffer: Buffer, state: State, function: Callable[[Step], Step], progress: bool
) -> State:
    """Writes `function(steps)` over every stored step, a piece of every shard at a time."""
    if not callable(function):
        raise TypeError(f"`function` must map steps to a part of them; got {function!r:.80}.")
    core = Core.of(buffer)
    programs, _ = iterating.unpack_untraced("relabel", core, state)
    in_place = dataclasses.replace(buffer, donate=True)
    shards = core.mesh.shards.count
    shard_streams = core.streams // shards
    longest = int(jax.device_get(in_place.size(state, per_stream=True)).max())
    shard_rows = shard_streams * longest
    piece_rows = iterating.piece_rows(programs.spec, shard_rows)

    def index_of_piece(state: State, begin: int) -> Index:
        """Names each shard's rows from `begin` on, counting every stream as `longest` rows."""
        stream, row = np.divmod(np.arange(begin, begin + piece_rows), longest)
        first_streams = np.arange(shards)[:, None] * shard_streams
        streams = np.where(stream < shard_streams, first_streams + stream, -1)
        return in_place.index(state, streams.reshape(-1), np.tile(row, shards), rows=True)

    def relabel_piece(state: State, begin: int) -> State:
        index = index_of_piece(state, begin)
        # A read that fails must raise before `update` consumes the state.
        state, batch = jax.block_until_ready(in_place.read(state, index, view=Steps()))
        fields = jax.block_until_ready(function(batch.data))
        is_step = batch.mask & ~batch.final
        if begin == 0 and not buffer.donate:
            state = jax.tree.map(jnp.copy, state)  # One copy, instead of one for every piece.
        state = in_place.update(state, index, fields, mask=is_step, view=Steps())
        return jax.block_until_ready(state)

    def salvage(state: State) -> tuple[State, str]:
        return state, "The state that was passed in is usable, and partly relabelled."

    bar = _display.progress("Relabelling", "rows", total=shard_rows * shards, disable=not progress)
    with bar, Custody(core, state, salvage) as custody:
        for begin in range(0, shard_rows, piece_rows):
            _interrupts.check()
            custody.state = relabel_piece(custody.newest(), begin)
            bar.update(min(piece_rows, shard_rows - begin) * shards)
    return custody.newest()
