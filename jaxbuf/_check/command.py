"""Runs the children in order, and prints the report."""

import functools
import pathlib
import tempfile
import time

from jaxbuf._check import jobs, judging, launching, report
from jaxbuf._check.journal import CheckJournal

_say = functools.partial(print, flush=True)


def check(*, quick: bool, timeout: float) -> bool:
    """Prints the report, and returns whether everything passed.

    Args:
        quick: Runs only the first scenario, and times nothing.
        timeout: The seconds after which a child is taken to hang.
    """
    start = time.monotonic()
    _say(report.versions())
    with tempfile.TemporaryDirectory(prefix="jaxbuf-check-") as folder:
        failures = _run_children(pathlib.Path(folder), quick, timeout)
    outcome = f"FAILED with {failures} failure(s)" if failures else "PASSED"
    _say(f"\nThe {'quick ' if quick else ''}check {outcome} in {time.monotonic() - start:.0f} s.")
    return not failures


def _run_children(folder: pathlib.Path, quick: bool, timeout: float) -> int:
    """Returns the number of failures."""

    def launch(job: jobs.CheckJob, timed: bool = True) -> launching.EndedChild:
        options = ["--quick"] if quick else ["--time"] if timed else []
        return launching.launch(job, folder, options, timeout)

    # This child comes first, since only a child can tell which devices there are.
    on_device = launch(jobs.ON_DEVICE)
    if not on_device.journal.read("device"):
        return _judge(on_device, None)
    (device,) = on_device.journal.read("device")
    _say(report.device(device) + "\n")

    reference = launch(jobs.reference(device["count"]), timed=False)
    failures = _judge(reference, None)
    failures += _judge(on_device, reference.journal)
    children = [on_device]
    for job in jobs.host_paths(device["platform"]):
        children.append(launch(job))
        failures += _judge(children[-1], reference.journal)
    if not quick:
        _say("\n" + report.times(children))
    return failures


def _judge(child: launching.EndedChild, reference: CheckJournal | None) -> int:
    """Prints the verdict on a child, and returns the number of its failures."""
    verdict = judging.judge(child, reference)
    _say(report.verdict(child, verdict))
    return len(verdict.failures)
