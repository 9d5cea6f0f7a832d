"""Compile a plan's program beside `jax.jit`'s, and keep it only if it is no worse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.graph import Graph, GraphPlan, plan_graph
from planner.graph.choose import plans_with_less_memory, plans_with_less_work
from planner.interop.jax.footprints import Footprint
from planner.interop.jax.objects import from_mesh
from planner.interop.jax.program import FlatFunction, Program
from planner.interop.jax.running import as_function
from planner.interop.jax.step_plan import StepPlan
from planner.interop.jax.tracing.obstacles import is_wrong_under_jit
from planner.units import bytes_text

_XLAS_FAULT = "before JAX 0.12.2, XLA can get the gradient of a grouped convolution wrong"


class Chosen(NamedTuple):
    """What a step runs for one set of shapes."""

    program: Program
    plan: StepPlan
    run: FlatFunction


def choose(
    program: Program, donated: Sequence[int], topology: Topology | None, limit: int | None
) -> Chosen:
    """Return the cheapest plan that is no worse than jit's program, or else that program.

    A limit on memory comes first: if jit's program is over it, any plan within it will do.
    """
    load("highspy")  # to lack it is the user's fault, unlike the failures below
    comparison = Comparison(program, donated, limit)
    try:
        described = program.described()
        cheapest = plan_graph(described.graph, topology=topology)
    except Exception as error:  # a use of a primitive that our rules did not foresee
        nothing = plan_graph(Graph(from_mesh(program.mesh)))
        return comparison.fall_back(nothing, f"it could not be planned ({_first_line(error)})")
    if described.obstacles:
        return comparison.fall_back(cheapest, described.obstacles[0])
    cheapest.notes += described.notes
    if comparison.is_jit_wrong:
        cheapest.notes.append(f"jax.jit's program is never used for this step: {_XLAS_FAULT}.")
    for plan in comparison.candidates(cheapest):
        run = as_function(program, described, plan)
        try:
            footprint = comparison.measured(run)
        except Exception as error:  # where jit can run the function, the fault is not the user's
            if comparison.baseline is None:
                raise
            return comparison.fall_back(
                cheapest, f"the plan did not compile ({_first_line(error)})"
            )
        if comparison.accepts(footprint):
            plan.notes = cheapest.notes
            return Chosen(program, StepPlan(plan, footprint, comparison.jit), run)
        comparison.rejected.append(footprint)
    worse = comparison.rejected[0].excesses_text(comparison.baseline) if comparison.baseline else ""
    return comparison.fall_back(cheapest, f"the plan is worse in {worse or 'peak memory'}")


class Comparison:
    """The figures of jit's program, and of the plans that have been `rejected`.

    `baseline` is jit's, or None if that program may not run: it is too large, or known to be wrong.
    """

    def __init__(self, program: Program, donated: Sequence[int], limit: int | None) -> None:
        self._program, self._donated, self._limit = program, donated, limit
        self.rejected: list[Footprint] = []
        self.jit: Footprint | None = None
        try:
            self.jit = self.measured(program.as_written)
        except load("jax.errors").JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # too large for an accelerator
                raise
        self.is_jit_wrong = is_wrong_under_jit(program.jaxpr, program.mesh)
        usable = None if self.is_jit_wrong else self.jit
        self.baseline = usable if usable and self._fits(usable) else None
        self._oversized = [usable] if usable and not self.baseline else []

    def measured(self, function: FlatFunction) -> Footprint:
        """Compile a function of the program's leaves, and return its figures."""
        # This is never run, and the quality of a CPU's machine code changes none of the figures.
        is_on_cpus = self._program.mesh.devices.flat[0].platform == "cpu"
        options = {"xla_backend_optimization_level": 0} if is_on_cpus else None
        return Footprint.of(self._program.lower(function, self._donated).compile(options))

    def _fits(self, footprint: Footprint) -> bool:
        return self._limit is None or footprint.peak_bytes <= self._limit

    def accepts(self, footprint: Footprint) -> bool:
        """Tell whether a plan's program may be used."""
        return self._fits(footprint) and not (self.baseline and footprint.excesses(self.baseline))

    def candidates(self, cheapest: GraphPlan) -> Iterator[GraphPlan]:
        """Yield plans that send more and more, for as long as one could be accepted.

        They do not depend on the limit, so the least peak that an error reports can be met.
        """
        yield cheapest
        for plans in (plans_with_less_work(cheapest), plans_with_less_memory(cheapest)):
            while not self._sends_too_much() and (plan := next(plans, None)):
                yield plan
            if (baseline := self.baseline) and all(
                set(own.excesses(baseline)) - {"temporary_bytes"} for own in self.rejected
            ):
                return  # less memory would not be enough

    def _sends_too_much(self) -> bool:
        return (
            self.baseline is not None
            and self.rejected[-1].traffic_bytes >= self.baseline.traffic_bytes
        )

    def fall_back(self, unused: GraphPlan, why: str) -> Chosen:
        """Fall back to jit's program, if that is allowed."""
        if self.baseline is None and self._limit is not None and self.rejected + self._oversized:
            least = min(own.peak_bytes for own in self.rejected + self._oversized)
            raise PlanError(
                f"no program fits in max_memory={self._limit} ({bytes_text(self._limit)}); "
                f"the least that can be met is {least} ({bytes_text(least)})"
            )
        if self.is_jit_wrong:
            raise PlanError(
                f"no plan can run this step, since {why}. Nor can jax.jit's own program: "
                f"{_XLAS_FAULT}. Use a newer JAX, or a mesh of one axis"
            )
        plan = StepPlan(unused, next(iter(self.rejected), None), self.jit, why)
        return Chosen(self._program, plan, self._program.as_written)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
