"""A pytest plugin that hides what Windows lacks, as far as jaxbuf's own code could notice.

`python -m pytest -p tests.machines.without_posix` runs any tests that way.
"""

import ctypes
import mmap
import os
import sys

_MODULES = ("fcntl", "resource", "pwd", "grp", "termios")
_FUNCTIONS = ("pwrite", "pread", "posix_fadvise", "sched_getaffinity", "sched_setscheduler", "fork")
_FUNCTIONS += ("register_at_fork", "SCHED_BATCH")


def hide():
    # These go by `sys.platform`, and so would look for the same things.
    import jax  # noqa: F401
    import orbax.checkpoint  # noqa: F401

    assert "jaxbuf" not in sys.modules
    sys.modules.update(dict.fromkeys(_MODULES))
    for name in _FUNCTIONS:
        vars(os).pop(name, None)
    for name in [x for x in vars(mmap) if x.startswith(("MADV_", "PROT_", "MAP_"))]:
        delattr(mmap, name)
    ctypes.CDLL = None
    os.environ.pop("JAXBUF_NATIVE", None)


hide()
