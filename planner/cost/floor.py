"""The floor: a lower bound on the traffic of any plan. docs/plans.md has the proof."""

import numpy as np

from placements import Layout
from placements.holdings import Holdings, Overlaps, positions_in
from placements.split import totals


def reduction_floor(elements: int, addends: int, replicas: int, ranks: int) -> int:
    """Return the mean elements a rank must send to reduce addends onto replicas.

    An element takes `addends - 1` messages to combine, and `replicas - 1` more to hand out. For an
    all_reduce of 100 elements over 4 ranks, that is 600 in all:

    >>> reduction_floor(100, addends=4, replicas=4, ranks=4)
    150
    """
    return -(-elements * (addends + replicas - 2) // ranks)


def floor_bytes(src: Layout, dst: Layout) -> int:
    """Return bytes that the busiest rank of any plan must send or receive.

    It is the largest of a few bounds: what must leave a rank, what must reach one, and the mean
    work of a reduction. From S(0) to R, with 100 elements on 4 ranks, 25 must leave each rank and
    75 must reach it, so the floor is 75 elements. A Partial target may need no message at all.
    """
    if dst.partial_axes or not src.nbytes:
        return 0
    old, new = Holdings(src), Holdings(dst)
    here = positions_in(src.mesh, new.ranks)
    kept = Overlaps(old, new)(here, np.arange(dst.mesh.size)) * (here >= 0)
    source = old.block * old.addends + old.addend
    least = _must_leave(old, new, source, np.where(here >= 0, source[here], -1), kept)
    if old.addends == 1:
        least = max(least, int((new.size - kept).max()))
    else:
        ranks = src.mesh.size + int((here < 0).sum())
        elements = src.nbytes // src.dtype.itemsize
        spread = reduction_floor(elements, old.addends, new.replicas, ranks)
        least = max(least, int(new.size.max()), spread)
    return least * src.dtype.itemsize


def _must_leave(
    old: Holdings, new: Holdings, source: np.ndarray, holds: np.ndarray, kept: np.ndarray
) -> int:
    """Return the most that the holders of one array must each send, sharing the work equally.

    An element may stay among its holders only if every rank that wants it is one of them. If
    ranks 0 and 1 hold all 100 elements, and ranks 1 and 2 are to hold half each, then the half for
    rank 1 stays. The other 50 must leave, which is 25 for each holder.

    `source` numbers the array at each old position. For each new position, `holds` is the number
    of the array that its rank has now, or -1, and `kept` is how much of that it still wants.
    """
    copies = np.argsort(new.block, kind="stable").reshape(new.blocks, new.replicas)
    first = copies[:, 0]
    private = first[(holds[first] >= 0) & (holds[copies] == holds[first, None]).all(axis=1)]
    staying = totals(holds[private], kept[private], old.blocks * old.addends)
    return -(-int((old.size - staying[source]).max()) // old.replicas)
