"""`reshard show`: draw who holds what."""

from __future__ import annotations

import os
import re
import shutil
import sys
from typing import Any

import click

from placements import parse_layout, parse_mesh
from placements.drawing.grid import Grid
from placements.drawing.terminal import draw
from planner.cli import options
from planner.errors import PlanError
from planner.plan.printout import tensor_text
from planner.units import printable

_NUMBER = r"[ \t]*-?[0-9]{1,19}[ \t]*"  # int() refuses some of what \s matches


def _dims(text: str) -> list[int]:
    if not re.fullmatch(rf"{_NUMBER}(,{_NUMBER})?", text):
        raise PlanError("give one dim or two, as in 0,2")
    return [int(part) for part in text.split(",")]


def _indices(text: str) -> dict[int, int]:
    pairs = [re.fullmatch(rf"({_NUMBER})[=:]({_NUMBER})", part) for part in text.split(",")]
    if not all(pairs):
        raise PlanError("give dim=index, as in 2=5 or 2=5,3=0")
    return {int(pair[1]): int(pair[2]) for pair in pairs if pair}


@click.command("show")
@click.argument("layout")
@options.mesh_option(parse_mesh, required=False)
@options.shape_option(required=False)
@options.dtype_option(None)
@click.option(
    "--dims",
    metavar="ROWS,COLUMNS",
    callback=options.reading(_dims),
    help="The dims to draw.  [default: the two that are cut the most]",
)
@click.option(
    "--at",
    metavar="DIM=INDEX,...",
    callback=options.reading(_indices),
    help="Where to slice the other dims.  [default: 0]",
)
def command(layout: str, dims: list[int] | None, at: dict[int, int] | None, **given: Any) -> None:
    """Draw which ranks hold each part of a tensor.

    A pasted sharding that carries its mesh or shape needs no flag for it.

    \b
    Example:
      reshard show 'S(0),P(sum)' --mesh x=4,y=2 --shape 10,6
    """
    with options.about("layout", layout):
        drawn = parse_layout(layout, **{key: v for key, v in given.items() if v is not None})
    grid = Grid(drawn, dims, at)
    colour = (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    click.echo(printable(f"{tensor_text(drawn)} as {drawn} on mesh {drawn.mesh}") + "\n")
    click.echo(draw(grid, width=shutil.get_terminal_size().columns, colour=colour))
