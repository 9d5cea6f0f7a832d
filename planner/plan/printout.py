"""A plan as text that is plain enough to paste into a bug report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from placements import Layout
from placements.text.layout_writing import layout_text
from planner.cost.estimate import TICKS_PER_SECOND, step_ticks
from planner.units import bytes_text, seconds_text, table_text

if TYPE_CHECKING:
    from planner.plan.value import Plan


def plan_text(plan: Plan) -> str:
    """Return the problem, the steps and the figures."""
    return "\n\n".join([_problem(plan), steps_text(plan), table_text(figure_rows(plan))])


def tensor_text(layout: Layout) -> str:
    """Return a tensor's dtype, shape and size."""
    return f"{layout.dtype.name}{list(layout.shape)} ({bytes_text(layout.nbytes)})"


def _problem(plan: Plan) -> str:
    src, dst = plan.src, plan.dst
    old, new = layout_text(src, short=True), layout_text(dst, short=True)
    if src.mesh == dst.mesh:
        return f"{tensor_text(src)} on mesh {src.mesh}\nfrom  {old}\nto    {new}"
    return f"{tensor_text(src)}\nfrom  {old} on mesh {src.mesh}\nto    {new} on mesh {dst.mesh}"


def steps_text(plan: Plan) -> str:
    """Return the table of steps. `local` is the largest shard's shape."""
    if not plan.steps:
        return "no steps: the layouts are the same"
    steps = plan.steps
    columns = {
        "#": [str(number) for number in range(1, len(steps) + 1)],
        "step": [step.label for step in steps],
        "over": [",".join(step.axes) or "-" for step in steps],
        "layout after": [layout_text(step.layout, short=True) for step in steps],
        "on mesh": [str(step.layout.mesh) for step in steps],
        "local": ["x".join(map(str, step.layout.largest_shape)) or "scalar" for step in steps],
        "traffic": [bytes_text(step.traffic_bytes) for step in steps],
    }
    if all(step.layout.mesh == plan.src.mesh for step in steps):
        del columns["on mesh"]
    if plan.topology is not None:
        columns["est. time"] = step_times(plan)
    figures = range(list(columns).index("traffic"), len(columns))
    return table_text([list(columns), *zip(*columns.values())], right=figures)


def step_times(plan: Plan) -> list[str]:
    """Return the estimated time of each step, or nothing without a topology."""
    if plan.topology is None:
        return []
    ticks = [step_ticks(step, plan.topology, plan.rounds) for step in plan.steps]
    return [seconds_text(each / TICKS_PER_SECOND) for each in ticks]


def figure_rows(plan: Plan) -> list[list[str]]:
    """Return each of a plan's figures, with its name."""
    if plan.traffic_bytes == plan.floor_bytes:
        floor = "no plan can do with less"
    elif plan.floor_bytes:
        floor = f"no plan can do with less than {bytes_text(plan.floor_bytes)}"
    else:
        floor = "no floor is proven for a Partial target"
    rounds = f" in up to {plan.rounds} rounds" if plan.rounds > 1 else ""
    rows = [
        ["traffic", f"{bytes_text(plan.traffic_bytes)} a rank ({floor})"],
        ["largest shard", bytes_text(plan.largest_shard_bytes)],
        ["scratch", f"at most {bytes_text(plan.scratch_bytes)}{rounds}"],
    ]
    if plan.estimated_seconds is not None:
        time = plan.estimated_seconds
        rows.append(["estimated time", seconds_text(time) + _beside_time_floor(plan, time)])
    if plan.stopped_early:
        rows.append(["search", "stopped early, so a cheaper plan may exist"])
    return rows


def _beside_time_floor(plan: Plan, time: float) -> str:
    """Return how an estimate compares with its floor, which does not cover custom collectives."""
    if plan.is_custom or not (floor := plan.floor_seconds):
        return ""
    return f" ({ratio_text(time, floor)} the floor of {seconds_text(floor)})"


def ratio_text(cost: float, best: float) -> str:
    """Return how many times dearer one cost is than another."""
    if not best:
        return "-" if cost else "1.0x"
    places = 2 if cost != best and cost < 1.1 * best else 1
    return f"{cost / best:.{places}f}x"


def cost_of(plan: Plan) -> float:
    """Return what the search made least: the estimated time on a topology, and else the traffic."""
    return plan.traffic_bytes if plan.estimated_seconds is None else plan.estimated_seconds


def summary_text(plan: Plan, best: Plan) -> str:
    """Return a plan's cost in a few words, beside that of the best."""
    seconds = plan.estimated_seconds
    time = "" if seconds is None else f", estimated {seconds_text(seconds)}"
    return f"{bytes_text(plan.traffic_bytes)}{time} ({ratio_text(cost_of(plan), cost_of(best))})"


def minimised_text(plan: Plan) -> str:
    """Say what the plan is the cheapest in, and so what the ratios of a comparison mean."""
    cost = "traffic" if plan.topology is None else "estimated time"
    return f"This plan minimises {cost}. A ratio is another plan's {cost} over this one's."


def comparison_text(best: Plan, others: Mapping[str, Plan | None]) -> str:
    """Return `comparison_rows` as a table, with what its ratios mean."""
    rows = comparison_rows(best, others)
    return f"{table_text(rows, right=range(1, len(rows[0]) - 1))}\n{minimised_text(best)}"


def comparison_rows(best: Plan, others: Mapping[str, Plan | None]) -> list[list[str]]:
    """Return a heading, and a row for each of some plans for one problem, all priced alike."""
    timed = best.topology is not None
    costs = ["traffic", "est. time"] if timed else ["traffic"]
    rows = [["plan", *costs, "ratio", "largest shard", "collectives"]]
    for name, plan in {"this plan": best, **others}.items():
        if plan is None:
            rows.append([name, *["-"] * (len(rows[0]) - 2), "does not cover this case"])
            continue
        row = [name, bytes_text(plan.traffic_bytes)]
        if timed:
            row.append(seconds_text(plan.estimated_seconds or 0))
        row += [ratio_text(cost_of(plan), cost_of(best)), bytes_text(plan.largest_shard_bytes)]
        row.append(", ".join(step.kind for step in plan.steps if step.traffic_bytes) or "none")
        rows.append(row)
    return rows
