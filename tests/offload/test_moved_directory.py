"""A `Disk` directory that is moved during a run gives the right rows, or else an error."""

import shutil

import pytest

import jaxbuf
from jaxbuf.__main__ import main
from tests.offload.test_writable import pair, seen, write
from tests.support.disk_rig import ROWS, SCRATCH, SHARE, Run, assert_same, make

HERE, THERE = SCRATCH / "moving", SCRATCH / "moved"
RAW = make(jaxbuf.Disk(HERE, device_steps=SHARE))
MIXED = make(jaxbuf.Disk(HERE, device_steps=SHARE, compress="name", writable=["obs", "half"]))


@pytest.fixture(autouse=True)
def directories():
    yield
    HERE.unlink()
    shutil.rmtree(THERE)


def copy(run):
    run.chunks()
    shutil.copytree(HERE, THERE)


def switch(run):
    """What `mv` to another disk does after its copy, and the link that the user then leaves."""
    run.chunks()
    shutil.rmtree(HERE)
    HERE.symlink_to(THERE)


@pytest.mark.parametrize("sampled", [True, False], ids=["mapped", "unmapped"])
def test_the_run_goes_on_in_the_new_place(sampled, path, tmp_path):
    run = Run(RAW).advance(2 * ROWS)
    if sampled:
        run.check()
    copy(run), switch(run)
    run.save(tmp_path / "saved").restore().check().close()
    run.advance(ROWS // 2).check().advance(2 * ROWS).check()
    assert main(["clean", str(HERE)]) == 0  # The copy of the folder has lost its lock.
    assert len(run.chunks()) > 10
    run.close()
    assert not list(THERE.iterdir())


@pytest.mark.quick_cases("native")
def test_updates_reach_the_rows_that_are_read(path, tmp_path):
    ours, theirs = (write(x, 1) for x in pair(MIXED))
    copy(ours)
    write(ours, 2), write(theirs, 2)  # The copy is now out of date.
    switch(ours)
    for seed in (3, 4):
        assert_same(*(seen(write(x, seed, 100)) for x in (ours, theirs)))
    restored = ours.save(tmp_path / "saved").restore()
    assert_same(seen(restored), seen(theirs))
    assert_same(*(seen(write(x.advance(2 * ROWS), 5)) for x in (ours, theirs)))
    ours.close(), restored.close()


def test_a_copy_that_is_out_of_date_is_neither_read_nor_saved(tmp_path):
    run = Run(RAW).advance(2 * ROWS).check()
    copy(run)
    switch(run.advance(ROWS // 2))
    run.check().save(tmp_path / "saved").restore().check().close()
    run.close()


def test_an_out_of_date_copy_of_a_file_that_was_never_read_is_an_error(tmp_path):
    run = Run(RAW).advance(2 * ROWS)
    copy(run)
    old = {x.name: x.read_bytes() for x in run.chunks()}
    switch(run.advance(ROWS // 2))
    # Whichever names the new chunks have got, each now leads to a whole file with other rows.
    for chunk in run.store.chunks.values():
        for file in (x.file.path for x in chunk.bodies if hasattr(x, "file")):
            file.write_bytes(old.get(file.name, next(iter(old.values()))))
    with pytest.raises(OSError, match=r"chunk-.*out of date"):
        run.save(tmp_path / "saved")
    with pytest.raises(Exception, match=r"chunk-.*out of date"):
        run.copy().draw()
    run.close()
