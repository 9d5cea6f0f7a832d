"""Options that several commands share, and reading them with errors that name the flag."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from placements import Layout, PlacementError, ProcessMesh, parse_mesh
from placements.dtypes import as_dtype
from placements.errors import brief
from placements.reading import read_shape
from placements.text.description import Description, joined_dtype, joined_shape
from placements.text.layouts import describe
from placements.text.meshes import parse_shape
from placements.text.pairs import borrowed_mesh, sides
from planner.cost.presets import INSIDE_A_NODE
from planner.cost.topology import Topology
from planner.errors import PlanError, within
from planner.units import parse_bytes

Command = TypeVar("Command", bound=Callable[..., Any])


def about(flag: str, text: str) -> contextlib.AbstractContextManager[None]:
    """Put a flag and its value in front of any error about that value."""
    return within(f"{flag} {brief(text)}")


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


def parse_tensor_shape(text: str) -> tuple[int, ...]:
    """Read a shape, and refuse one that is past the limits of a tensor."""
    return read_shape(parse_shape(text), 1)


def mesh_option(parse: Callable[[str], Any], *, required: bool) -> Callable[[Command], Command]:
    """Return `--mesh`, which `parse` reads."""
    return click.option(
        "--mesh",
        required=required,
        metavar="MESH",
        callback=reading(parse),
        help="Axes and their sizes, as in x=4,y=2, or a mesh as a framework prints it. "
        "Add @4-11 or @3,1,0,2 to name the ranks.",
    )


def shape_option(*, required: bool) -> Callable[[Command], Command]:
    """Return `--shape`."""
    return click.option(
        "--shape",
        required=required,
        metavar="SHAPE",
        callback=reading(parse_tensor_shape),
        help="The whole tensor's shape, as in 4096,4096 or 4096x4096.",
    )


def dtype_option(default: str | None) -> Callable[[Command], Command]:
    """Return `--dtype`. With no default, the text that is read may give it."""
    return click.option(
        "--dtype",
        default=default,
        metavar="DTYPE",
        callback=reading(as_dtype),
        help="The element type, as in bf16 or int64. If nothing gives one, it is float32.",
    )


tensor_options = together(
    mesh_option(parse_mesh, required=True), shape_option(required=True), dtype_option("float32")
)

pair_options = together(
    mesh_option(lambda text: [parse_mesh(side) for side in sides(text)], required=False),
    shape_option(required=False),
    dtype_option(None),
    click.option(
        "--src",
        required=True,
        metavar="LAYOUT",
        help="Placements such as 'S(0),P(sum)', a dims_mapping such as '[x, None]', or a sharding "
        "as Paddle, PyTorch, JAX or XLA prints it. A mesh, shape or dtype in it needs no flag.",
    ),
    click.option(
        "--dst", metavar="LAYOUT", help="The layout to reach, unless --src has both, as 'A -> B'."
    ),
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
    "h100:4), or in a topology file, or in what nccl-tests or nvidia-smi printed.",
)

topology_output_option = click.option(
    "-o", "--output", metavar="FILE", help="Write the topology here, and not to stdout."
)

html_option = click.option(
    "--html",
    type=click.Path(dir_okay=False, readable=False),
    metavar="FILE",
    help="Also write one self-contained page of pictures.",
)

_max_scratch_option = click.option(
    "--max-scratch",
    metavar="SIZE",
    callback=reading(parse_bytes),
    help="Run in rounds, so that a rank needs at most this much beyond its shards, as in 1GiB.",
)

search_options = together(ops_option, topology_option, _max_scratch_option)


def search_choices(options: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `search_options`, as keyword arguments for `plan_reshard`."""
    return {key: options[key] for key in ("ops", "topology", "max_scratch")}


def _texts(src: str, dst: str | None) -> list[tuple[str, str]]:
    """Return each layout's flag and text."""
    if dst is not None:
        return [("--src", src), ("--dst", dst)]
    if len(both := sides(src)) < 2:
        raise PlanError("--dst is missing; give the layout to reach, or both as --src 'A -> B'")
    if len(sides(both[1])) > 1:
        raise PlanError("--src has more than one arrow, and a plan joins two layouts: 'A -> B'")
    return [("--src", side.strip()) for side in both]


def _meshes(options: dict[str, Any], texts: list[Description]) -> list[ProcessMesh | None]:
    """Return the mesh that each side gets from the flags, or else from the other side."""
    given: list[ProcessMesh] = options["mesh"] or []
    if options["dst_mesh"] and len(given) > 1:
        raise PlanError("the target's mesh is given twice, after the arrow and as --dst-mesh")
    if given:
        return [given[0], options["dst_mesh"] or given[-1]]
    if options["dst_mesh"]:
        return [None, options["dst_mesh"]]
    return [borrowed_mesh(*texts), borrowed_mesh(*reversed(texts))]


def read_pair(options: dict[str, Any]) -> tuple[Layout, Layout]:
    """Return the two layouts that the values of `pair_options` describe.

    What one text lacks, and no flag gives, comes from the other text.
    """
    texts = _texts(options["src"], options["dst"])
    shape, dtype = options["shape"], options["dtype"]
    descriptions = []
    for flag, text in texts:
        with about(flag, text):
            descriptions.append(found := describe(text))
            shape, dtype = joined_shape(found.shape, shape), joined_dtype(found.dtype, dtype)
    meshes = _meshes(options, descriptions)
    if options["mesh"] and meshes[0] is meshes[1] and (carried := descriptions[1].mesh):
        with about(*texts[1]):
            try:
                carried.settled(meshes[1])
            except PlacementError as error:
                raise PlanError(f"{error}; --dst-mesh gives the target another mesh") from None
    layouts = []
    for (flag, text), description, mesh in zip(texts, descriptions, meshes):
        with about(flag, text):
            layouts.append(description.layout(mesh, shape, dtype))
    return layouts[0], layouts[1]
