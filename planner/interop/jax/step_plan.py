"""The plan of a JAX step, with what was found when it was compiled beside jit's own program."""

from __future__ import annotations

from planner.graph import GraphPlan
from planner.interop.jax.footprints import LIMITS, Footprint
from planner.units import bytes_text, table_text


class StepPlan(GraphPlan):
    """A GraphPlan, whose `traffic_bytes`, `matmul_flops` and `peak_bytes` are of what runs.

    `falls_back` says that this is `jax.jit`'s own program. The layouts are then those of a plan
    that is not used. `compiled` and `jit` are the two Footprints, or None for one that has none.
    """

    def __init__(
        self, plan: GraphPlan, compiled: Footprint | None, jit: Footprint | None, why_not: str = ""
    ) -> None:
        vars(self).update(vars(plan), notes=list(plan.notes))
        self.compiled, self.jit, self.falls_back = compiled, jit, bool(why_not)
        if why_not:
            self.notes.append(f"This falls back to jax.jit's own program: {why_not}.")
        if (used := jit if why_not else compiled) is not None:
            self.traffic_bytes, self.peak_bytes = used.traffic_bytes, used.peak_bytes
            self.matmul_flops = used.matmul_flops

    def __str__(self) -> str:
        columns = {"the plan": self.compiled, "jax.jit": self.jit}
        found = {name: own for name, own in columns.items() if own is not None}
        labels = {field: limit.label for field, limit in LIMITS.items()}
        labels["peak_bytes"] = "peak memory"
        if all(own.flops == own.looped_flops for own in found.values()):
            del labels["looped_flops"]
        rows = [("compiled, for a rank", *found)]
        for field, label in labels.items():
            as_text = bytes_text if field.endswith("bytes") else "{:,}".format
            rows.append((label, *[as_text(getattr(own, field)) for own in found.values()]))
        figures = table_text(rows, right=range(1, len(rows[0])))
        if self.falls_back:
            return "\n".join([figures, *self.notes])
        return "\n".join([*self._steps_text(), figures, "", self._search_text(), *self.notes])
