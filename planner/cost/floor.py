"""The floor: a lower bound on the traffic of any plan.

In any plan, a rank's total bytes sent, or received, are at most the traffic, since each step's are
at most that step's. So a bound on one rank's total is a bound on traffic. The data is arbitrary, so
it cannot be compressed. The floor is the largest of these, and 0 for a Partial target.

1. Need. With no Partial, a rank must receive what it needs and lacks.
2. Supply. An element of a source array, or of one addend, must leave the ranks that hold it if any
   other rank needs it. So one of r holders sends at least 1/r of such elements.
3. Each result. With p > 1 addends, every element of a target shard depends on an addend that the
   rank lacks. So the rank receives at least its whole target shard.
4. All results. Take one element, to be reduced from p addends onto r replicas. Before any rank has
   the result, at least p-1 messages have joined the addends, and after that each of the other r-1
   replicas needs one more. If none of the r replicas holds an addend, it takes one message more:
   either the first rank with the result is not one of them, or all p addends had to travel to it.
   For a tensor of N bytes, of which A are such elements, one of the W ranks receives at least
   (N(p+r-2) + A)/W.
"""

from typing import NamedTuple

import numpy as np

from placements import Layout
from placements.holdings import Holdings, Overlaps, addend_total, positions_in
from placements.mesh import Ints
from placements.spans import axis_spans, group_size
from placements.split import totals
from planner.steps.dim_by_dim import Comparison, replica_spans
from planner.steps.seating import seating_of


def reduction_floor(elements: int, addends: int, replicas: int, ranks: int, away: int = 0) -> int:
    """Return the mean elements a rank must send to reduce addends onto replicas.

    An element takes `addends - 1` messages to combine, and `replicas - 1` more to hand out. It
    takes one more if it is among the `away` elements, of which no rank that wants the result holds
    an addend. For an all_reduce of 100 elements over 4 ranks, that is 600 in all:

    >>> reduction_floor(100, addends=4, replicas=4, ranks=4)
    150
    """
    return -(-(elements * (addends + replicas - 2) + away) // ranks)


class _Shards(NamedTuple):
    """The shards of a pair. `here` and `kept` are indexed by position in the new mesh."""

    old_size: Ints
    new_size: Ints
    here: Ints  # the rank's position in the old mesh, or -1
    kept: Ints  # how much of its new shard it holds already


def _shards(src: Layout, dst: Layout) -> _Shards:
    if pair := Comparison.of(src, dst, ()):
        return _Shards(pair.old_size, pair.new_size, np.arange(src.mesh.size), pair.shared())
    old, new = Holdings(src), Holdings(dst)
    here = positions_in(src.mesh, new.ranks)
    kept = np.where(here >= 0, Overlaps(old, new)(here, np.arange(dst.mesh.size)), 0)
    return _Shards(old.size, new.size, here, kept)


def first_holders(layout: Layout, *, of_any_addend: bool = False) -> Ints:
    """Return, for each position, the first that holds the same array, or the same block."""
    spans = replica_spans(layout)
    if of_any_addend:
        spans += axis_spans(layout.mesh, layout.partial_status)
    return seating_of(layout.mesh.rank_ids, ()).positions(spans)[0]


def floor_bytes(src: Layout, dst: Layout) -> int:
    """Return bytes that the busiest rank of any plan must send or receive.

    It is the largest of a few bounds: what must leave a rank, what must reach one, and the mean
    work of a reduction. From S(0) to R, with 100 elements on 4 ranks, 25 must leave each rank and
    75 must reach it, so the floor is 75 elements. A Partial target may need no message at all.
    """
    if dst.partial_axes or not src.nbytes:
        return 0
    shards, addends = _shards(src, dst), addend_total(src)
    if addends == 1:
        least = int((shards.new_size - shards.kept).max())
    else:
        ranks = src.mesh.size + int((shards.here < 0).sum())
        elements, replicas = src.nbytes // src.dtype.itemsize, group_size(replica_spans(dst))
        away = elements - _at_home(src, dst, shards)
        least = max(dst.largest_size, reduction_floor(elements, addends, replicas, ranks, away))
    if least * group_size(replica_spans(src)) < src.largest_size:  # else no more can have to leave
        least = max(least, _must_leave(src, dst, shards))
    return least * src.dtype.itemsize


def _at_home(src: Layout, dst: Layout, shards: _Shards) -> int:
    """Return how many elements have an addend on some rank that wants their result."""
    if not replica_spans(dst):
        return int(shards.kept.sum())
    pairs = first_holders(src, of_any_addend=True)[shards.here] * dst.mesh.size + first_holders(dst)
    useful = shards.kept > 0
    # Ranks with the same old block and the same new block have the same elements at home.
    order = np.argsort(pairs := pairs[useful])
    kept, pairs = shards.kept[useful][order], pairs[order]
    return int(kept[:1].sum() + kept[1:][pairs[1:] != pairs[:-1]].sum())


def _must_leave(src: Layout, dst: Layout, shards: _Shards) -> int:
    """Return the most that the holders of one array must each send, sharing the work equally.

    An element may stay among its holders only if every rank that wants it is one of them. If
    ranks 0 and 1 hold all 100 elements, and ranks 1 and 2 are to hold half each, then the half for
    rank 1 stays. The other 50 must leave, which is 25 for each holder.
    """
    if src.mesh.rank_ids == dst.mesh.rank_ids and not replica_spans(src):
        staying = 0 if replica_spans(dst) else shards.kept
        return int((shards.old_size - staying).max())
    source, first = first_holders(src), first_holders(dst)
    holds = np.where(shards.here >= 0, source[shards.here], -1)
    # A new block is private if all who want it hold one array. Its first position stands for it.
    private = (first == np.arange(len(first))) & (holds >= 0)
    private[first[holds != holds[first]]] = False
    staying = totals(holds[private], shards.kept[private], src.mesh.size)
    return -(-int((shards.old_size - staying[source]).max()) // group_size(replica_spans(src)))
