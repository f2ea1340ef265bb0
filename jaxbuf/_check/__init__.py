"""`python -m jaxbuf check`: compares JAX's default device with the CPU, and times it.

The command's own process starts no JAX backend, since a TPU serves one process at a time and the
host path is chosen once in a process. It runs children, one after another, and judges their work.

    command.py     the order of the children        child.py       what one child does
    jobs.py        each child's task and settings   scenarios.py   the runs that are compared
    launching.py   starts a child and awaits it     loops.py       the loops that are timed
    judging.py     what counts as a failure         timing.py      how they are timed
    report.py      the text                         journal.py     what a child tells the command
"""

from jaxbuf._check.command import check

__all__ = ["check"]
