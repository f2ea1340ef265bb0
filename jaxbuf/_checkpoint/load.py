"""Builds a state from a checkpoint, for a buffer whose storage and sharding may differ."""

from typing import Any

import numpy as np

from jaxbuf._buffer import Buffer, _programs
from jaxbuf._checkpoint import bookkeeping
from jaxbuf._checkpoint.bookkeeping import Bookkeeping
from jaxbuf._checkpoint.folder import Folder
from jaxbuf._checkpoint.reading import Checkpoint, StepReader
from jaxbuf._engine import Engine
from jaxbuf._spec import Spec, show
from jaxbuf._state import Parts, State, differences


def load(folder: Folder, buffer: Buffer, example: Any) -> State:
    """The state in `folder`. Every file that it takes rows from is checked against its checksum."""
    if not isinstance(buffer, Buffer):
        raise TypeError(f"`buffer` must be a jaxbuf.Buffer; got {type(buffer).__name__}.")
    if isinstance(example, State):
        raise TypeError("`example` is one step, as given to init, not a state.")
    checkpoint, programs = Checkpoint(folder), _programs(buffer, Spec.of(example))
    engine, closers = programs.engine, []
    saved_as = _match(checkpoint, buffer, engine.spec)

    def load_shard(index: int) -> Parts:
        streams = range(index * engine.geometry.streams, (index + 1) * engine.geometry.streams)
        parts = bookkeeping.load(engine, _gather(checkpoint, engine, streams, index))
        storage = engine.storage.load(StepReader(checkpoint, streams, saved_as), parts.ring)
        closers.append(engine.storage.closer(storage))
        return parts._replace(storage=storage, shard=programs.spread.number(index))

    try:
        return State._of(programs.layout, programs.spread.assemble(load_shard))
    except BaseException:
        for close in closers:
            close()
        raise


def _match(checkpoint: Checkpoint, buffer: Buffer, spec: Spec) -> list[int]:
    """Each leaf's position in the checkpoint, which must be of the same buffer and steps."""

    def fixed(config: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in config.items() if name not in ("storage", "shards")}

    theirs = {tuple(x["path"]): f"{x['dtype']}{x['shape']}" for x in checkpoint.manifest["leaves"]}
    ours = {leaf.path: str(leaf) for leaf in spec.leaves}
    found = differences(
        fixed(checkpoint.manifest["buffer"]), fixed(buffer._describe()), "the checkpoint"
    )
    found += [
        f"leaf '{show(path)}' is {theirs.get(path, 'absent')} in the checkpoint, but "
        f"{ours.get(path, 'absent')} in the example"
        for path in ours | theirs
        if ours.get(path) != theirs.get(path)
    ]
    if found:
        raise ValueError(
            f"{checkpoint.folder.describe('')} does not fit this buffer: {'; '.join(found)}. Only "
            "the storage and the sharding may differ. `python -m jaxbuf inspect` shows what was "
            "saved."
        )
    return [list(theirs).index(path) for path in ours]


def _gather(checkpoint: Checkpoint, engine: Engine, streams: range, index: int) -> Bookkeeping:
    """The bookkeeping of some streams, from the shards that they were saved in."""
    each = checkpoint.shard_streams
    shards = range(streams[0] // each, streams[-1] // each + 1)

    def joined(name: str) -> np.ndarray:
        arrays = [checkpoint.array(shard, name) for shard in shards]
        if arrays[0].ndim == 2:
            width = max(x.shape[1] for x in arrays)
            arrays = [np.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in arrays]
        return np.concatenate(arrays)[streams[0] % each :][: len(streams)]

    table = joined("streams")
    names = checkpoint.arrays(shards[0]).keys() - {"streams", "segments"}
    if checkpoint.shards == engine.peers.count:
        values = checkpoint.index(index)["values"]
    else:
        everyone = [checkpoint.index(shard)["values"] for shard in range(checkpoint.shards)]
        values = engine.sampler._reshard(everyone, index)
    by_stream = {name: table[name].copy() for name in table.dtype.names or ()}
    return Bookkeeping({name: joined(name) for name in names}, by_stream, values)
