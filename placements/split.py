"""How one dim is cut into blocks: by a rule, a split factor, a block size or explicit sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from placements.mesh import Ints
from placements.regions import Runs

RULES = ("chunk", "balanced", "padded")
FEW_CELLS = 2**12  # what is worked out from splits of no more cells is worth keeping
_MANY_RUNS = 2**12
_MOST_UNEVEN_CELLS = 2**21  # that split factors add, and that are still worth listing
_LOPSIDED = 1000  # one split has this many times the segments of another


class Cut(NamedTuple):
    """One mesh axis, of `size` ranks, cutting a dim."""

    axis: int
    size: int
    factor: int = 1
    strided: bool = False


class Segments(NamedTuple):
    """A dim as non-empty segments: block `owner[i]` holds `bounds[i]` to `bounds[i + 1]`."""

    bounds: Ints
    owner: Ints


class DimSplit(NamedTuple):
    """A dim and the cuts on it, major first. Blocks are numbered row-major over the cuts.

    `block_sizes` is empty, or has the block size of each cut up to the last that has one, and 0 for
    the others. Such a cut's factor is the number of turns that it takes to deal the longest array.
    """

    length: int
    cuts: tuple[Cut, ...] = ()
    rule: str = "chunk"
    sizes: tuple[int, ...] | None = None
    block_sizes: tuple[int, ...] = ()

    def block_size(self, cut: int) -> int:
        """Return the block size of the cut at this index, or 0."""
        return self.block_sizes[cut] if cut < len(self.block_sizes) else 0

    def with_sizes(self, sizes: Iterable[int]) -> DimSplit:
        """Return the same cuts with a size for each cell, in place of any other rule."""
        listed = tuple(sizes)
        return DimSplit(sum(listed), self.cuts, self.rule, listed)

    @property
    def on_any_axes(self) -> DimSplit:
        """The same blocks with every cut on axis 0: a cache key for what ignores the axes."""
        return DimSplit(self.length, tuple([Cut(0, *cut[1:]) for cut in self.cuts]), *self[2:])

    def starts_with(self, other: DimSplit) -> bool:
        """Tell whether this is plainly `other`, with its blocks perhaps cut further."""
        if other[2:] != self[2:] or len(other.cuts) > len(self.cuts):
            return False
        same = all(ours[1:] == theirs[1:] for ours, theirs in zip(self.cuts, other.cuts))
        return same and (self.cuts_in_turn or len(other.cuts) == len(self.cuts))

    @property
    def cuts_in_turn(self) -> bool:
        """Whether each cut applies to what the one before left, and not to a list of cells.

        On two axes of 2, "chunk" cuts 10 rows 5/5 and then 3/2/3/2. "padded" cuts them 3/3/3/1.
        """
        return self.sizes is None and (self.rule != "padded" or bool(self.block_sizes))

    @property
    def blocks(self) -> int:
        """The number of different shards of this dim."""
        blocks = 1
        for cut in self.cuts:
            blocks *= cut.size
        return blocks

    @property
    def cells(self) -> int:
        """The least length that every cut divides exactly. `sizes` has one size for each cell."""
        above = cells = 1
        for _, size, factor, _ in self.cuts:
            above *= size
            if factor > 1:
                cells = math.lcm(cells, above * factor)
        return math.lcm(cells, above)

    @property
    def is_even(self) -> bool:
        """Whether all cells are equally long."""
        if self.sizes is not None:
            first = self.sizes[0]
            return first * len(self.sizes) == self.length and first == max(self.sizes)
        if not self.block_sizes:
            return not self.cuts or self.length % self.cells == 0
        above = 1
        for cut, block in zip(self.cuts, self.block_sizes):
            above *= cut.size
            if block and self.length != above * cut.factor * block:
                return False
        return self.length % self.cells == 0

    @property
    def is_contiguous(self) -> bool:
        """Whether each block is one run, and the blocks lie in the order of their numbers."""
        return not self.block_sizes and all(cut.factor == 1 for cut in self.cuts)

    @property
    def largest(self) -> int:
        """The length of the longest block."""
        return _largest(self) if self.cuts else self.length

    def cell_bounds(self) -> Ints | None:
        """Return the `cells + 1` cut points, or None where blocks are not made of whole cells.

        That happens when an uneven split factor is followed by another cut. An uneven factor in
        the millions gives None too, so that callers take their way that needs no list of cells.
        """
        if self.sizes is not None:
            return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])
        if not self.cuts_in_turn or self.is_even:
            return _cut_points(np.array([self.length]), self.cells, "chunk").ravel()
        if self.is_contiguous:
            return np.concatenate([[0], self.lengths().cumsum()])
        too_many = self.cells - self.blocks > _MOST_UNEVEN_CELLS
        if too_many or any(cut.factor > 1 for cut in self.cuts[:-1]):
            return None
        bounds = np.array([0, self.length])
        for index, cut in enumerate(self.cuts):
            starts = _piece_starts(np.diff(bounds), cut, self.rule, self.block_size(index))
            bounds = np.append(starts, self.length)
        return bounds

    def segments(self) -> Segments:
        """Return who holds each part of the dim."""
        return _segments(self)

    def lengths(self) -> Ints:
        """Return the length of every block, which the caller must not change."""
        return _lengths(self)

    @property
    def most_runs(self) -> int:
        """About how many runs all the blocks have together. This never lists them."""
        return max(min(self.cells, self.length), 1)

    def runs(self, block: int) -> Runs:
        """Return the [start, stop) runs of one block, in storage order."""
        starts, stops, first = _runs_by_block(self)
        mine = slice(first[block], first[block + 1])
        return tuple(zip(starts[mine].tolist(), stops[mine].tolist()))


def totals(index: Ints, values: Ints, count: int) -> Ints:
    """Add up `values` by `index`. Unlike `bincount`, this is exact for large integers."""
    found = np.zeros(count, dtype=values.dtype)
    np.add.at(found, index, values)
    return found


def merged(*points: Ints) -> Ints:
    """Return the distinct values in order. `np.unique` would import `numpy.ma`, which is slow."""
    values = np.sort(np.concatenate(points))
    return values[changes(values)]


def changes(values: Ints) -> NDArray[np.bool_]:
    """Tell which values differ from the one before. On small arrays `np.diff` is far slower."""
    found = np.ones(len(values), bool)
    found[1:] = values[1:] != values[:-1]
    return found


def containing(starts: Ints, points: Ints) -> Ints:
    """Return, for each point, the index of the last start that is not past it."""
    return starts.searchsorted(points, side="right") - 1


def _cut_points(lengths: Ints, parts: int, rule: str) -> Ints:
    """Return a row of `parts + 1` cut points for each length."""
    index, length = np.arange(parts + 1), lengths[:, None]
    if rule == "balanced":
        points = index * (length // parts) + np.minimum(index, length % parts)
    else:
        points = np.minimum(index * -(-length // parts), length)
    return np.asarray(points, np.int64)


def _piece_starts(lengths: Ints, cut: Cut, rule: str, block: int) -> Ints:
    """Lay arrays end to end, cut each into factor * size pieces, and return where they start."""
    parts = cut.factor * cut.size
    if cut.strided:
        lengths, parts = np.diff(_cut_points(lengths, cut.factor, rule)).ravel(), cut.size
    offsets = np.cumsum(lengths) - lengths
    if block:
        points = np.minimum(np.arange(parts) * min(block, int(lengths.max())), lengths[:, None])
    else:
        points = _cut_points(lengths, parts, rule)[:, :-1]
    starts: Ints = offsets[:, None] + points
    return starts.ravel()


def _shares(lengths: Ints, cut: Cut, rule: str) -> Ints:
    """Return how much of each array each rank of a cut gets, without listing the pieces.

    Ten elements make chunks of 3, 3, 3 and 1, and two ranks take them in turn:

    >>> _shares(np.array([10]), Cut(0, size=2, factor=2), "chunk").tolist()
    [[6, 4]]
    """
    parts = cut.factor if cut.strided else cut.factor * cut.size
    # By either rule, `count` pieces of one length come first. Then come those of a second length.
    if rule == "balanced":
        count, second = lengths % parts, lengths // parts
        first, end = second + 1, np.full_like(lengths, parts)
    else:
        first = np.maximum(-(-lengths // parts), 1)
        count, second = lengths // first, lengths % first
        end = count + 1
    first, second, count, end = (column[:, None] for column in (first, second, count, end))
    if cut.strided:  # every piece is shared between all the ranks
        plain = Cut(cut.axis, cut.size)
        of_first, of_second = (_shares(piece.ravel(), plain, rule) for piece in (first, second))
        return np.asarray(count * of_first + (end - count) * of_second, np.int64)
    before, until = ((n + np.arange(cut.size - 1, -1, -1)) // cut.size for n in (count, end))
    return np.asarray(before * first + (until - before) * second, np.int64)


@lru_cache(maxsize=1024)
def _largest(dim: DimSplit) -> int:
    if dim.is_even:
        return dim.length // dim.blocks
    if dim.sizes is None and dim.is_contiguous:  # by every rule, the first block is a longest one
        return -(-dim.length // dim.blocks)
    return int(dim.lengths().max())


@lru_cache(maxsize=256)
def _lengths(dim: DimSplit) -> Ints:
    if (same := dim.on_any_axes) != dim:
        return _lengths(same)
    if dim.is_even:
        return np.full(dim.blocks, dim.length // dim.blocks, np.int64)
    if dim.sizes is not None and dim.is_contiguous:
        return np.array(dim.sizes, np.int64)
    if not dim.cuts_in_turn:
        bounds, owner = dim.segments()
        return totals(owner, bounds[1:] - bounds[:-1], dim.blocks)
    lengths = np.array([dim.length], np.int64)
    for index, cut in enumerate(dim.cuts):
        if cut.factor == 1 and not dim.block_sizes:
            points = _cut_points(lengths, cut.size, dim.rule)
            lengths = (points[:, 1:] - points[:, :-1]).ravel()
        elif block := min(dim.block_size(index), dim.length):
            turns, rest = np.divmod(lengths[:, None], min(block * cut.size, dim.length + 1))
            lengths = (
                turns * block + np.clip(rest - np.arange(cut.size) * block, 0, block)
            ).ravel()
        else:
            lengths = _shares(lengths, cut, dim.rule).ravel()
    return lengths


def _without_empty_turns(cut: Cut, longest: int) -> Cut:
    """Lower a factor whose later pieces are all empty. The ranks get the same elements."""
    needed = longest if cut.strided else -(-longest // cut.size)
    return cut._replace(factor=min(cut.factor, max(needed, 1)))


def _cut_in_turn(dim: DimSplit) -> Segments:
    """Apply each cut to the arrays that the cuts before it left."""
    length, cuts, rule = dim[:3]
    # The first cut deals one array out in turn, so its pieces need no sorting.
    first = _without_empty_turns(cuts[0], length) if cuts else Cut(0, 1)
    starts = _piece_starts(np.array([length]), first, rule, dim.block_size(0))
    bounds, owner = np.append(starts, length), np.tile(np.arange(first.size), first.factor)
    if len(cuts) < 2:
        return Segments(bounds, owner)
    filled = np.diff(bounds) > 0
    starts, lengths, owner = starts[filled], np.diff(bounds)[filled], owner[filled]
    blocks = first.size
    for index, cut in enumerate(cuts[1:], 1):
        order = np.argsort(owner, kind="stable")
        starts, lengths, owner = starts[order], lengths[order], owner[order]
        stored = np.cumsum(lengths) - lengths
        held = totals(owner, lengths, blocks)
        needed = _without_empty_turns(cut, int(held.max()))
        pieces = _piece_starts(held, needed, rule, dim.block_size(index))
        edges = merged(stored, pieces, np.array([length]))
        piece, segment = containing(pieces, edges[:-1]), containing(stored, edges[:-1])
        starts = starts[segment] + edges[:-1] - stored[segment]
        lengths = np.diff(edges)
        owner = owner[segment] * cut.size + piece % cut.size
        blocks *= cut.size
    order = np.argsort(starts)
    return Segments(np.append(starts[order], length), owner[order])


@lru_cache(maxsize=256)
def _segments(dim: DimSplit) -> Segments:
    if (same := dim.on_any_axes) != dim:
        return _segments(same)
    if dim.length == 0:
        return Segments(np.zeros(1, np.int64), np.zeros(0, np.int64))
    if dim.sizes is None and dim.is_even and len(dim.cuts) == 1 and dim.blocks > 1:
        bounds = np.arange(dim.cells + 1) * (dim.length // dim.cells)
        return Segments(bounds, np.tile(np.arange(dim.blocks), dim.cuts[0].factor))
    if dim.is_contiguous and (dim.cuts_in_turn or dim.sizes is not None):
        lengths = dim.lengths()
        owner = lengths.nonzero()[0]
        bounds = np.zeros(len(owner) + 1, np.int64)
        lengths[owner].cumsum(out=bounds[1:])
        return Segments(bounds, owner)
    if dim.cuts_in_turn:
        bounds, owner = _cut_in_turn(dim)
    else:
        cell_bounds = dim.cell_bounds()
        assert cell_bounds is not None
        cells, owner = _cut_in_turn(DimSplit(dim.cells, dim.cuts))
        bounds = cell_bounds[cells]
    filled = np.diff(bounds) > 0
    starts, owner = bounds[:-1][filled], owner[filled]
    opens = changes(owner)
    return Segments(np.append(starts[opens], dim.length), owner[opens])


@lru_cache(maxsize=256)
def _runs_by_block(dim: DimSplit) -> tuple[Ints, Ints, Ints]:
    bounds, owner = dim.segments()
    order = np.argsort(owner, kind="stable")
    first = np.searchsorted(owner[order], np.arange(dim.blocks + 1))
    return bounds[:-1][order], bounds[1:][order], first


def overlay(a: DimSplit, b: DimSplit) -> tuple[Ints, Ints, Ints]:
    """Lay two splits of a dim over each other: lengths that they share, with the two owners.

    A pair of owners may come once for each common segment, or once with the total. The caller must
    not change the arrays.
    """
    if a.cells + b.cells <= FEW_CELLS:
        return _small_overlay(a, b)
    if a.most_runs + b.most_runs > max(_MANY_RUNS, a.blocks * b.blocks):
        return _overlay_totals(a, b)
    return _common_segments(a.segments(), b.segments())


@lru_cache(maxsize=256)
def _small_overlay(a: DimSplit, b: DimSplit) -> tuple[Ints, Ints, Ints]:
    return _common_segments(a.segments(), b.segments())


@lru_cache(maxsize=64)
def _overlay_totals(a: DimSplit, b: DimSplit) -> tuple[Ints, Ints, Ints]:
    """Add up by pair, so that the millions of runs of a split factor are gone through once."""
    lengths, first, second = _common_segments(a.segments(), b.segments())
    shared = totals(first * b.blocks + second, lengths, a.blocks * b.blocks)
    pairs = np.flatnonzero(shared)
    return shared[pairs], pairs // b.blocks, pairs % b.blocks


def _common_segments(first: Segments, second: Segments) -> tuple[Ints, Ints, Ints]:
    if len(second.owner) * _LOPSIDED < len(first.owner):
        return _overlay_few(first, second)
    if len(first.owner) * _LOPSIDED < len(second.owner):
        lengths, in_second, in_first = _overlay_few(second, first)
        return lengths, in_first, in_second
    bounds = merged(first.bounds, second.bounds)
    return (
        bounds[1:] - bounds[:-1],
        first.owner[containing(first.bounds, bounds[:-1])],
        second.owner[containing(second.bounds, bounds[:-1])],
    )


def _overlay_few(many: Segments, few: Segments) -> tuple[Ints, Ints, Ints]:
    """Overlay by inserting the few cut points among the many, which saves sorting them all."""
    bounds, owner = many
    at = np.searchsorted(bounds, few.bounds)
    if (new := bounds[at] != few.bounds).any():
        bounds = np.insert(bounds, at[new], few.bounds[new])
        owner = np.insert(owner, at[new], owner[at[new] - 1])
    counts = np.diff(np.searchsorted(bounds, few.bounds))
    return np.diff(bounds), owner, np.repeat(few.owner, counts)
