"""Plan an uneven pair, or one on two meshes of equal size, through an even stand-in on one mesh.

The stand-in has the same placements, on dims of lengths that the cuts divide. A* plans it, and
each layout on its route is mapped back to the real tensor. On x=2,y=2, 8 rows stand in for 7:

    stand-in cut points    0  2  4  6  8
    real cut points        0  2  4  6  7

If the cut points of the two real ends do not nest, no one map fits both. Each end then gets its
own, and a bridge has to join the two halves of the route.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from placements import Layout
from placements.mesh import Ints
from placements.spans import edges_of, prime_factors
from placements.split import DimSplit, containing, merged
from planner.search.even.astar import EvenSearch
from planner.search.even.states import Space, dim_atoms
from planner.search.request import Request


class StandInRoute(NamedTuple):
    """The stand-in's kinds of step, and its layouts as each end of the real pair sees them."""

    kinds: list[str]
    from_src: list[Layout]
    to_dst: list[Layout]
    stopped_early: bool


class _PointMap(NamedTuple):
    """Maps cut points of a stand-in dim to real ones, interpolating between those it knows."""

    stand_in: Ints
    real: Ints

    def __call__(self, points: Ints) -> Ints:
        at = np.minimum(containing(self.stand_in, points), len(self.stand_in) - 2)
        part = (points - self.stand_in[at]) / np.diff(self.stand_in)[at]
        width = np.diff(self.real)[at]
        offset = np.minimum(np.ceil(part * width).astype(np.int64), width)
        real: Ints = np.where(part < 1, self.real[at] + offset, self.real[at + 1])
        return real


def _point_map(dim: DimSplit, length: int) -> _PointMap | None:
    """Return the map from a stand-in of `length`, cut as `dim` is, to `dim`'s own cut points."""
    if (bounds := dim.cell_bounds()) is None:
        return None
    return _PointMap(np.arange(len(bounds)) * (length // dim.cells), bounds)


def _joined(a: _PointMap, b: _PointMap) -> _PointMap | None:
    """Return one map through the points of both, or None if they disagree or are out of order."""
    stand_in = merged(a.stand_in, b.stand_in)
    real = np.zeros_like(stand_in)
    real[containing(stand_in, a.stand_in)] = a.real
    real[containing(stand_in, b.stand_in)] = b.real
    nests = (np.diff(real) >= 0).all() and (real[containing(stand_in, a.stand_in)] == a.real).all()
    return _PointMap(stand_in, real) if nests else None


def _stand_in_length(old: DimSplit, new: DimSplit, ranks: int) -> int:
    """Return a length near the real one that both splits divide, with room to cut it further."""
    if old.is_even and new.is_even:
        return old.length
    unit = math.lcm(old.cells, new.cells)
    for prime in prime_factors(ranks):
        if unit * prime <= old.length:
            unit *= prime
    return -(-old.length // unit) * unit


def awkward_dims(src: Layout, dst: Layout) -> list[int]:
    """Return the dims on which no sequence of regular steps leads from one cut to the other.

    Eight rows cut 4/4 and cut 1/7 are such a pair: both have two blocks, with different ends.
    """
    found = []
    for index, (old, new) in enumerate(zip(src.dim_splits, dst.dim_splits)):
        length = math.lcm(old.cells, new.cells)
        ends = [(old, src), (new, dst)]
        a, b = (_point_map(dim, length) for dim, _ in ends)
        nested = all(dim_atoms(index, dim, edges_of(end.mesh)) is not None for dim, end in ends)
        if not (nested and a and b and _joined(a, b)):
            found.append(index)
    return found


def _with_lengths(layout: Layout, lengths: list[int]) -> Layout:
    dims = tuple(DimSplit(length, dim.cuts) for length, dim in zip(lengths, layout.dim_splits))
    return Layout.from_splits(layout.mesh, layout.dtype, dims, layout.partial_axes)


def _moved(layout: Layout, home: Layout) -> Layout | None:
    """Return an even layout on the mesh of `home`, matching the two meshes' factors by size.

    A layout on x=2,y=3 moves to a=3,b=2 by giving x's role to b and y's role to a.
    """
    if Space.around(layout, home):
        return layout
    here, there = Space.around(layout), Space.around(home)
    if here is None or there is None:
        return None
    (old, [state]), (new, _) = here, there
    moved = list(state)
    by_size = (sorted(range(len(state)), key=space.radices.__getitem__) for space in (old, new))
    for mine, theirs in zip(*by_size):
        held = state[mine]
        moved[theirs] = new.number(*old.digits[held]) if held > 0 else held
    return new.layout(tuple(moved))


def _real(layout: Layout, maps: list[_PointMap], rule: str) -> Layout:
    """Map a stand-in's layout to the real tensor, with explicit sizes where `rule` won't do."""
    dims = []
    for dim, to_real in zip(layout.dim_splits, maps):
        real = DimSplit(int(to_real.real[-1]), dim.cuts, rule)
        bounds = to_real(np.arange(dim.cells + 1) * (dim.length // dim.cells))
        by_rule = real.cell_bounds()
        if by_rule is None or (by_rule != bounds).any():
            real = real.with_sizes(np.diff(bounds).tolist())
        dims.append(real)
    return Layout.from_splits(layout.mesh, layout.dtype, tuple(dims), layout.partial_axes)


def stand_in_route(src: Layout, dst: Layout, request: Request) -> StandInRoute | None:
    """Return the cheapest route of the pair's stand-in, if it has a stand-in."""
    if src.mesh.size != dst.mesh.size:
        return None
    lengths, forward, backward = [], [], []
    for old, new in zip(src.dim_splits, dst.dim_splits):
        lengths.append(length := _stand_in_length(old, new, src.mesh.size))
        a, b = _point_map(old, length), _point_map(new, length)
        if a is None or b is None:
            return None
        both = _joined(a, b)
        forward.append(both or a)
        backward.append(both or b)
    start, end = _with_lengths(src, lengths), _with_lengths(dst, lengths)
    target = _moved(end, start)
    search = EvenSearch.between(start, target, request._replace(collectives=())) if target else None
    route = search.best(second_look=False) if search else None
    if route is None:
        return None
    layouts = [start, *(step.layout for step in route.steps)]
    at_end = [_moved(layout, end) or layout for layout in layouts[:-1]]
    return StandInRoute(
        [step.kind for step in route.steps],
        [src] + [_real(layout, forward, src.split) for layout in layouts[1:]],
        [_real(layout, backward, src.split) for layout in at_end] + [dst],
        route.stopped_early,
    )
