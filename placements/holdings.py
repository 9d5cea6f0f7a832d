"""What all the ranks of a layout hold, as arrays indexed by row-major mesh position."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from placements.kept import kept
from placements.mesh import Ints, ProcessMesh
from placements.split import FEW_CELLS, DimSplit, containing, merged, overlay, totals

if TYPE_CHECKING:
    from placements.layout import Layout

_FEW_PAIRS = 2**12  # of blocks, for which a whole table is quicker than a search


def index_along(mesh: ProcessMesh, axes: Iterable[int]) -> Ints:
    """Return each position's row-major index over `axes`."""
    return index_in_grid(mesh.shape, axes)


def index_in_grid(shape: tuple[int, ...], axes: Iterable[int]) -> Ints:
    """Return `index_along` for any mesh of this shape."""
    index, stride = np.zeros(shape, np.int64), 1
    for axis in reversed(list(axes)):
        steps = np.arange(0, shape[axis] * stride, stride)
        index += steps.reshape([-1] + [1] * (len(shape) - axis - 1))
        stride *= shape[axis]
    return index.ravel()


def op_runs(layout: Layout) -> list[tuple[str, list[int]]]:
    """Return the Partial axes, grouped where neighbours share an op."""
    runs = itertools.groupby(layout.partial_axes, key=lambda partial: partial[1])
    return [(op, [axis for axis, _ in run]) for op, run in runs]


def addend_counts(layout: Layout) -> list[tuple[str, int]]:
    """Return each op in turn, with the number of addends that it combines."""
    return [(op, math.prod(layout.mesh.shape[a] for a in axes)) for op, axes in op_runs(layout)]


def addend_total(layout: Layout) -> int:
    """Return how many addends make up each element: 1 if no axis is Partial."""
    return math.prod([layout.mesh.shape[axis] for axis, _ in layout.partial_axes])


def positions_in(mesh: ProcessMesh, ranks: Ints) -> Ints:
    """Return each rank's position in `mesh`, or -1."""
    if isinstance(mesh.rank_ids, range):
        found = ranks - mesh.rank_ids.start
        return np.where((found >= 0) & (found < mesh.size), found, -1)
    ids = mesh.mesh.ravel()
    order = np.argsort(ids)
    found = order[containing(ids[order], ranks)]
    return np.where(ids[found] == ranks, found, -1)


class Holdings:
    """The rank, block and shard size at every position of a layout's mesh."""

    def __init__(self, layout: Layout) -> None:
        mesh = self.mesh = layout.mesh
        self.dims = layout.dim_splits
        self.ranks = mesh.mesh.ravel()
        self.dim_blocks = [index_along(mesh, [c.axis for c in dim.cuts]) for dim in self.dims]
        self.block = np.zeros(mesh.size, np.int64)
        self.blocks = math.prod(dim.blocks for dim in self.dims)
        self.addend = index_along(mesh, [axis for axis, _ in layout.partial_axes])
        self.addends = addend_total(layout)
        self.replicas = mesh.size // (self.blocks * self.addends)
        self.size = np.ones(mesh.size, np.int64)
        for dim, blocks in zip(self.dims, self.dim_blocks):
            self.block = self.block * dim.blocks + blocks
            self.size *= dim.lengths()[blocks]


