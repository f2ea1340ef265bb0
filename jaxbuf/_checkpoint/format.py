"""The files of a checkpoint, and how each is checked when it is read."""

import contextlib
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxbuf._checkpoint.folder import Folder
from jaxbuf._files import exchange, npy, npy_header
from jaxbuf._files.encodings import UndecodableRows

VERSION = 3
MANIFEST = "jaxbuf.json"
NO_STEPS = "no-steps.json"
"""The only file of a `ReplayBuffer` that was saved before it knew what a step is."""
SEGMENT = np.dtype([("file", "<i4"), *exchange.SEGMENT.descr])
START = 16
"""The bit of `flags.npy` that marks a start. It lies above the four flags of a row's mark."""
_TILE_ROWS = 1 << 18
_PAGE = 4096
_EARLIER = "Restore an earlier checkpoint."


def shard_folder(number: int) -> str:
    return f"shard-{number:05d}"


def tiles(streams: int, width: int) -> Iterator[tuple[slice, slice]]:
    """Cuts a `[streams, width]` array into tiles of bounded size, and yields their slices.

    The tiles of each stream come in the order of its rows.
    """
    together = max(_TILE_ROWS // max(width, 1), 1)
    for stream in range(0, streams, together):
        for row in range(0, width, _TILE_ROWS):
            some = slice(stream, min(stream + together, streams))
            yield some, slice(row, min(row + _TILE_ROWS, width))


def _crc(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def write_json(folder: Folder, name: str, document: dict[str, Any]) -> None:
    """Writes a JSON object, with a checksum of its contents added to it."""
    folder.write(name, json.dumps(document | {"checksum": _crc(document)}, indent=1).encode())


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    """Returns what `write_json` wrote, after checking its format version and its checksum."""
    text = _contents(folder, name).tobytes()
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(folder, name, f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise damaged(folder, name, "it is not a JSON object")
    version = document.get("format")
    if isinstance(version, int) and version > VERSION:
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
    """Writes `body` as a `.npy` file, and returns its description for the shard's listing."""
    head = npy.header(dtype, shape)
    body = npy.as_bytes(np.ascontiguousarray(body))
    folder.write(name, head, body.data)
    return {"bytes": len(head) + len(body), "checksum": npy.checksum(head, body)}


def read_npy(
    folder: Folder, name: str, description: dict[str, int], version: int | None
) -> tuple[bytes, np.ndarray]:
    """Returns a `.npy` file's header and body. Given a format `version`, checks its checksum."""
    contents = _contents(folder, name)
    expected = description["bytes"]
    if len(contents) != expected:
        how = "cut short" if len(contents) < expected else "too long"
        raise damaged(folder, name, f"it is {how}: {len(contents)} bytes of {expected}")
    # A header of version 1.0 begins with 10 bytes, whose last two give the length of the rest.
    length = 10 + int.from_bytes(contents[8:10].tobytes(), "little")
    head = contents[:length].tobytes()
    body = contents[length:]
    checksum = _page_sums if version == 1 else npy.checksum
    if version is not None and checksum(head, body) != description["checksum"]:
        raise damaged(folder, name, "its checksum does not match")
    return head, body


def _page_sums(head: bytes, body: np.ndarray) -> int:
    """Returns format 1's checksum: a CRC-32 of the header, each page's sum, and the remainder."""
    end = len(body) - len(body) % _PAGE
    sums = body[:end].view("<u8").reshape(-1, _PAGE // 8).sum(axis=1, dtype="<u8")
    return zlib.crc32(body[end:].data, zlib.crc32(sums.data, zlib.crc32(head)))


def as_array(head: bytes, body: np.ndarray) -> np.ndarray:
    """Returns the array that `numpy.load` would give, without copying `body`."""
    with refusing(npy_header.BadHeader):
        header = npy_header.read(io.BytesIO(head))
    plain = header.dtype.itemsize and not header.dtype.hasobject and not header.fortran_order
    need(plain and header.array_bytes == len(body), "its header does not describe its bytes")
    return np.frombuffer(body.data, header.dtype).reshape(header.shape)


class Nonsense(Exception):
    """Says why a file is invalid although its checksum matches. `blaming` adds the file's name."""


def need(condition: object, otherwise: str) -> None:
    """Raises `Nonsense` with the message `otherwise` unless `condition` holds."""
    if not condition:
        raise Nonsense(otherwise)


def integer(name: str, value: Any, low: int, high: int) -> int:
    """Checks that `value` is an integer from `low` to `high`, and returns it."""
    need(type(value) is int and low <= value <= high, f"{name} is {value!r:.40}, out of range")
    return value


def field(document: Any, name: str, kind: type = object) -> Any:
    """Checks that `document` is a JSON object with a `kind` under `name`, and returns that."""
    if not isinstance(document, dict) or name not in document:
        raise Nonsense(f"the name {name!r} is missing")
    value = document[name]
    if not isinstance(value, kind):
        raise Nonsense(f"{name} is {value!r:.40}, which is not of type {kind.__name__}")
    return value


ARGUMENT_ERRORS = (TypeError, ValueError, OverflowError)
"""The errors with which a constructor refuses its arguments."""


@contextlib.contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """Turns errors of the given `kinds` into `Nonsense`.

    Wrap only a single call that takes values from a file, and that refuses bad values with these
    errors. Otherwise a bug would be reported as damage to the file.
    """
    try:
        yield
    except kinds as error:
        raise Nonsense(f"{error!s:.300}".rstrip(".")) from None


@contextlib.contextmanager
def blaming(folder: Folder, name: str) -> Iterator[None]:
    """Reports a failed check inside the `with` statement as damage to the file `name`.

    Any other error says nothing about the file, so it passes through with a note that names the
    file.
    """
    try:
        yield
    except Nonsense as error:
        raise damaged(folder, name, str(error)) from None
    except UndecodableRows as error:
        raise damaged(folder, name, error.cause) from None
    except Exception as error:
        error.add_note(f"This happened while {folder.describe(name)} was being checked.")
        raise


def _contents(folder: Folder, name: str) -> np.ndarray:
    """Returns a file's bytes. If that fails, the error names the file."""
    try:
        return folder.read(name)
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"The checkpoint's file {folder.describe(name)} is missing. {_EARLIER}"
        ) from None
    except OSError as error:
        if error.errno is not None and error.filename is None:  # As when `mmap` or `read` fails.
            error.filename = folder.describe(name)
        raise


def damaged(folder: Folder, name: str, cause: str) -> ValueError:
    """Returns the error that tells the user that the file `name` is damaged, and how."""
    return ValueError(
        f"The checkpoint's file {folder.describe(name)} is damaged: {cause}. {_EARLIER}"
    )
