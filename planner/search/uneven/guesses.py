"""Guess what one step costs between any two of some layouts, for all the pairs at once.

Pricing a step exactly takes arrays over all the ranks, which is too slow for thousands of pairs.
A guess needs only what each factor of the mesh does in the two layouts, and their cut points. It
decides which steps get priced, and is never shown to a user.

Arrays here are indexed by [factor, layout before, layout after], or by the last two alone. They
hold floats, but add none up, so every machine makes the same guesses.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from placements import Layout
from placements.holdings import addend_total, overlap_table
from placements.mesh import Ints
from placements.spans import Span, edges_of, group_size, prime_factors
from placements.split import FEW_CELLS, Cut, DimSplit, changes
from planner.cost.estimate import protocols
from planner.cost.topology import Topology
from planner.search.even.states import OP_CODES, REPLICATED, Digit, factors_at, most_met
from planner.search.request import Request
from planner.search.uneven.stand_in import has_cut_points
from planner.steps.dim_by_dim import replica_spans
from planner.steps.seating import seating_of

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
SOURCE, TARGET = 0, 1  # their places among the layouts
_SAMPLES = 32  # so many cells of a dim stand for all of them


@lru_cache(maxsize=4096)
def _met_for_each_cell(old: tuple[Cut, ...], new: tuple[Cut, ...]) -> float:
    """Return the blocks that a new block meets on an even dim, over the cells that a cell meets."""
    digits: tuple[list[Digit], ...] = [], []
    for cuts, found in zip((old, new), digits):
        above = 1
        for prime, factor in [(p, cut.factor) for cut in cuts for p in prime_factors(cut.size)]:
            found.append(Digit(0, above * factor, above * factor * prime))
            above *= prime
    cells = [[Digit(0, 1, DimSplit(0, cuts).cells)] for cuts in (old, new)]
    return most_met(*digits) / most_met(*cells)


def _sampled(dim: DimSplit) -> tuple[Ints, Ints, Ints]:
    """Return a dim's cut points, and where some of its cells start and stop."""
    bounds = dim.cell_bounds() if dim.cells <= 2**16 else None
    points = np.array([0, dim.length]) if bounds is None else bounds[changes(bounds)]
    sample = np.arange(_SAMPLES) * (len(points) - 2) // (_SAMPLES - 1)
    return points, points[sample], points[sample + 1]


_kept_samples = lru_cache(maxsize=256)(_sampled)


def _blocks_met(dims: Sequence[DimSplit]) -> Floats:
    """Return about the most old blocks of one dim that a new block meets.

    That takes the real cut points. Ten rows cut 5/5 and cut 6/4 have the same digit, but the 6 rows
    meet both of the old blocks.
    """
    numbers: dict[DimSplit, int] = {}
    row_of = {d: numbers.setdefault(d.on_any_axes, len(numbers)) for d in dict.fromkeys(dims)}
    if len(numbers) == 1 and dims[0].is_contiguous:
        return np.ones((1, 1))
    rows = np.array([row_of[dim] for dim in dims])
    # An end with no cut points has no stand-in either, so there is time to count exactly.
    is_small = all(2 * dim.cells <= FEW_CELLS for dim in numbers)
    if is_small and not all(map(has_cut_points, dims[:2])):
        counts = [[overlap_table(old, new).most_met[1] for new in numbers] for old in numbers]
        exact: Floats = np.array(counts, float)[rows][:, rows]
        return exact
    samples = [(_kept_samples if dim.cells <= FEW_CELLS else _sampled)(dim) for dim in numbers]
    points, starts, stops = zip(*samples)
    first, last = np.array(starts), np.array(stops)
    inside = [own.searchsorted(last) - own.searchsorted(first, "right") for own in points]
    table = np.max(inside, axis=2) + 1.0
    # With a split factor, a block is several cells.
    cuts, strided = [dim.cuts for dim in numbers], [not dim.is_contiguous for dim in numbers]
    if pairs := np.argwhere(some := np.logical_or.outer(strided, strided)).tolist():
        table[some] *= [_met_for_each_cell(cuts[old], cuts[new]) for old, new in pairs]
        table = np.minimum(table, [[dim.blocks] for dim in numbers])
    met: Floats = np.ceil(table - 1e-6)[rows][:, rows]
    return met


