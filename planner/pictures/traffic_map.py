"""A map of the bytes that each rank sends to each other in one step."""

import numpy as np

from placements.mesh import Ints
from placements.split import merged
from planner.pictures.markup import tag
from planner.steps.step import Step
from planner.units import bytes_text

MAX_MESSAGES = 2_200_000
_MOST_ROWS = 128
_MOST_RUNS = 6000  # of equal shade; this bounds the size of the page
_SHADES = 6


def _matrix(step: Step, ranks: Ints, width: int) -> np.ndarray:
    """Return the bytes between bins of `width` ranks."""
    bins = {rank: index // width for index, rank in enumerate(ranks.tolist())}
    rows = [[0] * (max(bins.values()) + 1) for _ in range(0, len(ranks), width)]
    for sender, receiver, start, stop, _ in step.routing.messages():
        rows[bins[sender]][bins[receiver]] += stop - start
    matrix: np.ndarray = np.array(rows, float) * step.layout.dtype.itemsize
    return matrix + matrix.T if step.traits.returns else matrix


def _shaded_runs(matrix: np.ndarray) -> list[list[str]]:
    """Return, for each shade, path commands for its horizontal runs of cells."""
    shades = np.ceil(matrix / (matrix.max() or 1) * _SHADES).astype(int)
    paths: list[list[str]] = [[] for _ in range(_SHADES + 1)]
    for y, row in enumerate(shades):
        edges = np.flatnonzero(np.diff(row, prepend=-1, append=-1)).tolist()
        for start, stop in zip(edges, edges[1:]):
            paths[row[start]].append(f"M{start} {y}h{stop - start}v1H{start}z")
    return paths[1:]


def traffic_map(step: Step, number: int) -> str:
    """Return the map, with senders down and receivers across."""
    ranks = merged(step.before.mesh.mesh.ravel(), step.layout.mesh.mesh.ravel())
    if len(ranks) * step.routing.peers() > MAX_MESSAGES:
        return tag("p", "This step has too many messages to map.")
    width = -(-len(ranks) // _MOST_ROWS)
    matrix = _matrix(step, ranks, width)
    while sum(map(len, paths := _shaded_runs(matrix))) > _MOST_RUNS:
        pairs = np.arange(0, len(matrix), 2)
        matrix, width = np.add.reduceat(np.add.reduceat(matrix, pairs), pairs, 1), width * 2
    count = len(matrix)
    parts = [f'<rect width="{count}" height="{count}" fill="var(--panel)"/>']
    for shade, path in enumerate(paths, 1):
        strength = f"{0.1 + 0.9 * shade / _SHADES:.2f}"
        parts.append(f'<path fill="var(--own)" fill-opacity="{strength}" d="{"".join(path)}"/>')
    if count <= 16:
        parts += [
            f'<rect x="{x}" y="{y}" width="1" height="1" fill="#0000" stroke="var(--paper)" '
            f'stroke-width=".04">'
            f"<title>{ranks[y]} to {ranks[x]}: {bytes_text(int(size))}</title></rect>"
            for (y, x), size in np.ndenumerate(matrix)
        ]
    font = count / 32
    for index in range(0, count, 1 if count <= 16 else -(-count // 8)):
        rank, at = ranks[index * width], index + 0.5
        parts.append(f'<text x="{at}" y="{-font / 2:g}" text-anchor="middle">{rank}</text>')
        parts.append(
            f'<text x="{-font / 2:g}" y="{at + font / 3:g}" text-anchor="end">{rank}</text>'
        )
    margin = font * (len(str(ranks[-1])) * 0.65 + 1)
    cell = "one pair of ranks" if width == 1 else f"{width} by {width} ranks"
    note = f"A cell is {cell}, and the strongest colour is {bytes_text(int(matrix.max()))}."
    return (
        f"<div>step {number}: senders down, receivers across</div>"
        f'<svg role="img" aria-label="The bytes between {len(ranks)} ranks in step {number}. '
        f'{note}" '
        f'fill="currentColor" font-size="{font:g}" '
        f'viewBox="{-margin:g} {-2 * font:g} {count + margin + font:g} {count + 2 * font:g}" '
        f'font-family="monospace">{"".join(parts)}</svg>'
        f"{tag('small', note)}"
    )
