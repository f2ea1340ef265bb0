"""Checkpoints hold the state of their moment, whatever happens to the run and its directory."""

import errno
import gc
import os
import shutil
import threading
import tracemalloc

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxbuf
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.snapshot import Snapshot
from jaxbuf._files import npy
from jaxbuf._offload.host.raw import RawGroup
from tests.support.disk_rig import (
    CAPACITY,
    DEVICE,
    DISK,
    EXAMPLE,
    HOST,
    ROW_BYTES,
    ROWS,
    SCRATCH,
    SHARE,
    WORK,
    Run,
    assert_same,
    files_in,
    make,
)  # fmt: skip

BUFFERS = {"device": DEVICE, "host": HOST, "disk": DISK}
every_storage = pytest.mark.parametrize("buffer", BUFFERS.values(), ids=BUFFERS)
UNEVEN = [3 * ROWS + 5, ROWS, 50, 3]


@every_storage
@pytest.mark.quick_cases("disk")
def test_the_run_continues_bit_for_bit_after_the_ring_has_lapped(buffer, tmp_path):
    run = Run(buffer).advance(UNEVEN)
    saved = run.save(tmp_path / "saved")
    expected = [run.advance(count).draw(count) for count in (0, 7, ROWS)]
    run.advance(2 * ROWS).close()
    for _ in range(2):  # A restored run does not change its checkpoint either.
        run = saved.restore().check()
        assert_same([run.advance(count).draw(count) for count in (0, 7, ROWS)], expected)
        run.close()


@every_storage
@pytest.mark.parametrize("count", [0, 1, 32, 33])
def test_a_buffer_that_has_moved_little_or_nothing(buffer, count, tmp_path):
    run = Run(buffer).advance(count).save(tmp_path / "saved").restore()
    run.advance(1).check().advance(ROWS).check().close()


@every_storage
def test_a_cleared_buffer(buffer, tmp_path):
    run = Run(buffer).advance(ROWS + 2)
    run = run.copy(state=buffer.clear(run.state), taken=run.taken * 0, tag=1)
    run.advance([0, 3, 45, 33]).save(tmp_path / "saved").restore().check().advance(ROWS).check()


def test_it_outlives_the_working_directory_and_a_move(tmp_path):
    run = Run().advance(UNEVEN)
    saved = run.save(tmp_path / "saved")
    shutil.rmtree(run.folder)
    run = saved.restore(path=shutil.move(saved.path, tmp_path / "moved"))
    shutil.rmtree(tmp_path / "moved")
    run.check().advance(9).check().close()


ELSEWHERE = BUFFERS | {
    "directory": make(jaxbuf.Disk(SCRATCH / "other", device_steps=SHARE + 32)),
    "less": make(jaxbuf.Disk(WORK, device_steps=1)),
    "resident": make(jaxbuf.Disk(WORK, device_steps=SHARE, resident=["name"])),
    "more": make(jaxbuf.Host(device_steps=3 * SHARE, resident=["obs"])),
    "everything": make(jaxbuf.Disk(WORK, device_steps=CAPACITY)),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.full] if x in ("more", "everything") else [])
        for x in ELSEWHERE
    ],
)
@pytest.mark.quick_cases("less", "host", "device")
def test_restoring_elsewhere_and_back(name, tmp_path):
    run = Run().advance(UNEVEN)
    there = run.save(tmp_path / "out").restore(ELSEWHERE[name]).check()
    assert_same(there.advance(41).draw(), run.advance(41).draw())
    back = there.save(tmp_path / "back").restore(DISK).check()
    assert_same(back.advance(41).draw(), run.advance(41).draw())


def test_many_cycles_of_save_and_restore_stay_right_and_bounded(tmp_path):
    run, rng = Run().advance(ROWS), np.random.default_rng(0)
    for cycle in range(15):
        saved = run.advance(rng.integers(0, [40, 12, 6, 2])).save(tmp_path / str(cycle))
        run.close()
        run = saved.restore(HOST if cycle == 9 else DISK).check()
        if run.buffer is DISK:
            assert sum(x.stat().st_size for x in run.chunks()) < 1.5 * CAPACITY * ROW_BYTES


def inodes(folder):
    return {x.stat().st_ino: x.stat().st_size for x in files_in(folder)}


def test_saves_are_incremental_also_after_a_restore(tmp_path):
    run = Run().advance(2 * ROWS).save(tmp_path / "first").restore()
    run.advance(8).save(tmp_path / "second")
    first, second = inodes(tmp_path / "first"), inodes(tmp_path / "second")
    new = sum(size for inode, size in second.items() if inode not in first)
    assert new < 0.4 * sum(second.values())  # A quarter is on the device, and a sixteenth is new.


