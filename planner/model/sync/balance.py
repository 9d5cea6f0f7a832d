"""Share out work among the ranks that could do it, so that their total loads are level."""

from __future__ import annotations

import numpy as np

from placements.mesh import Ints
from placements.split import merged, totals
from planner.model.sync.rank_sets import RankSets, repeat_indices
from planner.steps.routing import shares

_MOST_SWEEPS = 200
_MOST_REFILLS = 40_000  # about a second's work; the sweep that passes it is the last
_LEVEL_ENOUGH = 2**14  # loads that differ by less than one part in this many count as equal


def water_fill(loads: Ints, amount: int) -> Ints:
    """Share out `amount` so that the lowest loads rise to one level, as water would fill them.

    Return what each load gets. Here 5 and 0 both rise to 7, and 20 is left alone:

    >>> water_fill(np.array([5, 0, 20]), 9).tolist()
    [2, 7, 0]
    """
    order = np.argsort(loads, kind="stable")
    ordered = loads[order]
    below = np.cumsum(ordered)
    # Raising the k lowest loads to the k-th takes k * that load, less their sum.
    raised = int(np.searchsorted(ordered * np.arange(1, len(loads) + 1) - below, amount, "right"))
    added = np.zeros_like(loads)
    added[order[:raised]] = (
        shares(below[raised - 1] + amount, raised, np.arange(raised)) - ordered[:raised]
    )
    return added


def balanced_shares(sets: RankSets, which: Ints, amounts: Ints, base: Ints) -> tuple[Ints, Ints]:
    """Divide `amounts[i]` among the members of set `which[i]`, so that the highest load is least.

    `base` is the load that each seat has already. Return the share of each member of each set, in
    the order of `sets.members(which)`, and the total load of each seat.

    Below, seats 0 and 1 share 6 bytes, and seat 1 alone must send 4 more. Equal shares would leave
    loads of 3 and 7, so seat 0 takes 5 of the 6:

    >>> sets = RankSets()
    >>> which = sets.number([[0, 1], [1]])
    >>> parts, loads = balanced_shares(sets, which, np.array([6, 4]), np.zeros(2, np.int64))
    >>> parts.tolist(), loads.tolist()
    ([5, 1, 4], [5, 5])

    Sets overlap, so we start from equal shares, and let each set in turn take its amount back and
    water-fill it again. Each turn lowers the sum of the squared loads, and where that sum is least,
    the highest load is least too.
    """
    index, place = repeat_indices(sizes := sets.sizes(which))
    seats = sets.members(which)[1]
    parts = shares(amounts[index], sizes[index], place)
    loads = base + totals(seats, parts, len(base))
    starts = np.cumsum(sizes) - sizes
    refills = 0
    for _ in range(_MOST_SWEEPS if len(which) else 0):
        # A set can do better if a member that has a share is busier than its idlest member.
        giving = np.maximum.reduceat(np.where(parts > 0, loads[seats], 0), starts)
        gaps = giving - np.minimum.reduceat(loads[seats], starts)
        unsettled = np.flatnonzero(gaps > 1 + giving // _LEVEL_ENOUGH)
        if not len(unsettled) or refills > _MOST_REFILLS:
            break
        refills += len(unsettled)
        for at in unsettled[np.argsort(sizes[unsettled], kind="stable")].tolist():
            mine = slice(starts[at], starts[at] + sizes[at])
            others = loads[seats[mine]] - parts[mine]
            parts[mine] = water_fill(others, amounts[at])
            loads[seats[mine]] = others + parts[mine]
    return parts, loads


def cut_into_parts(work: Ints, parts: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Lay jobs of sizes `work` end to end, and cut the row into parts of sizes `parts`.

    The two must have the same sum. For each piece that results, return its job, its part, and
    where in the job it starts and stops. Below, part 0 takes 0:3 of job 0, and part 1 takes 3:4 of
    job 0 and then 0:2 of job 1:

    >>> [column.tolist() for column in cut_into_parts(np.array([4, 2]), np.array([3, 3]))]
    [[0, 0, 1], [0, 1, 1], [0, 3, 0], [3, 4, 2]]
    """
    job_ends, part_ends = np.cumsum(work), np.cumsum(parts)
    bounds = merged(np.zeros(1, np.int64), job_ends, part_ends)
    job, part = (np.searchsorted(ends, bounds[:-1], "right") for ends in (job_ends, part_ends))
    begins = (job_ends - work)[job]
    return job, part, bounds[:-1] - begins, bounds[1:] - begins
