"""The checkpoint of a `ReplayBuffer` that has seen no step yet. It holds only the random key."""

import jax
import numpy as np

from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import finding, format, schema
from jaxbuf._checkpoint.folder import Directory, Folder, exists


class KeySnapshot:
    """Has the interface of `Snapshot`, but writes only a key, since no leaves are known yet."""

    def __init__(self, buffer: Buffer, key: list[int]) -> None:
        self._key = key
        addressable = buffer.sharding is None or buffer.sharding.is_fully_addressable
        alone = addressable and jax.process_count() > 1
        self.process = finding.process_folder() if alone else ""

    def write(self, folder: Folder) -> None:
        if self.process or jax.process_index() == 0:
            format.write_json(folder, format.NO_STEPS, {"format": format.VERSION, "key": self._key})
            folder.sync(format.NO_STEPS)
            folder.sync("")

    def close(self) -> None:
        """Does nothing, since it pins no chunk."""


def saved_key(folder: Directory) -> np.ndarray | None:
    """Returns the key that a `KeySnapshot` wrote, or None for any other checkpoint."""
    folder = finding.locate(folder, or_no_steps=True)
    if exists(folder.path / format.MANIFEST):
        return None
    document = format.read_json(folder, format.NO_STEPS)
    with format.blaming(folder, format.NO_STEPS):
        schema.check_key(document)
    return np.array(document["key"], np.uint32)
