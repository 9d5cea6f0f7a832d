"""What a model plan is measured against: the floor, and gather-then-broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from placements import Layout
from placements.holdings import Holdings
from placements.mesh import Ints
from placements.split import totals
from planner.model.sync.balance import quotas
from planner.model.sync.flows import Flows, Problem
from planner.model.sync.sets import distinct


class Baseline(NamedTuple):
    """The bytes that another way would move in all, and through its busiest rank."""

    total_bytes: int
    busiest_bytes: int


def held_bytes(layout: Layout, ranks: Ints) -> Ints:
    """Return the bytes of each seat's shard."""
    held, found = Holdings(layout), np.zeros(len(ranks), np.int64)
    found[np.searchsorted(ranks, held.ranks)] = held.size * layout.dtype.itemsize
    return found


def model_floor(flows: Flows, reductions: Sequence[Problem]) -> int:
    """Return bytes that the busiest rank of any plan on these ranks must send or receive."""
    ranks = flows.ranks
    flow, seat = flows.needs
    received = totals(seat, flows.length[flow], len(ranks))
    total = int(received.sum())
    for src, dst, names in reductions:
        if not dst.partial_axes:
            received += held_bytes(dst, ranks) * len(names)
            total += src.nbytes * len(names) * (Holdings(src).addends + Holdings(dst).replicas - 2)
    return max(int(received.max()), -(-total // len(ranks)), _must_leave(flows))


def _must_leave(flows: Flows) -> int:
    """Return the most that some ranks must each send, of what only they hold and others lack.

    Any set of ranks gives a bound. The best is among those that stay busiest after balancing.
    """
    count, sets, leaving = len(flows.ranks), flows.sets, flows.needers > 0
    if not leaving.any():
        return 0
    which, index = distinct(flows.holders[leaving])
    amounts = totals(index, flows.length[leaving], len(which))
    loads = quotas(sets, which, amounts, np.zeros(count, np.int64))[1]
    place = np.argsort(np.argsort(-loads, kind="stable"))
    sizes = sets.sizes(which)
    last = np.maximum.reduceat(place[sets.members(which)[1]], np.cumsum(sizes) - sizes)
    inside = np.cumsum(totals(last, amounts, count))
    return int((-(-inside // np.arange(1, count + 1))).max())


def gather_then_broadcast(problems: Sequence[Problem], ranks: Ints) -> Baseline:
    """Price gathering each tensor on its first source rank, and sending it whole to each target.

    This is generous: the gather reads each addend once, and the broadcast is a perfect chain.
    """
    sent, received = np.zeros((2, len(ranks)), np.int64)
    for src, dst, names in problems:
        held = Holdings(src)
        first = np.unique(held.block * held.addends + held.addend, return_index=True)[1][1:]
        sizes = held.size[first] * src.dtype.itemsize * len(names)
        root = np.searchsorted(ranks, held.ranks[0])
        sent[np.searchsorted(ranks, held.ranks[first])] += sizes
        received[root] += sizes.sum()
        targets = np.searchsorted(ranks, dst.mesh.mesh.ravel())
        chain = np.append(root, targets[targets != root])
        sent[chain[:-1]] += src.nbytes * len(names)
        received[chain[1:]] += src.nbytes * len(names)
    return Baseline(int(sent.sum()), int(max(sent.max(), received.max())))
