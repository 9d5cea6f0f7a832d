"""Find the cheapest sequence of collectives from one layout of a tensor to another.

Names load on first use, so a process that only runs a stored plan never imports the search.
"""

from typing import TYPE_CHECKING

from planner import lazy

if TYPE_CHECKING:
    from planner.cost.custom import CustomCollective as CustomCollective
    from planner.cost.link import Link as Link
    from planner.cost.topology import Topology as Topology
    from planner.errors import PlanError as PlanError
    from planner.plan.value import Plan as Plan
    from planner.search.even.graph import reshard_graph as reshard_graph
    from planner.search.matrix import cost_matrix as cost_matrix
    from planner.search.reshard import plan_alternatives as plan_alternatives
    from planner.search.reshard import plan_reshard as plan_reshard
    from planner.steps.step import Step as Step
    from planner.steps.step import Transfer as Transfer
    from planner.version import __version__ as __version__

_HOMES = {
    "CustomCollective": "cost.custom",
    "Link": "cost.link",
    "Plan": "plan.value",
    "PlanError": "errors",
    "Step": "steps.step",
    "Topology": "cost.topology",
    "Transfer": "steps.step",
    "__version__": "version",
    "cost_matrix": "search.matrix",
    "plan_alternatives": "search.reshard",
    "plan_reshard": "search.reshard",
    "reshard_graph": "search.even.graph",
}

lazy.export(__name__, _HOMES)
