"""The loads of a step between two states, in closed form from the digits of the rank ids.

This needs a mesh that lines up with the network: each factor has a level, and a unit such as a node
is all the ranks that agree on the factors of higher levels. On x=2,y=2 with two ranks in a node, x
has level 1 and y has level 0. On any other mesh the same formulas give estimates.

A digit that one factor holds before a step, and another after it, is a handover. A rank finds its
data in its own unit only if, for each handover from a factor outside the unit, its coordinates on
the two factors are equal. The tests compare every formula here with a count of the messages.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from planner.cost.algorithms import Crossing, Loads, Spread
from planner.search.even.states import REPLICATED, Space, State, mask_of, most_met

Handovers = dict[int, int]  # from the factor that holds a digit to the one that takes it


class DigitLoads:
    """The loads of steps in one space, in elements, given the level of each factor."""

    def __init__(self, space: Space, levels: Sequence[int], units: Sequence[int]) -> None:
        """`units` has the ranks in a unit, for each tier whose units the mesh leaves."""
        self._space, self._levels, self._depth = space, levels, len(units)
        self._units = units
        self._unit_sizes = self._inside(range(len(levels)))

    def _inside(self, factors: Iterable[int]) -> list[int]:
        """Return, for each level, the size of a group over those of `factors` up to that level."""
        sizes = [1] * (self._depth + 1)
        for factor in factors:
            for level in range(self._levels[factor], len(sizes)):
                sizes[level] *= self._space.radices[factor]
        return sizes

    def collective(self, factors: Sequence[int]) -> tuple[Loads, Spread]:
        """Return how many of a collective's equal messages load each level, and how it lies."""
        *inside, members = sizes = self._inside(factors)
        crossings = []
        for tier, (near, ranks) in enumerate(zip(inside, self._units)):
            spanned = members // near
            if ranks > self._unit_sizes[tier]:
                near, spanned = self._in_runs(factors, tier) or (near, spanned)
            crossings.append(Crossing(ranks // near if near < members else 0, near, spanned))
        together = crossings[0].near if crossings else sizes[0]
        each = [together - 1, *[members - crossing.near for crossing in crossings]]
        links = [load * ranks for load, ranks in zip(each, [1, *self._units])]
        return Loads(links, each), Spread(members, together, tuple(crossings))

    def _in_runs(self, factors: Sequence[int], tier: int) -> tuple[int, int] | None:
        """Return the fewest members that a group has in a real unit, and the units that it spans.

        That is for a group over the last factors of a mesh that does not line up, which lies in
        runs of neighbouring ranks. A run of 12 has at least 4 ranks in a node of 8, and spans 2.
        """
        space, ranks = self._space, self._units[tier]
        gaps = [f for f, level in enumerate(self._levels) if level > tier and f not in factors]
        last = range(max(gaps, default=-1) + 1, len(self._levels))
        if (run := space.group_size(last)) <= self._unit_sizes[tier]:
            return None
        groups = space.group_size(f for f in last if f not in factors)  # that share one run
        least = math.gcd(run, ranks) if gaps else run % ranks or ranks
        runs = space.group_size(factors) * groups // run
        return max(1, least // groups), runs * (1 - (least - run) // ranks)

    def _matching(self, pairs: Iterable[tuple[int, int]], level: int) -> int:
        """Return the fewest ranks in a unit that have equal coordinates on each pair of factors.

        The first of each pair is outside the unit. If the second is too, some unit has none.
        """
        count = self._unit_sizes[level - 1]
        for _, other in pairs:
            if self._levels[other] >= level:
                return 0
            count //= self._space.radices[other]
        return count

    def _at_most(self, before: State, after: State, elements: int) -> Loads:
        """Return the loads if each rank takes so many elements from as far away as any may be."""
        changed = zip(self._levels, before, after)
        reach = max([level for level, was, now in changed if REPLICATED != was != now], default=0)
        links = [elements * ranks for ranks in (1, *self._unit_sizes[:reach])]
        return Loads(links, [elements] * len(links))

    def permute(self, before: State, after: State) -> tuple[Loads, Loads]:
        """Return a least and a most for a permute's loads.

        Which replica sends depends on the order of the rank ids, so a link's load may lie between.
        A permute that cuts a dim in another order has no closed form, and gets an estimate.
        """
        shard = self._space.shard(before)
        levels, radices = self._levels, self._space.radices
        takers = {held: factor for factor, held in enumerate(after) if held > 0}
        pairs = [(factor, takers.get(held, -1)) for factor, held in enumerate(before) if held > 0]
        pairs += zip(*([f for f, held in enumerate(side) if held < 0] for side in (before, after)))
        if any(taker < 0 or radices[giver] != radices[taker] for giver, taker in pairs):
            return (self._at_most(before, after, shard),) * 2
        pairs = [pair for pair in pairs if pair[0] != pair[1]]
        reach = max([levels[giver] for giver, _ in pairs], default=-1)
        if reach < 0 or any(levels[taker] > reach for _, taker in pairs):
            return Loads([0], [0]), self._at_most(before, after, shard)
        least, most = [0 if reach else shard], [shard]
        for level, ranks in zip(range(1, reach + 1), self._unit_sizes):
            served = self._matching([pair for pair in pairs if levels[pair[0]] >= level], level)
            least.append((ranks - served) * shard)
            most.append(ranks * shard)
        return Loads(least, [least[0], *[shard] * reach]), Loads(most, [shard] * (reach + 1))

    def exchange(self, before: State, after: State) -> tuple[Loads, int, bool]:
        """Return an exchange's loads and peers, and whether the loads are exact or only a bound.

        A piece is what one old shard and one new shard share, if they meet at all. With x across
        two nodes and y inside them, an exchange from [(0,1,2) R] to [(1,1,2) R] has pieces of 16.
        Each rank lacks one, which is in the other node, so the loads are 32 on a node's link and
        16 for each rank.
        """
        if not self._space.lined_up(before, mask_of(after)):
            return *self._estimated_exchange(before, after), True
        levels, radices, top = self._levels, self._space.radices, self._depth + 1
        takers = {held: factor for factor, held in enumerate(after) if held > 0}
        # By level: the factors along which a new shard's pieces lie, and those along which an old
        # shard's pieces go. Then the factors along which the source is replicated.
        sources, receivers, holders = [1] * top, [1] * top, [1] * top
        handovers: Handovers = {}
        piece = self._space.elements
        for factor, held in enumerate(before):
            if held > 0:
                piece //= radices[factor]
                if (taker := takers.pop(held, None)) is None:
                    sources[levels[factor]] *= radices[factor]
                elif taker != factor:
                    handovers[factor] = taker
            elif held == REPLICATED:
                holders[levels[factor]] *= radices[factor]
            elif after[factor] >= 0:
                sources[levels[factor]] *= radices[factor]
            if after[factor] == REPLICATED:
                receivers[levels[factor]] *= radices[factor]
        for factor in takers.values():
            piece //= radices[factor]
            receivers[levels[factor]] *= radices[factor]
        peers, replicas = math.prod(sources), math.prod(holders)
        inside = self._within_node(before, handovers, piece, sources[0], receivers[0], holders[0])
        links, each = [inside], [inside]
        for level, ranks in zip(range(1, top), self._unit_sizes):
            taking = [pair for pair in handovers.items() if levels[pair[0]] >= level]
            giving, sharing = [], math.prod(holders[:level])
            for giver, taker in handovers.items():
                if levels[taker] >= level:
                    if before[taker] == REPLICATED:  # one holder along it has receivers nearby
                        sharing *= radices[taker]
                    else:
                        giving.append((taker, giver))
            found = piece * math.prod(sources[:level])
            served = -(-piece * math.prod(receivers[:level]) // sharing)
            on_link = by_rank = 0
            for pairs, near in ((taking, found), (giving, served)):
                on_link = max(on_link, ranks * piece * peers - near * self._matching(pairs, level))
                by_rank = max(by_rank, piece * peers - (0 if pairs else near))
            links.append(on_link)
            each.append(by_rank)
        # Replicas round their shares, and those in several racks do not share each tier alike.
        return Loads(links, each), peers, piece % replicas == 0 and math.prod(holders[2:]) == 1

    def _estimated_exchange(self, before: State, after: State) -> tuple[Loads, int]:
        """Return loads and peers where digits overlap, as halves and thirds of one dim do."""
        space = self._space
        old, new = ([space.digits[held] for held in side if held > 0] for side in (before, after))
        holders, receivers = (
            space.group_size(f for f, held in enumerate(side) if held == REPLICATED)
            for side in (before, after)
        )
        addends = space.group_size(f for f, held in enumerate(before) if held < 0 <= after[f])
        peers = max(most_met(old, new) * addends, most_met(new, old) * receivers // holders)
        return self._at_most(before, after, space.shard(after) * addends), peers

    def _within_node(
        self,
        before: State,
        handovers: Handovers,
        piece: int,
        sources: int,
        receivers: int,
        holders: int,
    ) -> int:
        """Return the most that a rank receives or sends inside its node in an exchange.

        A rank that is served by its node also keeps a piece, unless some handover lets it differ
        from the rank that holds that piece. One that closes a cycle through the node does not.
        """
        levels, radices = self._levels, self._space.radices
        kept = given = piece
        for giver, taker in handovers.items():
            if levels[giver] and levels[taker]:
                continue
            start = factor = taker if levels[giver] else giver
            while (factor := handovers.get(factor, -1)) >= 0 and levels[factor]:
                pass
            closed = factor == start
            if not (levels[giver] or closed):
                kept = 0
            if not levels[taker]:
                if before[taker] == REPLICATED:
                    given = -(-given // radices[taker])
                elif not (closed and levels[giver]):
                    given = 0
        return max(piece * sources - kept, piece * receivers // holders - given)
