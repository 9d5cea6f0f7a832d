"""The layouts that a graph's values may have, and the single moves between them.

These are the layouts that every framework can run: whole mesh axes, even shards and Partial sums.
A graph needs the prices of tens of thousands of pairs, so they are plain tuples and not Layouts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from placements import Layout, ProcessMesh
from planner.errors import PlanError

Axes = tuple[int, ...]


class Cut(NamedTuple):
    """The mesh axes on each dim, major first, and the axes along which ranks hold addends."""

    dims: tuple[Axes, ...]
    partial: Axes = ()

    @property
    def axes(self) -> Axes:
        """The axes that cut some dim."""
        return sum(self.dims, ())

    def tiles(self, sizes: Sequence[int]) -> int:
        """Return the number of different shards, on a mesh of these sizes."""
        return math.prod([sizes[axis] for axes in self.dims for axis in axes])

    def local_shape(self, shape: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of one shard."""
        return tuple([n // ranks_along(axes, sizes) for n, axes in zip(shape, self.dims)])

    def layout(self, mesh: ProcessMesh, shape: Sequence[int], dtype: Any) -> Layout:
        """Return the same as a Layout."""
        return Layout.from_dims_mapping(
            mesh, self.dims, shape=shape, dtype=dtype, partial=list(self.partial)
        )


class Move(NamedTuple):
    """A step of one of the kinds in `planner.steps.kinds`, along some axes."""

    kind: str
    axes: Axes
    before: Cut
    after: Cut


def ranks_along(axes: Sequence[int], sizes: Sequence[int]) -> int:
    """Return the number of ranks in a group along some axes."""
    return math.prod([sizes[axis] for axis in axes])


def cut_of(layout: Layout, mesh: ProcessMesh, name: str) -> Cut:
    """Return the Cut of a pinned layout, or say why a graph cannot have it."""
    if layout.mesh != mesh:
        raise PlanError(f"{name} is on mesh {layout.mesh}, and the graph is on {mesh}")
    dims = tuple(
        tuple(axis for axis in axes if mesh.shape[axis] > 1) for axes in layout.multi_dims_mapping
    )
    cut = Cut(dims, tuple(sorted(layout.partial_status)))
    for dim, (length, axes) in enumerate(zip(layout.shape, dims)):
        if length % (count := ranks_along(axes, mesh.shape)):
            raise PlanError(
                f"{name} has length {length} in dim {dim}, which {count} ranks cannot cut evenly"
            )
    if not cut.layout(mesh, layout.shape, layout.dtype).equivalent(layout):
        raise PlanError(f"{name} is {layout}; a graph takes plain Shard, Replicate and Partial sum")
    return cut


class CutDomain(NamedTuple):
    """All that decides which Cuts a tensor can have. Tensors of many shapes share one."""

    sizes: tuple[int, ...]  # of the mesh
    most_tiles: tuple[int, ...]  # each dim's number of tiles must divide this
    allowed: tuple[Axes, ...]  # the axes that may cut each dim
    summable: bool

    def cuts(self) -> list[Cut]:
        """Return every Cut, the replicated one first."""
        live = [axis for axis, size in enumerate(self.sizes) if size > 1]
        found = []
        for used in subsets(live):
            rest = [axis for axis in live if axis not in used] if self.summable else []
            for dims in self.dealt(((),) * len(self.allowed), used):
                found += [Cut(dims, partial) for partial in subsets(rest)]
        return found

    def dealt(
        self, dims: tuple[Axes, ...], axes: Axes, closed: Sequence[int] = ()
    ) -> list[tuple[Axes, ...]]:
        """Return every way to add some axes to the minor ends of the dims that are not closed."""
        found = [dims]
        for axis in axes:
            found = [
                (*grown[:at], (*own[:place], axis, *own[place:]), *grown[at + 1 :])
                for grown in found
                for at, own in enumerate(grown)
                if axis in self.allowed[at]
                and at not in closed
                and not self.most_tiles[at] % (ranks_along(own, self.sizes) * self.sizes[axis])
                for place in range(len(dims[at]), len(own) + 1)
            ]
        return found

    def moves(self) -> Iterator[Move]:
        """Yield every move between two Cuts."""
        alike: dict[object, list[Cut]] = {}
        for cut in self.cuts():
            yield from self._moves_from(cut)
            tiles = tuple([ranks_along(axes, self.sizes) for axes in cut.dims])
            alike.setdefault((tiles, cut.partial), []).append(cut)
        # Two cuts into the same tiles differ only in who holds which, so each rank sends once.
        for group in alike.values():
            for before, after in itertools.permutations(group, 2):
                yield Move("permute", tuple(sorted({*before.axes, *after.axes})), before, after)

    def _moves_from(self, cut: Cut) -> Iterator[Move]:
        dims, partial = cut
        for axis, size in enumerate(self.sizes):
            if size > 1 and axis not in cut.axes and axis not in partial:
                for after in self.dealt(dims, (axis,)):
                    yield Move("slice", (axis,), cut, Cut(after, partial))
                if self.summable:
                    more = tuple(sorted((*partial, axis)))
                    yield Move("to_partial", (axis,), cut, Cut(dims, more))
        for axes in subsets(partial)[1:]:
            rest = tuple([axis for axis in partial if axis not in axes])
            yield Move("all_reduce", axes, cut, Cut(dims, rest))
            for after in self.dealt(dims, axes):
                yield Move("reduce_scatter", axes, cut, Cut(after, rest))
        # Only the minor axes of a dim can leave it, or the shards would not be ranges.
        for kept in itertools.product(*[[a[:n] for n in range(len(a) + 1)] for a in dims]):
            axes = tuple(sorted([axis for a, k in zip(dims, kept) for axis in a[len(k) :]]))
            if not axes:
                continue
            yield Move("all_gather", axes, cut, Cut(kept, partial))
            left = [at for at in range(len(dims)) if dims[at] != kept[at]]
            for after in self.dealt(kept, axes, left):
                yield Move("all_to_all", axes, cut, Cut(after, partial))
            if self.summable and len(axes) == 1:
                yield Move("to_partial", axes, cut, Cut(kept, tuple(sorted(partial + axes))))


def subsets(axes: Sequence[int]) -> list[Axes]:
    """Return all subsets, the empty one first."""
    return [part for n in range(len(axes) + 1) for part in itertools.combinations(axes, n)]
