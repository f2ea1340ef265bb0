"""The decoder in C gives NumPy's rows or none, whatever a file holds.

`make sanitize` runs these with `--full`, so that a read out of bounds is an error too.
"""

import collections
import itertools

import numpy as np
import pytest
import zstandard

from jaxbuf._files import bundles
from jaxbuf._files.bundles import Bundles, UndecodableRows
from jaxbuf._offload.host.chunk import Encoded
from jaxbuf._offload.native import zstd
from jaxbuf._offload.plan import COMPRESSED
from tests.support.bare_store import BareStore
from tests.support.disk_rig import output_of
from tests.support.frames import game, noise
from tests.support.native import needs_library

pytestmark = needs_library
SAMPLES = {
    "deltas": game(22, 517),
    "wide_deltas": game(10, 4096),
    "dictionary": np.repeat(noise(300, 4), 10, axis=1),
    "no_dictionary": noise(100, 3) & 1,
}


def stored(rows):
    return BareStore({"rows": rows[None]}, COMPRESSED)


def bundles_of(bare):
    (chunk,) = (chunk for chunk in bare.store.chunks.values() if chunk.filled)
    return chunk, chunk.bodies[0].bundles


def mangled(data, rng):
    """Some bytes after a random kind of damage."""
    data = bytearray(data)
    at, count = int(rng.integers(len(data))), int(rng.choice([1, 1, 2, 8, 8, 16, 100]))
    match int(rng.integers(6)):
        case 0:
            data[at] ^= 1 << rng.integers(8)
        case 1:
            data[at : at + count] = rng.bytes(len(data[at : at + count]))
        case 2:
            data[at : at + count] = b"\xff" * len(data[at : at + count])
        case 3:
            del data[at : at + count]
        case 4:
            data[at:at] = rng.bytes(count)
        case 5:  # In a mask, this moves bits without changing their number.
            data[at : at + 8] = data[at : at + 8][::-1]
    return bytes(data)


def damaged_frame(frame, _, rng):
    return mangled(frame, rng)


def damaged_content(frame, good, rng):
    """A frame that Zstandard accepts, so that its content reaches the code behind it."""
    dictionary = None if good.has_deltas else good.reference.as_dictionary()
    content = zstandard.ZstdDecompressor(dictionary).decompress(frame, max_output_size=2**20)
    states_size = bool(rng.integers(2))
    compressor = zstandard.ZstdCompressor(dict_data=dictionary, write_content_size=states_size)
    return compressor.compress(mangled(content, rng))


@pytest.mark.parametrize("damage", [damaged_frame, damaged_content])
@pytest.mark.parametrize("name", SAMPLES)
def test_fuzzed_bundles_give_numpys_rows_or_none(name, damage, effort):
    rows, rng, outcomes = SAMPLES[name], np.random.default_rng(0), collections.Counter()
    with stored(rows) as bare:
        chunk, good = bundles_of(bare)
        assert good.has_deltas == name.endswith("deltas")
        frames = [good.data[a:b].tobytes() for a, b in itertools.pairwise(good.offsets.tolist())]
        shape = (good.rows, good.row_bytes, good.bundle_rows, good.has_deltas)
        for _ in range(effort(quick=400, full=5000)):
            changed, which = frames.copy(), rng.integers(1, len(frames))
            changed[which] = damage(frames[which], good, rng) or b"\0"
            fuzzed = Bundles(bundles.joined(changed).copy(), *shape, "the-file")
            with bare.store.lock:
                bare.store.swap(chunk, 0, Encoded(None, fuzzed))
            order = rng.permutation(len(rows))
            found = bare.gather_in_c(bare.wanted_rows(order))
            outcomes[found is None] += 1
            if found is not None:
                expected = rows[order] if damage is damaged_frame else fuzzed.take(order)
                np.testing.assert_array_equal(found[0], expected)
            elif damage is damaged_content:
                with pytest.raises(UndecodableRows, match="the-file"):
                    bare.gather(bare.wanted_rows(order))
    assert outcomes[True] > 50
    assert outcomes[False] > 50 or damage is damaged_frame


@pytest.mark.parametrize("width", [1, 9, 256, 263, 512, 513, 7056, 140_000])
@pytest.mark.parametrize("make", [game, noise])
def test_any_order_of_rows_decodes_in_c(width, make):
    rows, rng = make(70, width), np.random.default_rng(0)
    orders = [np.arange(70), np.arange(70)[::-1], rng.integers(70, size=300), [69], [7, 8] * 9]
    with stored(rows) as bare:
        for order in orders:
            (found,) = bare.gather_in_c(bare.wanted_rows(order))
            np.testing.assert_array_equal(found, rows[order])


def test_zstandard_comes_from_the_package_if_the_system_has_none(monkeypatch):
    monkeypatch.setattr(zstd, "_SYSTEM_LIBRARIES", ("libabsent.so",))
    assert all(zstd.functions())
    monkeypatch.setattr(zstd, "_FUNCTIONS", ("ZSTD_absent",))
    assert zstd.functions() is None


def test_without_any_zstandard_library_python_decodes():
    program = """
from jaxbuf._offload.native import zstd
zstd.functions = lambda: None
from tests.offload.test_decoder import SAMPLES, stored
for rows in SAMPLES.values():
    with stored(rows) as bare:
        wanted = bare.wanted_rows(range(len(rows)))
        print(bare.gather_in_c(wanted), (bare.gather(wanted)[0] == rows).all())
"""
    assert output_of("-c", program).splitlines()[-4:] == ["None True"] * 4
