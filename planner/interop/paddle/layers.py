"""Lay a live layer's parameters out by rules."""

from __future__ import annotations

from typing import Any

from placements import Layout, PlacementError, ProcessMesh
from placements.errors import brief
from planner.backends.paddle.arrays import Tensor
from planner.errors import PlanError
from planner.extras import load
from planner.interop.dialects import for_paddle
from planner.interop.paddle.resharding import reshard
from planner.interop.paddle.routes import PaddleLayout


def shard_layer(layer: Any, rules: Any) -> Any:
    """Make each tensor of a layer's state_dict a distributed one, as the rules say. Return it.

    Every rank calls this. As for `paddle.distributed.shard_tensor`, a plain parameter must have the
    same values on all ranks. One that is distributed already is moved. Each stays the object that
    it was, so ties hold, and `paddle.distributed.shard_optimizer` can follow.
    """
    paddle = load("paddle")
    if not isinstance(layer, paddle.nn.Layer):
        raise PlanError(f"expected a paddle.nn.Layer, not {brief(layer)}")
    if not callable(getattr(rules, "layouts", None)):
        raise PlanError(f"expected Rules, as from planner.model.Rules.load, not {brief(rules)}")
    if (last := max(rules.mesh.rank_ids)) >= (size := paddle.distributed.get_world_size()):
        raise PlanError(f"the rules use rank {last}, and there are only {size} ranks")
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in layer.state_dict().items():
        tensors.setdefault(id(tensor), (name, tensor))  # a tied one goes by its first name
    layouts = rules.layouts({name: (tuple(it.shape), it.dtype) for name, it in tensors.values()})
    # Nothing changes until every tensor is known to fit.
    destinations = [
        _destination(name, it, layouts[name], rules.mesh) for name, it in tensors.values()
    ]
    with paddle.no_grad():
        for (_, tensor), destination in zip(tensors.values(), destinations):
            _lay_out(tensor, destination)
    return layer


def _destination(name: str, tensor: Tensor, layout: Layout, mesh: ProcessMesh) -> PaddleLayout:
    """Return where a tensor goes: on the rules' own mesh, unless only some ranks have it."""
    try:
        if layout.shape != tuple(tensor.shape):
            raise PlacementError(
                f"the rules pad it to {list(layout.shape)}; build it in that shape"
            )
        if layout.partial_axes:
            raise PlacementError("the rules make it Partial, which no optimizer can update")
        is_everywhere = layout.mesh.size == mesh.size
        return PaddleLayout(for_paddle(layout, mesh if is_everywhere else None, setter=True))
    except PlacementError as error:
        raise PlanError(f"tensor {brief(name)}: {error}") from None


def _lay_out(tensor: Tensor, destination: PaddleLayout) -> None:
    """Paddle has no public way to change what a parameter holds, and keep the object."""
    if getattr(tensor, "_init_func", None) and not tensor._is_initialized():  # noqa: SLF001
        # Under LazyGuard it has no values yet. Paddle makes each rank's own when it is initialised.
        laid = load("paddle.distributed").shard_tensor(
            tensor, destination.mesh, destination.placements
        )
        tensor.set_init_func(laid._init_func)  # noqa: SLF001
    elif tensor.is_dist():
        laid = reshard(tensor, destination.mesh, destination.placements)
    else:
        whole = destination.replicated.wrap(
            None if destination.local_shape is None else tensor.detach()
        )
        laid = reshard(whole, destination.mesh, destination.placements)
    tensor._set_impl(laid)  # noqa: SLF001
    tensor.clear_gradient(False)
