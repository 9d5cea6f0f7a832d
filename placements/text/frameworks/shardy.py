"""Shardy's sharding attributes, and XLA's named shardings, which have the same grammar."""

import re
from typing import NamedTuple

from placements.errors import PlacementError, brief
from placements.limits import MAX_AXES, MAX_DIMS
from placements.mesh import ProcessMesh
from placements.placement import Partial, Replicate
from placements.reading import read_mapping
from placements.reductions import UNREDUCED_OPS
from placements.regions import Shape
from placements.spans import Span, axes_within, axis_spans, refined_for
from placements.text.description import Description, Placed, PrintedMesh
from placements.text.frameworks import fields
from placements.text.frameworks.hlo import MANUAL
from placements.text.frameworks.meshes import shardy_mesh
from placements.text.tokens import Tokens, unquoted

START = r"(?:<\s*+@([\w.$]++)|(?P<inline><\s*+mesh<|\{mesh(?=\[)))"
_ALL_AXES = re.compile(r",\s*+(replicated|unreduced|manual)(?:=(\w++))?\s*+(?:\}|,\s*+metadata=)")


class _Axis(NamedTuple):
    """`"x"`, or the sub-axis `"x":(above)size`."""

    name: str
    above: int = 1
    size: int | None = None

    def span(self, mesh: ProcessMesh) -> Span:
        [(lo, hi)] = axis_spans(mesh, [mesh.axis_index(self.name)])
        if self.size is None:
            return lo, hi
        if min(self.above, self.size) < 1 or (hi // lo) % (self.above * self.size):
            raise PlacementError(
                f"the sub-axis ({self.above}){self.size} does not divide axis {brief(self.name)} "
                f"of size {hi // lo}"
            )
        return lo * self.above, lo * self.above * self.size


def _axes(tokens: Tokens) -> list[_Axis]:
    """Read `{"x", "y":(1)2, ?}p0`. An open dim is taken as it stands."""
    found: list[_Axis] = []
    tokens.expect("{")
    while tokens.next.kind in ("string", "word") and len(found) <= MAX_AXES:
        axis = _Axis(str(tokens.name()))
        if tokens.accept(":"):
            tokens.expect("(")
            above = tokens.number()
            tokens.expect(")")
            axis = _Axis(axis.name, above, tokens.number())
        found.append(axis)
        tokens.accept(",")
    tokens.accept("?")
    tokens.expect("}")
    if re.fullmatch(r"p[0-9]+", tokens.next.text):
        tokens.take()
    return found


def _mesh(text: str, syntax: str, start: re.Match[str]) -> PrintedMesh | None:
    if start["inline"]:
        return shardy_mesh(text, start.end())
    for match in re.finditer(r"sdy\.mesh\s++@([\w.$]++)\s*+=\s*+<", syntax):
        if match[1] == start[1]:
            return shardy_mesh(text, match.end())
    return None


def _all_axes_alike(text: str, start: re.Match[str], whole: re.Match[str]) -> Description:
    """Read `{mesh['x'=2], replicated}` or `{mesh['x'=2], unreduced=max}`, which list no dims."""
    if whole[1] == "manual":
        raise PlacementError(MANUAL)
    each = Partial(whole[2] or "sum") if whole[1] == "unreduced" else Replicate()
    has_axes = not re.compile(r"\[\s*+\]").match(text, start.end())
    printed = _mesh(text, unquoted(text), start) if has_axes else None
    return Description(lambda mesh, _: (mesh, [each] * mesh.ndim), mesh=printed)


def read(text: str) -> Description:
    """Read `#sdy.sharding<@mesh, [{"x"}, {}]>`, with its `sdy.mesh` and type if they are there."""
    syntax = unquoted(text)
    starts = re.finditer(START, syntax)
    start = next(starts)
    if next(starts, None):
        raise PlacementError("the text has several shardings; pass one at a time")
    if whole := _ALL_AXES.search(syntax, start.end()):
        return _all_axes_alike(text, start, whole)
    opening = re.compile(r",\s*+\[(?=\s*+[{\]])").search(syntax, start.end())
    if not opening:
        raise PlacementError('a Shardy sharding looks like #sdy.sharding<@mesh, [{"x"}, {}]>')
    tokens = Tokens(text, opening.end())
    dims: list[list[_Axis]] = []
    while tokens.sees("{") and len(dims) <= MAX_DIMS:
        dims.append(_axes(tokens))
        tokens.accept(",")
    tokens.expect("]")
    marked: dict[str, list[_Axis]] = {}
    op = "sum"
    while tokens.accept(","):
        if tokens.next.text not in {"replicated", "unreduced"} - marked.keys():
            raise tokens.error("replicated= or unreduced=")
        key = tokens.take().text
        tokens.expect("=")
        if key == "unreduced" and tokens.next.text in UNREDUCED_OPS:  # unreduced=max{"y"}
            op = tokens.take().text
        marked[key] = _axes(tokens)
    tokens.expect(">}")
    printed = _mesh(text, syntax, start)
    on_one_device = not dims and printed is not None and printed.mesh.size == 1

    def place(mesh: ProcessMesh, shape: Shape) -> Placed:
        if on_one_device:
            return mesh, []
        lists = [*dims, marked.get("unreduced", [])]
        fine = refined_for(mesh, [axis.span(mesh) for axes in lists for axis in axes])
        if fine is None:
            raise PlacementError("the sub-axes overlap or do not nest; each must divide the next")

        def parts(axis: _Axis) -> list[int]:
            if axis.size is None and axis.name in fine.dim_names:
                return [fine.axis_index(axis.name)]
            return axes_within(fine, [axis.span(mesh)])

        *mapping, unreduced = ([part for axis in axes for part in parts(axis)] for axes in lists)
        return fine, read_mapping(fine, mapping, shape, dict.fromkeys(unreduced, op))

    shape, dtype = fields.tensor_type(text)
    if shape is None and not on_one_device:
        shape = fields.checked_lengths([None] * len(dims))
    return Description(place, mesh=printed, shape=shape, dtype=dtype, xla=True)
