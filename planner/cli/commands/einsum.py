"""`reshard einsum`: the layout of an einsum's result, and the reshards that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from placements import Layout, ProcessMesh, parse_layout, parse_mesh
from placements.dtypes import as_dtype
from placements.text.layouts import describe
from planner.cli import options
from planner.einsum.choose import plan_einsum, whole_result
from planner.errors import PlanError


@click.command("einsum")
@click.argument("equation")
@click.option(
    "--mesh",
    metavar="MESH",
    callback=options.reading(parse_mesh),
    help="Axes and their sizes, as in x=4,y=2. Not needed if each --src carries its mesh.",
)
@click.option(
    "--src",
    multiple=True,
    required=True,
    metavar="LAYOUT",
    help="An operand's layout, in any form that `reshard plan` reads. Give one for each operand.",
)
@click.option(
    "--shape",
    multiple=True,
    metavar="SHAPE",
    help="An operand's shape, as in 4096,4096. Give one for each operand, or one for all.",
)
@click.option(
    "--dtype",
    multiple=True,
    metavar="DTYPE",
    help="One for each operand, or one for all. If nothing gives one, it is float32.",
)
@click.option("--dst", metavar="LAYOUT", help="The layout wanted for the result.")
@click.option(
    "--dst-mesh",
    metavar="MESH",
    callback=options.reading(parse_mesh),
    help="The mesh of --dst, if it is another one.",
)
@options.ops_option
@options.topology_option
@click.option(
    "--max-memory",
    metavar="SIZE",
    help="The most that a rank's shards of the operands and the result may take, as in 2GiB.",
)
@options.format_option("text", "json")
def command(equation: str, src: Sequence[str], dst: str | None, form: str, **given: Any) -> None:
    """Print the layout of an einsum's result, and the cheapest reshards that make its operands fit.

    \b
    Example:
      reshard einsum 'ij,jk->ik' --mesh x=4 --shape 64,512 --src 'S(1)' --shape 512,8 --src 'S(0)'
      reshard einsum 'ij,jk->ik' --mesh x=4 --shape 512,512 --src 'S(0)' --src 'S(0)' --dst R
    """
    shapes, dtypes = (_for_each(f"--{key}", given[key], len(src)) for key in ("shape", "dtype"))
    operands = [_operand(given["mesh"], *texts) for texts in zip(src, shapes, dtypes)]
    whole, wanted = whole_result(equation, operands), None
    if dst is not None:
        with options.about("--dst", dst):
            mesh = given["dst_mesh"] or whole.mesh
            wanted = parse_layout(dst, mesh=mesh, shape=whole.shape, dtype=whole.dtype)
    elif given["dst_mesh"]:
        raise PlanError("--dst-mesh needs --dst, the layout wanted on that mesh")
    choices = {key: given[key] for key in ("ops", "topology", "max_memory")}
    plan = plan_einsum(equation, *operands, dst=wanted, **choices)
    click.echo(plan.to_json() if form == "json" else str(plan))


def _for_each(flag: str, texts: Sequence[str], count: int) -> Sequence[str | None]:
    if len(texts) not in (0, 1, count):
        raise PlanError(
            f"{flag} is given {len(texts)} times and --src {count}; "
            "give it once for each operand, or once for all"
        )
    return texts if len(texts) == count else [texts[0] if texts else None] * count


def _operand(mesh: ProcessMesh | None, text: str, shape: str | None, dtype: str | None) -> Layout:
    with options.about("--shape", shape or ""):
        lengths = None if shape is None else options.parse_tensor_shape(shape)
    with options.about("--dtype", dtype or ""):
        kind = None if dtype is None else as_dtype(dtype)
    with options.about("--src", text):
        return describe(text).layout(mesh, lengths, kind)
