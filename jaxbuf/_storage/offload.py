"""The storages that move older steps off the device, from inside the compiled program."""

import dataclasses
import os
import pathlib
from typing import Any

from jaxbuf import _arguments, _chunks
from jaxbuf._records import Record
from jaxbuf._ring import Geometry
from jaxbuf._spec import Spec, show
from jaxbuf._storage.base import Bound, Storage
from jaxbuf._storage.device import Resident
from jaxbuf._storage.table import Table
from jaxbuf._storage.tiered import Tiered


class _Offloading(Storage):
    device_steps: int
    resident: Any

    def __post_init__(self) -> None:
        names = [self.resident] if isinstance(self.resident, str) else self.resident
        if not isinstance(names, list | tuple | set | frozenset):
            raise TypeError(f"resident lists leaves, such as ('state',); got {self.resident!r}.")
        _arguments.settle(
            self,
            device_steps=_arguments.integer("device_steps", self.device_steps, maximum=2**63),
            resident=tuple(sorted({_arguments.leaf_path("resident", name) for name in names})),
        )

    def _fixed(self, spec: Spec) -> frozenset[int]:
        resident = {i for path in self.resident for i in spec.find(path, "resident")}
        return frozenset(range(len(spec.leaves))) - resident

    def _bind(self, geometry: Geometry, spec: Spec, shards: int) -> Bound:
        moved = Table(geometry, spec, sorted(self._fixed(spec)))
        record = Record(spec, tuple(i for column in moved.records for i in column.leaves))
        if record.nbytes:
            share = -(-self.device_steps // (geometry.streams * shards))
            plan = _chunks.Plan.of(geometry.streams, geometry.rows, share, (record,))
            if max(share, plan.device_rows) < geometry.rows:
                return Tiered(geometry, plan, self._directory)
        return Resident(geometry, spec, range(len(spec.leaves)))  # Nothing would ever move.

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
        _arguments.settle(self, directory=os.path.abspath(os.path.expanduser(path)))

    @property
    def _directory(self) -> pathlib.Path:
        return pathlib.Path(self.directory)

    def _prepare(self) -> None:
        _chunks.prepare(self._directory)
