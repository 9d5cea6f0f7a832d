"""A stand-in for paddle.distributed.reshard that runs the cheapest plan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from placements.errors import listed
from planner.backends.paddle.arrays import Tensor
from planner.extras import load
from planner.interop.paddle.objects import check_distributed, check_process_mesh
from planner.interop.paddle.routes import Route, route_of


def reshard(dist_tensor: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """Return a distributed tensor with `placements` on `mesh`. It is differentiable.

    Every rank of either mesh calls this, and later takes part in the backward pass:

        rows = paddle.distributed.shard_tensor(whole, mesh, [Shard(0)])
        columns = reshard(rows, mesh, [Shard(1)])
    """
    check_distributed(dist_tensor)
    check_process_mesh(mesh)
    route = route_of(dist_tensor, mesh, listed(placements, "placements"))
    if dist_tensor.stop_gradient or not load("paddle").is_grad_enabled():
        return route.move(dist_tensor)
    return _function().apply(dist_tensor, route)


def _sent_back(grad: Tensor | None, route: Route) -> Tensor:
    """The whole tensor is unchanged by a move, so its gradient too: it only has to travel back.

    Each addend of a Partial gets the whole gradient, which is a Replicate.
    """
    source, target = route.start.reduced, route.end.reduced
    if grad is None:
        grad = target.wrap(target.zeros())
    elif not grad.is_dist():  # given to backward() by the caller, and whole on every rank
        grad = target.replicated.wrap(None if target.local_shape is None else grad)
    if any(rank not in target.layout.mesh for rank in source.layout.mesh.rank_ids):
        # A rank that did not compute the gradient cannot know its placements, so those that did
        # first give it the ones that all expect.
        if target.local_shape is None:
            grad = target.wrap(None)
        else:
            grad = reshard(grad, target.mesh, target.placements)
    return reshard(grad, source.mesh, source.placements)


@cache
def _function() -> Any:
    """Return the PyLayer. It is made late, as its base class needs Paddle."""

    def forward(ctx: Any, tensor: Tensor, route: Route) -> Tensor:
        ctx.route = route
        # Paddle would replace an empty shard's gradient by zeros that have other placements.
        ctx.set_materialize_grads(False)
        return route.move(tensor)

    def backward(ctx: Any, grad: Tensor | None) -> Tensor:
        return _sent_back(grad, ctx.route)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("PlannedReshard", (load("paddle.autograd").PyLayer,), methods)
