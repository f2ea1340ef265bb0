"""An Orbax whose names have moved breaks jaxbuf's own saves, and nothing else."""

import subprocess
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxbuf
from jaxbuf import _checkpoint
from jaxbuf._checkpoint import orbax_failure
from tests.support import ROOT

BUFFER = jaxbuf.Buffer(64)
EXAMPLE = {"t": np.zeros(4, np.int32)}
ADVICE = r"installed orbax-checkpoint \(\d.*{}.*pip install orbax-checkpoint=="

PROGRAM = """
import importlib.machinery, sys
execute = importlib.machinery.SourceFileLoader.exec_module

def execute_and_move(loader, module):
    execute(loader, module)
    if module.__name__ == "orbax.checkpoint":
        del module.{name}

importlib.machinery.SourceFileLoader.exec_module = execute_and_move
import {first}
import jaxbuf, orbax.checkpoint as ocp, numpy as np, pytest
from jaxbuf import *
from orbax.checkpoint.experimental import v1

with ocp.CheckpointManager(sys.argv[1] + "/classic") as manager:
    manager.save(1, args=ocp.args.StandardSave(dict(w=np.ones(2))))
v1.save_checkpointables(sys.argv[1] + "/v1", dict(agent=dict(w=np.ones(2))))
with pytest.raises(ImportError, match="orbax-checkpoint.*{missing}.*pip install"):
    SaveArgs(ReplayBuffer(Buffer(8)))
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("first", "name"),
    [
        ("jaxbuf", "v1"),
        ("orbax.checkpoint", "v1.handlers.register_handler"),
        ("jaxbuf", "args.register_with_handler"),
    ],
)
def test_the_users_imports_and_saves_work(first, name, tmp_path):
    program = PROGRAM.format(first=first, name=name, missing=name.split(".")[-1])
    command = [sys.executable, "-c", program, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_saves_fail_and_restores_work(tmp_path, monkeypatch):
    state = BUFFER.add(BUFFER.init(EXAMPLE), EXAMPLE)
    jaxbuf.save(tmp_path / "old", BUFFER, state)
    monkeypatch.setattr(orbax_failure, "at_import", None)
    monkeypatch.delitem(sys.modules, "jaxbuf._checkpoint.orbax")
    monkeypatch.delattr(ocp, "AsyncCheckpointHandler")
    _checkpoint.register_with_orbax()  # As `import jaxbuf` does.

    replay = jaxbuf.ReplayBuffer(BUFFER)
    replay.restore(tmp_path / "old")
    assert len(replay) == BUFFER.size(jaxbuf.restore(tmp_path / "old", BUFFER)) == 1
    for call in (
        lambda: jaxbuf.save(tmp_path / "new", BUFFER, state),
        lambda: replay.save(tmp_path / "new"),
        lambda: jaxbuf.SaveArgs(replay),
        lambda: jaxbuf.RestoreArgs(replay),
    ):
        with pytest.raises(ImportError, match=ADVICE.format("AsyncCheckpointHandler")):
            call()
    assert [x.name for x in tmp_path.iterdir()] == ["old"]


def test_a_name_that_only_background_saves_need(tmp_path, monkeypatch):
    item = jaxbuf.SaveArgs(jaxbuf.ReplayBuffer(BUFFER))
    with ocp.CheckpointManager(tmp_path) as manager:
        monkeypatch.delattr(ocp, "future")
        with pytest.raises(ImportError, match=ADVICE.format("future")):
            manager.save(1, args=item)
