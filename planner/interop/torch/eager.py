"""What `redistribute` does outside the compiler: check the call, move, and record the backward."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from placements import PlacementError
from placements.errors import brief, listed
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.interop.torch.internals import (
    Reading,
    is_traced,
    make_spec,
    parts_of,
    reading_of,
    reduce_axes,
    strided_shard,
)
from planner.interop.torch.objects import (
    check_device_mesh,
    check_dtensor,
    check_shard,
    partial_op,
    types,
)
from planner.interop.torch.routes import End, Options, Placements, Routes
from planner.interop.torch.slices import common_mesh
from planner.search.reshard import checked_limit, checked_request

DTensor = Any


class _Trip(NamedTuple):
    """One move of a tensor or of a gradient."""

    sent: Any  # the dtype that it travels in
    result: Any  # the dtype that it is given when it has arrived
    sent_back: Any  # the dtype that its own gradient will travel in
    is_gradient: bool
    options: Options
    reading: Reading = Reading()  # of the placements that it arrives in
    device: Any = None  # the one that a gradient arrives on, which is its tensor's


def redistribute_now(
    dtensor: DTensor,
    mesh: Any,
    placements: Any,
    forward_dtype: Any,
    backward_dtype: Any,
    topology: Topology | None,
    max_scratch: int | str | None,
) -> DTensor:
    """Check the arguments of `redistribute`, and do its work."""
    torch = load("torch")
    check_dtensor(dtensor)
    spec, local = parts_of(dtensor)
    dtype, differentiates = local.dtype, dtensor.requires_grad and torch.is_grad_enabled()
    if mesh is None or mesh is spec.mesh:
        mesh = spec.mesh
    else:
        check_device_mesh(mesh)
    placements = _checked_placements(placements, len(spec.shape))
    for given in (forward_dtype, backward_dtype):
        if given is not None and not isinstance(given, torch.dtype):
            raise PlacementError(f"expected a torch dtype, not {brief(given)}")
    if topology is not None:
        checked_request("any", topology)
    limit = checked_limit(max_scratch)
    if not differentiates and forward_dtype is None and _is_there(spec, mesh, placements):
        return load("torch.distributed.tensor").DTensor(local.detach(), spec, requires_grad=False)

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
    trip = _Trip(sent, sent, backward_dtype or dtype, False, Options(topology, limit))
    return (_function().apply if differentiates else _moved)(dtensor, mesh, placements, trip)


def _checked_placements(given: Any, ndim: int) -> Placements:
    """Return placements that can be hashed, with dims counted from the front."""
    known = types()
    found = listed(given, "placements")
    for axis, placement in enumerate(found):
        kind = type(placement)
        if kind is known.Shard:
            if -ndim <= placement.dim < 0:
                found[axis] = kind(placement.dim + ndim)
        elif kind is strided_shard():
            if -ndim <= placement.dim < 0:
                found[axis] = kind(placement.dim + ndim, split_factor=placement.split_factor)
        elif not isinstance(placement, known.Placement):
            raise PlacementError(
                f"{brief(placement)} is not a torch placement; "
                "to_placements gives those of a Layout"
            )
    return tuple(found)


def _is_special(placement: Any, is_bool: bool) -> bool:
    """Tell whether a placement is a Partial that no Layout has, such as a masked embedding's."""
    return isinstance(placement, types().Partial) and partial_op(placement, is_bool) is None


@cache
def _function() -> Any:
    """Return the autograd Function. It is made late, as its base class needs torch."""

    def forward(
        ctx: Any, dtensor: DTensor, mesh: Any, placements: Placements, trip: _Trip
    ) -> DTensor:
        ctx.source, ctx.placements = parts_of(dtensor)[0], placements
        back, reading = trip.sent_back, reading_of(ctx.source)
        ctx.trip = _Trip(back, dtensor.dtype, back, True, trip.options, reading, dtensor.device)
        return _moved(dtensor, mesh, placements, trip)

    def backward(ctx: Any, grad: DTensor) -> tuple[Any, ...]:
        """The whole tensor is unchanged, so its gradient too: it only has to travel back.

        As in DTensor, each addend of a Partial gets the whole gradient, which is a Replicate. A
        gradient that is itself Partial on that axis stays so, to be reduced once, later.
        """
        apply, source, replicate = _function().apply, ctx.source, types().Replicate()
        if grad.device_mesh == source.mesh:
            pairs = zip(source.placements, grad.placements)
            wanted = tuple(replicate if p.is_partial() and p != g else p for p, g in pairs)
        else:
            wanted = _reduced(source.placements)
            if _has_ranks_outside(source.mesh, grad.device_mesh):
                # A rank that did not compute the gradient cannot know its placements, so those
                # that did first give it the ones that all expect.
                first = ctx.trip._replace(result=ctx.trip.sent, reading=Reading(), device=None)
                grad = apply(grad, grad.device_mesh, _reduced(ctx.placements), first)
        return apply(grad, source.mesh, wanted, ctx.trip), None, None, None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("PlannedRedistribute", (load("torch").autograd.Function,), methods)


