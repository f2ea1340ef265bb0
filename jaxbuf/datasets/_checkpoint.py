"""Loads one of jaxbuf's own checkpoints as a dataset, into a buffer of any configuration."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbuf import _xla
from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import load, nesting
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.reading import Checkpoint
from jaxbuf._runtime.core import Core
from jaxbuf._state import State
from jaxbuf._step.spec import Spec, Step, show
from jaxbuf.datasets._loader import Loader, StepsTransform
from jaxbuf.datasets._placing import DoesNotFit, Placing, RowRun, count_steps
from jaxbuf.datasets._saved_rows import SavedRows, closing
from jaxbuf.datasets._saved_runs import step_runs


def load_checkpoint(
    buffer: Buffer,
    path: str | os.PathLike[str],
    state: State | None = None,
    *,
    example: Step = None,
    transform: StepsTransform | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> State:
    """Adds the steps of a jaxbuf checkpoint to any buffer, whatever buffer saved them.

    The capacity, streams, view, sampler, storage and sharding may all differ from the saved ones.
    With `transform`, the structure of a step may differ too. Closing rows and priorities carry over
    where both buffers have them. Episodes that were still running end as truncated. Every file is
    checked before anything is written.

    If the checkpoint has as many streams as the buffer, and each of them fits, the steps stay in
    the same streams. Otherwise episodes go to the emptiest stream, and an episode that fits in no
    stream is cut.

    Args:
        buffer: The buffer to load into.
        path: A checkpoint, as for `jaxbuf.restore`.
        state: As for `load_minari`. None makes a new state from the data.
        example: One step as it was saved, if it holds your own classes. Without it they become
            dicts, unless `state` has the same leaves and there is no `transform`.
        transform: A function that changes the steps before they are stored, as for `load_minari`.
        overwrite: Whether new steps may overwrite the oldest ones once a stream is full.
        progress: Whether to show a progress bar, as for `load_minari`.

    Returns:
        The state with the loaded steps in it.

    Raises:
        ValueError: If the data is damaged, or if it does not fit and `overwrite` is false.
    """
    loader = Loader(buffer, state, transform, overwrite, progress)
    if isinstance(example, State):
        raise TypeError("`example` must be one step, as for init, not a state.")
    own = None
    if state is not None and transform is None:
        programs, _ = loader.core.unpack(state)
        own = programs.spec
    with load.opened(Directory(path), buffer) as checkpoint:
        positions = _nesting(checkpoint, example, own)
        saved = SavedRows(checkpoint)
        placing = _placing(loader, saved, overwrite)
        checkpoint.interruptible = False  # From here on, the loader knows when it is safe to stop.

        def nested(leaves: list[Any]) -> Any:
            return jax.tree.map(leaves.__getitem__, positions)

        def read(source: np.ndarray, row: np.ndarray) -> Any:
            return nested(saved.read(source, row))

        def one_row() -> Any:
            run = next((x[-1] for x in placing.runs if x), None)
            if run is None:
                return nested(saved.zeros())
            return read(np.array([run.source]), np.array([run.begin]))

        def write(advance: Callable[[int], object]) -> None:
            packer = loader.begin(one_row)
            for stream, runs in enumerate(step_runs(loader, saved, placing.runs, read)):
                packer.add(stream, runs)
            if packer.has_steps():
                prepare = functools.partial(_prepared, buffer, placing, saved.max_priority)
                advance(loader.put(packer.pack(), prepare))
            while packer.has_steps():
                advance(loader.put(packer.pack()))

        return loader.run(write, placing.steps())


def _nesting(checkpoint: Checkpoint, example: Step, own: Spec | None) -> Any:
    """Returns a step whose leaves are their saved positions, nested as `example` or `own` is."""
    spec = own if example is None else Spec.of(example)
    known = None
    if spec is not None:
        saved_as = nesting.saved_positions(checkpoint, spec)
        if saved_as is not None:
            known = spec.tree.unflatten(saved_as)
        elif example is not None:
            raise ValueError(
                f"`example` has the leaves {spec.names()}, but the checkpoint has "
                f"{', '.join(map(show, checkpoint.paths))}. Give one step as it was saved, and "
                "change it with `transform`."
            )
    return nesting.resolve(checkpoint, known, or_dicts=True)


def _placing(loader: Loader, saved: SavedRows, overwrite: bool) -> Placing:
    """Decides where the rows go. It uses only free rows if it can, or else needs `overwrite`."""
    core = loader.core
    sizes = loader.sizes
    steps = sum(count_steps(saved, RowRun(i, 0, n)) for i, n in enumerate(saved.sizes))
    # A stream's oldest row can be a closing row whose step was overwritten. It is not loaded.
    orphans = sum(int(closing(saved.flags(i, 0, 1)).sum()) for i in range(len(saved.sizes)))
    finals = sum(saved.sizes) - steps - orphans
    loader.check_total(steps, finals)
    fits = steps + finals * core.takes_final + sum(sizes) <= core.rows * core.streams
    try:
        placing = Placing(saved, core, sizes, overwrite=not fits)
    except DoesNotFit as error:
        if not overwrite:
            raise ValueError(*error.args) from None
        placing = Placing(saved, core, sizes, overwrite=True)
    if placing.left_out:
        logging.getLogger("jaxbuf").warning(
            f"Leaving out {placing.left_out:,} of the checkpoint's {steps:,} steps, because their "
            "episodes would lack their first steps, which this view needs. To load all steps, use "
            "an empty buffer with the saved number of streams and at least the saved capacity."
        )
    return placing


@_xla.explicit_transfers
def _prepared(buffer: Buffer, placing: Placing, max_priority: float | None, state: State) -> State:
    """Sets the parts of the state that `extend` cannot, before the first piece is written.

    It marks the streams whose first episode has lost its beginning, and carries over the highest
    priority that the checkpoint had seen.
    """
    core = Core.of(buffer)
    programs, arrays = core.unpack(buffer.clear(state) if placing.clears else state)
    # With `open_rows` above 0, an empty stream acts as if its episode's beginning is gone.
    begun = (placing.headless() * core.item.stride).astype(np.int32)
    ring = arrays.ring.replace(open_rows=arrays.ring.open_rows + begun)
    entries = dict(arrays.entries)
    prioritized = buffer.sampler._prioritized()
    if prioritized is not None and max_priority is not None:
        entries |= prioritized._raise_maximum(entries, max_priority)
    return programs.state(arrays._replace(ring=ring, entries=entries))
