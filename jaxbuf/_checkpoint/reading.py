"""Reads a checkpoint's files. It needs no buffer, and no JAX backend."""

import concurrent.futures
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbuf import _interrupts
from jaxbuf._checkpoint import consistency, format, schema
from jaxbuf._checkpoint.folder import Folder
from jaxbuf._files import encodings, npy
from jaxbuf._files.encodings import Encoding
from jaxbuf._files.exchange import SealedFile
from jaxbuf._step.row_format import RowFormat
from jaxbuf._step.spec import LeafPath

_CHECKERS = 3
"""The threads that test the checksums of chunk files."""


class SavedFile(NamedTuple):
    """A `.npy` file, and its description from its shard's listing."""

    name: str
    description: dict[str, Any]

    @property
    def holds_steps(self) -> bool:
        return self.name.rpartition("/")[2].startswith("steps")

    @property
    def encoding(self) -> Encoding:
        return encodings.described_by(self.description)


class Checkpoint:
    """Reads the manifest, and each shard's listing and arrays on demand, checking each of them."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = format.read_json(folder, format.MANIFEST)
        with format.blaming(folder, format.MANIFEST):
            self._core = schema.check_manifest(self.manifest)
        self.sampler = self._core.config.sampler
        """The sampler of the buffer that was saved."""
        self.paths: list[LeafPath] = [tuple(leaf["path"]) for leaf in self.manifest["leaves"]]
        self.lanes = tuple(self.manifest.get("lanes", ()))
        """The sizes of the state's leading axes from `vmap` or `pmap`, if it has any."""
        self.lane_shards: int = self.manifest["buffer"]["shards"]
        """The number of shards in each lane."""
        self.shards = math.prod(self.lanes) * self.lane_shards
        """The number of shards in all lanes. Shards and streams are numbered lane by lane."""
        self.shard_streams: int = (self.manifest["buffer"]["streams"] or 1) // self.lane_shards
        self.documents: list[str] = self.manifest.get("documents", [])
        """The names of the further JSON files beside the manifest, such as `replay.json`."""
        self._listings: dict[int, dict[str, Any]] = {}
        self._verified: set[str] = set()
        self._consistent: set[int] = set()
        self.interruptible = True
        """Whether reading a file lets a waiting Ctrl-C through."""

    def listing(self, shard: int) -> dict[str, Any]:
        """Returns a shard's `index.json`, which describes each of its files. It is read once."""
        if shard not in self._listings:
            name = f"{format.shard_folder(shard)}/index.json"
            listing = format.read_json(self.folder, name)
            with format.blaming(self.folder, name):
                schema.check_listing(listing, self.manifest, self._core)
            self._listings[shard] = listing
        return self._listings[shard]

    def document(self, name: str) -> dict[str, Any]:
        """Reads and checks one of the `documents`."""
        document = format.read_json(self.folder, name)
        with format.blaming(self.folder, name):
            schema.check_replay(document, self.manifest)
        return document

    def _array_files(self, shard: int) -> dict[str, SavedFile]:
        """Returns the files of a shard's bookkeeping, by their names without `.npy`."""
        prefix = format.shard_folder(shard)
        descriptions = self.listing(shard)["arrays"]
        return {name: SavedFile(f"{prefix}/{name}.npy", x) for name, x in descriptions.items()}

    def arrays(self, shard: int) -> dict[str, np.ndarray]:
        """Returns a shard's bookkeeping, read-only. The first call checks that it is consistent."""
        files = self._array_files(shard)
        arrays = {}
        for name, file in files.items():
            contents = self.contents(file)
            with format.blaming(self.folder, file.name):
                arrays[name] = format.as_array(*contents)
        if shard not in self._consistent:
            self._check(self.listing(shard), files, arrays)
            self._consistent.add(shard)
        return arrays

    def _check(
        self, listing: dict[str, Any], files: dict[str, SavedFile], arrays: dict[str, np.ndarray]
    ) -> None:
        """Checks a shard's arrays against each other. An error names the file that is at fault."""

        def check(name: str, function: Any, *more: Any) -> Any:
            with format.blaming(self.folder, files[name].name):
                return function(arrays[name], *more)

        core = self._core
        streams = arrays["streams"]
        leaves = self.manifest["leaves"]
        check("streams", consistency.check_streams, core, self.shard_streams, listing["size"])
        starts = check("flags", consistency.check_flags, streams, core)
        check("streams", consistency.check_sampler, starts, core)
        for name, entry in core.entries(self.shard_streams).items():
            if name in arrays:
                check(name, consistency.check_per_row, arrays["flags"], entry)
        check("segments", consistency.check_segments, streams["size"], listing["steps"], leaves)

    def steps(self, shard: int) -> list[SavedFile]:
        """Returns the files that hold a shard's steps."""
        prefix = format.shard_folder(shard)
        descriptions = self.listing(shard)["steps"]
        return [SavedFile(f"{prefix}/{x['file']}", x) for x in descriptions]

    def files(self) -> Iterator[SavedFile]:
        """Yields every `.npy` file of every shard."""
        for shard in range(self.shards):
            yield from self._array_files(shard).values()
            yield from self.steps(shard)

    def contents(self, file: SavedFile) -> tuple[bytes, np.ndarray]:
        """Returns a file's header and body. The first call for each file checks its checksum."""
        if self.interruptible:
            _interrupts.check()
        version = None if file.name in self._verified else self.manifest["format"]
        head, body = format.read_npy(self.folder, *file, version)
        if file.name not in self._verified and file.holds_steps:
            with format.blaming(self.folder, file.name):
                records = format.as_array(head, body)
                rows = file.description["rows"]
                fits = file.encoding.fits_array(head, records, rows, self.width(file))
                format.need(fits, "it does not have the rows that index.json gives it")
                held = file.description["leaves"]
                schema.check_fields(records.dtype, held, self.manifest["leaves"])
        self._verified.add(file.name)
        return head, body

    def width(self, file: SavedFile) -> int:
        """Returns the bytes of one row of a steps file."""
        return sum(self.manifest["leaves"][i]["bytes"] for i in file.description["leaves"])

    def rows(self, file: SavedFile, places: np.ndarray) -> np.ndarray:
        """Returns the `[N, width]` bytes of some rows of a steps file, perhaps without a copy."""
        _, body = self.contents(file)
        rows = file.description["rows"]
        with format.blaming(self.folder, file.name):
            return file.encoding.take(body, rows, self.width(file), places, file.name)

    def verify(self, file: SavedFile) -> None:
        """Checks a file as `contents` does, and also that all its rows can be decoded."""
        _, body = self.contents(file)
        if file.holds_steps:
            rows = file.description["rows"]
            with format.blaming(self.folder, file.name):
                file.encoding.check_rows(body, rows, self.width(file), file.name)


