"""Plan an uneven pair, or one on two meshes of equal size, through an even stand-in on one mesh.

The stand-in has the same placements, on dims of lengths that the cuts divide. A* plans it, and
each layout on its route is mapped back to the real tensor. On x=2,y=2, 8 rows stand in for 7:

    stand-in cut points    0  2  4  6  8
    real cut points        0  2  4  6  7

If the cut points of the two real ends do not nest, no one map fits both. Each end then gets its
own, and an exchange has to join the two halves of the route.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from placements import Layout
from placements.kept import kept
from placements.mesh import Ints
from placements.spans import edges_of, prime_factors
from placements.split import FEW_CELLS, Cut, DimSplit, containing, merged
from planner.search.even.astar import Path
from planner.search.even.pair_search import EvenSearch, EvenSearches
from planner.search.even.states import Space, dim_atoms
from planner.search.request import Route


class _PointMap(NamedTuple):
    """Maps cut points of a stand-in dim to real ones, interpolating between those it knows."""

    stand_in: Ints
    real: Ints

    def __call__(self, points: Ints) -> Ints:
        at = np.minimum(containing(self.stand_in, points), len(self.stand_in) - 2)
        part = (points - self.stand_in[at]) / (self.stand_in[at + 1] - self.stand_in[at])
        width = self.real[at + 1] - self.real[at]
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


def _stand_in_length(old: DimSplit, new: DimSplit, ranks: int, *, timed: bool) -> int:
    """Return a length near the real one that both splits divide, with room to cut it further.

    In time it matters more that the length is near, as it decides how latency weighs against bytes.
    """
    if timed and old.length >= 16 * math.lcm(old.cells, new.cells, ranks):
        unit = math.lcm(old.cells, new.cells, ranks)
        return (old.length + unit // 2) // unit * unit
    if old.is_even and new.is_even:
        return old.length
    unit = math.lcm(old.cells, new.cells)
    for prime in prime_factors(ranks):
        if unit * prime <= old.length:
            unit *= prime
    return -(-old.length // unit) * unit


def _with_lengths(layout: Layout, lengths: tuple[int, ...], rule: str = "chunk") -> Layout:
    """Return the same cuts on a tensor of other lengths."""
    dims = tuple([DimSplit(n, dim.cuts, rule) for n, dim in zip(lengths, layout.dim_splits)])
    return Layout.from_splits(layout.mesh, layout.dtype, dims, layout.partial_axes)


def awkward_dims(src: Layout, dst: Layout) -> list[int]:
    """Return the dims on which no sequence of regular steps leads from one cut to the other.

    Eight rows cut 4/4 and cut 1/7 are such a pair: both have two blocks, with different ends.
    """
    found = []
    for index, (old, new) in enumerate(zip(src.dim_splits, dst.dim_splits)):
        length = math.lcm(old.cells, new.cells)
        ends = [(old, src), (new, dst)]
        a, b = (_point_map(dim, length) for dim, _ in ends)
        nested = all(
            dim_atoms(index, dim.cuts, edges_of(end.mesh)) is not None for dim, end in ends
        )
        if not (nested and a and b and _joined(a, b)):
            found.append(index)
    return found


def _moved(layout: Layout, home: Layout) -> Layout | None:
    """Return an even layout on the mesh of `home`, matching the two meshes' factors by size.

    A layout on x=2,y=3 moves to a=3,b=2 by giving x's role to b and y's role to a.
    """
    if layout.mesh == home.mesh or Space.around(layout, home):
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


class _RealCuts:
    """Maps the cuts of one stand-in dim to the real dim, as the source or the target sees them."""

    def __init__(self, old: DimSplit, new: DimSplit, length: int) -> None:
        self._old, self._new, self._length = old, new, length
        self._is_real = old.is_even and new.is_even and length == old.length
        self._found: dict[tuple[tuple[Cut, ...], int], DimSplit] = {}

    @kept
    def _maps(self) -> list[_PointMap]:
        """The one map that fits both ends, or else that of each end."""
        a, b = (_point_map(dim, self._length) for dim in (self._old, self._new))
        assert a is not None and b is not None
        if not (self._old.cuts and self._new.cuts):
            return [a if self._old.cuts else b]
        both = _joined(a, b)
        return [both] if both else [a, b]

    def __call__(self, dim: DimSplit, end: int) -> DimSplit:
        """Return a split of the real dim, with explicit sizes where the rule won't do."""
        real = DimSplit(self._old.length, dim.cuts, self._old.rule)
        if self._is_real or not dim.cuts:
            return real
        if real.is_contiguous and (self._new if end else self._old).starts_with(real):
            return real  # the map goes through that end's own cut points
        end = min(end, len(self._maps) - 1)
        if (found := self._found.get((dim.cuts, end))) is None:
            bounds = self._maps[end](np.arange(dim.cells + 1) * (dim.length // dim.cells))
            by_rule = real.cell_bounds()
            if by_rule is None or (by_rule != bounds).any():
                real = real.with_sizes((bounds[1:] - bounds[:-1]).tolist())
            found = self._found[dim.cuts, end] = real
        return found


_kept_cuts = lru_cache(maxsize=256)(_RealCuts)


def _real_cuts(old: DimSplit, new: DimSplit, length: int) -> _RealCuts:
    """Return the map for one dim. Small ones are kept, as many pairs cut a dim alike."""
    small = old.cells + new.cells <= FEW_CELLS
    return (_kept_cuts if small else _RealCuts)(old.on_any_axes, new.on_any_axes, length)


def has_cut_points(dim: DimSplit) -> bool:
    """Tell whether a dim's blocks are made of whole cells, which a stand-in needs."""
    return dim.is_contiguous or dim.cell_bounds() is not None


class StandInRoute:
    """The stand-in's route. Its layouts are mapped to the real tensor only when they are needed."""

    def __init__(
        self, src: Layout, dst: Layout, search: EvenSearch, path: Path, home: Layout | None
    ) -> None:
        """`home` is the stand-in for `dst`, if the search had to move that to another mesh."""
        self._src, self._dst, self._home = src, dst, home
        self._search, self._path = search, path
        self.kinds = [move.kind for move in path.steps] or ["slice"]
        self._cost, self.has_exchange, _ = path.standing

    def vouches_for(self, route: Route) -> bool:
        """Tell whether a real route is so near the stand-in's time that none is much quicker.

        That needs what `EvenSearch.settles` does, and dims so long that rounding changes little.
        """
        src, search = self._src, self._search
        dims = zip(src.dim_splits, self._dst.dim_splits)
        is_long = all(a.length >= 8 * src.mesh.size or (a.is_even and b.is_even) for a, b in dims)
        is_sound = is_long and search.priced.request.topology and not self._dst.partial_axes
        if not (is_sound and search.has_exact_prices):
            return False
        shrunk = min(1, math.prod(src.shape) / search.tensor.space.elements)
        return route.cost <= 1.008 * shrunk * self._cost

    @kept
    def _layouts(self) -> list[Layout]:
        return self._search.layouts(self._path)

    @kept
    def _maps(self) -> list[_RealCuts]:
        dims = zip(self._src.dim_splits, self._dst.dim_splits, self._search.tensor.space.shape)
        return [_real_cuts(old, new, length) for old, new, length in dims]

    def _real(self, layout: Layout, side: int) -> Layout:
        splits = tuple([to_real(dim, side) for dim, to_real in zip(layout.dim_splits, self._maps)])
        return Layout.from_splits(layout.mesh, layout.dtype, splits, layout.partial_axes)

    @kept
    def from_src(self) -> list[Layout]:
        """The route's layouts, with the cut points that the source leads to."""
        return [self._src, *[self._real(layout, 0) for layout in self._layouts[1:]]]

    @kept
    def to_dst(self) -> list[Layout]:
        """The same, with the cut points that lead to the target."""
        moved = [(self._home and _moved(layout, self._home)) or layout for layout in self._layouts]
        return [*[self._real(layout, 1) for layout in moved[:-1]], self._dst]

    @kept
    def by_rule(self) -> list[Layout]:
        """The same, with the cut points that the source's split rule gives."""
        src = self._src
        between = [_with_lengths(layout, src.shape, src.split) for layout in self._layouts[1:-1]]
        return [src, *between, self._dst]


def stand_in_route(
    src: Layout, dst: Layout, searches: EvenSearches, exchange: bool
) -> tuple[StandInRoute | None, bool]:
    """Return the route of the pair's stand-in, if any, and whether its search stopped early."""
    ranks, dims = src.mesh.size, list(zip(src.dim_splits, dst.dim_splits))
    if ranks != dst.mesh.size or not all(map(has_cut_points, src.dim_splits + dst.dim_splits)):
        return None, False
    timed = searches.request.topology is not None
    lengths = tuple([_stand_in_length(old, new, ranks, timed=timed) for old, new in dims])
    start, end = _with_lengths(src, lengths), _with_lengths(dst, lengths)
    target = _moved(end, start)
    search = searches.between(start, target, exchange) if target else None
    if search is None or target is None:
        return None, False
    # A short dim that one end cuts has grown many times over. Left whole, it makes a shard that
    # much too large, so the limit on shards grows with it.
    growth = max(1, start.nbytes // src.nbytes) if timed else 1
    path, stopped_early, _ = search.answer(second_look=False, growth=growth)
    home = None if target is end else end
    return path and StandInRoute(src, dst, search, path, home), stopped_early
