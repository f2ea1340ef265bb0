"""The text of the report, in parts that are printed as soon as they are known."""

import contextlib
import importlib.metadata
import os
import platform
import subprocess
import textwrap
from typing import Any

import jaxbuf
from jaxbuf._check import loops
from jaxbuf._check.judging import CheckVerdict
from jaxbuf._check.launching import EndedChild

_PACKAGES = ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu", "flashbax")
_INDENT = " " * 8
_LONGEST_LINE = 600
_MOST_LINES = 14


def versions() -> str:
    found = [f"jaxbuf {jaxbuf.__version__}"]
    for name in (*_PACKAGES, "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    system = f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} CPUs"
    lines = [", ".join(found), system]
    if flags := os.environ.get("XLA_FLAGS", "").strip():
        lines.append(f"XLA_FLAGS: {flags}")
    return "\n".join(lines)


def device(found: dict[str, Any]) -> str:
    line = f"Device: {found['count']} x {found['model']}"
    if found["platform"] == "cpu":
        return f"{line}. JAX uses no GPU or TPU here, so this report says nothing about one."
    line += f" ({found['platform']}; {found['runtime']})"
    return line + _driver() if found["platform"] == "cuda" else line


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return f", driver {subprocess.check_output(query, text=True, timeout=10).split()[0]}"
    except (OSError, subprocess.SubprocessError, IndexError):
        return ""


def verdict(child: EndedChild, found: CheckVerdict) -> str:
    """Returns a line for the child, and under it what passed, what failed and any notes."""
    title = child.job.name
    if child.job.route:
        settings = [f"{name}={value}" for name, value in child.job.settings.items()]
        title += f" ({', '.join(settings)})" if settings else ""
    if found.routes:
        title += f", through {' and '.join(found.routes)}"
    details = [f"Same as the CPU: {', '.join(found.matches)}"] if found.matches else []
    details += [_shortened(x) for x in found.failures]
    details += [_shortened(f"Note: {x}") for x in found.notes]
    status = "FAILED" if found.failures else "ok"
    lines = [status.ljust(len(_INDENT)) + title, *(textwrap.indent(x, _INDENT) for x in details)]
    return "\n".join(lines)


def _shortened(text: str) -> str:
    return "\n  ".join(line[:_LONGEST_LINE] for line in text.splitlines()[:_MOST_LINES])


def times(children: list[EndedChild]) -> str:
    """Returns each loop's times, with their ratios to `Device`'s."""
    lines = ["Median time of an iteration, without a learner"]
    for loop, description in loops.DESCRIPTIONS.items():
        rows = {
            x["subject"] + _path(child): x["seconds"]
            for child in children
            for x in child.journal.read("time")
            if x["loop"] == loop
        }
        if rows:
            lines.append(f"{loop}: {description}")
        for name, seconds in rows.items():
            line = f"{_INDENT}{name:<36}{seconds * 1e6:>10,.1f} us"
            if name != "Device" and "Device" in rows:
                line += f"{seconds / rows['Device']:>8.2f}x Device's time"
            lines.append(line)
    return "\n".join(lines)


def _path(child: EndedChild) -> str:
    """Returns the words that name a child's host path after a storage's name."""
    if not child.job.route:
        return ""
    fell_back = any(x["route"] != child.job.route for x in child.journal.read("result"))
    return f", {child.job.name}" + (" (fell back)" if fell_back else "")
