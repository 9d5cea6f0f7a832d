"""Options that several commands share, and reading them with errors that name the flag."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from placements import Layout, PlacementError, parse_layout, parse_mesh
from placements.dtypes import as_dtype
from placements.errors import brief
from placements.reading import read_shape
from placements.text.meshes import parse_shape
from planner.cost.presets import INSIDE_A_NODE
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.units import parse_bytes

Command = TypeVar("Command", bound=Callable[..., Any])


@contextlib.contextmanager
def about(flag: str, text: str) -> Iterator[None]:
    """Put a flag and its value in front of any error about that value."""
    try:
        yield
    except (PlacementError, PlanError) as error:
        raise PlanError(f"{flag} {brief(text)}: {error}") from None


def reading(parse: Callable[[str], Any]) -> Callable[..., Any]:
    """Return a click callback that parses an option's text."""

    def callback(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        if text is None:
            return None
        with about(option.opts[-1], text):
            return parse(text)

    return callback


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Return one decorator for several options, which --help lists in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def format_option(*formats: str) -> Callable[[Command], Command]:
    """Return `--format`, which arrives as `form`. The first format is the default."""
    choice = click.Choice(formats, case_sensitive=False)
    return click.option("--format", "form", type=choice, default=formats[0], show_default=True)


def parse_topology(text: str) -> Topology:
    """Read a preset, with the ranks in a node after a colon as in `h100:4`, or a file."""
    name, colon, size = text.strip().partition(":")
    if name.lower() in INSIDE_A_NODE and not os.path.isfile(text):
        if colon and not (size.isascii() and size.isdigit() and len(size) < 10):
            raise PlanError(f"the ranks in a node must be a whole number, as in {name}:4")
        return Topology.preset(name, int(size) if colon else 8)
    if not os.path.exists(text):
        raise PlanError(f"no such file or preset; the presets are {', '.join(INSIDE_A_NODE)}")
    return Topology.load(text)


tensor_options = together(
    click.option(
        "--mesh",
        required=True,
        metavar="MESH",
        callback=reading(parse_mesh),
        help="Axes and their sizes, as in x=4,y=2. Add @4-11 or @3,1,0,2 to name the ranks.",
    ),
    click.option(
        "--shape",
        required=True,
        metavar="SHAPE",
        callback=reading(lambda text: read_shape(parse_shape(text), 1)),
        help="The whole tensor's shape, as in 4096,4096 or 4096x4096.",
    ),
    click.option(
        "--dtype",
        default="float32",
        show_default=True,
        metavar="DTYPE",
        callback=reading(as_dtype),
        help="The element type, as in bf16 or int64.",
    ),
)

pair_options = together(
    tensor_options,
    click.option(
        "--src",
        required=True,
        metavar="LAYOUT",
        help="Placements such as 'S(0),P(sum)', or a dims_mapping such as '[x, None]'.",
    ),
    click.option("--dst", required=True, metavar="LAYOUT", help="The layout to reach."),
    click.option(
        "--dst-mesh",
        metavar="MESH",
        callback=reading(parse_mesh),
        help="The target's mesh, if it is another one.",
    ),
)

ops_option = click.option(
    "--ops",
    type=click.Choice(["any", "regular"], case_sensitive=False),
    default="any",
    show_default=True,
    help="'regular' leaves out exchange (all-to-all-v).",
)

topology_option = click.option(
    "--topology",
    metavar="NAME|FILE",
    callback=reading(parse_topology),
    help=f"Minimise estimated time on {', '.join(INSIDE_A_NODE)} (8 ranks a node, or as in "
    "h100:4), or on the network in a TOML file.",
)

max_scratch_option = click.option(
    "--max-scratch",
    metavar="SIZE",
    callback=reading(parse_bytes),
    help="Run in rounds, so that a rank needs at most this much beyond its shards, as in 1GiB.",
)


def read_pair(options: dict[str, Any]) -> tuple[Layout, Layout]:
    """Return the two layouts that the values of `pair_options` describe."""
    layouts = []
    for key, mesh in (("src", options["mesh"]), ("dst", options["dst_mesh"] or options["mesh"])):
        with about(f"--{key}", options[key]):
            layouts.append(
                parse_layout(
                    options[key], mesh=mesh, shape=options["shape"], dtype=options["dtype"]
                )
            )
    return layouts[0], layouts[1]
