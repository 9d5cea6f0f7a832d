"""Convert between layouts and PyTorch's DeviceMesh, placements and DTensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from placements import (
    Layout,
    Partial,
    Placement,
    PlacementError,
    ProcessMesh,
    Replicate,
    Shard,
    StridedShard,
)
from placements.dtypes import as_dtype
from placements.errors import brief, listed
from placements.reading import check_mesh
from planner.backends.torch.arrays import torch_dtype
from planner.extras import load
from planner.interop.dialects import TORCH_OPS
from planner.interop.torch.internals import Reading, parts_of, reading_of, root_of, strided_shard
from planner.interop.torch.slices import Slice, replicated
from planner.interop.torch.strided_order import as_dtensor_reads, spelt_for_torch

_OUR_OPS = {theirs: ours for ours, theirs in TORCH_OPS.items()}


def types() -> Any:
    """Return the module that defines torch's placements."""
    return load("torch.distributed.tensor.placement_types")


def check_device_mesh(mesh: object) -> None:
    """Refuse anything but a DeviceMesh."""
    if not isinstance(mesh, load("torch.distributed.device_mesh").DeviceMesh):
        raise PlacementError(f"expected a torch DeviceMesh, not {brief(mesh)}")


def check_dtensor(dtensor: object) -> None:
    """Refuse anything but a DTensor."""
    if not isinstance(dtensor, load("torch.distributed.tensor").DTensor):
        raise PlacementError(
            f"expected a DTensor, not a {type(dtensor).__name__}; DTensor.from_local(shard, mesh, "
            "placements, shape=..., stride=...) makes one, with the whole's shape and stride"
        )


def from_mesh(mesh: Any) -> ProcessMesh:
    """Return a DeviceMesh's global ranks and names. A slice gives the part that has this rank."""
    check_device_mesh(mesh)
    try:
        ranks = mesh.mesh.tolist()
    except RuntimeError as error:
        raise PlacementError(f"this rank cannot tell the DeviceMesh's ranks: {error}") from None
    return ProcessMesh(ranks, mesh.mesh_dim_names)


def slice_of(mesh: Any) -> Slice:
    """Return a DeviceMesh's ranks, with those of the mesh that it was sliced from."""
    return Slice(from_mesh(mesh), from_mesh(root_of(mesh)))


def to_mesh(mesh: ProcessMesh, device_type: str = "cpu") -> Any:
    """Make a DeviceMesh. That makes process groups, so every rank of the job must call it."""
    check_mesh(mesh)
    dist = load("torch.distributed")
    if not dist.is_available() or not dist.is_initialized():
        raise PlacementError("a DeviceMesh needs torch.distributed.init_process_group first")
    if (highest := max(mesh.rank_ids)) >= (size := dist.get_world_size()):
        raise PlacementError(f"the mesh has rank {highest}, and the job has only {size} ranks")
    make = load("torch.distributed.device_mesh").DeviceMesh
    return make(device_type, mesh.mesh.tolist(), mesh_dim_names=mesh.dim_names)


def from_placements(
    mesh: Any, placements: Sequence[Any], *, shape: Sequence[int], dtype: Any = "float32"
) -> Layout:
    """Return the layout that torch's placements give, on a DeviceMesh or a ProcessMesh."""
    part = Slice(mesh, mesh) if isinstance(mesh, ProcessMesh) else slice_of(mesh)
    layout = read_layout(part.own, listed(placements, "placements"), shape, dtype, Reading())
    return replicated(layout, part, part.root)


def layout_of(dtensor: Any, mesh: Any = None) -> Layout:
    """Return a DTensor's layout. One on a slice of a mesh is replicated over the other axes.

    `mesh` limits that to a part of the parent, such as a pipeline stage or the tensor's own slice.
    """
    check_dtensor(dtensor)
    part, (spec, _) = slice_of(dtensor.device_mesh), parts_of(dtensor)
    layout = read_layout(part.own, spec.placements, dtensor.shape, dtensor.dtype, reading_of(spec))
    check_shard(dtensor, layout)
    if mesh is not None and not isinstance(mesh, ProcessMesh):
        mesh = from_mesh(mesh)
    return replicated(layout, part, part.root if mesh is None else mesh)


def check_shard(dtensor: Any, layout: Layout) -> None:
    """Refuse a DTensor whose shard on this rank contradicts the layout that its spec gives."""
    rank, found = dtensor.device_mesh.get_rank(), tuple(parts_of(dtensor)[1].shape)
    if rank not in layout.mesh or found == (shape := layout.local_shape(rank)):
        return
    if 0 in found and 0 in shape:
        return
    cause = "DTensor.from_local needs the whole tensor's shape and stride, and torch.chunk's shards"
    if any(type(p) is strided_shard() for p in dtensor.placements):
        cause = (
            "distribute_tensor cuts an uneven _StridedShard otherwise than DTensor reads it, so "
            "distribute the tensor as Replicate, and then call planner.interop.torch.redistribute"
        )
    raise PlacementError(
        f"rank {rank}'s shard of {list(layout.shape)} under {brief(dtensor.placements)} must have "
        f"the shape {list(shape)}, not {dtensor.dtype}{list(found)}; {cause}"
    )


