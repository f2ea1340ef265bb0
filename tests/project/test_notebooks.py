"""Each notebook runs from top to bottom in its short setting, and is stored with its plots."""

import importlib.metadata
import importlib.util
import json
import os
import sys

import pytest

from tests.support import ROOT

NEEDS = {
    "01_tour": (),
    "02_minatar_dqn": ("gymnax", "optax"),
    "03_sequences": ("optax",),
    "04_maddpg": ("jaxmarl", "optax"),
    "05_offline_to_online": ("gymnax", "optax", "minari", "h5py"),
    "06_check_your_device": (),
    "07_goals_and_action_chunks": ("optax",),
}
# Its report is about the reader's device, so a stored one would mislead.
WITHOUT_OUTPUTS = "06_check_your_device"
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def check_outputs(path, notebook):
    """Each `plt.show()` gave a picture, and nothing failed or warned."""
    plots = 0
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            assert cell["execution_count"] is not None
            pictures = sum("image/png" in x.get("data", {}) for x in cell["outputs"])
            assert pictures == "".join(cell["source"]).count("plt.show()")
            assert not [x for x in cell["outputs"] if x["output_type"] == "error"]
            assert not [x for x in cell["outputs"] if "Warning" in "".join(x.get("text", ""))]
            plots += pictures
    assert plots or path.stem == WITHOUT_OUTPUTS


def test_every_notebook_is_listed():
    assert [path.stem for path in NOTEBOOKS] == list(NEEDS)


@each_notebook
def test_it_is_stored_with_its_plots(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    if path.stem == WITHOUT_OUTPUTS:
        assert not [cell for cell in notebook["cells"] if cell.get("outputs")]
    else:
        check_outputs(path, notebook)


@pytest.mark.notebook
@pytest.mark.optimized
@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    plotting = () if path.stem == WITHOUT_OUTPUTS else ("matplotlib",)
    for name in ("nbclient", "ipykernel", *plotting, *NEEDS[path.stem]):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    if "gymnax" in NEEDS[path.stem] and importlib.metadata.version("gymnax").startswith("0."):
        pytest.skip("the notebook needs gymnax 1.1")
    import nbclient
    import nbformat

    # A kernel of this interpreter, whichever ones the user has registered.
    kernel = tmp_path / "jupyter" / "kernels" / "test"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "test", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("JAXBUF_SHORT", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)

    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(
        notebook, timeout=900, kernel_name="test", resources=resources
    ).execute()
    check_outputs(path, notebook)
