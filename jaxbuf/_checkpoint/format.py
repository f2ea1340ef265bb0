"""The files of a checkpoint, and how each is checked when it is read."""

import io
import json
import zlib
from typing import Any

import numpy as np

from jaxbuf import _records
from jaxbuf._checkpoint.folder import Folder
from jaxbuf._spec import Spec

VERSION = 1
MANIFEST = "jaxbuf.json"
SEGMENT = np.dtype([("file", "<i4"), *_records.SEGMENT.descr])
START = 16
"""In `flags.npy`, above the four flags of a mark: the row starts an item."""
_EARLIER = "Restore an earlier checkpoint."


def shard_folder(index: int) -> str:
    return f"shard-{index:05d}"


def describe_leaves(spec: Spec) -> list[dict[str, Any]]:
    return [
        {"path": list(x.path), "shape": list(x.shape), "dtype": str(x.dtype), "bytes": x.nbytes}
        for x in spec.leaves
    ]


def _crc(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def write_json(folder: Folder, name: str, document: dict[str, Any]) -> None:
    folder.write(name, json.dumps(document | {"checksum": _crc(document)}, indent=1).encode())


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    try:
        document = dict(json.loads(_contents(folder, name).tobytes()))
    except (ValueError, TypeError) as error:
        raise damaged(folder, name, f"it is no valid JSON ({error})") from None
    if isinstance(version := document.get("format"), int) and version > VERSION:
        raise ValueError(
            f"{folder.describe(name)} has format version {version}, and this jaxbuf reads up to "
            f"{VERSION}. Upgrade jaxbuf."
        )
    if document.pop("checksum", None) != _crc(document):
        raise damaged(folder, name, "its checksum does not match")
    return document


def write_array(
    folder: Folder, name: str, dtype: np.dtype, shape: tuple[int, ...], body: np.ndarray
) -> dict[str, int]:
    """Writes `body` as a `.npy` file, and returns its entry for the shard's index."""
    head, body = _records.header(dtype, shape), _records.as_bytes(np.ascontiguousarray(body))
    folder.write(name, head, body.data)
    return {"bytes": len(head) + len(body), "checksum": _records.checksum(head, body)}


def read_body(folder: Folder, name: str, entry: dict[str, int], verify: bool) -> np.ndarray:
    """The bytes after the header of a `.npy` file."""
    contents = _contents(folder, name)
    if len(contents) != entry["bytes"]:
        how = "cut short" if len(contents) < entry["bytes"] else "too long"
        raise damaged(folder, name, f"it is {how}: {len(contents)} bytes of {entry['bytes']}")
    head = 10 + int.from_bytes(contents[8:10].tobytes(), "little")
    if (
        verify
        and _records.checksum(contents[:head].tobytes(), contents[head:]) != entry["checksum"]
    ):
        raise damaged(folder, name, "its checksum does not match")
    return contents[head:]


def read_array(folder: Folder, name: str, entry: dict[str, int]) -> np.ndarray:
    read_body(folder, name, entry, verify=True)
    return np.load(io.BytesIO(folder.read(name).data), allow_pickle=False)


def _contents(folder: Folder, name: str) -> np.ndarray:
    try:
        return folder.read(name)
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"The checkpoint's file {folder.describe(name)} is missing. {_EARLIER}"
        ) from None


def damaged(folder: Folder, name: str, cause: str) -> ValueError:
    return ValueError(
        f"The checkpoint's file {folder.describe(name)} is damaged: {cause}. {_EARLIER}"
    )
