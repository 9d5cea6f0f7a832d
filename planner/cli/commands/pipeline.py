"""`reshard pipeline`: assign layers to stages and chunks, and plan the reshards between them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from typing import Any

import click

from placements import Layout, ProcessMesh, parse_layout, parse_mesh
from placements.dtypes import as_dtype
from placements.errors import brief
from placements.text.meshes import parse_shape
from planner.cli import options
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.files import read_text
from planner.pipeline.chunks import Chunk, check_layers
from planner.pipeline.plan import Boundary, Pipeline, plan_pipeline
from planner.plan.json_format import plan_table
from planner.plan.printout import tensor_text
from planner.units import bytes_text, seconds_text, table_text

FORMAT_VERSION = 1
_ITEM = re.compile(
    r"((?:[0-9]{1,100}(?:\.[0-9]{0,100})?|\.[0-9]{1,100})(?:e[-+]?[0-9]{1,3})?)(?:x([0-9]{1,9}))?",
    re.IGNORECASE,
)


def _numbers(text: str) -> list[Any]:
    """Read `4,3`, `[4, 3]` or one number a line. `1.5x30` is 1.5 thirty times."""
    found: list[Any] = []
    inner = text.strip().removeprefix("[").removesuffix("]").strip().removesuffix(",")
    if "\n" in inner and re.search(r"[0-9],[0-9]", inner):
        raise PlanError(
            "a comma between digits could be part of a number; write 1.5 or 1500 for one number, "
            "and put a space after a comma that separates two"
        )
    for item in re.split(r"\s*+,\s*+|\s++", inner):
        if not (match := _ITEM.fullmatch(item)):
            raise PlanError(
                f"{brief(item)} is not a number from 0 up; write a list as 4,3 or 2x6,1"
            )
        check_layers(len(found) + (times := int(match[2] or 1)))
        found += [int(match[1]) if match[1].isdigit() else float(match[1])] * times
    return found


def _costs(text: str) -> list[Any]:
    return _numbers(read_text(text, "costs file") if os.path.isfile(text) else text)


@click.command("pipeline")
@click.option(
    "--layers",
    metavar="N,N,...",
    callback=options.reading(_numbers),
    help="The number of layers on each stage, as in 4,3.",
)
@click.option(
    "--costs",
    metavar="C,C,...|FILE",
    callback=options.reading(_costs),
    help="Each layer's cost, as in 3,1x30,2.5. The segments are then chosen to balance the stages.",
)
@click.option("--pp", type=int, metavar="N", help="The number of stages, for --costs.")
@click.option("--vpp", type=int, default=1, show_default=True, help="The chunks on each stage.")
@click.option(
    "--order",
    type=click.Choice(["loop", "v"], case_sensitive=False),
    default="loop",
    show_default=True,
    help="How chunks visit the stages: round and round, or down and back up as ZBV needs.",
)
@click.option(
    "--mesh",
    "meshes",
    multiple=True,
    metavar="MESH",
    help="A mesh with an axis named pp, or one --mesh for each stage.  [default: a rank a stage]",
)
@click.option(
    "--shape",
    metavar="SHAPE",
    callback=options.reading(parse_shape),
    help="The activations' shape. With it, the reshard at each boundary is planned.",
)
@click.option(
    "--dtype", default="float32", metavar="DTYPE", show_default=True, help="Their element type."
)
@click.option(
    "--src",
    multiple=True,
    metavar="LAYOUT",
    help="Their layout as they leave a stage, on its mesh; once, or for each stage.  [default: R]",
)
@click.option(
    "--dst", multiple=True, metavar="LAYOUT", help="The same as they enter one.  [default: --src]"
)
@options.topology_option
@options.format_option("text", "json")
def command(
    layers: list[int] | None,
    costs: list[float] | None,
    pp: int | None,
    vpp: int,
    order: str,
    form: str,
    **activations: Any,
) -> None:
    """Assign layers to pipeline stages and virtual pipeline (VPP) chunks.

    \b
    Examples:
      reshard pipeline --layers 4,3 --vpp 2
      reshard pipeline --costs 3,1x10,4 --pp 2 --vpp 2 --mesh pp=2,tp=2 --shape 8,64 --src 'S(0)'
    """
    if layers is None and (costs is None or pp is None):
        raise PlanError("give --layers, as in --layers 4,3, or give --costs and --pp")
    pipeline = plan_pipeline(layers, vpp=vpp, costs=costs, pp=pp, order=order)
    boundaries = _boundaries(pipeline, **activations)
    if form == "json":
        click.echo(json.dumps(_table(pipeline, boundaries), indent=2))
    else:
        click.echo(_text(pipeline, boundaries, order))


def _stage_meshes(texts: Sequence[str], pp: int) -> list[ProcessMesh]:
    meshes = []
    for text in texts or [f"pp={pp}"]:
        with options.about("--mesh", text):
            meshes.append(parse_mesh(text))
    if len(meshes) == 1 and "pp" in meshes[0].dim_names and meshes[0].get_dim_size("pp") == pp:
        return [meshes[0].get_mesh_with_dim("pp", stage) for stage in range(pp)]
    if len(meshes) != pp:
        example = " ".join(f"--mesh tp=2@{2 * s}-{2 * s + 1}" for s in range(min(pp, 4)))
        raise PlanError(
            f"give one --mesh with the axis pp={pp}, or one for each of the {pp} stages, "
            f"as in {example}{' ...' if pp > 4 else ''}"
        )
    stage_of: dict[int, int] = {}
    for stage, mesh in enumerate(meshes):
        for rank in mesh.rank_ids:
            if stage_of.setdefault(rank, stage) != stage:
                raise PlanError(
                    f"rank {rank} is in the meshes of stages {stage_of[rank]} and {stage}; "
                    "give each stage its own ranks after an @, as tp=4@2-5 does for ranks 2 to 5"
                )
    return meshes


def _boundaries(
    pipeline: Pipeline,
    meshes: Sequence[str],
    shape: tuple[int, ...] | None,
    dtype: str,
    src: Sequence[str],
    dst: Sequence[str],
    topology: Topology | None,
) -> tuple[Boundary, ...] | None:
    if shape is None:
        if meshes or src or dst or topology:
            raise PlanError("to plan the boundaries, also give the activations' --shape")
        return None
    stages = _stage_meshes(meshes, pipeline.pp)
    with options.about("--dtype", dtype):
        element = as_dtype(dtype)

    def layouts(flag: str, texts: Sequence[str]) -> list[Layout]:
        if len(texts) not in (1, len(stages)):
            raise PlanError(f"give {flag} once, or once for each of the {len(stages)} stages")
        found = []
        for mesh, text in zip(stages, list(texts) * len(stages)):
            with options.about(flag, text):
                found.append(parse_layout(text, mesh=mesh, shape=shape, dtype=element))
        return found

    outputs = layouts("--src", src or ["R"])
    return pipeline.boundaries(outputs, layouts("--dst", dst) if dst else None, topology=topology)


def _table(pipeline: Pipeline, boundaries: Sequence[Boundary] | None) -> dict[str, Any]:
    table: dict[str, Any] = {"version": FORMAT_VERSION, "pp": pipeline.pp, "vpp": pipeline.vpp}
    table["chunks"] = [chunk._asdict() for chunk in pipeline.chunks]
    if pipeline.stage_costs:
        table |= {key: getattr(pipeline, key) for key in ("stage_costs", "floor_cost", "optimal")}
    if boundaries is not None:
        table["boundaries"] = [b._asdict() | {"plan": plan_table(b.plan)} for b in boundaries]
    return table


def _text(pipeline: Pipeline, boundaries: Sequence[Boundary] | None, order: str) -> str:
    lengths = [stop - start for _, _, (start, stop) in pipeline.chunks]
    rows = [["stage", *(f"chunk {chunk}" for chunk in range(pipeline.vpp)), "layers"]]
    of_stage: dict[int, list[Chunk]] = {}
    for chunk in pipeline.chunks:
        of_stage.setdefault(chunk.stage, []).append(chunk)
    for stage in range(pipeline.pp):
        spans = [chunk.layers for chunk in of_stage[stage]]
        cells = [f"{start}-{stop - 1}" if stop > start + 1 else str(start) for start, stop in spans]
        rows.append([str(stage), *cells, str(sum(stop - start for start, stop in spans))])
    notes = [f"segments = {lengths}"]
    if order == "v":
        notes.append('order = "v"')
    if costs := pipeline.stage_costs:
        for row, cell in zip(rows, ["cost", *(f"{cost:.12g}" for cost in costs)]):
            row.append(cell)
        verdict = "proven to be the least possible"
        if not pipeline.optimal:
            verdict = f"not proven to be the least, which is at least {pipeline.floor_cost:.12g}"
        notes.append(f"the heaviest stage costs {max(costs):.12g}: {verdict}")
    parts = [table_text(rows, right=(pipeline.vpp + 1, pipeline.vpp + 2)), "\n".join(notes)]
    if boundaries:
        parts.append(_boundaries_text(boundaries))
    return "\n\n".join(parts)


def _boundaries_text(boundaries: Sequence[Boundary]) -> str:
    timed = boundaries[0].plan.topology is not None
    rows = [["into layer", "stages", "from", "to", "steps", "traffic"]]
    if timed:
        rows[0].append("est. time")
    for layer, src_stage, dst_stage, plan in boundaries:
        rows.append(
            [
                str(layer),
                f"{src_stage} -> {dst_stage}",
                *(f"{end} on {end.mesh}" for end in (plan.src, plan.dst)),
                ", ".join(step.kind for step in plan.steps) or "none",
                bytes_text(plan.traffic_bytes),
            ]
        )
        if timed:
            rows[-1].append(seconds_text(plan.estimated_seconds or 0))
    return f"activations: {tensor_text(boundaries[0].plan.src)}\n{table_text(rows, right=(5, 6))}"
