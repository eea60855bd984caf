"""The lines and tables of a report as HTML. Names stay text."""

from collections.abc import Iterable
from html import escape

from rich.console import Group, RenderableType
from rich.table import Table


def html_of(parts: Iterable[RenderableType], is_simulated: bool) -> str:
    opening = "<p><b>The GPU activity is simulated.</b></p>" * is_simulated
    # The classes keep MathJax from reading a name with two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{opening}{"".join(map(_html, parts))}</div>'


def _html(part: RenderableType) -> str:
    if isinstance(part, Group):
        return "".join(map(_html, part.renderables))
    if not isinstance(part, Table):
        return f"<p>{escape(str(part))}</p>"

    def row(tag: str, cells: Iterable[RenderableType]) -> str:
        own = (
            f'<{tag} style="text-align: {column.justify}">{escape(str(cell))}</{tag}>'
            for column, cell in zip(part.columns, cells, strict=True)
        )
        return f"<tr>{''.join(own)}</tr>"

    head = row("th", (column.header for column in part.columns))
    body = (row("td", cells) for cells in zip(*(own.cells for own in part.columns), strict=True))
    return f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"
