"""Compiles and links the native library for the systems that CI cannot run.

Its arguments are the command of Zig's C compiler, such as `python -m ziglang cc`.
"""

import subprocess
import sys
import tempfile

from jaxbuf._offload.native import build

with tempfile.TemporaryDirectory() as folder:
    builds = {}
    for target in ("aarch64-macos", "x86_64-macos", "aarch64-linux-gnu"):
        compiler = [*sys.argv[1:], "-target", target, "-Wall", "-Werror"]
        builds[target] = subprocess.Popen(
            [*compiler, *build.arguments(), "-o", f"{folder}/{target}"]
        )
    failed = [target for target, process in builds.items() if process.wait()]
print(f"Failed for {failed}." if failed else f"Compiled and linked for {list(builds)}.")
sys.exit(bool(failed))
