"""A checkpoint is called damaged when one of its files is at fault, and only then."""

import ast
import copy
import errno
import io
import json
import shutil

import numpy as np
import pytest

import jaxbuf
from jaxbuf._checkpoint import consistency, format, opening, schema, structure
from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.reading import Checkpoint
from jaxbuf._files import mapping, npy, npy_header
from tests.checkpoint.test_sense import edit, places, put

EXAMPLE = {"obs": np.zeros(2, np.int16), "reward": np.float32(0), "more": (np.int32(0),)}
BUFFER = jaxbuf.Buffer(
    16,
    view=jaxbuf.Transitions(gamma=1, stack={"obs": 2}),
    sampler=jaxbuf.Online(jaxbuf.Prioritized()),
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("blame") / "saved"
    jaxbuf.save(path, BUFFER, BUFFER.add(BUFFER.init(EXAMPLE), EXAMPLE, terminated=True))
    return path


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_a_restore_does_not_use_ast(saved, monkeypatch):
    """On Python 3.11, `ast` fails in this way when another thread uses it too."""
    error = SystemError("AST constructor recursion depth mismatch")
    with monkeypatch.context() as patch:
        patch.setattr(ast, "literal_eval", raising(error))
        state = jaxbuf.restore(saved, BUFFER)
    assert BUFFER.size(state) == 1


@pytest.mark.parametrize("kind", [SystemError, KeyError, TypeError, ValueError, OSError])
@pytest.mark.parametrize(
    ("module", "function", "file"),
    [
        (structure, "path_named", "jaxbuf.json"),
        (schema, "_check_value", "index.json"),
        (consistency, "_starts", "flags.npy"),
        (schema, "check_fields", "steps-"),
    ],
)
def test_a_check_that_fails_by_itself_blames_no_file(
    saved, monkeypatch, kind, module, function, file
):
    error = kind("not the file's fault")
    monkeypatch.setattr(module, function, raising(error))
    with pytest.raises(kind) as raised:
        jaxbuf.restore(saved, BUFFER)
    assert raised.value is error and file in error.__notes__[0]


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO])
def test_a_file_that_cannot_be_read_is_named(saved, monkeypatch, code):
    monkeypatch.setattr(mapping, "map_file", raising(OSError(code, "failed")))
    with pytest.raises(OSError, match=r"jaxbuf\.json") as raised:
        jaxbuf.restore(saved, BUFFER)
    assert raised.value.errno == code


def test_a_users_kind_of_key_is_no_damage(saved, tmp_path):
    path = shutil.copytree(saved, tmp_path / "saved")
    edit(path, "jaxbuf.json", put("leaves", 0, "dtype", value="key<mine>"))
    with pytest.raises(ValueError, match="not one of JAX's own kinds of key"):
        jaxbuf.datasets.load_checkpoint(BUFFER, path)


ODD_VALUES = [None, "", "a", "i4,(", [], {}, 0.5, True, -1, 10**400, [[1], 2], [{}], {"a": {}}]


def variants(document):
    """Yields the document with each of its parts removed, and replaced by each odd value."""
    for *keys, last in places(document):
        for value in [..., *ODD_VALUES]:
            node = changed = copy.deepcopy(document)
            for key in keys:
                node = node[key]
            if value is ...:
                del node[last]
            else:
                node[last] = value
            yield changed


@pytest.mark.parametrize("name", ["manifest", "index", "replay"])
def test_the_checks_of_a_document_raise_only_nonsense(saved, name):
    """No other error is reported as damage, so every malformed document must cause this one."""
    manifest = json.loads((saved / "jaxbuf.json").read_text())
    index = json.loads((saved / "shard-00000/index.json").read_text())
    replay = {"key": [1, 2], "ahead": [[0], [0], [0], [0.5], [False]]}
    core = schema.check_manifest(manifest)
    document, check = {
        "manifest": (manifest, schema.check_manifest),
        "index": (index, lambda x: schema.check_listing(x, manifest, core)),
        "replay": (replay, lambda x: schema.check_replay(x, manifest)),
    }[name]
    refused = []
    for changed in variants(document):
        try:
            check(changed)
            refused.append(False)
        except format.Nonsense:
            refused.append(True)
    assert np.mean(refused) > 0.7


def test_a_malformed_storage_is_damage(saved):
    checkpoint = Checkpoint(Directory(saved))
    refused = 0
    for storage in variants({"device_steps": 8, "resident": ["reward"], "compress": True}):
        checkpoint.manifest["buffer"]["storage"] = storage
        try:
            opening._saved_storage(checkpoint, in_place=False)
        except ValueError as error:
            assert "jaxbuf.json is damaged" in str(error)
            refused += 1
    assert refused > 20


DTYPES = [
    *("?", "u1", ">i8", "<f2", "c8", "S3", "U2", "V7", "M8[25ns]", "m8", "O"),
    [("a/b", "<f4", (2, 3)), ("it's", "u1"), ("\"'\\\n\t\0é", "?", (0,))],
    [("outer", [("inner", "<i4", (1,))], (2,)), (("title", "name"), "u1")],
    np.dtype([("a", "u1"), ("b", "<i8")], align=True),
    [("観測😀", "u1")],
]


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("dtype", DTYPES, ids=ascii)
def test_headers_are_read_as_numpy_wrote_them(dtype):
    for shape, order in (((), "C"), ((0,), "C"), ((3,), "C"), ((2, 3), "F")):
        for version in (None, (3, 0)):
            array = np.zeros(shape, dtype, order)
            file = io.BytesIO()
            np.lib.format.write_array(file, array, version)
            file.seek(0)
            assert npy_header.read(file) == (shape, array.dtype, order == "F")
            assert array.dtype.hasobject or len(file.read()) == array.nbytes


def test_a_header_of_python_2_is_read():
    text = b"{'descr': [(u'a', '<f4')], 'fortran_order': False, 'shape': (3L, 4L), }\n"
    file = io.BytesIO(b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text)
    assert npy_header.read(file) == ((3, 4), np.dtype([("a", "<f4")]), False)


def test_a_changed_header_is_read_or_is_nonsense():
    head = npy.header(np.dtype([("a", "<f4", (2,)), ("b\\", "u1")]), (2,))
    heads = [head[:end] for end in range(len(head))]
    for at in range(len(head)):
        heads += [head[:at] + bytes([x]) + head[at + 1 :] for x in b"\0\xff ,:()[]{}'\"\\09xaO"]
    refused = 0
    for changed in heads:
        try:
            assert format.as_array(changed, np.zeros(18, np.uint8)).nbytes == 18
        except format.Nonsense:
            refused += 1
    assert 0.8 * len(heads) < refused < len(heads)
