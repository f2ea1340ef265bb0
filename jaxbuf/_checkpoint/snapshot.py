"""Holds a state as it is at one moment, and writes it out while training goes on."""

import concurrent.futures
import contextlib
from typing import Any

import jax
import numpy as np

from jaxbuf import _interrupts, _records
from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import bookkeeping, finding, format, structure
from jaxbuf._checkpoint.folder import Folder
from jaxbuf._records import Piece
from jaxbuf._state import Parts, State

_WRITERS = 3


class Snapshot:
    """This process's shards of a state.

    It takes at most one copy of the device's arrays, and pins the chunks instead of copying them.
    On the CPU it only refers to the arrays, which makes the next donating call copy them.
    """

    def __init__(
        self, buffer: Buffer, state: State, documents: dict[str, Any] | None = None
    ) -> None:
        programs, parts = buffer._open_whole(state)
        cursor, self._engine = parts.ring.cursor, programs.engine
        if isinstance(cursor, jax.core.Tracer):
            raise TypeError("A state cannot be saved inside jit. Return it, and save it outside.")
        self._documents = dict(documents or {})
        self._documents[format.MANIFEST] = {
            "format": format.VERSION,
            "buffer": buffer._describe(),
            "leaves": structure.describe_leaves(self._engine.spec),
            "structure": structure.describe_nesting(self._engine.spec),
            **({"documents": list(documents)} if documents else {}),
        }
        alone = getattr(cursor, "is_fully_addressable", True) and jax.process_count() > 1
        self.process = finding.process_folder() if alone else ""
        """If each process has a state of its own: the subfolder for this one's."""
        self._shards = programs.spread.local_shards(parts)
        with _interrupts.Deferred():
            export = self._engine.storage.export
            self._pieces = {i: export(x.storage, x.ring) for i, x in self._shards.items()}

    def write(self, folder: Folder) -> None:
        """Writes the shards, once. The process with shard 0 adds the documents and the manifest."""
        with _interrupts.Deferred(), contextlib.closing(self):
            try:
                for index, parts in self._shards.items():
                    self._write_shard(folder, index, parts, self._pieces[index])
                for name, document in self._documents.items() if 0 in self._shards else ():
                    format.write_json(folder, name, document)
                    folder.sync(name)
                folder.sync("")
            except BaseException:
                for index in self._shards:  # The disk may be full, and the run needs it.
                    folder.discard(format.shard_folder(index))
                raise

    def close(self) -> None:
        """Lets go of the chunks and the arrays."""
        for pieces in self._pieces.values():
            for piece in pieces:
                piece.release()
        self._shards, self._pieces = {}, {}

    def _write_shard(self, folder: Folder, index: int, parts: Parts, pieces: list[Piece]) -> None:
        prefix = format.shard_folder(index)

        def write_steps(number: int) -> dict[str, Any]:
            entry = _write_piece(folder, prefix, f"steps-{number:05d}.npy", pieces[number])
            folder.sync(f"{prefix}/{entry['file']}")  # While the other threads prepare theirs.
            return entry

        with concurrent.futures.ThreadPoolExecutor(_WRITERS) as pool:
            steps = []
            with contextlib.closing(pool.map(write_steps, range(len(pieces)))) as written:  # type: ignore[type-var]
                for entry in written:
                    _interrupts.check()
                    steps.append(entry)
            kept = bookkeeping.export(self._engine, parts)
            fields = np.dtype([(name, x.dtype) for name, x in kept.streams.items()])
            streams = np.rec.fromarrays(list(kept.streams.values()), dtype=fields)
            arrays = kept.rows[0] | {"streams": np.asarray(streams), "segments": _segments(pieces)}
            entries = {
                name: format.write_array(folder, f"{prefix}/{name}.npy", x.dtype, x.shape, x)
                for name, x in arrays.items()
            }
            size = int(kept.streams["size"].sum())
            document = {"size": size, "values": kept.shard, "arrays": entries, "steps": steps}
            format.write_json(folder, f"{prefix}/index.json", document)
            names = ["index.json", *(f"{name}.npy" for name in arrays)]
            list(pool.map(folder.sync, (f"{prefix}/{name}" for name in names)))
        folder.sync(prefix)


def _write_piece(folder: Folder, prefix: str, name: str, piece: Piece) -> dict[str, Any]:
    path, record = f"{prefix}/{name}", piece.record
    if (sealed := piece.sealed()) is not None:
        folder.add(path, sealed.path)
        count = sealed.rows
        size = len(_records.header(record.dtype(), (count,))) + count * record.nbytes
        entry = {"bytes": size, "checksum": sealed.checksum}
    else:
        rows = piece.rows()
        count = len(rows)
        entry = format.write_array(folder, path, record.dtype(), (count,), rows)
    layout = {"leaves": list(record.leaves), "rows": count, "block_rows": piece.block_rows}
    return {"file": name, **layout, **entry}


def _segments(pieces: list[Piece]) -> np.ndarray:
    table = np.zeros(sum(len(piece.segments) for piece in pieces), format.SEGMENT)
    if pieces:
        table["file"] = np.repeat(np.arange(len(pieces)), [len(x.segments) for x in pieces])
        for name in _records.SEGMENT.names or ():
            table[name] = np.concatenate([piece.segments[name] for piece in pieces])
    return table
