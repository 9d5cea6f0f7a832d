"""PyTorch's DeviceMesh, placements and DTensor, a stand-in for redistribute, and live weights."""

from typing import TYPE_CHECKING

from planner import lazy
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

if TYPE_CHECKING:
    from planner.interop.torch.weights.loading import load
    from planner.interop.torch.weights.sync import WeightSync

# These two need models and checkpoints, which in turn use the adapter. So they load on first use.
lazy.export(__name__, {"WeightSync": "weights.sync", "load": "weights.loading"})

__all__ = [
    "WeightSync",
    "from_mesh",
    "from_placements",
    "layout_of",
    "load",
    "record_redistributions",
    "redistribute",
    "to_dtensor",
    "to_mesh",
    "to_placements",
]
