"""Deals episodes to a buffer's streams, and writes the pieces that the packer makes of them.

A *piece* is the `[length, streams]` steps of one call of `extend`. A *rehearsal* deals the episodes
without reading them, so that a dataset that does not fit is refused before anything is written.
"""

import contextlib
import functools
import heapq
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxbuf import _display, _interrupts, _xla
from jaxbuf._buffer import Buffer
from jaxbuf._runtime.core import Core
from jaxbuf._runtime.custody import AS_IT_WAS, Custody
from jaxbuf._state import State
from jaxbuf._step import inputs, tensors
from jaxbuf._step.spec import is_key
from jaxbuf._timeline.ring import TERMINATED, TRUNCATED
from jaxbuf.datasets._episodes import SavedEpisode
from jaxbuf.datasets._packing import CLOSED, Packer, StepRun
from jaxbuf.datasets._selection import Selection

PIECE_BYTES = 1 << 23
_PIECE_STEPS = 1024

T = TypeVar("T")
StepsTransform = Callable[[Any], Any]
EpisodeRun = Sequence[SavedEpisode]
"""Episodes that go to one stream, in order."""


class Loader:
    """One call of a `load_` function. It checks the arguments that all of them share."""

    def __init__(
        self,
        buffer: Buffer,
        state: State | None,
        transform: StepsTransform | None,
        overwrite: bool,
        progress: bool,
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(
                f"`buffer` must be a jaxbuf.Buffer; got {type(buffer).__name__}. For a "
                "ReplayBuffer, write replay.state = load_...(replay.buffer, ..., replay.state)."
            )
        if transform is not None and not callable(transform):
            raise TypeError(f"`transform` must be a function of steps; got {transform!r:.80}.")
        self.core = Core.of(buffer)
        self.streams = self.core.streams
        self._buffer = buffer
        self._given = state
        self._custody = Custody(self.core, state, self._salvage)
        self._transform = transform or (lambda rows: rows)
        self._overwrite = overwrite
        self._progress = progress
        self._warned = False
        self.sizes = [0] * self.streams
        """The rows that each stream held before the load."""
        if state is not None:
            _, arrays = self.core.unpack(state)
            self.sizes = jax.device_get(arrays.ring.size).tolist()

    def load_timelines(self, timelines: Sequence[EpisodeRun], selection: Selection) -> State:
        """Loads one timeline per stream if their numbers agree, and else episode by episode.

        Selected episodes are always dealt one by one, since they may all lie in one timeline.
        """
        episodes = [episode for _, episode in selection.pick(itertools.chain(*timelines))]
        keeps_timelines = selection.takes_all and len(timelines) == self.streams
        groups = timelines if keeps_timelines else [[x] for x in episodes]
        steps = sum(episode.steps for episode in episodes)
        self.check_total(steps, sum(episode.closed for episode in episodes))
        rehearsal = self._heap()  # A dataset that does not fit must not consume the state.
        for group in groups:
            self._deal(rehearsal, group)
        return self.load(groups, steps)

    def load_rehearsed(
        self, rehearsal: Iterable[SavedEpisode], episodes: Iterable[SavedEpisode]
    ) -> State:
        """Loads `episodes` if they fit. `rehearsal` yields the same ones, which are not read."""
        heap = self._heap()
        steps = 0
        finals = 0
        refusal = None
        for episode in rehearsal:
            steps = steps + episode.steps
            finals = finals + episode.closed
            try:
                self._deal(heap, [episode])
            except ValueError as error:  # If the total is too large too, that error is clearer.
                refusal = refusal or error
        self.check_total(steps, finals)
        if refusal is not None:
            raise refusal
        return self.load(([episode] for episode in episodes), steps)

    def check_total(self, steps: int, finals: int) -> None:
        """Refuses a dataset whose steps and `finals`, its closing rows, exceed all free rows."""
        rows = steps + finals * self.core.takes_final
        free = self.core.rows * self.streams - sum(self.sizes)
        if rows > free and not self._overwrite:
            raise ValueError(
                f"The dataset does not fit: its {steps:,} steps take {rows:,} rows, and the buffer "
                f"has {free:,} free. Raise the capacity, or pass overwrite=True to keep the newest."
            )

    def load(self, groups: Iterable[EpisodeRun], steps: int | None) -> State:
        """Writes all `groups`, and returns the state. `steps` is the progress bar's total.

        It holds about one group for each stream at a time.
        """
        return self.run(lambda advance: self._load(groups, advance), steps)

    def run(self, write: Callable[[Callable[[int], object]], None], steps: int | None) -> State:
        """Calls `write`, which uses `begin` and `put`, and returns the state.

        `write` gets a function that moves the progress bar by some steps.
        """
        bar = _display.progress("Loading", "steps", total=steps, disable=not self._progress)
        with _interrupts.Deferred(), bar:
            with self._custody:
                write(bar.update)
                state = self._finish()
            if self._given is not None and self._buffer.donate:
                # Ctrl-C can keep the result from the caller, who then has only the given state.
                self.core.refill(self._given, state)
        return state

    def _finish(self) -> State:
        """Waits for the writes to end, and returns the final state."""
        self._truncate_given()  # Even if no step was written.
        if self._custody.state is None:
            raise ValueError("The dataset has no steps, so there is nothing to make a state from.")
        state: State = jax.block_until_ready(self._custody.state)
        if self._given is None:  # A new state is of no use if the disk refuses its next write.
            programs, arrays = self.core.unpack(state)
            programs.check_room(arrays)
            self._custody.hand_out(state)
        return state

    def _load(self, groups: Iterable[EpisodeRun], advance: Callable[[int], object]) -> None:
        """Deals each group to a stream, and writes a piece whenever that stream's queue is full."""
        heap = self._heap()
        packer = None
        for group in groups:
            self._stop_if_asked()
            if not group:
                continue
            stream = self._deal(heap, group)
            if packer is None:
                first = group[0]
                with _naming(first):
                    packer = self.begin(functools.partial(first.read, 0, 1), self._closes(first))
            while packer.is_full(stream):
                advance(self.put(packer.pack()))
            packer.add(stream, itertools.chain.from_iterable(map(self._step_runs, group)))
        while packer is not None and packer.has_steps():
            advance(self.put(packer.pack()))

    def _step_runs(self, episode: SavedEpisode) -> Iterator[StepRun]:
        """Yields an episode in runs of at most a piece's length. A row's address is its number."""

        def read(rows: np.ndarray) -> list[Any]:
            first = int(rows[0])  # The others follow it, the closing row too.
            steps = episode.read(first, first + len(rows))
            with _naming(episode):
                return self.leaves(steps, len(rows))

        last_step = TERMINATED if episode.terminated else TRUNCATED
        if self._closes(episode):
            last_step |= CLOSED
        for begin in range(0, episode.steps, self.piece):
            end = min(begin + self.piece, episode.steps)
            ends = np.zeros(end - begin, np.uint8)
            if end == episode.steps:
                ends[-1] = last_step
            yield StepRun(read, np.arange(begin, end), ends)

    def interruptibly(self, episodes: Iterable[T]) -> Iterator[T]:
        """Yields `episodes`, so that Ctrl-C also works while many of them are being skipped."""
        for episode in episodes:
            self._stop_if_asked()
            yield episode

    def _stop_if_asked(self) -> None:
        """Lets a waiting Ctrl-C stop the load, unless that would lose the given state's steps."""
        if not _interrupts.pending():
            return
        if not any(self.sizes) or self._custody.given_is_untouched():
            _interrupts.check()
        elif not self._warned:
            self._warned = True
            logging.getLogger("jaxbuf").warning(
                "Finishing the load, since the state that was passed in cannot be put back."
            )

    def _truncate_given(self) -> None:
        """Ends the given state's running episodes, unless the load has already written to it."""
        custody = self._custody
        if any(self.sizes) and not custody.has_written:
            custody.state = self._buffer.truncate(custody.newest())

    def _salvage(self, state: State) -> tuple[State, str]:
        """Returns what the given state is to hold after a failure, and a note that says so."""
        if not any(self.sizes):
            return self._buffer.clear(state), AS_IT_WAS
        note = "The state that was passed in is usable, and has gained the steps loaded so far."
        return self._buffer.truncate(state), note

    def _heap(self) -> list[tuple[int, int]]:
        """Returns a heap of `(size, stream)`, with the emptiest stream first."""
        return sorted((size, stream) for stream, size in enumerate(self.sizes))

    def _deal(self, heap: list[tuple[int, int]], group: EpisodeRun) -> int:
        """Returns the emptiest stream, and adds the rows of `group` to its size in `heap`."""
        size, stream = heap[0]
        rows = sum(x.steps + self._closes(x) for x in group)
        if size + rows > self.core.rows and not self._overwrite:
            with _naming(group[0]):
                raise ValueError(
                    f"The dataset does not fit: {rows:,} rows must go to one stream, and the "
                    f"emptiest has {self.core.rows - size:,} of its {self.core.rows:,} free. Raise "
                    "the capacity, use fewer streams, or pass overwrite=True to keep the newest."
                )
        heapq.heapreplace(heap, (size + rows, stream))
        return stream

    def _closes(self, episode: SavedEpisode) -> bool:
        """Returns whether the episode has a closing row, and the buffer stores such rows."""
        return episode.closed and self.core.takes_final

    def begin(self, read_row: Callable[[], Any], closes: bool = False) -> Packer:
        """Makes the state from one row, or checks the row against it, and returns a packer.

        It sets `piece`, the length of a piece. `closes` means what it does for `Packer`.
        """
        if self._custody.state is None:
            example = jax.tree.map(_one_row, self._transform(read_row()))
            self._custody.take(self._buffer.init(example))
        programs, _ = self.core.unpack(self._custody.newest())
        self.spec = programs.spec
        self.leaves(read_row(), 1)
        step_bytes = self.streams * self.spec.nbytes
        self.piece = max(1, min(PIECE_BYTES // (step_bytes or 1), _PIECE_STEPS))
        return Packer(self.spec, self.piece, self.streams, closes)

    def leaves(self, rows: Any, count: int) -> list[Any]:
        """Returns some rows, transformed and checked. An unsafe dtype fails on the first rows."""
        leaves = inputs.flatten(self.spec, self._transform(rows), "dataset")
        hint = f"{count} rows were read, and a transform keeps that leading axis"
        return [
            inputs.conform(leaf, value, (count,), "dataset", hint, by_dtype=True)
            for leaf, value in zip(self.spec.leaves, leaves, strict=True)
        ]

    def put(
        self, arguments: dict[str, Any], prepare: Callable[[State], State] | None = None
    ) -> int:
        """Writes one piece, and returns the number of steps in it.

        If `prepare` is given, the state passes through it first.
        """
        self._stop_if_asked()
        buffer = self._buffer
        if buffer.streams is None:
            arguments = _xla.part(arguments, np.s_[:, 0])
        self._truncate_given()
        # Waiting for the piece before keeps pieces from piling up in the device's queue.
        custody = self._custody
        jax.block_until_ready(custody.newest())
        if prepare is not None:
            custody.state = prepare(custody.newest())
        custody.state = buffer.extend(custody.newest(), **arguments)
        return int(arguments["mask"].sum())


@contextlib.contextmanager
def _naming(episode: SavedEpisode) -> Iterator[None]:
    """Adds the episode's name, if it has one, to an error that its rows cause."""
    try:
        yield
    except Exception as error:
        if episode.name is not None:
            error.add_note(f"{episode.name} could not be stored.")
        raise


def _one_row(rows: Any) -> Any:
    """Returns a leaf of one transformed row without its time axis, as an example for `init`."""
    if np.shape(rows)[:1] != (1,):
        raise ValueError(
            "`transform` takes and returns steps with a leading time axis, but for one step it "
            f"returned a leaf of shape {np.shape(rows)}."
        )
    if isinstance(rows, jax.Array) and is_key(rows.dtype):
        return _xla.part(rows, 0)
    return np.asarray(jax.device_get(tensors.as_numpy(rows)))[0, ...]
