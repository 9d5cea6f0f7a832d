"""A plan as the data from which its page works out any rank's regions and peers.

A list of every rank's messages can have ranks squared entries. So the page gets the layouts' cut
points and the steps' groups, and `ranks.js` derives the rest for the one rank that is chosen.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from placements import Layout
from placements.drawing.grid import most_cut_dims
from placements.mesh import Ints
from placements.spans import axis_spans
from placements.split import DimSplit, changes
from placements.text.layout_writing import layout_text
from planner.pictures import markup
from planner.steps.all_reduce import AllReduce
from planner.steps.direct import Direct, Exchange
from planner.steps.step import Step

if TYPE_CHECKING:
    from planner.plan.value import Plan


def _packed(values: Ints) -> list[int]:
    """Return numbers as runs of equal differences: each difference, and then how often it comes.

    >>> _packed(np.array([4, 5, 6, 7, 0]))
    [4, 1, 1, 3, -7, 1]
    """
    steps = np.diff(values, prepend=0)
    starts = np.flatnonzero(changes(steps))
    pairs = np.stack([steps[starts], np.diff(starts, append=len(steps))], axis=1)
    return list(pairs.ravel().tolist())


def _dim(dim: DimSplit) -> dict[str, Any]:
    """The owners of the segments repeat, so a dim that is dealt in turn needs just one turn."""
    bounds, owner = dim.segments()
    repeats = np.array_equal(owner[: -dim.blocks], owner[dim.blocks :])
    return {
        "axes": [cut.axis for cut in dim.cuts],
        "bounds": _packed(bounds),
        "owners": _packed(owner[: dim.blocks] if repeats else owner),
    }


def _stage(layout: Layout) -> dict[str, Any]:
    return {
        "name": markup.pieces(f"{layout_text(layout, short=True)} on {layout.mesh}"),
        "mesh": layout.mesh.shape,
        "ranks": _packed(layout.mesh.mesh.ravel()),
        "dims": [_dim(dim) for dim in layout.dim_splits],
        "partials": layout.partial_axes,
    }


def _step(step: Step) -> dict[str, Any]:
    found: dict[str, Any] = {"dims": most_cut_dims([step.before, step.layout])}
    if step.is_local:
        return found | {"rule": "local"}
    if step.traits.routing in (Direct, AllReduce):
        return found | {
            "rule": "shares" if step.traits.returns else "overlaps",
            "over": step.action.over,
        }
    if step.traits.routing is Exchange:
        kept = axis_spans(step.layout.mesh, step.layout.partial_status)
        return found | {"rule": "exchange", "kept": kept, "tiers": step.tiers}
    rows = np.array(list(step.routing.messages()), np.int64).reshape(-1, 5)
    columns = rows[:, 0], rows[:, 1], rows[:, 3] - rows[:, 2]
    return found | {"rule": "listed", "messages": [_packed(column) for column in columns]}


def plan_data(plan: Plan) -> dict[str, Any]:
    """Return what the page's scripts read. A stage is the source, or the layout after a step."""
    return {
        "shape": plan.src.shape,
        "itemsize": plan.src.dtype.itemsize,
        "dims": most_cut_dims(plan.layouts),
        "stages": [_stage(layout) for layout in plan.layouts],
        "steps": [_step(step) for step in plan.steps],
    }
