"""The native library is built once, is rebuilt if it is damaged, and can be done without."""

import pathlib
import subprocess
import sys
import tempfile
import zlib

import pytest

from jaxbuf._offload.native import build, library
from tests.support.disk_rig import DEVICE, ROWS, Run, start
from tests.support.native import needs_library

pytestmark = needs_library
PROGRAM = """
import logging, sys, zlib
sys.modules["jax.experimental.buffer_callback"] = None
logging.basicConfig(stream=sys.stdout, format="%(message)s")
from tests.support.disk_rig import ROWS, Run
from jaxbuf._offload.native import library
print(zlib.crc32(Run().advance(ROWS + 9).draw()["obs"].tobytes()), bool(library.get()))
"""


def launch(monkeypatch, **environment):
    monkeypatch.delenv("JAXBUF_NATIVE", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    return start("-c", PROGRAM, stderr=subprocess.PIPE)


def expected_checksum():
    return zlib.crc32(Run(DEVICE).advance(ROWS + 9).draw()["obs"].tobytes())


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty cache. Its compiler only copies the library that this process has built."""
    script = tmp_path / "copy.py"
    script.write_text(
        f"import shutil, sys; shutil.copy({library.get().slow._name!r}, sys.argv[-1])"
    )
    monkeypatch.setenv("CC", f"{sys.executable} -S {script}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "jaxbuf"


@pytest.mark.full
def test_two_processes_build_at_once(monkeypatch, tmp_path):
    processes = [launch(monkeypatch, XDG_CACHE_HOME=tmp_path) for _ in range(2)]
    assert [x.communicate()[0] for x in processes] == [f"{expected_checksum()} True\n"] * 2
    assert len(list((tmp_path / "jaxbuf").iterdir())) == 1


def test_the_first_to_finish_wins_and_its_file_is_never_replaced(cache, monkeypatch):
    winners, compile_it = [], build._build

    def slower_than_another(*arguments):
        monkeypatch.setattr(build, "_build", compile_it)
        winners.append(pathlib.Path(build.load()._name).stat().st_ino)
        return compile_it(*arguments)

    monkeypatch.setattr(build, "_build", slower_than_another)
    assert [pathlib.Path(build.load()._name).stat().st_ino] == winners
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: x[:8192] + bytes(4096) + x[12288:], lambda x: b"", None],
    ids=["cut_short", "zeroed_page", "empty", "missing"],
)
def test_a_damaged_library_is_built_again_once(damage, cache):
    damaged = pathlib.Path(build.load()._name)
    whole = damaged.read_bytes()
    damaged.unlink()
    if damage:
        damaged.write_bytes(damage(whole))
    (rebuilt,) = {build.load()._name for _ in range(2)}
    assert pathlib.Path(rebuilt).read_bytes() == whole and len(list(cache.iterdir())) == 2


def test_without_a_cache_that_can_be_written_it_is_built_in_a_temporary_folder(
    cache, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", __file__)
    monkeypatch.setattr(tempfile, "tempdir", str(cache))
    cache.mkdir()
    loaded = build.load()
    assert loaded.jaxbuf_handler and loaded._name.startswith(str(cache))
    assert not list(cache.iterdir())


def test_without_a_compiler_the_bits_are_the_same_and_one_line_says_why(monkeypatch, tmp_path):
    output, _ = launch(monkeypatch, XDG_CACHE_HOME=tmp_path, CC="no-such-cc").communicate()
    line, result = output.splitlines()
    assert "slower" in line and "'no-such-cc' did not run" in line
    assert result == f"{expected_checksum()} False"


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("cc -fno-such-option", "failed to build it: .*error"),
        ("true", "No such file"),
        ("'cc", "CC"),
    ],
)
def test_a_failed_build_is_logged_or_if_required_raised(
    compiler, cause, cache, monkeypatch, caplog
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("JAXBUF_NATIVE", "1")
    with pytest.raises(OSError, match=f"requires the native library.*{cause}"):
        library._load.__wrapped__()
    monkeypatch.delenv("JAXBUF_NATIVE")
    assert library._load.__wrapped__() is None
    assert [x.count("\n") for x in caplog.messages] == [0]
