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
"""The threads that write a shard's files."""


class Snapshot:
    """This process's shards of a state, held as they were at one moment.

    It takes at most one copy of the device's arrays, and pins the chunks instead of copying them.
    On the CPU it only refers to the arrays, so the next call that donates them makes the copy.
    """

    def __init__(
        self, buffer: Buffer, state: State, documents: dict[str, Any] | None = None
    ) -> None:
        programs, shard = Core.of(buffer).unpack_for_save(state)
        cursor = shard.ring.cursor
        self._engine = programs.engine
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
            for shard_number, own in self._shards.items():
                self._files[shard_number] = steps.export(
                    self._engine.storage, own.storage, own.ring
                )
            _interrupts.check()
            on_failure.pop_all()

    def write(self, folder: Folder) -> None:
        """Writes the shards, once. The process with shard 0 adds the documents and the manifest."""
        with _interrupts.Deferred(), contextlib.closing(self):
            try:
                for shard_number, shard in self._shards.items():
                    self._write_shard(folder, shard_number, shard, self._files[shard_number])
                if 0 in self._shards:
                    for name, document in self._documents.items():
                        format.write_json(folder, name, document)
                        folder.sync(name)
                folder.sync("")
            except BaseException:
                # Free the disk space at once: the disk may be full, and the run still needs it.
                for shard_number in self._shards:
                    folder.discard(format.shard_folder(shard_number))
                raise

    def close(self) -> None:
        """Releases the pinned chunks and the arrays. It may be called more than once."""
        for files in self._files.values():
            for file in files:
                file.release()
        self._shards = {}
        self._files = {}

    def _write_shard(
        self, folder: Folder, shard_number: int, shard: StateArrays, files: list[PendingFile]
    ) -> None:
        """Writes a shard's steps and bookkeeping, and then the listing that describes them."""
        prefix = format.shard_folder(shard_number)

        def write_steps(number: int) -> dict[str, Any]:
            name = f"steps-{number:05d}.npy"
            description = _write_file(folder, prefix, name, files[number])
            folder.sync(f"{prefix}/{name}")  # The other threads prepare their files meanwhile.
            return description

        with concurrent.futures.ThreadPoolExecutor(_WRITERS) as pool:
            listed = list(_interrupts.checking(pool.map(write_steps, range(len(files)))))
            kept = bookkeeping.export(self._engine, shard)
            fields = np.dtype([(name, x.dtype) for name, x in kept.streams.items()])
            streams = np.rec.fromarrays(list(kept.streams.values()), dtype=fields)
            arrays = kept.rows[0] | {"streams": np.asarray(streams), "segments": _segments(files)}
            described = {
                name: format.write_array(folder, f"{prefix}/{name}.npy", x.dtype, x.shape, x)
                for name, x in arrays.items()
            }
            size = int(kept.streams["size"].sum())
            listing = {"size": size, "values": kept.shard, "arrays": described, "steps": listed}
            format.write_json(folder, f"{prefix}/index.json", listing)
            names = ["index.json", *(f"{name}.npy" for name in arrays)]
            list(pool.map(folder.sync, (f"{prefix}/{name}" for name in names)))
        folder.sync(prefix)


def _describe_lanes(cursor: Any, sharded: bool) -> dict[str, Any]:
    """Returns the manifest's keys for a state's leading axes, if it has any."""
    lanes = list(cursor.shape[:-1])
    if not lanes:
        return {}
    placed = isinstance(cursor, jax.Array) and not sharded
    each = cursor.sharding.shard_shape(cursor.shape)[0] if placed else lanes[0]
    return {"lanes": lanes, "lane_devices": lanes[0] // each}


def _write_file(folder: Folder, prefix: str, name: str, file: PendingFile) -> dict[str, Any]:
    """Writes or links one steps file, and returns its description for the shard's listing."""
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
    """Returns the contents of `segments.npy`, which says which rows each steps file holds."""
    table = np.zeros(sum(len(file.segments) for file in files), format.SEGMENT)
    if files:
        table["file"] = np.repeat(np.arange(len(files)), [len(x.segments) for x in files])
        for name in exchange.SEGMENT.names or ():
            table[name] = np.concatenate([file.segments[name] for file in files])
    return table
