"""Each way of compressing rows gives them back, is chosen where it pays, and notices damage."""

import tracemalloc

import numpy as np
import pytest
import zstandard

from jaxbuf._files import bundles, deltas
from jaxbuf._files.compressing import Compressor
from jaxbuf._files.encodings import Compressed, UndecodableRows
from tests.support.frames import game, noise


def compressed(rows, step_bytes=None):
    return Compressor(rows.shape[1], step_bytes or rows.shape[1]).compress(rows)


def decoded(file, width, places, data=None):
    body = file.body if data is None else data
    return file.encoding.take(body, file.rows, width, np.asarray(places), "the-file")


@pytest.mark.parametrize("width", [1, 4, 31, 33, 300, 7056, 40_000, 300_000])
@pytest.mark.parametrize("nbytes", [2**16, 2**22])
def test_noise_comes_back_and_takes_at_most_two_percent_more(width, nbytes):
    rows = noise(-(-nbytes // width), width)
    compressor = Compressor(width, width)
    compressor.compress(~rows)  # A chunk's dictionary is mostly an earlier chunk's, and of no use.
    file = compressor.compress(rows)
    assert len(file.body) + 128 <= 1.02 * rows.nbytes
    assert not file.encoding.has_deltas
    some = np.random.default_rng(1).integers(0, len(rows), 50)
    np.testing.assert_array_equal(decoded(file, width, some), rows[some])


@pytest.mark.parametrize("width", [257, 263, 511, 512, 513, 7056, 300_001])
@pytest.mark.parametrize("count", [63, 64, 65])
def test_frames_that_barely_differ_are_stored_as_deltas_and_come_back(width, count):
    rows = game(count, width)
    file = compressed(rows)
    assert file.encoding.has_deltas and len(file.body) < rows.nbytes / 3
    order = np.random.default_rng(0).permutation(count)
    np.testing.assert_array_equal(decoded(file, width, order), rows[order])


@pytest.mark.parametrize("width", [1, 7, 8, 9, 513])
@pytest.mark.parametrize("bundle_rows", [1, 3, 64])
def test_deltas_hold_any_rows(width, bundle_rows):
    rows = np.concatenate([noise(40, width), np.zeros((30, width), np.uint8), game(30, width)])
    background = noise(1, width, seed=5)[0]
    contents = deltas.encode(rows, bundle_rows, background)
    sizes = np.diff([*range(0, 100, bundle_rows), 100])
    found = [deltas.decode(x, size, background) for x, size in zip(contents, sizes, strict=True)]
    np.testing.assert_array_equal(np.concatenate(found), rows)
    assert max(map(len, contents)) <= deltas.most_bytes(bundle_rows, width)


def test_each_file_gets_the_encoding_that_suits_its_own_rows():
    compressor = Compressor(2000, 2000)
    latents = np.random.default_rng(0).normal(size=(64, 500)).astype(np.float32).view(np.uint8)
    camera = game(64, 2000) ^ (noise(64, 2000) & 1)
    sequence = [game(64, 2000), latents, camera, game(64, 2000), game(2000, 2000, seed=1)]
    files = [compressor.compress(rows) for rows in sequence]
    assert [file.encoding.has_deltas for file in files[:4]] == [True, False, False, True]
    for file, rows in zip(files, sequence, strict=True):
        np.testing.assert_array_equal(decoded(file, 2000, range(len(rows))), rows)


def test_a_tiny_leaf_beside_frames_gets_short_bundles():
    rows = noise(5000, 8) & 3
    alone, beside = compressed(rows), compressed(rows, step_bytes=7064)
    assert 4 * beside.encoding.bundle_rows <= alone.encoding.bundle_rows
    np.testing.assert_array_equal(decoded(beside, 8, range(5000)), rows)


def test_rows_that_look_like_a_trained_dictionary_come_back():
    rows = np.tile(np.frombuffer(b"\x37\xa4\x30\xec" * 4, np.uint8), (1000, 1))
    np.testing.assert_array_equal(decoded(compressed(rows), 16, range(1000)), rows)


@pytest.mark.parametrize("has_deltas", [False, True], ids=["plain", "deltas"])
def test_no_flipped_bit_and_no_cut_gives_wrong_rows(has_deltas):
    rows = game(20, 300) if has_deltas else np.repeat(noise(150, 4), 10, axis=1)
    file = compressed(rows)
    assert file.encoding.has_deltas == has_deltas
    data = file.body
    changed = [data ^ (np.arange(len(data)) == i) * np.uint8(1 << i % 8) for i in range(len(data))]
    refused = 0
    for damaged in changed + [data[:end] for end in range(0, len(data), 7)]:
        try:
            found = decoded(file, rows.shape[1], range(len(rows)), damaged)
        except UndecodableRows as error:
            refused += "the-file" in str(error)
        else:
            np.testing.assert_array_equal(found, rows)
    assert refused > len(data)


@pytest.mark.parametrize("stated", [True, False])
@pytest.mark.parametrize(
    ("has_deltas", "reference", "bundle"),
    [
        *((False, 2**26, 4096), (False, 0, 2**26), (False, 0, 4097), (False, 0, 4095)),
        *((True, 2**26, 512), (True, 63, 512), (True, 64, 2**26), (True, 64, 520), (True, 64, 504)),
    ],
)
def test_nothing_decodes_to_another_size_than_its_own(has_deltas, reference, bundle, stated):
    compress = zstandard.ZstdCompressor(write_content_size=stated).compress
    first = (compress if reference == 2**26 else zstandard.compress)(bytes(reference))
    file = Compressed(64, has_deltas).contents(bundles.joined([first, compress(bytes(bundle))]), 64)
    tracemalloc.start()
    try:
        with pytest.raises(UndecodableRows, match="the-file"):
            decoded(file, 64, range(64))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
