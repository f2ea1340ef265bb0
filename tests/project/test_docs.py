"""The Python blocks of the README and of each page in docs/ run as they stand."""

import doctest
import importlib
import re
import runpy

import jax
import pytest

import jaxbuf
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def has_nnx():
    """Some pairs of Flax and JAX, such as Colab's, cannot import it."""
    try:
        return bool(importlib.import_module("flax.nnx"))
    except (ImportError, AttributeError):
        return False


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x)], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch, lenient):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page), 1):
        if "import nnx" in block and not has_nnx():
            continue
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
    assert namespace.keys() > {"__name__", "__builtins__"}


def test_the_api_reference_is_current_and_complete():
    builder = runpy.run_path(str(ROOT / "docs" / "build_api.py"))
    assert builder["PAGE"].read_text() == builder["build"](), "run `make api`"
    documented = {name.split(".")[0] for names in builder["SECTIONS"].values() for name in names}
    assert documented == {*jaxbuf.__all__, "datasets"}


def test_the_example_in_the_buffers_docstring_runs():
    names = {"jaxbuf": jaxbuf, "jax": jax, "jnp": jax.numpy}
    example = doctest.DocTestParser().get_doctest(jaxbuf.Buffer.__doc__, names, "Buffer", None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [x for x in targets if not (page.parent / x).exists()] == []
