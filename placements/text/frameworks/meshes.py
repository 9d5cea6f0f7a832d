"""Meshes as the frameworks print them."""

import contextlib
import itertools
import json
import re
from typing import Any

import numpy as np

from placements.errors import PlacementError, brief
from placements.limits import MAX_AXES, MAX_RANK_ID
from placements.mesh import ProcessMesh
from placements.text.description import PrintedMesh
from placements.text.frameworks.fields import after, items, number_list, whole_numbers
from placements.text.frameworks.hlo import iota_devices
from placements.text.tokens import Group, Tokens, Value, unquoted

_MOST_COMPARED = 16  # meshes of one kind in a text
# Paddle's older IR prints mesh_shape:[2,4] with no process_ids after it.
_PADDLE_SHAPE_ALONE = (
    r"(?:\bmesh_shape|\b(?:process_)?mesh:\s*+\{\s*+shape):?\s*+"
    r"(?=\[[^\[\]]*+\](?!\s*+,\s*+process_ids))"
)
_LISTED_IDS = re.compile(r"device_ids\s*+=\s*+[\[(]([\s,0-9]*+)[\])]")
_IOTA_IDS = re.compile(r"device_ids\s*+=\s*+\(\[([\s,0-9]*+)\](?:T\(([\s,0-9]*+)\))?\)")


def printed_mesh(text: str) -> PrintedMesh:
    """Read the mesh in a text, which may hold more than the mesh."""
    if found := find_mesh(text):
        return found
    if re.fullmatch(r"[\s\[\],0-9]*+", text):
        return PrintedMesh(ProcessMesh(_nested_ids(text, 0)), True)
    raise PlacementError(
        "this is no mesh that is known here; write x=2,y=4, or paste a ProcessMesh, a DeviceMesh, "
        "a JAX Mesh or an sdy.mesh"
    )


def find_mesh(text: str) -> PrintedMesh | None:
    """Return the mesh in a text, if there is one. Two that differ are refused."""
    syntax = unquoted(text)
    found: list[PrintedMesh] = []
    for pattern, reader in (
        (r"(?=process_ids\W{1,4}\[)", _paddle),
        (_PADDLE_SHAPE_ALONE, _paddle_without_ids),
        (r"\bProcessMesh\(", _constructor),
        (r"\bDeviceMesh\(", _torch),
        (r"\b(?:Abstract)?Mesh\(|\bmesh=\{", _jax),
        (
            r"(?:sdy\.mesh\s++@[\w.$]++\s*+=\s*+<|\bmesh<|\A\s*+<(?=\s*+\[)|\{mesh(?=\[))",
            shardy_mesh,
        ),
        (r"@\s*+mesh:\s*+(?=\()", _shape_only),
    ):
        for match in itertools.islice(re.finditer(pattern, syntax), _MOST_COMPARED):
            if not found:
                found.append(reader(text, match.end()))
                continue
            with contextlib.suppress(PlacementError):  # the same mesh, matched by a later pattern
                other = reader(text, match.end())
                # A Shardy module lists meshes of one device beside the real one.
                if other.mesh.size > 1 or reader is not shardy_mesh:
                    found.append(other)
    for other in found[1:]:
        try:
            other.settled(found[0].mesh)
        except PlacementError:
            raise PlacementError(
                f"the text has two meshes, {brief(str(found[0].mesh))} and "
                f"{brief(str(other.mesh))}; leave in only the one that is meant"
            ) from None
    return found[0] if found else None


def _shape_only(text: str, start: int) -> PrintedMesh:
    """Read the `@ mesh: (2, 4)` that ends some of PyTorch's messages."""
    shape = whole_numbers(Tokens(text, start).value(), "the axis sizes")
    return PrintedMesh(ProcessMesh.from_shape(shape), False)


def _nested_ids(text: str, start: int) -> Any:
    """Read the nested list of ranks that begins at `start`."""
    match = re.compile(r"\s*+(?:\w++[\w.]*+\()?(\[[\s\[\],0-9]*+)").match(text, start)
    listed = match[1].rstrip(", \t\r\n") if match else ""
    if re.match(rf"(?:\[\s*+){{{MAX_AXES + 1}}}", listed):
        raise PlacementError(f"a mesh has 1 to {MAX_AXES} axes, and this has more")
    try:
        return json.loads(listed)
    except (ValueError, RecursionError):
        raise PlacementError(
            f"the ranks must be whole nested lists, not {brief(text[start:].strip())}; "
            "if the printout is cut short, give the placements alone, and the mesh apart with "
            "its ranks, as in x=2,y=4@8-15"
        ) from None


def _names(label: str, text: str) -> list[str] | None:
    tokens = after(rf"{label}\s*+[:=]?", text)
    if tokens is None:
        return None
    names = items(tokens.value(), "the axis names")
    if any(isinstance(name, Group) for name in names):
        raise PlacementError("the axis names must be a list of names")
    return [str(name) for name in names]


def _paddle(text: str, start: int) -> PrintedMesh:
    # Other fields are called shape too; the mesh's is the one just before its ranks.
    pattern = r"shape:?\s*+\[([^\[\]]*+)\],\s*+process_ids:?\s*+\[([^\[\]]*+)\]"
    match = re.compile(pattern).search(text, max(0, text.rfind("shape", 0, start)))
    if not match:
        raise PlacementError("a Paddle mesh looks like shape [2], process_ids [0, 1]")
    shape, ranks = number_list(match[1], "the axis sizes"), number_list(match[2], "the ranks")
    names = _paddle_names(text, match.end())
    return PrintedMesh(ProcessMesh.from_shape(shape, dim_names=names, ranks=ranks), True)


