"""The demo, run as a user runs it: it learns, and goes on after a stop to the same result."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxbuf.__main__ import main
from tests.support import ROOT

pytest.importorskip("gymnax")
pytest.importorskip("optax")
pytest.importorskip("tqdm")
if importlib.metadata.version("gymnax").startswith("0."):
    pytest.skip("the demo needs gymnax 1.1", allow_module_level=True)

TIMEOUT = 900


def start(folder, *arguments):
    folder.mkdir(exist_ok=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, ROOT / "examples" / "dqn_cartpole.py", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def saved(run):
    """The rounds that have a complete checkpoint."""
    return sorted(int(x.name) for x in run.glob("checkpoints/*") if x.name.isdigit())


def stop_at_next_checkpoint(process, run, signal_number, status):
    before, deadline = saved(run), time.monotonic() + TIMEOUT
    while saved(run) == before and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    process.send_signal(signal_number)
    return finish(process, status)


def outcome(run):
    """The last checkpoint's log, and the arrays of its agent and environments."""
    last = run / "checkpoints" / str(saved(run)[-1])
    with ocp.PyTreeCheckpointer() as checkpointer:
        tree = checkpointer.metadata(last / "run").item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        arrays = checkpointer.restore(last / "run", restore_args=as_numpy)
    return json.loads((last / "log" / "metadata").read_text()), arrays


def test_a_short_run_uses_the_disk_and_leaves_a_checkpoint(tmp_path):
    output = finish(start(tmp_path, "--rounds", "12"))
    assert "on the device" in output and " 0 on disk" not in output
    log, _ = outcome(tmp_path / "runs" / "cartpole")
    assert len(log["returns"]) == 12


@pytest.mark.full
@pytest.mark.optimized
def test_a_killed_run_goes_on_to_the_same_result(tmp_path):
    arguments = ("--prioritized", "--rounds", "12")
    whole, broken = (tmp_path / x / "runs" / "cartpole-prioritized" for x in ("whole", "broken"))
    output = finish(start(tmp_path / "whole", *arguments))
    assert "on the device" in output and " 0 on disk" not in output

    process = start(tmp_path / "broken", *arguments)
    stop_at_next_checkpoint(process, broken, signal.SIGKILL, -signal.SIGKILL)
    assert list(broken.glob("replay/*/chunk-*.npy"))
    assert "Resuming after round" in finish(start(tmp_path / "broken", *arguments))

    (log, arrays), (resumed_log, resumed_arrays) = outcome(whole), outcome(broken)
    assert len(log["returns"]) == 12 and resumed_log == log
    jax.tree.map(np.testing.assert_array_equal, resumed_arrays, arrays)
    assert (broken / "returns.png").read_bytes().startswith(b"\x89PNG")
    assert "already finished" in finish(start(tmp_path / "broken", *arguments))
    assert main(["clean", str(broken / "replay")]) == 0  # The killed run left its chunks.


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("--prioritized",)], ids=["uniform", "prioritized"])
@pytest.mark.optimized
def test_it_learns_across_a_ctrl_c(tmp_path, flags):
    run = tmp_path / "runs" / ("cartpole-prioritized" if flags else "cartpole")
    output = stop_at_next_checkpoint(start(tmp_path, *flags), run, signal.SIGINT, 130)
    assert "Stopped after round" in output and "Traceback" not in output
    assert not list(run.glob("replay/*"))
    assert "other settings" in finish(start(tmp_path, *flags, "--seed", "1"), 1)

    assert "Resuming after round" in finish(start(tmp_path, *flags))
    log, _ = outcome(run)
    assert log["result"] >= 400
