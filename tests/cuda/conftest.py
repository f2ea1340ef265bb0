import functools

import jax
import pytest

from jaxbuf._runtime import core
from jaxbuf._stateful import drawing
from tests.support import cuda

_PROGRAMS = functools.cache(core._programs.__wrapped__)


@pytest.fixture
def card(monkeypatch):
    """The controls of a stand-in card. The tests that use it share their programs."""
    if jax.default_backend() != "cpu":
        pytest.skip("the stand-in would take the place of the real driver")
    controls = cuda.plug_in(monkeypatch)
    monkeypatch.setattr(core, "_programs", _PROGRAMS)
    monkeypatch.setattr(drawing, "_shared", functools.cache(drawing._shared.__wrapped__))
    yield controls
    assert not controls.reset().misuse
