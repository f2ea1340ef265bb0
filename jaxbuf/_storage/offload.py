"""The storages that move older steps off the device, from inside the compiled program."""

import dataclasses
import os
import pathlib
from typing import Any

from jaxbuf import _chunks
from jaxbuf._arrays.geometry import Geometry
from jaxbuf._arrays.table import Table
from jaxbuf._step import checks
from jaxbuf._step.row_format import RowFormat
from jaxbuf._step.spec import Spec, show
from jaxbuf._storage.base import ShardStorage, Storage
from jaxbuf._storage.tiered import TieredStorage


class _Offloading(Storage):
    device_steps: int
    resident: Any

    def __post_init__(self) -> None:
        names = [self.resident] if isinstance(self.resident, str) else self.resident
        if not isinstance(names, list | tuple | set | frozenset):
            raise TypeError(f"resident lists leaves, such as ('state',); got {self.resident!r}.")
        checks.settle(
            self,
            device_steps=checks.integer("device_steps", self.device_steps, maximum=2**63),
            resident=tuple(sorted({checks.leaf_path("resident", name) for name in names})),
        )

    def _fixed(self, spec: Spec) -> frozenset[int]:
        resident = {i for path in self.resident for i in spec.find(path, "resident")}
        return frozenset(range(len(spec.leaves))) - resident

    def _bind(self, geometry: Geometry, spec: Spec, shards: int) -> ShardStorage:
        moved = Table(geometry, spec, sorted(self._fixed(spec)))
        record = RowFormat(spec, tuple(i for column in moved.columns for i in column.record.leaves))
        if record.nbytes:
            share = -(-self.device_steps // (geometry.streams * shards))
            plan = _chunks.ChunkPlan.of(geometry.streams, geometry.rows, share, (record,))
            if max(share, plan.device_rows) < geometry.rows:
                directory = pathlib.Path(self.directory) if isinstance(self, Disk) else None
                return TieredStorage(geometry, plan, directory)
        return ShardStorage(geometry, spec, range(len(spec.leaves)))  # Nothing would ever move.

    def _describe(self) -> dict[str, Any]:
        resident = [show(path) for path in self.resident]
        return {
            "type": type(self).__name__,
            "device_steps": self.device_steps,
            "resident": resident,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Host(_Offloading):
    """The newest steps are on the device, and older ones in host memory.

    Batches are the same as with `Device`. `Buffer.close` frees the memory.

    Args:
        device_steps: About how many steps, over all streams, stay on the device.
        resident: Leaves that stay on the device for the full capacity, so that `Buffer.update`
            can write them. Name a nested leaf by a tuple of keys: `resident=[("agent", "h")]`.
    """

    device_steps: int
    resident: Any = ()


@dataclasses.dataclass(frozen=True)
class Disk(_Offloading):
    """The newest steps are on the device, and older ones in `.npy` files.

    Batches are the same as with `Device`. `Buffer.close` deletes the files; to keep the steps,
    use `jaxbuf.save`.

    Args:
        directory: A local folder. Each `init` or restore makes its own subfolder in it.
        device_steps: About how many steps, over all streams, stay on the device.
        resident: Leaves that stay on the device for the full capacity, so that `Buffer.update`
            can write them. Name a nested leaf by a tuple of keys: `resident=[("agent", "h")]`.
    """

    directory: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    device_steps: int
    resident: Any = ()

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
