"""How many threads can work at once."""

import os


def usable() -> int:
    """Returns the CPUs that this process may use, which `taskset` or a scheduler can limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
