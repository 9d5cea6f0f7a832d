"""`reshard run`: run a plan on MPI, check the result and time it."""

from __future__ import annotations

import json
import statistics
from typing import Any

import click
import numpy as np

from planner.backends.mpi.backend import MPIBackend
from planner.backends.mpi.wire import load_mpi
from planner.cli import FAILED_CHECK, options
from planner.cli.under_mpiexec import RankCommand, on_all_ranks
from planner.errors import PlanError
from planner.files import read_text
from planner.measure.pattern import Pattern
from planner.measure.timing import timed
from planner.plan.baseline_steps import LABELS, baselines_of
from planner.plan.json_format import plan_table
from planner.plan.printout import ratio_text
from planner.plan.value import Plan
from planner.search.reshard import plan_reshard
from planner.units import bytes_text, seconds_text, table_text


@click.command("run", cls=RankCommand)
@options.pair_options
@options.search_options
@click.option(
    "--plan",
    "path",
    metavar="FILE",
    help="Run a stored plan, from `reshard plan --format json`, in place of the options above.",
)
@click.option(
    "--repeat",
    type=click.IntRange(1, 10**6),
    default=10,
    show_default=True,
    metavar="N",
    help="Timed runs, after a first one that is not timed.",
)
@click.option("--compare", is_flag=True, help="Run replicate-then-slice and Paddle's rule too.")
@options.format_option("text", "json")
def command(path: str | None, repeat: int, compare: bool, form: str, **given: Any) -> None:
    """Run a plan on MPI with test data, check every rank's result, and time it.

    \b
    Example:
      mpiexec -n 4 reshard run --mesh x=2,y=2 --shape 4096,4096 --src 'S(0),P' --dst 'R,S(1)'
    """
    world = load_mpi().COMM_WORLD
    with on_all_ranks():
        plan = _plan(path, given)
        needed = 1 + max(*plan.src.mesh.rank_ids, *plan.dst.mesh.rank_ids)
        if needed > world.Get_size():
            raise PlanError(
                f"the plan needs {needed} ranks, and this job has {world.Get_size()}; "
                f"launch it as: mpiexec -n {needed} reshard run ..."
            )
        baselines = baselines_of(plan) if compare else {}
    with MPIBackend(world) as backend:
        result = _trial(backend, world, plan, repeat)
        others = {
            name: None if other is None else _trial(backend, world, other, repeat)
            for name, other in baselines.items()
        }
    faults = [trial["fault"] for trial in (result, *others.values()) if trial and trial["fault"]]
    if backend.rank == 0:
        if form == "json":
            table = plan_table(plan) | {"run": result} | ({"baselines": others} if compare else {})
            click.echo(json.dumps(table, indent=2))
        else:
            click.echo(f"{plan}\n\n{_text(result, others)}")
        if faults:
            click.echo(f"check failed: {faults[0]}", err=True)
    if faults:
        raise click.exceptions.Exit(FAILED_CHECK)


for _option in command.params:  # --plan can take their place
    _option.required = False


def _plan(path: str | None, given: dict[str, Any]) -> Plan:
    if path is None:
        if given["src"] is None:
            raise PlanError(
                "give the layouts with --mesh, --shape, --src and --dst, "
                "or a stored plan with --plan"
            )
        return plan_reshard(*options.read_pair(given), **options.search_choices(given))
    source = click.get_current_context().get_parameter_source
    if extra := [name for name in given if source(name) != click.core.ParameterSource.DEFAULT]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in extra)
        raise PlanError(f"--plan gives the whole plan, so leave out {flags}")
    with options.about("--plan", path):
        return Plan.from_json(read_text(path, "plan file"))


def _trial(backend: MPIBackend, world: Any, plan: Plan, repeat: int) -> dict[str, Any]:
    """Time a plan, then run it once more into a spoilt array and check that."""
    rank, pattern, dst = backend.rank, Pattern(plan), plan.dst
    with on_all_ranks():
        prepared = backend.prepare(plan)
        local = pattern.shard(rank)
        out = np.empty(dst.local_shape(rank), dst.dtype) if rank in dst.mesh else None
    seconds = timed(world, lambda: prepared(local, out=out), 1 + repeat)[1:]
    if out is not None:
        out.reshape(-1).view(np.uint8).fill(0 if dst.dtype == bool else 0xA5)
    fault = pattern.fault(world, prepared(local, out=out))
    return {
        "ok": fault is None,
        "fault": fault,
        "repeat": repeat,
        "median_seconds": statistics.median(seconds),
        "min_seconds": min(seconds),
        "max_seconds": max(seconds),
        "traffic_bytes": plan.traffic_bytes,
        "estimated_seconds": plan.estimated_seconds,
    }


def _text(result: dict[str, Any], others: dict[str, dict[str, Any] | None]) -> str:
    low, middle, high = (seconds_text(result[f"{k}_seconds"]) for k in ("min", "median", "max"))
    lines = [
        f"checked   {result['fault'] or 'the result is right on every rank'}",
        f"measured  {middle} (median of {result['repeat']}, from {low} to {high})",
    ]
    if not others:
        return "\n".join(lines)
    rows = [["plan", "traffic", "measured", "ratio"]]
    for name, trial in {"this plan": result, **others}.items():
        if trial is None:
            rows.append([LABELS[name], "-", "-", "-"])
            continue
        seconds = trial["median_seconds"]
        figures = [seconds_text(seconds), ratio_text(seconds, result["median_seconds"])]
        rows.append([LABELS.get(name, name), bytes_text(trial["traffic_bytes"]), *figures])
    return "\n".join([*lines, "", table_text(rows, right=(1, 2, 3))])
