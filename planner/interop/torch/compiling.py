"""What torch.compile's first stage, Dynamo, sees of `redistribute`.

Dynamo cannot follow the search, so it records one call of `_in_graph`. The next stage runs that
on stand-in tensors, forward and backward, and so finds the operators of `operators.py`.
Importing this file imports torch.
"""

from __future__ import annotations

from typing import Any

from planner.cost.topology import Topology
from planner.extras import load
from planner.interop.torch.eager import redistribute_now

_torch = load("torch")
_DTensor = load("torch.distributed.tensor").DTensor


def _in_graph(
    dtensor: Any, like: Any, forward: Any, backward: Any, links: Any, max_scratch: Any
) -> Any:
    topology = None if links is None else Topology.from_table(links)
    mesh, placements = like.device_mesh, like.placements
    return redistribute_now(dtensor, mesh, placements, forward, backward, topology, max_scratch)


_torch.compiler.allow_in_graph(_in_graph)


def traced(
    dtensor: Any,
    mesh: Any,
    placements: Any,
    forward_dtype: Any,
    backward_dtype: Any,
    topology: Topology | None,
    max_scratch: int | str | None,
) -> Any:
    """Record a move. A node takes no mesh or placements, so an empty DTensor carries them."""
    mesh = dtensor.device_mesh if mesh is None else mesh
    nothing = _torch.empty([0] * dtensor.ndim, device=dtensor.device)
    like = _DTensor.from_local(nothing, mesh, placements, run_check=False)
    links = None if topology is None else topology.as_table()
    return _in_graph(dtensor, like, forward_dtype, backward_dtype, links, max_scratch)
