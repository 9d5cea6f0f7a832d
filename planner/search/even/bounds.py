"""The target of one search, and how far any state must be from it."""

from __future__ import annotations

from collections.abc import Sequence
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
    def of(cls, space: Space, target: State) -> Goal:
        """Return the goal of reaching `target` by steps of any kind."""
        starts = frozenset([space.digits[want][:2] for want in target if want > 0])
        is_partial = min(target, default=0) < 0
        return cls(space, target, range(len(target)), mask_of(target), starts, is_partial)

    def seen_by(self, factors: tuple[int, ...]) -> Goal:
        """Return the goal of units that each hold all the ranks along the other factors."""
        target = tuple([want if f in factors else 0 for f, want in enumerate(self.target)])
        return Goal.of(self.space, target)._replace(factors=factors)

    def is_blocked_by(self, held: int) -> bool:
        """Tell whether a digit is in the way: it cannot be held beside all of the target's."""
        return bool(self.space.clashes[held] & self.mask)

    def gap(self, state: State) -> Gap:
        """Compare a state with the target."""
        space, target, factors, mask, starts, _, _, as_replicas = self
        radices, clashes = space.radices, space.clashes
        ranks = blocks = addends = spread = movers = sharing = 1
        blocked, exact = False, True
        for factor in factors:
            have, want, radix = state[factor], target[factor], radices[factor]
            if have == as_replicas:
                have = REPLICATED
            if want == as_replicas:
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
                elif space.digits[have][:2] in starts:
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
        gap = self.gap(state)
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
    gap = Goal.of(space, after).gap(before)
    kept = 0 if gap.blocked else gap.needed // gap.spread
    return gap.needed * gap.addends - kept, gap.blocked or gap.exact
