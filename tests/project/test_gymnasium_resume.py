"""The Gymnasium example that is killed, and resumes with its agent."""

import signal
import subprocess
import sys
import time

import pytest

from tests.support import ROOT


def command(directory):
    example = ROOT / "examples/gymnasium_resume.py"
    return [sys.executable, example, directory, "--steps=2500", "--save-every=5"]


def finish(directory):
    result = subprocess.run(command(directory), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def newest_step(directory):
    return max((int(x.name) for x in directory.glob("*") if x.name.isdigit()), default=0)


@pytest.mark.full
def test_a_killed_run_ends_with_the_same_agent(tmp_path):
    pytest.importorskip("gymnasium")
    pytest.importorskip("optax")
    killed = tmp_path / "killed"
    deadline = time.monotonic() + 600
    with subprocess.Popen(command(killed)) as run:
        try:
            while newest_step(killed) < 700:  # It has been sampling since step 500.
                assert run.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
        finally:
            run.send_signal(signal.SIGKILL)
    assert run.returncode == -signal.SIGKILL
    assert newest_step(killed) < 2500

    resumed, *result = finish(killed)
    assert resumed.startswith("Resumed after episode")
    assert result == finish(tmp_path / "undisturbed")
