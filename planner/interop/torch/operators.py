"""Routes as torch operators, so that a compiled graph runs the very program that eager code does.

Importing this file registers them, and so imports torch.
"""

from __future__ import annotations

from planner.backends.torch.arrays import Tensor
from planner.extras import load
from planner.interop.torch.internals import keep_in_order
from planner.interop.torch.routes import Route

_torch = load("torch")
_library = _torch.library.Library("reshard_planner", "DEF")
_routes: list[Route] = []  # a graph knows its routes by their places here, so they stay for good


def _run(local: Tensor, route: int, shape: list[int]) -> Tensor:
    moved = _routes[route].run(local)
    return local.new_empty(shape) if moved is None else moved


for _name in ("move", "move_in_order"):
    _library.define(f"{_name}(Tensor local, int route, int[] shape) -> Tensor")
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    _torch.library.register_fake(
        f"reshard_planner::{_name}",
        lambda local, route, shape: local.new_empty(shape),
        lib=_library,
    )
keep_in_order(_torch.ops.reshard_planner.move_in_order.default)


def record(route: Route, local: Tensor) -> Tensor:
    """Do `route.run` on a tensor that is being traced, as one node of the graph.

    The compiler drops a node whose result it does not need, such as an empty one, and the other
    ranks would then wait. So if any rank may have nothing, the node is marked as having effects.
    """
    if route not in _routes:
        _routes.append(route)
    src, dst, operators = route.plan.src, route.plan.dst, _torch.ops.reshard_planner
    all_hold_some = src.mesh == dst.mesh and all(
        0 not in end.local_shape(rank) for end in (src, dst) for rank in src.mesh.rank_ids
    )
    move = operators.move if all_hold_some else operators.move_in_order
    shape = [0] if route.target_shape is None else route.target_shape
    moved = move(local.detach(), _routes.index(route), shape)
    return None if route.target_shape is None else moved
