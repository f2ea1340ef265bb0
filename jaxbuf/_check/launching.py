"""Runs one child to its end."""

import pathlib
import signal
import subprocess
import sys
from typing import NamedTuple

from jaxbuf._check.jobs import CheckJob
from jaxbuf._check.journal import CheckJournal

COMMAND = [sys.executable, "-m", "jaxbuf._check.child"]
_TAIL_LINES = 12


class EndedChild(NamedTuple):
    job: CheckJob
    journal: CheckJournal
    crash: str | None
    """How the process ended and what it last printed, unless it ended well."""


def launch(job: CheckJob, parent: pathlib.Path, options: list[str], timeout: float) -> EndedChild:
    """Runs a job in a new folder under `parent`, and kills it after `timeout` seconds."""
    journal = CheckJournal(parent / job.name)
    journal.folder.mkdir()
    output = journal.folder / "output.txt"
    storages = ["--offload"] if job.route else []
    try:
        with output.open("wb") as file:
            status = subprocess.run(
                [*COMMAND, str(journal.folder), *storages, *options],
                env=job.environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                timeout=timeout,
                check=False,
            ).returncode
    except subprocess.TimeoutExpired:
        ending = f"did not finish within {timeout:g} s"
    else:
        if status == 0 and journal.read("finished"):
            return EndedChild(job, journal, None)
        ending = _describe(status)
    lines = output.read_text(encoding="utf-8", errors="replace").splitlines()
    summary = f"The process {ending} ({_last_task(journal)})."
    return EndedChild(job, journal, "\n".join([summary, *lines[-_TAIL_LINES:]]))


def _describe(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status}, {signal.strsignal(-status)}"
    return f"exited with status {status}"


def _last_task(journal: CheckJournal) -> str:
    if journal.read("finished"):
        return "after its last task"
    tasks = journal.read("began")
    return f"in the task '{tasks[-1]['task']}'" if tasks else "before its first task"
