"""A page that shows a model plan's load on each rank, and its costliest tensors."""

from collections.abc import Sequence

import numpy as np

from placements.ranks import rank_runs, ranks_text
from planner.model.plans.costliest import HEAD, costliest_rows
from planner.model.plans.report import busiest_ranks, figure_rows, headline, rank_rows
from planner.model.plans.value import ModelPlan
from planner.pictures import markup
from planner.pictures.markup import tag
from planner.units import bytes_text

_HALF = 100  # the height of the busiest rank's bar, in the picture's own units
_MOST_BARS = 256
_MOST_NAMES = 1000  # in one row, beside the count of all its tensors


def _loads(plan: ModelPlan) -> str:
    """Return bars for each rank: bytes sent above the line, and bytes received below it.

    The picture stretches to any width, so its words stand outside it.
    """
    ranks, busiest = plan.ranks, busiest_ranks(plan)
    together = -(-len(ranks) // _MOST_BARS)
    starts = range(0, len(ranks), together)
    scale = _HALF / plan.busiest_bytes
    wide = 0.8 if len(starts) <= 64 else 1.05  # thin bars overlap, or seams would show
    parts = []
    for word, loads, colour in (
        ("sends", plan.sent_bytes, "var(--own)"),
        ("receives", plan.received_bytes, "var(--received)"),
    ):
        values = np.maximum.reduceat([loads[rank] for rank in ranks], starts).tolist()
        for index, (start, value) in enumerate(zip(starts, values)):
            top = -value * scale if word == "sends" else 0
            last = ranks[min(start + together, len(ranks)) - 1]
            who = f"rank {last}" if together == 1 else f"the busiest of {ranks[start]} to {last}"
            parts.append(
                f'<rect x="{index + 0.5 - wide / 2:g}" y="{top:.1f}" width="{wide}" '
                f'fill="{colour}" height="{value * scale:.1f}">'
                f"<title>{who} {word} {bytes_text(value)}</title></rect>"
            )
    floor, count = plan.floor_bytes * scale, len(starts)
    line = 'fill="none" vector-effect="non-scaling-stroke"'
    if floor:
        path = f"M0 {-floor:.1f}H{count}M0 {floor:.1f}H{count}"
        parts.append(f'<path d="{path}" {line} stroke="currentColor" stroke-dasharray="5 4"/>')
    marked = rank_runs((np.searchsorted(ranks, busiest) // together).tolist())
    frame = "".join(f"M{a} {-_HALF - 3}H{b + 1}V{_HALF + 3}H{a}z" for a, b in marked)
    parts.append(f'<path id="busiest" d="{frame}" {line} stroke="var(--mark)" stroke-width="2"/>')
    each = "rank" if together == 1 else f"{together} ranks, showing the busiest"
    note = (
        f"Bytes sent point up and bytes received down, with one bar for each {each}. The frame "
        f"marks the busiest, {ranks_text(busiest)}, at {bytes_text(plan.busiest_bytes)}."
    )
    if floor:
        note += f" The dashed line is the floor, {bytes_text(plan.floor_bytes)}."
    return (
        f'<svg viewBox="0 {-_HALF - 6} {count} {2 * _HALF + 12}" preserveAspectRatio="none" '
        'shape-rendering="crispEdges" '
        f'role="img" aria-label="{note}" style="height:240px;overflow:visible">'
        f"{''.join(parts)}</svg>"
        '<div style="display:flex;justify-content:space-between">'
        f"<span>rank {ranks[0]}</span><span>rank {ranks[-1]}</span></div>{tag('small', note, 500)}"
    )


def model_page(
    plan: ModelPlan,
    given: Sequence[tuple[str, str]],
    *,
    top: int = 10,
    all_ranks: bool = False,
) -> str:
    """Return one self-contained page. `given` names the model and the two sets of rules."""
    (head, *rows), left_out = rank_rows(plan, all_ranks)
    named = [[f"ranks {ids}" if "-" in ids else f"rank {ids}", *rest] for ids, *rest in rows]
    parts = [
        tag("h1", headline(plan)),
        markup.facts([*given, *figure_rows(plan)]),
        tag("h2", "Load on each rank"),
        _loads(plan) if plan.busiest_bytes else "",
        markup.table(head, named),
        tag("small", left_out),
    ]
    if top and plan.total_bytes:
        costliest = costliest_rows(plan, top)
        cells = [[row.names[:_MOST_NAMES], *row.cells] for row in costliest]
        bars = markup.bars([row.moved_bytes for row in costliest])
        parts += [tag("h2", "Costliest tensors"), markup.table(HEAD, cells, bars)]
    return markup.page(": ".join([given[0][1], headline(plan)]), "".join(parts))
