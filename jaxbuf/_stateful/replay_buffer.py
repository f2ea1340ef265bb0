"""`ReplayBuffer`: a `Buffer`, its state and a key behind one lock."""

import contextlib
import math
import os
import platform
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import chex
import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbuf import _display
from jaxbuf._batch import Batch, Draw, Index, Memory
from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import format, no_steps
from jaxbuf._checkpoint.commit import AnySnapshot, commit
from jaxbuf._checkpoint.folder import DictFolder, Directory, Folder
from jaxbuf._checkpoint.snapshot import Snapshot
from jaxbuf._interrupts import Deferred
from jaxbuf._runtime import iterating
from jaxbuf._runtime.adding import AddArguments, Streams
from jaxbuf._runtime.core import Core
from jaxbuf._samplers.without_replacement import WithoutReplacement
from jaxbuf._state import State
from jaxbuf._stateful import saved
from jaxbuf._stateful.drawing import Transform, first_key
from jaxbuf._stateful.leases import Lease, Leases
from jaxbuf._stateful.live import LiveState
from jaxbuf._stateful.pacing import Pace
from jaxbuf._stateful.writers import Writer
from jaxbuf._step import checks, inputs
from jaxbuf._step.choice import check_leaves
from jaxbuf._step.spec import Spec, Step
from jaxbuf._storage.door import NoClaim
from jaxbuf._views.base import View
from jaxbuf._views.transitions import check_overrides

Size = int | tuple[int, ...]