def test_chunks_are_copied_where_links_are_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    run = Run().advance(UNEVEN)
    saved = run.save(tmp_path / "saved")
    run.close()
    run = saved.restore().check()
    assert {x.stat().st_nlink for x in files_in(tmp_path) + run.chunks()} == {1}


def test_a_manager_keeps_the_latest_and_each_is_whole(tmp_path):
    run, moments = Run().advance(ROWS), {}
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in range(4):
            replay, params = jaxbuf.SaveArgs(DISK, run.state), ocp.args.JsonSave({"step": step})
            manager.save(step, args=ocp.args.Composite(replay=replay, params=params))
            moments[step] = run.copy()
            run.advance(50)
    run.check().close()
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert manager.all_steps() == [2, 3]
        for step in (2, 3):
            replay, params = jaxbuf.RestoreArgs(DISK, EXAMPLE), ocp.args.JsonRestore()
            restored = manager.restore(step, args=ocp.args.Composite(replay=replay, params=params))
            assert restored.params == {"step": step}
            moments[step].copy(state=restored.replay).check().close()


@every_storage
def test_an_asynchronous_save_holds_the_moment_of_its_call(buffer, tmp_path, monkeypatch):
    run, gate, write = Run(buffer).advance(UNEVEN), threading.Event(), Snapshot.write
    monkeypatch.setattr(Snapshot, "write", lambda *x: gate.wait(300) and write(*x))
    moment, folder = run.copy(), run.folder if buffer is DISK else None
    with ocp.CheckpointManager(tmp_path) as manager:
        try:
            manager.save(0, args=jaxbuf.SaveArgs(buffer, run.state))
            run.advance(2 * ROWS).check().close()
        finally:
            gate.set()
    moment.restore(path=tmp_path / "0/default").check()
    assert folder is None or not folder.exists()


def test_a_save_does_not_wait_for_chunks_that_came_after_it(tmp_path, monkeypatch):
    run, gate, write = Run().advance(ROWS), threading.Event(), RawGroup.seal
    run.chunks()
    moment, snapshot = run.copy(), Snapshot(DISK, run.state)
    monkeypatch.setattr(RawGroup, "seal", lambda *x: gate.wait(300) and write(*x))
    saving = threading.Thread(target=snapshot.write, args=[Directory(tmp_path)])
    try:
        run.advance(8)
        saving.start()
        saving.join(120)
        assert not saving.is_alive()
    finally:
        gate.set()
    moment.restore(path=tmp_path).check()


def test_a_save_that_never_runs_lets_its_chunks_go():
    run = Run().advance(ROWS)
    snapshot, held = Snapshot(DISK, run.state), set(run.chunks())
    assert held <= set(run.advance(2 * ROWS).chunks())
    del snapshot
    gc.collect()
    assert held.isdisjoint(run.advance(8).chunks())


def test_save_and_restore_hold_one_extra_device_share_and_no_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "FILE_BYTES", 1 << 18)  # As small a part as of a real share.
    example, share = np.zeros(8192, np.uint8), 8192 * 512
    buffer = jaxbuf.Buffer(4096, storage=jaxbuf.Disk(WORK, device_steps=512))
    state = buffer.extend(buffer.init(example), np.ones((4096, 8192), np.uint8))
    jax.block_until_ready(state)
    other = jaxbuf.Buffer(4096, storage=jaxbuf.Disk(WORK, device_steps=512 // 4))

    def peak(work):
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    path = tmp_path / "saved"
    assert peak(lambda: jaxbuf.save(path, buffer, state)) < share
    assert share < peak(lambda: buffer.close(jaxbuf.restore(path, buffer, example))) < 1.5 * share
    # Rewriting the chunks, which are seven shares, takes only the few that wait for the disk.
    assert peak(lambda: other.close(jaxbuf.restore(path, other, example))) < 2 * share
    buffer.close(state)


def test_a_device_state_is_a_plain_pytree_for_orbax(tmp_path):
    run = Run(DEVICE).advance(UNEVEN)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", run.state)
        moment = run.copy()
        run.advance(ROWS)
        checkpointer.wait_until_finished()
        moment.state = checkpointer.restore(tmp_path / "saved", DEVICE.init(EXAMPLE))
        moment.check().advance(5).check()

        # Its arrays have the same shapes, but its rows are in another order.
        other = make(jaxbuf.Device(), view=jaxbuf.Slices(2, cross_episodes=True)).init(EXAMPLE)
        with pytest.raises(ValueError, match="jaxbuf_layout"):
            checkpointer.restore(tmp_path / "saved", other)


def test_an_offloaded_state_saved_as_a_plain_pytree_names_the_fix(tmp_path):
    run = Run().advance(ROWS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", run.state)
        checkpointer.wait_until_finished()
        run.close()
        run.state = checkpointer.restore(tmp_path / "saved", DISK.init(EXAMPLE))
    with pytest.raises(Exception, match=r"jaxbuf\.save"):
        run.draw()
