"""Choose digits for factors: their own targets, ones that lead toward the target, or spares."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from placements.spans import prime_factors
from planner.search.even.bounds import Goal
from planner.search.even.states import REPLICATED, Digit, State, mask_of, nest

Choice = dict[int, int]  # a new entry for some factors of a state


class DigitChooser:
    """Finds digits that are free, which means that they nest with all of a `busy` mask."""

    def __init__(self, goal: Goal) -> None:
        self.goal, self.space = goal, goal.space
        self.cramped = False  # whether a spare digit was ever wanted and not found
        self._spares: dict[tuple[int, int], int] = {}
        self._wanted = sorted([w for w in goal.target if w > 0], key=self.space.digits.__getitem__)
        self._blocks = self._blocks_of(goal.target)

    def _blocks_of(self, state: Iterable[int]) -> list[int]:
        blocks = [1] * len(self.space.shape)
        for held in state:
            if held > 0:
                dim, lo, hi = self.space.digits[held]
                blocks[dim] *= hi // lo
        return blocks

    def own(self, factors: Iterable[int], busy: int) -> Choice:
        """Give factors their target digits, where those are free."""
        target, clashes = self.goal.target, self.space.clashes
        return {f: target[f] for f in factors if target[f] > 0 and not clashes[target[f]] & busy}

    def spare(self, factors: Iterable[int], busy: int, chosen: Choice | None = None) -> Choice:
        """Add to `chosen` digits that are in nobody's way, or failing that any free ones."""
        chosen = dict(chosen or {})
        busy |= mask_of(chosen.values())
        for factor in factors:
            if factor not in chosen:
                radix = self.space.radices[factor]
                digit = self.free_digit(radix, busy | self.goal.mask)
                if not digit:
                    self.cramped = True
                    digit = self.free_digit(radix, busy)
                if digit:
                    chosen[factor] = digit
                    busy |= 1 << digit
        return chosen

    def free_digit(self, radix: int, busy: int) -> int:
        """Return a free digit on the first dim that has one, as major as it can be, or 0."""
        found = self._spares.get((radix, busy))
        if found is None:
            found = self._spares[radix, busy] = self._find_free(radix, busy)
        return found

    def _find_free(self, radix: int, busy: int) -> int:
        space = self.space
        held = space.digits_in(busy)
        for dim, length in enumerate(space.shape):
            if length % radix:
                continue
            here = [(lo, hi) for other, lo, hi in held if other == dim]
            ends = [hi for _, hi in here]
            for start in sorted({1, *ends, math.lcm(*ends)}):
                stop = start * radix
                for lo, hi in here:
                    if lo % stop and start % hi:
                        break
                else:
                    if space.has_room(dim, stop):
                        return space.number(dim, start, stop)
        return 0

    def filling(self, factors: Sequence[int], state: State, chosen: Choice | None = None) -> Choice:
        """Add to `chosen` digits that make the blocks more like the target's, for a permute."""
        space = self.space
        chosen = dict(chosen or {})
        busy = mask_of(state) | mask_of(chosen.values())
        for factor in factors:
            if factor not in chosen:
                now = [chosen.get(other, held) for other, held in enumerate(state)]
                if digit := self._missing(space.radices[factor], busy, now):
                    chosen[factor] = digit
                    busy |= 1 << digit
        return chosen

    def _missing(self, radix: int, busy: int, state: list[int]) -> int:
        space = self.space
        blocks = self._blocks_of(state)
        short = [
            want // math.gcd(want, have) % radix == 0 for want, have in zip(self._blocks, blocks)
        ]
        for want in self._wanted:
            _, lo, hi = space.digits[want]
            if hi == lo * radix and not space.clashes[want] & busy:
                return want
        for dim in range(len(blocks)):
            if short[dim]:
                top = math.lcm(*[hi for other, _, hi in space.digits_in(busy) if other == dim])
                if space.has_room(dim, top * radix):
                    return space.number(dim, top, top * radix)
        return 0

    def surplus(self, state: State) -> list[int]:
        """Return the factors, most minor first, whose digits add nothing to the target's blocks."""
        space = self.space
        extra = [h // math.gcd(h, w) for h, w in zip(self._blocks_of(state), self._blocks)]
        held = [(space.digits[digit], f) for f, digit in enumerate(state) if digit > 0]
        found = []
        for (dim, lo, hi), factor in sorted(held, reverse=True):
            counted = extra[dim] % (hi // lo) == 0
            if counted:
                extra[dim] //= hi // lo
            if counted or not self.goal.is_blocked_by(state[factor]):
                found.append(factor)
        return found

    def permuted(self, state: State) -> State:
        """Return the state with the same blocks in which most factors have their targets."""
        space, target = self.space, self.goal.target
        runs = covered(space.digits_in(mask_of(state)))
        result: list[int | None] = [None] * len(state)
        for factor, want in enumerate(target):
            if want > 0 and _carve(runs, space.digits[want]):
                result[factor] = want
        slots = self._leftover_digits(runs)
        mixed = len({held for held in state if held < 0}) > 1
        for factor, held in enumerate(state):
            if held < 0 and mixed:  # moving them could change the order of the ops
                if result[factor] is not None:
                    return state
                result[factor] = held
            elif held <= 0:
                slots[space.radices[factor]].append(held)
        self._hand_out(slots, state, result)
        return tuple([REPLICATED if held is None else held for held in result])

    def _leftover_digits(self, runs: list[Digit]) -> dict[int, list[int]]:
        """Factor runs into digits, with the primes that the target has no use for most minor."""
        slots = defaultdict(list)
        for dim, lo, hi in runs:
            useful = math.gcd(hi // lo, self._blocks[dim] // math.gcd(self._blocks[dim], lo))
            for prime in prime_factors(useful) + prime_factors(hi // lo // useful):
                slots[prime].append(self.space.number(dim, lo, lo * prime))
                lo *= prime
        return slots

    def _hand_out(
        self, slots: dict[int, list[int]], state: State, result: list[int | None]
    ) -> None:
        """Give the other factors the remaining roles, so that the least is left to do."""
        target, radices = self.goal.target, self.space.radices
        preferences = [
            lambda f, role: role == target[f] < 0,
            lambda f, role: role == REPLICATED and target[f] > 0,
            lambda f, role: role < 0 < target[f],
            lambda f, role: role > 0 and target[f] > 0 and not self.goal.is_blocked_by(role),
            lambda f, role: role == REPLICATED == target[f],
            lambda f, role: role == state[f],
            lambda f, role: True,
        ]
        waiting = [factor for factor, held in enumerate(result) if held is None]
        for prefers in preferences:
            for factor in waiting:
                if result[factor] is None:
                    roles = slots[radices[factor]]
                    for role in roles:
                        if prefers(factor, role):  # type: ignore[no-untyped-call]
                            result[factor] = role
                            roles.remove(role)
                            break


def covered(digits: Iterable[Digit]) -> list[Digit]:
    """Join neighbouring digits. Two states have the same blocks if they cover the same runs."""
    runs: list[Digit] = []
    for digit in sorted(digits):
        if runs and runs[-1].dim == digit.dim and runs[-1].hi == digit.lo:
            runs[-1] = Digit(digit.dim, runs[-1].lo, digit.hi)
        else:
            runs.append(digit)
    return runs


def _carve(runs: list[Digit], digit: Digit) -> bool:
    """Take a digit out of the run that contains it, if one does."""
    for at, run in enumerate(runs):
        if not nest(run, digit) and digit.lo % run.lo == 0 and run.hi % digit.hi == 0:
            rest = (Digit(run.dim, run.lo, digit.lo), Digit(run.dim, digit.hi, run.hi))
            runs[at : at + 1] = [part for part in rest if part.lo < part.hi]
            return True
    return False
