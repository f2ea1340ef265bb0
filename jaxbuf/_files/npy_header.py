"""Parses the header of a `.npy` file, on any thread.

A header holds a Python literal. NumPy parses it with `ast`, which on Python 3.11 can raise a
`SystemError` when another thread uses `ast` too. This module parses the few literals that a header
can hold by itself.
"""

import collections
import functools
import math
import re
from typing import IO, Any, NamedTuple

import numpy as np

_MAGIC = b"\x93NUMPY"
_VERSIONS = {b"\1\0": (2, "latin-1"), b"\2\0": (4, "latin-1"), b"\3\0": (4, "utf-8")}
"""For each version, the size of the field that gives the text's length, and the text's encoding."""
_MOST_BYTES = 1 << 16
_MOST_DEPTH = 64
_MOST_AXES = 64

_ESCAPE = r"""\\[\\'"nrtxuU]"""
_STRING = re.compile(rf"""u?(?:'((?:[^'\\]|{_ESCAPE})*)'|"((?:[^"\\]|{_ESCAPE})*)")""")
_INTEGER = re.compile(r"([0-9]{1,19})L?")  # Python 2 wrote the suffix.
_TOKEN = re.compile(rf"{_STRING.pattern}|\w+|\S")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_SIMPLE_DTYPE = re.compile(r"[<>|=]?[?bBiufcmMOSUV][0-9]*(\[\w+\])?")
"""The spellings that NumPy writes. It would give some others, such as `i4,f4`, to `ast`."""


class BadHeader(ValueError):
    """Some bytes are not the header of a `.npy` file."""


class Header(NamedTuple):
    """What a `.npy` file says of its array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool

    @property
    def array_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read(file: IO[bytes]) -> Header:
    """Reads the header with which `file` begins, and leaves the file at the array's first byte."""
    if _read_exactly(file, len(_MAGIC)) != _MAGIC:
        raise BadHeader("it does not begin as a .npy file does")
    version = _read_exactly(file, 2)
    if version not in _VERSIONS:
        raise BadHeader("its header has an unknown version")
    length_bytes, encoding = _VERSIONS[version]
    length = int.from_bytes(_read_exactly(file, length_bytes), "little")
    if length > _MOST_BYTES:
        raise BadHeader("its header is too long")
    try:
        return _parse(_read_exactly(file, length).decode(encoding))
    except UnicodeDecodeError:
        raise BadHeader("its header is not valid text") from None


def _read_exactly(file: IO[bytes], count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise BadHeader("its header is cut short")
    return data


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> Header:
    tokens = collections.deque(match[0] for match in _TOKEN.finditer(text))
    tokens.append("")  # No rule accepts this, so the parser cannot run past the end.
    fields = _literal(tokens, depth=0)
    if len(tokens) > 1 or type(fields) is not dict:
        raise BadHeader("its header is not one dict")
    if fields.keys() != {"descr", "fortran_order", "shape"}:
        raise BadHeader("its header does not have the keys descr, fortran_order and shape")
    if type(fields["fortran_order"]) is not bool:
        raise BadHeader("its header gives no order")
    dtype = _dtype(fields["descr"])
    if not _is_shape(fields["shape"], dtype):
        raise BadHeader("its header gives no shape")
    return Header(fields["shape"], dtype, fields["fortran_order"])


def _literal(tokens: collections.deque[str], depth: int) -> Any:
    """Takes one string, integer, bool, tuple, list or dict from the front of `tokens`."""
    token = tokens.popleft()
    if token in _CLOSERS and depth < _MOST_DEPTH:
        return _container(token, tokens, depth + 1)
    if token in ("True", "False"):
        return token == "True"
    if integer := _INTEGER.fullmatch(token):
        return int(integer[1])
    if string := _STRING.fullmatch(token):
        escaped = string[1] or string[2] or ""
        return escaped.encode("ascii", "backslashreplace").decode("unicode_escape")
    raise _unexpected(token)


def _container(bracket: str, tokens: collections.deque[str], depth: int) -> Any:
    """Takes the rest of the tuple, list or dict that `bracket` began."""
    closer = _CLOSERS[bracket]
    items = []
    while tokens[0] != closer:
        item = _literal(tokens, depth)
        if bracket == "{":
            _skip(tokens, ":")
            item = (str(item), _literal(tokens, depth))
        items.append(item)
        if tokens[0] != closer:
            _skip(tokens, ",")
    _skip(tokens, closer)
    if bracket == "{":
        return dict(items)
    return tuple(items) if bracket == "(" else items


def _skip(tokens: collections.deque[str], expected: str) -> None:
    token = tokens.popleft()
    if token != expected:
        raise _unexpected(token)


def _unexpected(token: str) -> BadHeader:
    found = f"{token!r:.40}" if token else "end"
    return BadHeader(f"its header has an unexpected {found}")


def _is_shape(shape: Any, dtype: np.dtype) -> bool:
    """Returns whether an array of `dtype` can have `shape`. Even an empty one has a size limit."""
    if type(shape) is not tuple or len(shape) > _MOST_AXES:
        return False
    if any(type(size) is not int for size in shape):
        return False
    return math.prod(size or 1 for size in (*shape, dtype.itemsize)) < 2**63


def _dtype(descr: Any) -> np.dtype:
    refusal = BadHeader(f"its header gives the unknown dtype {descr!r:.80}")
    if not _is_descr(descr):
        raise refusal
    try:
        return np.lib.format.descr_to_dtype(descr)
    except (TypeError, ValueError, OverflowError):
        raise refusal from None


def _is_descr(descr: Any) -> bool:
    """Returns whether `descr` is a simple dtype, or a list of `(name, descr[, shape])` fields."""
    if type(descr) is str:
        return bool(_SIMPLE_DTYPE.fullmatch(descr))
    return type(descr) is list and all(map(_is_field, descr))


def _is_field(field: Any) -> bool:
    if type(field) is not tuple or len(field) not in (2, 3) or not _is_descr(field[1]):
        return False
    return len(field) == 2 or _is_shape(field[2], np.dtype(np.uint8))
