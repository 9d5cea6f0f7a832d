"""The target of one search, and lower bounds on the traffic from any state to it.

A bound compares each digit that a factor holds, and should not, with the target's digits. Toward
the target [(1,1,2) R]:

    [(0,1,2) R]    The digit nests with the target's. Each rank has half of its target shard.
    [R (1,1,2)]    The digit blocks: it starts where one of the target's does, on another factor.
                   The rank at x=0,y=1 holds the right half and wants the left, so it has nothing.

A digit may also overlap the target's and start elsewhere, as (0,2,4) overlaps (0,1,3). What a rank
has then depends on the rank, and the gap is not exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from planner.cost.floor import reduction_floor
from planner.search.even.states import REPLICATED, Space, State, mask_of


class Gap(NamedTuple):
    """How a state differs from the target, in the few numbers that the bounds need."""

    needed: int  # elements in a target shard
    ranks: int  # in a group over the factors that count, less those that end as Partial
    addends: int  # how many values must still be combined into each element
    spread: int  # a rank has 1 / spread of its target shard, unless it is blocked
    movers: int  # the part of the spread that comes from factors that must change their digit
    blocked: bool  # some rank has none of its target shard
    exact: bool  # each digit held either blocks, or nests with the target's; see above
    sharing: int  # ranks that may split the work, as the target is Partial over them
    kept: int  # the addends that lie on those ranks, and may stay apart


class Goal(NamedTuple):
    """A target state, with lower bounds on the traffic to reach it. Make one with `Goal.of`."""

    space: Space
    target: State
    factors: Sequence[int]  # the factors that count: all of them, except in `seen_by`
    mask: int  # the target's digits
    starts: frozenset[tuple[int, int]]  # the (dim, lo) of each of those digits
    is_partial: bool
    # Whether exchanges are ruled out. A regular step cannot take a digit while another overlaps
    # it, and clearing the way costs at least a permute, so the bound is then higher.
    regular_only: bool = False
    # A Partial op that the bounds treat as Replicate. Unless the source has an avg to pass on,
    # an avg in the target is made from replicas, and so costs as much as they do.
    as_replicas: int = REPLICATED

    @classmethod
    def of(
        cls,
        space: Space,
        target: State,
        *,
        factors: Sequence[int] | None = None,
        regular_only: bool = False,
        as_replicas: int = REPLICATED,
    ) -> Goal:
        """Return the goal of reaching `target`, by steps of any kind unless `regular_only`."""
        starts = frozenset([space.digits[want][:2] for want in target if want > 0])
        is_partial = bool(target) and min(target) < 0
        counted = range(len(target)) if factors is None else factors
        mask = mask_of(target)
        return cls(space, target, counted, mask, starts, is_partial, regular_only, as_replicas)

    def seen_by(self, factors: tuple[int, ...]) -> Goal:
        """Return the goal as whole nodes see it, if `factors` are those that cross nodes.

        A node holds whatever any of its ranks holds. If y stays inside a node, the target
        [(0,1,2) (1,1,2)] becomes [(0,1,2) R] over x alone. That bounds the bytes that enter a node.
        """
        target = tuple([want if f in factors else 0 for f, want in enumerate(self.target)])
        return Goal.of(self.space, target, factors=factors)

    def is_blocked_by(self, held: int) -> bool:
        """Tell whether a digit is in the way: it cannot be held beside all of the target's."""
        return self.space.clashes[held] & self.mask != 0

    def gap(self, state: State) -> Gap:
        """Compare a state with the target."""
        space, target, factors, mask, starts, _, _, as_replicas = self
        radices, clashes = space.radices, space.clashes
        ranks = blocks = addends = spread = movers = sharing = kept = 1
        blocked, exact = False, True
        for factor in factors:
            have, want, radix = state[factor], target[factor], radices[factor]
            if have == as_replicas:
                have = REPLICATED
            if want == as_replicas:
                want = REPLICATED
            elif want < 0:
                sharing *= radix
                kept *= radix if have < 0 else 1
                continue
            ranks *= radix
            if want:
                blocks *= radix
            if have < 0:
                addends *= radix
            elif have and have != want:
                if not clashes[have] & mask:
                    spread *= radix
                    if want:
                        movers *= radix
                elif space.digits[have][:2] in starts:
                    blocked = True
                else:
                    exact = False
        needed = space.elements // blocks
        return Gap(needed, ranks, addends, spread, movers, blocked, exact, sharing, kept)

    def least_traffic(self, gap: Gap, *, overlap_blocks: bool = False) -> int:
        """Return elements that some rank must receive, in any sequence of steps between states.

        Without addends, that is what it needs and lacks: from [(0,1,2) R] to [(1,1,2) R], 16 of
        its 32 elements. With addends, a rank also does an equal share of the reduction, and that
        share is all of the result that it can have without receiving it. From [(0,1,2) sum] to the
        same target, the bound is 40. With `overlap_blocks`, a gap that is not exact counts as
        blocked, which gives a closer estimate and no bound.
        """
        needed, ranks, addends, spread, movers, blocked, exact, sharing, kept = gap
        blocked = blocked or ((self.regular_only or overlap_blocks) and not exact)
        if addends == 1:
            least = needed if blocked else needed - needed // spread
        else:
            parts = (addends - 1) * movers - (not blocked)
            least = needed - (-self.space.elements * parts // (ranks * movers))
        if sharing > 1 and addends * kept > sharing:
            # The target has room for `sharing` addends. Each one more takes a message to merge,
            # and each further replica takes one. If every rank starts with an addend of its own,
            # replicas are had soonest by merging them all.
            elements, replicas = self.space.elements, ranks * needed // self.space.elements
            left = 1 if replicas > 1 and addends * kept == ranks * sharing else sharing
            least = max(least, elements * (addends * kept - left + replicas - 1) // ranks)
        return -(-least // sharing)

    def least_steps(self, state: State, gap: Gap) -> int:
        """Return a bound on the collectives in a plan whose traffic is only `least_traffic`.

        It takes one to reduce, one to change digits, and one to make the shard larger.
        """
        if self.is_partial:
            return 0
        grows = self.space.shard(state) < gap.needed
        return (gap.addends > 1) + (gap.movers > 1 or gap.blocked or not gap.exact) + grows

    def floor(self, state: State) -> int | None:
        """Return the floor of `planner.cost.floor` in elements, or None if it has no closed form.

        The floor holds for any plan at all. `least_traffic` holds only for steps between states, so
        it can be higher.
        """
        if self.is_partial:
            return 0
        gap = self.gap(state)
        if not (gap.blocked or gap.exact):
            return None
        lacking = gap.needed * gap.addends - (0 if gap.blocked else gap.needed // gap.spread)
        if gap.addends == 1:
            return lacking
        elements = self.space.elements
        replicas = gap.ranks * gap.needed // elements
        if replicas == 1 and gap.blocked and REPLICATED in state:
            return None  # the holders of one addend keep different amounts of it
        if not self.space.lined_up(state, self.mask):
            return None
        away = elements - elements // self._one_at_home_in(state)
        spread = reduction_floor(elements, gap.addends, replicas, gap.ranks, away)
        return max(gap.needed, spread, lacking if replicas == 1 else 0)

    def _one_at_home_in(self, state: State) -> int:
        """Return n, where 1 element in n has an addend on a rank that wants its result.

        A factor that holds one digit and wants another is at home where the two are equal. In a
        cycle of such factors, the last equation follows from the others.
        """
        wants = {have: want for have, want in zip(state, self.target) if have > 0 and want > 0}
        odds = 1
        while wants:
            start, digit = wants.popitem()
            _, lo, hi = self.space.digits[start]
            while digit != start:
                odds *= hi // lo
                if digit not in wants:
                    break
                digit = wants.pop(digit)
        return odds


def exchange_traffic(space: Space, before: State, after: State) -> tuple[int, bool]:
    """Return the elements that an exchange moves, and True; or a lower bound, and False."""
    gap = Goal.of(space, after).gap(before)
    kept = 0 if gap.blocked else gap.needed // gap.spread
    return gap.needed * gap.addends - kept, gap.blocked or gap.exact
