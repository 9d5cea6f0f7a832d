"""The pieces that pages are made of. Every function here escapes the text that it is given."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from planner.units import printable

_SHORT_CELL = 24  # characters; a longer cell may wrap
_PAGE_STYLE = (
    "body{margin:0;background:#fff;color-scheme:light dark}"
    "@media(prefers-color-scheme:dark){body{background:#12161b}}"
)


def _asset(name: str) -> str:
    return resources.files("planner.pictures").joinpath(name).read_text(encoding="utf-8")


def text(value: object, longest: int = 300) -> str:
    """Return any value as HTML text."""
    plain = printable(str(value)[: longest + 1])
    return escape(plain if len(plain) <= longest else plain[:longest] + "...")


def tag(name: str, value: object, longest: int = 300) -> str:
    """Return an element that holds text."""
    return f"<{name}>{text(value, longest)}</{name}>"


def facts(rows: Iterable[Sequence[object]]) -> str:
    """Return a list of names, each with its value."""
    return "<dl>" + "".join(tag("dt", name) + tag("dd", value) for name, value in rows) + "</dl>"


def table(head: Sequence[str], rows: Iterable[Sequence[object]], bars: Sequence[str] = ()) -> str:
    """Return a table of text, with one of `bars` at the end of each row if they are given."""
    lines = []
    for index, row in enumerate(rows):
        cells = [
            f'<td data-name="{text(name)}"{" class=long" * (len(str(cell)) > _SHORT_CELL)}>'
            f"{text(cell)}</td>"
            for name, cell in zip(head, row)
        ]
        last = f'<td class="bars" aria-hidden="true">{bars[index]}</td>' if bars else ""
        lines.append(f"<tr>{''.join(cells)}{last}</tr>")
    names = "".join(f'<th scope="col">{text(name)}</th>' for name in head)
    body = "".join(lines)
    return f'<table class="wide"><thead><tr>{names}</tr></thead><tbody>{body}</tbody></table>'


def bars(values: Sequence[float], own: int | None = None) -> list[str]:
    """Return a bar for each value, with that at index `own` picked out."""
    most = max(values, default=0) or 1
    return [
        f'<div class="bar{" own" * (index == own)}" style="width:{100 * value / most:.1f}%"></div>'
        for index, value in enumerate(values)
    ]


def script(data: object, *files: str) -> str:
    """Return the scripts in these files of this folder, after a constant `data` for them."""
    constant = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (
        f'<script>"use strict";\nconst data = {constant};\n{"".join(map(_asset, files))}</script>'
    )


def fragment(body: str) -> str:
    """Return markup with its style, to put inside a page or a notebook."""
    return f'<style>{_asset("style.css")}</style><div class="reshard">{body}</div>'


def page(title: str, body: str, scripts: str = "") -> str:
    """Return a whole document."""
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<link rel="icon" href="data:,">{tag("title", title)}<style>{_PAGE_STYLE}</style></head>'
        f"<body><main>{fragment(body)}</main>{scripts}</body></html>\n"
    )
