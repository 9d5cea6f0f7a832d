"""The sizes after the name of some rules, as in "vllm:pp=2,tp=4@8-15"."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from placements import ProcessMesh, parse_mesh
from placements.errors import brief
from planner.errors import PlanError
from planner.model.rules.sizes import Sizes, read_number


def given_sizes(sizes: Mapping[str, int] | str) -> tuple[dict[str, object], str]:
    """Return the sizes by lower-case name, and the text of any rank ids."""
    ranks = ""
    if isinstance(sizes, str):
        text, at, ranks = sizes.partition("@")
        # Rank ids have commas too, so they end where the next name=value starts.
        ranks, *more = re.split(r",(?=[^,]*=)", at + ranks, maxsplit=1)
        text = ",".join([text, *more])
        pairs: list[Any] = [item.split("=") for item in text.split(",") if item.strip()]
    else:
        pairs = list(sizes.items()) if isinstance(sizes, Mapping) else [()]
    if any(len(pair) != 2 or not isinstance(pair[0], str) for pair in pairs):
        raise PlanError(f"sizes are written as in pp=2,tp=4 or tp=2@4-5, not {brief(sizes)}")
    given = {name.strip().lower(): value for name, value in pairs}
    if len(given) < len(pairs):
        raise PlanError(f"a size is given twice in {brief(sizes)}")
    return given, ranks


def resized(mesh: ProcessMesh, named: Sizes, given: Mapping[str, object]) -> ProcessMesh:
    """Set the user's sizes in `named`, and return a mesh whose axes have theirs."""
    axes = {name.lower(): axis for axis, name in enumerate(mesh.dim_names)}
    shape = list(mesh.shape)
    for name, value in given.items():
        if name in axes:
            shape[axes[name]] = read_number(value, name, 1)
        elif name in named.names:
            named.set(name, value)
        else:
            known = ", ".join([*mesh.dim_names, *named.names])
            raise PlanError(f"these rules have no size {brief(name)}; theirs are {known}")
    return ProcessMesh.from_shape(shape, dim_names=mesh.dim_names)


def numbered(
    mesh: ProcessMesh, shape: Sequence[int], names: Iterable[str], ranks: str
) -> ProcessMesh:
    """Return a mesh at another shape, with the ids in `ranks` or else its own.

    Ranks are numbered row-major. The axes among `names` trade places, to come in that order.
    """
    axes = {name.lower(): axis for axis, name in enumerate(mesh.dim_names)}
    typed = [axes[name] for name in names if name in axes]
    in_turn = iter(typed)
    order = [next(in_turn) if axis in typed else axis for axis in range(mesh.ndim)]
    grid = ProcessMesh.from_shape([shape[axis] for axis in order])
    if ranks:
        grid = parse_mesh("x".join(map(str, grid.shape)) + ranks)
    elif mesh.rank_ids != range(mesh.size):
        grid = ProcessMesh.from_shape(grid.shape, ranks=mesh.rank_ids)
    return ProcessMesh(
        grid.mesh.transpose(list(map(order.index, range(mesh.ndim)))), mesh.dim_names
    )
