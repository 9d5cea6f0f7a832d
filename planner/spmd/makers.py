"""Make a DistTensor: from the whole tensor, from a function, or from the ranks' shards."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from placements import Layout, PlacementError
from placements.dtypes import as_numpy_dtype
from placements.reading import read_shape
from placements.regions import Shape, cut_out, run_indices
from planner.backends.numpy_arrays import Array, checked_shard
from planner.errors import PlanError
from planner.program.jobs import full_layout_text
from planner.search.reshard import plan_reshard
from planner.spmd import lowering, world
from planner.spmd.agreement import Side
from planner.spmd.arguments import DType, checksum_of, dtype_name, readable
from planner.spmd.from_function import TensorFunction
from planner.spmd.moving import among, plan_side
from planner.spmd.targets import (
    BlockSizes,
    DistAttr,
    Placements,
    Where,
    layout_for,
    mesh_of,
    with_dist_attr,
)
from planner.spmd.tasks import Work
from planner.spmd.team import Team
from planner.spmd.tensor import DistTensor


def _indices(layout: Layout, rank: int) -> tuple[Array, ...]:
    """Return the global indices of a rank's shard, as numpy.ix_ does."""
    return np.ix_(*map(run_indices, layout.owned(rank)))


def _as_addend(team: Team, layout: Layout, local: Array) -> Work:
    """Given the tensor's own values, return the DistTensor, in which Partial axes hold addends."""
    if layout.partial_axes:
        plan = plan_reshard(
            Layout.from_splits(layout.mesh, layout.dtype, layout.dim_splits, ()), layout
        )
        local = yield from plan_side(plan, local).body(team)
    return DistTensor(local, layout)


def _as_array(data: object, dtype: Any) -> Array:
    if isinstance(data, DistTensor):
        raise PlanError("data is a DistTensor already; use reshard to give it other placements")
    if not isinstance(data, np.ndarray):
        try:
            data = np.asarray(data, None if dtype is None else as_numpy_dtype(dtype))
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise PlanError(f"data must be an array or nested lists of numbers: {error}") from None
    return readable(data, "data")


def shard_tensor(
    data: ArrayLike,
    mesh: Where | None = None,
    placements: Placements = None,
    dtype: Any = None,
    *,
    dist_attr: DistAttr | None = None,
    split: str = "chunk",
    sizes: BlockSizes = None,
    check: bool = True,
) -> DistTensor:
    """Copy out this rank's shard of `data`, the whole tensor, which every rank has.

    With `check`, the ranks compare checksums of their data.
    """
    rank, where = world.started().rank, with_dist_attr(mesh, dist_attr)

    def read() -> tuple[Array, Layout]:
        array = _as_array(data, dtype)
        wanted = array.dtype if dtype is None else as_numpy_dtype(dtype)
        return array, layout_for(where, placements, array.shape, wanted, split, sizes)

    def prepare() -> Side:
        array, layout = read()

        def body(team: Team) -> Work:
            sums = [(at, value) for at, value in enumerate(team.details) if value is not None]
            fault = (
                "has other data than rank {}; seed the ranks alike, or if each has its own shard "
                "or addend, use dtensor_from_local with Shard(dim) or Partial()"
            )
            team.refuse(
                {at: fault.format(team.ranks[sums[0][0]]) for at, v in sums if v != sums[0][1]}
            )
            return (yield from _as_addend(team, layout, local))

        world.current().scheduler.settle(array)
        local = cut_out(array, layout.owned(rank)).astype(layout.dtype, copy=False)
        compares = check and layout.mesh.size > 1
        return Side(full_layout_text(layout), body, checksum_of(array) if compares else None)

    made: DistTensor | None = among([mesh_of(where)], "shard_tensor", prepare)
    return DistTensor(None, read()[1]) if made is None else made


def _geometry(where: Where, placements: Placements, shape: Shape, split: str = "chunk") -> Layout:
    """Return a layout that cuts a tensor as asked, while its dtype is still unknown."""
    if isinstance(where, Layout):
        return layout_for(where, placements, shape, where.dtype, split)
    try:
        return layout_for(where, placements, shape, np.dtype(np.float32), split)
    except PlacementError as error:
        try:
            return layout_for(where, placements, shape, np.dtype(bool), split)
        except PlacementError:
            raise error from None


def _replica_rows(layout: Layout, *, addends: bool) -> tuple[tuple[int, ...], ...]:
    """Return the sets of ranks that hold one block: its replicas and, if asked, its addends."""
    kinds = enumerate(layout.placements)
    axes = [axis for axis, p in kinds if p.is_replicated() or (addends and p.is_partial())]
    return layout.mesh.groups(axes)