def _roles(layout: Layout, tiers: tuple[int, ...], digits: dict[Span, int]) -> dict[Span, int]:
    """Return the role of each factor that has one, as in a state. Digits are numbered in `digits`.

    Digits that start at one place count as one, as either is in the other's way.
    """
    edges, starts, found = edges_of(layout.mesh), {}, {}
    for index, dim in enumerate(layout.dim_splits):
        above = 1
        for axis, size, factor, _ in dim.cuts:
            starts[axis], above = (index, above * factor), above * size
    axis = 0
    for lo, hi in factors_at(frozenset(edges), layout.mesh.rank_ids, tiers) or ():
        while edges[axis + 1] < hi:
            axis += 1
        if axis in starts:
            index, start = starts[axis]
            found[lo, hi] = digits.setdefault((index, start * lo // edges[axis]), len(digits) + 1)
        elif axis in layout.partial_status:
            found[lo, hi] = OP_CODES[layout.partial_status[axis]]
    return found


class Guesses:
    """What a step between any two of some layouts would have to do, and so about what it costs."""

    def __init__(self, layouts: Sequence[Layout], request: Request) -> None:
        self._request, self._itemsize = request, layouts[0].dtype.itemsize
        digits: dict[Span, int] = {}
        each = [(end.mesh.rank_ids, _roles(end, request.tiers, digits)) for end in layouts]
        self._ranks = [ranks for ranks, _ in each]
        self._factors = list(dict.fromkeys([(ranks, span) for ranks, own in each for span in own]))
        table = {factor: [REPLICATED] * len(layouts) for factor in self._factors}
        for column, (ranks, own) in enumerate(each):
            for span, role in own.items():
                table[ranks, span][column] = role
        roles = np.array(list(table.values()), np.int16).reshape(-1, len(layouts))
        self._old, self._new = old, new = roles[:, :, None], roles[:, None, :]
        # A factor that gives up a digit or its addends must send. One that turns Partial need not.
        self._sends = (old != REPLICATED) & (old != new) & (new >= 0)
        holds = np.zeros((len(digits) + 1, len(layouts)), bool)
        holds[np.maximum(roles, 0), np.arange(len(layouts))] = roles > 0
        self._hands_over = self._sends & holds[np.maximum(roles, 0)]  # its digit, to another factor

        self._size = size = np.array([layout.largest_size for layout in layouts], float)
        self._addends = addends = np.array([addend_total(layout) for layout in layouts], float)
        replicas = np.array([group_size(replica_spans(layout)) for layout in layouts])
        self._reduced = reduced = np.maximum(addends[:, None] / addends, 1)
        self._met = met = np.ones_like(reduced)
        for dims in zip(*[layout.dim_splits for layout in layouts]):
            met *= _blocks_met(dims)
        # A rank receives each addend of its new shard, and sends its old one to each that wants it.
        copies = replicas / replicas[:, None]
        receivers = met.T * copies
        self._peers = np.maximum(met * reduced, np.ceil(np.maximum(receivers, 1 / receivers)))
        self._whole = np.maximum(size * reduced, size[:, None] * copies)

    def costs(self) -> Floats:
        """Return the guesses, which are infinite where no one step seems to fit.

        Only the target's Partials may be made, so that no route sends zeros in place of data.
        """
        old, new, topology = self._old, self._new, self._request.topology
        fills, slices = (((old != new) & side).any(axis=0) for side in (new < 0, new > 0))
        foreign = (old != new) & (new < 0) & (new != new[:, :, TARGET, None])
        is_local = np.where(fills, ~slices & ~foreign.any(axis=0), self._met == 1)
        kinds = self._collectives()
        kinds["exchange"] = ~fills & ~kinds["permute"] & self._request.exchange
        costs = np.full_like(self._met, np.inf)
        if topology:
            self._lower_to_times(costs, kinds, topology)
        else:
            for kind, fits in kinds.items():
                costs[fits] = np.minimum(costs, self._bytes(kind, self._sends))[fits]
        return np.where(is_local & ~self._sends.any(axis=0), 0.0, costs)

    def _collectives(self) -> dict[str, Bools]:
        """Return, for each regular kind of step that sends, the pairs that it fits."""
        old, new, size, addends = self._old, self._new, self._size, self._addends
        within, around = self._met == 1, self._met.T == 1  # a new block, and an old one
        mesh = np.array([self._ranks.index(ranks) for ranks in self._ranks])
        is_like = (within & around) | (mesh[:, None] != mesh)

        def only(change: Bools) -> Bools:
            found: Bools = (change | (old == new)).all(axis=0) & self._sends.any(axis=0)
            return found

        return {
            "all_reduce": only((old < 0) & (new == REPLICATED)) & within & around,
            "reduce_scatter": only((old < 0) & (new > 0)) & within,
            "all_gather": only((old > 0) & (new == REPLICATED)) & around,
            "all_to_all": only((old > 0) & (new > 0) & ~self._hands_over),
            "permute": (size[:, None] == size) & (addends[:, None] == addends) & is_like,
        }

    def _members(self, factors: Bools) -> Floats:
        """Return the size of a group over some factors."""
        radices = np.array([hi // lo for _, (lo, hi) in self._factors], np.int64)
        found: Ints = np.where(factors, radices[:, None, None], 1).prod(axis=0)
        return found.astype(float)

    def _bytes(self, kind: str, factors: Bools) -> Floats:
        """Return what the busiest rank trades with those that differ from it on some factors."""
        elements: Floats = self._whole
        if kind != "permute":
            # If only cut points move, then little data does.
            part = np.maximum(1 - 1 / self._members(factors), 1 / 32)
            if kind == "all_reduce":
                elements = 2 * np.ceil(self._size / self._reduced) * self._reduced * part
            else:
                keeps_none = (factors & self._hands_over).any(axis=0)
                elements = np.where(keeps_none, 1, part) * self._whole
        return elements * self._itemsize

    def _levels(self, units: tuple[int, ...], node: int) -> NDArray[np.int8]:
        """Return the outermost level of links that each factor sends over, for each old layout."""
        levels = np.zeros(self._old.shape, np.int8)
        for row, (ranks, span) in enumerate(self._factors):
            levels[row] = seating_of(ranks, units).levels((span,))[0]
            # On x=4,y=6, groups along y straddle nodes of 8. But if x is replicated, then each
            # node has all 6 shards.
            if span[0] * node >= len(ranks):
                above = [hi <= span[0] and hi * node >= len(ranks) for _, (_, hi) in self._factors]
                levels[row] *= (self._old[above] != REPLICATED).any(axis=0)
        return levels

    def _ranks_on_a_link(self, units: tuple[int, ...], level: int) -> Floats:
        """Return about how many of a step's ranks share one link of a level."""
        unit = (1, *units)[level]
        mean = {own: len(own) / seating_of(own, units).unit_count(unit) for own in set(self._ranks)}
        # Of ranks that are out of order, some are neighbours by chance, and need no link.
        each = [mean[own] if isinstance(own, range) else mean[own] / 2 + 0.5 for own in self._ranks]
        return np.minimum.outer(each, each)

    def _lower_to_times(self, costs: Floats, kinds: dict[str, Bools], topology: Topology) -> None:
        """Lower each cost to the time of the quickest kind that fits, on its outermost link."""
        node = topology.units[0] if topology.units else 1
        levels, sends = self._levels(topology.units, node), self._sends
        reach, members = (sends * levels).max(axis=0, initial=0), self._members(sends)
        # A ring or a tree leaves a node by the cards of all the members that it has there.
        near = np.array([hi * node > len(ranks) for ranks, (_, hi) in self._factors], bool)
        cards = np.minimum(self._members(sends & near[:, None, None]), node)
        peers = {"permute": np.ones_like(members), "exchange": self._peers}
        for level in range(reach.max() + 1):
            crowd = self._ranks_on_a_link(topology.units, level)
            usual = self._bytes("exchange", leaving := sends & (levels >= level))
            for kind, fits in kinds.items():
                at = fits & (reach == level)
                nbytes = self._bytes(kind, leaving) if kind in ("permute", "all_reduce") else usual
                for rate in protocols(topology, kind)[level]:
                    latency, per_peer, per_byte, per_rank_byte = map(float, rate[:4])
                    hops = peers.get(kind, members - 1)[at]
                    sharing = 1.0 if rate.algorithm == "direct" else cards[at]
                    if rate.algorithm == "tree":  # the bit length of the nodes less one
                        hops = np.frexp(np.ceil(members[at] / sharing) - 1)[1]
                    moving = nbytes[at] * np.maximum(per_byte * crowd[at], per_rank_byte) / sharing
                    time = latency + per_peer * np.maximum(hops - 1, 0) + moving
                    costs[at] = np.minimum(costs[at], time)
