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
from jaxbuf._step.choice import check_leaves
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
    """A replay buffer whose methods are pure functions of a state.

    A `Buffer` holds only configuration, and is frozen and hashable. The steps are in a `State`,
    which `init` creates. Always continue with the state that a method returns, also after `sample`.

    The methods work inside `jit`, `scan`, `cond` and `while_loop`, unless they say otherwise.
    Outside `jit`, each method is compiled once for each shape of its arguments.

    A *row* is one stored step, or a closing row that holds an episode's last observation. An *item*
    is what one draw gives: a step, a slice, an episode or a transition. In the shapes below, `S` is
    the number of streams; with `streams=None`, leave that axis out. Flags, masks and priorities may
    have an extra last axis of size 1.

    Args:
        capacity: The number of rows that the buffer holds, over all streams. Each stream keeps its
            newest `capacity // streams` rows.
        streams: The number of parallel environments. Each has a timeline of its own. With `None`
            there is one stream, and inputs have no stream axis.
        view: What one item is: `Steps`, `Slices`, `Episodes`, `Transitions` or `Windows`.
        sampler: Which items are drawn: `Uniform`, `Prioritized`, `WithoutReplacement` or `Online`.
        storage: Where the steps are kept: `Device`, `Host` or `Disk`. The choice never changes what
            a batch contains.
        sharding: A `NamedSharding` that splits the streams, and each batch, over an axis of a
            device mesh.
        donate: Whether methods that write consume the state that they are given, when they are
            called outside `jit`. With `False` the old state stays usable, but every such write
            copies it.

    Raises:
        TypeError: An argument has the wrong type, such as a class in place of an instance.
        ValueError: A stream has too few rows for one item, or the streams do not divide evenly over
            the shards.

    Examples:
        >>> buffer = jaxbuf.Buffer(1000)
        >>> state = buffer.init({"obs": jnp.zeros(3), "reward": 0.0})
        >>> state = buffer.add(state, {"obs": jnp.ones(3), "reward": 1.0})
        >>> state, batch = buffer.sample(state, jax.random.key(0), 32)
        >>> batch.data["obs"].shape
        (32, 3)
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
            part = getattr(self, name)
            if not isinstance(part, kind):
                raise TypeError(
                    f"{name} must be an instance such as jaxbuf.{example}; got {part!r}."
                )
        core = Core(self)
        streams = core.streams
        item = core.item
        needed = item.span + item.lookback
        if core.rows < needed:
            raise ValueError(
                f"capacity {self.capacity} over {streams} stream(s) gives each stream {core.rows} "
                f"rows, but one item needs {needed}. Raise the capacity to {needed * streams} or "
                "more."
            )
        shards = core.mesh.shards.count
        if streams % shards:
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
        """Creates an empty state for steps that look like `example`.

        It also works inside `jit`.

        Args:
            example: One step, without a stream axis. It can be any pytree of arrays, Python scalars
                or `ShapeDtypeStruct`s. It fixes the structure, shapes and dtypes of all steps, and
                is not itself stored.

        Returns:
            A state that holds no steps.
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
        """Appends one step to each stream.

        Once a stream is full, each new row overwrites its oldest one. The arguments are checked
        before anything is written, so the state survives an error in them.

        Args:
            state: The current state. Outside `jit` the call consumes it, unless the buffer has
                `donate=False`.
            step: An observation, the action taken there and the reward that followed, in the
                structure of the example. Each leaf has the shape `[S, ...]`.
            terminated: The `terminated` flags that `env.step` returned for that action, of shape
                `[S]`. For data without episodes, pass `False`.
            truncated: The `truncated` flags that `env.step` returned, of shape `[S]`. Where both
                flags are set, the step counts as terminated.
            final: An episode's last observation, given as a part of a step, such as
                `{"obs": next_obs}`. Where either flag is set, it is stored after the step as a
                closing row, whose other leaves are zero. Elsewhere it is ignored.
            mask: Which streams take the step, of shape `[S]`. A stream whose mask is false is left
                as it is.
            priority: The priority of the item that starts at this step, of shape `[S]` or as one
                number. It applies as soon as that item can be sampled. Without a prioritized
                sampler it is ignored.

        Returns:
            The new state.

        Raises:
            ValueError: The step's structure or shapes differ from the example's. Or the buffer
                needs to know where episodes end, and neither flag was given.
            TypeError: Casting a leaf to the example's dtype could change a value.
            OSError: The storage is `Disk`, and the disk takes no more writes. Nothing has changed.
        """
        core = Core.of(self)
        programs, arrays = core.unpack(state)
        given = AddArguments(step, terminated, truncated, final, mask, priority)
        checked = core.rules.check(programs.spec, given, timed=False)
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
        """Appends `T` steps to each stream, with the same result as `T` calls of `add`.

        Time is the first axis, as in the rollout that `lax.scan` returns. The errors are those of
        `add`.

        Args:
            state: As for `add`.
            steps: The steps, in the structure of the example. Each leaf has the shape
                `[T, S, ...]`.
            terminated: As for `add`, of shape `[T, S]`.
            truncated: As for `add`, of shape `[T, S]`.
            final: As for `add`, with leaves of shape `[T, S, ...]`.
            mask: As for `add`, of shape `[T, S]`.
            priority: As for `add`, of shape `[T, S]` or as one number.

        Returns:
            The new state.
        """
        core = Core.of(self)
        programs, arrays = core.unpack(state)
        given = AddArguments(steps, terminated, truncated, final, mask, priority)
        checked = core.rules.check(programs.spec, given, timed=True)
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
        leaves: Any = None,
    ) -> tuple[State, Batch]:
        """Draws a batch of items.

        The batch always has the requested size. Where the buffer cannot supply an item, for example
        because it is still empty, `batch.mask` is false and the data are zeros.

        Args:
            state: The current state. It is not consumed, but continue with the one that is
                returned. That keeps a compiled loop from copying the buffer, and it carries forward
                the epoch of `WithoutReplacement` or the queue of `Online`.
            key: A PRNG key, from `jax.random.key` or the legacy `jax.random.PRNGKey`.
            batch_size: The number of items. A shape such as `(updates, batch)` gives several
                batches at once, as if from successive calls.
            gamma: Replaces the gamma of a `Transitions` view for this call. It may be traced.
            n: Lowers the n of a `Transitions` view for this call. It must be between 1 and the
                view's own n, and may be traced; a JAX array is clipped to that range. It does not
                change where items can start.
            online: With an `Online` sampler, `False` draws from the fallback alone and leaves the
                queue as it is. Use that for evaluation.
            leaves: The only leaves to read, such as `["action", ("obs", "state")]`, where a tuple
                names a nested leaf. The others come back as `None`, and are neither copied nor
                decoded. A transition's `reward` and `discount` are computed in any case.

        Returns:
            The new state and the `Batch`.
        """
        programs, arrays = Core.of(self).unpack(state)
        shape, online = self._request(batch_size, online)
        overrides = check_overrides(self.view, gamma, n, leaves)
        cursor, entries, batch = programs.sample(arrays, inputs.key(key), overrides, shape, online)
        return programs.state(arrays.changed(cursor, entries)), batch

    def draw(
        self,
        state: State,
        key: chex.PRNGKey,
        batch_size: int | tuple[int, ...],
        *,
        online: bool = True,
        leaves: Any = None,
    ) -> tuple[State, Draw]:
        """Selects items as `sample` does, but leaves reading them to `read`.

        With `Disk` storage, this starts to fetch the items' rows in the background. So draw the
        next batch before you train on the current one. A draw that is never read does no harm.

        Args:
            state: As for `sample`.
            key: As for `sample`.
            batch_size: As for `sample`.
            online: As for `sample`.
            leaves: The only leaves to fetch. Pass the same ones as you will pass to `read`.

        Returns:
            The new state, and a `Draw` to pass to `read`.
        """
        programs, arrays = Core.of(self).unpack(state)
        key = inputs.key(key)
        shape, online = self._request(batch_size, online)
        cursor, entries, drawn = programs.draw(arrays, key, check_leaves(leaves), shape, online)
        return programs.state(arrays.changed(cursor, entries)), drawn

    def read(
        self,
        state: State,
        items: Draw | Index,
        *,
        view: View | None = None,
        gamma: chex.Numeric | None = None,
        n: chex.Numeric | None = None,
        leaves: Any = None,
    ) -> tuple[State, Batch]:
        """Reads the items that `draw` or `index` selected.

        The steps are read as they are now, so they include any `update` since the selection. An
        item comes back masked, with probability 0, if a row that it needs has been overwritten or
        if no item starts at its row. On a sharded buffer, each shard reads its own part of `items`.

        Args:
            state: As for `sample`.
            items: A `Draw` from `draw`, or an `Index` such as `batch.index`. The items of an
                `Index` get the probability `1 / num_items`.
            view: Another view to read in place of the buffer's own, beginning at the same rows. An
                item is masked unless that view would let an item start at its row; the view's
                stride is ignored for this. `Steps()` reads any stored row.
            gamma: As for `sample`.
            n: As for `sample`.
            leaves: As for `sample`.

        Returns:
            The new state and the `Batch`.
        """
        core = Core.of(self)
        programs, arrays = core.unpack(state)
        items = inputs.items(items)
        self._check_divides(jax.tree.leaves(items)[0].shape)
        view = core.check_view(view)
        if view is not self.view:
            core.warn_of_pitfall(view, programs.spec)
        overrides = check_overrides(view, gamma, n, leaves)
        cursor, entries, batch = programs.read(arrays, items, overrides, view)
        return programs.state(arrays.changed(cursor, entries)), batch

    def index(
        self, state: State, stream: ArrayLike, position: ArrayLike, *, rows: bool = False
    ) -> Index:
        """Selects items by their stream and position, without sampling.

        Pass the result to `read`, `update`, `update_priorities` or `sample_future`. `stream` and
        `position` broadcast against each other, and may be traced. A stream or position that is out
        of range selects nothing: reading it gives a masked item, and writing to it has no effect.

        Args:
            state: The current state. It is not consumed.
            stream: The stream of each item. With `streams=None`, pass 0.
            position: The position of each item among the items of its stream. 0 is the oldest, and
                -1 is the newest.
            rows: Whether `position` counts the stored rows instead of the items.

        Returns:
            An `Index` with the broadcast shape of `stream` and `position`.

        Examples:
            >>> buffer = jaxbuf.Buffer(4)
            >>> state = buffer.extend(buffer.init(0), jnp.arange(6))
            >>> buffer.read(state, buffer.index(state, 0, [0, -1]))[1].data.tolist()
            [2, 5]
        """
        programs, arrays = Core.of(self).unpack(state)
        checks.one_of("rows", rows, False, True)
        stream = inputs.integers(stream, "stream")
        position = inputs.integers(position, "position")
        try:
            np.broadcast_shapes(stream.shape, position.shape)
        except ValueError:
            raise ValueError(
                f"`stream` has shape {stream.shape} and `position` {position.shape}, which do not "
                "broadcast. For each position in each stream, pass stream[:, None]."
            ) from None
        return programs.index(arrays, stream, position, bool(rows))

    def sample_future(
        self,
        state: State,
        key: chex.PRNGKey,
        index: Index,
        *,
        gamma: chex.Numeric | None = None,
        leaves: Any = None,
    ) -> tuple[State, Batch]:
        """Draws, for each item, a later row of the same episode to use as a hindsight goal.

        The row comes after the item's first row, and can be a closing row. It is masked if the item
        has been overwritten since it was sampled, if its episode has no later row, or if frames
        that the row's stack needs were overwritten.

        Args:
            state: As for `sample`.
            key: As for `sample`.
            index: The items to find goals for, usually `batch.index`.
            gamma: With `None`, all later rows are equally likely. Otherwise the row `d` steps ahead
                has a chance in proportion to `gamma ** d`, among the rows that exist. OGBench
                differs: it clamps a longer distance to the episode's end, which `shift` can do.
            leaves: As for `sample`.

        Returns:
            The new state, and a `Batch` of single steps, whatever the buffer's view is. The batch's
                `probability` is the chance with which each row was drawn.
        """
        programs, arrays = Core.of(self).unpack(state)
        index = inputs.index(index)
        self._check_divides(index._slot.shape)
        key = inputs.key(key)
        gamma = inputs.gamma(gamma)
        leaves = check_leaves(leaves)
        cursor, entries, batch = programs.sample_future(arrays, key, gamma, index, leaves)
        return programs.state(arrays.changed(cursor, entries)), batch

    def remaining(self, state: State, index: Index) -> Array:
        """Counts, for each item, the stored rows that follow its first row in the same episode.

        A closing row counts. In a running episode, the count goes up to the newest row.

        Args:
            state: The current state. It is not consumed.
            index: The items, usually `batch.index`.

        Returns:
            Integers in the shape of `index`. The count is 0 for an item that was masked, or that
                has been overwritten.
        """
        programs, arrays = Core.of(self).unpack(state)
        index = inputs.index(index)
        self._check_divides(index._slot.shape)
        return programs.remaining(arrays, index)

    def shift(self, state: State, index: Index, offset: ArrayLike) -> Index:
        """Moves an index to a later or an earlier row of the same episode.

        Use it for goals and subgoals, and read the result with `view=Steps()`. The move stops at
        the episode's last stored row, which may be a closing row, and at its first stored row. An
        item that was masked, or that has been overwritten, gives an index that reads as masked.

        Args:
            state: The current state. It is not consumed.
            index: The items, usually `batch.index`.
            offset: How many rows to move, backwards if negative. It broadcasts against `index`, and
                may be traced. Put several offsets for each item on a leading axis, as `[K, 1]` or
                `[K, B]`, because a sharded buffer splits the last axis.

        Returns:
            An `Index` with the broadcast shape of `index` and `offset`.
        """
        programs, arrays = Core.of(self).unpack(state)
        index = inputs.index(index)
        self._check_divides(index._slot.shape)
        offset = inputs.integers(offset, "offset")
        try:
            np.broadcast_shapes(index._slot.shape, offset.shape)
        except ValueError:
            raise ValueError(
                f"`offset` has shape {offset.shape} and the index {index._slot.shape}, which do "
                "not broadcast. To move each item by each of K offsets, pass offset[:, None]."
            ) from None
        return programs.shift(arrays, index, offset)

    def update_priorities(self, state: State, index: Index, priorities: ArrayLike) -> State:
        """Sets the priorities of sampled items.

        Items that were masked, or have been overwritten since they were sampled, are skipped. If an
        item appears more than once, its largest priority wins. NaN and infinite priorities are
        ignored, and `stats` counts them. Without a prioritized sampler the call does nothing.

        Args:
            state: As for `add`.
            index: The items, usually `batch.index`.
            priorities: One number for each item, such as its TD error, or one number for all. For
                slices, reduce the errors over the time axis first.

        Returns:
            The new state.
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
        """Overwrites some leaves of the steps that were sampled, such as recurrent states.

        With a `Transitions` view, it writes to each item's first step. Nothing is written for
        padding, for masked items, or for items that have been overwritten since they were sampled.
        If a row appears more than once, the last value in row-major order wins.

        Args:
            state: As for `add`.
            index: The items, usually `batch.index`.
            fields: The new values, as a part of a step, such as `{"hidden": hidden}`. Each leaf has
                the shape that it has in `batch.data`. With `Windows` it has no axis of offsets, and
                is written at the item's own step.
            mask: Where to write. It has the shape of `batch.mask`, or one value for each item.
            view: Another view to write through, as for `read`. With `Steps()` the call writes
                single rows, and can also write the leaves that the buffer's own view stacks.

        Returns:
            The new state.

        Raises:
            ValueError: A leaf in `fields` is frame-stacked. Or the storage is `Host` or `Disk`, and
                lists that leaf neither as `resident` nor as `writable`.
        """
        core = Core.of(self)
        programs, arrays = core.unpack(state)
        index = inputs.index(index)
        spec = programs.spec
        used_view = core.check_view(view)
        items_shape = index._slot.shape
        length = used_view._shape().length
        self._check_divides(items_shape)
        rows_shape = items_shape if length is None else (*items_shape, length)
        hint = f"the index and the view make the leading axes {rows_shape}"
        stacked = stacked_leaves(used_view.stack, spec)
        fixed = self.storage._fixed(spec)
        leaves = inputs.writable(spec, fields, rows_shape, hint, stacked, fixed)
        mask = inputs.flag(mask, (rows_shape, items_shape), "mask", hint)
        if not leaves or not index._slot.size:
            return state
        programs.check_room(arrays)
        return programs.state(programs.update(arrays, index, leaves, mask, view))

    def truncate(self, state: State, mask: ArrayLike | None = None) -> State:
        """Ends each stream's running episode, and marks its newest step as truncated.

        Call it when you resume a run with freshly reset environments, so that their steps do not
        continue the old episodes.

        Args:
            state: As for `add`.
            mask: Which streams to truncate, of shape `[S]`. By default it is all of them.

        Returns:
            The new state.
        """
        programs, arrays = Core.of(self).unpack(state)
        mask = inputs.flag(mask, (Core.of(self).stream_shape,), "mask", f"streams={self.streams}")
        return programs.state(programs.truncate(arrays, mask))

    def size(self, state: State, *, per_stream: bool = False) -> Array:
        """Counts the stored rows, including closing rows.

        Args:
            state: The current state. It is not consumed.
            per_stream: Whether to count each stream separately.

        Returns:
            The total as a scalar, or with `per_stream` an array of shape `[S]`. With `streams=None`
                that shape is `[1]`.
        """
        programs, arrays = Core.of(self).unpack(state)
        return programs.stat(arrays, "size", bool(per_stream))

    def num_items(self, state: State, *, per_stream: bool = False) -> Array:
        """Counts the items that can be sampled.

        With the sampler `Online(None)`, it counts only the items that are waiting in the queue.

        Args:
            state: The current state. It is not consumed.
            per_stream: Whether to count each stream separately.

        Returns:
            The total, or a count for each stream, shaped as for `size`.
        """
        programs, arrays = Core.of(self).unpack(state)
        return programs.stat(arrays, "num_items", bool(per_stream))

    @_xla.explicit_transfers
    def can_sample(self, state: State, min_items: ArrayLike = 1) -> Array:
        """Tells whether the buffer has at least `min_items` items to sample.

        Args:
            state: The current state. It is not consumed.
            min_items: The number of items to wait for.

        Returns:
            The boolean array `num_items(state) >= min_items`.
        """
        return self.num_items(state) >= min_items

    def iter_rows(
        self,
        state: State,
        *,
        stream: int | None = None,
        max_rows: int | None = None,
        leaves: Any = None,
        progress: bool = True,
    ) -> Iterator[Batch]:
        """Goes through all stored rows in order, as batches of NumPy arrays.

        Call it outside `jit`. The streams come one after the other, each with its oldest row first.
        If the buffer is sharded over several processes, each process gets the streams of its own
        shards. Frames are not stacked, nothing is padded, and `batch.final` marks the closing rows.

        Args:
            state: The current state. It is not consumed. Do not write to it until the iteration has
                ended.
            stream: The only stream to go through. By default it is all of them.
            max_rows: The most rows in one batch. By default a batch has up to about 8 MiB.
            leaves: As for `sample`.
            progress: Whether to show a progress bar on standard error, once the iteration has taken
                a second.

        Returns:
            An iterator of batches, whose leaves are read-only arrays of shape `[T, ...]`.
        """
        return iterating.rows(
            Core.of(self), lambda use: use(state), stream, max_rows, leaves, progress
        )

    def iter_episodes(
        self, state: State, *, stream: int | None = None, leaves: Any = None, progress: bool = True
    ) -> Iterator[Batch]:
        """Goes through all stored rows as `iter_rows` does, with one batch for each episode.

        Incomplete episodes are included. A stream's oldest episode may have lost its first rows,
        and its newest may still be running.

        Args:
            state: As for `iter_rows`.
            stream: As for `iter_rows`.
            leaves: As for `sample`.
            progress: As for `iter_rows`.

        Returns:
            An iterator of batches, whose leaves have the shape `[T, ...]` for an episode of `T`
                rows.
        """
        rows = self.iter_rows(state, stream=stream, leaves=leaves, progress=progress)
        return iterating.episodes(rows, Core.of(self).rows)

    def relabel(
        self, state: State, function: Callable[[Step], Step], *, progress: bool = True
    ) -> State:
        """Rewrites some leaves of every stored step, for example to recompute the rewards.

        Call it outside `jit`. It works on a bounded number of rows at a time, so it needs little
        memory. Closing rows stay as they are. With `Host` or `Disk`, the storage must list the
        rewritten leaves as `resident` or `writable`.

        If the call fails or is interrupted, the state that you passed in is still usable, and is
        partly relabelled.

        Args:
            state: The current state. The call consumes it, unless the buffer has `donate=False`.
            function: Takes steps of shape `[N, ...]`, without frame stacks, and returns the leaves
                to overwrite, as a part of those steps. It also receives closing rows and rows of
                zeros, whose results are dropped. So it must treat each row independently.
            progress: As for `iter_rows`.

        Returns:
            The new state.
        """
        return _relabel(self, state, function, progress)

    def clear(self, state: State) -> State:
        """Empties the buffer, and keeps its device memory for new steps.

        An `Index` from before the call no longer selects anything.

        Args:
            state: As for `add`.

        Returns:
            The new, empty state.
        """
        programs, arrays = Core.of(self).unpack(state)
        return programs.state(programs.clear(arrays))

    def stats(self, state: State) -> dict[str, Array]:
        """Returns statistics of the buffer, for logging.

        It also works inside `jit`. Which keys are present depends on the configuration:

        - `size` and `num_items` are always there. So are `device_rows`, `host_rows` and
          `disk_rows`, which say where the rows are.
        - `Prioritized` adds `max_priority`, and `ignored_priorities` for the number of priorities
          that were NaN or infinite.
        - `Online` adds `queued` for the items that are waiting, and `dropped` for those that were
          overwritten while they waited.
        - `sharding` adds `misplaced_updates`, the number of items that `update` skipped because
          they were given to the wrong shard.
        - A storage with `compress` adds `stored_bytes`, the current size of the data that has left
          the device. It is a float, and is fetched from the host.

        Counters wrap around at 2^32.

        Args:
            state: The current state. It is not consumed.

        Returns:
            A dict of scalar arrays.
        """
        programs, arrays = Core.of(self).unpack(state)
        return programs.stats(arrays)

    def memory(self, example: Step) -> Memory:
        """Computes how many bytes a full buffer takes on the device, on the host and on disk.

        It allocates nothing, so you can use it to size a buffer before you create one. The figure
        for the device is the size of the state's arrays, as the CPU and GPU compilers count it. A
        TPU pads each array to a multiple of its tile size; the large arrays are shaped so that this
        adds little.

        Args:
            example: One step, as for `init`.

        Returns:
            A `Memory` with the fields `device`, `host` and `disk`.
        """
        programs = Core.of(self).programs(Spec.of(example))
        device = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(programs.shard_shapes))
        host, disk = programs.offload.memory() if programs.offload else (0, 0)
        devices = 1 if self.sharding is None else self.sharding.mesh.size
        return Memory(device * devices, host * devices, disk * devices)

    def close(self, state: State) -> None:
        """Frees the host memory and the files that hold a `Host` or `Disk` state's steps.

        Call it with the newest state when you are done. Checkpoints are not touched. What is freed
        depends on the state that you pass:

        - A state that came from a write frees its own steps, and never those of another state from
          the same `init`.
        - A state that no write has led to, such as the one that `init` returned, frees the steps of
          all the states that descend from it.
        - The result of `init`, `restore` or a dataset loader does the same after it was donated.
          Use that if the newest state was lost.
        - A state with the leading axes of `vmap` or `pmap` frees all the buffers in it.

        Inside `jit` it frees only the state's own steps, once all the calls that led to that state
        have run. So pass the last state.

        Args:
            state: The state to free.

        Raises:
            RuntimeError: The state was donated to an earlier call, and is not one that `init`,
                `restore` or a loader returned outside `jit`.
        """
        Core.of(self).close(state)

    def _request(self, batch_size: Any, online: Any) -> tuple[tuple[int, ...], bool]:
        """Checks the arguments that `sample` and `draw` share, and returns them hashable."""
        shape = checks.batch_shape("batch_size", batch_size)
        self._check_divides(shape, "batch_size")
        if not isinstance(online, bool | np.bool_):
            raise TypeError(f"online must be True or False, known before tracing; got {online!r}.")
        return shape, bool(online)

    def _check_divides(self, shape: tuple[int, ...], what: str = "The index's size") -> None:
        """Checks that the last axis of a batch's shape divides evenly over the shards."""
        if self.sharding is None:
            return
        if not shape:
            raise ValueError("On a sharded buffer the index needs its batch axis.")
        shards = Core.of(self).mesh.shards.count
        if shape[-1] % shards:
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
    piece_rows = iterating.piece_rows(programs.spec.nbytes, shard_rows)

    def index_of_piece(state: State, begin: int) -> Index:
        """Selects `piece_rows` rows of each shard, from the shard's row number `begin` on.

        The numbering pretends that every stream has `longest` rows. Those that do not exist are
        masked when they are read.
        """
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
