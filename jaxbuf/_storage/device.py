"""The storage that keeps everything in the state."""

import dataclasses
from typing import Any

from jaxbuf._arrays.geometry import Geometry
from jaxbuf._step.spec import Spec
from jaxbuf._storage.base import ShardStorage, Storage


@dataclasses.dataclass(frozen=True)
class Device(Storage):
    """All steps are in the state, on the device. The compiled program has no host callback."""

    def _bind(self, geometry: Geometry, spec: Spec, shards: int) -> ShardStorage:
        return ShardStorage(geometry, spec, range(len(spec.leaves)))

    def _describe(self) -> dict[str, Any]:
        return {"type": "Device"}
