"""The floor: a lower bound on the traffic of any plan. docs/plans.md has the proof."""

import numpy as np

from placements import Layout
from placements.holdings import Holdings, Overlaps, positions_in
from placements.split import totals


def reduction_floor(elements: int, addends: int, replicas: int, ranks: int) -> int:
    """Return the mean elements a rank must send to reduce addends onto replicas."""
    return -(-elements * (addends + replicas - 2) // ranks)


def floor_bytes(src: Layout, dst: Layout) -> int:
    """Return bytes that the busiest rank of any plan must send or receive."""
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

    An element may stay among its holders only if every rank that wants it is one of them.
    """
    copies = np.argsort(new.block, kind="stable").reshape(new.blocks, new.replicas)
    first = copies[:, 0]
    private = first[(holds[first] >= 0) & (holds[copies] == holds[first, None]).all(axis=1)]
    staying = totals(holds[private], kept[private], old.blocks * old.addends)
    return -(-int((old.size - staying[source]).max()) // old.replicas)
