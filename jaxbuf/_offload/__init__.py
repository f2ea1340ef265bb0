"""All of `Host` and `Disk`.

`docs/maintainers/offloading.md` describes its threads, locks and chunks.

This file exports the storages, and the clean-up of dead runs for the command line. Everything else
is reached through the one object that a bound storage offers: `door.Door`.

- `program/` is traced into the user's program. It decides when rows move, and calls the host.
- `host/` keeps the rows that have left the device.
- `native/` is the optional C library that copies rows without Python.
- `opt_in.py` and `trial.py` decide whether a CUDA card may use that library's handler.
"""

from jaxbuf._offload.host.run_folder import leftovers, remove_run
from jaxbuf._offload.storages import Disk, Host, InPlace

__all__ = ["Disk", "Host", "InPlace", "leftovers", "remove_run"]
