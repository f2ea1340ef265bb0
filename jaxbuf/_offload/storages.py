"""The storages that move older steps off the device, from inside the compiled program."""

import dataclasses
import os
import pathlib
from typing import Any

from jaxbuf._arrays.geometry import Geometry
from jaxbuf._arrays.table import SMALL_LEAF_BYTES, Table, arrange
from jaxbuf._offload import opt_in, trial
from jaxbuf._offload.door import Door
from jaxbuf._offload.host import run_folder
from jaxbuf._offload.plan import COMPRESSED, RAW, WRITABLE, ChunkPlan
from jaxbuf._offload.program.tiered import TieredStorage
from jaxbuf._step import checks
from jaxbuf._step.row_format import RowFormat
from jaxbuf._step.spec import Spec, show
from jaxbuf._storage.base import ShardStorage, Storage

_OPTIONS = ("resident", "compress", "writable")


class _Offloading(Storage):
    device_steps: int
    resident: Any
    compress: Any
    writable: Any

    def __post_init__(self) -> None:
        steps = checks.integer("device_steps", self.device_steps, 0, 2**63)
        checks.settle(
            self, device_steps=steps, **{x: _paths(x, getattr(self, x)) for x in _OPTIONS}
        )

    def _kinds(self, spec: Spec) -> dict[int, str]:
        """Returns for each leaf the option that names it, or `RAW`."""
        kinds: dict[int, str] = {}
        for option in _OPTIONS:
            for path in () if (paths := getattr(self, option)) is True else paths:
                for i in spec.find(path, option):
                    if kinds.setdefault(i, option) != option:
                        raise ValueError(
                            f"The leaf '{show(spec.leaves[i].path)}' is named by both {kinds[i]} "
                            f"and {option}, but it can be stored in only one way. Drop one."
                        )
        rest = COMPRESSED if self.compress is True else RAW
        return {i: kinds.get(i, rest) for i in range(len(spec.leaves))}

    def _fixed(self, spec: Spec) -> frozenset[int]:
        return frozenset(i for i, kind in self._kinds(spec).items() if kind in (RAW, COMPRESSED))

    @property
    def _compresses(self) -> bool:
        return bool(self.compress)

    def _bind(self, geometry: Geometry, spec: Spec, shards: int) -> ShardStorage:
        kinds = self._kinds(spec)
        columns = []
        groups: dict[RowFormat, str] = {}
        for kind in (RAW, COMPRESSED, WRITABLE):
            own = arrange(spec, [i for i in kinds if kinds[i] == kind])
            columns += own
            # Compressed columns stay apart, so that reading a reward decodes nothing else.
            grouped = own if kind == COMPRESSED else self._grouped(spec, own)
            groups |= {RowFormat(spec, leaves): kind for leaves in grouped if leaves}
        if groups:
            share = -(-self.device_steps // (geometry.streams * shards))
            plan = self._plan(geometry, share, groups)
            if max(share, plan.device_rows) < geometry.rows:
                short = Geometry(geometry.streams, plan.device_rows, time_major=False)
                recent = Table(short, spec, columns, spare=1)
                return TieredStorage(geometry, Door(plan, recent, self._folder), self._uses_card)
        return ShardStorage(geometry, spec, kinds)  # Nothing would ever move.

    def _uses_card(self) -> bool:
        return opt_in.uses_cuda_handler(_passes_trial)

    def _grouped(self, spec: Spec, columns: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Returns the leaves of each file: all the small ones, and then each large one alone.

        So reading an action touches none of an image's pages.
        """
        large = [x for x in columns if spec.leaves[x[0]].nbytes > SMALL_LEAF_BYTES]
        small = [x for x in columns if x not in large]
        return [sum(small, ()), *large]

    def _plan(self, geometry: Geometry, share: int, groups: dict[RowFormat, str]) -> ChunkPlan:
        return ChunkPlan.of(geometry.streams, geometry.rows, share, groups)

    def _describe(self) -> dict[str, Any]:
        described = {"type": type(self).__name__, "device_steps": self.device_steps}
        for option in _OPTIONS:
            if (paths := getattr(self, option)) or option == "resident":
                described[option] = paths is True or [show(path) for path in paths]
        return described


def _paths(option: str, names: Any) -> Any:
    if option == "compress" and isinstance(names, bool):
        return names or ()
    return checks.leaf_paths(option, names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Host(_Offloading):
    """Keeps the newest steps on the device, and older steps in host memory.

    Use it when the buffer does not fit on the device. Steps move by themselves, also inside a
    compiled loop, and the batches are the same as with `Device`. Always continue from the newest
    state, and call `Buffer.close` to free the memory.

    Args:
        device_steps: About how many of the newest steps stay on the device, over all streams. The
            number is split over the streams and rounded. `Buffer.memory` gives the resulting size.
        resident: The leaves that stay on the device for the full capacity, where reading them and
            `Buffer.update` are fastest. Name a nested leaf by a tuple of keys, as in
            `resident=["reward", ("agent", "h")]`.
        compress: The leaves to compress losslessly once they leave the device, named in the same
            way. True means all leaves that are neither resident nor writable.
        writable: The leaves that leave the device, but that `Buffer.update` can still overwrite. A
            leaf can be in only one of `resident`, `compress` and `writable`.

    Examples:
        >>> buffer = jaxbuf.Buffer(1_000_000, storage=jaxbuf.Host(device_steps=50_000))
        >>> buffer.storage.device_steps
        50000
    """

    device_steps: int
    resident: Any = ()
    compress: Any = ()
    writable: Any = ()


@dataclasses.dataclass(frozen=True)
class Disk(_Offloading):
    """Keeps the newest steps on the device, and older steps in `.npy` files.

    Use it when the buffer does not fit in host memory either. Steps move by themselves, also inside
    a compiled loop, and the batches are the same as with `Device`. Always continue from the newest
    state.

    The files are not a checkpoint, and `Buffer.close` deletes them. To keep the steps, use
    `jaxbuf.save`.

    Args:
        directory: A folder on a local filesystem. Each run makes a subfolder of its own in it. So
            does each shard, and each buffer under `vmap` or `pmap`.
        device_steps: About how many of the newest steps stay on the device, over all streams. The
            number is split over the streams and rounded. `Buffer.memory` gives the resulting size.
        resident: The leaves that stay on the device for the full capacity, where reading them and
            `Buffer.update` are fastest. Name a nested leaf by a tuple of keys, as in
            `resident=["reward", ("agent", "h")]`.
        compress: The leaves to compress losslessly once they leave the device, named in the same
            way. True means all leaves that are neither resident nor writable.
        writable: The leaves that leave the device, but that `Buffer.update` can still overwrite. A
            leaf can be in only one of `resident`, `compress` and `writable`.
    """

    directory: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    device_steps: int
    resident: Any = ()
    compress: Any = ()
    writable: Any = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.directory, str | os.PathLike):
            raise TypeError(f"Disk's directory must be a path; got {self.directory!r}.")
        path = os.fspath(self.directory)
        if not path or "://" in path:
            raise ValueError(
                f"Disk's directory must be a folder on a local filesystem; got {path!r}. "
                "Checkpoints can go elsewhere."
            )
        checks.settle(self, directory=os.path.abspath(os.path.expanduser(path)))

    @property
    def _folder(self) -> pathlib.Path:
        return pathlib.Path(self.directory)

    def _prepare(self) -> None:
        run_folder.prepare(self._folder)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InPlace(Host):
    """A `Host` that `jaxbuf.open` makes, to read a checkpoint's chunks where they are."""

    block_rows: int
    chunk_blocks: int
    joined: bool = True
    """Whether large leaves share their files, as in formats 1 and 2, whose pickles lack this."""

    def _grouped(self, spec: Spec, columns: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return [sum(columns, ())] if self.joined else super()._grouped(spec, columns)

    def _plan(self, geometry: Geometry, share: int, groups: dict[RowFormat, str]) -> ChunkPlan:
        plan = ChunkPlan.of(geometry.streams, geometry.rows, share, groups, self.block_rows)
        blocks = max(plan.chunk_blocks, self.chunk_blocks)
        return dataclasses.replace(plan, chunk_blocks=blocks, in_place=True)

    def _describe(self) -> dict[str, Any]:
        own = {"type": "Host", "block_rows": self.block_rows, "joined": self.joined}
        return super()._describe() | own


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnTrial(Host):
    """A `Host` that is told whether to use the handler for CUDA."""

    uses_card: bool

    def _uses_card(self) -> bool:
        return self.uses_card


def _passes_trial() -> bool:
    """Returns whether the handler for CUDA gives the same batches as the portable path."""
    natively, portably = (_OnTrial(**trial.STORAGE_OPTIONS, uses_card=x) for x in (True, False))
    return trial.batches(natively) == trial.batches(portably)
