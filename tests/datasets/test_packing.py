"""The packer keeps each stream's order, and never mixes closed and unclosed ends in one piece."""

import numpy as np
import pytest

from jaxbuf._step.spec import Spec
from jaxbuf._timeline.ring import TERMINATED, TRUNCATED
from jaxbuf.datasets._packing import CLOSED, Packer, StepRun

SPEC = Spec.of(np.int32(0))
ENDS = np.uint8([0, 0, 0, TERMINATED, TRUNCATED, TERMINATED | CLOSED, TRUNCATED | CLOSED])


def unpacked(piece, stream):
    """Each step of a stream in a piece, as its value, its end and its priority."""
    for t in np.flatnonzero(piece["mask"][:, stream]):
        value = piece["steps"][t, stream]
        end = (
            TERMINATED * piece["terminated"][t, stream] | TRUNCATED * piece["truncated"][t, stream]
        )
        if end and "final" in piece:
            assert piece["final"][t, stream] == value + 1
            end |= CLOSED
        yield value, end, piece["priority"][t, stream]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("length", "streams"), [(1, 1), (4, 3), (16, 2), (3, 8)])
def test_random_runs_come_out_as_they_went_in(length, streams, shared):
    rng = np.random.default_rng(length)
    packer = Packer(SPEC, length, streams, closes=False)
    reads = []

    def read(addresses):
        reads.append(addresses)
        return [addresses.astype(np.int32)]

    expected = [[] for _ in range(streams)]
    for number in range(40):
        addresses = 100 * number + 2 * np.arange(rng.integers(10))
        reader = read if shared else lambda addresses: read(addresses)
        run = StepRun(reader, addresses, rng.choice(ENDS, len(addresses)), addresses / 2)
        stream = rng.integers(streams)
        packer.add(stream, iter([run]))
        expected[stream] += zip(run.addresses, run.ends, run.priorities, strict=True)
    pieces = []
    while packer.has_steps():
        pieces.append(packer.pack())

    for stream in range(streams):
        assert [step for piece in pieces for step in unpacked(piece, stream)] == expected[stream]
    assert {piece["steps"].shape for piece in pieces} == {(length, streams)}
    assert len(reads) == len(pieces) or not shared


def test_pieces_keep_their_kind_while_no_episode_ends():
    """Otherwise `extend` would be compiled twice for episodes that are longer than a piece."""
    packer = Packer(SPEC, 2, 1, closes=True)
    ends = np.uint8([0, 0, 0, 0, TERMINATED | CLOSED])
    packer.add(0, iter([StepRun(lambda addresses: [addresses], np.arange(5), ends)]))
    assert ["final" in packer.pack() for _ in range(3)] == [True] * 3
    assert not packer.has_steps()
