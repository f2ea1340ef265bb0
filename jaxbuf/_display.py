"""What users see: tables of leaves as text and as HTML, sizes, and progress bars."""

import html
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import tqdm

from jaxbuf._step.spec import path_of, show

TableLine = tuple[str, str, str]
_HEADER = ("leaf", "shape", "dtype")
_MOST_ROWS = 40
_QUIET_SECONDS = 1.0


def rows(fields: Mapping[str, Any]) -> list[TableLine]:
    """Returns a table line for each leaf of each named pytree. A leaf need not be an array."""
    return [
        (
            show((name, *path_of(keys))),
            str(list(leaf.shape)) if hasattr(leaf, "shape") else "",
            str(getattr(leaf, "dtype", type(leaf).__name__)),
        )
        for name, tree in fields.items()
        for keys, leaf in jax.tree.leaves_with_path(tree)
    ]


class LeafTable(NamedTuple):
    title: str
    rows: list[TableLine]

    def _shown(self, most: int = _MOST_ROWS) -> list[TableLine]:
        hidden = len(self.rows) - most
        more = [(f"... and {hidden} more", "", "")] if hidden > 0 else []
        return [_HEADER, *self.rows[:most], *more]

    def text(self, most: int = _MOST_ROWS) -> str:
        shown = self._shown(most)
        name, shape = (max(len(row[column]) for row in shown) for column in (0, 1))
        lines = (f"  {row[0]:{name}}  {row[1]:{shape}}  {row[2]}".rstrip() for row in shown)
        return "\n".join([self.title, *lines])

    def html(self) -> str:
        def line(row: TableLine, tag: str) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in row)
            return f"<tr>{''.join(cells)}</tr>"

        header, *body = self._shown()
        lines = line(header, "th") + "".join(line(row, "td") for row in body)
        return f"<div><b>{html.escape(self.title)}</b><table>{lines}</table></div>"


def show_bytes(nbytes: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} bytes"


def progress(label: str, unit: str, items: Any = None, **options: Any) -> Any:
    """Returns a progress bar on standard error that stays silent for the first second."""
    return tqdm.tqdm(items, desc=label, unit=f" {unit}", delay=_QUIET_SECONDS, **options)
