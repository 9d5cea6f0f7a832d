"""Plan a reshard: check the request, find its route, and cache the answer."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from placements import Layout
from placements.errors import brief, is_whole_number
from planner.cost.custom import CustomCollective, declared
from planner.cost.estimate import TICKS_PER_SECOND, step_cost
from planner.cost.scratch import rounds_within
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.plan.pair import check_pair
from planner.plan.value import Plan
from planner.search.request import Request, Route
from planner.search.router import Router
from planner.steps.step import Step
from planner.units import byte_count

CACHE_SIZE = 1024
MAX_ALTERNATIVES = 100
Ops = Literal["any", "regular"]


def plan_reshard(
    src: Layout,
    dst: Layout,
    *,
    ops: Ops = "any",
    topology: Topology | None = None,
    max_scratch: int | str | None = None,
    collectives: Iterable[CustomCollective] = (),
) -> Plan:
    """Return the cheapest plan from `src` to `dst`: least traffic, or least time on a topology.

    `ops="regular"` leaves out `exchange`. `max_scratch`, in bytes or as text such as "1GiB", makes
    the plan run in as many rounds as that limit needs. `collectives` are your own, for the plan
    to use where they are faster.
    """
    check_pair(src, dst)
    request, limit = checked_request(ops, topology), checked_limit(max_scratch)
    if collectives != () and (customs := declared(collectives)):
        if topology is None:
            raise PlanError(
                "custom collectives are compared by time, so they need a topology, "
                "such as Topology.preset('h100')"
            )
        # A custom collective's cost function may change its answers, so this plan is not cached.
        # It also runs in one round, on whole shards, and is dropped if that needs too much scratch.
        plan = cached_plan.__wrapped__(src, dst, request._replace(collectives=customs), None)
        if limit is None or plan.scratch_bytes <= limit:
            return plan
    return cached_plan(src, dst, request, limit)


def plan_alternatives(
    src: Layout,
    dst: Layout,
    count: int,
    *,
    ops: Ops = "any",
    topology: Topology | None = None,
    max_scratch: int | str | None = None,
) -> list[Plan]:
    """Return up to `count` plans: that of `plan_reshard`, then the next cheapest that differ.

    Plans differ if their communicating steps differ in kind, in axes or in cost.
    """
    if not is_whole_number(count) or not 1 <= count <= MAX_ALTERNATIVES:
        raise PlanError(f"the number of plans must be 1 to {MAX_ALTERNATIVES}, not {brief(count)}")
    best = plan_reshard(src, dst, ops=ops, topology=topology, max_scratch=max_scratch)
    if not best.traffic_bytes:
        return [best]
    request, limit = checked_request(ops, topology), checked_limit(max_scratch)
    found = {_outline(best.steps, request): best}
    for route in Router(request).alternatives(src, dst, count):
        if len(found) == count:
            break
        if (outline := _outline(route.steps, request)) not in found:
            found[outline] = _plan_of(src, dst, route, request, limit)
    return [found[outline] for outline in sorted(found, key=lambda steps: sum(s[2] for s in steps))]


def _outline(steps: Iterable[Step], request: Request) -> tuple[tuple[str, object, int], ...]:
    """Return what tells alternatives apart: the kind, axes and cost of each collective."""
    return tuple((s.kind, s.axes, step_cost(s, request.topology)) for s in steps if not s.is_local)


def checked_request(ops: str, topology: Topology | None) -> Request:
    """Check the options that decide which plan is the cheapest."""
    if not isinstance(ops, str) or ops not in ("any", "regular"):
        raise PlanError(f"ops must be 'any' or 'regular', not {brief(ops)}")
    if topology is not None and not isinstance(topology, Topology):
        raise PlanError(
            f"topology must be a Topology, not {brief(topology)}; "
            "see Topology.preset, Topology.load and Topology.two_level"
        )
    return _shared_request(ops == "any", topology)


# Prices are looked up by their request. Equal ones are made one object, which compares at once.
_shared_request = lru_cache(maxsize=64)(Request)


def checked_limit(max_scratch: float | str | None) -> int | None:
    """Return a scratch limit in bytes."""
    return None if max_scratch is None else byte_count(max_scratch, "max_scratch")


@lru_cache(maxsize=CACHE_SIZE)
def cached_plan(src: Layout, dst: Layout, request: Request, limit: int | None) -> Plan:
    """Return the plan for checked arguments."""
    router = Router(request)
    if (route := router.best(src, dst)) is None:
        raise PlanError(
            f"found no plan of regular collectives from {src} on mesh {brief(str(src.mesh))} "
            f'to {dst} on mesh {brief(str(dst.mesh))}; use ops="any", which allows an exchange'
        )
    return plan_from(router, src, dst, route, limit)


def plan_from(router: Router, src: Layout, dst: Layout, route: Route, limit: int | None) -> Plan:
    """Return a route as a plan, with the figures that the search has already worked out."""
    plan = _plan_of(src, dst, route, router.request, limit)
    if (floor := router.floors.get((src, dst))) is not None:
        plan.__dict__["floor_bytes"] = floor
    if plan.topology and not plan.tiling:
        plan.__dict__["estimated_seconds"] = route.cost / TICKS_PER_SECOND
    return plan


def _plan_of(src: Layout, dst: Layout, route: Route, request: Request, limit: int | None) -> Plan:
    return Plan(
        src,
        dst,
        route.steps,
        topology=request.topology,
        stopped_early=route.stopped_early,
        tiling=() if limit is None else rounds_within(src, route.steps, limit),
    )
