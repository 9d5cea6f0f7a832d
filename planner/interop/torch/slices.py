"""Slices of a DeviceMesh, such as `mesh["dp"]`. No framework is imported.

A slice means other ranks to other processes: on dp=3, tp=2 it is [0, 2, 4] to some and [1, 3, 5] to
the rest. We call these its copies. A tensor on a slice is replicated over the copies, and described
that way it has one layout on every process.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from placements import Layout, PlacementError, ProcessMesh
from placements.errors import brief
from placements.holdings import index_along, positions_in


class Slice(NamedTuple):
    """This process's copy of a mesh, and what it was sliced from. They are equal if it was not."""

    own: ProcessMesh
    root: ProcessMesh

    def copies(self) -> list[list[int]]:
        """Return the ranks of every copy. Within the root, each is a shift of this one."""
        ranks = self.root.mesh.ravel()
        offsets = positions_in(self.root, self.own.mesh.ravel())
        offsets = offsets - offsets.min()
        free, found = np.ones(len(ranks), bool), []
        while free.any():
            positions = free.argmax() + offsets
            free[positions] = False
            found.append(ranks[positions].tolist())
        return found

    def stacked(self, ranks: Collection[int]) -> ProcessMesh | None:
        """Return the copies that make up `ranks`, along a new first axis. None if none do."""
        wanted = set(ranks)
        inside = [copy for copy in self.copies() if wanted.issuperset(copy)]
        if len(inside) * self.own.size != len(wanted):
            return None
        name = "copies"
        while name in self.own.dim_names:
            name += "_"
        return ProcessMesh(np.reshape(inside, (-1, *self.own.shape)), [name, *self.own.dim_names])


def replicated(layout: Layout, part: Slice, over: ProcessMesh) -> Layout:
    """Widen a layout on a slice to the ranks of `over`: on that mesh, if it has the same axes."""
    if over == layout.mesh:
        return layout
    mesh = part.stacked(over.rank_ids)
    if mesh is None or part.own.rank_ids[0] not in over:
        raise PlacementError(
            f"the mesh {brief(str(over))} is not made of the tensor's mesh, "
            f"{brief(str(part.own))}, and other slices like it"
        )
    axes = list(range(1, mesh.ndim))
    if set(part.own.dim_names) <= set(over.dim_names):
        named = [over.dim_names.index(name) for name in part.own.dim_names]
        there = positions_in(over, mesh.mesh.ravel())
        pairs = zip(axes, named)
        if all((index_along(mesh, [a]) == index_along(over, [b])[there]).all() for a, b in pairs):
            mesh, axes = over, named
    if mesh is not over and mesh.shape[0] == 1:
        return layout
    dims = tuple(
        dim._replace(cuts=tuple(cut._replace(axis=axes[cut.axis]) for cut in dim.cuts))
        for dim in layout.dim_splits
    )
    partials = tuple(sorted((axes[axis], op) for axis, op in layout.partial_axes))
    return Layout.from_splits(mesh, layout.dtype, dims, partials)


@lru_cache(maxsize=256)
def common_mesh(source: Slice, target: Slice) -> ProcessMesh | None:
    """Return the fewest whole copies of both meshes that have the same ranks, as one mesh.

    These ranks take part in a move. None means that both meshes can be taken as they are.
    """
    before, after = set(source.own.rank_ids), set(target.own.rank_ids)
    if before == after or all(end.own.size == end.root.size for end in (source, target)):
        return None
    copies = source.copies() + target.copies()
    ranks, size = before & after, 0
    while size < len(ranks):
        size = len(ranks)
        ranks = ranks.union(*[copy for copy in copies if not ranks.isdisjoint(copy)])
    if ranks and source.stacked(ranks) is not None and (found := target.stacked(ranks)) is not None:
        known = (target.own, source.own, source.root)
        return next((mesh for mesh in known if set(mesh.rank_ids) == ranks), found)
    sliced = source if source.own.size < source.root.size else target
    raise PlacementError(
        f"the mesh {brief(str(sliced.own))} is a slice of a larger one, and the other mesh does "
        "not have the same ranks as that one; build both from their ranks on every process, as in "
        "DeviceMesh('cuda', [2, 3]), and wrap the source anew: DTensor.from_local(x.to_local(), "
        "mesh, x.placements, shape=x.shape, stride=x.stride())"
    )
