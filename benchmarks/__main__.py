"""Measures jaxbuf beside its peers, on whatever accelerator is present, and prints the table."""

import argparse
import dataclasses
import fnmatch
import json
import os
import pathlib
import platform
import subprocess
import sys
import tempfile

from benchmarks import (  # noqa: F401
    compiled,
    devices,
    disk,
    harness,
    launches,
    lerobot,
    operations,
    packed,
    python_calls,
    recorder,
    recording,
    report,
    robots,
    training,
    whole,
    writers,
)
from benchmarks.harness import CASES


def machine() -> str:
    import jax

    device, cpu = jax.devices()[0], platform.processor() or platform.machine()
    if (info := pathlib.Path("/proc/cpuinfo")).exists():
        names = [
            x.split(":")[1].strip() for x in info.read_text().splitlines() if "model name" in x
        ]
        cpu = names[0] if names else cpu
    host = f"{os.cpu_count()} cores of {cpu}"
    return host if device.platform == "cpu" else f"{device.device_kind}, with {host}"


def measure(names: list[str], path: pathlib.Path) -> None:
    """In a child process: appends each case's rows to `path`."""
    import jax

    for name in names:
        result = {"case": name, "jax": jax.__version__, "machine": machine(), "rows": []}
        try:
            result["rows"] = [dataclasses.asdict(row) for row in CASES[name]()]
        except ImportError as error:
            print(f"{name}: skipped, since {error.name} cannot be imported", file=sys.stderr)
        for row in result["rows"]:
            print(f"{name}: {report.summary(row)}", file=sys.stderr, flush=True)
        with path.open("a") as file:
            print(json.dumps(result), file=file)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"globs over: {' '.join(CASES)}")
    parser.add_argument("--save", type=pathlib.Path, help="keep the results, for benchmarks.report")
    parser.add_argument("--profile", action="store_true", help="show the slowest XLA operations")
    parser.add_argument(
        "--launches-python",
        default=sys.executable,
        help="an interpreter with JAX's CUDA plugin, for launches/*",
    )
    parser.add_argument("--child", type=pathlib.Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = [name for name in CASES if any(fnmatch.fnmatch(name, x) for x in arguments.patterns)]
    if not names:
        parser.error(f"no case matches {arguments.patterns}; see --help")
    if arguments.child:
        harness.PROFILE = arguments.profile
        measure(names, arguments.child)
        return 0

    # A case's contenders share a process. Cases that keep much memory, or need two CPU devices,
    # get one of their own.
    groups: dict[str, list[str]] = {}
    for name in names:
        alone = (
            name.startswith(("disk/", "packed/", "robot/"))
            or "offloaded" in name
            or name == "loop/sharded"
        )
        groups.setdefault(name if alone else name.split("/")[0], []).append(name)
    with tempfile.TemporaryDirectory() as directory:
        path, failed = pathlib.Path(directory, "results.jsonl"), False
        path.touch()
        os.environ.setdefault(recording.CACHE, directory)
        for group, members in groups.items():
            more = {"JAX_NUM_CPU_DEVICES": "2"} if group == "loop/sharded" else {}
            python = sys.executable
            if group == "launches":
                python, more = arguments.launches_python, {"JAX_PLATFORMS": "cpu"}
            command = [python, "-m", "benchmarks", "--child", str(path), *members]
            if arguments.profile:
                command.append("--profile")
                more["XLA_FLAGS"] = (
                    f"{os.environ.get('XLA_FLAGS', '')} {operations.XLA_FLAG}".strip()
                )
            failed |= bool(subprocess.run(command, env=os.environ | more, check=False).returncode)
        if arguments.save:
            arguments.save.write_text(path.read_text())
        print(report.tables(report.read([path])))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
