"""Moves on any subset of the factors, for a second look where class moves may miss the best plan.

That is where primes differ (digits of 2 and of 3 get in each other's way), where the tensor is too
small for spare digits, where Partial ops are mixed, and where links differ. From [(0,1,2) (1,1,2)]
toward [(1,1,2) (0,1,2)], class moves gather both factors or neither. These also gather either one.

They are still fewer than `EveryMove`'s: all the digits that do not overlap the target's are equally
good, so one spare stands for them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from planner.search.even.bounds import Goal
from planner.search.even.class_moves import Move, applied
from planner.search.even.digit_choice import DigitChooser
from planner.search.even.every_move import EveryMove
from planner.search.even.states import REPLICATED, State, mask_of


class SubsetMoves(EveryMove):
    """Every move toward one goal, up to the choice of spare digits."""

    def __init__(self, goal: Goal, *, links_differ: bool) -> None:
        super().__init__(goal.space, [{want} if want < 0 else set() for want in goal.target])
        self._goal, self._choose = goal, DigitChooser(goal)
        # Where links differ, keeping replicas a while can leave a nearer sender for a permute.
        self._slice_at_once = not links_differ
        self._wanted = goal.space.digits_in(goal.mask)
        self._choices_of: dict[tuple[int, int], list[int]] = {}

    def regular(self, state: State) -> Iterator[Move]:
        idle = [factor for factor, held in enumerate(state) if held == REPLICATED]
        if self._slice_at_once and (ready := self._choose.own(idle, mask_of(state))):
            yield Move("slice", applied(state, ready), tuple(ready))
        else:
            yield from super().regular(state)

    def _free(self, radix: int, busy: int) -> list[int]:
        """Return the digits worth trying: one spare, and those that overlap the target's."""
        found = self._choices_of.get((radix, busy))
        if found is None:
            spare = self._choose.free_digit(radix, busy | self._goal.mask)
            found = [spare, *self._in_the_way(radix, busy)] if spare else super()._free(radix, busy)
            self._choices_of[radix, busy] = found
        return found

    def _in_the_way(self, radix: int, busy: int) -> list[int]:
        """Return the free digits that start at a cut and overlap the target's."""
        space = self.space
        held = space.digits_in(busy)
        found = []
        for dim in sorted({digit.dim for digit in self._wanted}):
            ends = [digit.hi for digit in held if digit.dim == dim]
            starts = {1, *ends, math.lcm(*ends), *(d.lo for d in self._wanted if d.dim == dim)}
            for start in sorted(starts):
                if space.has_room(dim, start * radix):
                    clashes = space.clashes[digit := space.number(dim, start, start * radix)]
                    if clashes & self._goal.mask and not clashes & busy:
                        found.append(digit)
        return found
