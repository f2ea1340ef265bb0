"""The files of a checkpoint, and how each is checked when it is read."""

import contextlib
import io
import json
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxbuf._checkpoint.folder import Folder
from jaxbuf._files import npy
from jaxbuf._files.bundles import DamagedBundle

VERSION = 2
MANIFEST = "jaxbuf.json"
SEGMENT = np.dtype([("file", "<i4"), *npy.SEGMENT.descr])
START = 16
"""The bit of `flags.npy` that marks a start. It lies above the four flags of a row's mark."""
_TILE_ROWS = 1 << 18
_PAGE = 4096
_EARLIER = "Restore an earlier checkpoint."


def shard_folder(index: int) -> str:
    return f"shard-{index:05d}"


def tiles(streams: int, width: int) -> Iterator[tuple[slice, slice]]:
    """Cuts a `[streams, width]` array into parts of bounded size, each stream's in order."""
    together = max(_TILE_ROWS // max(width, 1), 1)
    for stream in range(0, streams, together):
        for row in range(0, width, _TILE_ROWS):
            some = slice(stream, min(stream + together, streams))
            yield some, slice(row, min(row + _TILE_ROWS, width))


def _crc(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def write_json(folder: Folder, name: str, document: dict[str, Any]) -> None:
    folder.write(name, json.dumps(document | {"checksum": _crc(document)}, indent=1).encode())


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    try:
        document = dict(json.loads(_contents(folder, name).tobytes()))
    except (ValueError, TypeError, RecursionError) as error:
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
    head, body = npy.header(dtype, shape), npy.as_bytes(np.ascontiguousarray(body))
    folder.write(name, head, body.data)
    return {"bytes": len(head) + len(body), "checksum": npy.checksum(head, body)}


def read_npy(
    folder: Folder, name: str, entry: dict[str, int], version: int | None
) -> tuple[bytes, np.ndarray]:
    """Returns a `.npy` file's header and body. Given a format `version`, checks its checksum."""
    contents = _contents(folder, name)
    if len(contents) != entry["bytes"]:
        how = "cut short" if len(contents) < entry["bytes"] else "too long"
        raise damaged(folder, name, f"it is {how}: {len(contents)} bytes of {entry['bytes']}")
    length = 10 + int.from_bytes(contents[8:10].tobytes(), "little")
    head, body = contents[:length].tobytes(), contents[length:]
    checksum = _page_sums if version == 1 else npy.checksum
    if version is not None and checksum(head, body) != entry["checksum"]:
        raise damaged(folder, name, "its checksum does not match")
    return head, body


def _page_sums(head: bytes, body: np.ndarray) -> int:
    """Returns format 1's checksum: a CRC-32 of the header, each page's sum, and the remainder."""
    end = len(body) - len(body) % _PAGE
    sums = body[:end].view("<u8").reshape(-1, _PAGE // 8).sum(axis=1, dtype="<u8")
    return zlib.crc32(body[end:].data, zlib.crc32(sums.data, zlib.crc32(head)))


def as_array(head: bytes, body: np.ndarray) -> np.ndarray:
    """Returns the array that `numpy.load` would give, without copying `body`."""
    file = io.BytesIO(head)
    need(np.lib.format.read_magic(file) == (1, 0), "its header has another version")
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    fits = math.prod(shape) * dtype.itemsize == len(body)
    need(fits and not fortran and not dtype.hasobject, "its header does not describe its bytes")
    return np.frombuffer(body.data, dtype).reshape(shape)


class Nonsense(Exception):
    """Says why a file is invalid although its checksum matches. `blaming` adds the file's name."""


def need(condition: object, otherwise: str) -> None:
    if not condition:
        raise Nonsense(otherwise)


def whole(name: str, value: Any, low: int, high: int) -> int:
    """Checks that `value` is an integer from `low` to `high`, and returns it."""
    need(type(value) is int and low <= value <= high, f"{name} is {value!r:.40}, out of range")
    return value


@contextlib.contextmanager
def blaming(folder: Folder, name: str) -> Iterator[None]:
    """Reports any failure in the block as damage to a file, so the block must only check it."""
    try:
        yield
    except Nonsense as error:
        raise damaged(folder, name, str(error)) from None
    except DamagedBundle as error:
        raise damaged(folder, name, error.cause) from None
    except KeyError as error:
        raise damaged(folder, name, f"the name {error} is missing or unknown") from None
    except MemoryError:
        raise
    except Exception as error:
        raise damaged(folder, name, f"{error!s:.300}".rstrip(".")) from None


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
