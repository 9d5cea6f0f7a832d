"""`reshard explain`: what XLA's rematerialization warnings cost, and how to remove them."""

from __future__ import annotations

import io
import json
import sys
from typing import Any

import click

from placements import PlacementError, ProcessMesh, parse_mesh
from placements.text.description import Description
from placements.text.layouts import describe
from planner.cli import options
from planner.errors import PlanError
from planner.explain import report
from planner.explain.analysis import Analysis, Settings, analyse, narrowed
from planner.explain.log import Findings, Reshard, scan


@click.command("explain")
@click.argument("log", required=False)
@click.option(
    "--mesh",
    metavar="MESH",
    callback=options.reading(parse_mesh),
    help="The job's mesh, as in data=4,model=2, so that the advice uses its axis names.",
)
@click.option(
    "--printed-shape",
    type=click.Choice(["local", "global"], case_sensitive=False),
    default="local",
    show_default=True,
    help="Whether the shape in a warning is that of one shard or of the whole tensor.",
)
@click.option(
    "--src",
    metavar="SPEC",
    callback=options.reading(describe),
    help="The source's PartitionSpec, for a warning that shows only a group of the devices.",
)
@click.option("--dst", metavar="SPEC", callback=options.reading(describe), help="And the target's.")
@options.shape_option(required=False)
@options.dtype_option(None)
@options.format_option("text", "json")
def command(
    log: str | None,
    mesh: ProcessMesh | None,
    printed_shape: str,
    src: Description | None,
    dst: Description | None,
    shape: tuple[int, ...] | None,
    dtype: Any,
    form: str,
) -> None:
    """Explain XLA's "Involuntary full rematerialization" warnings in LOG or standard input.

    For each distinct one: the two layouts, what replicating costs, the cheapest plan, and the
    shardings to constrain to.

    \b
    Example:
      python train.py 2>&1 | reshard explain --mesh data=4,model=2
    """
    if (src or dst) and not (src and dst and mesh):
        raise PlanError("--src and --dst go together, and need --mesh")
    ends = (src, dst) if src and dst else None
    settings = Settings(mesh, shape, dtype, printed_shape == "local", ends)
    findings = _read(log)
    settings = narrowed(settings, findings.warnings)
    found = ((*entry, _analysis(entry[0], settings)) for entry in findings.warnings.items())
    if form == "json":
        table = {
            "version": report.FORMAT_VERSION,
            "warnings": [report.warning_table(*entry, settings) for entry in found],
            "unreadable": findings.unreadable.count if findings.unreadable else 0,
            "past_limit": findings.past_limit,
        }
        click.echo(json.dumps(table, indent=2))
        return
    for number, entry in enumerate(found, 1):
        click.echo(report.warning_text(number, *entry, settings) + "\n")
    click.echo(report.summary_text(findings))


def _read(log: str | None) -> Findings:
    if log is not None and log != "-":
        with open(log, "rb") as file:
            return scan(file)
    if sys.stdin is None or (log is None and sys.stdin.isatty()):
        raise PlanError("give a log file, or pipe a log in, or pass - and paste one")
    stream: Any = sys.stdin.buffer
    return scan(stream if hasattr(stream, "peek") else io.BufferedReader(stream))


def _analysis(reshard: Reshard, settings: Settings) -> Analysis | str:
    """Return the reason instead for a warning that makes no sense, so the rest still get theirs."""
    try:
        return analyse(reshard, settings)
    except (PlacementError, PlanError) as error:
        return str(error)
