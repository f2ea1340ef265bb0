"""The Python blocks of the README and of docs/, and the docstrings' examples, run as they stand."""

import ast
import doctest
import importlib
import pathlib
import re

import jax
import numpy as np
import pytest

import jaxbuf
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def has_nnx():
    """Some pairs of Flax and JAX, such as Colab's, cannot import it."""
    try:
        return bool(importlib.import_module("flax.nnx"))
    except (ImportError, AttributeError):
        return False


def examples_of(page):
    """`test_recipes` runs each recipe by itself, so only the full run takes that page whole."""
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.full] * (page.stem == "recipes"))


@pytest.mark.parametrize("page", [examples_of(x) for x in PAGES if blocks(x)])
def test_the_examples_run(page, tmp_path, monkeypatch, lenient):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page), 1):
        if "import nnx" in block and not has_nnx():
            continue
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
    assert namespace.keys() > {"__name__", "__builtins__"}


def test_the_api_reference_has_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/api/*.md"))
    documented = set(re.findall(r"^::: jaxbuf\.(\S+)", text, re.MULTILINE))
    public = set(jaxbuf.__all__) - {"datasets"}
    for name in ("datasets", "flashbax"):
        public |= {f"{name}.{x}" for x in importlib.import_module(f"jaxbuf.{name}").__all__}
    assert public - documented == set()


def docstrings():
    """Each string with a `>>>` in the package's files.

    They are read from the source, since `doctest` misses those of attributes and inner functions.
    """
    package = pathlib.Path(jaxbuf.__file__).parent
    for file in sorted(package.rglob("*.py")):
        parts = file.relative_to(package.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            text = isinstance(node, ast.Expr) and getattr(node.value, "value", None)
            if isinstance(text, str) and ">>>" in text:
                yield pytest.param(module, node.lineno, text, id=f"{module}:{node.lineno}")


DOCSTRINGS = list(docstrings())


@pytest.mark.parametrize(("module", "line", "text"), DOCSTRINGS)
def test_a_docstrings_examples_run(module, line, text, tmp_path, monkeypatch):
    """They may use their module's names, and `jaxbuf`, `jax`, `jnp` and `np`."""
    monkeypatch.chdir(tmp_path)
    found = importlib.import_module(module)
    names = vars(found) | {"jaxbuf": jaxbuf, "jax": jax, "jnp": jax.numpy, "np": np}
    examples = doctest.DocTestParser().get_doctest(text, names, module, found.__file__, line - 1)
    result = doctest.DocTestRunner(verbose=False).run(examples)
    assert result.attempted and not result.failed


def test_the_search_for_examples_misses_none():
    files = pathlib.Path(jaxbuf.__file__).parent.rglob("*.py")
    prompts = sum(x.read_text(encoding="utf-8").count(">>> ") for x in files)
    assert sum(x.values[2].count(">>> ") for x in DOCSTRINGS) == prompts > 0


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [x for x in targets if not (page.parent / x).exists()] == []
