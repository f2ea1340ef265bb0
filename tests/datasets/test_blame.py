"""A dataset is called damaged when its own contents are at fault, and only then."""

import ast
import errno
import io
import zipfile

import numpy as np
import pytest

from jaxbuf.datasets import _npz, _vault, load_arrays, load_dreamer, load_minari
from tests.checkpoint.test_blame import raising
from tests.datasets import rows
from tests.datasets.test_datasets import arrival_rows, episode, write_chunks

ARRAYS = {
    "observations": np.asfortranarray(np.arange(8, dtype=np.float32).reshape(4, 2)),
    "actions": np.arange(4, dtype=np.int32),
    "rewards": np.ones(4, np.float32),
    "terminals": np.arange(4) == 3,
    "timeouts": np.zeros(4, bool),
}


@pytest.fixture
def npz(tmp_path):
    np.savez(tmp_path / "data.npz", **ARRAYS)
    return tmp_path / "data.npz"


def test_npz_files_are_read_without_ast(npz, tmp_path, monkeypatch):
    """On Python 3.11, `ast` fails in this way when another thread uses it too."""
    write_chunks(tmp_path, "a", arrival_rows([0]))
    with monkeypatch.context() as patch:
        patch.setattr(ast, "literal_eval", raising(SystemError("recursion depth mismatch")))
        flat = load_arrays(rows.STEPS, npz)
        chunks = load_dreamer(rows.STEPS, tmp_path)
    (found,) = rows.STEPS.iter_episodes(flat)
    np.testing.assert_array_equal(found.data["obs"], ARRAYS["observations"])
    assert rows.STEPS.size(chunks) == 3


def test_a_failed_read_of_a_zip_directory_is_no_damage(npz, monkeypatch):
    class Failing(io.FileIO):
        read = raising(OSError(errno.EIO, "Input/output error"))

    real = io.open
    monkeypatch.setattr(
        io, "open", lambda x, *more: Failing(x) if x == str(npz) else real(x, *more)
    )
    with pytest.raises(OSError, match=r"data\.npz") as raised:
        load_arrays(rows.STEPS, npz)
    assert raised.value.errno == errno.EIO


def test_damage_is_found_while_the_caller_handles_another_error(npz):
    npz.write_bytes(b"no archive" * 10)
    try:
        raise OSError(errno.EIO, "unrelated")
    except OSError:
        with pytest.raises(ValueError, match="is damaged"):
            load_arrays(rows.STEPS, npz)


def test_a_fault_of_the_reader_is_no_damage(npz, monkeypatch):
    error = ValueError("not the file's fault")
    monkeypatch.setattr(_npz.Member, "_next", raising(error))
    with pytest.raises(ValueError) as raised:
        load_arrays(rows.STEPS, npz)
    assert raised.value is error


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_any_changed_byte_of_an_npz_is_harmless_or_damage(tmp_path, method):
    path = tmp_path / "data.npz"
    with zipfile.ZipFile(path, "w", method) as archive, archive.open("a.npy", "w") as file:
        np.save(file, ARRAYS["actions"])
    healthy = path.read_bytes()
    for at in range(len(healthy)):
        for bits in (1, 0xFF):
            path.write_bytes(healthy[:at] + bytes([healthy[at] ^ bits]) + healthy[at + 1 :])
            try:
                with _npz.open_archive(path) as archive:
                    for key in archive:
                        assert archive.read_whole(key).tolist() == [0, 1, 2, 3]
                        assert archive[key][:].tolist() == [0, 1, 2, 3]
            except ValueError as error:
                assert "data.npz is damaged" in str(error)


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (OSError(errno.EIO, "file read failed"), OSError, "file read failed"),
        (OSError("file read failed: errno = 5, error message"), OSError, "Errno 5"),
        (OSError("memory allocation failed for raw data chunk"), MemoryError, "allocation"),
        (OSError("filter returned failure during read"), ValueError, "is damaged"),
    ],
)
def test_the_errors_of_hdf5_are_told_apart(error, kind, message):
    class Dataset:
        shape, ndim, dtype = (4,), 1, np.dtype(bool)
        __getitem__ = raising(error)

    with pytest.raises(kind, match=message):
        load_arrays(rows.STEPS, ARRAYS | {"timeouts": Dataset()})


@pytest.mark.parametrize("error", [KeyError("mine"), OSError(errno.EMFILE, "Too many open files")])
def test_an_error_of_a_users_generator_is_no_damage(error):
    def episodes():
        yield episode(0, 3)
        raise error

    with pytest.raises(type(error)) as raised:
        load_minari(rows.STEPS, episodes())
    assert raised.value is error


def test_a_vault_that_the_system_cannot_open_is_no_damage(tmp_path):
    (tmp_path / "metadata.json").write_text('{"version": 1, "structure_dtype": {"obs": "int32"}}')
    (tmp_path / "manifest.ocdbt").symlink_to("manifest.ocdbt")
    with pytest.raises(OSError, match="The Vault") as raised:
        _vault.load_vault(rows.STEPS, tmp_path)
    assert raised.value.errno == errno.ELOOP
