"""The pieces that pages are made of. Every function here escapes the text that it is given."""

from collections.abc import Iterable, Sequence
from html import escape

from planner.units import printable

STYLE = """<style>
.reshard{font:14px/1.45 system-ui,sans-serif;color:#1b1f24;background:#fff;max-width:1180px;
 margin:0 auto;padding:16px}
.reshard h1{font-size:20px;margin:0 0 4px;overflow-wrap:anywhere}
.reshard h2{font-size:16px;margin:20px 0 8px}
.reshard p{margin:6px 0;overflow-wrap:anywhere}
.reshard small{color:#57606a}
.reshard table{border-collapse:collapse}
.reshard td,.reshard th{padding:3px 14px 3px 0;text-align:left;border-bottom:1px solid #e3e6ea;
 overflow-wrap:anywhere}
.reshard .bar{height:12px;background:#9aa7b5;min-width:1px}
.reshard .bar.own{background:#1f6feb}
.reshard .row{display:flex;flex-wrap:wrap;gap:24px;align-items:flex-start}
.reshard .row>div{width:360px;max-width:100%}
.reshard button{font:inherit;padding:4px 10px;margin:0 6px 6px 0;border:1px solid #b6bec8;
 border-radius:6px;background:#fff;color:inherit;cursor:pointer}
.reshard button[aria-pressed=true]{background:#1f6feb;border-color:#1f6feb;color:#fff}
.reshard [hidden]{display:none}
</style>"""


def text(value: object, longest: int = 300) -> str:
    """Return any value as HTML text."""
    plain = printable(str(value)[: longest + 1])
    return escape(plain if len(plain) <= longest else plain[:longest] + "...")


def tag(name: str, value: object) -> str:
    """Return an element that holds text."""
    return f"<{name}>{text(value)}</{name}>"


def table(head: Sequence[str], rows: Iterable[Sequence[object]], bars: Sequence[str] = ()) -> str:
    """Return a table of text, with one of `bars` at the end of each row if they are given."""
    lines = ["".join(tag("th", cell) for cell in head)]
    for index, row in enumerate(rows):
        last = f'<td style="width:240px">{bars[index]}</td>' if bars else ""
        lines.append("".join(tag("td", cell) for cell in row) + last)
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def bars(values: Sequence[float], own: int | None = None) -> list[str]:
    """Return a bar for each value, with that at index `own` picked out."""
    most = max(values, default=0) or 1
    return [
        f'<div class="bar{" own" * (index == own)}" style="width:{100 * value / most:.1f}%"></div>'
        for index, value in enumerate(values)
    ]


def fragment(body: str) -> str:
    """Return markup with its style, to put inside a page or a notebook."""
    return f'{STYLE}<div class="reshard">{body}</div>'


def page(title: str, body: str, script: str = "") -> str:
    """Return a whole document."""
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<link rel="icon" href="data:,">{tag("title", title)}</head>'
        f"<body>{fragment(body)}{script}</body></html>\n"
    )