class ReplayBuffer:
    """A replay buffer that keeps its own state and random key, for loops that run in Python.

    It wraps a `Buffer`. Its methods do what the `Buffer`'s do, but they take no state and no key,
    and they change the buffer in place. It follows RLlib's `ReplayBufferInterface`. It cannot be
    used inside `jit`, so use `Buffer` itself there.

    Any number of threads may call its methods. After Ctrl-C, each call but `relabel` has happened
    either completely or not at all. You can pickle it or deep-copy it, with all its steps. Leaving
    a `with` statement closes it.

    `len(replay)` is the number of items that can be sampled, and `for batch in replay` yields
    batches of `batch_size` items.

    Args:
        buffer: The configuration, with the capacity, view, sampler and storage.
        example: One step, as for `Buffer.init`. Without it, the first call fixes the structure of a
            step. That call must then give one step to `add`, or several to `extend`.
        batch_size: The default number of items for `sample`, and the size of the batches that
            iterating yields.
        seed: The seed of the random key. The same seed and the same calls give the same batches.
        transform: A JAX function that is applied to `batch.data`. It is compiled into `sample` and
            `read`.
        prefetch: Whether iterating chooses each batch one iteration early, so that `Disk` can fetch
            it while you train. Batch k+1 then does not reflect the steps that you add, or the
            priorities that you set, in iteration k.
        samples_per_insert: The ratio of items sampled to steps added, which is kept to within a few
            batches. `sample` waits for other threads to add, and `add` waits for them to sample.
        min_items: The number of items that `sample` needs. With `samples_per_insert` it waits for
            them, and the ratio is counted from then on.

    Examples:
        >>> replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(1000), batch_size=32)
        >>> replay.add({"obs": np.ones(3), "reward": 1.0})
        >>> len(replay), replay.sample().data["obs"].shape
        (1, (32, 3))
    """

    def __init__(
        self,
        buffer: Buffer,
        example: Step = None,
        *,
        batch_size: Size | None = None,
        seed: int = 0,
        transform: Transform | None = None,
        prefetch: bool = False,
        samples_per_insert: float | None = None,
        min_items: int = 1,
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(
                "`buffer` must be a jaxbuf.Buffer, as in ReplayBuffer(jaxbuf.Buffer(100_000)); "
                f"got {buffer!r:.80}."
            )
        if isinstance(example, State):
            raise TypeError("`example` is one step, not a state. Assign a state to `.state`.")
        if transform is not None and not callable(transform):
            raise TypeError(f"`transform` must be a function of batch.data; got {transform!r:.80}.")
        checks.one_of("prefetch", prefetch, False, True)
        self._buffer = buffer
        self._transform = transform
        self._prefetch = prefetch
        self._ahead: Draw | None = None  # What iterating has drawn, and not yet yielded.
        self._batch_size = _shape("batch_size", batch_size)
        self._key: Any = first_key(seed)
        self._min_items = checks.integer("min_items", min_items, maximum=buffer.capacity)
        if samples_per_insert is not None and not checks.real(
            "samples_per_insert", samples_per_insert
        ):
            raise ValueError("samples_per_insert must be above 0. For no ratio, leave it out.")
        self._ratio = samples_per_insert
        self._make_locks()
        self._spec: Spec | None = None
        self._live: LiveState | None = None  # None before the first step, and after `close`.
        if example is not None:
            with Deferred():
                self.state = buffer.init(example)

    def _make_locks(self) -> None:
        """Makes all that belongs to this process, and so is not pickled."""
        self._lock = threading.RLock()
        self._rules = Core.of(self._buffer).rules
        self._leases = Leases(self._buffer.streams or 1)
        self._recorders: weakref.WeakSet[Any] = weakref.WeakSet()
        """The Gymnasium recorders that add to all streams, without a writer."""
        self._pace: Pace | None = None
        if self._ratio is not None:
            batch = math.prod(self._batch_size or (0,))
            self._pace = Pace(float(self._ratio), self._min_items, batch, self._lock)

    @property
    def buffer(self) -> Buffer:
        """The `Buffer` that holds the configuration."""
        return self._buffer

    @property
    def state(self) -> State | None:
        """The state of the `Buffer`, or None before the first step.

        The next write consumes a state that you have read from here, so do not use it after that.

        Assign to this property to take over a state, such as one from a compiled loop or a dataset
        loader. Unless the new state continues the old one, you must close the old one yourself.
        """
        with self._lock, Deferred():
            return None if self._spec is None else self._live_state().lend()

    @state.setter
    def state(self, state: State) -> None:
        spec = Core.of(self._buffer).unpack(state)[0].spec
        with self._lock, Deferred():
            if self._live is not None and self._live.spec == spec:
                self._live.replace(state)
            else:
                self._live = LiveState(self._buffer, state, self._transform)
            self._spec = self._live.spec
            self._ahead = None
            if self._pace:
                self._pace.restart()

    def add(
        self,
        batch: Step,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        stream: int | range | None = None,
        timeout: float | None = None,
    ) -> None:
        """Appends one step to each stream.

        As in RLlib, it also takes several steps at once, which it recognises by one more leading
        axis on every leaf.

        The values are checked and copied during the call, so you can reuse your arrays at once.
        Small NumPy steps then wait in host memory, and are written together before anything reads
        the buffer.

        Args:
            batch: An observation, the action taken there and the reward that followed. If the
                buffer has `streams`, each leaf has the shape `[streams, ...]`.
            terminated: Whether the episode terminated at this step, for each stream.
            truncated: Whether the episode was truncated at this step, for each stream.
            final: Part of a step, such as `{"obs": next_obs}`, to store after an episode's last
                step. See `Buffer.add`.
            mask: Which streams get a step. The others are left as they are.
            priority: The priority of the item that starts at this step, as for `Buffer.add`.
            stream: Adds to this stream alone, and the step and the flags then have no stream axis.
                With a `range` of streams, their stream axis has the length of that range.
            timeout: With `samples_per_insert`, the most seconds to wait for other threads to
                sample.

        Raises:
            TimeoutError: If it has waited for `timeout` seconds. Nothing is added then.
        """
        # This skips the NamedTuple's own constructor, whose cost shows in a call this short.
        given = tuple.__new__(AddArguments, (batch, terminated, truncated, final, mask, priority))
        stream = None if stream is None else self._stream(stream)
        with self._lock:
            # Collecting takes effect in its last assignment, so it needs no shield from Ctrl-C.
            live = None if self._pace else self._live
            if live is None or not live.stage.collect(given, stream):
                self._write(given, stream, timeout, timed=False)

    def extend(
        self,
        steps: Step,
        *,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        final: Any = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        stream: int | range | None = None,
        timeout: float | None = None,
    ) -> None:
        """Appends several steps to each stream.

        The steps, flags, mask and priority have one more leading axis than for `add`, which is
        time.

        Args:
            steps: The steps, as `[time, streams, ...]`, or as `[time, ...]` without `streams`.
            terminated: As for `add`.
            truncated: As for `add`.
            final: As for `add`, with the time axis first.
            mask: As for `add`.
            priority: As for `add`.
            stream: As for `add`.
            timeout: As for `add`.
        """
        given = AddArguments(steps, terminated, truncated, final, mask, priority)
        self._write(given, None if stream is None else self._stream(stream), timeout, timed=True)

    def writer(self, streams: range) -> Writer:
        """Returns a writer that adds to some streams alone, for an actor with its own environments.

        It ends the streams' running episodes as truncated, so a restarted actor never continues the
        episodes of the one before it. If another writer has any of the streams, that writer is
        closed, and raises a `RuntimeError` at its next call.

        Args:
            streams: The numbers of the streams, such as `range(8, 16)`.

        Returns:
            The writer, which is also a context manager.
        """
        streams = self._rules.check_range("streams", streams)
        with self._lock, Deferred():
            self._truncate_where(self._leases.affected_by(streams))
            return Writer(self, self._leases.grant(streams))

    def sample(
        self,
        num_items: Size | None = None,
        *,
        gamma: chex.Numeric | None = None,
        n: chex.Numeric | None = None,
        online: bool = True,
        leaves: Any = None,
        timeout: float | None = None,
    ) -> Batch:
        """Samples a batch of items.

        Args:
            num_items: The number of items, or a shape such as `(updates, batch)` for several
                batches. The default is `batch_size`.
            gamma: As for `Buffer.sample`.
            n: As for `Buffer.sample`.
            online: As for `Buffer.sample`.
            leaves: As for `Buffer.sample`.
            timeout: With `samples_per_insert`, the most seconds to wait for other threads to add.

        Returns:
            The batch, with `transform` applied to its `data`.

        Raises:
            ValueError: If the buffer has fewer than `min_items` items. With `samples_per_insert` it
                waits for them instead.
            TimeoutError: If it has waited for `timeout` seconds.
        """
        size = self._size(num_items)
        overrides = check_overrides(self._buffer.view, gamma, n, leaves)
        with self._lock, Deferred():
            live = self._with_items(timeout)
            self._key, batch = live.sample(self._key, overrides, size, online)
            self._drew(live, math.prod(size))
        return batch

    def draw(
        self,
        num_items: Size | None = None,
        *,
        online: bool = True,
        leaves: Any = None,
        timeout: float | None = None,
    ) -> Draw:
        """Selects items as `sample` does, but leaves reading them to `read`.

        `Disk` starts to fetch their steps in the background, so draw the next batch before you
        train on this one.

        Args:
            num_items: As for `sample`.
            online: As for `Buffer.sample`.
            leaves: As for `Buffer.draw`.
            timeout: As for `sample`.

        Returns:
            The selected items, to pass to `read`.
        """
        size = self._size(num_items)
        leaves = check_leaves(leaves)
        with self._lock, Deferred():
            live = self._with_items(timeout)
            self._key, drawn = live.run(live.programs.draw, self._key, leaves, size, online)
            self._drew(live, math.prod(size))
        return drawn

    def read(
        self,
        items: Draw | Index,
        *,
        view: View | None = None,
        gamma: chex.Numeric | None = None,
        n: chex.Numeric | None = None,
        leaves: Any = None,
    ) -> Batch:
        """Reads the items that `draw` or `index` selected.

        Items that were overwritten since then come back masked.

        Args:
            items: The result of `draw` or `index`, or a batch's `index`.
            view: Another view to read from the same first rows, as for `Buffer.read`.
            gamma: As for `Buffer.sample`.
            n: As for `Buffer.sample`.
            leaves: As for `Buffer.sample`.

        Returns:
            The batch. `transform` is applied to its `data`, unless you give a `view`.
        """
        overrides = check_overrides(Core.of(self._buffer).check_view(view), gamma, n, leaves)
        with self._lock, Deferred():
            live = self._live_state()
            _, batch = live.run(live.programs.read, self._key, overrides, inputs.items(items), view)
        return batch

    def index(self, stream: ArrayLike, position: ArrayLike, *, rows: bool = False) -> Index:
        """Selects items by their position in a stream, instead of at random.

        Args:
            stream: The stream's number, which is 0 without `streams`. It broadcasts with
                `position`.
            position: The position among the stream's items. 0 is the oldest, and -1 is the newest.
            rows: Whether `position` counts the stored rows instead of the items.

        Returns:
            An `Index` for `read`, `update` or `update_priorities`.
        """
        return self._with_state(lambda x: self._buffer.index(x, stream, position, rows=rows))

    def remaining(self, index: Index) -> Array:
        """Counts, for each item, the stored rows that follow its first row in the same episode.

        Args:
            index: The `index` of a sampled batch.

        Returns:
            The counts, as for `Buffer.remaining`.
        """
        return self._with_state(lambda x: self._buffer.remaining(x, index))

    def shift(self, index: Index, offset: ArrayLike) -> Index:
        """Moves an index to a later or an earlier row of the same episode.

        Args:
            index: The `index` of a sampled batch.
            offset: As for `Buffer.shift`.

        Returns:
            An `Index` to read with `view=Steps()`.
        """
        return self._with_state(lambda x: self._buffer.shift(x, index, offset))

    def iter_rows(
        self,
        *,
        stream: int | None = None,
        max_rows: int | None = None,
        leaves: Any = None,
        progress: bool = True,
    ) -> Iterator[Batch]:
        """Iterates over the rows that are stored at the time of the call.

        You may add steps meanwhile. Rows that are overwritten before their turn are left out.
        `transform` is not applied.

        Args:
            stream: The only stream to read. By default all are read, one after the other.
            max_rows: As for `Buffer.iter_rows`.
            leaves: As for `Buffer.sample`.
            progress: As for `Buffer.iter_rows`.

        Returns:
            An iterator over batches of read-only NumPy arrays `[T, ...]`, oldest rows first.
        """
        if self._spec is None:
            return iter(())
        core = Core.of(self._buffer)
        return iterating.rows(core, self._with_state, stream, max_rows, leaves, progress)

    def iter_episodes(
        self, *, stream: int | None = None, leaves: Any = None, progress: bool = True
    ) -> Iterator[Batch]:
        """Iterates over the stored rows as `iter_rows` does, with one batch for each episode.

        Args:
            stream: The only stream to read. By default all are read, one after the other.
            leaves: As for `Buffer.sample`.
            progress: As for `Buffer.iter_rows`.

        Returns:
            An iterator over the episodes. A stream's oldest episode may have lost its beginning,
                and its newest may still be running.
        """
        rows = self.iter_rows(stream=stream, leaves=leaves, progress=progress)
        return iterating.episodes(rows, Core.of(self._buffer).rows)

    def relabel(self, function: Callable[[Step], Step], *, progress: bool = True) -> None:
        """Writes `function(steps)` over every stored step, for example to change the rewards.

        Other threads wait until it is done. Ctrl-C can leave the buffer partly relabelled.

        Args:
            function: Maps `[N, ...]` steps to the leaves to replace, as for `Buffer.relabel`.
            progress: As for `Buffer.iter_rows`.
        """
        with self._lock, Deferred():
            if self._spec is not None:
                live = self._live_state()
                live.go_on_with(self._buffer.relabel(live.lend(), function, progress=progress))

    def sample_future(
        self, index: Index, *, gamma: chex.Numeric | None = None, leaves: Any = None
    ) -> Batch:
        """Samples one later row from each item's episode, to use as a hindsight goal.

        Args:
            index: The `index` of a sampled batch.
            gamma: As for `Buffer.sample_future`. By default all later rows are equally likely.
            leaves: As for `Buffer.sample`.

        Returns:
            A batch of single steps, to which `transform` is not applied.
        """
        gamma = inputs.gamma(gamma)
        index = inputs.index(index)
        leaves = check_leaves(leaves)
        with self._lock, Deferred():
            live = self._live_state()
            self._key, batch = live.run(
                live.programs.sample_future, self._key, gamma, index, leaves
            )
        return batch

    def __iter__(self) -> Iterator[Batch]:
        """Yields batches of `batch_size` items.

        With `WithoutReplacement` it stops at the end of the epoch. Otherwise it never stops.
        """
        epochs = self._has_epochs
        shape = self._batch_size or ()
        if epochs and math.prod(shape[:-1]) > 1:
            raise ValueError(
                f"batch_size={shape} draws several batches at once, and some could belong to the "
                f"next epoch. To iterate over one epoch, use batch_size={shape[-1]}."
            )
        while True:
            batch = self._next()
            yield batch
            if epochs and jax.device_get(batch.epoch_end).any():
                return

    @property
    def _has_epochs(self) -> bool:
        return isinstance(self._buffer.sampler, WithoutReplacement)

    def _next(self) -> Batch:
        with self._lock, Deferred():
            if not self._prefetch and self._ahead is None:
                return self.sample()
            if self._ahead is None:
                self._with_items(None)  # While it waits, another thread may draw ahead.
            live = self._live_state()
            with self._draws_undone_on_error(live):
                drawn = self._ahead or self.draw()
                following = self.draw() if self._may_draw_ahead(live, drawn) else None
                batch = self.read(drawn)
            self._ahead = following
            return batch

    def _may_draw_ahead(self, live: LiveState, drawn: Draw) -> bool:
        """Returns whether to draw the batch after `drawn` now. That draw must not have to wait."""
        if not self._prefetch:
            return False
        if self._has_epochs and jax.device_get(drawn.epoch_end).any():
            return False  # The next epoch is to begin with the items that exist when it is due.
        if self._pace and not self._pace.allows_sample:
            return False
        return live.has_items(self._min_items)

    @contextlib.contextmanager
    def _draws_undone_on_error(self, live: LiveState) -> Iterator[None]:
        """If the block raises, puts back the key, the sampler's state and the pacing."""
        key = self._key
        undo_draws = live.prepare_undo()
        undo_pacing = self._pace.prepare_undo() if self._pace else None
        try:
            yield
        except BaseException:
            self._key = key
            undo_draws()
            if undo_pacing is not None:
                undo_pacing()
            raise

    def update_priorities(self, index: Index, priorities: ArrayLike) -> None:
        """Sets the priorities of sampled items, by the rules of `Buffer.update_priorities`.

        Args:
            index: The `index` of a sampled batch.
            priorities: One number for each item, or a single number for all of them.
        """
        with self._lock, Deferred():
            self._live_state().change(self._buffer.update_priorities, index, priorities)

    def update(
        self, index: Index, fields: Any, *, mask: ArrayLike | None = None, view: View | None = None
    ) -> None:
        """Overwrites some leaves of the steps that were sampled, as `Buffer.update` does.

        Args:
            index: The `index` of a sampled batch.
            fields: The part of a step to overwrite, with the shapes that it has in `batch.data`.
            mask: As for `Buffer.update`.
            view: As for `Buffer.update`.
        """
        with self._lock, Deferred():
            self._live_state().change(self._buffer.update, index, fields, mask=mask, view=view)

    def truncate(self, mask: ArrayLike | None = None, *, stream: int | range | None = None) -> None:
        """Ends each stream's running episode as truncated.

        Call it when you resume a run with fresh environments.

        Args:
            mask: One flag for each stream. If it is given, only the flagged streams are truncated.
            stream: The only stream, or range of streams, to truncate. Give it in place of `mask`.
        """
        if stream is not None:
            if mask is not None:
                raise ValueError("truncate takes either `mask` or stream=, but it got both.")
            self._stream(stream)
            chosen = np.zeros(self._buffer.streams or 1, bool)
            chosen[stream] = True
            mask = chosen.reshape(self._rules.stream_axis(None))
        with self._lock, Deferred():
            if self._spec is not None:
                live = self._live_state()
                live.go_on_with(self._buffer.truncate(live.state(), mask))

    def clear(self) -> None:
        """Empties the buffer, but keeps the structure of a step.

        An `Index` from before the call no longer refers to any item.
        """
        with self._lock, Deferred():
            if self._spec is not None:
                self.state = self._buffer.clear(self._live_state().state())

    def size(self, *, per_stream: bool = False) -> Any:
        """Counts the stored rows, which are the steps and any closing rows.

        Args:
            per_stream: Whether to count each stream separately.

        Returns:
            A Python integer, or with `per_stream` a NumPy array `[streams]`.
        """
        return self._count(self._buffer.size, per_stream)

    def num_items(self, *, per_stream: bool = False) -> Any:
        """Counts the items that can be sampled. `len(replay)` gives the same number.

        With `Online(None)`, these are the items that are still waiting in the queue.

        Args:
            per_stream: Whether to count each stream separately.

        Returns:
            A Python integer, or with `per_stream` a NumPy array `[streams]`.
        """
        if per_stream:
            return self._count(self._buffer.num_items, per_stream)
        with self._lock, Deferred():
            return 0 if self._spec is None else self._live_state().num_items()

    def __len__(self) -> int:
        return self.num_items()

    def can_sample(self, min_items: int | None = None) -> bool:
        """Tells whether the buffer has at least `min_items` items.

        Prefer it to `len(replay)` in a loop, since it seldom has to wait for the device.

        Args:
            min_items: The number of items needed. The default is the constructor's `min_items`.
        """
        min_items = self._min_items if min_items is None else min_items
        with self._lock, Deferred():
            return min_items <= 0 if self._spec is None else self._live_state().has_items(min_items)

    def stats(self) -> dict[str, Array]:
        """Returns a dict of scalars for logging. `Buffer.stats` lists its keys."""
        with self._lock, Deferred():
            return self._buffer.stats(self._live_state().state())

    def memory(self, example: Any = None) -> Memory:
        """Computes the bytes that the full buffer takes on the device, the host and the disk.

        Args:
            example: One step, as for `Buffer.init`. You need it only while the buffer does not know
                the structure of a step yet.
        """
        return self._buffer.memory(self._known().example() if example is None else example)

    def close(self) -> None:
        """Frees the stored steps, if any were added.

        Afterwards, only `restore` and `set_state` make the buffer usable again. Calls that are
        waiting because of `samples_per_insert` wake up and raise a `ValueError`.
        """
        with self._lock, Deferred():
            if self._pace:
                self._pace.close()
            live = self._live
            self._live = None
            if live is not None:
                live.claim().close()

    def get_state(self) -> dict[str, Any]:
        """Returns a snapshot of all the steps and the random key, for `set_state`.

        The snapshot is a dict that can be pickled. It holds every step in memory, even with `Disk`,
        so use `save` for a large buffer.
        """
        with self._lock, Deferred():
            if self._spec is None:
                key = jax.device_get(self._key).tolist()
                return {"format": format.VERSION, "files": {}, "key": key}
            snapshot = self._take()
            nesting = self._spec.positions()
        folder = DictFolder({})
        snapshot.write(folder)
        return {"format": format.VERSION, "files": folder.files, "structure": nesting}

    def set_state(self, state: dict[str, Any]) -> None:
        """Replaces the steps and the random key with those of a snapshot.

        Args:
            state: The result of `get_state`. It may come from another `ReplayBuffer`, whose
                configuration can differ only in the storage, the sharding and gamma.
        """
        if not isinstance(state, dict) or not {"format", "files"} <= state.keys():
            raise TypeError(f"`state` must come from get_state(); got {type(state).__name__}.")
        version = state["format"]
        if version not in range(1, format.VERSION + 1):
            raise ValueError(
                f"The snapshot has format {version}, and this jaxbuf reads up to {format.VERSION}. "
                "Upgrade jaxbuf."
            )
        with self._lock, Deferred():
            if "key" in state:  # From before the first step.
                self._start_over(np.array(state["key"], np.uint32))
            else:
                self._load(DictFolder(state["files"]), state["structure"])

    def get_host(self) -> str:
        """Returns the computer's network name, as RLlib's buffers do."""
        return platform.node()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint with the steps and the random key.

        Other threads can go on adding and sampling meanwhile. To save the buffer beside an agent in
        an Orbax `CheckpointManager`, use `SaveArgs(replay)`.

        Args:
            path: The folder to create. It must not exist yet.

        Raises:
            FileExistsError: If `path` already exists.
        """
        commit(path, self._take_snapshot())

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the buffer's contents with those of a checkpoint.

        Args:
            path: A checkpoint that `save`, `SaveArgs` or `jaxbuf.save` wrote. One from
                `jaxbuf.save` has no random key, so the buffer then keeps its own.
        """
        self._restore_from(Directory(path), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Returns the attributes to pickle, with a snapshot in place of the contents."""
        local = ("_lock", "_rules", "_leases", "_recorders", "_pace")
        contents = dict.fromkeys((*local, "_spec", "_live", "_ahead", "_key"))
        return vars(self) | contents | {"_snapshot": ReplayBuffer.get_state(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_locks()
        ReplayBuffer.set_state(self, vars(self).pop("_snapshot"))

    def _table(self) -> _display.LeafTable:
        live = self._live
        if live is None:
            status = "no steps yet" if self._spec is None else "closed"
            return _display.LeafTable(f"ReplayBuffer: {self._buffer.capacity:,} rows, {status}", [])
        return Core.of(self._buffer).programs(live.spec).layout.table("ReplayBuffer")

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _with_state(self, use: Callable[[State], Any]) -> Any:
        with self._lock, Deferred():
            return use(self._live_state().state())

    def _count(self, method: Callable[..., Array], per_stream: bool) -> Any:
        counts = np.zeros(self._buffer.streams or 1, np.int32)
        if self._spec is not None:
            on_device = self._with_state(lambda state: method(state, per_stream=True))
            counts = np.array(jax.device_get(on_device))
        return counts if per_stream else int(counts.sum())

    def _size(self, num_items: Size | None) -> tuple[int, ...]:
        size = _shape("num_items", num_items) or self._batch_size
        if size is None:
            raise ValueError("No batch size was given. Call sample(256), or set batch_size=.")
        return size

    def _stream(self, stream: int | range) -> Streams:
        """Checks a `stream` argument. Returns None if the call is the same as one without it."""
        streams = self._buffer.streams
        if isinstance(stream, range):
            return None if len(self._rules.check_range("stream", stream)) == streams else stream
        stream = checks.integer("stream", stream, 0, (streams or 1) - 1)
        return None if streams is None else stream

    def _truncate_where(self, chosen: np.ndarray) -> None:
        """Truncates the streams of a `[streams]` mask, which is `[1]` with `streams=None`."""
        self.truncate(chosen.reshape(self._rules.stream_axis(None)))

    def _release(self, lease: Lease) -> None:
        """Does the work of `Writer.close`."""
        with self._lock, Deferred():
            if lease.ended is None:
                if self._live is not None:
                    self._truncate_where(self._leases.held(lease))
                self._leases.end(lease, "This writer is closed. Get a new one for its streams.")

    def _wait_to_add(self, timeout: float | None) -> None:
        with self._lock, Deferred():
            if self._pace:
                self._pace.wait_to_add(self.can_sample, timeout)

    def _spec_or(self, example: Step) -> Spec:
        """Returns what a step is. If that is not known yet, `example` decides it."""
        with self._lock, Deferred():
            if self._spec is None:
                self.state = self._buffer.init(example)
            return self._known()

    def _write(
        self, given: AddArguments, stream: Streams, timeout: float | None, timed: bool
    ) -> None:
        with self._lock, Deferred():
            if self._pace:
                self._pace.wait_to_add(self.can_sample, timeout)
            if self._spec is None:
                self._begin(given, stream, timed)
            elif timed:
                self._live_state().extend(given, stream)
            else:
                self._live_state().add(given, stream)
            if self._pace:
                self._pace.added(self._live_state().steps_in(given), self.num_items)

    def _drew(self, live: LiveState, items: int) -> None:
        live.drew(items)
        if self._pace:
            self._pace.sampled(items)

    def _with_items(self, timeout: float | None) -> LiveState:
        if self._pace:
            self._pace.wait_to_sample(self.can_sample, timeout)
        live = None if self._spec is None else self._live_state()
        if live is None or not live.has_items(self._min_items):
            why = f"its view is {self._buffer.view}"
            if self._live is not None and self._live.drains:
                why += ", and its queue gives each item only once"
            what = (
                "is no item"
                if self._min_items == 1
                else f"are fewer than {self._min_items:,} items"
            )
            raise ValueError(
                f"There {what} to sample: the buffer holds {self.size():,} rows, {why}. "
                "Add steps until can_sample() is true."
            )
        return live

    def _known(self) -> Spec:
        if self._spec is None:
            raise ValueError(
                "This ReplayBuffer does not know what a step is yet. Add one, or pass an example."
            )
        return self._spec

    def _live_state(self) -> LiveState:
        if self._live is None:
            self._known()
            raise ValueError("This ReplayBuffer is closed. Make a new one, or restore it.")
        self._live.take_back()
        return self._live

    def _begin(self, given: AddArguments, stream: Streams, timed: bool) -> None:
        """Makes the first write, which fixes the step structure unless the write is refused."""
        example = self._rules.example(given.steps, stream, timed)
        live = LiveState(self._buffer, self._buffer.init(example), self._transform)
        try:
            (live.extend if timed else live.add)(given, stream)
        except BaseException:
            live.claim().close()
            raise
        self._live = live
        self._spec = live.spec

    def _take(self) -> Snapshot:
        with self._lock, Deferred():
            return saved.take(self._buffer, self._live_state().state(), self._key, self._ahead)

    def _take_snapshot(self) -> AnySnapshot:
        """Returns what `save` and `SaveArgs` write: the buffer as it is now."""
        with self._lock, Deferred():
            if self._spec is None:
                return no_steps.KeySnapshot(self._buffer, jax.device_get(self._key).tolist())
            return self._take()

    def _restore_from(self, folder: Directory, example: Step) -> None:
        """Does the work of `restore` and `RestoreArgs`."""
        with self._lock, Deferred():
            key = no_steps.saved_key(folder)
            if key is None:
                self._load(folder, example=example)
            else:
                self._start_over(key)

    def _load(self, folder: Folder, structure: Any = None, example: Step = None) -> None:
        if example is None and self._spec is not None:
            example = self._spec.example()
        self._replace(*saved.read(folder, self._buffer, example, structure))

    def _start_over(self, key: np.ndarray) -> None:
        """Goes back to before the first step. A step structure that is known by now stays."""
        empty = None if self._spec is None else self._buffer.init(self._spec.example())
        self._replace(empty, key)

    def _replace(
        self, state: State | None, key: np.ndarray | None, ahead: Draw | None = None
    ) -> None:
        old = NoClaim() if self._live is None else self._live.claim()
        self._key = self._key if key is None else key
        if state is not None:
            self.state = state
            self._ahead = ahead
            # The next steps of writers and recorders do not continue the episodes that were saved.
            written = self._leases.held() | bool(self._recorders)
            if written.any():
                self._truncate_where(written)
        elif self._pace:
            self._pace.restart()
        old.close()


def _shape(name: str, size: Size | None) -> tuple[int, ...] | None:
    return None if size is None else checks.batch_shape(name, size)
