"""What a model plan is measured against: the floor, and gather-then-broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from placements import Layout
from placements.holdings import Holdings
from placements.mesh import Ints
from placements.split import totals
from planner.model.sync.balance import balanced_shares
from planner.model.sync.flows import Flows, Problem
from planner.model.sync.rank_sets import distinct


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
    """Return a lower bound on the bytes that the busiest rank of any plan sends or receives.

    It is the largest of three bounds. A rank must receive all that it wants and lacks. Some rank
    must receive at least the average of all the bytes that move. And bytes that only a few ranks
    hold must be sent by those few, which is `_sending_floor`.
    """
    ranks = flows.ranks
    flow, seat = flows.deliveries
    received = totals(seat, flows.length[flow], len(ranks))
    total = int(received.sum())
    for src, dst, names in reductions:
        if not dst.partial_axes:
            received += held_bytes(dst, ranks) * len(names)
            # Each byte moves at least addends - 1 times to be reduced, and replicas - 1 more.
            total += src.nbytes * len(names) * (Holdings(src).addends + Holdings(dst).replicas - 2)
    return max(int(received.max()), -(-total // len(ranks)), _sending_floor(flows))


def _sending_floor(flows: Flows) -> int:
    """Return a lower bound on the bytes that the busiest sender sends.

    Take any k ranks, and the bytes that only they hold and that some other rank lacks. Each such
    byte is sent at least once by one of the k, so one of them sends at least a k-th of the total.
    If only ranks 0 and 1 hold 100 bytes that others want, one of the two sends 50 or more.

    We cannot try every group of ranks. We balance the senders, sort them by load, and try the
    busiest one, the busiest two, and so on, since the best bound is among those.
    """
    count, sets, leaving = len(flows.ranks), flows.sets, flows.receiver_count > 0
    if not leaving.any():
        return 0
    which, index = distinct(flows.holders[leaving])
    amounts = totals(index, flows.length[leaving], len(which))
    loads = balanced_shares(sets, which, amounts, np.zeros(count, np.int64))[1]
    place = np.argsort(np.argsort(-loads, kind="stable"))
    sizes = sets.sizes(which)
    # A flow counts towards the k busiest ranks once its least busy holder is among them.
    last = np.maximum.reduceat(place[sets.members(which)[1]], np.cumsum(sizes) - sizes)
    inside = np.cumsum(totals(last, amounts, count))
    return int((-(-inside // np.arange(1, count + 1))).max())


def gather_then_broadcast(problems: Sequence[Problem], ranks: Ints) -> Baseline:
    """Price gathering each tensor on its first source rank, and sending it whole to each target.

    The price is kind to that method. The gather reads only one replica of each shard, and the
    broadcast is a chain in which each target passes the tensor to the next, so none sends it twice.
    """
    sent, received = np.zeros((2, len(ranks)), np.int64)
    for src, dst, names in problems:
        held = Holdings(src)
        # One holder of each shard, but for the first shard, which the root has already.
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
