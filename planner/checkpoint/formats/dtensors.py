"""Place one rank's pickled DTensor, or FSDP1's ShardedTensor, in its whole tensor."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

from placements import Layout, Placement, ProcessMesh, Replicate, Shard, StridedShard
from placements.regions import Region, Shape
from placements.strided import as_order, check_one_meaning
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.pieces import chunks_of_shard
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.tensorfile import written_shape
from planner.checkpoint.formats.unpickling.torch_file import (
    TorchFile,
    View,
    code_named,
    inner_tensor,
)
from planner.checkpoint.formats.unpickling.values import (
    count,
    counts,
    described,
    fields,
    is_a,
    sequence,
)
from planner.errors import PlanError, within

MAX_RANKS = 2**20
MAX_PIECES = 2**16  # of one rank's shard, which a _StridedShard may scatter


class Spread(NamedTuple):
    """How many ranks a tensor is spread over, and their mesh in words."""

    ranks: int
    mesh: str


def is_sharded(leaf: Any, saved: TorchFile) -> bool:
    """Tell whether a tensor is one rank's part, and records which."""
    return is_a(inner_tensor(leaf, f"a tensor in {saved.what}"), "DTensor", "ShardedTensor")


def spec_of(leaf: Any, what: str) -> dict[Any, Any]:
    """Return the fields of a DTensor's spec, which has its mesh, placements and whole shape."""
    return fields(fields(inner_tensor(leaf, what), what).get("_spec"), f"the spec of {what}")


def mesh_of(leaf: Any, what: str) -> dict[Any, Any]:
    """Return the fields of a DTensor's DeviceMesh."""
    return fields(spec_of(leaf, what).get("mesh"), f"the mesh of {what}")


def axis_names(mesh: dict[Any, Any]) -> tuple[str, ...] | None:
    """Return the names of a DeviceMesh's axes, if it has any."""
    names = mesh.get("_mesh_dim_names", mesh.get("mesh_dim_names"))
    return names if type(names) is tuple and all(type(name) is str for name in names) else None


def whole_shape(leaf: Any, what: str) -> Shape:
    """Return the shape of the whole of a DTensor."""
    spec = spec_of(leaf, what)
    meta = sequence(getattr(spec.get("tensor_meta"), "args", None), f"the shape of {what}", 1)
    return counts(meta[0], f"the shape of {what}")


def add_shards(contents: Contents, name: str, file: int, saved: TorchFile, leaf: Any) -> Spread:
    """Note the boxes that a file holds of a tensor for which `is_sharded` is true."""
    what = f"{tensor_named(name)} in {saved.what}"
    tensor = inner_tensor(leaf, what)
    if is_a(tensor, "ShardedTensor"):
        return _add_sharded_tensor(contents, name, file, saved, tensor, what)
    local = saved.view(fields(tensor, what).get("_local_tensor"), name)
    spec, shape, mesh = spec_of(leaf, what), whole_shape(leaf, what), mesh_of(leaf, what)
    sizes = mesh_shape(mesh, saved, name, f"the mesh of {what}")
    if len(shape) != len(local.shape):
        raise CheckpointError(f"{what} is {list(shape)}, and its shard is {list(local.shape)}")
    contents.add_tensor(name, local.code, written_shape(local.code, shape))
    if mesh.get("_coordinate_on_dim", ()) is not None:  # else this rank is not in the mesh
        place = counts(mesh.get("_coordinate_on_dim"), f"the rank's place in the mesh of {what}")
        if len(place) != len(sizes) or any(at >= size for at, size in zip(place, sizes)):
            raise CheckpointError(f"{what} is at {list(place)} in a mesh of {list(sizes)}")
        position = sum(at * math.prod(sizes[axis + 1 :]) for axis, at in enumerate(place))
        is_order = spec.get("use_strided_shard_as_shard_order") is not False
        placements = _placements(spec, len(sizes), what)
        with within(what):
            layout = _layout(sizes, placements, shape, is_order)
        if layout.local_shape(position) != local.shape:
            raise CheckpointError(
                f"{what} has a shard of {list(local.shape)}, but {list(shape)} as {layout} gives "
                f"the rank at {list(place)} of {list(sizes)} {list(layout.local_shape(position))}"
            )
        if 0 not in local.shape:
            _add_runs(contents, name, file, local, layout.owned(position))
    ranks = math.prod(sizes)
    if "_rank_map" in mesh:  # a slice of a mesh, such as a pipeline stage's, lists all the ranks
        ranks = max(ranks, math.prod(saved.view(mesh["_rank_map"], name).shape))
    return Spread(ranks, _mesh_text(mesh, sizes))


