"""Let the two texts of a reshard supply what the other lacks."""

from placements.mesh import ProcessMesh
from placements.spans import common_mesh
from placements.text.description import Description
from placements.text.layouts import ARROW
from placements.text.tokens import plain_text, unquoted


def sides(text: str) -> list[str]:
    """Cut `A -> B` at its arrow. A text without one comes back alone."""
    text = plain_text(text, "a layout")
    arrow = ARROW.search(unquoted(text))
    return [text[: arrow.start()], text[arrow.end() :]] if arrow else [text]


def borrowed_mesh(side: Description, other: Description) -> ProcessMesh | None:
    """Return the mesh that one side takes from the other, if it has none of its own."""
    theirs = other.mesh.mesh if other.mesh else other.implied
    if theirs is None:
        return None
    if side.mesh:
        # A JAX mesh that prints no ranks is the other side's, if that one has the same axes.
        own = side.mesh.mesh
        alike = (own.shape, own.dim_names) == (theirs.shape, theirs.dim_names)
        has_them = other.mesh is not None and other.mesh.has_ranks
        return theirs if alike and has_them and not side.mesh.has_ranks else None
    if side.implied is None:
        # One device says nothing about the mesh that it is part of.
        return theirs if other.mesh or theirs.size > 1 else None
    if side.implied.size != theirs.size:
        return theirs if other.mesh and side.implied.size == 1 else None
    if other.mesh:
        return theirs
    return common_mesh(side.implied, theirs)
