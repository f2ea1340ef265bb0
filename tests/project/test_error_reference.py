"""Each message that docs/reference/errors.md quotes is the beginning of a string in the package.

A quote is one paragraph of a `text` block. It may begin with the name of an exception or a warning,
and `...` stands for any text. The package is only parsed, so nothing is compiled.
"""

import ast
import re
from typing import NamedTuple

import pytest

from tests.support import ROOT

PAGE = (ROOT / "docs/reference/errors.md").read_text(encoding="utf-8")
FIELD = "\0"
"""Stands for a field of an f-string. Only `...` matches it."""


class Message(NamedTuple):
    text: str
    kind: str | None
    """The exception or warning, or None if the string is not written inside a call that tells."""


def kind_of(call):
    name = ast.unparse(call.func)
    if name == "warnings.warn":
        return "UserWarning"
    return name if re.fullmatch(r"[A-Z]\w*Error", name) else None


def messages_in(node, kind=None):
    """Yields the strings under a node of a syntax tree, except for docstrings."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return
        case ast.Constant(value=str(text)):
            yield Message(text, kind)
        case ast.JoinedStr(values=parts):
            texts = (part.value if isinstance(part, ast.Constant) else FIELD for part in parts)
            yield Message("".join(texts), kind)
        case _:
            if isinstance(node, ast.Call):
                kind = kind_of(node) or kind
            for child in ast.iter_child_nodes(node):
                yield from messages_in(child, kind)


def quotes_in(text):
    blocks = re.findall(r"^```text\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [" ".join(quote.split()) for block in blocks for quote in block.split("\n\n")]


def is_quoted_from(quote, messages):
    kind, text = re.fullmatch(r"(?:(\w+(?:Error|Warning)): )?(.*)", quote).groups()
    pattern = re.compile(".*".join(map(re.escape, text.split("..."))))
    candidates = (x for x in messages if kind is None or x.kind in (kind, None))
    return any(pattern.match(x.text) for x in candidates)


@pytest.fixture(scope="module")
def messages():
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "jaxbuf").rglob("*.py"))
    return [message for source in sources for message in messages_in(ast.parse(source))]


def test_each_quoted_message_is_in_the_source(messages):
    assert [quote for quote in quotes_in(PAGE) if not is_quoted_from(quote, messages)] == []


def test_each_entry_has_a_message_a_cause_and_a_fix():
    with_messages, _ = PAGE.split("\n## Problems with no message\n")
    entries = with_messages.split("\n### ")[1:]
    assert entries
    for entry in entries:
        assert quotes_in(entry) and "**Cause.**" in entry and "**Fix.**" in entry, entry


@pytest.mark.parametrize(
    ("quote", "matches"),
    [
        ("ValueError: The ring has ... rows. Raise the capacity.", True),
        ("The ring has ...", True),
        ("... Raise the capacity.", True),
        ("ValueError: The ring holds ... rows.", False),
        ("TypeError: The ring has ... rows.", False),
        ("The ring has 8 rows.", False),
        ("Raise the capacity.", False),
        ("... Raise the capacity. ... rows", False),
        ("Checks the ring.", False),
    ],
)
def test_a_quote_that_has_drifted_is_noticed(quote, matches):
    source = """
def check(rows):
    "Checks the ring."
    raise ValueError(f"The ring has {rows} rows. " "Raise the capacity.")
"""
    assert is_quoted_from(quote, list(messages_in(ast.parse(source)))) == matches
