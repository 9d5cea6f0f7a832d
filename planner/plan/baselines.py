"""What frameworks do today, as plans that are priced and run like any other."""

from placements import Layout
from planner.cost.topology import Topology
from planner.plan.baseline_steps import paddle_steps, replicating_steps
from planner.plan.value import Plan


def replicate_then_slice(src: Layout, dst: Layout, *, topology: Topology | None = None) -> Plan:
    """Return the plan that builds the whole tensor on every source rank, and then cuts it."""
    return Plan(src, dst, replicating_steps(src, dst, topology), topology=topology)


def paddle_rule(src: Layout, dst: Layout, *, topology: Topology | None = None) -> Plan | None:
    """Return the plan of Paddle's n-d rule, or None where that rule has no answer."""
    steps = paddle_steps(src, dst, topology)
    return None if steps is None else Plan(src, dst, steps, topology=topology)
