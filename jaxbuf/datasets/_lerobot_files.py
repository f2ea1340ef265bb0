"""Opens the files of a LeRobot dataset, and names the one that is missing or damaged."""

import contextlib
import pathlib
from collections.abc import Iterator
from typing import Any

from jaxbuf.datasets._damage import damaged, raise_if_machine_failed

_LFS_POINTER = b"version https://git-lfs"
_READ_BYTES = 1 << 20


def check_file(file: pathlib.Path) -> None:
    """Refuses a file that is missing or empty, or that is a Git LFS pointer."""
    if not file.is_file():
        raise FileNotFoundError(f"The LeRobot dataset lacks {file}. Download that file too.")
    with file.open("rb") as stream:
        start = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise ValueError(
            f"{file} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in the "
            "dataset's folder."
        )
    if not start:
        raise damaged(file, "it is empty")


@contextlib.contextmanager
def reading_metadata(file: pathlib.Path) -> Iterator[None]:
    """Blames `file` for an entry that is missing or that has the wrong form."""
    try:
        yield
    except KeyError as error:
        raise damaged(file, f"it lacks the entry {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise damaged(file, error) from error


@contextlib.contextmanager
def reading_parquet(file: pathlib.Path) -> Iterator[None]:
    """Blames `file` for Arrow's errors, unless the machine is at fault."""
    import pyarrow

    try:
        yield
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise_if_machine_failed(file, error)
        raise damaged(file, str(error).strip().rstrip(".")) from error


def open_parquet(file: pathlib.Path, columns: list[str]) -> Any:
    """Returns a `ParquetFile` that has `columns`, and that is read a page at a time."""
    import pyarrow.parquet

    with reading_parquet(file):
        parquet = pyarrow.parquet.ParquetFile(
            file, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        found = parquet.schema_arrow.names
    if missing := [name for name in columns if name not in found]:
        parquet.close()
        raise damaged(file, f"it lacks the column {missing[0]!r}")
    return parquet
