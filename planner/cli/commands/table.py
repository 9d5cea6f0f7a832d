"""`reshard table`: the cost of every pair of placements."""

from __future__ import annotations

import csv
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

from placements import Layout, Partial, Placement, ProcessMesh, Replicate, Shard
from planner.cli import options
from planner.errors import PlanError
from planner.plan.printout import tensor_text
from planner.search.reshard import checked_request, plan_from
from planner.search.router import Router
from planner.units import bytes_text, seconds_text, table_text

MAX_LAYOUTS = 1300  # enough for 4 axes and 4 dims
FORMAT_VERSION = 1
_PAIRS_TOGETHER = 20_000
_FIGURES = ("traffic_bytes", "floor_bytes", "largest_shard_bytes", "estimated_seconds")
_SHOWN = ("traffic_bytes", "estimated_seconds")  # all that the text form needs
_COLUMNS = ("src", "dst", *_FIGURES, "steps", "stopped_early")


@click.command("table")
@options.tensor_options
@options.ops_option
@options.topology_option
@click.option("--partial/--no-partial", default=True, help="Include Partial(sum), as by default.")
@options.format_option("text", "csv", "json")
def command(
    mesh: ProcessMesh, shape: tuple[int, ...], dtype: Any, partial: bool, form: str, **choices: Any
) -> None:
    """Print the cost of the cheapest plan between every two placements of a tensor.

    Each axis is Replicate, a Shard of any dim, or Partial(sum).

    \b
    Example:
      reshard table --mesh x=2,y=4 --shape 4096,4096 --format csv
    """
    kinds: list[Placement] = [Replicate(), *map(Shard, range(len(shape)))]
    if partial:
        kinds.append(Partial())
    if (count := len(kinds) ** mesh.ndim) > MAX_LAYOUTS:
        raise PlanError(
            f"{mesh.ndim} axes and {len(shape)} dims give {count} placements, past the limit of "
            f"{MAX_LAYOUTS}; use fewer, or plan_reshard for the pairs that you need"
        )
    choices_by_axis = itertools.product(kinds, repeat=mesh.ndim)
    layouts = list(
        dict.fromkeys(Layout(mesh, c, shape=shape, dtype=dtype) for c in choices_by_axis)
    )
    rows = _rows(layouts, choices, _SHOWN if form == "text" else _FIGURES)
    if form == "csv":
        writer = csv.DictWriter(sys.stdout, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | {"steps": " ".join(row["steps"] or [])} for row in rows)
    elif form == "json":
        head = {"version": FORMAT_VERSION, "mesh": str(mesh), "shape": shape, "dtype": dtype.name}
        sys.stdout.write(json.dumps(head)[:-1] + ', "pairs": [')
        for number, row in enumerate(rows):
            sys.stdout.write((",\n" if number else "\n") + json.dumps(row))
        sys.stdout.write("\n]}\n")
    else:
        click.echo(_matrix(layouts, rows, timed=choices["topology"] is not None))


def _rows(
    layouts: list[Layout], choices: dict[str, Any], figures: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yield each pair's figures. They are None where ops="regular" has no plan.

    The pairs share a router, as those of `cost_matrix` do. It is renewed in a long table, so that
    memory does not grow with the table.
    """
    router = Router(checked_request(**choices))
    names = {layout: str(layout) for layout in layouts}
    for number, (src, dst) in enumerate(itertools.product(layouts, layouts), 1):
        if number % _PAIRS_TOGETHER == 0:
            router = Router(router.request)
        row: dict[str, Any] = dict.fromkeys(_COLUMNS) | {"src": names[src], "dst": names[dst]}
        if (route := router.best(src, dst)) is None:
            yield row
            continue
        plan = plan_from(router, src, dst, route, None)
        row |= {name: getattr(plan, name) for name in (*figures, "stopped_early")}
        yield row | {"steps": [step.kind for step in plan.steps]}


def _cell(row: dict[str, Any], timed: bool) -> str:
    if row["steps"] is None:
        return "none"
    cost = seconds_text(row["estimated_seconds"]) if timed else bytes_text(row["traffic_bytes"])
    text = cost if row["traffic_bytes"] else "0"
    return f"{text} (stopped early)" if row["stopped_early"] else text


def _matrix(layouts: list[Layout], rows: Iterator[dict[str, Any]], *, timed: bool) -> str:
    names = [str(layout) for layout in layouts]
    cells = (_cell(row, timed) for row in rows)
    lines = [["from \\ to", *names]] + [[n, *itertools.islice(cells, len(names))] for n in names]
    what = "estimated time" if timed else "traffic a rank"
    title = f"{what} for {tensor_text(layouts[0])} on mesh {layouts[0].mesh}"
    return f"{title}\n\n{table_text(lines, right=range(1, len(names) + 1))}"
