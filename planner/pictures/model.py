"""A page that shows a model plan's load on each rank, and its costliest tensors."""

import itertools

import numpy as np

from planner.model.plan import ModelPlan
from planner.model.report import figure_rows, headline
from planner.pictures import markup
from planner.pictures.markup import tag
from planner.units import bytes_text

_WIDTH, _HALF, _MARGIN = 1080, 130, 70
_MOST_BARS = 1024
_MOST_TENSORS = 25


def _loads(plan: ModelPlan) -> str:
    """Return bars for each rank: bytes sent above the line, and bytes received below it."""
    ranks = plan.ranks
    together = -(-len(ranks) // _MOST_BARS)
    starts = range(0, len(ranks), together)
    step, scale = _WIDTH / len(starts), _HALF / (plan.busiest_bytes or 1)
    wide = step * 0.8 if step > 4 else step + 0.1  # thin bars overlap, or seams show
    parts = []
    for word, loads, colour in (
        ("sends", plan.sent_bytes, "#1f6feb"),
        ("receives", plan.received_bytes, "#d98324"),
    ):
        values = np.maximum.reduceat([loads[rank] for rank in ranks], starts).tolist()
        for index, (start, value) in enumerate(zip(starts, values)):
            top = -value * scale if word == "sends" else 0
            last = ranks[min(start + together, len(ranks)) - 1]
            who = f"rank {last}" if together == 1 else f"the busiest of {ranks[start]} to {last}"
            parts.append(
                f'<rect x="{index * step:.2f}" y="{top:.1f}" width="{wide:.2f}" fill="{colour}" '
                f'height="{value * scale:.1f}">'
                f"<title>{who} {word} {bytes_text(value)}</title></rect>"
            )
    floor = plan.floor_bytes * scale
    parts.append(
        f'<path d="M0 {-floor:.1f}H{_WIDTH}M0 {floor:.1f}H{_WIDTH}" stroke="#111" '
        'stroke-dasharray="5 4"/>'
    )
    most = bytes_text(plan.busiest_bytes)
    for y, label in ((-_HALF, most), (-_HALF / 2, "sent"), (_HALF / 2, "received"), (_HALF, most)):
        parts.append(f'<text x="-6" y="{y + 4}" text-anchor="end">{label}</text>')
    for index in range(0, len(starts), -(-len(starts) // 16)):
        x = index * step + wide / 2
        parts.append(
            f'<text x="{x:.1f}" y="{_HALF + 18}" text-anchor="middle">{ranks[starts[index]]}</text>'
        )
    box = f"{-_MARGIN} {-_HALF - 10} {_WIDTH + _MARGIN + 20} {2 * _HALF + 36}"
    each = "rank" if together == 1 else f"{together} ranks, showing the busiest"
    return (
        f'<svg viewBox="{box}" role="img" font-size="12" shape-rendering="crispEdges" '
        f'style="display:block;width:100%">{"".join(parts)}</svg>'
        + tag("small", f"One bar for each {each}. The dashed line is the floor for the busiest.")
    )


def _tensors(plan: ModelPlan) -> str:
    costliest = list(itertools.islice(plan.tensors.items(), _MOST_TENSORS))
    rows = [
        [name, f"{src.dtype.name}{list(src.shape)}", src, dst, bytes_text(moved)]
        for name, (src, dst, moved) in costliest
    ]
    bars = markup.bars([cost.moved_bytes for _, cost in costliest])
    return markup.table(["tensor", "shape", "from", "to", "moved"], rows, bars)


def model_page(plan: ModelPlan) -> str:
    """Return one self-contained HTML document."""
    parts = [
        tag("h1", headline(plan)),
        markup.table([], figure_rows(plan)),
        tag("h2", "Load on each rank"),
        _loads(plan),
        tag("h2", "Costliest tensors"),
        _tensors(plan),
    ]
    return markup.page(headline(plan), "".join(parts))
