"""A distributed tensor, and the calls that change its layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from placements import Layout, Placement, ProcessMesh, parse_layout
from placements.errors import brief
from placements.reading import check_mesh
from planner.backends.custom import functions_for
from planner.backends.numpy_arrays import ARRAYS, Array, checked_shard
from planner.backends.part import Part
from planner.cost.custom import CustomCollective, declared
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.ops.equation import matmul_subscripts
from planner.plan.value import Plan
from planner.program.instructions import Style
from planner.program.jobs import CACHED_PLANS, job_of
from planner.search.reshard import Ops, plan_reshard
from planner.spmd import world
from planner.spmd.agreement import Side, submit
from planner.spmd.tasks import Work
from planner.spmd.team import Team

Placements = Sequence[Placement] | str | None
Sizes = dict[int, Sequence[int]] | None


@dataclass(frozen=True, eq=False, repr=False)
class DistTensor:
    """This rank's shard of a tensor, and the tensor's layout. Outside the mesh, `local` is None.

    Making one directly sends no message and copies nothing.
    """

    local: Array | None
    layout: Layout

    def __post_init__(self) -> None:
        if not isinstance(self.layout, Layout):
            raise PlanError(f"a DistTensor needs a Layout, not {brief(self.layout)}")
        object.__setattr__(self, "local", own_shard(self.layout, world.get_rank(), self.local))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type."""
        return self.layout.dtype

    @property
    def process_mesh(self) -> ProcessMesh:
        """The layout's mesh."""
        return self.layout.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """The layout's placements."""
        return self.layout.placements

    def __matmul__(self, other: DistTensor) -> DistTensor:
        from planner.spmd.dist_einsum import einsum

        return einsum(matmul_subscripts(self.shape, checked_tensor(other).shape), self, other)

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise PlanError(
            "a DistTensor is not an array; unshard_dtensor gives the whole tensor, and .local is "
            "only this rank's shard or addend"
        )

    def __repr__(self) -> str:
        local = None if self.local is None else list(self.local.shape)
        return f"<DistTensor {layout_text(self.layout)}, local={local}>"


def own_shard(layout: Layout, rank: int, local: object) -> Array | None:
    """Return a rank's shard if it suits the layout. Outside the mesh it must be None."""
    if rank in layout.mesh:
        return checked_shard(layout, rank, local)
    if local is not None:
        raise PlanError(f"rank {rank} is outside the mesh {layout.mesh}, so its shard must be None")
    return None


@lru_cache(maxsize=256)
def layout_text(layout: Layout) -> str:
    """Return text that differs for any two layouts."""
    return f"{layout.dtype.name}{list(layout.shape)} as {layout} on {layout.mesh}"


def mesh_of(where: ProcessMesh | Layout) -> ProcessMesh:
    """Return the mesh of an argument that is a mesh or a whole layout."""
    mesh = where.mesh if isinstance(where, Layout) else where
    check_mesh(mesh)
    return mesh


def layout_for(
    where: ProcessMesh | Layout,
    placements: Placements,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    split: str = "chunk",
    sizes: Sizes = None,
) -> Layout:
    """Return the layout that a call's arguments describe, for a tensor of this shape and dtype."""
    if not isinstance(where, Layout) and not isinstance(placements, str):
        if placements is None:
            raise PlanError("give placements after the mesh, or a Layout in place of both")
        return Layout(where, placements, shape=shape, dtype=dtype, split=split, sizes=sizes)
    if split != "chunk" or sizes is not None:
        raise PlanError("split and sizes go with a list of placements, not a Layout or text")
    if not isinstance(where, Layout):
        return parse_layout(str(placements), mesh=where, shape=shape, dtype=dtype)
    if placements is not None:
        raise PlanError("a Layout has its own placements; give it alone, or give a mesh")
    if (where.shape, where.dtype) != (tuple(shape), dtype):
        raise PlanError(
            f"the layout is for {where.dtype}{list(where.shape)}, "
            f"and the tensor is {dtype}{list(shape)}"
        )
    return where


