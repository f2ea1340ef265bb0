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
    """A titled table with the name, shape and dtype of some leaves, as text or as HTML."""

    title: str
    rows: list[TableLine]

    def _shown(self, most: int = _MOST_ROWS) -> list[TableLine]:
        """Returns the header and the first `most` lines, and a line that counts any others."""
        hidden = len(self.rows) - most
        more = [(f"... and {hidden} more", "", "")] if hidden > 0 else []
        return [_HEADER, *self.rows[:most], *more]

    def text(self, most: int = _MOST_ROWS) -> str:
        shown = self._shown(most)
        name_width = max(len(name) for name, _, _ in shown)
        shape_width = max(len(shape) for _, shape, _ in shown)
        lines = (
            f"  {name:{name_width}}  {shape:{shape_width}}  {dtype}".rstrip()
            for name, shape, dtype in shown
        )
        return "\n".join([self.title, *lines])

    def html(self) -> str:
        def line(row: TableLine, tag: str) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in row)
            return f"<tr>{''.join(cells)}</tr>"

        header, *body = self._shown()
        lines = line(header, "th") + "".join(line(row, "td") for row in body)
        return f"<div><b>{html.escape(self.title)}</b><table>{lines}</table></div>"


def show_bytes(nbytes: int) -> str:
    """Formats a size for a message, in decimal units such as "1.5 GB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} bytes"


def progress(label: str, unit: str, items: Any = None, **options: Any) -> Any:
    """Returns a progress bar on standard error that stays silent for the first second."""
    return tqdm.tqdm(items, desc=label, unit=f" {unit}", delay=_QUIET_SECONDS, **options)
