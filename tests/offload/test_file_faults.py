"""Each file operation of each call fails in turn. Then the steps are right, and nothing is left.

Every scenario is a generator. It prepares, yields the call that is to meet the fault, and is sent
that call's result or error. It then checks the steps, and closes what a user would have to.
"""

import pathlib
import re
import shutil
import sys

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf import datasets
from jaxbuf._offload.host import registry
from jaxbuf.datasets import _loader
from tests.support.disk_rig import SCRATCH, assert_same
from tests.support.file_faults import CAUSES, Fault
from tests.support.leaks import Resources

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc"),
    pytest.mark.filterwarnings("ignore:Cannot write the chunk"),
]
ROOT = SCRATCH / "faults"
SAVED, SOURCE = ROOT / "saved", ROOT / "source"
ROWS, PIECE = 24, 6
STORAGE = jaxbuf.Disk(ROOT / "run", device_steps=8, compress="action", writable="reward")
BUFFER = jaxbuf.Buffer(ROWS, storage=STORAGE)
OTHER = jaxbuf.Buffer(ROWS, storage=jaxbuf.Disk(ROOT / "run", device_steps=10))
HOST = jaxbuf.Buffer(
    ROWS, storage=jaxbuf.Host(device_steps=8, compress="action", writable="reward")
)
QUICK_FAULTS = 3


def steps(numbers, sign=1):
    numbers = np.asarray(numbers, np.int32)
    return {"obs": numbers, "action": numbers * 3, "reward": np.float32(sign * (numbers + 1))}


EXAMPLE = steps(0)


def stored(buffer, state):
    (rows,) = buffer.iter_rows(state)
    return rows.data


def filled(count, buffer=BUFFER):
    state = buffer.init(EXAMPLE)
    for begin in range(0, count, PIECE):
        state = buffer.extend(state, steps(range(begin, begin + PIECE)))
    jax.block_until_ready(state)
    registry.drain()
    return state


def check_and_close(state, end, buffer=BUFFER, sign=1):
    """The state holds the steps up to `end`, and can go on."""
    assert_same(stored(buffer, state), steps(range(max(end - ROWS, 0), end), sign))
    state = buffer.extend(state, steps(range(end, end + PIECE), sign))
    end += PIECE
    assert_same(stored(buffer, state), steps(range(max(end - ROWS, 0), end), sign))
    buffer.close(state)


