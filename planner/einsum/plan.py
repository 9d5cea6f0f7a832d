"""An einsum's plan: reshard the operands, compute on each rank, reshard the result."""

from __future__ import annotations

import json
from dataclasses import KW_ONLY, dataclass
from typing import Any

from placements import Layout
from planner.backends.numpy_arrays import Array
from planner.ops.equation import read_equation
from planner.ops.plan import BaseOpPlan
from planner.ops.rules.products import local_einsum
from planner.plan.json_format import layout_table, plan_table
from planner.plan.value import Plan

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class EinsumPlan(BaseOpPlan):
    """A plan for each operand, and one from the computed result to the wanted one.

    `flops` and `compute_seconds` are the busiest rank's arithmetic. `stopped_early` is true if the
    search was not exhaustive, so a cheaper choice may exist.
    """

    equation: str
    inputs: tuple[Plan, ...]
    output: Plan
    _: KW_ONLY
    stopped_early: bool = False
    flops: int = 0
    compute_seconds: float | None = None

    @property
    def layout(self) -> Layout:
        """The layout in which the result ends."""
        return self.output.dst

    @property
    def _outputs(self) -> tuple[Plan, ...]:
        return (self.output,)

    def compute(self, rank: int, *shards: Array) -> Array:
        """Return a rank's shard of `output.src`, as a new array, from its resharded operands."""
        equation = read_equation(self.equation, [plan.src.shape for plan in self.inputs])
        return self._checked(lambda *given: [local_einsum(equation, *given)], rank, shards)[0]

    def to_json(self) -> str:
        """Return versioned JSON, in which each reshard is as `Plan.to_json` writes it."""
        table: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "equation": self.equation,
            "shape": list(self.layout.shape),
            "dtype": self.layout.dtype.name,
            **layout_table(self.layout),
            "inputs": [plan_table(plan) for plan in self.inputs],
            "output": plan_table(self.output),
            "traffic_bytes": self.traffic_bytes,
            "estimated_seconds": self.estimated_seconds,
            "stopped_early": self.stopped_early,
            "flops": self.flops,
            "compute_seconds": self.compute_seconds,
            "memory_bytes": self.memory_bytes,
        }
        return json.dumps(table, indent=2)

    def __str__(self) -> str:
        return self._text(self.equation)

    def __repr__(self) -> str:
        return f"<EinsumPlan {self.equation} as {self.layout}; {self.traffic_bytes} bytes>"
