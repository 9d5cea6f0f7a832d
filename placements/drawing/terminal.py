"""Draw a grid with plain characters."""

import colorsys
import itertools
import math

from placements.drawing.grid import Grid
from placements.split import Segments

_MOST_ROWS = 16
_LONGEST_LABEL = 24


def _shown(segments: Segments, most: int) -> list[int | None]:
    """Return the segments to draw. None stands for those that are left out of the middle."""
    count = len(segments.owner)
    if count <= most:
        return list(range(count))
    return [*range(max(1, most - 2)), None, count - 1]


def _extents(segments: Segments, shown: list[int | None], least: int, room: int) -> list[int]:
    """Return sizes in proportion to the lengths, as far as `least` each and `room` allow."""
    lengths = [0 if i is None else int(segments.bounds[i + 1] - segments.bounds[i]) for i in shown]
    scale = (least + 1) / min(filter(None, lengths))
    while True:
        sizes = [max(least, round(length * scale) - 1) for length in lengths]
        if sum(sizes) + len(sizes) <= room or max(sizes) == least:
            return sizes
        scale *= 0.95


def _painted(text: str, hue: int) -> str:
    red, green, blue = (round(5 * c) for c in colorsys.hls_to_rgb(hue / 360, 0.72, 0.9))
    return f"\x1b[38;5;16;48;5;{16 + 36 * red + 6 * green + blue}m{text}\x1b[0m"


def draw(grid: Grid, *, width: int = 80, colour: bool = False) -> str:
    """Return the cells with their ranks, the indices along the edges, and the grid's notes."""
    if not math.prod(grid.layout.shape):
        return "\n".join(grid.notes())
    margin = len(str(grid.rows.bounds[-1])) + 1 if len(grid.dims) == 2 else 0
    room = width - margin - len(str(grid.columns.bounds[-1]))
    rows, count = _shown(grid.rows, _MOST_ROWS), len(grid.columns.owner)
    longest = min(_LONGEST_LABEL, max(room // count - 3, min(12, room // 3 - 3)))
    corners = [grid.label(grid.holders(r, c), longest) for r in (0, -1) for c in (0, -1)]
    least = max(3, len(str(grid.columns.bounds[-1])), *(len(label) + 2 for label in corners))
    columns = _shown(grid.columns, max(3, room // (least + 1)))
    widths = _extents(grid.columns, columns, least, room)
    heights = _extents(grid.rows, rows, 1, max(24, 2 * len(rows)))

    def starts(segments: Segments, shown: list[int | None]) -> list[str]:
        after = [0, *(None if i is None else i + 1 for i in shown)]
        edges = [b if a is None else a for a, b in zip([*shown, len(segments.owner)], after)]
        return [str(segments.bounds[edge]) for edge in edges]

    def cell(row: int | None, column: int | None, size: int, labelled: bool) -> str:
        if row is None or column is None:
            return ("..." if labelled else "").center(size)
        holders = grid.holders(row, column)
        text = (grid.label(holders, size) if labelled else "").center(size)
        return _painted(text, grid.hue(holders[0][0])) if colour else text

    rule = "+" + "+".join("-" * size for size in widths) + "+"
    heads = itertools.zip_longest(starts(grid.columns, columns), widths, fillvalue=0)
    heading = " " * margin + "".join(f"{head:<{int(size) + 1}}" for head, size in heads)
    lines = [heading] if grid.dims else []
    edges = [f"{start:>{margin - 1}} " if margin else "" for start in starts(grid.rows, rows)]
    for row, height, edge in zip(rows, heights, edges):
        lines.append(edge + rule)
        for line in range(height):
            cells = (cell(row, c, size, line == height // 2) for c, size in zip(columns, widths))
            lines.append(" " * margin + "|" + "|".join(cells) + "|")
    lines.append(edges[-1] + rule)
    notes = grid.notes()
    if None in rows + columns:
        notes.append(f"... stands for more blocks; there are {len(grid.rows.owner)} by {count}")
    return "\n".join([*lines, "", *notes])
