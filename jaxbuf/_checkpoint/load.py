"""Builds a state from a checkpoint, for a buffer whose storage and sharding may differ."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxbuf import _interrupts
from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import bookkeeping, finding, format, nesting, steps, structure
from jaxbuf._checkpoint.bookkeeping import Bookkeeping
from jaxbuf._checkpoint.folder import Directory, Folder, Spooled
from jaxbuf._checkpoint.reading import Checkpoint, ShardSteps
from jaxbuf._runtime.core import Core
from jaxbuf._runtime.custody import Custody
from jaxbuf._runtime.engine import Engine
from jaxbuf._state import State, StateArrays, differences
from jaxbuf._step.spec import Spec, show, x64


@contextlib.contextmanager
def opened(folder: Folder, buffer: Buffer) -> Iterator[Checkpoint]:
    """Opens a checkpoint for `load`. A remote one passes through a temporary local folder."""
    if not isinstance(buffer, Buffer):
        raise TypeError(f"`buffer` must be a jaxbuf.Buffer; got {type(buffer).__name__}.")
    with _interrupts.Deferred(), contextlib.ExitStack() as stack:
        if isinstance(folder, Directory):
            folder = finding.locate(folder)
        if isinstance(folder, Directory) and folder.remote:
            core = Core.of(buffer)
            core.prepare()
            # If the clean-up raised, the caller would never get the loaded state, to close it.
            spool = tempfile.TemporaryDirectory(
                ".restoring", dir=core.directory, ignore_cleanup_errors=True
            )
            folder = Spooled(folder, stack.enter_context(spool))
        yield Checkpoint(folder)


def load(
    checkpoint: Checkpoint,
    buffer: Buffer,
    example: Any,
    known_nesting: Any = None,
    same_buffer: bool = False,
) -> State:
    """Returns the state in a checkpoint, after checking each file that it takes anything from.

    Without an `example`, steps are nested as `known_nesting` is, or else as they were saved.
    `same_buffer` says that `buffer` was built from this checkpoint, so that their configurations
    need no comparison.
    """
    if isinstance(example, State):
        raise TypeError("`example` must be one step, as for init, not a state.")
    spec = Spec.of(_example(checkpoint, known_nesting) if example is None else example)
    where = "this process" if example is None else "the example"
    saved_as = _match(checkpoint, None if same_buffer else buffer, spec, where)
    core = Core.of(buffer)
    programs = core.programs(spec)
    engine = programs.engine
    lanes = math.prod(checkpoint.lanes)

    def load_lane(shard_number: int, lane: int) -> StateArrays:
        first = (lane * engine.shards.count + shard_number) * engine.geometry.streams
        streams = range(first, first + engine.geometry.streams)
        arrays = bookkeeping.load(engine, _gather(checkpoint, engine, streams, shard_number, lane))
        source = ShardSteps(checkpoint, streams, saved_as)
        storage = steps.load(engine.storage, source, arrays.ring, lanes, claim)
        return arrays._replace(storage=storage, shard=programs.mesh.number(shard_number))

    def load_shard(shard_number: int) -> StateArrays:
        return _stacked(checkpoint.lanes, functools.partial(load_lane, shard_number))

    # Check that the last shard exists before memory is allocated for that many shards.
    checkpoint.listing(checkpoint.shards - 1)
    spread = checkpoint.manifest.get("lane_devices", 1)
    with Custody(core) as custody:
        claim = custody.new_claim(spec)
        return custody.hand_out(programs.state(programs.mesh.assemble(load_shard, spread)))


def _stacked(lanes: tuple[int, ...], load_lane: Callable[[int], StateArrays]) -> StateArrays:
    """Returns the arrays of all lanes, with the leading axes `lanes`. It loads one at a time."""
    if not lanes:
        return load_lane(0)
    stacked: list[np.ndarray] = []
    for number, lane in enumerate(np.ndindex(lanes)):
        leaves, tree = jax.tree.flatten(load_lane(number))
        if not stacked:
            stacked = [np.empty(lanes + x.shape, x.dtype) for x in leaves]
        for into, leaf in zip(stacked, leaves, strict=True):
            into[lane] = leaf
    return jax.tree.unflatten(tree, stacked)


def _example(checkpoint: Checkpoint, known_nesting: Any) -> Any:
    """Returns the shapes and dtypes of one saved step."""
    leaves = checkpoint.manifest["leaves"]
    positions = nesting.resolve(checkpoint, known_nesting)
    return jax.tree.map(lambda i: structure.like(leaves[i]), positions)


def _match(checkpoint: Checkpoint, buffer: Buffer | None, spec: Spec, where: str) -> list[int]:
    """Checks that the checkpoint fits `buffer` and `spec`, and returns each leaf's saved position.

    With no `buffer`, only the leaves are compared. `where` names the origin of `spec` in errors.
    """

    def fixed(config: dict[str, Any]) -> dict[str, Any]:
        """Returns the part of a configuration that must not differ from the saved one."""
        view = {name: x for name, x in config["view"].items() if name != "gamma"}
        return config | {"view": view, "storage": None, "shards": None}

    theirs = {tuple(x["path"]): f"{x['dtype']}{x['shape']}" for x in checkpoint.manifest["leaves"]}
    ours = {leaf.path: str(leaf) for leaf in spec.leaves}
    config = checkpoint.manifest["buffer"]
    own = config if buffer is None else Core.of(buffer).describe()
    found = differences(fixed(config), fixed(own), "the checkpoint")
    found += [
        f"leaf '{show(path)}' is {theirs.get(path, 'absent')} in the checkpoint, but "
        f"{ours.get(path, 'absent')} in {where}"
        for path in ours | theirs
        if ours.get(path) != theirs.get(path)
    ]
    if found and not x64() and any("64[" in x for x in theirs.values()):
        found.append("its 64-bit leaves need JAX's x64 mode")
    if found:
        manifest = checkpoint.folder.describe(format.MANIFEST)
        raise ValueError(
            f"The checkpoint does not fit this buffer, according to {manifest}: "
            f"{'; '.join(found)}. Only the storage, the sharding and gamma may differ. To move the "
            "steps into any other buffer, use jaxbuf.datasets.load_checkpoint. "
            "`python -m jaxbuf inspect` shows what was saved."
        )
    saved_as = nesting.saved_positions(checkpoint, spec) or []
    sizes = [checkpoint.manifest["leaves"][i]["bytes"] for i in saved_as]
    if sizes != [leaf.nbytes for leaf in spec.leaves]:
        cause = "its leaves do not have the sizes of their shapes"
        raise format.damaged(checkpoint.folder, format.MANIFEST, cause)
    return saved_as


def _gather(
    checkpoint: Checkpoint, engine: Engine, streams: range, shard_number: int, lane: int
) -> Bookkeeping:
    """Collects the bookkeeping of one shard of a lane from the saved shards with its `streams`."""
    each = checkpoint.shard_streams
    shards = range(streams[0] // each, streams[-1] // each + 1)
    rows = []
    tables = []
    for shard in shards:
        arrays = checkpoint.arrays(shard)
        own = slice(max(streams.start - shard * each, 0), streams.stop - shard * each)
        tables.append(arrays["streams"][own])
        rows.append({name: x[own] for name, x in arrays.items() if x.ndim == 2})
    saved = range(lane * checkpoint.lane_shards, (lane + 1) * checkpoint.lane_shards)
    if len(saved) == engine.shards.count:
        values = checkpoint.listing(saved[shard_number])["values"]
    else:
        everyone = [checkpoint.listing(shard)["values"] for shard in saved]
        values = bookkeeping.resharded(engine.entries, everyone, shard_number)
    names = tables[0].dtype.names or ()
    return Bookkeeping(rows, {x: np.concatenate([y[x] for y in tables]) for x in names}, values)
