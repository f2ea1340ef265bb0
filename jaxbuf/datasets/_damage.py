"""Tells a damaged dataset from a failure of the machine that reads it."""

import errno
import os
import re

_ERRNO_IN_TEXT = re.compile(r"(?:\berrno = |\bos_error_code=')([1-9][0-9]*)")
"""How HDF5 and TensorStore mention the error of a system call in their messages."""
_MISSING = (errno.ENOENT, errno.ENOTDIR)
_OUT_OF_MEMORY = "memory allocation failed"
"""What HDF5 says when it runs out of memory. It gives no errno then."""


def damaged(what: object, cause: object) -> ValueError:
    """Returns the error for a dataset whose own contents are at fault."""
    return ValueError(f"{what} is damaged: {cause}. Get a fresh copy of it, or leave it out.")


def raise_if_machine_failed(what: object, error: BaseException) -> None:
    """Raises if `error`, which a library raised while it read `what`, is no fault of the data.

    Libraries use the same types of error for a broken file as for a failing disk or a lack of
    descriptors. Only the errno tells them apart. A missing file counts as damage to the dataset.
    """
    if isinstance(error, OSError) and error.errno is not None:
        if error.errno in _MISSING:
            return
        error.add_note(f"{what} could not be read.")
        raise error
    mentioned = _ERRNO_IN_TEXT.search(str(error))
    code = int(mentioned[1]) if mentioned else None
    if code is not None and code not in _MISSING:
        raise OSError(code, f"{what} could not be read: {os.strerror(code)}") from error
    if _OUT_OF_MEMORY in str(error):
        raise MemoryError(f"{what} could not be read: {error}") from error
