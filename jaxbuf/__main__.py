"""The commands of `python -m jaxbuf`: `inspect`, `verify`, `clean` and `check`."""

import argparse
import math
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

from jaxbuf import _check, _display, _offload
from jaxbuf._checkpoint import finding, format
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.reading import Checkpoint
from jaxbuf._display import show_bytes
from jaxbuf._step.spec import show

_SUMMARY = "Inspects and verifies checkpoints, cleans Disk directories, and checks a device."


def _checkpoints(path: str) -> list[Directory]:
    """Returns the checkpoint at `path`, or those in a `CheckpointManager`'s items or steps."""
    folder = Directory(path)
    if folder.path.is_dir() and not (folder.path / format.MANIFEST).exists():
        return finding.checkpoints_in(folder) or [folder]
    return [folder]


def _setting(value: Any) -> str:
    """Formats a setting from the manifest as the Python expression that would make it."""
    if not isinstance(value, dict) or "type" not in value:
        return repr(value)
    arguments = (f"{name}={_setting(x)}" for name, x in value.items() if name != "type")
    return f"{value['type']}({', '.join(arguments)})"


def _inspect(arguments: argparse.Namespace) -> int:
    """Prints each checkpoint's configuration, size and leaves."""
    for folder in _checkpoints(arguments.path):
        checkpoint = Checkpoint(finding.locate(folder))
        manifest = checkpoint.manifest
        files = list(checkpoint.files())
        print(f"{checkpoint.folder.describe('')}: format {manifest['format']}")
        for name, value in manifest["buffer"].items():
            print(f"  {name}: {_setting(value)}")
        if checkpoint.lanes:
            print(f"  lanes: {list(checkpoint.lanes)} (the vmap or pmap axes)")
        rows = sum(checkpoint.listing(shard)["size"] for shard in range(checkpoint.shards))
        nbytes = sum(file.description["bytes"] for file in files)
        print(f"  size: {rows} rows, {show_bytes(nbytes)} in {len(files)} files")
        steps = (x for shard in range(checkpoint.shards) for x in checkpoint.steps(shard))
        if compressed := [file for file in steps if file.encoding.compresses]:
            raw = sum(file.description["rows"] * checkpoint.width(file) for file in compressed)
            stored = sum(file.description["bytes"] for file in compressed)
            print(f"  compressed: {show_bytes(raw)} to {show_bytes(stored)}, {raw / stored:.1f}x")
        leaves = [(show(x["path"]), str(x["shape"]), x["dtype"]) for x in manifest["leaves"]]
        print(_display.LeafTable("One step", leaves).text(most=len(leaves)))
    return 0


def _faults(folder: Directory) -> list[str]:
    """Checks every file of a checkpoint, and returns each distinct error message once."""
    try:
        checkpoint = Checkpoint(finding.locate(folder))
        faults = []
        files = list(checkpoint.files())
        for name in checkpoint.documents:
            checkpoint.document(name)
    except (OSError, ValueError) as error:
        return [str(error)]
    for file in _display.progress("Verifying", "files", files):
        try:
            checkpoint.verify(file)
        except (OSError, ValueError) as error:
            faults.append(str(error))
    for shard in range(checkpoint.shards):
        try:
            checkpoint.arrays(shard)
        except (OSError, ValueError) as error:
            faults.append(str(error))
    return list(dict.fromkeys(faults))


def _verify(arguments: argparse.Namespace) -> int:
    """Prints what is wrong with each checkpoint. The exit status is 1 if anything is."""
    failed = False
    for folder in _checkpoints(arguments.path):
        faults = _faults(folder)
        for fault in faults:
            print(fault, file=sys.stderr)
        verdict = f"{len(faults)} bad file(s)" if faults else "ok"
        print(f"{folder.path}: {verdict}")
        failed |= bool(faults)
    return int(failed)


def _clean(arguments: argparse.Namespace) -> int:
    """Removes the subfolders that dead runs left in a `Disk` directory."""
    folder = pathlib.Path(arguments.path)
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is not a folder. Pass the directory that you gave to Disk."
        )
    found = _offload.leftovers(folder)
    dead = [run for run in found if run.certain or arguments.force]
    for run in _display.progress("Removing", "runs", dead):
        _offload.remove_run(run.path)
    nbytes = sum(run.nbytes for run in dead)
    print(f"Removed {show_bytes(nbytes)} that {len(dead)} dead run(s) left.")
    for run in found:
        if run not in dead:
            print(
                f"Kept {run.path} ({show_bytes(run.nbytes)}): its run was on another host or could "
                "not take a lock, so it may still be running. If it has ended, pass --force."
            )
    return 0


def _check_device(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout < math.inf:
        raise ValueError(f"--timeout must be a positive number; got {arguments.timeout:g}.")
    return 0 if _check.check(quick=arguments.quick, timeout=arguments.timeout) else 1


def _add_check(commands: Any) -> None:
    """Adds the `check` command to the parser's `commands`."""
    summary = "compare every storage on JAX's default device with the CPU, and time the main loops"
    command = commands.add_parser("check", help=summary, description=summary)
    command.add_argument("--quick", action="store_true", help="run one scenario, and time nothing")
    command.add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="seconds",
        help="the time after which one of its processes counts as hung (default: %(default)s)",
    )
    command.set_defaults(run=_check_device)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, or else on the command line, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m jaxbuf", description=_SUMMARY)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, run, path, summary in (
        ("inspect", _inspect, "checkpoint", "print a checkpoint's configuration, size and leaves"),
        ("verify", _verify, "checkpoint", "check a checkpoint's checksums and validate it"),
        ("clean", _clean, "directory", "remove the chunks that dead runs left in a Disk directory"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("path", metavar=path)
        command.set_defaults(run=run)
    command.add_argument(
        "--force",
        action="store_true",
        help="also remove the chunks of runs on other hosts, unless a run still holds its lock",
    )
    _add_check(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
