"""The storage that keeps everything in the state."""

import dataclasses
from typing import Any

from jaxbuf._arrays.geometry import Geometry
from jaxbuf._step.spec import Spec
from jaxbuf._storage.base import ShardStorage, Storage


@dataclasses.dataclass(frozen=True)
class Device(Storage):
    """A storage that keeps all steps on the device, in the state's own arrays.

    This is the default storage. Compiled programs that use it contain no host callback. If the
    buffer does not fit on the device, use `Host` or `Disk`.
    """

    def _bind(self, geometry: Geometry, spec: Spec, shards: int) -> ShardStorage:
        return ShardStorage(geometry, spec, range(len(spec.leaves)))

    def _describe(self) -> dict[str, Any]:
        return {"type": "Device"}