def mesh_shape(mesh: dict[Any, Any], saved: TorchFile, name: str, what: str) -> Shape:
    """Return the sizes of a DeviceMesh's axes.

    Up to torch 2.8 it has a tensor of ranks. Later it has a layout, in which an axis that was
    flattened from several has several sizes: first as nested tuples, and then as `axes`.
    """
    if "_layout" not in mesh:
        sizes = saved.view(mesh.get("mesh"), name).shape
    else:
        layout = fields(mesh["_layout"], what)
        axes = sequence(layout.get("axes", layout.get("shape")), what)
        parts = [fields(it, what).get("shape") if "axes" in layout else it for it in axes[:65]]
        products = [it if type(it) is int else math.prod(counts(it, what)) for it in parts]
        sizes = counts(products, what)
    if not 0 < math.prod(sizes) <= MAX_RANKS:
        raise CheckpointError(f"{what} is {list(sizes)}; it may have 1 to {MAX_RANKS} ranks")
    return sizes


def _mesh_text(mesh: dict[Any, Any], sizes: Shape) -> str:
    names = axis_names(mesh) or ()
    if len(names) == len(sizes) and all(len(name) < 40 and name.isidentifier() for name in names):
        return ",".join(f"{name}={size}" for name, size in zip(names, sizes))
    return "x".join(map(str, sizes))


def _placements(spec: dict[Any, Any], axes: int, what: str) -> tuple[Placement, ...]:
    theirs = sequence(spec.get("placements"), f"the placements of {what}")
    if len(theirs) != axes:
        raise CheckpointError(f"{what} has {len(theirs)} placements for a mesh of {axes} axes")
    orders: dict[int, int] = {}
    about = f"the shard order of {what}"
    for entry in sequence(spec.get("shard_order") or (), about)[:65]:
        cutters = sequence(getattr(entry, "args", None), about, 2)[1]
        orders |= {axis: at for at, axis in enumerate(counts(cutters, about))}
    ours: list[Placement] = []
    for axis, placement in enumerate(theirs):
        if is_a(placement, "Replicate"):
            ours.append(Replicate())
            continue
        if not is_a(placement, "Shard", "_StridedShard"):
            raise PlanError(
                f"{what} is placed as {described(placement)}, and only Shard, _StridedShard and "
                "Replicate are read; redistribute it to those before saving"
            )
        state = fields(placement, f"a placement of {what}")
        dim = count(state.get("dim"), f"the sharded dim of {what}")
        if is_a(placement, "Shard"):
            with within(what):
                ours.append(Shard(dim, shard_order=orders.get(axis)))
            continue
        factor = count(state.get("split_factor"), f"the split factor of {what}")
        if factor > MAX_PIECES:
            raise CheckpointError(f"{what} has the split factor {factor}, past {MAX_PIECES}")
        with within(what):
            ours.append(StridedShard(dim, shard_order=orders.get(axis), split_factor=factor))
    return tuple(ours)


@lru_cache(maxsize=256)
def _layout(sizes: Shape, placements: tuple[Placement, ...], shape: Shape, order: bool) -> Layout:
    layout = Layout(ProcessMesh.from_shape(sizes), placements, shape=shape, dtype="uint8")
    check_one_meaning(layout)
    return as_order(layout) if order else layout


def _add_runs(contents: Contents, name: str, file: int, local: View, owned: Region) -> None:
    """Note a shard that holds, along each dim, some (start, stop) runs one after another."""
    if math.prod(map(len, owned)) > MAX_PIECES:
        raise CheckpointError(f"a shard of {tensor_named(name)} has over {MAX_PIECES} pieces")
    for chunk in chunks_of_shard(owned, local.code, file, local.offset, local.strides):
        contents.add_box(name, *chunk)


def _add_sharded_tensor(
    contents: Contents, name: str, file: int, saved: TorchFile, tensor: Any, what: str
) -> Spread:
    """Note a ShardedTensor, whose state is its shards, the whole's metadata and its group."""
    shards, whole, group = sequence(tensor.state, what, 3)[:3]
    shape = counts(fields(whole, what).get("size"), f"the shape of {what}")
    for shard in sequence(shards, f"the shards of {what}"):
        parts = fields(shard, f"a shard of {what}")
        local = saved.view(parts.get("tensor"), name)
        box = fields(parts.get("metadata"), f"a shard of {what}")
        if counts(box.get("shard_sizes"), what) != local.shape or len(shape) != len(local.shape):
            raise CheckpointError(f"{what} has a shard of {list(local.shape)}, not of its own size")
        contents.add_tensor(name, local.code, written_shape(local.code, shape))
        start = counts(box.get("shard_offsets"), f"the offsets of {what}")
        contents.add_box(name, file, local.offset, start, local.shape, local.strides)
    if not shards and name not in contents.tensors:  # so that it is missed if no rank has any
        properties = fields(whole, what).get("tensor_properties")
        code = code_named(sequence(getattr(properties, "state", None), what, 1)[0], what)
        contents.add_tensor(name, code, written_shape(code, shape) if shape else ())
    ranks = count(fields(group, what).get("local_world_size"), f"the world size of {what}")
    return Spread(max(ranks, 1), str(ranks))
