"""Holds a state as it is at one moment, and writes it out while training goes on."""

import concurrent.futures
import contextlib
import operator
from typing import Any

import jax
import numpy as np

from jaxbuf import _interrupts
from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import bookkeeping, finding, format, steps, structure
from jaxbuf._checkpoint.folder import Folder
from jaxbuf._files import exchange
from jaxbuf._files.exchange import PendingFile, SealedFile
from jaxbuf._runtime.core import Core
from jaxbuf._state import State, StateArrays

_WRITERS = 3


class Snapshot:
    """This process's shards of a state, held as they were at one moment.

    It takes at most one copy of the device's arrays, and pins the chunks instead of copying them.
    On the CPU it only refers to the arrays, which makes the next donating call copy them.
    """

    def __init__(
        self, buffer: Buffer, state: State, documents: dict[str, Any] | None = None
    ) -> None:
        programs, shard = Core.of(buffer).unpack_for_save(state)
        cursor, self._engine = shard.ring.cursor, programs.engine
        if isinstance(cursor, jax.core.Tracer):
            raise TypeError("A state cannot be saved inside jit. Return it, and save it outside.")
        self._documents = dict(documents or {})
        self._documents[format.MANIFEST] = {
            "format": format.VERSION,
            "buffer": Core.of(buffer).describe(),
            "leaves": structure.describe_leaves(self._engine.spec),
            "structure": structure.describe_nesting(self._engine.spec),
            **_describe_lanes(cursor, sharded=buffer.sharding is not None),
            **({"documents": list(documents)} if documents else {}),
        }
        alone = getattr(cursor, "is_fully_addressable", True) and jax.process_count() > 1
        self.process = finding.process_folder() if alone else ""
        """The subfolder to write to if each process has a state of its own, and otherwise empty."""
        local = jax.device_get(programs.mesh.local_shards(shard))
        self._shards = {
            number * programs.mesh.shards.count + i: jax.tree.map(operator.itemgetter(lane), arrays)
            for number, lane in enumerate(np.ndindex(cursor.shape[:-1]))
            for i, arrays in local.items()
        }
        self._files: dict[int, list[PendingFile]] = {}
        with _interrupts.Deferred(), contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for index, own in self._shards.items():
                self._files[index] = steps.export(self._engine.storage, own.storage, own.ring)
            _interrupts.check()
            on_failure.pop_all()

    def write(self, folder: Folder) -> None:
        """Writes the shards, once. The process with shard 0 adds the documents and the manifest."""
        with _interrupts.Deferred(), contextlib.closing(self):
            try:
                for index, shard in self._shards.items():
                    self._write_shard(folder, index, shard, self._files[index])
                for name, document in self._documents.items() if 0 in self._shards else ():
                    format.write_json(folder, name, document)
                    folder.sync(name)
                folder.sync("")
            except BaseException:
                for index in self._shards:  # The disk may be full, and the run needs it.
                    folder.discard(format.shard_folder(index))
                raise

    def close(self) -> None:
        for files in self._files.values():
            for file in files:
                file.release()
        self._shards = {}
        self._files = {}

    def _write_shard(
        self, folder: Folder, index: int, shard: StateArrays, files: list[PendingFile]
    ) -> None:
        prefix = format.shard_folder(index)

        def write_steps(number: int) -> dict[str, Any]:
            entry = _write_file(folder, prefix, f"steps-{number:05d}.npy", files[number])
            folder.sync(f"{prefix}/{entry['file']}")  # While the other threads prepare theirs.
            return entry

        with concurrent.futures.ThreadPoolExecutor(_WRITERS) as pool:
            listed = list(_interrupts.checking(pool.map(write_steps, range(len(files)))))
            kept = bookkeeping.export(self._engine, shard)
            fields = np.dtype([(name, x.dtype) for name, x in kept.streams.items()])
            streams = np.rec.fromarrays(list(kept.streams.values()), dtype=fields)
            arrays = kept.rows[0] | {"streams": np.asarray(streams), "segments": _segments(files)}
            entries = {
                name: format.write_array(folder, f"{prefix}/{name}.npy", x.dtype, x.shape, x)
                for name, x in arrays.items()
            }
            size = int(kept.streams["size"].sum())
            document = {"size": size, "values": kept.shard, "arrays": entries, "steps": listed}
            format.write_json(folder, f"{prefix}/index.json", document)
            names = ["index.json", *(f"{name}.npy" for name in arrays)]
            list(pool.map(folder.sync, (f"{prefix}/{name}" for name in names)))
        folder.sync(prefix)


def _describe_lanes(cursor: Any, sharded: bool) -> dict[str, Any]:
    """Returns the manifest's entries for a state's leading axes, if it has any."""
    if not (lanes := list(cursor.shape[:-1])):
        return {}
    placed = isinstance(cursor, jax.Array) and not sharded
    each = cursor.sharding.shard_shape(cursor.shape)[0] if placed else lanes[0]
    return {"lanes": lanes, "lane_devices": lanes[0] // each}


def _write_file(folder: Folder, prefix: str, name: str, file: PendingFile) -> dict[str, Any]:
    """Writes or links one steps file, and returns its entry for the shard's index."""
    path = f"{prefix}/{name}"
    found = file.contents()
    if isinstance(found, SealedFile):
        folder.add(path, found.path)
        written = {"bytes": found.nbytes, "checksum": found.checksum}
    else:
        written = format.write_array(folder, path, found.dtype, found.shape, found.body)
    layout = {"leaves": list(file.record.leaves), "rows": found.rows, "block_rows": file.block_rows}
    return {"file": name, **layout, **written, **found.encoding.describe()}


def _segments(files: list[PendingFile]) -> np.ndarray:
    table = np.zeros(sum(len(file.segments) for file in files), format.SEGMENT)
    if files:
        table["file"] = np.repeat(np.arange(len(files)), [len(x.segments) for x in files])
        for name in exchange.SEGMENT.names or ():
            table[name] = np.concatenate([file.segments[name] for file in files])
    return table
