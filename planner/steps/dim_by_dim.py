"""Each rank's totals in a step between two layouts on the same ranks, worked out dim by dim.

What two shards share is the product of what they share on each dim. One dim's figure depends only
on that dim's cuts, so it is kept, and the next step that has the same cuts reuses it. Only pairs of
ranks inside one unit are looked at: what comes from outside is all the rest.

The results equal those of `Direct.loads`, which counts rank by rank and is the tests' oracle.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from placements import Layout
from placements.holdings import addend_total, index_in_grid, overlap_table
from placements.kept import kept
from placements.mesh import Ints
from placements.regions import Shape
from placements.spans import Span, axis_spans, group_size
from placements.split import DimSplit, totals
from planner.steps.inference import Action
from planner.steps.routing import Load, shares
from planner.steps.seating import Seating, seating_of

_MOST_PAIRS = 2**21  # of ranks in one unit. Past this, the count rank by rank needs less memory
SELF = -1  # in place of a tier's index: each rank is paired with itself alone


@lru_cache(maxsize=256)
def replica_spans(layout: Layout) -> tuple[Span, ...]:
    """Return the axes along which ranks hold the same array."""
    used = {cut.axis for dim in layout.dim_splits for cut in dim.cuts}
    used.update(layout.partial_status)
    mesh = layout.mesh
    return axis_spans(mesh, [a for a, size in enumerate(mesh.shape) if size > 1 and a not in used])


def _index(seating: Seating, shape: Shape, axes: Shape) -> Ints:
    return index_in_grid(shape, axes)


def _blocks(seating: Seating, shape: Shape, dim: DimSplit) -> Ints:
    return seating.remembered(_index, shape, tuple([cut.axis for cut in dim.cuts]))


def _lengths(seating: Seating, shape: Shape, dim: DimSplit) -> Ints:
    return dim.lengths()[_blocks(seating, shape, dim)]


def _sizes(seating: Seating, layout: Layout) -> Ints:
    shape, uneven = layout.mesh.shape, [dim for dim in layout.dim_splits if not dim.is_even]
    if not uneven:
        return np.full(seating.size, layout.largest_size, np.int64)
    sizes = seating.remembered(_lengths, shape, uneven[0])
    for dim in uneven[1:]:
        sizes = sizes * seating.remembered(_lengths, shape, dim)
    return sizes * (layout.largest_size // math.prod([dim.largest for dim in uneven]))


def _shared(
    seating: Seating, tier: int, old_shape: Shape, old: DimSplit, new_shape: Shape, new: DimSplit
) -> Ints:
    """Return the length that old and new blocks share, by [unit, old seat, new seat]."""
    if tier == SELF and not (old.cuts and new.cuts):
        return seating.remembered(_lengths, *((old_shape, old) if old.cuts else (new_shape, new)))
    rows, columns = _blocks(seating, old_shape, old), _blocks(seating, new_shape, new)
    if tier != SELF:
        members = seating.units[tier].members
        rows, columns = rows[members][:, :, None], columns[members][:, None, :]
    if not (old.cuts and new.cuts):
        return old.lengths()[rows] if old.cuts else new.lengths()[columns]
    return overlap_table(old, new)(rows, columns)


def _may_trade(seating: Seating, tier: int, spans: tuple[Span, ...]) -> np.ndarray:
    """Tell, by [unit, seat, seat], which ranks differ only along `spans`."""
    units = seating.units[tier]
    group = seating.positions(spans)[0][units.members]
    same: np.ndarray = group[:, :, None] == group[:, None, :]
    if units.taken is not None:
        same &= units.taken[:, :, None] & units.taken[:, None, :]
    return same


class Comparison:
    """Two layouts of a tensor on the same ranks. Get one from `Comparison.of`."""

    def __init__(self, before: Layout, after: Layout, seating: Seating) -> None:
        self.before, self.after, self.seating = before, after, seating
        self._shared: dict[int, Ints] = {}

    @staticmethod
    @lru_cache(maxsize=2)  # a pair's floor, and then its steps, are asked for in turn
    def of(before: Layout, after: Layout, tiers: tuple[int, ...]) -> Comparison | None:
        """Return the comparison, or None for two sets of ranks or figures that are too large."""
        ranks = before.mesh.rank_ids
        if ranks != after.mesh.rank_ids or not before.nbytes:
            return None
        seating = seating_of(ranks, tiers)
        # At most, each rank of a unit trades a whole shard with every rank. That must fit an int64.
        most = max(before.largest_size, after.largest_size) * len(ranks) * seating.most_seats
        if most >= 2**62 or seating.most_pairs > _MOST_PAIRS:
            return None
        return Comparison(before, after, seating)

    @kept
    def old_size(self) -> Ints:
        """The elements in each position's shard before the step."""
        return self.seating.remembered(_sizes, self.before)

    @kept
    def new_size(self) -> Ints:
        """The same after it."""
        return self.seating.remembered(_sizes, self.after)

    def most_lacked(self) -> int:
        """Return the most of its new shard that any rank does not have yet, addends aside."""
        return int((self.new_size - self.shared()).max())

    def largest_moved(self) -> int:
        """Return the largest shard that a permute must bring to a rank."""
        moves = self.shared() != self.new_size
        if self.before.partial_axes:
            old, new = (
                self.seating.remembered(_index, end.mesh.shape, tuple(end.partial_status))
                for end in (self.before, self.after)
            )
            moves |= old != new
        return int((self.new_size * moves).max())

    def shared(self, tier: int = SELF) -> Ints:
        """Return the elements that old and new shards share, for the pairs of ranks in a unit."""
        if (found := self._shared.get(tier)) is None:
            before, after, whole = self.before, self.after, 1
            for old, new in zip(before.dim_splits, after.dim_splits):
                if old.cuts or new.cuts:
                    key = tier, before.mesh.shape, old, after.mesh.shape, new
                    lengths = self.seating.remembered(_shared, *key)
                    found = lengths if found is None else found * lengths
                else:
                    whole *= old.length
            if found is None:
                found = np.ones(self.seating.size if tier == SELF else (1, 1, 1), np.int64)
            found = self._shared[tier] = found * whole if whole > 1 else found
        return found

    def _met_within(
        self, tier: int, family: tuple[Span, ...], replicas: tuple[Span, ...]
    ) -> tuple[Ints, Ints]:
        """Return how much of each old shard its unit wants, and of each new one its unit holds."""
        seating = self.seating
        units = seating.units[tier]
        shared = self.shared(tier) * seating.remembered(_may_trade, tier, family)
        wanted = np.einsum("uij->ui", shared)
        if replicas:  # an array counts once, however many of the unit's ranks hold it
            first = seating.cells(replicas, seating.tiers[tier]).index == 0
            shared = shared * first[units.members][:, :, None]
        return wanted.ravel()[units.seat], np.einsum("uij->uj", shared).ravel()[units.seat]

    def loads(self, action: Action, *, exchange: bool) -> list[Load]:
        """Return `Direct.loads` up to the outermost level that the ranks can use."""
        seating, before, after = self.seating, self.before, self.after
        replicas: tuple[Span, ...] = ()
        if exchange:
            free = [a for a in range(after.mesh.ndim) if a not in after.partial_status]
            family, replicas = axis_spans(after.mesh, free), replica_spans(before)
            copies = group_size(replica_spans(after))
        else:
            family = action.over
            copies = group_size(replica_spans(after)) // group_size(replica_spans(before))
        served = have = self.shared()
        loads, inner = [], None
        for tier, unit in enumerate((*seating.crossed, None)):
            if unit is None:
                wanted = self.old_size * copies
                found = self.new_size * (group_size(action.over) if action.op else 1)
            else:
                wanted, found = self._met_within(tier, family, replicas)
            if replicas:  # the holders in a unit share what smaller units have not served
                holders = seating.cells(replicas, unit)
                once = served if inner is None else served * (inner.index == 0)
                line = wanted - totals(holders.group, once, len(holders.keys))[holders.group]
                sent, inner = shares(line, holders.counts[holders.group], holders.index), holders
            else:
                sent = wanted - served
            loads.append(Load(sent, found - have))
            served, have = wanted, found
        return loads

    def missing(self, tier: int) -> Ints:
        """Return how much of each new shard, over all its addends, no rank of its unit holds."""
        before = self.before
        _, found = self._met_within(tier, ((1, before.mesh.size),), replica_spans(before))
        return self.new_size * addend_total(before) - found
