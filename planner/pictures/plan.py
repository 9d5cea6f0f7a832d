"""A page that steps through a plan, and shows what any one rank does in it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from placements.drawing.grid import Grid, abridged, most_cut_dims
from placements.drawing.svg import figure
from placements.ranks import rank_list_text
from placements.text.layout_writing import layout_text
from planner.pictures import markup
from planner.pictures.markup import tag
from planner.pictures.plan_data import plan_data
from planner.pictures.traffic_map import traffic_map
from planner.plan.baseline_steps import LABELS, baselines_of
from planner.plan.printout import (
    comparison_rows,
    cost_of,
    figure_rows,
    minimised_text,
    step_times,
    tensor_text,
)
from planner.steps.step import Step
from planner.units import bytes_text, counted

if TYPE_CHECKING:
    from planner.plan.value import Plan

_FEW_GROUPS = 8
_FEW_PAIRS = 32
_MOST_LISTED = 1024
_CELLS_IN_A_NOTEBOOK = 6200


def _summary(plan: Plan) -> list[str]:
    """Return the problem and its figures, which are those that the terminal prints."""
    others = {LABELS[name]: other for name, other in baselines_of(plan).items()}
    head, *rows = comparison_rows(plan, others)
    costs = [0 if other is None else cost_of(other) for other in (plan, *others.values())]
    ends = [
        (word, f"{layout_text(end, short=True)} on mesh {end.mesh}")
        for word, end in (("from", plan.src), ("to", plan.dst))
    ]
    return [
        tag("h1", tensor_text(plan.src)),
        markup.facts([*ends, *figure_rows(plan)]),
        markup.table(head, rows, markup.bars(costs, own=0)),
        tag("small", minimised_text(plan)),
        tag("h2", "Steps" if plan.steps else "No steps: the layouts are the same"),
    ]


def _heading(step: Step) -> str:
    return step.label + (f" over {', '.join(step.axes)}" if step.axes else "")


def _group_text(group: Sequence[int]) -> str:
    """Return a group's ranks in brackets: [0-3], or [0, 8, ..., 56] if they are evenly spaced."""
    gaps = {b - a for a, b in itertools.pairwise(group)}
    if len(group) > 4 and len(gaps) == 1 and gaps != {1}:
        return f"[{group[0]}, {group[1]}, ..., {group[-1]}]"
    return f"[{abridged(rank_list_text(group), 20)}]"


def _who_talks(step: Step) -> str:
    """Return the step's groups or pairs as HTML. The reader can open those past the first few."""
    if step.is_local:
        return "Each rank works alone, and sends nothing."
    if step.traits.is_free and step.routing.peers() == 1:
        messages = itertools.islice(step.routing.messages(), _MOST_LISTED + 1)
        texts = [f"{m.sender} to {m.receiver}" for m in messages]
        start, between, few = "Pairs of ranks", ", ", _FEW_PAIRS
    else:
        groups = step.groups()
        texts = [_group_text(group) for group in groups[: _MOST_LISTED + 1]]
        start = f"{counted(len(groups), 'group')} of {len(groups[0])}"
        between, few = " ", _FEW_GROUPS
    shown, rest = f"{start}: {between.join(texts[:few])}", between.join(texts[few:_MOST_LISTED])
    summary = f"and {len(texts) - few} more"
    if len(texts) > _MOST_LISTED:
        summary = f"the next {_MOST_LISTED - few}"
        rest += ". Choose a rank below to see the peers of any other."
    return markup.flowing(shown, 800) + (markup.folded(summary, rest) if rest else "")


def _described(plan: Plan, step: Step, number: int) -> str:
    summary = f"{number}. {_heading(step)}: {bytes_text(step.traffic_bytes)} a rank"
    if times := step_times(plan):
        summary += f", estimated {times[number - 1]}"
    body = f"{tag('b', summary)}<br>{_who_talks(step)}"
    return f'<div class="step" data-step="{number - 1}">{body}</div>'


def _controls(plan: Plan) -> str:
    """Return the choice of a rank, and for more than two dims that of the dims and the slice."""
    shape = plan.src.shape
    parts = ['<label>Rank <input id="rank" type="number" min="0" inputmode="numeric"></label>']
    if len(shape) > 2:
        options = "".join(f'<option value="{dim}">dim {dim}</option>' for dim in range(len(shape)))
        parts += [f"<label>{way} <select>{options}</select></label>" for way in ("Down", "Across")]
        parts += [
            f'<label>Index in dim {dim} <input data-dim="{dim}" type="number" min="0" '
            f'max="{length - 1}" placeholder="the rank\'s"></label>'
            for dim, length in enumerate(shape)
        ]
    return f'<div class="controls">{"".join(parts)}</div>'


def plan_page(plan: Plan) -> str:
    """Return one self-contained HTML document. Its scripts draw the pictures and fill the table."""
    steps = list(enumerate(plan.steps, 1))
    buttons = "".join(tag("button", f"{number}. {step.kind}") for number, step in steps)
    maps = [
        f'<div data-step="{number - 1}">{traffic_map(step, number)}</div>'
        for number, step in steps
        if not step.is_local
    ]
    parts = [
        *_summary(plan),
        f'<nav aria-label="Steps">{buttons}</nav>',
        *[_described(plan, step, number) for number, step in steps],
        _controls(plan),
        f'<div class="row" id="pictures">{"".join(maps)}</div>',
        tag(
            "small",
            "In a cell, commas part replicas, | parts addends, and .. stands for more ranks. "
            "Click one to choose its rank. The arrow keys change the step.",
        ),
        '<h2 id="who" aria-live="polite"></h2>',
        '<table class="wide"><thead><tr><th scope="col">when</th><th scope="col">region</th>'
        '<th scope="col">local shape</th></tr></thead><tbody id="holdings"></tbody></table>',
        '<div class="row" id="peers"></div>',
        "<noscript>The pictures and the choice of a rank need JavaScript.</noscript>",
    ]
    scripts = markup.script(plan_data(plan), "ranks.js", "picture.js", "stepping.js")
    return markup.page(f"{plan.src} to {plan.dst}", "".join(parts), scripts)


def plan_fragment(plan: Plan) -> str:
    """Return all the steps at once and with no script, for a notebook."""
    parts, cells = _summary(plan), min(1024, _CELLS_IN_A_NOTEBOOK // (2 * len(plan.steps) or 1))
    for number, step in enumerate(plan.steps, 1):
        ends = {"before": step.before, "after": step.layout}
        dims = most_cut_dims(list(ends.values()))
        pictures = [figure(Grid(layout, dims), title, cells) for title, layout in ends.items()]
        if not step.is_local:
            pictures.append(f"<div>{traffic_map(step, number)}</div>")
        parts += [_described(plan, step, number), f'<div class="row">{"".join(pictures)}</div>']
    return markup.fragment("".join(parts))
