"""Convert between layouts and Paddle's ProcessMesh and placements."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from placements import Layout, Partial, Placement, PlacementError, ProcessMesh, Replicate, Shard
from placements.errors import brief, listed
from placements.reading import check_mesh
from planner.extras import load
from planner.interop.dialects import PADDLE_OPS, for_paddle

_OUR_OPS = {theirs: ours for ours, theirs in PADDLE_OPS.items()}
_ORDERED = re.compile(r"Shard\(dim=(-?\d+), shard_order=(\d+)\)")


def check_process_mesh(mesh: Any) -> None:
    """Refuse anything but a Paddle ProcessMesh."""
    if not isinstance(mesh, load("paddle.base.core").ProcessMesh):
        raise PlacementError(f"expected a Paddle ProcessMesh, not {brief(mesh)}")


def check_distributed(tensor: Any) -> None:
    """Refuse anything but a distributed Paddle tensor."""
    if not isinstance(tensor, load("paddle").Tensor) or not tensor.is_dist():
        raise PlacementError(
            f"expected a distributed Paddle tensor, not a plain {type(tensor).__name__}; "
            "paddle.distributed.shard_tensor makes one"
        )


def from_mesh(mesh: Any) -> ProcessMesh:
    """Return the ranks and names of a Paddle ProcessMesh."""
    check_process_mesh(mesh)
    return ProcessMesh.from_shape(mesh.shape, dim_names=mesh.dim_names, ranks=mesh.process_ids)


def to_mesh(mesh: ProcessMesh) -> Any:
    """Make a Paddle ProcessMesh."""
    check_mesh(mesh)
    return load("paddle.distributed").ProcessMesh(mesh.mesh, dim_names=list(mesh.dim_names))


def from_placements(
    mesh: Any, placements: Sequence[Any], *, shape: Sequence[int], dtype: Any = "float32"
) -> Layout:
    """Return the layout that Paddle's placements give, on either kind of ProcessMesh."""
    ours = mesh if isinstance(mesh, ProcessMesh) else from_mesh(mesh)
    given = [from_placement(placement) for placement in listed(placements, "placements")]
    return Layout(ours, given, shape=shape, dtype=dtype)


def layout_of(tensor: Any) -> Layout:
    """Return the layout of a distributed tensor."""
    check_distributed(tensor)
    return from_placements(
        tensor.process_mesh, placements_of(tensor), shape=tensor.shape, dtype=tensor.dtype
    )


def placements_of(tensor: Any) -> Sequence[Any]:
    """Return a distributed tensor's placements, with any split factor that it leaves out of them.

    Paddle 3.3 keeps a factor on a dim that several axes cut, and does not report it:

        made with    [Shard(0, split_factor=2), Shard(0)]
        reported     [Shard(0, shard_order=0), Shard(0, shard_order=1)]

    It can be asked whether a tensor has given placements, so each factor is tried in turn.
    """
    reported: Sequence[Any] = tensor.placements
    bare = load("paddle.distributed").Placement
    if not (axes := [axis for axis, it in enumerate(reported) if type(it) is bare]):
        return reported
    ours = [from_placement(it) for it in reported]
    # Only an op makes a Partial that is no sum, and the result of an op has no factor.
    if any(isinstance(it, Partial) and it != Partial() for it in ours):
        return reported
    for factor in range(1, max(1, *tensor.shape) + 1):
        for axis in axes:
            tried = [to_placement(it) for it in ours]
            tried[axis].set_split_factor(factor)
            if _has_placements(tensor, tried):
                return tried
    raise PlacementError(
        f"Paddle reports the placements {brief(reported)} for this tensor, and holds it in some "
        "other way; give it those with paddle.distributed.reshard first"
    )


def _has_placements(tensor: Any, placements: Sequence[Any]) -> bool:
    """Tell whether Paddle's own reshard would find nothing to do. This sends nothing."""
    core = load("paddle.base.core")
    attributes = core.TensorDistAttr()
    cuts: list[list[int]] = [[] for _ in tensor.shape]  # for each dim, its axes, outermost first
    cutting = [axis for axis, it in enumerate(placements) if it.is_shard()]
    for axis in sorted(cutting, key=lambda axis: placements[axis].get_co_shard_order()):
        cuts[placements[axis].get_dim()].append(axis)
        if (factor := placements[axis].get_split_factor()) > 1:
            attributes._set_split_factor(axis, factor)  # noqa: SLF001
    attributes.multi_dims_mapping, attributes.process_mesh = cuts, tensor.process_mesh
    partial = [axis for axis, it in enumerate(placements) if it.is_partial()]
    attributes._set_partial_dims(partial)  # noqa: SLF001
    return not core.SameNdMeshReshardFunction().is_suitable(tensor, attributes)


def from_placement(theirs: Any) -> Placement:
    """Return ours for one of Paddle's placements."""
    dist = load("paddle.distributed")
    if isinstance(theirs, dist.Shard):
        order, factor = theirs.get_co_shard_order(), theirs.get_split_factor()
        return Shard(theirs.get_dim(), shard_order=order, split_factor=factor)
    if isinstance(theirs, dist.Partial):
        return Partial(_OUR_OPS[theirs.reduce_type().name])
    if isinstance(theirs, dist.Replicate):
        return Replicate()
    # A tensor gives its ordered shards as bare Placements, which tell their fields only in print.
    if isinstance(theirs, dist.Placement) and (match := _ORDERED.fullmatch(str(theirs))):
        return Shard(int(match[1]), shard_order=int(match[2]))
    raise PlacementError(
        f"{brief(theirs)}, from {type(theirs).__module__}, is not one of Paddle's Shard, "
        "Replicate and Partial"
    )


def to_placements(layout: Layout, mesh: Any = None) -> list[Any]:
    """Return Paddle's placements for a layout, on its own mesh or on `mesh`, of the same ranks."""
    ours = mesh if mesh is None or isinstance(mesh, ProcessMesh) else from_mesh(mesh)
    return [to_placement(it) for it in for_paddle(layout, ours, setter=True).placements]


def to_placement(ours: Placement) -> Any:
    """Return Paddle's for one of our placements, which must be one that Paddle can express."""
    dist = load("paddle.distributed")
    match ours:
        case Shard(dim, shard_order=order, split_factor=factor):
            shard = dist.Shard(dim, shard_order=order) if order else dist.Shard(dim)
            shard.set_split_factor(factor)
            return shard
        case Partial(op):
            return dist.Partial(getattr(dist.ReduceType, PADDLE_OPS[op]))
    return dist.Replicate()
