"""The pieces that pages are made of. Every function here escapes the text that it is given."""

import json
import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from placements.text.writing import cut_short
from planner.units import printable

_SHORT_CELL = 24  # characters; a longer cell may wrap
_FEW_LINES = 4
_LONG_STRETCH = re.compile(r"\S{17,}")  # with no space, so a browser would not break it well
# A word or a number such as 1.5, with the marks that follow it. No real word has 40 letters.
_PIECE = re.compile(r"(?:\w|(?<=\d)[.-](?=\d)){1,40}\W{0,4}|\W{1,4}")
# A number with its unit, or a range such as 0-3. A browser would break a line inside either.
_FIGURE = re.compile(r"\b(?:\d[\d.,]{0,9} (?:[KMGTPE]iB|B|[mun]?s)|\d{1,9}-\d{1,9})\b")
_PAGE_STYLE = (
    "body{margin:0;background:#fff;color-scheme:light dark}"
    "@media(prefers-color-scheme:dark){body{background:#12161b}}"
)


def _asset(name: str) -> str:
    return resources.files("planner.pictures").joinpath(name).read_text(encoding="utf-8")


def _plain(value: object, longest: int) -> str:
    """Return any value as at most `longest` printable characters, not yet escaped."""
    return cut_short(printable(str(value)[: longest + 1]), longest)


def text(value: object, longest: int = 300) -> str:
    """Return any value as HTML text."""
    return escape(_plain(value, longest))


def pieces(value: object, longest: int = 300) -> list[str]:
    """Return a value's text, split where a line may break although there is no space.

    >>> pieces("see model.layers.0.mlp.up_proj")
    ['see model.', 'layers.', '0.', 'mlp.', 'up_proj']
    """
    plain = _plain(value, longest)
    # A printable text has no line ends, so they can mark the places.
    return _LONG_STRETCH.sub(lambda long: "\n".join(_PIECE.findall(long[0])), plain).split("\n")


def flowing(value: object, longest: int = 300) -> str:
    """Return any value as HTML whose lines break between words and numbers."""
    html = "<wbr>".join(map(escape, pieces(value, longest)))
    return _FIGURE.sub(r'<span class="figure">\g<0></span>', html)


def tag(name: str, value: object, longest: int = 300) -> str:
    """Return an element that holds text."""
    return f"<{name}>{flowing(value, longest)}</{name}>"


def folded(summary: str, rest: str) -> str:
    """Return a few words that open to show more."""
    return f"<details>{tag('summary', summary)}{flowing(rest, len(rest))}</details>"


def facts(rows: Iterable[Sequence[object]]) -> str:
    """Return a list of names, each with its value."""
    return "<dl>" + "".join(tag("dt", name) + tag("dd", value) for name, value in rows) + "</dl>"


def _cell(column: str, value: object) -> str:
    """Return a cell. A list has a line for each item, and folds all but the first few away."""
    lines = [str(line) for line in value] if isinstance(value, list) else [str(value)]
    is_long = max(map(len, lines)) > _SHORT_CELL
    shown = [flowing(line) if is_long else text(line) for line in lines]
    body = "<br>".join(shown[:_FEW_LINES])
    if rest := shown[_FEW_LINES:]:
        body += f"<details><summary>and {len(rest):,} more</summary>{'<br>'.join(rest)}</details>"
    style = ' class="long"' if is_long else ""
    return f'<td data-name="{text(column)}"{style}>{body}</td>'


def table(head: Sequence[str], rows: Iterable[Sequence[object]], bars: Sequence[str] = ()) -> str:
    """Return a table of text, with one of `bars` at the end of each row if they are given."""
    lines = []
    for index, row in enumerate(rows):
        cells = [_cell(name, cell) for name, cell in zip(head, row)]
        last = f'<td class="bars" aria-hidden="true">{bars[index]}</td>' if bars else ""
        lines.append(f"<tr>{''.join(cells)}{last}</tr>")
    names = "".join(f'<th scope="col">{text(name)}</th>' for name in head)
    body = "".join(lines)
    return f'<table class="wide"><thead><tr>{names}</tr></thead><tbody>{body}</tbody></table>'


def bars(values: Sequence[float], own: int | None = None) -> list[str]:
    """Return a bar for each value, with that at index `own` picked out."""
    most = max(values, default=0) or 1
    found = []
    for index, value in enumerate(values):
        classes = "bar own" if index == own else "bar"
        found.append(f'<div class="{classes}" style="width:{100 * value / most:.1f}%"></div>')
    return found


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
        f'<link rel="icon" href="data:,"><title>{text(title)}</title>'
        f"<style>{_PAGE_STYLE}</style></head>"
        f"<body><main>{fragment(body)}</main>{scripts}</body></html>\n"
    )