class OverlapTable:
    """How much each block of one split of a dim shares with each block of another."""

    def __init__(self, a: DimSplit, b: DimSplit) -> None:
        self._a, self._b = a, b

    @kept
    def _pairs(self) -> tuple[Ints, Ints]:
        """Each pair of blocks that meet, as one sorted number, and the length that they share."""
        lengths, first, second = overlay(self._a, self._b)
        pairs = first * self._b.blocks + second
        keys = merged(pairs)
        return keys, totals(containing(keys, pairs), lengths, len(keys))

    @kept
    def _whole(self) -> Ints:
        """The table itself, with a row for each block of the first split."""
        a, b = self._a, self._b
        if a.is_contiguous and b.is_contiguous:
            return self._between_ends(np.arange(a.blocks)[:, None], np.arange(b.blocks))
        lengths, first, second = overlay(a, b)
        return totals(first * b.blocks + second, lengths, a.blocks * b.blocks).reshape(a.blocks, -1)

    def _between_ends(self, rows: Ints, columns: Ints) -> Ints:
        """Return what blocks share if each is one run."""
        a, b = self._a.lengths(), self._b.lengths()
        stops = a.cumsum()[rows], b.cumsum()[columns]
        start = np.maximum(stops[0] - a[rows], stops[1] - b[columns])
        shared: Ints = np.maximum(np.minimum(*stops) - start, 0)
        return shared

    def __call__(self, rows: Ints, columns: Ints) -> Ints:
        """Return the length that each pair of blocks shares. The two arrays may broadcast."""
        a, b = self._a, self._b
        if a.blocks * b.blocks <= _FEW_PAIRS:
            return self._whole[rows, columns]
        if a.is_contiguous and b.is_contiguous:
            return self._between_ends(rows, columns)
        keys, shared = self._pairs
        pairs = rows * b.blocks + columns
        at = containing(keys, pairs)
        return np.where(keys[at] == pairs, shared[at], 0)

    @kept
    def most_met(self) -> tuple[int, int]:
        """The most blocks that a block of the first split meets, and the same for the second."""
        sides = np.divmod(self._pairs[0], self._b.blocks)
        first, second = (int(np.bincount(side).max(initial=0)) for side in sides)
        return first, second


@lru_cache(maxsize=1024)
def _small_table(a: DimSplit, b: DimSplit) -> OverlapTable:
    same = a.on_any_axes, b.on_any_axes
    return OverlapTable(a, b) if same == (a, b) else _small_table(*same)


def overlap_table(a: DimSplit, b: DimSplit) -> OverlapTable:
    """Return the table for two splits of a dim. Small ones are kept, as searches ask again."""
    return (_small_table if a.cells + b.cells <= FEW_CELLS else OverlapTable)(a, b)


class Overlaps:
    """How many elements the shards of one layout share with those of another."""

    def __init__(self, a: Holdings, b: Holdings) -> None:
        self._whole = 1
        self._tables = []
        for left, right, rows, columns in zip(a.dims, b.dims, a.dim_blocks, b.dim_blocks):
            if left.length and (left.cuts or right.cuts):
                self._tables.append((overlap_table(left, right), rows, columns))
            else:
                self._whole *= left.length

    def __call__(self, in_a: Ints, in_b: Ints) -> Ints:
        """Return the overlap of each pair of positions."""
        found = np.full(len(in_a), self._whole, np.int64)
        for table, rows, columns in self._tables:
            found *= table(rows[in_a], columns[in_b])
        return found


def hold_the_same(a: Layout, b: Layout) -> bool:
    """Tell whether two layouts give each rank the same elements of the same addend."""
    if (a.shape, a.dtype, a.mesh.size) != (b.shape, b.dtype, b.mesh.size):
        return False
    if a.nbytes and (a.largest_shape != b.largest_shape or addend_counts(a) != addend_counts(b)):
        return False
    first, second = Holdings(a), Holdings(b)
    there = positions_in(b.mesh, first.ranks)
    if (there < 0).any() or (first.size != second.size[there]).any():
        return False
    if (Overlaps(first, second)(np.arange(a.mesh.size), there) != first.size).any():
        return False
    if not a.nbytes:
        return True
    # Addends may be numbered differently, so long as the numbers correspond one to one.
    for (_, left), (_, right), (_, count) in zip(op_runs(a), op_runs(b), addend_counts(a)):
        pairs = index_along(a.mesh, left) * count + index_along(b.mesh, right)[there]
        if len(merged(pairs[first.size > 0])) != count:
            return False
    return True
