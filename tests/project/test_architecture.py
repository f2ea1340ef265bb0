"""The package's names, requirements and version. `make lint` checks its layers."""

import ast
import collections
import importlib.metadata
import itertools
import re
import sys
import tomllib

import jaxbuf
from tests.support import ROOT

PACKAGE = ROOT / "jaxbuf"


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


def test_no_two_classes_share_a_name():
    names = collections.Counter(x.name for _, x in nodes(".") if isinstance(x, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_all_that_is_imported_is_declared_and_the_reverse():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (
        project["optional-dependencies"][name] for name in ("vault", "lerobot", "gymnasium", "ray")
    )
    required = itertools.chain(project["dependencies"], *extras)
    declared = {re.match(r"[a-z]+", x)[0].replace("pillow", "PIL") for x in required}
    imported = {x.split(".")[0] for x in imports(".")} - {"jaxbuf", *sys.stdlib_module_names}
    assert imported == declared


def test_the_version_is_the_installed_one():
    assert jaxbuf.__version__ == importlib.metadata.version("jaxbuf")
