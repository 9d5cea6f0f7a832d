"""The explicit graph of all the layouts of a tensor on a small mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from placements import Layout, Partial, ProcessMesh
from placements.errors import listed
from placements.reductions import check_op
from planner.cost.estimate import TICKS_PER_SECOND, step_ticks
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.search.even.every_move import EveryMove
from planner.search.even.pricing import ByTraffic
from planner.search.even.states import OP_CODES, Space
from planner.search.reshard import checked_request
from planner.steps.step import Step

if TYPE_CHECKING:
    import networkx as nx

MAX_STATES = 20_000
MAX_EDGES = 1_000_000


def reshard_graph(
    mesh: ProcessMesh,
    shape: Sequence[int],
    *,
    dtype: Any = "float32",
    partial_ops: Sequence[str] = ("sum",),
    topology: Topology | None = None,
) -> nx.DiGraph[Layout]:
    """Return a networkx DiGraph of the even layouts, with an edge for every regular step.

    An edge has `kind`, `traffic_bytes`, `estimated_seconds` if there is a topology, and `weight`,
    which is the time if there is one and else the traffic. A node has `shard_bytes`. A layout that
    uses part of an axis is on a refinement of the mesh. Digits are no finer than one block for
    each rank squared, which is all that a cheapest plan between plain placements can use.
    """
    import networkx as nx

    request = checked_request("regular", topology)
    whole = Layout(mesh, shape=shape, dtype=dtype)
    ops = [Partial(op).op for op in listed(partial_ops, "partial_ops")]
    for op in ops:
        check_op(op, whole.dtype)
    found = Space.around(whole)
    assert found is not None
    space, [start] = found
    moves = EveryMove(space, [{OP_CODES[op] for op in ops}] * len(start), mesh.size**2)
    too_large = PlanError(
        f"the graph of shape {whole.shape} on mesh {mesh} is past the limit of {MAX_STATES} "
        f"layouts or {MAX_EDGES} steps; use a smaller one, or plan_reshard for single pairs"
    )
    if moves.most_states() > MAX_STATES:
        raise too_large
    pricing = ByTraffic(space)
    graph: nx.DiGraph[Layout] = nx.DiGraph()
    layouts, waiting, edges = {start: whole}, [start], 0
    while waiting:
        state = waiting.pop()
        before = layouts[state]
        graph.add_node(before, shard_bytes=space.shard(state) * whole.dtype.itemsize)
        for move in moves.regular(state):
            if (edges := edges + 1) > MAX_EDGES:
                raise too_large
            if move.state not in layouts:
                layouts[move.state] = space.layout(move.state)
                waiting.append(move.state)
            after, traffic = layouts[move.state], pricing.traffic(state, move)[0]
            edge: dict[str, Any] = {"kind": move.kind, "traffic_bytes": traffic, "weight": traffic}
            if topology is not None:
                time = step_ticks(Step(move.kind, before, after, request.tiers), topology)
                edge["weight"] = edge["estimated_seconds"] = time / TICKS_PER_SECOND
            graph.add_edge(before, after, **edge)
    return graph
