"""Run a plan on one rank's shard, as part of a call that the ranks of some meshes make."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from placements import Layout, ProcessMesh
from planner.backends.custom import functions_for
from planner.backends.numpy_arrays import ARRAYS, Array, checked_shard
from planner.backends.part import Part
from planner.cost.custom import CustomCollective
from planner.errors import PlanError
from planner.plan.value import Plan
from planner.program.instructions import Style
from planner.program.jobs import CACHED_PLANS, full_layout_text, job_of
from planner.spmd import world
from planner.spmd.agreement import Side, submit
from planner.spmd.tasks import Work
from planner.spmd.team import Team


def own_shard(layout: Layout, rank: int, local: object) -> Array | None:
    """Return a rank's shard if it suits the layout. Outside the mesh it must be None."""
    if rank in layout.mesh:
        return checked_shard(layout, rank, local)
    if local is not None:
        raise PlanError(f"rank {rank} is outside the mesh {layout.mesh}, so its shard must be None")
    return None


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
    terms = f"{full_layout_text(plan.src)} to {plan.dst} on {plan.dst.mesh}, {plan_text(plan)}"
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
