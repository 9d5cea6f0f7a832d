"""A report as sections, which the terminal and a page both show, so that they cannot disagree."""

from collections.abc import Sequence
from typing import NamedTuple

from planner.units import printable, table_text


class Section(NamedTuple):
    """A title, and below it whichever of these there are: a table, lines of code, sentences."""

    title: str = ""
    rows: Sequence[Sequence[str]] = ()  # the first is the table's heading
    right: Sequence[int] = ()  # the columns that hold figures
    sizes: Sequence[float] = ()  # for each further row, what its bar on a page shows
    code: Sequence[tuple[str, str]] = ()  # a place in the source, and what to paste there
    notes: Sequence[str] = ()


def sections_text(sections: Sequence[Section]) -> str:
    """Return the sections as plain text."""
    parts = []
    for title, rows, right, _, code, notes in sections:
        lines = [title, table_text(rows, right=right) if rows else ""]
        lines += [f"{printable(place)}\n    {line}" for place, line in code]
        parts.append("\n".join(filter(None, [*lines, *notes])))
    return "\n\n".join(parts)
