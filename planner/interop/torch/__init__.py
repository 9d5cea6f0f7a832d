"""PyTorch's DeviceMesh, placements and DTensor, and a stand-in for DTensor.redistribute."""

from planner.interop.torch.objects import (
    from_mesh,
    from_placements,
    layout_of,
    to_dtensor,
    to_mesh,
    to_placements,
)
from planner.interop.torch.recording import record_redistributions
from planner.interop.torch.redistribution import redistribute

__all__ = [
    "from_mesh",
    "from_placements",
    "layout_of",
    "record_redistributions",
    "redistribute",
    "to_dtensor",
    "to_mesh",
    "to_placements",
]
