"""Share out work among the ranks that could do it, so that their total loads are level."""

from __future__ import annotations

import numpy as np

from placements.mesh import Ints
from placements.split import merged, totals
from planner.model.sync.sets import RankSets, spread
from planner.steps.routing import shares

_MOST_SWEEPS = 200
_MOST_POURS = 40_000  # about a second's work; the sweep that passes it is the last
_LEVEL_ENOUGH = 2**14  # loads that differ by less than one part in this many count as equal


def poured(loads: Ints, amount: int) -> Ints:
    """Return what to add to each load so that the least are raised to one level.

    >>> poured(np.array([5, 0, 20]), 9).tolist()
    [2, 7, 0]
    """
    order = np.argsort(loads, kind="stable")
    ordered = loads[order]
    below = np.cumsum(ordered)
    wet = int(np.searchsorted(ordered * np.arange(1, len(loads) + 1) - below, amount, "right"))
    added = np.zeros_like(loads)
    added[order[:wet]] = shares(below[wet - 1] + amount, wet, np.arange(wet)) - ordered[:wet]
    return added


def quotas(sets: RankSets, which: Ints, amounts: Ints, base: Ints) -> tuple[Ints, Ints]:
    """Divide each amount among a set's members. Return each member's part, and all the loads.

    Sets overlap, so each in turn pours its amount again, given the others. That descends on the
    sum of squared loads, whose minimum also has the least maximum.
    """
    index, place = spread(sizes := sets.sizes(which))
    seats = sets.members(which)[1]
    parts = shares(amounts[index], sizes[index], place)
    loads = base + totals(seats, parts, len(base))
    starts = np.cumsum(sizes) - sizes
    pours = 0
    for _ in range(_MOST_SWEEPS if len(which) else 0):
        giving = np.maximum.reduceat(np.where(parts > 0, loads[seats], 0), starts)
        gaps = giving - np.minimum.reduceat(loads[seats], starts)
        unsettled = np.flatnonzero(gaps > 1 + giving // _LEVEL_ENOUGH)
        if not len(unsettled) or pours > _MOST_POURS:
            break
        pours += len(unsettled)
        for at in unsettled[np.argsort(sizes[unsettled], kind="stable")].tolist():
            mine = slice(starts[at], starts[at] + sizes[at])
            others = loads[seats[mine]] - parts[mine]
            parts[mine] = poured(others, amounts[at])
            loads[seats[mine]] = others + parts[mine]
    return parts, loads


def divide(work: Ints, parts: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Lay jobs end to end and cut them into consecutive parts that add up to as much.

    Return for each stretch its job, its part, and where in the job it starts and stops.

    >>> [column.tolist() for column in divide(np.array([4, 2]), np.array([3, 3]))]
    [[0, 0, 1], [0, 1, 1], [0, 3, 0], [3, 4, 2]]
    """
    job_ends, part_ends = np.cumsum(work), np.cumsum(parts)
    bounds = merged(np.zeros(1, np.int64), job_ends, part_ends)
    job, part = (np.searchsorted(ends, bounds[:-1], "right") for ends in (job_ends, part_ends))
    begins = (job_ends - work)[job]
    return job, part, bounds[:-1] - begins, bounds[1:] - begins
