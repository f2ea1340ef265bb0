"""`ReplayBuffer`: a `Buffer`, its state and a key behind one lock."""

import contextlib
import math
import os
import platform
import threading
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
from jaxbuf._runtime.adding import AddArguments
from jaxbuf._runtime.core import Core
from jaxbuf._samplers.without_replacement import WithoutReplacement
from jaxbuf._state import State
from jaxbuf._stateful import saved
from jaxbuf._stateful.drawing import Transform, first_key
from jaxbuf._stateful.live import LiveState
from jaxbuf._stateful.pacing import Pace
from jaxbuf._step import checks, inputs
from jaxbuf._step.spec import Spec, Step, show
from jaxbuf._storage.door import NoClaim
from jaxbuf._views.base import View
from jaxbuf._views.transitions import check_overrides

Size = int | tuple[int, ...]


class ReplayBuffer:
    """The stateful face of a `Buffer`, for Python loops, with RLlib's `ReplayBufferInterface`.

    Its methods mean what they mean on `Buffer`, without the state and the key. Any number of
    threads may call them, and after Ctrl-C each call has happened wholly or not at all. It can be
    pickled and deep-copied, with all its steps, and `with` closes it. It cannot be used inside jit.

    >>> replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(1000), batch_size=32)
    >>> replay.add({"obs": np.ones(3), "reward": 1.0})
    >>> len(replay), replay.sample().data["obs"].shape
    (1, (32, 3))

    Args:
        buffer: The configuration.
        example: One step, as for `Buffer.init`. Without it the first call fixes the structure: one
            step for `add`, several for `extend`.
        batch_size: The default of `sample`, and the size of the batches that iterating yields.
        seed: Equal seeds and calls give equal batches.
        transform: A JAX function of `batch.data`, compiled into `sample` and `read`.
        prefetch: Iterating draws one batch ahead, so that `Disk` fetches it while you train.
        samples_per_insert: Keeps the items sampled per step added at this ratio, to within a few
            batches: `sample` waits for other threads to add, and `add` for them to sample.
        min_items: The items that `sample` needs. With a ratio it waits for them, and the ratio
            counts from there on.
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
        self._lock = threading.RLock()
        self._pace: Pace | None = None
        if self._ratio is not None:
            batch = math.prod(self._batch_size or (0,))
            self._pace = Pace(float(self._ratio), self._min_items, batch, self._lock)

    @property
    def buffer(self) -> Buffer:
        """The configuration."""
        return self._buffer

    @property
    def state(self) -> State | None:
        """The `Buffer`'s state, or None before the first step. The next write consumes it.

        Assign to it to take over a state, such as one from a compiled loop or a dataset. The
        state that it replaces is yours to close, unless the new one continues it.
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
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Appends one step per stream; or, as in RLlib, several, known by one more leading axis.

        The values are checked and copied at the call. Small NumPy steps then wait on the host, and
        are written together before anything reads the buffer.

        Args:
            stream: Adds to this stream alone. The step and the flags then have no stream axis.
            timeout: With `samples_per_insert`, the seconds to wait before a `TimeoutError`.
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
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """`add` for `[T, S, ...]`, time first."""
        given = AddArguments(steps, terminated, truncated, final, mask, priority)
        self._write(given, None if stream is None else self._stream(stream), timeout, timed=True)

    def sample(
        self,
        num_items: Size | None = None,
        *,
        gamma: chex.Numeric | None = None,
        n: chex.Numeric | None = None,
        online: bool = True,
        timeout: float | None = None,
    ) -> Batch:
        """Draws `num_items` items, by default `batch_size`.

        Below `min_items` it is a `ValueError`. With `samples_per_insert` it waits instead, and
        after `timeout` seconds raises a `TimeoutError`.
        """
        size = self._size(num_items)
        overrides = check_overrides(self._buffer.view, gamma, n)
        with self._lock, Deferred():
            live = self._with_items(timeout)
            self._key, batch = live.sample(self._key, overrides, size, online)
            self._drew(live, math.prod(size))
        return batch

    def draw(
        self, num_items: Size | None = None, *, online: bool = True, timeout: float | None = None
    ) -> Draw:
        """The first half of `sample`: picks items, whose rows `Disk` starts to fetch."""
        size = self._size(num_items)
        with self._lock, Deferred():
            live = self._with_items(timeout)
            self._key, drawn = live.run(live.programs.draw, self._key, size, online)
            self._drew(live, math.prod(size))
        return drawn

    def read(
        self,
        items: Draw | Index,
        *,
        view: View | None = None,
        gamma: chex.Numeric | None = None,
        n: chex.Numeric | None = None,
    ) -> Batch:
        """The second half of `sample`. With a `view`, the `transform` is not applied."""
        overrides = check_overrides(Core.of(self._buffer).check_view(view), gamma, n)
        with self._lock, Deferred():
            live = self._live_state()
            _, batch = live.run(live.programs.read, self._key, overrides, inputs.items(items), view)
        return batch

    def index(self, stream: ArrayLike, position: ArrayLike, *, rows: bool = False) -> Index:
        """Names items, or with `rows` stored rows, by their position: -1 is a stream's newest."""
        return self._with_state(lambda x: self._buffer.index(x, stream, position, rows=rows))

    def iter_rows(
        self, *, stream: int | None = None, max_rows: int | None = None, progress: bool = True
    ) -> Iterator[Batch]:
        """Yields the rows that are stored at the call, less any that are overwritten meanwhile."""
        if self._spec is None:
            return iter(())
        return iterating.rows(Core.of(self._buffer), self._with_state, stream, max_rows, progress)

    def iter_episodes(self, *, stream: int | None = None, progress: bool = True) -> Iterator[Batch]:
        """`iter_rows` with one batch per episode."""
        rows = self.iter_rows(stream=stream, progress=progress)
        return iterating.episodes(rows, Core.of(self._buffer).rows)

    def relabel(self, function: Callable[[Step], Step], *, progress: bool = True) -> None:
        """Writes `function(steps)` over every stored step. Ctrl-C can leave that partly done."""
        with self._lock, Deferred():
            if self._spec is not None:
                live = self._live_state()
                live.go_on_with(self._buffer.relabel(live.lend(), function, progress=progress))

    def sample_future(self, index: Index, *, gamma: chex.Numeric | None = None) -> Batch:
        """For each item, one later row of its episode. The `transform` is not applied."""
        gamma = inputs.gamma(gamma)
        index = inputs.index(index)
        with self._lock, Deferred():
            live = self._live_state()
            self._key, batch = live.run(live.programs.sample_future, self._key, gamma, index)
        return batch

    def __iter__(self) -> Iterator[Batch]:
        """Batches of `batch_size`: with `WithoutReplacement` to the epoch's end, else for ever."""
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
        """Sets the priorities of sampled items."""
        with self._lock, Deferred():
            self._live_state().change(self._buffer.update_priorities, index, priorities)

    def update(
        self, index: Index, fields: Any, *, mask: ArrayLike | None = None, view: View | None = None
    ) -> None:
        """Overwrites some leaves at the steps that were sampled."""
        with self._lock, Deferred():
            self._live_state().change(self._buffer.update, index, fields, mask=mask, view=view)

    def truncate(self, mask: ArrayLike | None = None) -> None:
        """Ends each stream's open episode as truncated."""
        with self._lock, Deferred():
            if self._spec is not None:
                live = self._live_state()
                live.go_on_with(self._buffer.truncate(live.state(), mask))

    def clear(self) -> None:
        """Empties the buffer. The structure stays, and earlier indices go stale."""
        with self._lock, Deferred():
            if self._spec is not None:
                self.state = self._buffer.clear(self._live_state().state())

    def size(self, *, per_stream: bool = False) -> Any:
        """The stored rows, closing rows included: an int, or with `per_stream` a NumPy array."""
        return self._count(self._buffer.size, per_stream)

    def num_items(self, *, per_stream: bool = False) -> Any:
        """The valid items, or with `Online(None)` those that are waiting; counted as in `size`."""
        if per_stream:
            return self._count(self._buffer.num_items, per_stream)
        with self._lock, Deferred():
            return 0 if self._spec is None else self._live_state().num_items()

    def __len__(self) -> int:
        return self.num_items()

    def can_sample(self, min_items: int | None = None) -> bool:
        """Whether `len(self) >= min_items`, by default the constructor's.

        Unlike `len`, it seldom waits for the device.
        """
        min_items = self._min_items if min_items is None else min_items
        with self._lock, Deferred():
            return min_items <= 0 if self._spec is None else self._live_state().has_items(min_items)

    def stats(self) -> dict[str, Array]:
        """Scalars for logging."""
        with self._lock, Deferred():
            return self._buffer.stats(self._live_state().state())

    def memory(self, example: Any = None) -> Memory:
        """The bytes that the full buffer takes. It needs an `example` until the first step."""
        return self._buffer.memory(self._known().example() if example is None else example)

    def close(self) -> None:
        """Frees the steps, if any were added. Only `restore` and `set_state` then reopen it.

        Calls that wait for `samples_per_insert` wake, and raise a `ValueError`.
        """
        with self._lock, Deferred():
            if self._pace:
                self._pace.close()
            live, self._live = self._live, None
            if live is not None:
                live.claim().close()

    def get_state(self) -> dict[str, Any]:
        """A picklable snapshot of all steps and the key, in memory whatever the storage."""
        with self._lock, Deferred():
            if self._spec is None:
                key = jax.device_get(self._key).tolist()
                return {"format": format.VERSION, "files": {}, "key": key}
            snapshot, nesting = self._take(), self._spec.positions()
        snapshot.write(folder := DictFolder({}))
        return {"format": format.VERSION, "files": folder.files, "structure": nesting}

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes back to a `get_state()`. Only the storage, the sharding and gamma may differ."""
        if not isinstance(state, dict) or not {"format", "files"} <= state.keys():
            raise TypeError(f"`state` must come from get_state(); got {type(state).__name__}.")
        if (version := state["format"]) not in range(1, format.VERSION + 1):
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
        """The computer's network name, as in RLlib."""
        return platform.node()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, with the key, to a new `path`. Other threads go on meanwhile.

        To save it beside an agent in an Orbax `CheckpointManager`, use `SaveArgs(replay)`.
        """
        commit(path, self._take_snapshot())

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the contents with a checkpoint's, from `save`, `SaveArgs` or `jaxbuf.save`."""
        self._restore_from(Directory(path), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Returns the attributes to pickle, with a snapshot in place of the contents."""
        contents = dict.fromkeys(("_lock", "_pace", "_spec", "_live", "_ahead", "_key"))
        return vars(self) | contents | {"_snapshot": ReplayBuffer.get_state(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_locks()
        ReplayBuffer.set_state(self, vars(self).pop("_snapshot"))

    def _table(self) -> _display.LeafTable:
        if (live := self._live) is None:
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
        if (size := _shape("num_items", num_items) or self._batch_size) is None:
            raise ValueError("Say how many items to draw: sample(256), or set batch_size=.")
        return size

    def _stream(self, stream: int) -> int | None:
        """Checks a stream's number. Returns None if steps have no stream axis anyway."""
        stream = checks.integer("stream", stream, 0, (self._buffer.streams or 1) - 1)
        return None if self._buffer.streams is None else stream

    def _write(
        self, given: AddArguments, stream: int | None, timeout: float | None, timed: bool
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
        if self._spec is None or not (live := self._live_state()).has_items(self._min_items):
            why = f"its view is {self._buffer.view}"
            if self._live is not None and self._live.drains:
                why += ", and its queue gives each item only once"
            what = "is no item" if self._min_items == 1 else f"are under {self._min_items:,} items"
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

    def _begin(self, given: AddArguments, stream: int | None, timed: bool) -> None:
        """Makes the first write, which fixes the step structure unless the write is refused."""
        example = _example(given.steps, self._buffer, timed, one_stream=stream is not None)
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
        elif self._pace:
            self._pace.restart()
        old.close()


def _example(steps: Any, buffer: Buffer, timed: bool, one_stream: bool) -> Any:
    """Returns the shapes and dtypes of one step of one stream, without the leading axes."""
    spec, streams = Spec.of(steps), () if one_stream else Core.of(buffer).stream_shape
    axes = timed + len(streams)
    for leaf in spec.leaves:
        if len(leaf.shape) < axes or leaf.shape[timed:axes] != streams:
            raise ValueError(
                f"Leaf '{show(leaf.path)}' has shape {leaf.shape}, but "
                f"{inputs.axes_hint(buffer.streams, timed, one_stream)}."
            )
    return spec.tree.unflatten(jax.ShapeDtypeStruct(x.shape[axes:], x.dtype) for x in spec.leaves)


def _shape(name: str, size: Size | None) -> tuple[int, ...] | None:
    return None if size is None else checks.batch_shape(name, size)
