"""Read torch's _StridedShard as FSDP2 and DTensor do: as an order of mesh axes.

`(_StridedShard(0, split_factor=2), Shard(0))` on dp=3, tp=2 then says "cut by tp, then by dp".
That differs from our StridedShard only where the rows do not divide evenly.
"""

import math

from placements.layout import Layout
from placements.placement import Shard


def as_order(layout: Layout) -> Layout:
    """Read a layout's StridedShards as an order of axes. If one is no order, change nothing."""
    if not layout.split_factors:
        return layout
    placements, sizes = list(layout.placements), layout.mesh.shape
    for dim, axes in enumerate(layout.multi_dims_mapping):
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
