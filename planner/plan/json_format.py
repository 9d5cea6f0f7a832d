"""A plan as JSON. docs/reference/formats.md describes the format."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from placements import Layout, parse_layout
from placements.errors import brief
from planner.cost.custom import checked_seconds
from planner.cost.rounds import DimRounds, Rounds
from planner.cost.topology import Topology
from planner.errors import PlanError, within
from planner.files import check_version, parse_json
from planner.steps.kinds import KINDS
from planner.steps.step import Step

if TYPE_CHECKING:
    from planner.plan.value import Plan

FORMAT_VERSION = 1
MAX_STEPS = 256


def layout_table(layout: Layout) -> dict[str, Any]:
    """Return a layout and its mesh as text."""
    return {"mesh": str(layout.mesh), "layout": str(layout)}


def plan_table(plan: Plan) -> dict[str, Any]:
    """Return the value that `write_plan` writes."""
    return {
        "version": FORMAT_VERSION,
        "shape": list(plan.src.shape),
        "dtype": plan.src.dtype.name,
        "src": layout_table(plan.src),
        "dst": layout_table(plan.dst),
        "steps": [
            {
                "kind": step.kind,
                **layout_table(step.layout),
                "axes": list(step.axes),
                "reduce": step.reduce,
                "traffic_bytes": step.traffic_bytes,
                "custom": step.custom
                and {"name": step.custom, "estimated_seconds": step.custom_seconds},
            }
            for step in plan.steps
        ],
        "traffic_bytes": plan.traffic_bytes,
        "floor_bytes": plan.floor_bytes,
        "largest_shard_bytes": plan.largest_shard_bytes,
        "scratch_bytes": plan.scratch_bytes,
        "estimated_seconds": plan.estimated_seconds,
        "floor_seconds": plan.floor_seconds,
        "stopped_early": plan.stopped_early,
        "tiling": [list(dim) for dim in plan.tiling],
        "topology": None if plan.topology is None else plan.topology.as_table(),
    }


def write_plan(plan: Plan) -> str:
    """Return a plan as JSON text."""
    return json.dumps(plan_table(plan), indent=2)


def read_plan(text: str | bytes, plan_type: type[Plan]) -> Plan:
    """Return the plan in a JSON text, or raise PlanError if any part of it is wrong."""
    table = parse_json(text, "the plan")
    check_version(_field(table, "version", object, "the plan"), "plan", FORMAT_VERSION)
    with within("the plan is damaged"):
        return _plan(table, plan_type)


def _field(table: object, key: str, kind: Any, where: str) -> Any:
    if not isinstance(table, dict) or key not in table:
        raise PlanError(f"{where} must be a JSON object with the key {key!r}")
    if not isinstance(table[key], kind):
        raise PlanError(f"{key!r} in {where} cannot be {brief(table[key])}")
    return table[key]


def _plan(table: dict[str, Any], plan_type: type[Plan]) -> Plan:
    shape, dtype = _field(table, "shape", list, "it"), _field(table, "dtype", str, "it")

    def layout(entry: object, where: str) -> Layout:
        text, mesh = _field(entry, "layout", str, where), _field(entry, "mesh", str, where)
        with within(where):
            return parse_layout(text, mesh=mesh, shape=shape, dtype=dtype)

    src, dst = (layout(_field(table, key, dict, "it"), key) for key in ("src", "dst"))
    network = _field(table, "topology", dict | None, "it")
    topology = None if network is None else Topology.from_table(network)
    entries = _field(table, "steps", list, "it")
    if len(entries) > MAX_STEPS:
        raise PlanError(f"its {len(entries)} steps are past the limit, {MAX_STEPS}")
    steps: list[Step] = []
    for number, entry in enumerate(entries, 1):
        if (kind := _field(entry, "kind", str, f"step {number}")) not in KINDS:
            raise PlanError(f"step {number} is a {brief(kind)}; the kinds are {', '.join(KINDS)}")
        before, after = steps[-1].layout if steps else src, layout(entry, f"step {number}")
        steps.append(Step(kind, before, after, topology.units if topology else (), *_custom(entry)))
    plan = plan_type(
        src,
        dst,
        tuple(steps),
        topology=topology,
        stopped_early=_field(table, "stopped_early", bool, "it"),
        tiling=_rounds(_field(table, "tiling", list, "it"), src),
    ).checked
    _check_ranks(plan)
    for number, (step, entry) in enumerate(zip(steps, entries), 1):
        _check_stated(entry, step, ("traffic_bytes", "reduce"), f"step {number}")
    _check_stated(table, plan, ("traffic_bytes", "largest_shard_bytes"), "it")
    return plan


def _custom(entry: dict[str, Any]) -> tuple[str | None, float]:
    if (custom := entry.get("custom")) is None:
        return None, 0.0
    if not (name := _field(custom, "name", str, "'custom'")):
        raise PlanError("'custom' has an empty name")
    return name, checked_seconds(_field(custom, "estimated_seconds", object, "'custom'"), name)


def _check_stated(table: object, actual: object, keys: tuple[str, ...], where: str) -> None:
    """Compare the figures that are exact by definition. Bounds and estimates may be refined."""
    for key in keys:
        stated, found = _field(table, key, object, where), getattr(actual, key)
        if stated != found:
            raise PlanError(f"{where} states {key} {brief(stated)}, and its layouts give {found}")


def _check_ranks(plan: Plan) -> None:
    ends = (plan.src.mesh, plan.dst.mesh)
    for number, step in enumerate(plan.steps, 1):
        ranks = step.layout.mesh.rank_ids
        if ranks not in (ends[0].rank_ids, ends[1].rank_ids):
            raise PlanError(f"step {number} is on other ranks than the source or the target")


def _rounds(entries: list[Any], src: Layout) -> Rounds:
    valid = len(entries) in (0, src.ndim) and all(
        isinstance(entry, list)
        and len(entry) == 2
        and all(type(count) is int and 1 <= count <= length for count in entry)
        for entry, length in zip(entries, src.shape)
    )
    if not valid:
        raise PlanError(f"'tiling' must be empty or two counts for each dim, not {brief(entries)}")
    return tuple(DimRounds(*entry) for entry in entries)
