"""Partial layouts in a checkpoint: reduce stored addends, and fill in new ones."""

from collections.abc import Callable

import numpy as np

from placements import Layout
from placements.reductions import REDUCTIONS, identity, working_dtype
from planner.checkpoint.chunks.slabs import Array, bits


def reduced(layout: Layout, fetch: Callable[[tuple[int, ...]], Array]) -> Array:
    """Return the bits of the value, given a way to get each addend's bits by its coordinates.

    Axes reduce in mesh order, and floats under 32 bits accumulate in float32. `fetch` may reuse
    its buffer.
    """
    partials = list(layout.partial_status.items())
    dtype = layout.dtype
    wide = working_dtype(dtype)

    def over(axes: int, later: tuple[int, ...]) -> Array:
        if axes == 0:
            return fetch(later).view(dtype)
        axis, op = partials[axes - 1]
        count = layout.mesh.shape[axis]
        total = over(axes - 1, (0, *later)).astype(wide, copy=axes == 1)
        for coord in range(1, count):
            REDUCTIONS[op].ufunc(total, over(axes - 1, (coord, *later)), out=total, dtype=wide)
        if op == "avg":
            np.divide(total, count, out=total, dtype=wide)
        return total

    with np.errstate(all="ignore"):
        return bits(over(len(partials), ()).astype(dtype, copy=False))


def filler(layout: Layout, addend: tuple[int, ...]) -> Array | None:
    """Return the bits that fill an addend, or None if it keeps the value.

    Only sum and prod need a filler. The first such axis to reduce it must ignore it.
    """
    for op, coord in zip(layout.partial_status.values(), addend):
        if coord and REDUCTIONS[op].accumulates:
            return bits(np.array(identity(op, layout.dtype)).astype(layout.dtype))
    return None
