"""`Disk` says what to expect of a filesystem that is no local disk, and leaves nothing there."""

import contextlib
import errno
import fcntl
import os
import pathlib
import resource
import sys
import tempfile
import warnings

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf._files import system
from jaxbuf._offload.host import registry, run_folder
from tests.support.disk_rig import EXAMPLE, ROWS, SHARE, WORK, Run, make

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
_list_folder = os.listdir


@pytest.mark.skipif(system.filesystem_of("/dev/shm") != "tmpfs", reason="needs a tmpfs")
def test_a_real_tmpfs_gets_one_warning():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        buffer = make(jaxbuf.Disk(directory, device_steps=SHARE))
        with pytest.warns(
            UserWarning, match="tmpfs, so its chunks take the host's memory"
        ) as caught:
            for _ in range(2):
                buffer.close(buffer.init(EXAMPLE))
        assert len(caught) == 1


@pytest.mark.parametrize(
    ("kind", "warns"),
    [
        *(("nfs4", True), ("lustre", True), ("fuse.drive", True), ("fuse", True)),
        *(("ext4", False), ("overlay", False), ("fuseblk", False)),
    ],
)
def test_a_remote_filesystem_gets_one_warning(kind, warns, tmp_path, monkeypatch):
    (mounted := tmp_path / "my drive").mkdir()
    (tmp_path / "link").symlink_to(mounted)
    place = str(mounted).replace(" ", "\\040")
    mounts = [
        "a / nfs rw",
        "e /odd\u2028name nfs rw",
        f"b {place} tmpfs rw",
        f"c {place} {kind} rw",
        f"d {place}2 nfs rw",
    ]
    (tmp_path / "mounts").write_text("".join(f"{line} 0 0\n" for line in mounts), "utf-8")
    monkeypatch.setattr(system, "_MOUNTS", tmp_path / "mounts")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            run_folder.prepare(tmp_path / "link/replay")
    assert [f"of type {kind}, so a batch" in str(x.message) for x in caught] == [True] * warns


def files_in_use():
    """The files that this process has open or mapped."""
    found = {line.split()[-1] for line in pathlib.Path("/proc/self/maps").read_text().splitlines()}
    for number in _list_folder("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{number}"))
    return found


@pytest.fixture
def like_nfs(monkeypatch):
    """A file that is deleted while it is in use stays under a hidden name, until it is not."""
    hidden, unlink = [], os.unlink

    def hiding(path, **options):
        if os.path.realpath(path) not in files_in_use():
            return unlink(path, **options)
        hidden.append(os.path.realpath(pathlib.Path(path).with_name(f".nfs{len(hidden)}")))
        return os.rename(path, hidden[-1])

    def after_tidying(function):
        def call(*arguments, **options):
            for path in set(hidden) - files_in_use():
                with contextlib.suppress(FileNotFoundError):
                    unlink(path)
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(os, "unlink", hiding)
    for name in ("listdir", "scandir", "rmdir"):
        monkeypatch.setattr(os, name, after_tidying(getattr(os, name)))
    return hidden


@pytest.mark.parametrize("options", [{}, {"compress": "obs", "writable": "half"}], ids=len)
@pytest.mark.quick_cases("native-2", "portable-0")
def test_no_folder_is_left_where_files_in_use_cannot_be_deleted(options, like_nfs, path):
    run = Run(make(jaxbuf.Disk(WORK, device_steps=SHARE, **options))).advance(ROWS).check()
    run.advance(ROWS).check().close()
    assert like_nfs and not list(WORK.iterdir())


def test_on_macos_a_save_flushes_the_drive_after_its_last_file(tmp_path, monkeypatch):
    flushes, control = [], fcntl.fcntl

    def on_macos(descriptor, command, *others):
        if command != 51:
            return control(descriptor, command, *others)
        flushes.append(len(list(tmp_path.rglob("jaxbuf.json"))))
        if len(flushes) == 2:  # As on a network share.
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
        return 0

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", on_macos)
    Run().advance(ROWS).save(tmp_path / "saved")
    assert flushes == [1, 1]  # Before the checkpoint gets its name, and after.


@contextlib.contextmanager
def few_descriptors(spare):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.filterwarnings("ignore:Cannot write the chunk")
def test_too_many_lanes_for_the_descriptors_name_ulimit(tmp_path):
    buffer = jaxbuf.Buffer(64, storage=jaxbuf.Disk(WORK, device_steps=8))
    empty = buffer.init(np.int32(0))
    steps = np.zeros((max(map(int, os.listdir("/proc/self/fd"))) + 30, 64), np.int32)
    fill = jax.jit(jax.vmap(lambda x: buffer.extend(empty, x)))
    state = fill(steps)
    jaxbuf.save(tmp_path / "saved", buffer, state)
    buffer.close(state)
    with few_descriptors(10):
        with pytest.raises(OSError, match="ulimit -n"):
            jaxbuf.restore(tmp_path / "saved", buffer)
        with pytest.raises(Exception, match="ulimit -n"):
            jax.block_until_ready(fill(steps))
    registry.close(registry.names())
