"""`python -m jaxbuf check` passes here, and says what is wrong when something is."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile

import jax.numpy as jnp
import numpy as np
import pytest

from jaxbuf.__main__ import main
from jaxbuf._arrays import sum_tree
from jaxbuf._check import jobs, judging, launching, scenarios
from tests.support.platforms import pretend

# A child that does no work, and reports as one on a CUDA card would. Its fault is put in between.
STAND_IN = """
import os, pathlib, runpy, sys, time
import numpy as np
journal = runpy.run_path({journal!r})["CheckJournal"](pathlib.Path(sys.argv[1]))
name = journal.folder.name
storage = "Host" if "--offload" in sys.argv else "Device"
route = "the CUDA handler" if os.environ.get("JAXBUF_CUDA") == "1" else "Python callbacks"
arrays = {{"batch.data.obs": np.arange(6.0).reshape(2, 3), "batch.probability": np.ones(2)}}
if name == {name!r}:
    {early}
journal.write("device", platform="cuda", model="Stand-in", count=1, runtime="none")
journal.write("began", task="steps on " + storage)
if name == {name!r}:
    {fault}
journal.save("steps", storage, arrays)
journal.write("result", scenario="steps", storage=storage, route=storage == "Host" and route)
journal.write("time", loop="frames", subject=storage, seconds=1e-3 if storage == "Host" else 5e-4)
journal.write("finished")
"""
FALL_BACK = "route = 'Python callbacks'; journal.write('logged', text={!r})"
WITHOUT_BACKEND = """
import sys
from jax._src import xla_bridge
from jaxbuf.__main__ import main
status = main(sys.argv[1:])
assert not xla_bridge.backends_are_initialized()
sys.exit(status)
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Returns the command's status and its report, and sees that it leaves no files."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(*options):
        status = main(["check", *options])
        assert not list(tmp_path.glob("jaxbuf-check-*"))
        return status, capsys.readouterr().out

    return run


@pytest.fixture
def with_fault(check, monkeypatch):
    """Runs the command with stand-ins for its children, of which the named one runs `fault`."""

    def run(name, fault="pass", *options, early="pass"):
        journal = sys.modules["jaxbuf._check.journal"].__file__
        script = STAND_IN.format(journal=journal, name=name, fault=fault, early=early)
        monkeypatch.setattr(launching, "COMMAND", [sys.executable, "-c", script])
        return check(*options)

    return run


def failed(report):
    return re.findall(r"^FAILED +(\w+)", report, re.MULTILINE)


def really(folder, *options, devices):
    environment = os.environ | {"TMPDIR": str(folder), "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-c", WITHOUT_BACKEND, "check", *options]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert not list(folder.glob("jaxbuf-check-*"))
    return run.stdout


def test_the_quick_check_passes_and_starts_no_backend_itself(tmp_path):
    report = really(tmp_path, "--quick", devices=1)
    assert "Same as the CPU: transitions on Device\n" in report
    assert report.count("Same as the CPU: transitions on Host, transitions on Disk\n") >= 2
    assert "numpy (JAXBUF_NATIVE=0), through Python callbacks" in report
    assert "Note" not in report


@pytest.mark.full
def test_the_whole_check_passes_on_two_devices(tmp_path):
    report = really(tmp_path, devices=2)
    assert report.count("vmap on Host, sharded on Disk\n") >= 2
    assert re.search(r"compressed Disk, numpy .* us .*x Device's time", report)
    assert report.count("  Flashbax ") == (2 if importlib.util.find_spec("flashbax") else 0)


def test_a_card_is_checked_on_three_paths_whatever_the_user_has_set(with_fault, monkeypatch):
    monkeypatch.setenv("JAXBUF_CUDA", "1")
    status, report = with_fault("nobody")
    assert status == 0
    assert re.findall(r"^ok +(.*)", report, re.MULTILINE) == [
        "reference",
        "device",
        "cuda (JAXBUF_CUDA=1), through the CUDA handler",
        "portable (JAXBUF_CUDA=0), through Python callbacks",
        "numpy (JAXBUF_NATIVE=0), through Python callbacks",
    ]
    assert re.search(r"Host, cuda +1,000.0 us +2.00x Device's time", report)


@pytest.mark.parametrize(
    ("name", "fault", "line"),
    [
        ("cuda", "arrays['batch.data.obs'][1, 2] = 7", "obs has 7.0 for 5.0 at [1, 2] (1 of 6"),
        ("device", "arrays['batch.probability'] *= 1.001", "steps on Device differs from the CPU"),
        ("numpy", "del arrays['batch.data.obs']", "batch.data.obs is in only one of the two"),
        ("portable", "os.kill(os.getpid(), 9)", "signal 9, Killed (in the task 'steps on Host')"),
        ("cuda", "sys.exit('Its last words.')", "Its last words."),
        ("cuda", "sys.exit(0)", "exited with status 0"),
        ("cuda", "journal.write('error', task='timing', text='No memory')", "timing: No memory"),
        ("cuda", FALL_BACK.format("Its trial failed."), "Python callbacks.\n          Its trial"),
    ],
    ids=["wrong", "inexact", "missing", "killed", "failing", "early", "error", "fallback"],
)
@pytest.mark.quick_cases("wrong", "killed", "fallback")
def test_a_fault_fails_the_check_and_the_other_paths_still_run(with_fault, name, fault, line):
    status, report = with_fault(name, fault)
    assert status == 1
    assert failed(report) == [name]
    assert line in report
    assert report.count("\nok ") == 4


