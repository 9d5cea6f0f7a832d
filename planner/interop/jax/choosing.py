"""Compile a plan's program beside `jax.jit`'s, and keep it only if it is no worse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.graph import GraphPlan, plan_graph
from planner.graph.choose import plans_with_less_memory, plans_with_less_work
from planner.interop.jax.footprints import LIMITS, Footprint
from planner.interop.jax.program import FlatFunction, Program
from planner.interop.jax.running import as_function
from planner.interop.jax.step_plan import StepPlan
from planner.units import bytes_text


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
    described = program.described()
    cheapest = plan_graph(described.graph, topology=topology)
    is_on_cpus = program.mesh.devices.flat[0].platform == "cpu"
    # These are never run, and the quality of the machine code changes none of their figures.
    options = {"xla_backend_optimization_level": 0} if is_on_cpus else None

    def measured(function: FlatFunction) -> Footprint:
        return Footprint.of(program.lower(function, donated).compile(options))

    def fits(footprint: Footprint) -> bool:
        return limit is None or footprint.peak_bytes <= limit

    def outcome(plan: GraphPlan, run: FlatFunction, own: Footprint | None, why: str) -> Chosen:
        step_plan = StepPlan(plan, own, jit, why)
        step_plan.notes[:0] = described.notes
        return Chosen(program, step_plan, run)

    try:
        jit = measured(program.as_written)
    except load("jax.errors").JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or described.obstacles:
            raise
        jit = None  # an accelerator's compiler refuses a program that does not fit
    rival = jit if jit is not None and fits(jit) else None

    def plans() -> Iterator[GraphPlan]:
        yield cheapest
        yield from plans_with_less_work(cheapest)
        if not rival or any(set(own.excesses(rival)) <= {"temporary_bytes"} for own in trials):
            yield from plans_with_less_memory(cheapest)

    trials: list[Footprint] = []
    why_not = described.obstacles[0] if described.obstacles else ""
    for plan in () if why_not else plans():
        run = as_function(program, described, plan)
        try:
            footprint = measured(run)
        except Exception as error:  # jit can run the function, so nothing here is the user's fault
            if jit is None:
                raise
            why_not = f"the plan did not compile ({str(error).strip().splitlines()[0]})"
            break
        if fits(footprint) and not (rival and footprint.excesses(rival)):
            return outcome(plan, run, footprint, "")
        trials.append(footprint)
        if rival and footprint.traffic_bytes >= rival.traffic_bytes:
            break  # a leaner plan sends no less, so nothing is left to gain
    if rival is None:
        least = min(own.peak_bytes for own in [jit, *trials] if own)
        raise PlanError(
            f"no program that was compiled fits in max_memory={limit} ({bytes_text(limit or 0)}); "
            f"the least that can be met is {least} ({bytes_text(least)})"
        )
    if not trials:
        return outcome(cheapest, program.as_written, None, why_not)
    footprint = trials[0]
    labels = [LIMITS[field][0] for field in footprint.excesses(rival)]
    why_not = (
        f"the plan is worse in {' and '.join(labels)}" if labels else "the plan is over max_memory"
    )
    return outcome(cheapest, program.as_written, footprint, why_not)
