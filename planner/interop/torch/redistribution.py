"""A stand-in for DTensor.redistribute that runs the cheapest plan, and also crosses meshes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from placements import PlacementError
from planner.cost.topology import Topology
from planner.extras import load
from planner.interop.torch.eager import DTensor, redistribute_now


def redistribute(
    dtensor: DTensor,
    mesh: Any = None,
    placements: Sequence[Any] | None = None,
    *,
    device_mesh: Any = None,
    async_op: bool = False,
    forward_dtype: Any = None,
    backward_dtype: Any = None,
    topology: Topology | None = None,
    max_scratch: int | str | None = None,
) -> DTensor:
    """Return `dtensor` with `placements` on `mesh`, by default its own. It is differentiable.

    Every rank of either mesh calls this, and later takes part in the backward pass. `device_mesh`
    is DTensor's name for `mesh`. `async_op` is accepted, and the call waits all the same.
    """
    try:  # the compiler can follow an import statement, and cannot follow `load`
        import torch  # type: ignore[import-not-found, unused-ignore]
    except ImportError:
        torch = load("torch")
    if mesh is not None and device_mesh is not None:
        raise PlacementError("give mesh or device_mesh, not both")
    mesh = device_mesh if mesh is None else mesh
    given = dtensor, mesh, placements, forward_dtype, backward_dtype, topology, max_scratch
    if torch.compiler.is_dynamo_compiling():
        from planner.interop.torch.compiling import traced

        return traced(*given)
    return redistribute_now(*given)
