"""Draw a grid as SVG, in an HTML figure that needs no style sheet."""

import html
import itertools
import math

from placements.drawing.grid import Grid
from placements.split import Segments
from placements.text.layout_writing import layout_text
from placements.text.writing import cut_short

_SIDE = 360
_MOST_CELLS = 1024
_HATCH = (
    '<div style="position:absolute;inset:0;pointer-events:none;'
    'background:repeating-linear-gradient(45deg,#0002 0 1px,#0000 1px 7px)"></div>'
)


def _bands(segments: Segments, count: int, extent: int) -> list[tuple[int, float, float]]:
    """Return (segment, start, size) in pixels, for the first `count` segments."""
    pixels = (segments.bounds[: count + 1] / segments.bounds[count] * extent).round(2).tolist()
    return [(i, a, round(b - a, 2)) for i, (a, b) in enumerate(itertools.pairwise(pixels))]


def _cells(grid: Grid, height: int, most_cells: int) -> tuple[str, list[str]]:
    """Return the cells, and a note if they are only the first of them."""
    counts = [len(grid.rows.owner), len(grid.columns.owner)]
    most = list(counts)
    while math.prod(most) > most_cells:
        most[most.index(max(most))] = (max(most) + 1) // 2
    rows, columns = _bands(grid.rows, most[0], height), _bands(grid.columns, most[1], _SIDE)
    parts = []
    for (row, y, tall), (column, x, wide) in itertools.product(rows, columns):
        holders = grid.holders(row, column)
        outline = ' stroke="#fff"' if min(tall, wide) > 4 else ""
        parts.append(
            f'<rect x="{x:g}" y="{y:g}" width="{wide:g}" height="{tall:g}"{outline} '
            f'fill="hsl({grid.hue(holders[0][0])} 65% 78%)">'
            f"<title>{grid.label(holders, 32)}</title></rect>"
        )
        if (
            tall >= 14
            and wide >= 14
            and len(label := grid.label(holders, int(wide / 7))) * 7 <= wide
        ):
            parts.append(f'<text x="{x + wide / 2:g}" y="{y + tall / 2 + 4:g}">{label}</text>')
    if most == counts:
        return "".join(parts), []
    corner = [f":{grid.rows.bounds[most[0]]}", f":{grid.columns.bounds[most[1]]}"]
    note = f"too many blocks to draw, so this is only [{', '.join(corner[2 - len(grid.dims) :])}]"
    return "".join(parts), [note]


def figure(grid: Grid, title: str = "", most_cells: int = _MOST_CELLS) -> str:
    """Return the tensor coloured by its first owner, hatched if Partial, with a caption."""
    layout, notes, picture = grid.layout, grid.notes(), ""
    texts = layout_text(layout, short=True), str(layout.mesh)
    name, mesh = (html.escape(cut_short(text, 160)) for text in texts)
    if math.prod(layout.shape):
        height = _SIDE if len(grid.dims) == 2 else 60
        cells, left_out = _cells(grid, height, most_cells)
        notes += left_out
        hatch = _HATCH if layout.partial_axes else ""
        picture = (
            f'<div style="position:relative"><svg viewBox="0 0 {_SIDE} {height}" role="img" '
            f'aria-label="The ranks that hold each block of {name}" '
            'style="display:block;width:100%" font-family="monospace" font-size="11" '
            f'text-anchor="middle" fill="#111">{cells}</svg>'
            f"{hatch}</div>"
        )
    remarks = html.escape("; ".join(notes))
    return (
        f'<figure style="margin:0;width:{_SIDE}px;max-width:100%;overflow-wrap:break-word">'
        f"<figcaption>{html.escape(title)} <b><code>{name}</code></b> on <code>{mesh}</code>"
        f'</figcaption>{picture}<small style="display:block">{remarks}</small></figure>'
    )
