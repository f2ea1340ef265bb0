"""`JAXBUF_CUDA=1` turns the handler on, unless its trial on the card speaks against it."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf._offload import opt_in, trial
from jaxbuf._offload.program import callback
from tests.support import cuda
from tests.support.disk_rig import WORK
from tests.support.native import needs_library, on_cpu

pytestmark = [needs_library, on_cpu]
BUFFER = jaxbuf.Buffer(32, storage=jaxbuf.Host(device_steps=8))


@pytest.fixture
def undecided(monkeypatch):
    monkeypatch.setattr(opt_in, "_decide", functools.cache(opt_in._decide.__wrapped__))
    monkeypatch.setenv("JAXBUF_CUDA", "1")


@pytest.fixture
def untried(undecided, monkeypatch):
    """The controls of a stand-in card that jaxbuf has yet to try."""
    monkeypatch.setattr(opt_in, "first_card", lambda: jax.devices()[0])
    return cuda.plug_in(monkeypatch, opted_in=False)


def uses_the_driver(controls):
    """Samples inside a program, which must give the right steps on either path."""

    def program(state):
        state = BUFFER.extend(state, np.arange(32, dtype=np.int32))
        return BUFFER.sample(state, jax.random.key(0), 64)[1]

    empty = BUFFER.init(np.int32(0))
    compiled = jax.jit(program).lower(empty).compile()
    controls.reset()
    batch = jax.device_get(compiled(empty))
    BUFFER.close(empty)
    np.testing.assert_array_equal(batch.data, batch.index.slot)
    return controls.calls > 0


def test_a_handler_that_passes_its_trial_is_used(untried, caplog):
    jax.config.update("jax_transfer_guard", "disallow")  # So the trial's own thread has it too.
    try:
        assert BUFFER.storage._uses_card()
    finally:
        jax.config.update("jax_transfer_guard", None)
    assert untried.copied_on_card and uses_the_driver(untried) and not caplog.messages


@pytest.mark.parametrize(
    ("fault", "function", "cause"),
    [
        ("failing", "cuMemHostAlloc", "self-test failed .*cuMemHostAlloc failed"),
        ("skipped", "cuMemcpyDtoDAsync", "gave wrong batches"),
    ],
)
@pytest.mark.quick_cases("skipped-cuMemcpyDtoDAsync-gave wrong batches")
def test_one_that_fails_or_differs_is_not_and_one_line_says_why(
    fault, function, cause, untried, caplog
):
    setattr(untried, fault, function.encode())
    assert not uses_the_driver(untried)
    (line,) = caplog.messages
    assert "\n" not in line and re.search(cause, line)


def test_a_missing_driver(untried, caplog, monkeypatch):
    monkeypatch.setattr(opt_in, "DRIVER", "libabsent.so")
    assert not uses_the_driver(untried)
    (line,) = caplog.messages
    assert "libabsent.so" in line


@pytest.mark.parametrize("setting", ["", "0"])
def test_it_is_off_by_default(setting, untried, monkeypatch):
    monkeypatch.setenv("JAXBUF_CUDA", setting)
    assert not uses_the_driver(untried)


def test_any_other_setting_is_refused(undecided, monkeypatch):
    monkeypatch.setenv("JAXBUF_CUDA", "yes")
    with pytest.raises(ValueError, match="JAXBUF_CUDA must be 0, 1 or unset"):
        BUFFER.storage._uses_card()


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu", "cpu"])
def test_without_a_card_it_is_lowered_unchecked_and_only_for_cuda(platform, undecided, monkeypatch):
    def stand_in(function, shapes, *operands):  # A real one cannot be lowered without a card.
        return jax.ffi.ffi_call("a_callback", shapes)(*operands)

    def program(state):
        state, drawn = buffer.draw(buffer.add(state, 1), jax.random.key(0), 4)
        return buffer.read(state, drawn)

    monkeypatch.setattr(jax, "pure_callback", stand_in)
    buffer = jaxbuf.Buffer(33, storage=jaxbuf.Disk(WORK, device_steps=8))
    traced = jax.jit(program).trace(jax.eval_shape(buffer.init, 0))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    targets = {
        x: text.count(f"@{x}(") for x in (callback.CARD_TARGET, callback.TARGET, "a_callback")
    }
    expected = {"cuda": callback.CARD_TARGET, "cpu": callback.TARGET}.get(platform, "a_callback")
    assert targets == dict.fromkeys(targets, 0) | {expected: 3}


@pytest.mark.full
def test_a_program_for_the_cpu_gives_the_same_batches_with_it_on(undecided):
    assert BUFFER.storage._uses_card()
    options = trial.STORAGE_OPTIONS | {"device_steps": 66}  # So it shares no program.
    assert trial.batches(jaxbuf.Host(**options)) == trial.batches(jaxbuf.Device())
