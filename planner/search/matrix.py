"""The cost of every pair from two lists of layouts, for searches that choose among placements."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from placements import Layout
from placements.errors import brief
from planner.cost.estimate import TICKS_PER_SECOND
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.plan.pair import check_pair
from planner.search.reshard import Ops, checked_request
from planner.search.router import Router


def cost_matrix(
    srcs: Iterable[Layout],
    dsts: Iterable[Layout],
    *,
    ops: Ops = "any",
    topology: Topology | None = None,
) -> NDArray[np.float64]:
    """Return the cost of the cheapest plan from each of `srcs` (rows) to each of `dsts` (columns).

    A cost is the plan's `traffic_bytes`, or on a topology its `estimated_seconds`. It is infinite
    where `ops="regular"` has no plan.

    >>> from placements import parse_layout
    >>> layouts = [parse_layout(text, mesh="x=4", shape=(8, 8)) for text in ("R", "S(0)", "S(1)")]
    >>> cost_matrix(layouts, layouts).tolist()
    [[0.0, 0.0, 0.0], [192.0, 0.0, 48.0], [192.0, 48.0, 0.0]]
    """
    router = Router(checked_request(ops, topology))
    rows, columns = _layouts(srcs, "srcs"), _layouts(dsts, "dsts")
    for layout in (every := rows + columns):
        check_pair(every[0], layout)
    unit = 1 if topology is None else TICKS_PER_SECOND
    costs = np.full((len(rows), len(columns)), np.inf)
    for row, src in enumerate(rows):
        for column, dst in enumerate(columns):
            if (route := router.best(src, dst)) is not None:
                costs[row, column] = route.cost / unit
    return costs


def _layouts(given: Iterable[Layout], name: str) -> list[Layout]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise PlanError(f"{name} must be a list of Layouts, not {brief(given)}")
    found = list(given)
    for index, layout in enumerate(found):
        if not isinstance(layout, Layout):
            raise PlanError(
                f"{name}[{index}] must be a Layout, not {brief(layout)}; parse_layout reads text"
            )
    return found