def read_layout(
    mesh: ProcessMesh, placements: Sequence[Any], shape: Sequence[int], dtype: Any, reading: Reading
) -> Layout:
    """Return the layout of a DTensorSpec's fields."""
    if len(placements) != mesh.ndim:
        raise PlacementError(
            f"torch takes one placement for each axis: the mesh has {mesh.ndim}, "
            f"and {brief(placements)} has {len(placements)}"
        )
    orders = {axis: at for _, axes in reading.shard_order or () for at, axis in enumerate(axes)}
    is_bool = as_dtype(dtype).kind == "b"
    ours = [_placement(p, orders.get(axis), is_bool) for axis, p in enumerate(placements)]
    layout = Layout(mesh, ours, shape=shape, dtype=dtype)
    return as_dtensor_reads(layout) if reading.strided_is_order else layout


def partial_op(placement: Any, is_bool: bool) -> str | None:
    """Return the op of a torch Partial, or None if it is no plain reduction that a Layout has."""
    op = _OUR_OPS.get(placement.reduce_op) if type(placement) is types().Partial else None
    return None if op in ("any", "all") and not is_bool else op


def _placement(theirs: Any, order: int | None, is_bool: bool) -> Placement:
    known, kind = types(), type(theirs)
    if kind is known.Shard:
        return Shard(theirs.dim, shard_order=order)
    if kind is strided_shard():
        return StridedShard(theirs.dim, shard_order=order, split_factor=theirs.split_factor)
    if kind is known.Replicate:
        return Replicate()
    if not isinstance(theirs, known.Partial):
        raise PlacementError(
            f"{brief(theirs)}, from {kind.__module__}, is not one of torch's Shard, _StridedShard, "
            "Replicate and Partial"
        )
    if (op := partial_op(theirs, is_bool)) is None:
        raise PlacementError(
            f"a Layout cannot express {brief(theirs)}: its Partials are plain sum, avg, max, min "
            "and product, and bor and band of bools; redistribute that axis to Replicate first"
        )
    return Partial(op)


def to_placements(layout: Layout, mesh: Any = None) -> tuple[Any, ...]:
    """Return torch's placements for a layout, on its own mesh or on `mesh`, of the same ranks."""
    known = types()
    found = []
    for placement in _spelt(layout, mesh):
        match placement:
            case StridedShard(dim, split_factor=factor):
                found.append(strided_shard()(dim, split_factor=factor))
            case Shard(dim):
                found.append(known.Shard(dim))
            case Partial(op):
                found.append(known.Partial(TORCH_OPS[op]))
            case _:
                found.append(known.Replicate())
    return tuple(found)


def _spelt(layout: Layout, mesh: Any) -> Sequence[Placement]:
    """Spell a layout for `mesh`. That may be a slice, if the layout is replicated over the rest."""
    if mesh is None or isinstance(mesh, ProcessMesh):
        return spelt_for_torch(layout, mesh)
    part = slice_of(mesh)
    is_wider = isinstance(layout, Layout) and layout.mesh.size > part.own.size
    if not is_wider or (stacked := part.stacked(layout.mesh.rank_ids)) is None:
        return spelt_for_torch(layout, part.own)
    across, *within = spelt_for_torch(layout, stacked)
    if across != Replicate():
        spelt_for_torch(layout, None)  # the advice below must work
        raise PlacementError(
            f"{brief(str(layout))} is not replicated outside the slice {brief(str(part.own))}; "
            f"use a mesh like the layout's own, {brief(str(layout.mesh))}"
        )
    return within


def to_dtensor(local: Any, layout: Layout, mesh: Any) -> Any:
    """Wrap this rank's shard of `layout` as a DTensor on `mesh`. Other ranks pass None."""
    check_device_mesh(mesh)
    torch, placements = load("torch"), to_placements(layout, mesh)
    dtype, rank = torch_dtype(layout.dtype), mesh.get_rank()
    if rank in layout.mesh:
        shape = layout.local_shape(rank)
        if not isinstance(local, torch.Tensor) or (local.shape, local.dtype) != (shape, dtype):
            is_tensor = isinstance(local, torch.Tensor)
            found = f"{local.dtype}{list(local.shape)}" if is_tensor else type(local).__name__
            raise PlacementError(f"rank {rank}'s shard must be {dtype}{list(shape)}, not {found}")
        local = local.contiguous()
    elif local is None:
        local = torch.empty(0, dtype=dtype, device=mesh.device_type)
    whole = torch.empty(layout.shape, device="meta")
    return load("torch.distributed.tensor").DTensor.from_local(
        local, mesh, placements, shape=whole.shape, stride=whole.stride()
    )
