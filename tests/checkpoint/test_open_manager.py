"""`jaxbuf.open` of a manager's folder, and of its steps."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxbuf

BUFFER = jaxbuf.Buffer(64)


def holding(rows):
    state = BUFFER.init({"t": np.zeros(4, np.int32)})
    for _ in range(rows):
        state = BUFFER.add(state, {"t": np.zeros(4, np.int32)})
    return jaxbuf.SaveArgs(BUFFER, state)


def save(folder, step, prefix=None, **items):
    options = ocp.CheckpointManagerOptions(step_prefix=prefix)
    with ocp.CheckpointManager(folder, options=options) as manager:
        manager.save(step, args=ocp.args.Composite(agent=ocp.args.JsonSave({}), **items))


def rows_in(path):
    buffer, state = jaxbuf.open(path)
    return buffer.size(state)


@pytest.mark.parametrize("prefix", [None, "run_2"])
def test_the_folder_means_the_newest_finished_step(prefix, tmp_path):
    def step(name):
        return tmp_path / (f"{prefix}_{name}" if prefix else name)

    save(tmp_path, 9, prefix, replay=holding(1))
    save(tmp_path, 10, prefix, replay=holding(2))
    shutil.copytree(step("9"), step("11.orbax-checkpoint-tmp"))
    shutil.copytree(step("9"), step("12"))  # An object store's killed save has its final name.
    (step("12") / "_CHECKPOINT_METADATA").write_text("{}")
    (step("12") / "commit_success.txt").unlink(missing_ok=True)
    assert rows_in(tmp_path) == 2
    assert rows_in(step("9")) == 1
    with pytest.raises(FileNotFoundError, match="unfinished"):
        jaxbuf.open(step("12"))
    (step("10") / "replay/jaxbuf.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"10/replay .*jaxbuf\.json is missing"):
        jaxbuf.open(tmp_path)


def test_the_v1_api_and_a_single_item(tmp_path):
    with ocp.v1.training.Checkpointer(tmp_path / "v1") as checkpointer:
        checkpointer.save_checkpointables(1, {"replay": holding(1)})
    with ocp.CheckpointManager(tmp_path / "single") as manager:
        manager.save(1, args=holding(2))
    assert rows_in(tmp_path / "v1") == rows_in(tmp_path / "v1/1") == 1
    assert rows_in(tmp_path / "single") == rows_in(tmp_path / "single/1") == 2


def test_it_never_guesses(tmp_path):
    save(tmp_path, 1, replay_0=holding(1), replay_1=holding(2))
    for path in (tmp_path, tmp_path / "1"):
        with pytest.raises(ValueError, match=r"several buffers: .*1/replay_0, .*1/replay_1\."):
            jaxbuf.open(path)
    save(tmp_path, 2)
    with pytest.raises(FileNotFoundError, match=r"/2 holds no jaxbuf.*has one is .*/1:"):
        jaxbuf.open(tmp_path)
    save(tmp_path, 3, "best", replay=holding(1))
    with pytest.raises(ValueError, match=r"several managers.*/2, .*/best_3\."):
        jaxbuf.open(tmp_path)
    jaxbuf.save(tmp_path / "seeds/seed_0", BUFFER, holding(1).state)
    with pytest.raises(FileNotFoundError, match="Did you mean"):
        jaxbuf.open(tmp_path / "seeds")
