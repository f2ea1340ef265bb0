"""Short tables of leaves, shapes and dtypes, as text and as HTML."""

import html
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxbuf._spec import path_of, show

Row = tuple[str, str, str]
_HEADER = ("leaf", "shape", "dtype")
_MOST_ROWS = 40


def rows(fields: Mapping[str, Any]) -> list[Row]:
    """One row for each leaf of each named pytree. A leaf need not be an array."""
    return [
        (
            show((name, *path_of(keys))),
            str(list(leaf.shape)) if hasattr(leaf, "shape") else "",
            str(getattr(leaf, "dtype", type(leaf).__name__)),
        )
        for name, tree in fields.items()
        for keys, leaf in jax.tree.leaves_with_path(tree)
    ]


class Table(NamedTuple):
    """A title over rows of name, shape and dtype."""

    title: str
    rows: list[Row]

    def _shown(self, most: int = _MOST_ROWS) -> list[Row]:
        hidden = len(self.rows) - most
        more = [(f"... and {hidden} more", "", "")] if hidden > 0 else []
        return [_HEADER, *self.rows[:most], *more]

    def text(self, most: int = _MOST_ROWS) -> str:
        shown = self._shown(most)
        name, shape = (max(len(row[column]) for row in shown) for column in (0, 1))
        lines = (f"  {row[0]:{name}}  {row[1]:{shape}}  {row[2]}".rstrip() for row in shown)
        return "\n".join([self.title, *lines])

    def html(self) -> str:
        def line(row: Row, tag: str) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in row)
            return f"<tr>{''.join(cells)}</tr>"

        header, *body = self._shown()
        lines = line(header, "th") + "".join(line(row, "td") for row in body)
        return f"<div><b>{html.escape(self.title)}</b><table>{lines}</table></div>"
