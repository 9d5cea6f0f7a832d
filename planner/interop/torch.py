"""PyTorch's DeviceMesh, placements and DTensor, and a stand-in for DTensor.redistribute."""

from planner.interop.torch_objects import (
    from_mesh,
    from_placements,
    layout_of,
    to_dtensor,
    to_mesh,
    to_placements,
)
from planner.interop.torch_redistribute import redistribute

__all__ = [
    "from_mesh",
    "from_placements",
    "layout_of",
    "redistribute",
    "to_dtensor",
    "to_mesh",
    "to_placements",
]
