"""Read torch's _StridedShard as FSDP2 and DTensor do: as an order of mesh axes.

`(_StridedShard(0, split_factor=2), Shard(0))` on dp=3, tp=2 then says "cut by tp, then by dp".
That differs from our StridedShard only where the rows do not divide evenly.

Where tensor parallelism is itself strided, as for a fused gate_up_proj, they never agree. With 8
rows on dp=2, tp=2 under `(_StridedShard(0, split_factor=2),) * 2`, rank 0 holds [0, 1] if FSDP2
made the tensor, and [0, 4] if `distribute_tensor` did. Nothing in it says which, so it is refused.
"""

import math

from placements.errors import PlacementError, brief
from placements.layout import Layout
from placements.placement import Shard, StridedShard


def as_order(layout: Layout) -> Layout:
    """Read a layout's StridedShards as an order of axes. If one is no order, change nothing."""
    if not layout.split_factors:
        return layout
    placements, sizes = list(layout.placements), layout.mesh.shape
    for dim, axes in enumerate(layout.multi_dims_mapping):
        if layout.dim_splits[dim].block_sizes:  # torch has none, so these Shards are our own
            continue
        order: list[int] = []
        for axis in sorted(axes, reverse=True):
            # An axis goes after the later axes whose sizes multiply to its factor.
            products = [math.prod(sizes[a] for a in order[:at]) for at in range(len(order) + 1)]
            if (factor := layout.split_factors.get(axis, 1)) not in products:
                return layout
            order.insert(products.index(factor), axis)
        for at, axis in enumerate(order):
            placements[axis] = Shard(dim, shard_order=at)
    ordered = Layout(layout.mesh, placements, shape=layout.shape, dtype=layout.dtype)
    return layout if ordered.equivalent(layout) else ordered


def check_one_meaning(layout: Layout, counts_strided: bool | None = None) -> None:
    """Refuse StridedShards that FSDP2 and `distribute_tensor` would fill in different ways.

    `counts_strided` says whether FSDP2's split factor counts the axes that are themselves strided,
    which depends on torch's version. It does in recent ones. Of a file that is not known.
    """
    sizes, factors = layout.mesh.shape, layout.split_factors
    for dim, axes in enumerate(layout.multi_dims_mapping if factors else ()):
        cutting = sorted(axis for axis in axes if sizes[axis] > 1)
        is_block_cyclic = bool(layout.dim_splits[dim].block_sizes)
        if is_block_cyclic or len(cutting) < 2 or factors.get(cutting[-1], 1) == 1:
            continue
        first, *inner = cutting
        written = {
            True: math.prod(sizes[axis] for axis in inner),
            False: math.prod(sizes[axis] for axis in inner if axis not in factors),
        }
        possible = written.values() if counts_strided is None else [written[counts_strided]]
        may_be_fsdps = factors.get(first, 1) in possible
        if may_be_fsdps and not _cut_last(layout, dim, first).equivalent(layout):
            raise PlacementError(
                f"PyTorch cannot express {brief(str(layout))} in only one way: fully_shard and "
                f"distribute_tensor put different parts of dim {dim} on a rank under these "
                "placements. Give fully_shard a shard_placement_fn that returns "
                f"Shard({0 if dim else 1}) for this parameter, or use plain Shards"
            )


def _cut_last(layout: Layout, dim: int, last: int) -> Layout:
    """Return FSDP2's meaning: its axis, `last`, cuts plainly what the other axes have left."""
    placements = list(layout.placements)
    others = [axis for axis in layout.multi_dims_mapping[dim] if axis != last]
    for at, axis in enumerate(others):
        factor = layout.split_factors.get(axis, 1)
        placements[axis] = StridedShard(dim, shard_order=at, split_factor=factor)
    placements[last] = Shard(dim, shard_order=len(others))
    return Layout(layout.mesh, placements, shape=layout.shape, dtype=layout.dtype)
