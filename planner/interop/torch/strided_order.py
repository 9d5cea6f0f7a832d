"""The two meanings of torch's _StridedShard.

Take `(_StridedShard(0, split_factor=2), Shard(0))` on dp=3, tp=2, and 13 rows.

- As an order of axes, it says "cut by tp, then by dp". The last two ranks hold [6] and [11, 12].
  FSDP2 holds its parameters so, and DTensor gathers them so.
- To the letter, dp takes a piece of each half, and tp then cuts what dp took. Those ranks hold
  [6, 11] and [12]. This is our StridedShard, and how `distribute_tensor` cuts.

The two agree whenever the rows divide evenly.

Where tensor parallelism is itself strided, as for a fused gate_up_proj, they never agree. With 8
rows on dp=2, tp=2 under `(_StridedShard(0, split_factor=2),) * 2`, rank 0 holds [0, 1] if FSDP2
made the tensor, and [0, 4] if `distribute_tensor` did. Nothing in it says which, so it is refused.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

from placements import Layout, Placement, PlacementError, ProcessMesh, Shard, StridedShard
from placements.errors import brief
from placements.strided import as_order
from planner.interop.dialects import for_torch
from planner.interop.torch.internals import fsdp_counts_strided_shards


def as_dtensor_reads(layout: Layout) -> Layout:
    """Read StridedShards as an order of axes where they are one. Refuse those with two meanings."""
    sizes, factors = layout.mesh.shape, layout.split_factors
    for dim, axes in enumerate(layout.multi_dims_mapping if factors else ()):
        cutting = sorted(axis for axis in axes if sizes[axis] > 1)
        if len(cutting) < 2 or factors.get(cutting[-1], 1) == 1:
            continue
        first, *inner = cutting
        if fsdp_counts_strided_shards():
            written = math.prod(sizes[axis] for axis in inner)
        else:
            written = math.prod(sizes[axis] for axis in inner if axis not in factors)
        may_be_fsdps = factors.get(first, 1) == written
        if may_be_fsdps and not _cut_last(layout, dim, first).equivalent(layout):
            raise PlacementError(
                f"PyTorch cannot express {brief(str(layout))} in only one way: fully_shard and "
                f"distribute_tensor put different parts of dim {dim} on a rank under these "
                "placements. Give fully_shard a shard_placement_fn that returns "
                f"Shard({0 if dim else 1}) for this parameter, or use plain Shards"
            )
    return as_order(layout)


def _cut_last(layout: Layout, dim: int, last: int) -> Layout:
    """Return FSDP2's meaning: its axis, `last`, cuts plainly what the other axes have left."""
    placements = list(layout.placements)
    others = [axis for axis in layout.multi_dims_mapping[dim] if axis != last]
    for at, axis in enumerate(others):
        factor = layout.split_factors.get(axis, 1)
        placements[axis] = StridedShard(dim, shard_order=at, split_factor=factor)
    placements[last] = Shard(dim, shard_order=len(others))
    return Layout(layout.mesh, placements, shape=layout.shape, dtype=layout.dtype)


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
