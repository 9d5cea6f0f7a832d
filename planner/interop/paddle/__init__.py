"""Paddle's ProcessMesh, placements and distributed tensors, a stand-in for reshard, and layers."""

from planner.interop.paddle.layers import shard_layer
from planner.interop.paddle.objects import (
    from_mesh,
    from_placements,
    layout_of,
    to_mesh,
    to_placements,
)
from planner.interop.paddle.resharding import reshard

__all__ = [
    "from_mesh",
    "from_placements",
    "layout_of",
    "reshard",
    "shard_layer",
    "to_mesh",
    "to_placements",
]
