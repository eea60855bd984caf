"""The lines and tables of a diff as GitHub's Markdown. Names stay text."""

import re
from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.table import Table


def markdown_of(parts: Iterable[RenderableType]) -> str:
    """Only a table's first column may hold names, since the rest is not escaped."""
    return "\n\n".join(map(_markdown, parts))


def _markdown(part: RenderableType) -> str:
    if isinstance(part, Group):
        return "  \n".join(map(_markdown, part.renderables))
    if not isinstance(part, Table):
        return f"**{part}**" if "bold" in str(getattr(part, "style", "")) else str(part)
    rows = [
        [str(column.header) for column in part.columns],
        [":--", *["--:"] * (len(part.columns) - 1)],
    ]
    for name, *numbers in zip(*(column.cells for column in part.columns), strict=True):
        rows.append([_code(str(name)) if rows[0][0] else str(name), *map(str, numbers)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _code(name: str) -> str:
    """In a code span, a name can be no link, no HTML and no mention."""
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    # A table's reader takes a backslash before a bar as its escape, and would end the cell.
    name = re.sub(r"(\\*)\|", lambda found: "\\x5c" * len(found[1]) + "\\|", name)
    return f"{fence} {name} {fence}" if "`" in name else f"`{name or ' '}`"