class ShardSteps:
    """Implements `SavedSteps` for some `streams`, whichever shards they were saved from.

    `saved_as` gives each leaf's position in the manifest.
    """

    def __init__(self, checkpoint: Checkpoint, streams: range, saved_as: Sequence[int]) -> None:
        self._checkpoint = checkpoint
        self._saved_as = saved_as
        self._whole_shards = not len(streams) % checkpoint.shard_streams
        self.files: list[SavedFile] = []
        each = checkpoint.shard_streams
        tables = []
        for shard in range(streams[0] // each, streams[-1] // each + 1):
            table = checkpoint.arrays(shard)["segments"].copy()
            table["file"] += len(self.files)
            table["stream"] += shard * each - streams[0]
            tables.append(table[(table["stream"] >= 0) & (table["stream"] < len(streams))])
            self.files += checkpoint.steps(shard)
        self._segments = np.concatenate(tables)
        self._lookup = functools.cache(self._lookup_of)

    def read(self, leaves: Sequence[int], stream: np.ndarray, row: np.ndarray) -> list[np.ndarray]:
        return [self._read_leaf(self._saved_as[i], stream, row) for i in leaves]

    def _read_leaf(self, saved: int, stream: np.ndarray, row: np.ndarray) -> np.ndarray:
        """Returns the `[N, bytes]` values at some rows of the leaf with the position `saved`."""
        sizes = [leaf["bytes"] for leaf in self._checkpoint.manifest["leaves"]]
        out = np.empty((len(row), sizes[saved]), np.uint8)
        if not out.size:
            return out
        table, keys = self._lookup(saved)
        found = table[np.searchsorted(keys, stream.astype(np.int64) << 32 | row, "right") - 1]
        place = found["row"] + (row - found["first"])
        for number in np.unique(found["file"]).tolist():
            held = self.files[number].description["leaves"]
            begin = sum(sizes[i] for i in held[: held.index(saved)])
            here = found["file"] == number
            rows = self._checkpoint.rows(self.files[number], place[here])
            if here.all():
                return rows[:, begin : begin + sizes[saved]]
            out[here] = rows[:, begin : begin + sizes[saved]]
        return out

    def chunks(
        self, record: RowFormat, block_rows: int, compressed: bool
    ) -> list[tuple[SealedFile, np.ndarray]]:
        """Returns the saved chunk files of `record`'s leaves, each with its segments.

        The result is empty unless all these files already have the wanted form, so that a store can
        take them over as they are.
        """
        wanted = [self._saved_as[i] for i in record.leaves]
        order = np.argsort(self._segments["file"], kind="stable")
        bounds = np.searchsorted(self._segments["file"][order], np.arange(len(self.files) + 1))
        own = {
            number: file
            for number, file in enumerate(self.files)
            if file.description["block_rows"]
            and not set(wanted).isdisjoint(file.description["leaves"])
        }
        forms = (
            (x.description["block_rows"], x.encoding.compresses, x.description["leaves"])
            for x in own.values()
        )
        if not self._whole_shards or any(x != (block_rows, compressed, wanted) for x in forms):
            return []
        found = []
        for number, (file, head, checksum) in zip(own, self._checked(own.values()), strict=True):
            rows = file.description["rows"]
            nbytes = file.description["bytes"]
            path = self._checkpoint.folder.local(file.name)
            fits = head == file.encoding.header(record.dtype(), rows, nbytes)
            if path is None or not fits:
                return []
            segments = self._segments[order[bounds[number] : bounds[number + 1]]]
            # The path is resolved, since a hard link to a symbolic link would not keep the bytes.
            sealed = SealedFile(path.resolve(), rows, checksum, nbytes, file.encoding)
            found.append((sealed, segments))
        return found

    def _checked(self, files: Iterable[SavedFile]) -> list[tuple[SavedFile, bytes, int]]:
        """Verifies files on several threads, and returns each with its header and its checksum.

        Format 1 has another kind of checksum, so for its files the current kind is computed.
        """

        def check(file: SavedFile) -> tuple[SavedFile, bytes, int]:
            head, body = self._checkpoint.contents(file)
            if self._checkpoint.manifest["format"] > 1:
                return file, head, file.description["checksum"]
            return file, head, npy.checksum(head, body)

        with concurrent.futures.ThreadPoolExecutor(_CHECKERS) as pool:
            return list(_interrupts.checking(pool.map(check, files)))

    def _lookup_of(self, saved: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the segments that hold a leaf, sorted by stream and first row, and their keys."""
        holds = np.array([saved in file.description["leaves"] for file in self.files])
        table = self._segments[holds[self._segments["file"]]]
        keys = table["stream"].astype(np.int64) << 32 | table["first"]
        return table[np.argsort(keys)], np.sort(keys)