def test_a_child_that_hangs_is_killed(with_fault):
    status, report = with_fault("device", "pass", "--timeout", "1", early="time.sleep(600)")
    assert status == 1
    assert "did not finish within 1 s (before its first task)" in report


def test_nothing_passes_without_a_reference(with_fault):
    status, report = with_fault("reference", "sys.exit(3)")
    assert status == 1
    assert len(failed(report)) == 5


def test_rounding_is_allowed_only_in_what_is_computed():
    exact = {name: np.float32([0.3]) for name in ("batch.probability", "batch.data.first.reward")}
    rounded = {name: np.nextafter(x, np.float32(1)) for name, x in exact.items()}
    (line,) = judging.differences(rounded, exact)
    assert line.startswith("batch.data.first.reward has")


def test_a_missing_compiler_is_only_a_note(with_fault, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    status, report = with_fault("cuda", FALL_BACK.format("The native library is not in use."))
    assert status == 0
    assert "Note: There is no C compiler, so the CUDA handler was not checked." in report
    assert "Host, cuda (fell back)" in report


def test_the_cpu_is_added_to_the_platforms(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    assert [x.environment()["JAX_PLATFORMS"] for x in jobs.host_paths("tpu")] == ["tpu,cpu"] * 2
    assert jobs.reference(8).environment()["JAX_PLATFORMS"] == "cpu"


def test_a_timeout_must_be_positive(capsys):
    assert main(["check", "--timeout", "0"]) == 1
    assert "--timeout must be a positive number" in capsys.readouterr().err


@pytest.mark.full
def test_a_real_fallback_and_a_real_wrong_batch_fail(check, monkeypatch):
    script = """
import os, jaxbuf
from jaxbuf._check import child
if os.environ.get("JAXBUF_NATIVE") == "0":
    jaxbuf.Buffer.update = lambda self, state, *_: state
child.main()
"""
    monkeypatch.setattr(launching, "COMMAND", [sys.executable, "-c", script])
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("CC", "false")  # It exists, and builds nothing.
    status, report = check("--quick")
    assert status == 1
    assert failed(report) == ["native", "numpy"]
    assert "jaxbuf fell back from the CPU handler to Python callbacks." in report
    assert "batch.data.first.latent has" in report


@pytest.mark.full
def test_the_route_is_read_from_a_program_for_each_platform():
    script = """
import jax, jaxbuf
from jaxbuf._check import jobs
buffer = jaxbuf.Buffer(1000, storage=jaxbuf.Host(device_steps=64))
traced = jax.jit(buffer.add).trace(buffer.init(0), 1)
for platform in ("cpu", "cuda"):
    print(jobs.route_in(traced.lower(lowering_platforms=(platform,)).as_text()))
"""
    environment = os.environ | {"JAXBUF_CUDA": "1", "JAXBUF_NATIVE": "1", "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.splitlines() == [jobs.CPU_HANDLER, jobs.CUDA_HANDLER]


def sampled(name, storage, folder):
    folder.mkdir()
    scenario = scenarios.chosen(quick=False)[name]
    return scenario.run(scenarios.storage(storage, folder), folder / "checkpoint").arrays


@pytest.mark.full
@pytest.mark.parametrize("towards", [0, np.inf])
def test_no_prioritized_draw_depends_on_rounding(towards, tmp_path, monkeypatch):
    """A device may fuse the product and the sum that place a draw, and so move it by one ulp."""
    expected = sampled("transitions", "Device", tmp_path / "expected")
    point = sum_tree._point
    moved = []

    def nearby(*arguments):
        moved.append(True)
        return jnp.nextafter(point(*arguments), np.float32(towards))

    monkeypatch.setattr(sum_tree, "_point", nearby)
    pretend("cpu", monkeypatch)
    assert judging.differences(sampled("transitions", "Device", tmp_path / "moved"), expected) == []
    assert moved


@pytest.mark.full
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize(("name", "storage"), [("transitions", "Disk"), ("vmap", "Host")])
def test_the_forms_for_an_accelerator_pass(platform, name, storage, tmp_path, monkeypatch):
    expected = sampled(name, "Device", tmp_path / "expected")
    assert expected["batch.mask"].mean() > 0.5
    assert expected["batch.terminated"].any() and expected["batch.truncated"].any()
    pretend(platform, monkeypatch)
    assert judging.differences(sampled(name, storage, tmp_path / "found"), expected) == []