def dtensor_from_fn(
    fn: Callable[..., Any],
    mesh: Where,
    placements: Placements = None,
    *args: Any,
    **kwargs: Any,
) -> DistTensor:
    """Return the tensor `fn(*args, **kwargs)`. If the ranks' results differ, the first's is used.

    Each rank makes the whole tensor and keeps its shard. Only the shard is made for numpy's
    constant fills, and for a `fn` with a parameter `index`: that gets the shard's global indices,
    as from numpy.ix_, and the argument `shape` or `size`, or else the first, is the shard's shape.
    """
    rank, grid = world.started().rank, mesh_of(mesh)

    def make() -> tuple[Array, Layout, bool]:
        call = TensorFunction(fn, args, kwargs, mesh.shape if isinstance(mesh, Layout) else None)
        if not call.makes_shards:
            whole = call.whole()
            return whole, layout_for(mesh, placements, whole.shape, whole.dtype), True
        cuts = _geometry(mesh, placements, call.shape)
        if rank in grid:
            local = call.shard(cuts.local_shape(rank), lambda: _indices(cuts, rank))
        else:  # as few values as will show the dtype
            local = call.shard((0,) * cuts.ndim, lambda: np.ix_(*[np.arange(0)] * cuts.ndim))
        return local, layout_for(mesh, placements, call.shape, local.dtype), False

    def prepare() -> Side:
        array, layout, is_whole = make()

        def from_shard(team: Team) -> Work:
            [row] = [row for row in _replica_rows(layout, addends=True) if rank in row]
            yield from lowering.broadcast(team, array, [team.index[peer] for peer in row])
            return (yield from _as_addend(team, layout, array))

        def from_whole(team: Team) -> Work:
            whole = array
            if len(set(team.details)) > 1:  # shards of different tensors would make neither
                whole = np.array(array, order="C")
                yield from lowering.broadcast(team, whole, [team.index[r] for r in grid.rank_ids])
            return (yield from _as_addend(team, layout, cut_out(whole, layout.owned(rank))))

        if not is_whole:
            return Side(full_layout_text(layout), from_shard)
        world.current().scheduler.settle(array)
        checksum = checksum_of(array) if grid.size > 1 else None
        return Side(f"{full_layout_text(layout)}, made whole", from_whole, checksum)

    made: DistTensor | None = among([grid], "dtensor_from_fn", prepare)
    return DistTensor(None, make()[1]) if made is None else made


def _inferred(
    where: Where, placements: Placements, shapes: Mapping[int, Shape], dtype: DType, split: str
) -> Layout:
    """Return the layout in which shards of these shapes are the blocks, if there is one."""
    mesh, ndim = mesh_of(where), len(next(iter(shapes.values())))
    mapping = _geometry(where, placements, (0,) * ndim, split).multi_dims_mapping
    blocks = [
        [shapes[rank][dim] for rank in mesh.groups(axes)[0]] for dim, axes in enumerate(mapping)
    ]
    shape = tuple(map(sum, blocks))
    layout = layout_for(where, placements, shape, dtype, split)
    ragged: dict[int, Sequence[int]] = {
        dim: sizes
        for dim, (sizes, axes) in enumerate(zip(blocks, mapping))
        if not layout.split_factors.keys() & set(axes)
        and sizes != [layout.local_shape(rank)[dim] for rank in mesh.groups(axes)[0]]
    }
    if not ragged:
        return layout
    return Layout(
        mesh, layout.placements, shape=shape, dtype=dtype, split=layout.split, sizes=ragged
    )


def _outside(local: object, mesh: Where, placements: Placements, dtype: Any, split: str) -> Layout:
    """Return the layout as a rank that is not in the mesh can tell it: with all shards alike."""
    array = readable(local, "outside the mesh, give shape= and dtype=, or else local_tensor")
    shapes = dict.fromkeys(mesh_of(mesh).rank_ids, array.shape)
    return _inferred(
        mesh, placements, shapes, array.dtype if dtype is None else as_numpy_dtype(dtype), split
    )


def dtensor_from_local(
    local_tensor: Array | None,
    mesh: Where,
    placements: Placements = None,
    *,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    split: str = "chunk",
    check: bool = True,
) -> DistTensor:
    """Wrap each rank's shard, with no copy. The whole shape is worked out if it is not given.

    With `check`, ranks that the placements call replicas compare checksums.
    """
    rank, grid = world.started().rank, mesh_of(mesh)
    if isinstance(mesh, Layout):
        shape = mesh.shape if shape is None else shape
        dtype = mesh.dtype if dtype is None else dtype

    def stated(kind: DType) -> Layout | None:
        if shape is None:
            return None
        return layout_for(mesh, placements, read_shape(shape, 1), kind, split)

    def prepare() -> Side:
        local = readable(
            local_tensor, "local_tensor", None if dtype is None else as_numpy_dtype(dtype)
        )
        given = stated(local.dtype)
        cuts = given or _geometry(mesh, placements, (0,) * local.ndim, split)
        rows = _replica_rows(cuts, addends=False)
        if given is not None:
            checked_shard(given, rank, local)

        def body(team: Team) -> DistTensor:
            shapes = {peer: detail[0] for peer, detail in zip(team.ranks, team.details)}
            layout = given or _inferred(mesh, placements, shapes, local.dtype, split)
            text = full_layout_text(layout)
            team.refuse(
                {
                    team.index[peer]: f"has shape {has}, where {text} needs {needs}"
                    for peer, has in shapes.items()
                    if has != (needs := layout.local_shape(peer))
                }
            )
            sums = {peer: detail[1] for peer, detail in zip(team.ranks, team.details)}
            team.refuse(
                {
                    team.index[peer]: f"is a replica of rank {first} and has other values; "
                    "use Shard(dim) for parts of a tensor, Partial() for addends, or check=False "
                    "if they differ only by rounding"
                    for first, *rest in rows
                    for peer in rest
                    if len({sums[first], sums[peer]} - {None}) > 1
                }
            )
            return DistTensor(local, layout)

        world.current().scheduler.settle(local)
        terms = f"{local.ndim}-d {dtype_name(local.dtype)} as {cuts} on {grid}"
        checksum = checksum_of(local) if check and len(rows[0]) > 1 else None
        return Side(full_layout_text(given) if given else terms, body, (local.shape, checksum))

    if rank in grid:
        result: DistTensor = among([grid], "dtensor_from_local", prepare)
        return result
    world.current().check_ranks(grid.rank_ids, "the mesh")
    kind = getattr(local_tensor, "dtype", None) if dtype is None else dtype
    known = None if kind is None else stated(as_numpy_dtype(kind))
    return DistTensor(None, known or _outside(local_tensor, mesh, placements, kind, split))
