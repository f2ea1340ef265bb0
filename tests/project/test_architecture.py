"""The package keeps to what docs/architecture.md says of it."""

import ast
import collections
import importlib.metadata
import re
import sys
import tomllib

import jaxbuf
from tests.support import ROOT

PACKAGE = ROOT / "jaxbuf"
PARTS = ("_views", "_samplers", "_storage")


def nodes(*folders):
    paths = [path for folder in folders for path in (PACKAGE / folder).rglob("*.py")]
    assert paths
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imports(*folders):
    found = set()
    for _, node in nodes(*folders):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found.update(prefix + x.name for x in node.names)
    return found


def test_parts_know_neither_each_other_nor_how_they_are_ordered():
    for part in PARTS:
        others = tuple(f"jaxbuf.{x}" for x in (*PARTS, "_runtime", "_checkpoint") if x != part)
        assert not [x for x in imports(part) if x.startswith(others)]
        text = "".join(path.read_text() for path in (PACKAGE / part).glob("*.py"))
        assert not re.findall(r"\b(?:fence|done|vary|ordering|after_reads|wait_for)\b", text)


def test_the_outer_packages_use_one_door():
    reached = [
        f"{path.name}: {ast.unparse(node)}"
        for path, node in nodes("_checkpoint", "_stateful", "datasets")
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_[a-z]\w*", node.attr)
        and re.search(r"(buffer|state|given|view|sampler|storage)$", ast.unparse(node.value))
    ]
    assert reached == []


def test_no_two_classes_share_a_name():
    names = collections.Counter(x.name for _, x in nodes(".") if isinstance(x, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_all_that_is_imported_is_declared_and_the_reverse():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = [*project["dependencies"], *project["optional-dependencies"]["vault"]]
    declared = {re.match(r"[a-z]+", x)[0] for x in required}
    imported = {x.split(".")[0] for x in imports(".")} - {"jaxbuf", *sys.stdlib_module_names}
    assert imported == declared


def test_the_version_is_the_installed_one():
    assert jaxbuf.__version__ == importlib.metadata.version("jaxbuf")
