"""Read where a tensor is to go: a mesh and placements in any spelling, ours or Paddle's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from placements import Layout, Placement, ProcessMesh, parse_layout
from placements.errors import listed
from placements.reading import check_mesh
from planner.errors import PlanError
from planner.interop.paddle import objects as paddle


class DistAttr:
    """A mesh, and for each dim the name of the axis that cuts it, or None. It is as Paddle's.

    >>> DistAttr(ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"]), [None, "x"]).dims_mapping
    [-1, 0]
    """

    def __init__(self, mesh: ProcessMesh, sharding_specs: Sequence[str | None]) -> None:
        self.process_mesh = _own_mesh(mesh)
        self.sharding_specs = list(listed(sharding_specs, "sharding_specs"))
        shape = (0,) * len(self.sharding_specs)
        self._layout = Layout.from_dims_mapping(self.process_mesh, self.sharding_specs, shape=shape)

    @property
    def dims_mapping(self) -> list[int]:
        """The index of the axis on each dim, or -1."""
        return list(self._layout.dims_mapping)

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement for each axis."""
        return self._layout.placements

    def __repr__(self) -> str:
        return f"DistAttr({self.process_mesh!r}, {self.sharding_specs})"


Where = ProcessMesh | Layout | DistAttr
Placements = Sequence[Placement] | Placement | str | None
BlockSizes = dict[int, Sequence[int]] | None


def _is_paddles(value: object) -> bool:
    """Tell this from the type's module, so that Paddle is never imported for one who lacks it."""
    return any(kind.__module__.partition(".")[0] == "paddle" for kind in type(value).__mro__)


def _own_mesh(mesh: Any) -> ProcessMesh:
    if isinstance(mesh, DistAttr) or (_is_paddles(mesh) and hasattr(mesh, "sharding_specs")):
        mesh = mesh.process_mesh
    found: ProcessMesh = paddle.from_mesh(mesh) if _is_paddles(mesh) else mesh
    check_mesh(found)
    return found


def mesh_of(where: Where) -> ProcessMesh:
    """Return the mesh of an argument that is a mesh, a DistAttr or a whole layout."""
    return where.mesh if isinstance(where, Layout) else _own_mesh(where)


def own_placements(placements: Any, mesh: ProcessMesh) -> Any:
    """Return placements as a list of ours. Anything else, such as text, stays as it is."""
    if isinstance(placements, Placement) or _is_paddles(placements):
        if mesh.ndim > 1:
            raise PlanError(
                f"one bare placement does not say which axis of the mesh {mesh} it is for; "
                "give a list, with one for each axis"
            )
        placements = [placements]
    if not isinstance(placements, list | tuple):
        return placements
    return [paddle.from_placement(each) if _is_paddles(each) else each for each in placements]


def layout_for(
    where: Where,
    placements: Placements,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    split: str = "chunk",
    sizes: BlockSizes = None,
) -> Layout:
    """Return the layout that a call's arguments describe, for a tensor of this shape and dtype."""
    mesh = mesh_of(where)
    if (isinstance(where, Layout) or isinstance(placements, str)) and (
        split != "chunk" or sizes is not None
    ):
        raise PlanError("split and sizes go with a list of placements, not a Layout or text")
    specs = getattr(where, "sharding_specs", None) if not isinstance(where, Layout) else None
    if placements is not None and (isinstance(where, Layout) or specs is not None):
        kind = type(where).__name__
        raise PlanError(f"a {kind} has its own placements; give it alone, or give a mesh")
    if isinstance(where, Layout):
        if (where.shape, where.dtype) != (tuple(shape), dtype):
            raise PlanError(
                f"the layout is for {where.dtype}{list(where.shape)}, "
                f"and the tensor is {dtype}{list(shape)}"
            )
        return where
    if specs is not None:
        return Layout.from_dims_mapping(
            mesh, specs, shape=shape, dtype=dtype, split=split, sizes=sizes
        )
    if isinstance(placements, str):
        return parse_layout(placements, mesh=mesh, shape=shape, dtype=dtype)
    if placements is None:
        raise PlanError("give placements after the mesh, or a Layout in place of both")
    given = own_placements(placements, mesh)
    return Layout(mesh, given, shape=shape, dtype=dtype, split=split, sizes=sizes)


def with_dist_attr(mesh: Where | None, dist_attr: DistAttr | None) -> Where:
    """Return whichever is given. Paddle 2.5 and earlier spell the target `dist_attr=`."""
    where = dist_attr if mesh is None else mesh
    if where is None or (mesh is not None and dist_attr is not None):
        raise PlanError("give either a mesh and placements, or dist_attr")
    return where
