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
from planner.graph.problem import Choice
from planner.graph.solving import cheapest
from planner.graph.space import Space
from planner.search.reshard import checked_request
from planner.units import byte_count

# What touching a byte costs, as a share of sending it. A device reads its own memory some tens of
# times faster than it sends.
HOLDING_SHARES = (0.004, 0.03)
# Limits on memory, as shares of the way from the least peak to that of the cheapest plan.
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


def plans_with_less_work(cheapest_plan: GraphPlan) -> Iterator[GraphPlan]:
    """Yield other plans of a graph, which give up more and more traffic for smaller shards.

    Each byte that an op reads or writes gets a price, so less work is repeated on several ranks.
    """
    seen = [cheapest_plan.strategies]
    for share in HOLDING_SHARES:
        space = Space(cheapest_plan.graph, cheapest_plan.topology, holding_share=share)
        choice, _ = cheapest(space.problem)
        plan = _other_plan(cheapest_plan, space, Memory(space), choice, is_limited=False)
        if plan.strategies not in seen:
            seen.append(plan.strategies)
            yield plan


def plans_with_less_memory(cheapest_plan: GraphPlan) -> Iterator[GraphPlan]:
    """Yield the cheapest plans of a graph under a falling limit, down to the least there is."""
    space = Space(cheapest_plan.graph, cheapest_plan.topology, keep_all=True)
    memory = Memory(space)
    least = int(memory.least(space.problem).max())
    if cheapest_plan.peak_bytes <= least:
        return
    for share in MEMORY_SHARES:
        limit = least + int(share * (cheapest_plan.peak_bytes - least))
        choice, _ = cheapest_within(space, memory, limit)
        yield _other_plan(cheapest_plan, space, memory, choice, is_limited=True)


def _other_plan(
    cheapest_plan: GraphPlan, space: Space, memory: Memory, choice: Choice, is_limited: bool
) -> GraphPlan:
    """Return a plan whose `gap` says how far it is from the cheapest of all."""
    bound = cheapest_plan.cost * (1 - cheapest_plan.gap)
    return GraphPlan(space, choice, bound, int(memory.held(choice).max()), is_limited)