def among(meshes: Sequence[ProcessMesh], name: str, prepare: Callable[[], Side]) -> Any:
    """Run a call on the ranks of these meshes, and return its result. Other ranks get None."""
    group = world.started().group_of(tuple(meshes))
    return submit(group, name, lambda _: prepare()).result if group.me >= 0 else None


@lru_cache(maxsize=CACHED_PLANS)
def plan_text(plan: Plan) -> str:
    """Return a short name for a plan, which ranks can compare."""
    job = job_of(plan)
    customs = "".join(f" with the custom {kind} {name!r}" for name, kind in sorted(job.customs))
    return f"plan {job.subject.digest.hex()[:16]}{customs}"


@lru_cache(maxsize=CACHED_PLANS)
def _part(plan: Plan, rank: int) -> tuple[Part, str]:
    terms = f"{layout_text(plan.src)} to {plan.dst} on {plan.dst.mesh}, {plan_text(plan)}"
    return Part(job_of(plan), rank, ARRAYS), terms


def plan_side(
    plan: Plan, source: Array | None, out: Any = None, customs: Sequence[CustomCollective] = ()
) -> Side:
    """Check this rank's arrays, and return its side of a plan. The body gives the target shard."""
    part, terms = _part(plan, world.get_rank())
    bound = part.bind(source, out)
    program = part.program(bound.strides, Style())
    functions = functions_for(part.job.customs, customs) if part.job.customs else None

    def body(team: Team) -> Work:
        yield from team.run(program, bound.memory, team.index, functions)
        return bound.targets[0] if bound.targets else None

    return Side(terms, body, None, [] if source is None else [source], bound.targets)


def checked_tensor(value: object) -> DistTensor:
    """Return an argument that must be a DistTensor."""
    if not isinstance(value, DistTensor):
        raise PlanError(
            f"expected a DistTensor, from shard_tensor or dtensor_from_local, not {brief(value)}"
        )
    return value


def _move(
    name: str,
    tensor: DistTensor,
    mesh: ProcessMesh,
    target: Callable[[], Layout],
    out: Array | None,
    collectives: Iterable[CustomCollective],
    **options: Any,
) -> DistTensor:
    dst = None

    def prepare() -> Side:
        nonlocal dst
        dst, customs = target(), declared(collectives)
        plan = plan_reshard(tensor.layout, dst, collectives=customs, **options)
        return plan_side(plan, tensor.local, out, customs)

    local = among([tensor.layout.mesh, mesh], name, prepare)
    return DistTensor(local, dst or target())


def reshard(
    dist_tensor: DistTensor,
    mesh: ProcessMesh | Layout,
    placements: Placements = None,
    *,
    split: str = "chunk",
    sizes: Sizes = None,
    out: Array | None = None,
    ops: Ops = "any",
    topology: Topology | None = None,
    max_scratch: int | str | None = None,
    collectives: Iterable[CustomCollective] = (),
) -> DistTensor:
    """Return the tensor in another layout, by the cheapest plan. Both meshes' ranks must call it.

    The new shard is `out`, if given. The last four options are those of `plan_reshard`.
    """
    src = checked_tensor(dist_tensor).layout
    return _move(
        "reshard",
        dist_tensor,
        mesh_of(mesh),
        lambda: layout_for(mesh, placements, src.shape, src.dtype, split, sizes),
        out,
        collectives,
        ops=ops,
        topology=topology,
        max_scratch=max_scratch,
    )


def unshard_dtensor(
    dist_tensor: DistTensor,
    *,
    topology: Topology | None = None,
    collectives: Iterable[CustomCollective] = (),
) -> Array | None:
    """Return the whole tensor as a new array on each rank of its mesh, and None on any other."""
    src = checked_tensor(dist_tensor).layout
    whole = Layout(src.mesh, shape=src.shape, dtype=src.dtype)
    return _move(
        "unshard_dtensor",
        dist_tensor,
        src.mesh,
        lambda: whole,
        None,
        collectives,
        topology=topology,
    ).local
