"""The Plan that users get: a BasePlan that can also be printed, stored and drawn."""

from __future__ import annotations

from dataclasses import dataclass

from planner.plan.base import BasePlan
from planner.plan.json_format import read_plan, write_plan
from planner.plan.printout import plan_text


@dataclass(frozen=True, repr=False)
class Plan(BasePlan):
    """The steps that turn `src` into `dst`. Get one from `plan_reshard` or `Plan.from_json`.

    `stopped_early` is true if the search ran out of its budget, so a cheaper plan may exist.
    """

    def to_json(self) -> str:
        """Return the plan as versioned JSON, which `from_json` reads."""
        return write_plan(self)

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        """Read a plan and check every step of it."""
        return read_plan(text, Plan)

    def _repr_html_(self) -> str:
        from planner.pictures.plan import plan_fragment  # only a notebook needs it

        return plan_fragment(self)

    def __str__(self) -> str:
        return plan_text(self)

    def __repr__(self) -> str:
        kinds = ", ".join(step.kind for step in self.steps) or "no steps"
        return f"<Plan {self.src} -> {self.dst}: {kinds}; {self.traffic_bytes} bytes>"
