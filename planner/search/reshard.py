"""Plan a reshard: check the request, pick the search that suits the pair, and cache the answer."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from placements import Layout
from placements.errors import brief
from planner.cost.custom import CustomCollective, declared
from planner.cost.estimate import step_cost
from planner.cost.scratch import rounds_within
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.plan.base import check_pair
from planner.plan.value import Plan
from planner.search.even.astar import EvenSearch
from planner.search.request import Request, Route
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
    if not _is_whole(count) or not 1 <= count <= MAX_ALTERNATIVES:
        raise PlanError(f"the number of plans must be 1 to {MAX_ALTERNATIVES}, not {brief(count)}")
    best = plan_reshard(src, dst, ops=ops, topology=topology, max_scratch=max_scratch)
    if not best.traffic_bytes:
        return [best]
    request, limit = checked_request(ops, topology), checked_limit(max_scratch)
    routes: Iterable[Route]
    if search := EvenSearch.between(src, dst, request):
        routes = itertools.islice(search.routes(visits=count), 20 * count)
    else:
        routes = _bridged(src, dst, request, every=True)
    found = {_outline(best.steps, request): best}
    for route in routes:
        if len(found) == count:
            break
        if (outline := _outline(route.steps, request)) not in found:
            found[outline] = _plan_of(src, dst, route, request, limit)
    return [found[outline] for outline in sorted(found, key=lambda steps: sum(s[2] for s in steps))]


def _outline(steps: Iterable[Step], request: Request) -> tuple[tuple[str, object, int], ...]:
    """Return what tells alternatives apart: the kind, axes and cost of each collective."""
    return tuple((s.kind, s.axes, step_cost(s, request.topology)) for s in steps if not s.is_local)


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def checked_request(ops: str, topology: Topology | None) -> Request:
    """Check the options that decide which plan is the cheapest."""
    if not isinstance(ops, str) or ops not in ("any", "regular"):
        raise PlanError(f"ops must be 'any' or 'regular', not {brief(ops)}")
    if topology is not None and not isinstance(topology, Topology):
        raise PlanError(
            f"topology must be a Topology, not {brief(topology)}; "
            "see Topology.preset, Topology.load and Topology.two_level"
        )
    return Request(ops == "any", topology)


def checked_limit(max_scratch: float | str | None) -> int | None:
    """Return a scratch limit in bytes."""
    return None if max_scratch is None else byte_count(max_scratch, "max_scratch")


@lru_cache(maxsize=CACHE_SIZE)
def cached_plan(src: Layout, dst: Layout, request: Request, limit: int | None) -> Plan:
    """Return the plan for checked arguments."""
    route, floor = best_route(src, dst, request)
    if route is None:
        raise PlanError(
            f"found no plan of regular collectives from {src} on mesh {brief(str(src.mesh))} "
            f'to {dst} on mesh {brief(str(dst.mesh))}; use ops="any", which allows an exchange'
        )
    plan = _plan_of(src, dst, route, request, limit)
    if floor is not None:
        plan.__dict__["floor_bytes"] = floor  # spares the plan working it out rank by rank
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


def best_route(src: Layout, dst: Layout, request: Request) -> tuple[Route | None, int | None]:
    """Return the route of the cheapest plan, if any, and the floor if the search came by it."""
    route, floor = _direct_route(src, dst, request)
    return route or _by_way_of_whole_dims(src, dst, request), floor


def _direct_route(src: Layout, dst: Layout, request: Request) -> tuple[Route | None, int | None]:
    """Return the best route, if any, and the floor if the search has it in closed form.

    An even pair on one mesh goes to A*. Any other pair goes to the bridge search. An even pair on
    a small tensor may go to both, and the better route wins.
    """
    if src == dst:
        return Route(0, ()), 0
    search = EvenSearch.between(src, dst, request) if src.nbytes else None
    if search is None and (not src.nbytes or src.equivalent(dst)):
        return Route(0, (Step("slice", src, dst, request.tiers),)), 0
    routes = []
    floor = search.floor_bytes if search else None
    if search and (route := search.best()):
        # If the tensor was too small to cut as finely as A* wanted, an uneven cut may share the
        # work better. The bridge search tries that, unless this route is already at the floor.
        if not (request.exchange and search.cramped) or route.cost in (0, floor):
            return route, floor
        routes.append(route)
    routes += _bridged(src, dst, request, stand_in=search is None)[:1]
    if not routes:
        return None, floor
    early = any(route.stopped_early for route in routes)
    return min(routes, key=lambda route: route.merit)._replace(stopped_early=early), floor


def _bridged(
    src: Layout, dst: Layout, request: Request, *, stand_in: bool = True, every: bool = False
) -> list[Route]:
    # Imported here, so that a process that plans only even pairs starts faster.
    from planner.search.uneven.bridge import BridgeSearch

    return BridgeSearch(src, dst, request, stand_in=stand_in).routes(every=every)


def _by_way_of_whole_dims(src: Layout, dst: Layout, request: Request) -> Route | None:
    """Return a route that makes some dims whole and cuts them again, as a last resort.

    Without an exchange, that is the only way between cut points that do not nest. Three ways are
    tried, smallest shards first: move the axes of those dims to another dim for a while, gather
    those dims, or gather the whole tensor.
    """
    from planner.search.uneven.recutting import gathered, parked
    from planner.search.uneven.stand_in import awkward_dims

    awkward = awkward_dims(src, dst)
    ways = [[parked(src, awkward)], [gathered(src, awkward), gathered(dst, awkward)]]
    ways.append([gathered(end, range(src.ndim)) for end in (src, dst)])
    for stops in ways:
        legs = []
        for before, after in itertools.pairwise([src, *stops, dst]):
            if (leg := _direct_route(before, after, request)[0]) is None:
                break
            legs.append(leg)
        else:
            steps = tuple(step for leg in legs for step in leg.steps)
            early = any(leg.stopped_early for leg in legs)
            return Route(sum(leg.cost for leg in legs), steps, early)
    return None
