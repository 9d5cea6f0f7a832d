"""The two meanings of torch's _StridedShard.

Take `(_StridedShard(0, split_factor=2), Shard(0))` on dp=3, tp=2, and 13 rows.

- As an order of axes, it says "cut by tp, then by dp". The last two ranks hold [6] and [11, 12].
  FSDP2 holds its parameters so, and DTensor gathers them so.
- To the letter, dp takes a piece of each half, and tp then cuts what dp took. Those ranks hold
  [6, 11] and [12]. This is our StridedShard, and how `distribute_tensor` cuts.

The two agree whenever the rows divide evenly.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import suppress

from placements import Layout, Placement, PlacementError, ProcessMesh, Shard, StridedShard
from placements.errors import brief
from placements.strided import as_order, check_one_meaning
from planner.interop.dialects import for_torch
from planner.interop.torch.internals import fsdp_counts_strided_shards


def as_dtensor_reads(layout: Layout) -> Layout:
    """Read StridedShards as the installed torch does, and refuse those with two meanings."""
    if layout.split_factors:
        # Emitted code needs no torch here, and is written for a recent one.
        check_one_meaning(layout, "torch" not in sys.modules or fsdp_counts_strided_shards())
    return as_order(layout)


def spelt_for_torch(layout: Layout, mesh: ProcessMesh | None) -> Sequence[Placement]:
    """Return placements, with no shard order, under which a DTensor on `mesh` holds `layout`."""
    try:
        found = for_torch(layout, mesh)
        if as_dtensor_reads(found) is found:
            return found.placements
        refusal = PlacementError(
            f"PyTorch cannot express {brief(str(layout))}: a DTensor takes these strided shards "
            f"to mean {brief(str(as_order(found)))}, which cuts the shape {layout.shape} "
            "elsewhere; reshard to that layout first"
        )
    except PlacementError as error:
        refusal = error
    with suppress(PlacementError):
        return _order_as_factors(for_torch(layout, mesh, ordered=True))
    if mesh is not None and isinstance(layout, Layout) and mesh != layout.mesh:
        spelt_for_torch(layout, None)  # do not advise the layout's own mesh if that fails too
    raise refusal


def _order_as_factors(layout: Layout) -> list[Placement]:
    placements = list(layout.placements)
    for dim, axes in enumerate(layout.multi_dims_mapping):
        for at, axis in enumerate(axes):
            factor = math.prod(layout.mesh.shape[a] for a in axes[:at] if a > axis)
            placements[axis] = StridedShard(dim, split_factor=factor) if factor > 1 else Shard(dim)
    return placements
