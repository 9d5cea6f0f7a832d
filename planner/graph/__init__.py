"""Choose the layout of every value in a graph of ops. See docs/guides/graphs.md."""

from planner.graph.choose import plan_graph
from planner.graph.description import Graph
from planner.graph.plan import GraphPlan

__all__ = ["Graph", "GraphPlan", "plan_graph"]
