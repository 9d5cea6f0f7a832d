"""What all the ranks of a layout hold, as arrays indexed by row-major mesh position."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import numpy as np

from placements.base_layout import BaseLayout
from placements.mesh import Ints, ProcessMesh
from placements.split import containing, merged, overlay, totals


def index_along(mesh: ProcessMesh, axes: Iterable[int]) -> Ints:
    """Return each position's row-major index over `axes`."""
    index = np.zeros([1] * mesh.ndim, np.int64)
    for axis in axes:
        size = mesh.shape[axis]
        index = index * size + np.arange(size).reshape([-1] + [1] * (mesh.ndim - axis - 1))
    return (index + np.zeros(mesh.shape, np.int64)).ravel()


def op_runs(layout: BaseLayout) -> list[tuple[str, list[int]]]:
    """Return the Partial axes, grouped where neighbours share an op."""
    runs = itertools.groupby(layout.partial_axes, key=lambda partial: partial[1])
    return [(op, [axis for axis, _ in run]) for op, run in runs]


def addend_counts(layout: BaseLayout) -> list[tuple[str, int]]:
    """Return each op in turn, with the number of addends that it combines."""
    return [(op, math.prod(layout.mesh.shape[a] for a in axes)) for op, axes in op_runs(layout)]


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

    def __init__(self, layout: BaseLayout) -> None:
        mesh = self.mesh = layout.mesh
        self.dims = layout.dim_splits
        self.ranks = mesh.mesh.ravel()
        self.dim_blocks = [index_along(mesh, [c.axis for c in dim.cuts]) for dim in self.dims]
        self.block = np.zeros(mesh.size, np.int64)
        self.blocks = math.prod(dim.blocks for dim in self.dims)
        self.addend = index_along(mesh, [axis for axis, _ in layout.partial_axes])
        self.addends = math.prod(mesh.shape[axis] for axis, _ in layout.partial_axes)
        self.replicas = mesh.size // (self.blocks * self.addends)
        self.size = np.ones(mesh.size, np.int64)
        for dim, blocks in zip(self.dims, self.dim_blocks):
            self.block = self.block * dim.blocks + blocks
            self.size *= dim.lengths()[blocks]


class Overlaps:
    """How many elements the shards of one layout share with those of another."""

    def __init__(self, a: Holdings, b: Holdings) -> None:
        self._whole = 1
        self._tables = []
        for left, right, rows, columns in zip(a.dims, b.dims, a.dim_blocks, b.dim_blocks):
            if not left.length or not (left.cuts or right.cuts):
                self._whole *= left.length
                continue
            lengths, first, second = overlay(left, right)
            pairs = first * right.blocks + second
            keys = merged(pairs)
            shared = totals(containing(keys, pairs), lengths, len(keys))
            self._tables.append((rows * right.blocks, columns, keys, shared))

    def __call__(self, in_a: Ints, in_b: Ints) -> Ints:
        """Return the overlap of each pair of positions."""
        found = np.full(len(in_a), self._whole, np.int64)
        for rows, columns, keys, shared in self._tables:
            pairs = rows[in_a] + columns[in_b]
            at = containing(keys, pairs)
            found *= np.where(keys[at] == pairs, shared[at], 0)
        return found


def hold_the_same(a: BaseLayout, b: BaseLayout) -> bool:
    """Tell whether two layouts give each rank the same elements of the same addend."""
    if (a.shape, a.dtype, a.mesh.size) != (b.shape, b.dtype, b.mesh.size):
        return False
    first, second = Holdings(a), Holdings(b)
    there = positions_in(b.mesh, first.ranks)
    if (there < 0).any() or (first.size != second.size[there]).any():
        return False
    if (Overlaps(first, second)(np.arange(a.mesh.size), there) != first.size).any():
        return False
    if not a.nbytes:
        return True
    if addend_counts(a) != addend_counts(b):
        return False
    # Addends may be numbered differently, so long as the numbers correspond one to one.
    for (_, left), (_, right), (_, count) in zip(op_runs(a), op_runs(b), addend_counts(a)):
        pairs = index_along(a.mesh, left) * count + index_along(b.mesh, right)[there]
        if len(merged(pairs[first.size > 0])) != count:
            return False
    return True
