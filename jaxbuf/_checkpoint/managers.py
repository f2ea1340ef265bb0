"""Finds the one buffer in a `CheckpointManager`'s folder, or in one of its steps."""

import contextlib
import re

from etils import epath

from jaxbuf._checkpoint import finding
from jaxbuf._checkpoint.folder import Directory, is_folder

_STEP = re.compile(r"(?P<prefix>.*_|)(?P<number>\d+)")


def buffer_in(folder: Directory) -> Directory:
    """Returns the buffer's item in a step, or in a manager's newest finished step.

    Any other folder is returned as it is, for `finding.locate` to accept or refuse.
    """
    path = folder.path
    if not is_folder(path) or finding.holds_buffer(path) or finding.uncommitted(path):
        return folder
    if finding.has_begun(path):
        return _only_buffer(path, earlier=[])
    if steps := _finished_steps(path):
        return _only_buffer(steps[-1], earlier=steps[:-1])
    return folder


def _finished_steps(path: epath.Path) -> list[epath.Path]:
    """Returns a manager's finished steps, oldest first."""
    series: dict[str, dict[int, epath.Path]] = {}
    for step in path.iterdir():
        name = _STEP.fullmatch(step.name)
        if name and finding.TEMPORARY not in step.name and _is_finished_step(step):
            series.setdefault(name["prefix"], {})[int(name["number"])] = step
    ordered = [[steps[number] for number in sorted(steps)] for steps in series.values()]
    if len(ordered) > 1:
        newest = sorted(str(steps[-1]) for steps in ordered)
        raise ValueError(
            f"{path} holds the steps of several managers, whose newest are {', '.join(newest)}. "
            "Pass the one that you want."
        )
    return ordered[0] if ordered else []


def _is_finished_step(path: epath.Path) -> bool:
    """Returns whether `path` is a manager's committed step, and not itself a checkpoint."""
    with contextlib.suppress(FileNotFoundError):  # Its manager may have just deleted it.
        finished = finding.has_begun(path) and not finding.uncommitted(path)
        # A folder from `jaxbuf.save` is no step: a number in its name could be a seed.
        return finished and not finding.holds_buffer(path)
    return False


def _buffers(step: epath.Path) -> list[epath.Path]:
    """Returns the items of a manager's step that hold a buffer."""
    return sorted(item for item in step.iterdir() if is_folder(item) and finding.holds_buffer(item))


def _only_buffer(step: epath.Path, earlier: list[epath.Path]) -> Directory:
    """Returns the one buffer in `step`. If it has none, the error suggests an `earlier` step."""
    items = _buffers(step)
    if len(items) == 1:
        return Directory(items[0])
    if items:
        listed = ", ".join(map(str, items))
        raise ValueError(f"{step} holds several buffers: {listed}. Pass the one that you want.")
    hint = "Save one with jaxbuf.SaveArgs."
    if older := next(filter(_buffers, reversed(earlier)), None):
        hint = f"The newest step that has one is {older}: pass that."
    raise FileNotFoundError(f"The step at {step} holds no jaxbuf checkpoint. {hint}")
