"""Each fault ends in an error that names its cause, or in the right steps."""

import os
import re
import shutil
import subprocess
import time

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf.__main__ import main
from jaxbuf._offload import plan
from jaxbuf._offload.host.raw import RawGroup
from tests.support import ROOT
from tests.support.disk_rig import DISK, HOST, ROWS, SHARE, WORK, Run, flip, make, output_of, start

both = pytest.mark.parametrize("buffer", [HOST, DISK], ids=["host", "disk"])
DAMAGE = {
    "missing": os.unlink,
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "header is damaged": lambda path: flip(path, 20),
}


def branch(run):
    return run.copy(state=jax.tree.map(lambda x: x.copy(), run.state))


def test_a_full_disk_and_a_folder_that_cannot_be_written():
    output_of("-m", "tests.support.disk_scenarios", "failing_disk")


@pytest.mark.parametrize("kills", [1, pytest.param(10, marks=pytest.mark.full)])
def test_a_killed_run_restores(kills, tmp_path):
    output = output_of(ROOT / "benchmarks/kill.py", kills, "--directory", tmp_path)
    assert f"{kills} of {kills} kills restored whole" in output


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_chunk_is_neither_sampled_nor_saved(cause, path, tmp_path):
    run = Run().advance(ROWS)
    DAMAGE[cause](chunk := run.chunks()[3])
    message = f"{re.escape(str(chunk))}.*{cause}"
    with pytest.raises(OSError, match=message):
        run.save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists() and not list(tmp_path.rglob("*.npy"))
    with pytest.raises(Exception, match=message):
        branch(run).draw()
    run.close()
    assert not chunk.parent.exists()


@pytest.mark.filterwarnings("ignore:Cannot write the chunk")
def test_a_deleted_working_directory_ends_in_an_error():
    run = Run().advance(ROWS)
    run.chunks()
    shutil.rmtree(run.folder)
    spare = branch(run)
    with pytest.raises(Exception, match=r"Cannot write the chunk .*No such file.*backlog"):
        run.advance(ROWS)
    spare.close()


@pytest.mark.filterwarnings("ignore:Cannot write the chunk")
def test_a_replay_buffer_that_recovers_frees_the_lost_state(tmp_path, monkeypatch):
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(512, storage=jaxbuf.Disk(tmp_path, device_steps=64)))
    replay.extend(np.arange(300))
    snapshot, (lost,) = replay.get_state(), tmp_path.iterdir()
    with monkeypatch.context() as patch, pytest.raises(Exception, match="backlog"):
        patch.setattr(RawGroup, "seal", lambda *_: open(tmp_path / "no/room", "wb"))  # noqa: SIM115
        for _ in range(3):
            replay.extend(np.arange(300))
            len(replay)
    replay.set_state(snapshot)
    assert len(replay) == 300 and not lost.exists()
    replay.close()


@pytest.mark.filterwarnings("ignore:Cannot write the chunk")
def test_a_disk_that_recovers_works_off_a_backlog_of_any_length(monkeypatch):
    run = Run(make(jaxbuf.Disk(WORK, device_steps=256), capacity=992)).with_store()
    run.advance(64, stride=56).chunks()
    write = RawGroup.seal
    monkeypatch.setattr(RawGroup, "seal", lambda *_: open(WORK / "no/room", "wb"))  # noqa: SIM115
    run.advance(112, stride=56).chunks()  # Two hand-overs of 7 chunks.
    assert len(run.store.writer.waiting) > plan.BACKLOG + 2
    monkeypatch.setattr(RawGroup, "seal", lambda *x: time.sleep(0.02) or write(*x))
    run.advance(56, stride=56).check().close()


@both
def test_a_superseded_state_gives_its_own_steps_or_raises(buffer, path, tmp_path):
    run = Run(buffer).advance(60)
    old = branch(run)
    run.advance(40)
    old.check().save(tmp_path / "early").restore().check()
    with pytest.raises(Exception, match="superseded"):
        branch(old).advance(8)
    for lap in range(3):  # The later laps reuse the index's cells.
        run.advance(ROWS).check()
        with pytest.raises(Exception, match="superseded"):
            branch(old).draw()
        with pytest.raises(RuntimeError, match="superseded"):
            old.save(tmp_path / str(lap))


@both
def test_of_two_futures_only_the_first_offloads(buffer):
    first = Run(buffer).advance(61)
    second = branch(first)
    first.advance(ROWS // 4)
    second.advance(3).check()  # It still fits on the device.
    with pytest.raises(Exception, match=r"superseded.*jaxbuf\.save"):
        second.advance(1)
    first.check().advance(ROWS).check()


@both
def test_a_state_from_before_clear_never_gives_later_steps(buffer):
    run = Run(buffer).advance(ROWS)
    old = branch(run)
    run.copy(state=buffer.clear(run.state), tag=1).advance(ROWS)
    with pytest.raises(Exception, match="superseded"):
        old.draw()


def test_two_runs_of_one_process_share_a_directory():
    runs = [Run(tag=tag) for tag in range(2)]
    for run in runs * 3:
        run.advance(ROWS - 1).check()
    runs[0].close()
    runs[1].check().close()


def test_two_processes_share_a_directory_and_clean_takes_only_the_dead(capsys, tmp_path):
    ours = Run().advance(ROWS)
    with start(
        "-m", "tests.support.disk_scenarios", "neighbour", WORK, stdin=subprocess.PIPE
    ) as neighbour:
        try:
            theirs = neighbour.stdout.readline().strip()
            ours.advance(ROWS).check()
            assert main(["clean", "--force", str(WORK)]) == 0
            print(file=neighbour.stdin, flush=True)
            assert neighbour.stdout.readline().strip() == theirs != str(ours.folder)
        finally:
            neighbour.kill()

    size = sum(x.stat().st_size for x in os.scandir(theirs) if x.name.startswith("chunk"))
    size = f"{size / 1e3:.1f} kB"
    with pytest.warns(UserWarning, match=f"{size} of leftover chunks from 1 run.*jaxbuf clean"):
        Run().close()
    assert main(["clean", str(WORK)]) == 0
    assert f"Removed {size}" in capsys.readouterr().out
    assert not os.path.exists(theirs)
    ours.check().close()


def test_clean_keeps_what_is_not_surely_a_dead_runs(tmp_path, capsys):
    run = Run().advance(ROWS)
    run.chunks()
    foreign = shutil.copytree(run.folder, tmp_path / run.folder.name)
    unrelated = shutil.copytree(run.folder, tmp_path / "backup")
    (foreign / "owner.json").write_text('{"host": "another host", "pid": 1, "locked": true}')
    (foreign / "notes.txt").write_text("mine")
    np.save(tmp_path / "chunk-00000001.npy", 0)
    everything = sorted(tmp_path.rglob("*"))

    with pytest.warns(UserWarning, match="may have ended.*clean --force"):
        Run(make(jaxbuf.Disk(tmp_path, device_steps=SHARE))).close()
    assert main(["clean", str(tmp_path)]) == 0
    assert "--force" in capsys.readouterr().out
    assert sorted(tmp_path.rglob("*")) == everything

    assert main(["clean", "--force", str(tmp_path)]) == 0
    assert os.listdir(foreign) == ["notes.txt"]
    assert len(os.listdir(unrelated)) == len(os.listdir(run.folder))
    assert (tmp_path / "chunk-00000001.npy").exists()
    assert main(["clean", str(tmp_path / "absent")]) == 1
    shutil.rmtree(foreign)
