"""The error for an installed Orbax that lacks something that jaxbuf uses."""

import contextlib
import importlib.metadata
from collections.abc import Iterator

_TESTED = "0.12.13"

at_import: Exception | None = None
"""What registering jaxbuf's handlers raised, if it failed. It is tried only once."""


def explain(cause: Exception | None) -> ImportError:
    """Returns the error that names the installed Orbax and the `cause`, and says what to do."""
    try:
        version = importlib.metadata.version("orbax-checkpoint")
    except importlib.metadata.PackageNotFoundError:
        version = "no version found"
    return ImportError(
        f"jaxbuf cannot use the installed orbax-checkpoint ({version}): "
        f"{type(cause).__name__}: {cause}. Upgrade jaxbuf, or run `pip install "
        f"orbax-checkpoint=={_TESTED}`. Until then, jaxbuf.restore, jaxbuf.open and "
        "ReplayBuffer.restore still read checkpoints."
    )


@contextlib.contextmanager
def looking_up() -> Iterator[None]:
    """Turns a failed look-up of a name in Orbax into `explain`'s error. Wrap nothing else in it."""
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        raise explain(error) from error
