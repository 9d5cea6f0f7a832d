"""A stand-in for DTensor.redistribute that runs the cheapest plan, and also crosses meshes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from placements import PlacementError, ProcessMesh
from placements.errors import brief, listed
from planner.backends.torch_program import RankProgram
from planner.backends.torch_wire import Wire
from planner.cost.topology import Topology
from planner.extras import load
from planner.interop.dialects import for_torch
from planner.interop.torch_objects import (
    check_device_mesh,
    check_dtensor,
    from_mesh,
    partial_op,
    read_layout,
    types,
)
from planner.search.reshard import checked_limit, checked_request, plan_reshard

CACHE_SIZE = 1024

DTensor = Any
Placements = tuple[Any, ...]


class _Options(NamedTuple):
    topology: Topology | None
    max_scratch: int | None


class _Pass(NamedTuple):
    """One trip of a tensor or a gradient: the dtypes it travels in, arrives in, and returns in."""

    sent: Any
    result: Any
    sent_back: Any
    is_gradient: bool
    options: _Options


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
    torch = load("torch")
    if mesh is not None and device_mesh is not None:
        raise PlacementError("give mesh or device_mesh, not both")
    mesh = device_mesh if mesh is None else mesh
    # The compiler must not trace the search, or drop messages whose effects it cannot see.
    run = _uncompiled() if torch.compiler.is_compiling() else _redistribute
    return run(dtensor, mesh, placements, forward_dtype, backward_dtype, topology, max_scratch)


@cache
def _uncompiled() -> Any:
    return load("torch").compiler.disable(_redistribute)


def _redistribute(
    dtensor: DTensor,
    mesh: Any,
    placements: Any,
    forward_dtype: Any,
    backward_dtype: Any,
    topology: Topology | None,
    max_scratch: int | str | None,
) -> DTensor:
    torch = load("torch")
    check_dtensor(dtensor)
    spec, dtype = dtensor._spec, dtensor._local_tensor.dtype
    mesh = spec.mesh if mesh is None else mesh
    check_device_mesh(mesh)
    placements = _checked_placements(placements, len(spec.shape))
    for given in (forward_dtype, backward_dtype):
        if given is not None and not isinstance(given, torch.dtype):
            raise PlacementError(f"expected a torch dtype, not {brief(given)}")
    if topology is not None:
        checked_request("any", topology)
    options = _Options(topology, checked_limit(max_scratch))

    is_bool = dtype == torch.bool
    if any(special := [_is_special(p, is_bool) for p in spec.placements]):
        # A masked embedding or a norm: only DTensor knows how to finish these.
        if mesh == spec.mesh and any(_is_special(p, is_bool) for p in placements):
            return dtensor.redistribute(
                mesh, placements, forward_dtype=forward_dtype, backward_dtype=backward_dtype
            )
        plain = [types().Replicate() if s else p for s, p in zip(special, spec.placements)]
        dtensor = dtensor.redistribute(spec.mesh, plain)

    sent = forward_dtype or dtype
    move = _function().apply if torch.is_grad_enabled() and dtensor.requires_grad else _moved
    return move(
        dtensor, mesh, placements, _Pass(sent, sent, backward_dtype or dtype, False, options)
    )


def _checked_placements(given: Any, ndim: int) -> Placements:
    """Return placements that can be hashed, with dims counted from the front."""
    known = types()
    found = listed(given, "placements")
    for axis, placement in enumerate(found):
        kind = type(placement)
        if kind is known.Shard:
            if -ndim <= placement.dim < 0:
                found[axis] = kind(placement.dim + ndim)
        elif kind is known._StridedShard:
            if -ndim <= placement.dim < 0:
                found[axis] = kind(placement.dim + ndim, split_factor=placement.split_factor)
        elif not isinstance(placement, known.Placement):
            raise PlacementError(
                f"{brief(placement)} is not a torch placement; "
                "to_placements gives those of a Layout"
            )
    return tuple(found)


def _is_special(placement: Any, is_bool: bool) -> bool:
    return isinstance(placement, types().Partial) and partial_op(placement, is_bool) is None


@cache
def _function() -> Any:
    """Return the autograd Function. It is made late, as its base class needs torch."""

    def forward(
        ctx: Any, dtensor: DTensor, mesh: Any, placements: Placements, trip: _Pass
    ) -> DTensor:
        ctx.source, ctx.placements = dtensor._spec, placements
        ctx.trip = _Pass(trip.sent_back, dtensor.dtype, trip.sent_back, True, trip.options)
        return _moved(dtensor, mesh, placements, trip)

    def backward(ctx: Any, grad: DTensor) -> tuple[Any, ...]:
        """The whole tensor is unchanged, so its gradient too: it only has to travel back.

        As in DTensor, each addend of a Partial gets the whole gradient, which is a Replicate. A
        gradient that is itself Partial on that axis stays so, to be reduced once, later.
        """
        apply, source, replicate = _function().apply, ctx.source, types().Replicate()
        if grad.device_mesh == source.mesh:
            pairs = zip(source.placements, grad.placements)
            home = tuple(replicate if p.is_partial() and p != g else p for p, g in pairs)
        else:
            home = _whole(source.placements)
            if not set(_ranks_of(source.mesh)._ranks) <= set(_ranks_of(grad.device_mesh)._ranks):
                # A rank that did not compute the gradient cannot know its placements.
                first = ctx.trip._replace(result=ctx.trip.sent)
                grad = apply(grad, grad.device_mesh, _whole(ctx.placements), first)
        return apply(grad, source.mesh, home, ctx.trip), None, None, None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("PlannedRedistribute", (load("torch").autograd.Function,), methods)


def _whole(placements: Placements) -> Placements:
    return tuple(types().Replicate() if p.is_partial() else p for p in placements)


class _Job:
    """What holds until the default process group is destroyed."""

    current: _Job | None = None

    def __init__(self) -> None:
        self.wire = Wire()
        self.meshes: weakref.WeakKeyDictionary[Any, ProcessMesh] = weakref.WeakKeyDictionary()

    @classmethod
    def get(cls) -> _Job:
        world = load("torch.distributed").group.WORLD
        if cls.current is None or world is None or cls.current.wire.group() is not world:
            cls.current = cls()
        return cls.current


def _ranks_of(mesh: Any) -> ProcessMesh:
    meshes = _Job.get().meshes
    if (found := meshes.get(mesh)) is None:
        found = meshes[mesh] = from_mesh(mesh)
    return found


class _Route(NamedTuple):
    """All that a call needs and that does not depend on the data."""

    program: RankProgram
    in_place: bool  # every rank holds its target shard already, and this rank has one
    same_ranks: bool
    stride: tuple[int, ...]


@lru_cache(maxsize=CACHE_SIZE)
def _route(
    source: tuple[ProcessMesh, Placements, Any],
    target: tuple[ProcessMesh, Placements],
    shape: tuple[int, ...],
    dtype: Any,
    options: _Options,
    rank: int,
    size: int,
) -> _Route:
    src = read_layout(source[0], source[1], shape, dtype, source[2])
    dst = read_layout(*target, shape, dtype)
    for_torch(dst)  # refuses mixed Partial ops, on which DTensor's next operation would fail
    plan = plan_reshard(src, dst, topology=options.topology, max_scratch=options.max_scratch)
    before, after = set(src.mesh._ranks), set(dst.mesh._ranks)
    return _Route(
        RankProgram(plan, rank, size),
        rank in before and not plan.traffic_bytes and src.equivalent(dst),
        before == after,
        load("torch").empty(shape, device="meta").stride(),
    )


def _moved(dtensor: DTensor, mesh: Any, placements: Placements, trip: _Pass) -> DTensor:
    """Move a DTensor, outside autograd."""
    sent, result, _, is_gradient, options = trip
    spec, local = dtensor._spec, dtensor._local_tensor
    make = load("torch.distributed.tensor").DTensor
    same_mesh = mesh == spec.mesh
    if same_mesh and placements == spec.placements and local.dtype == sent == result:
        return make(local.detach(), spec, requires_grad=False)
    wire = _Job.get().wire
    route = _route(
        (_ranks_of(spec.mesh), spec.placements, spec.shard_order),
        (_ranks_of(mesh), placements),
        spec.shape,
        sent,
        options,
        wire.rank,
        wire.size,
    )
    if not same_mesh:
        _check_crossing(spec.mesh, mesh, route.same_ranks)
    stride = route.stride
    moved = local if local.dtype == sent else local.to(sent)
    if route.in_place:
        moved, stride = route.program.checked_source(moved).detach(), spec.stride
    elif (program := route.program).takes_part:
        ends = program.bind(wire, moved if program.is_source else None, None, local.device)
        if len(program.ranks) == wire.size:
            wire.connect(local.device)
        moved = program.run(wire, *ends)
    else:
        moved = None
    if moved is None:
        # Outside the mesh, the backward pass of from_local needs torch's own empty(0), and that of
        # to_local needs every dim.
        moved = local.new_empty([0] * (1 if is_gradient else len(spec.shape) or 1), dtype=result)
    elif sent != result:
        moved = moved.to(result)
    specs = load("torch.distributed.tensor._dtensor_spec")
    meta = specs.TensorMeta(spec.shape, stride, result)
    return make(moved, specs.DTensorSpec(mesh, placements, tensor_meta=meta), requires_grad=False)


def _check_crossing(source: Any, target: Any, same_ranks: bool) -> None:
    if source.device_type != target.device_type:
        raise PlacementError(
            f"the meshes are on {source.device_type} and {target.device_type}, "
            "and need one device type"
        )
    for mesh in () if same_ranks else (source, target):
        if mesh.size() < len(mesh._flatten_rank_map):
            raise PlacementError(
                f"the mesh {brief(str(_ranks_of(mesh)))} is a slice of a larger one, and means "
                "other ranks to other processes; to move between different ranks, build each "
                "mesh from its ranks on every process, as in DeviceMesh('cuda', [2, 3])"
            )