def _paddle_without_ids(text: str, start: int) -> PrintedMesh:
    end = text.index("]", start)
    shape = number_list(text[start + 1 : end], "the axis sizes")
    return PrintedMesh(ProcessMesh.from_shape(shape, dim_names=_paddle_names(text, end + 1)), False)


def _paddle_names(text: str, start: int) -> list[str] | None:
    bare = re.compile(r",\s*+dim_names:\s*+\[([^\[\]'\"]*+)\]").match(text, start)
    return [name.strip() for name in bare[1].split(",")] if bare else _names(r"\bdim_names", text)


def _constructor(text: str, start: int) -> PrintedMesh:
    keyword = re.compile(r"\s*+mesh\s*+=").match(text, start)
    ids = _nested_ids(text, keyword.end() if keyword else start)
    names = _names(r"\bdim_names", text) or _names(r"\],(?=\s*+\[\s*+\")", text)
    return PrintedMesh(ProcessMesh(ids, names), True)


def _torch(text: str, start: int) -> PrintedMesh:
    # Older versions: DeviceMesh('cuda', [[0, 1], [2, 3]], mesh_dim_names=('dp', 'tp')).
    if listed := re.compile(r"\s*+(?:['\"][\w:]++['\"],\s*+)?(?=\[)").match(text, start):
        ids = _nested_ids(text, listed.end())
        return PrintedMesh(ProcessMesh(ids, _names(r"\bmesh_dim_names", text)), True)
    axes = re.compile(r"\s*+\(([^()]*+)\)").match(text, start)
    if not axes:
        raise PlacementError("a DeviceMesh looks like DeviceMesh((dp=2, tp=2), 'cuda', ...)")
    parts = [part.rpartition("=") for part in axes[1].split(",", MAX_AXES + 1) if part.strip()]
    shape = number_list(",".join(size for _, _, size in parts), "the axis sizes")
    names = [name.strip() for name, _, _ in parts] if "=" in axes[1] else None
    mesh = ProcessMesh.from_shape(shape, dim_names=names)
    if detail := re.compile(r"\bMesh:").search(text, axes.end()):
        ranks = ProcessMesh(_nested_ids(text, detail.end())).process_ids
        return PrintedMesh(ProcessMesh.from_shape(shape, dim_names=names, ranks=ranks), True)
    stride = re.compile(r",\s*+(?:'[\w:]++',\s*+)?stride=").match(text, axes.end())
    strides = items(Tokens(text, stride.end()).value(), "the strides") if stride else []
    return PrintedMesh(_strided(mesh, strides), False)


def _strided(mesh: ProcessMesh, strides: list[Value]) -> ProcessMesh:
    """Return the sub-mesh with these strides that holds rank 0. A flattened axis has several."""
    steps = [step for step in strides if isinstance(step, int) and 0 <= step <= MAX_RANK_ID]
    if len(steps) != mesh.ndim or len(steps) != len(strides):
        return mesh
    ranks = sum(grid * step for grid, step in zip(np.indices(mesh.shape, sparse=True), steps))
    return ProcessMesh(ranks, mesh.dim_names)


def _jax(text: str, start: int) -> PrintedMesh:
    if ids := re.compile(r"\s*+device_ids=").match(text, start):
        mesh = ProcessMesh(_nested_ids(text, ids.end()), _names(r"\baxis_names", text))
        return PrintedMesh(mesh, True)
    if sizes := after(r"\baxis_sizes=", text):
        shape = whole_numbers(sizes.value(), "the axis sizes")
        return PrintedMesh(
            ProcessMesh.from_shape(shape, dim_names=_names(r"\baxis_names", text)), False
        )
    tokens = Tokens(text, start)
    names, shape = _axes(tokens, ":")
    if not (tokens.sees(")}") or tokens.next.kind == "word") or not names:
        raise tokens.error("an axis, as in Mesh('x': 2, 'y': 4),")
    return PrintedMesh(ProcessMesh.from_shape(shape, dim_names=names), False)


def _axes(tokens: Tokens, mark: str) -> tuple[list[str], list[int]]:
    names: list[str] = []
    shape = []
    while tokens.next.kind == "string" and len(names) <= MAX_AXES:
        names.append(tokens.name())
        tokens.expect(mark)
        shape.append(tokens.number())
        tokens.accept(",")
    return names, shape


def shardy_mesh(text: str, start: int) -> PrintedMesh:
    """Read `["x"=2, "y"=2], device_ids=[...]`. With no axes, the mesh is one device."""
    tokens = Tokens(text, start)
    tokens.expect("[")
    names, shape = _axes(tokens, "=")
    tokens.expect("]")
    ranks = None
    if tokens.accept(",") and tokens.next.text == "device_ids":
        if listed := _LISTED_IDS.match(text, tokens.next.at):
            ranks = number_list(listed[1], "the device ids")
        elif iota := _IOTA_IDS.match(text, tokens.next.at):
            ranks = iota_devices(iota[1], iota[2], ProcessMesh.from_shape(shape).size).tolist()
        else:
            raise tokens.error("device_ids=[0, 1, ...]")
    if not names and (ranks is None or len(ranks) != 1):
        raise PlacementError("the mesh in the text has no axes, so it does not say who holds what")
    mesh = ProcessMesh.from_shape(shape or [1], dim_names=names or None, ranks=ranks)
    return PrintedMesh(mesh, ranks is not None)
