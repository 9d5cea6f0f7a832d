"""Describe how a tensor is spread over a mesh of ranks."""

from placements.errors import PlacementError
from placements.layout import Layout
from placements.mesh import ProcessMesh
from placements.placement import Partial, Placement, Replicate, Shard, StridedShard
from placements.text.layouts import parse_layout
from placements.text.meshes import parse_mesh

__version__ = "0.2.0"  # of the whole distribution: pyproject.toml and planner read it here

__all__ = [
    "Layout",
    "Partial",
    "Placement",
    "PlacementError",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "StridedShard",
    "parse_layout",
    "parse_mesh",
]