def said(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def failed(outcome, causes=CAUSES):
    """Whether the call raised. Its error must name the cause, and must not blame a file for it."""
    if isinstance(outcome, Exception):
        assert re.search(causes, said(outcome)), said(outcome)
        assert not re.search("damaged|are lost|is lost, and", said(outcome)), said(outcome)
    return isinstance(outcome, Exception)


def init():
    outcome = yield lambda: BUFFER.init(EXAMPLE)
    if not failed(outcome):
        check_and_close(BUFFER.extend(outcome, steps(range(PIECE))), PIECE)


def add():
    state, end = filled(PIECE), PIECE

    def call():
        nonlocal state, end
        while end < 2 * ROWS:
            state = jax.block_until_ready(BUFFER.add(state, steps(end)))
            end += 1
        registry.drain()

    outcome = yield call
    assert not failed(outcome) or "no step is lost" in said(outcome)
    check_and_close(state, end)


def update():
    state = filled(ROWS + PIECE)
    index = BUFFER.index(state, 0, np.arange(ROWS))
    new = {"reward": steps(range(PIECE, ROWS + PIECE), -1)["reward"]}
    outcome = yield lambda: BUFFER.update(state, index, new)
    if failed(outcome):
        assert "no step is lost" in said(outcome)
        check_and_close(state, ROWS + PIECE)
    else:
        check_and_close(outcome, ROWS + PIECE, sign=-1)


def relabel():
    state = filled(ROWS + PIECE)

    def negative(rows):
        return {"reward": -abs(rows["reward"])}

    outcome = yield lambda: BUFFER.relabel(state, negative)
    if failed(outcome):
        assert "is usable" in said(outcome)
        assert_same(
            abs(stored(BUFFER, state)["reward"]), steps(range(PIECE, ROWS + PIECE))["reward"]
        )
        outcome = BUFFER.relabel(state, negative)
    check_and_close(outcome, ROWS + PIECE, sign=-1)


def save():
    state = filled(ROWS + PIECE)
    outcome = yield lambda: jaxbuf.save(SAVED, BUFFER, state)
    # Where Orbax fails to look at one of its folders, it takes that to be absent, and names it.
    if failed(outcome, f"{CAUSES}|{SAVED}"):
        written = "was written" in said(outcome)
        assert list(ROOT.glob("saved*")) == [SAVED] * written
        if not written:
            jaxbuf.save(SAVED, BUFFER, state)
    check_and_close(state, ROWS + PIECE)
    check_and_close(jaxbuf.restore(SAVED, BUFFER), ROWS + PIECE)
    shutil.rmtree(SAVED)


def restore(buffer=BUFFER):
    outcome = yield lambda: jaxbuf.restore(SOURCE, buffer)
    if not failed(outcome):
        check_and_close(outcome, ROWS + PIECE, buffer)


def restore_into_other_chunks():
    yield from restore(OTHER)


def restore_into_host():
    yield from restore(HOST)


def open_in_place():
    outcome = yield lambda: jaxbuf.open(SOURCE)
    if not failed(outcome):
        check_and_close(outcome[1], ROWS + PIECE, outcome[0])


def load_checkpoint():
    outcome = yield lambda: datasets.load_checkpoint(BUFFER, SOURCE)
    if not failed(outcome):
        check_and_close(outcome, ROWS + PIECE)


def load_arrays():
    outcome = yield lambda: datasets.load_arrays(BUFFER, ROOT / "data.npz", overwrite=True)
    if not failed(outcome):
        check_and_close(outcome, 2 * ROWS)


def load_into_a_state():
    state = filled(2 * PIECE)
    later = {name: x[2 * PIECE :] for name, x in flat_arrays().items()}
    outcome = yield lambda: datasets.load_arrays(BUFFER, later, state, overwrite=True)
    if failed(outcome):
        assert "is usable" in said(outcome)
        check_and_close(state, int(stored(BUFFER, state)["obs"][-1]) + 1)
    else:
        check_and_close(outcome, 2 * ROWS)


def flat_arrays():
    data = steps(range(2 * ROWS))
    flags = {"terminals": np.zeros(2 * ROWS, bool), "timeouts": data["obs"] % PIECE == PIECE - 1}
    names = {"observations": "obs", "actions": "action", "rewards": "reward"}
    return flags | {theirs: data[ours] for theirs, ours in names.items()}


@pytest.fixture(scope="module", autouse=True)
def sources():
    state = filled(ROWS + PIECE)
    jaxbuf.save(SOURCE, BUFFER, state)
    BUFFER.close(state)
    np.savez(ROOT / "data.npz", **flat_arrays())
    yield
    shutil.rmtree(ROOT)


def play(scenario, fault):
    resources = Resources(ROOT)
    running = scenario()
    call = next(running)
    with fault.active():
        try:
            outcome = jax.block_until_ready(call())
        except Exception as error:
            outcome = error
    with pytest.raises(StopIteration):
        running.send(outcome)
    assert not resources.left(), fault.failed
    return outcome


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "full_disk"])
@pytest.mark.parametrize(
    "scenario",
    [
        *(init, add, update, relabel, save),
        *(restore, restore_into_other_chunks, restore_into_host, open_in_place),
        *(load_checkpoint, load_arrays, load_into_a_state),
    ],
)
def test_each_file_operation_fails_in_turn(scenario, lasting, every, monkeypatch, request):
    if scenario in (update, relabel):  # C would write the files, where no fault can be put in.
        request.getfixturevalue("portable")
    monkeypatch.setattr(_loader, "_PIECE_STEPS", PIECE)
    rehearsal = Fault(ROOT, at=10**9, lasting=lasting)
    assert not isinstance(play(scenario, rehearsal), Exception)
    if lasting and scenario in (restore_into_host, open_in_place):
        assert not rehearsal.operations  # They write nothing.
        return
    numbers = np.random.default_rng(0).permutation(rehearsal.operations)
    faults = [Fault(ROOT, at, lasting) for at in numbers[: None if every else QUICK_FAULTS]]
    for fault in faults:
        try:
            play(scenario, fault)
        except BaseException as error:
            error.add_note(f"The operations that failed: {fault.failed[:3]}")
            raise
    assert any(fault.failed for fault in faults)


def test_the_leak_check_sees_each_kind_of_leak():
    resources = Resources(ROOT)
    state = filled(ROWS)
    kinds = {type(x).__name__ for x in resources.left()}
    assert kinds == {"int", type(pathlib.Path()).__name__, "str", "Thread"}
    BUFFER.close(state)
    assert not resources.left()
