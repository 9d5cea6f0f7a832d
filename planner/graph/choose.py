"""Choose every layout of a graph."""

from __future__ import annotations

from collections.abc import Iterator

from placements.errors import brief
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.graph.description import Graph
from planner.graph.memory import Memory, cheapest_within
from planner.graph.plan import GraphPlan
from planner.graph.solving import cheapest
from planner.graph.space import Space
from planner.search.reshard import checked_request
from planner.units import byte_count

HOLDING_SHARES = (0.004, 0.03)
MEMORY_SHARES = (0.5, 0.2, 0.0)


def plan_graph(
    graph: Graph, *, topology: Topology | None = None, max_memory: int | str | None = None
) -> GraphPlan:
    """Return the layouts that move the fewest bytes, or take the least time on a topology.

    `max_memory`, in bytes or as text such as "60GiB", limits what a rank holds at any moment.
    """
    if not isinstance(graph, Graph):
        raise PlanError(f"expected a Graph, not {brief(graph)}")
    checked_request("regular", topology)
    limit = None if max_memory is None else byte_count(max_memory, "max_memory")
    load("highspy")  # only some graphs need it, and it should not be missed on one in a hundred
    space = Space(graph, topology, keep_all=limit is not None)
    memory = Memory(space)
    if limit is None:
        choice, bound = cheapest(space.problem)
    else:
        choice, bound = cheapest_within(space, memory, limit)
    return GraphPlan(space, choice, bound, int(memory.held(choice).max()), limit is not None)


def leaner_plans(cheapest_plan: GraphPlan, for_memory: bool) -> Iterator[GraphPlan]:
    """Yield other plans of the same graph, which give up more and more traffic for smaller shards.

    The first put a price on each byte that an op reads or writes, so that less work is repeated
    on several ranks. The rest have a falling limit on memory.
    """
    graph, topology = cheapest_plan.graph, cheapest_plan.topology
    seen = [cheapest_plan.strategies]
    for share in HOLDING_SHARES:
        space = Space(graph, topology, holding_share=share)
        choice, bound = cheapest(space.problem)
        plan = GraphPlan(space, choice, bound, int(Memory(space).held(choice).max()), False)
        if plan.strategies not in seen:
            seen.append(plan.strategies)
            yield plan
    space = Space(graph, topology, keep_all=True)
    memory = Memory(space)
    least = int(memory.least(space.problem).max())
    for share in MEMORY_SHARES:
        limit = least + int(share * max(cheapest_plan.peak_bytes - least, 0))
        choice, bound = cheapest_within(space, memory, limit)
        yield GraphPlan(space, choice, bound, int(memory.held(choice).max()), True)
