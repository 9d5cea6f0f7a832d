"""A stand-in for DTensor.redistribute that runs the cheapest plan, and also crosses meshes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from placements import Layout, PlacementError
from placements.errors import brief, listed
from planner.backends.running import Prepared
from planner.backends.torch.backend import TorchTransport
from planner.backends.torch.wire import Wire
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.interop.dialects import for_torch
from planner.interop.torch_objects import (
    check_device_mesh,
    check_dtensor,
    check_shard,
    partial_op,
    read_layout,
    slice_of,
    types,
)
from planner.interop.torch_slices import Slice, common_mesh, replicated
from planner.interop.torch_versions import Reading, make_spec, reading_of, reduce_axes
from planner.program.jobs import PlanJob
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
    reading: Reading = Reading()  # of the placements that it arrives in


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
    special = [axis for axis, p in enumerate(spec.placements) if _is_special(p, is_bool)]
    if wanted := [p for p in placements if _is_special(p, is_bool)]:
        if not special or mesh != spec.mesh:
            raise PlacementError(
                f"only DTensor's own operations make {brief(wanted[0])}; ask for Replicate instead"
            )
        casts = {"forward_dtype": forward_dtype, "backward_dtype": backward_dtype}
        return dtensor.redistribute(mesh, placements, **{k: v for k, v in casts.items() if v})
    if special:  # a masked embedding or a norm: only DTensor knows how to finish these
        dtensor = reduce_axes(dtensor, special)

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
        back, reading = trip.sent_back, reading_of(dtensor._spec)
        ctx.trip = _Pass(back, dtensor.dtype, back, True, trip.options, reading)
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
            start, end = _slice_of(source.mesh), _slice_of(grad.device_mesh)
            if common_mesh(start, end) is None and not set(start.own.rank_ids) <= set(
                end.own.rank_ids
            ):
                # A rank that did not compute the gradient cannot know its placements.
                first = ctx.trip._replace(result=ctx.trip.sent, reading=Reading())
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
        self.transport = cache(partial(TorchTransport, self.wire))
        self.meshes: weakref.WeakKeyDictionary[Any, Slice] = weakref.WeakKeyDictionary()

    @classmethod
    def get(cls) -> _Job:
        world = load("torch.distributed").group.WORLD
        if cls.current is None or world is None or cls.current.wire.group() is not world:
            cls.current = cls()
        return cls.current


def _slice_of(mesh: Any) -> Slice:
    meshes = _Job.get().meshes
    if (found := meshes.get(mesh)) is None:
        found = meshes[mesh] = slice_of(mesh)
    return found


class _End(NamedTuple):
    """Where a tensor starts or arrives."""

    mesh: Slice
    placements: Placements
    kinds: tuple[type, ...]  # torch 2.6 finds a _StridedShard equal to a Shard
    reading: Reading


def _kinds(placements: Placements) -> tuple[type, ...]:
    return tuple(map(type, placements))


class _Route(NamedTuple):
    """All that a call needs and that does not depend on the data."""

    job: PlanJob
    in_place: bool  # every rank holds its target shard already, and this rank has one
    source: Layout
    stride: tuple[int, ...]


@lru_cache(maxsize=CACHE_SIZE)
def _route(
    source: _End,
    target: _End,
    shape: tuple[int, ...],
    dtype: Any,
    options: _Options,
    rank: int,
) -> _Route:
    src, dst = (
        read_layout(end.mesh.own, end.placements, shape, dtype, end.reading)
        for end in (source, target)
    )
    # Refuse mixed Partial ops, on which DTensor's next operation would fail.
    for_torch(dst, ordered=not dst.split_factors)
    if (common := common_mesh(source.mesh, target.mesh)) is not None:
        src, dst = replicated(src, source.mesh, common), replicated(dst, target.mesh, common)
    plan = plan_reshard(src, dst, topology=options.topology, max_scratch=options.max_scratch)
    return _Route(
        PlanJob(plan),
        rank in src.mesh and not plan.traffic_bytes and src.equivalent(dst),
        src,
        load("torch").empty(shape, device="meta").stride(),
    )


def _moved(dtensor: DTensor, mesh: Any, placements: Placements, trip: _Pass) -> DTensor:
    """Move a DTensor, outside autograd."""
    sent, result, _, is_gradient, options, reading = trip
    spec, local = dtensor._spec, dtensor._local_tensor
    make = load("torch.distributed.tensor").DTensor
    kinds, source_kinds = _kinds(placements), _kinds(spec.placements)
    same_placements = placements == spec.placements and kinds == source_kinds
    if is_gradient and reading != reading_of(spec):
        same_placements = False  # a gradient must be cut exactly as its tensor is
    if same_placements and mesh == spec.mesh and local.dtype == sent == result:
        return make(local.detach(), spec, requires_grad=False)
    if mesh.device_type != spec.mesh.device_type:
        raise PlacementError(
            f"the meshes are on {spec.mesh.device_type} and {mesh.device_type}, "
            "and need one device type"
        )
    wire = _Job.get().wire
    route = _route(
        _End(_slice_of(spec.mesh), spec.placements, source_kinds, reading_of(spec)),
        _End(_slice_of(mesh), placements, kinds, reading),
        spec.shape,
        sent,
        options,
        wire.rank,
    )
    is_source = wire.rank in route.source.mesh
    if is_source and local.shape != route.source.local_shape(wire.rank):
        try:
            check_shard(dtensor, route.source)
        except PlacementError as error:
            raise PlanError(str(error)) from None
        local = local.reshape(route.source.local_shape(wire.rank))  # empty, in another shape
    stride = route.stride
    moved = local if local.dtype == sent else local.to(sent)
    if route.in_place:
        moved, stride = moved.detach(), spec.stride
    else:
        if len(route.job.subject.ranks) == wire.size:
            wire.connect(local.device)
        run = Prepared(_Job.get().transport(local.device), route.job, (), False, "C")
        moved = run(moved if is_source else None)
    if moved is None:
        # Outside the mesh, the backward pass of from_local needs torch's own empty(0), and that of
        # to_local needs every dim.
        moved = local.new_empty([0] * (1 if is_gradient else len(spec.shape) or 1), dtype=result)
    elif sent != result:
        moved = moved.to(result)
    arrived = make_spec(mesh, placements, reading, (spec.shape, stride, result))
    return make(moved, arrived, requires_grad=False)
