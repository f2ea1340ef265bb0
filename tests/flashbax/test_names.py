"""A program imports from `jaxbuf.flashbax` what it imported from `flashbax`."""

import importlib
import pickle
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxbuf.flashbax as fbx
from tests.support.devices import assert_same
from tests.support.disk_rig import output_of

MODULES = [name.removeprefix("make_") for name in fbx.__all__]
WITHOUT_FLASHBAX = """
import sys
sys.modules["flashbax"] = None
import jaxbuf.flashbax as fbx
from jaxbuf.flashbax.buffers.flat_buffer import TrajectoryBuffer
from jaxbuf.flashbax.buffers.trajectory_buffer import BufferState, TrajectoryBufferState
from jaxbuf.flashbax.vault import Vault
assert fbx.trajectory_buffer.TrajectoryBufferState[dict]
assert isinstance(fbx.make_item_buffer(4, 1, 1), fbx.flat_buffer.TrajectoryBuffer)
print("imported")
"""


def test_the_imports_work_without_flashbax():
    assert "imported" in output_of("-c", WITHOUT_FLASHBAX)


@pytest.mark.full
def test_an_installed_flashbax_is_not_imported():
    program = "import sys, jaxbuf.flashbax; print('flashbax' in sys.modules)"
    assert "False" in output_of("-c", program)


def test_without_flashbax_a_vault_fails_only_when_it_is_opened(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashbax", None)
    monkeypatch.setitem(sys.modules, "flashbax.vault", None)
    from jaxbuf.flashbax.vault import Vault

    with pytest.raises(ModuleNotFoundError, match=r"pip install flashbax.*load_vault"):
        Vault("steps")


@pytest.mark.parametrize("name", MODULES)
def test_each_module_has_flashbaxs_classes_with_as_many_type_parameters(name):
    theirs = pytest.importorskip(f"flashbax.buffers.{name}")
    ours = importlib.import_module(f"jaxbuf.flashbax.buffers.{name}")
    assert ours is getattr(fbx, name)
    assert getattr(ours, f"make_{name}") is getattr(fbx, f"make_{name}")
    for attribute, value in vars(theirs).items():
        if attribute[0].isupper() and getattr(value, "__module__", "").startswith("flashbax"):
            found = getattr(ours, attribute)
            if parameters := getattr(value, "__parameters__", ()):
                assert found[parameters]


def test_importing_a_queue_or_a_mixer_names_the_call_to_use():
    with pytest.raises(ImportError, match="Online"):
        from jaxbuf.flashbax.buffers.trajectory_queue import make_trajectory_queue  # noqa: F401
    with pytest.raises(ImportError, match=r"jaxbuf\.mix"):
        from jaxbuf.flashbax.buffers.mixer import make_mixer  # noqa: F401
    assert not hasattr(fbx.mixer, "anything_else")


def test_pickles_that_name_only_the_package_load():
    """In jaxbuf 0.3, every class was defined in `jaxbuf.flashbax` itself."""
    buffer = fbx.make_prioritised_flat_buffer(8, 1, 4, True)
    state = buffer.add(buffer.init(0), jnp.arange(5))
    key = jax.random.key(0)
    sample = buffer.sample(state, key)
    pickled = pickle.dumps((buffer, state, sample), protocol=2)
    pickled = pickled.replace(b"._functions\nBufferFunctions\n", b"\n_Functions\n")
    for module in (b"_buffer", b"_state", b"_samples"):
        pickled = pickled.replace(b"jaxbuf.flashbax." + module, b"jaxbuf.flashbax")
    assert b"jaxbuf.flashbax." not in pickled
    loaded_buffer, loaded_state, loaded_sample = pickle.loads(pickled)
    assert_same(loaded_buffer.sample(loaded_state, key), loaded_sample)
    assert_same((loaded_state.experience, loaded_sample), (state.experience, sample))
