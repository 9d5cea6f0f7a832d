"""Find the cheapest sequence of collectives from one layout of a tensor to another.

Names load on first use, so a process that only runs a stored plan never imports the search.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planner.cost.custom import CustomCollective
    from planner.cost.topology import Link, Topology
    from planner.errors import PlanError
    from planner.plan import Plan
    from planner.search.graph import reshard_graph
    from planner.search.reshard import plan_alternatives, plan_reshard
    from planner.steps.step import Step, Transfer

_HOMES = {
    "CustomCollective": "planner.cost.custom",
    "Link": "planner.cost.topology",
    "Plan": "planner.plan",
    "PlanError": "planner.errors",
    "Step": "planner.steps.step",
    "Topology": "planner.cost.topology",
    "Transfer": "planner.steps.step",
    "plan_alternatives": "planner.search.reshard",
    "plan_reshard": "planner.search.reshard",
    "reshard_graph": "planner.search.graph",
}

__all__ = [
    "CustomCollective",
    "Link",
    "Plan",
    "PlanError",
    "Step",
    "Topology",
    "Transfer",
    "plan_alternatives",
    "plan_reshard",
    "reshard_graph",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
