"""`examples/apex.py`, run as a user runs it, with a Ray instance of its own."""

import os
import re
import subprocess
import sys
import tempfile

import pytest

from tests.on_ray.cluster import OBJECT_STORE_BYTES, ROOT

pytestmark = pytest.mark.ray

STREAMS = 4
"""For each actor."""
ROLLOUT = 32 * STREAMS


def run_example(directory, *arguments):
    # The paths of Ray's sockets must be short, so this is not one of pytest's folders.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        settings = {
            "RAY_TMPDIR": folder,
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(OBJECT_STORE_BYTES),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": str(ROOT),
        }
        command = [sys.executable, ROOT / "examples/apex.py", "--directory", directory, *arguments]
        done = subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, timeout=900
        )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert [x for x in directory.rglob("*") if x.is_file()] == []
    return done.stdout


def numbers(pattern, output):
    """Returns each number that stands where `pattern` has a `#`."""
    found = re.findall(pattern.replace("#", r"([\d,]*\d)"), output)
    return [int(x.replace(",", "")) for x in found]


def test_a_killed_actor_comes_back_and_the_flushed_steps_are_in_the_buffer(tmp_path):
    output = run_example(tmp_path, "--actors=2", "--updates=100", "--capacity=800000")
    (killed_at,) = numbers("Killed actor 0 at update #", output)
    (after_restart,) = numbers("restarted actor 0, which then added # steps", output)
    first, second = numbers(r"epsilon [\d.]+: # steps", output)
    (items,) = numbers("# are in the buffer", output)
    assert killed_at >= 50
    assert first > after_restart > 0
    # Three writers have ended. Each may have added a rollout that it did not get to report, and
    # has left a step without a next observation in each of its streams.
    assert -3 * STREAMS <= items - (first + second) <= 3 * ROLLOUT


@pytest.mark.full
def test_it_learns(tmp_path):
    output = run_example(tmp_path)
    assert max(numbers("first 10 episodes: #", output)) < 100
    assert numbers("last 10: #", output)[-1] > 200
    assert numbers("which then added # steps", output)[0] > 1000
