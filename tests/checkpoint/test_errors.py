"""A checkpoint that is damaged or does not fit is refused, by `restore` and by the command."""

import json
import os
import re
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxbuf
from jaxbuf import _display
from jaxbuf.__main__ import main
from jaxbuf._files import npy
from tests.support.disk_rig import (
    CAPACITY,
    DEVICE,
    DISK,
    EXAMPLE,
    HOST,
    ROWS,
    WORK,
    Run,
    files_in,
    flip,
    make,
    output_of,
)  # fmt: skip


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Run().advance(ROWS + 5).save(tmp_path_factory.mktemp("original") / "saved").path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"capacity": 2 * CAPACITY}, "capacity is 512 in the checkpoint, but 1024 here"),
        ({"streams": 2}, "streams is 4 in the checkpoint, but 2 here"),
        ({"view": jaxbuf.Slices(2)}, "view is Steps in the checkpoint, but Slices here"),
        ({"view": jaxbuf.Steps(stack={"obs": 2})}, "view stack"),
        ({"sampler": jaxbuf.Prioritized()}, "sampler is Uniform .* but Prioritized here"),
        ({"sampler": jaxbuf.Uniform(over="episodes")}, "sampler over is items .* but episodes"),
    ],
)
def test_another_buffer(original, changes, message):
    with pytest.raises(ValueError, match=message):
        jaxbuf.restore(original, make(jaxbuf.Device(), **changes), EXAMPLE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros((3, 100), np.uint8)}, r"'obs' is uint8\[300\] .* uint8\[3, 100\]"),
        ({"half": np.float16(0)}, r"'half' is bfloat16\[\] in the checkpoint, but float16\[\]"),
        ({"more": 0.0}, "'more' is absent in the checkpoint"),
        ({"name": None}, "'name' is .* but absent in the example"),
    ],
)
def test_another_step(original, changes, message):
    with pytest.raises(ValueError, match=message):
        jaxbuf.restore(original, DISK, EXAMPLE | changes)


def test_a_newer_format(path):
    (path / "jaxbuf.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade jaxbuf"):
        jaxbuf.restore(path, DISK, EXAMPLE)


def test_misuse(original, tmp_path):
    state = DEVICE.init(EXAMPLE)
    with pytest.raises(FileExistsError, match="overwrites nothing"):
        jaxbuf.save(original, DEVICE, state)
    with pytest.raises(ValueError, match="belongs to another buffer"):
        jaxbuf.save(tmp_path / "new", DISK, state)
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(lambda state: jaxbuf.save(tmp_path / "new", DEVICE, state))(state)
    with pytest.raises(TypeError, match="not a state"):
        jaxbuf.restore(original, DEVICE, state)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        jaxbuf.restore(tmp_path / "new", DEVICE, EXAMPLE)
    with pytest.raises(FileNotFoundError, match=re.escape(f"Did you mean {original}?")):
        jaxbuf.restore(original.parent, DEVICE, EXAMPLE)


DAMAGE = {
    "missing": os.unlink,
    "cut": lambda file: os.truncate(file, file.stat().st_size - 1),
    "emptied": lambda file: os.truncate(file, 0),
    "first_bytes": lambda file: flip(file, 8),
    "middle_byte": lambda file: flip(file, file.stat().st_size // 2),
    "last_byte": flip,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.quick_cases("middle_byte", "missing", "cut")
def test_damage_to_any_file_is_named(path, damage, capsys):
    runs = set(os.listdir(WORK))
    files = [x for x in files_in(path) if x.suffix in (".npy", ".json")]
    assert len(files) > 15
    for file in files:
        whole = file.read_bytes()
        DAMAGE[damage](file)
        for buffer in (DEVICE, HOST, DISK):
            with pytest.raises((ValueError, FileNotFoundError), match=re.escape(file.name)):
                jaxbuf.restore(path, buffer, EXAMPLE)
        assert main(["verify", str(path)]) == 1
        assert file.name in capsys.readouterr().err
        file.write_bytes(whole)
    assert main(["verify", str(path)]) == 0
    assert set(os.listdir(WORK)) == runs  # A restore that fails leaves nothing behind.


def test_the_checksum_notices_changes_that_cancel_in_a_sum():
    body = np.random.default_rng(0).integers(0, 256, 2 * 4096 + 9, np.uint8)
    right = npy.checksum(b"head", body)
    assert npy.checksum(b"Head", body) != right
    assert npy.checksum(b"head", np.r_[body[8:16], body[:8], body[16:]]) != right
    body[[7, 15]] ^= 128
    assert npy.checksum(b"head", body) != right


def test_inspect_needs_no_steps(path):
    for file in path.glob("*/*.npy"):
        file.unlink()
    output = output_of("-m", "jaxbuf", "inspect", path)
    for fact in ("format 3", "capacity: 512", "Disk(device_steps=128", "size: 512 rows"):
        assert fact in output
    assert re.search(r"obs +\[300\] +uint8", output) and "bfloat16" in output


def test_verify_goes_through_a_managers_steps(tmp_path, capsys):
    state = Run().advance(ROWS).state
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (8, 9, 10):
            manager.save(step, args=ocp.args.Composite(replay=jaxbuf.SaveArgs(DISK, state)))
    shutil.copytree(tmp_path / "10", tmp_path / "11.orbax-checkpoint-tmp")
    (tmp_path / "9/replay/jaxbuf.json").unlink()
    assert main(["verify", str(tmp_path)]) == 1
    assert capsys.readouterr().out.splitlines() == [
        f"{tmp_path}/8/replay: ok",
        f"{tmp_path}/9/replay: 1 bad file(s)",
        f"{tmp_path}/10/replay: ok",
    ]
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*/10/replay\?"):
        jaxbuf.restore(tmp_path, DISK, EXAMPLE)


def test_verify_finds_checkpoints_at_both_depths_under_any_name(original, tmp_path, capsys):
    run = tmp_path / "run[lr=1]"
    for name in ("1/replay", "final"):
        shutil.copytree(original, run / name)
    (run / "notes.txt").touch()
    (run / "1/replay/shard-00000/flags.npy").unlink()
    assert main(["verify", str(run)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines == [f"{run}/1/replay: 1 bad file(s)", f"{run}/final: ok"]


def test_only_long_work_shows_progress(original, capsys, monkeypatch):
    for quiet, shown in ((3600, False), (0, True)):
        monkeypatch.setattr(_display, "_QUIET_SECONDS", quiet)
        assert main(["verify", str(original)]) == 0
        assert bool(re.search(r"Verifying: .*\b(\d+)/\1 ", capsys.readouterr().err)) == shown
