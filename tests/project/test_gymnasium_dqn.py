"""The two Gymnasium examples, which show what moving to `ReplayBuffer` takes."""

import difflib
import importlib

import pytest

from tests.support import ROOT

EXAMPLES = ROOT / "examples"
NAMES = ("gymnasium_dqn_numpy", "gymnasium_dqn")


def test_moving_changes_under_ten_lines():
    before, after = ((EXAMPLES / f"{name}.py").read_text().splitlines() for name in NAMES)
    edits = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    assert 0 < sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal") < 10


@pytest.fixture(params=NAMES)
def train(request, monkeypatch, lenient):
    pytest.importorskip("gymnasium")
    pytest.importorskip("optax")
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module(request.param).train


def test_runs(train):
    assert 400 < sum(train(600)) <= 600  # CartPole pays 1 for each step.


@pytest.mark.full
@pytest.mark.optimized
def test_learns(train):
    assert sum(train(20_000)[-10:]) / 10 > 100  # Random actions get about 22.
