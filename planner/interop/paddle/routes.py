"""Move a distributed tensor's shard to other placements, outside autograd.

A tensor's `process_mesh` and `placements` point into the tensor, and dangle once it is gone. So
what is kept here is read from them at once, and made anew.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from placements import Layout, Placement, PlacementError, Replicate
from planner.backends.paddle.arrays import Tensor, paddle_dtype
from planner.backends.paddle.backend import PaddleBackend
from planner.backends.part import keep
from planner.extras import load
from planner.interop.paddle.objects import (
    from_mesh,
    from_placement,
    from_placements,
    placements_of,
    to_mesh,
    to_placement,
)
from planner.program.jobs import PlanJob
from planner.search.reshard import plan_reshard

CACHE_SIZE = 1024

_routes: dict[Any, Route] = {}
_agreed: set[bytes] = set()  # never emptied, as all ranks must know alike whether to agree


@cache
def _backend() -> PaddleBackend:
    return PaddleBackend()


class PaddleLayout:
    """A layout, with Paddle's objects for it."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.mesh = layout, to_mesh(layout.mesh)
        self.placements = [to_placement(placement) for placement in layout.placements]
        rank = _backend().rank
        self.local_shape = list(layout.local_shape(rank)) if rank in layout.mesh else None
        self._dims, self._dtype = list(layout.shape), paddle_dtype(layout.dtype)

    @cached_property
    def reduced(self) -> PaddleLayout:
        """The same with a Replicate for each Partial."""
        return self._with([Replicate() if it.is_partial() else it for it in self.layout.placements])

    @cached_property
    def replicated(self) -> PaddleLayout:
        """The whole tensor on each rank of the same mesh."""
        return self._with([Replicate()] * self.layout.mesh.ndim)

    def _with(self, placements: list[Placement]) -> PaddleLayout:
        layout = self.layout
        return PaddleLayout(Layout(layout.mesh, placements, shape=layout.shape, dtype=layout.dtype))

    def shard_of(self, tensor: Tensor) -> Tensor | None:
        """Return this rank's shard, checked. Paddle may give an empty one any shape."""
        if self.local_shape is None:
            return None
        if 0 in self.local_shape:
            return self.zeros()
        if not tensor._is_initialized():  # noqa: SLF001
            raise PlacementError(
                f"this tensor has no values on rank {_backend().rank}; if it was made under "
                "LazyGuard, call its initialize() first"
            )
        shard = tensor._local_value()  # noqa: SLF001
        if list(shard.shape) != self.local_shape:
            raise PlacementError(
                f"a tensor of shape {self._dims} with placements {self.placements} must have a "
                f"shard of {self.local_shape} on rank {_backend().rank}, and this one has "
                f"{list(shard.shape)}; Paddle's ops can do that to uneven shards, so reshard to "
                "Replicate before the op that made it"
            )
        return shard

    def zeros(self) -> Tensor:
        """Return a shard of zeros. A rank outside the mesh has one of no elements."""
        paddle, shape = load("paddle"), [0] if self.local_shape is None else self.local_shape
        return (paddle.empty if 0 in shape else paddle.zeros)(shape, self._dtype)

    def wrap(self, shard: Tensor | None) -> Tensor:
        """Return the distributed tensor of which this rank has `shard`. Nothing is copied."""
        local = self.zeros() if shard is None else shard
        return load("paddle").Tensor(
            local, dims=self._dims, process_mesh=self.mesh, placements=self.placements
        )


class Route:
    """All that a move needs and that does not depend on the data."""

    def __init__(self, src: Layout, dst: Layout) -> None:
        self.start, self.end = PaddleLayout(src), PaddleLayout(dst)
        plan = plan_reshard(src, dst)
        self._job, self._has_no_steps = PlanJob(plan), not plan.steps
        self._prepared = _backend().prepared(self._job, False)
        self._sends = plan.traffic_bytes > 0

    def move(self, tensor: Tensor) -> Tensor:
        """Return the moved tensor. The first time, the ranks check that they agree on the move."""
        shard = self.start.shard_of(tensor)
        if self._has_no_steps:
            return self.end.wrap(shard)
        if self._sends and (digest := self._job.subject.digest) not in _agreed:
            moved = _backend().run_job(self._job, shard, None)
            _agreed.add(digest)
            return self.end.wrap(moved)
        return self.end.wrap(self._prepared(shard))


def route_of(tensor: Tensor, mesh: Any, placements: Sequence[Any]) -> Route:
    """Return the route from where a distributed tensor is to these placements."""
    ends = (tensor.process_mesh, placements_of(tensor)), (mesh, placements)
    key = tuple(tensor.shape), tensor.dtype, _cache_key(*ends[0]), _cache_key(*ends[1])
    if (route := _routes.get(key)) is None:
        src, dst = (_layout(on, given, tensor) for on, given in ends)
        route = keep(_routes, key, Route(src, dst), CACHE_SIZE)
    return route


def _cache_key(mesh: Any, placements: Sequence[Any]) -> tuple[Any, ...]:
    """Return a key that is quick to make. A Shard with an order does not print its factor."""
    shard = load("paddle.distributed").Shard
    each = [
        (type(it), str(it), isinstance(it, shard) and it.get_split_factor()) for it in placements
    ]
    return tuple(mesh.shape), tuple(mesh.process_ids), tuple(mesh.dim_names), *each


def _layout(mesh: Any, placements: Sequence[Any], tensor: Tensor) -> Layout:
    """Paddle lets a list of placements be too short, or too long by some Replicates."""
    given, axes = list(placements), from_mesh(mesh).ndim
    while len(given) > axes and from_placement(given[-1]) == Replicate():
        given.pop()
    given += [load("paddle.distributed").Replicate()] * (axes - len(given))
    return from_placements(mesh, given, shape=tensor.shape, dtype=tensor.dtype)