def _has_ranks_outside(mesh: Any, other: Any) -> bool:
    """Tell whether a move between two DeviceMeshes has ranks of `mesh` that `other` lacks."""
    start, end = (Routes.get().mesh(it).slice for it in (mesh, other))
    if common_mesh(start, end) is not None:
        return False
    return not set(start.own.rank_ids) <= set(end.own.rank_ids)


def _reduced(placements: Placements) -> Placements:
    """Return the same with a Replicate for each Partial."""
    return tuple(types().Replicate() if p.is_partial() else p for p in placements)


def _kinds(placements: Placements) -> tuple[type, ...]:
    return tuple(map(type, placements))


def _is_there(spec: Any, mesh: Any, placements: Placements) -> bool:
    """Tell whether a DTensor of this spec has these placements on this mesh already."""
    return bool(
        placements == spec.placements
        and _kinds(placements) == _kinds(spec.placements)
        and (mesh is spec.mesh or mesh == spec.mesh)
    )


def _moved(dtensor: DTensor, mesh: Any, placements: Placements, trip: _Trip) -> DTensor:
    """Move a DTensor, outside autograd."""
    sent, result, _, is_gradient, options, reading, device = trip
    spec, local = parts_of(dtensor)
    make, read_as = load("torch.distributed.tensor").DTensor, reading_of(spec)
    is_cut_alike = not is_gradient or reading == read_as  # a gradient must be cut as its tensor is
    if is_cut_alike and local.dtype == sent == result and _is_there(spec, mesh, placements):
        return make(local.detach(), spec, requires_grad=False)
    if mesh.device_type != spec.mesh.device_type:
        raise PlacementError(
            f"the meshes are on {spec.mesh.device_type} and {mesh.device_type}, "
            "and need one device type"
        )
    routes, traced = Routes.get(), is_traced(local)
    route = routes.route(
        End(routes.mesh(spec.mesh), spec.placements, _kinds(spec.placements), read_as),
        End(routes.mesh(mesh), placements, _kinds(placements), reading),
        tuple(map(int, spec.shape)) if traced else spec.shape,  # a plan is for one shape
        sent,
        options,
    )
    if route.source_shape is not None and local.shape != route.source_shape:
        try:
            check_shard(dtensor, route.plan.src)
        except PlacementError as error:
            raise PlanError(str(error)) from None
        local = local.reshape(route.source_shape)  # empty, in another shape
    stride = route.stride
    moved = local if local.dtype == sent else local.to(sent)
    # All ranks must post to the library of the mesh's device. An offloaded shard is on the CPU, and
    # so is the empty tensor that torch gives a rank outside the mesh.
    carrier = local.device
    if carrier.type != mesh.device_type and not local.is_meta:
        carrier = mesh.device_type
    if device is None:
        device = carrier if route.source_shape is None else local.device
    if route.in_place and not (traced and route.slices):
        route.compare_slices(moved)
        moved, stride = moved.detach(), spec.stride
    elif traced:
        from planner.interop.torch.operators import record

        moved = record(route, moved.to(carrier))
    else:
        moved = route.run(moved if carrier == local.device else moved.to(carrier))
    if moved is None:
        # Outside the mesh, the backward pass of from_local needs torch's own empty(0), and that of
        # to_local needs every dim.
        shape = [0] * (1 if is_gradient else len(spec.shape) or 1)
        moved = local.new_empty(shape, dtype=result, device=device)
    elif sent != result:
        moved = moved.to(result)
    if moved.device != device and not moved.is_meta:
        moved = moved.to(device)
    arrived = make_spec(mesh, placements, reading, (spec.shape, stride, result))
    return make(moved, arrived, requires_grad=False)
