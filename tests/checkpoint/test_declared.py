"""A checkpoint learns about a sampler from what it declares, not from the names that it uses."""

import dataclasses

import numpy as np
import pytest

import jaxbuf
from jaxbuf._arrays.entries import PerStream
from jaxbuf._samplers.base import Sampler
from tests.checkpoint.test_sense import STREAMS, edit, put


@dataclasses.dataclass(frozen=True)
class Namesake(Sampler):
    """Has an argument that `Prioritized` has too, and an entry that `WithoutReplacement` has."""

    alpha: float = 0.5

    def _entries(self, geometry):
        return {"epoch_lost": PerStream()}

    def _draw(self, context, state, request):
        return jaxbuf.Uniform()._draw(context, state, request)

    def _saved_limits(self, saved, count, spacing):
        return {"epoch_lost": (0, count)}


def test_a_sampler_is_not_taken_for_another_and_its_own_limits_hold(tmp_path):
    buffer = jaxbuf.Buffer(8, sampler=Namesake())
    path = tmp_path / "saved"
    jaxbuf.save(path, buffer, buffer.extend(buffer.init(0.0), np.zeros(3)))
    assert buffer.size(jaxbuf.datasets.load_checkpoint(buffer, path)) == 3
    edit(path, STREAMS, put("epoch_lost", 0, value=4))
    with pytest.raises(ValueError, match=r"streams\.npy is damaged: epoch_lost is 4"):
        jaxbuf.restore(path, buffer)
