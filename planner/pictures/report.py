"""A page for a report in sections, such as the audit of a training step."""

from collections.abc import Sequence

from planner.pictures import markup
from planner.pictures.markup import tag
from planner.sections import Section


def _body(sections: Sequence[Section]) -> str:
    parts: list[str] = []
    for title, rows, _, sizes, code, notes in sections:
        parts.append(tag("h2" if parts else "h1", title) if title else "")
        if rows:
            parts.append(markup.table(rows[0], rows[1:], markup.bars(sizes)))
        parts += [tag("p", place) + tag("pre", line, 2000) for place, line in code]
        parts += [tag("p", note, 2000) for note in notes]
    return "".join(parts)


def report_html(sections: Sequence[Section], *, whole_page: bool) -> str:
    """Return one self-contained document, or else a fragment for a notebook."""
    body = _body(sections)
    return markup.page(sections[0].title, body) if whole_page else markup.fragment(body)
