"""Takes the place of `orbax.py` if the installed Orbax does not fit it. Restoring still works."""

from typing import Any, NoReturn

from jaxbuf._checkpoint import orbax_failure
from jaxbuf._checkpoint.saving import restore, save

__all__ = ["RestoreArgs", "SaveArgs", "restore", "save", "write_through_orbax"]


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise orbax_failure.explain(orbax_failure.at_import) from orbax_failure.at_import


class _Unavailable:
    """Raises when it is called. It is a class so that `jaxbuf.SaveArgs | None` still works."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse()


SaveArgs = _Unavailable
RestoreArgs = _Unavailable
write_through_orbax = _refuse
