"""The target of one search, and how far any state must be from it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from planner.cost.floor import reduction_floor
from planner.search.even.states import REPLICATED, Space, State, mask_of


class Gap(NamedTuple):
    """How a state differs from the target, over some of the factors."""

    needed: int  # elements in a target shard
    ranks: int
    addends: int  # that are still to be combined
    spread: int  # a rank has 1 / spread of its target shard, unless it is blocked
    movers: int  # the part of the spread that comes from factors that must change their digit
    blocked: bool  # some rank has none of its target shard
    exact: bool  # every digit in the way either blocks or nests
    sharing: int  # ranks that may split the work, as the target is Partial over them


class Goal:
    """A target state, with lower bounds on the traffic to reach it."""

    def __init__(self, space: Space, target: State) -> None:
        self.space, self.target = space, target
        # A regular step cannot take a digit while any other overlaps it. Clearing the way costs
        # at least as much as a permute, just as if some rank had none of its target.
        self.regular_only = False
        self.mask = mask_of(target)
        self.is_partial = min(target, default=0) < 0
        self.factors = range(len(target))
        # Unless the source has an avg to pass on, an avg is made from replicas and costs as much.
        self.as_replicas = REPLICATED
        self._projections: dict[tuple[int, ...], Goal] = {}
        self._starts = {space.digits[want][:2] for want in target if want > 0}

    def seen_by(self, factors: tuple[int, ...]) -> Goal:
        """Return the goal of units that each hold all the ranks along the other factors."""
        if factors not in self._projections:
            target = [want if f in factors else 0 for f, want in enumerate(self.target)]
            self._projections[factors] = Goal(self.space, tuple(target))
        return self._projections[factors]

    def gap(self, state: State, factors: Iterable[int]) -> Gap:
        """Compare a state with the target, as if the mesh had only `factors`."""
        space, target, mask = self.space, self.target, self.mask
        radices, clashes = space.radices, space.clashes
        ranks = blocks = addends = spread = movers = sharing = 1
        blocked, exact = False, True
        for factor in factors:
            have, want, radix = state[factor], target[factor], radices[factor]
            if have == self.as_replicas:
                have = REPLICATED
            if want == self.as_replicas:
                want = REPLICATED
            elif want < 0:
                sharing *= radix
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
                elif space.digits[have][:2] in self._starts:
                    blocked = True
                else:
                    exact = False
        needed = space.elements // blocks
        return Gap(needed, ranks, addends, spread, movers, blocked, exact, sharing)

    def least_traffic(self, gap: Gap) -> int:
        """Return elements that some rank must receive, in any sequence of steps between states.

        Without addends, that is what it needs and lacks. With them, it also takes its equal part
        in the reduction, and keeps at most that part of the result without receiving it.
        """
        needed, ranks, addends, spread, movers, blocked, exact, sharing = gap
        blocked = blocked or (self.regular_only and not exact)
        if addends == 1:
            least = needed if blocked else needed - needed // spread
        else:
            parts = (addends - 1) * movers - (not blocked)
            least = needed - (-self.space.elements * parts // (ranks * movers))
        return -(-least // sharing)

    def least_steps(self, state: State, gap: Gap) -> int:
        """Return a bound on the collectives in a plan whose traffic is only `least_traffic`."""
        if self.is_partial:
            return 0
        grows = self.space.shard(state) < gap.needed
        return (gap.addends > 1) + (gap.movers > 1 or gap.blocked or not gap.exact) + grows

    def floor(self, state: State) -> int | None:
        """Return `cost.floor`'s bound in closed form, in elements, where there is one."""
        if self.is_partial:
            return 0
        gap = self.gap(state, self.factors)
        if not (gap.blocked or gap.exact):
            return None
        lacking = gap.needed * gap.addends - (0 if gap.blocked else gap.needed // gap.spread)
        if gap.addends == 1:
            return lacking
        replicas = gap.ranks * gap.needed // self.space.elements
        if replicas == 1 and gap.blocked and REPLICATED in state:
            return None  # the holders of one addend keep different amounts of it
        spread = reduction_floor(self.space.elements, gap.addends, replicas, gap.ranks)
        return max(gap.needed, spread, lacking if replicas == 1 else 0)


def exchange_traffic(space: Space, before: State, after: State) -> tuple[int, bool]:
    """Return the elements that an exchange moves, or a lower bound, and which of the two it is."""
    goal = Goal(space, after)
    gap = goal.gap(before, goal.factors)
    kept = 0 if gap.blocked else gap.needed // gap.spread
    return gap.needed * gap.addends - kept, gap.blocked or gap.exact


def product(radices: Sequence[int], factors: Iterable[int]) -> int:
    """Return the size of a group over `factors`."""
    return math.prod([radices[factor] for factor in factors])
