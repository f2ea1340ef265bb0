"""Reads a checkpoint's files. It needs no buffer, and no JAX backend."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbuf._checkpoint import format
from jaxbuf._checkpoint.folder import Directory, Folder
from jaxbuf._records import Record, Sealed

_UNFINISHED = ".orbax-checkpoint-tmp"


class File(NamedTuple):
    """A `.npy` file, and its entry in its shard's index."""

    name: str
    entry: dict[str, Any]


class Checkpoint:
    """The manifest, and each shard's index and arrays on demand."""

    def __init__(self, folder: Folder) -> None:
        if isinstance(folder, Directory) and not (folder.path / format.MANIFEST).exists():
            raise FileNotFoundError(_no_checkpoint(folder))
        self.folder, self.manifest = folder, format.read_json(folder, format.MANIFEST)
        self.shards: int = self.manifest["buffer"]["shards"]
        self.shard_streams: int = (self.manifest["buffer"]["streams"] or 1) // self.shards
        self.documents: list[str] = self.manifest.get("documents", [])
        self._indices: dict[int, dict[str, Any]] = {}
        self._verified: set[str] = set()

    def index(self, shard: int) -> dict[str, Any]:
        if shard not in self._indices:
            name = f"{format.shard_folder(shard)}/index.json"
            self._indices[shard] = format.read_json(self.folder, name)
        return self._indices[shard]

    def arrays(self, shard: int) -> dict[str, File]:
        """The files that hold the bookkeeping."""
        prefix, entries = format.shard_folder(shard), self.index(shard)["arrays"]
        return {name: File(f"{prefix}/{name}.npy", entry) for name, entry in entries.items()}

    def array(self, shard: int, name: str) -> np.ndarray:
        return format.read_array(self.folder, *self.arrays(shard)[name])

    def steps(self, shard: int) -> list[File]:
        """The files that hold the steps."""
        prefix = format.shard_folder(shard)
        return [File(f"{prefix}/{entry['file']}", entry) for entry in self.index(shard)["steps"]]

    def files(self) -> Iterator[File]:
        for shard in range(self.shards):
            yield from self.arrays(shard).values()
            yield from self.steps(shard)

    def body(self, file: File) -> np.ndarray:
        """A file's bytes after the header. The first call for each file checks its checksum."""
        body = format.read_body(self.folder, *file, verify=file.name not in self._verified)
        self._verified.add(file.name)
        return body


def checkpoints_in(folder: Directory, depth: int = 2) -> list[Directory]:
    """The finished checkpoints among the steps or items of a `CheckpointManager`, oldest first.

    Those that have lost their manifest count too, so that nothing passes over them in silence.
    """
    found = []
    for path in sorted(folder.path.iterdir(), key=lambda x: (len(x.name), x.name)):
        if _UNFINISHED in path.name:
            continue
        with contextlib.suppress(OSError):  # A file, or a folder that is not ours to read.
            if any((path / name).exists() for name in (format.MANIFEST, format.shard_folder(0))):
                found.append(Directory(path))
            elif depth > 1:
                found += checkpoints_in(Directory(path), depth - 1)
    return found


def _no_checkpoint(folder: Directory) -> str:
    if not folder.path.is_dir():
        return f"There is no checkpoint at {folder.path}: no such folder."
    hint = "Save with jaxbuf.save or jaxbuf.SaveArgs."
    if inside := checkpoints_in(folder):
        hint = f"Did you mean {inside[-1].path}?"
    return f"{folder.path} is no jaxbuf checkpoint: {format.MANIFEST} is missing. {hint}"


class StepReader:
    """The `Source` of the steps of some `streams`, whichever shards they were saved from.

    `saved_as` gives each leaf's position in the manifest.
    """

    def __init__(self, checkpoint: Checkpoint, streams: range, saved_as: Sequence[int]) -> None:
        self._checkpoint, self._saved_as = checkpoint, saved_as
        self._whole_shard = len(streams) == checkpoint.shard_streams
        self.files: list[File] = []
        each, tables = checkpoint.shard_streams, []
        for shard in range(streams[0] // each, streams[-1] // each + 1):
            table = checkpoint.array(shard, "segments")
            table["file"] += len(self.files)
            table["stream"] += shard * each - streams[0]
            tables.append(table[(table["stream"] >= 0) & (table["stream"] < len(streams))])
            self.files += checkpoint.steps(shard)
        self._segments = np.concatenate(tables)
        self._rows = functools.lru_cache(maxsize=2)(self._rows_of)
        self._lookup = functools.cache(self._lookup_of)

    def read(self, leaves: Sequence[int], stream: np.ndarray, row: np.ndarray) -> list[np.ndarray]:
        return [self._read_leaf(self._saved_as[i], stream, row) for i in leaves]

    def _read_leaf(self, saved: int, stream: np.ndarray, row: np.ndarray) -> np.ndarray:
        sizes = [leaf["bytes"] for leaf in self._checkpoint.manifest["leaves"]]
        out = np.empty((len(row), sizes[saved]), np.uint8)
        if not out.size:
            return out
        table, keys = self._lookup(saved)
        found = table[np.searchsorted(keys, stream.astype(np.int64) << 32 | row, "right") - 1]
        place = found["row"] + (row - found["first"])
        for number in np.unique(found["file"]).tolist():
            held = self.files[number].entry["leaves"]
            begin = sum(sizes[i] for i in held[: held.index(saved)])
            rows = self._rows(number)[:, begin : begin + sizes[saved]]
            here = found["file"] == number
            if here.all() and (np.diff(place) == 1).all():  # As they were saved: no need to copy.
                return rows[place[0] : place[-1] + 1]
            out[here] = rows[place[here]]
        return out

    def chunks(self, record: Record, block_rows: int) -> list[tuple[Sealed, np.ndarray]]:
        wanted, found = [self._saved_as[i] for i in record.leaves], []
        order = np.argsort(self._segments["file"], kind="stable")
        bounds = np.searchsorted(self._segments["file"][order], np.arange(len(self.files) + 1))
        for number, file in enumerate(self.files):
            if not (entry := file.entry)["block_rows"]:
                continue
            path = self._checkpoint.folder.local(file.name)
            same = entry["block_rows"] == block_rows and entry["leaves"] == wanted
            if path is None or not same or not self._whole_shard:
                return []
            self._checkpoint.body(file)
            segments = self._segments[order[bounds[number] : bounds[number + 1]]]
            found.append((Sealed(path, entry["rows"], entry["checksum"]), segments))
        return found

    def _rows_of(self, number: int) -> np.ndarray:
        file = self.files[number]
        return self._checkpoint.body(file).reshape(file.entry["rows"], -1)

    def _lookup_of(self, saved: int) -> tuple[np.ndarray, np.ndarray]:
        """The segments that hold a leaf, sorted by stream and first row, and their keys."""
        holds = np.array([saved in file.entry["leaves"] for file in self.files])
        table = self._segments[holds[self._segments["file"]]]
        keys = table["stream"].astype(np.int64) << 32 | table["first"]
        return table[np.argsort(keys)], np.sort(keys)
