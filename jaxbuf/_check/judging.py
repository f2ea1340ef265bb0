"""Decides whether a child passed."""

import os
import shutil
from typing import NamedTuple

import numpy as np

from jaxbuf._check import jobs
from jaxbuf._check.journal import Arrays, CheckJournal
from jaxbuf._check.launching import EndedChild

# These come from a division or a power, which devices round differently. The rest must be equal.
_ROUNDED = (".probability", ".data.reward", ".data.discount")
_TOLERANCE = 1e-5


class CheckVerdict(NamedTuple):
    matches: list[str]
    """The runs that gave the reference's batches."""
    routes: list[str]
    """How its programs did reach the host."""
    failures: list[str]
    notes: list[str]


def judge(child: EndedChild, reference: CheckJournal | None) -> CheckVerdict:
    """Judges a child. Without a `reference`, its batches are not compared."""
    results = child.journal.read("result")
    routes = sorted({x["route"] for x in results if x["route"]})
    verdict = CheckVerdict([], routes, [], [x["text"] for x in child.journal.read("note")])
    if reference:
        _compare(child.journal, reference, verdict)
    _judge_routes(child, verdict)
    verdict.failures.extend(f"{x['task']}: {x['text']}" for x in child.journal.read("error"))
    if child.crash:
        verdict.failures.append(child.crash)
    return verdict


def _compare(journal: CheckJournal, reference: CheckJournal, verdict: CheckVerdict) -> None:
    known = {x["scenario"] for x in reference.read("result")}
    for result in journal.read("result"):
        scenario = result["scenario"]
        name = f"{scenario} on {result['storage']}"
        if scenario not in known:
            verdict.failures.append(f"{name} has no reference to be compared with.")
            continue
        found = journal.load(scenario, result["storage"])
        if differing := differences(found, reference.load(scenario, "Device")):
            summary = f"{name} differs from the CPU in {len(differing)} of {len(found)} arrays:"
            verdict.failures.append("\n".join([summary, *differing[:4]]))
        else:
            verdict.matches.append(name)


def differences(found: Arrays, expected: Arrays) -> list[str]:
    """Returns a line for each array that differs."""
    lines = [f"{name} is in only one of the two" for name in sorted(found.keys() ^ expected.keys())]
    for name in (x for x in expected if x in found):
        if difference := _difference(found[name], expected[name], name.endswith(_ROUNDED)):
            lines.append(f"{name} {difference}")
    return lines


def _difference(found: np.ndarray, expected: np.ndarray, rounded: bool) -> str | None:
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    same = np.isclose(found, expected, rtol=_TOLERANCE, atol=0) if rounded else found == expected
    if same.all():
        return None
    at = tuple(map(int, np.unravel_index(same.argmin(), same.shape)))
    count = same.size - np.count_nonzero(same)
    return f"has {found[at]} for {expected[at]} at {list(at)} ({count} of {same.size} differ)"


def _judge_routes(child: EndedChild, verdict: CheckVerdict) -> None:
    """Adds a failure if jaxbuf fell back to another path, unless a C compiler is missing."""
    logged = list(dict.fromkeys(x["text"] for x in child.journal.read("logged")))
    if child.job == jobs.WITHOUT_LIBRARY:
        logged = [x for x in logged if "JAXBUF_NATIVE is 0" not in x]
    others = [x for x in verdict.routes if x != child.job.route]
    if not others:
        verdict.notes.extend(logged)
    elif _lacks_compiler() and any("native library" in x for x in logged):
        verdict.notes.append(f"There is no C compiler, so {child.job.route} was not checked.")
    else:
        summary = f"jaxbuf fell back from {child.job.route} to {' and '.join(others)}."
        verdict.failures.append("\n".join([summary, *logged]))


def _lacks_compiler() -> bool:
    command = os.environ.get("CC", "").split() or ["cc"]
    return shutil.which(command[0]) is None
