"""Choose digits for factors: their own targets, ones that lead toward the target, or spares.

A spare is a digit that a factor holds only for a while, to keep the shards small. A run is some
neighbouring digits joined into one, as (0,1,2) and (0,2,4) join into (0,1,4).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from placements.kept import kept
from placements.spans import prime_factors
from planner.search.even.bounds import Goal
from planner.search.even.states import REPLICATED, Digit, State, has_mixed_ops, mask_of, nest

Choice = dict[int, int]  # a new entry for some factors of a state
Option = tuple[str, Choice]  # a kind of step, and what it changes


class DigitChooser:
    """Finds free digits: those that nest with all the digits in a mask called `busy`."""

    def __init__(self, goal: Goal) -> None:
        self.goal, self.space = goal, goal.space
        self.lacks_spares = False  # whether a spare digit was ever wanted and not found
        self._spares: dict[tuple[int, int], int] = {}

    @kept
    def _wanted(self) -> list[int]:
        return sorted([w for w in self.goal.target if w > 0], key=self.space.digits.__getitem__)

    @kept
    def _blocks(self) -> list[int]:
        return self._blocks_of(self.goal.target)

    def _blocks_of(self, state: Iterable[int]) -> list[int]:
        """Return how many blocks a state cuts each dim into."""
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
        """Add to `chosen` a spare for each of `factors` that it lacks.

        A spare should also nest with the target's digits, so that it blocks no later move. If the
        tensor is too small for that, any free digit will do, and `lacks_spares` is set.
        """
        chosen = dict(chosen or {})
        busy |= mask_of(chosen.values())
        for factor in factors:
            if factor not in chosen:
                radix = self.space.radices[factor]
                digit = self.free_digit(radix, busy | self.goal.mask)
                if not digit:
                    self.lacks_spares = True
                    digit = self.free_digit(radix, busy)
                if digit:
                    chosen[factor] = digit
                    busy |= 1 << digit
        return chosen

    def free_digit(self, radix: int, busy: int) -> int:
        """Return the coarsest free digit on the first dim that has one, or 0 if none has."""
        found = self._spares.get((radix, busy))
        if found is None:
            found = self._spares[radix, busy] = self._find_free(radix, busy)
        return found

    def _find_free(self, radix: int, busy: int) -> int:
        space = self.space
        if space.is_model:  # any two digits nest, so this is the lowest bit that is not set
            digit = (~(busy | 1) & ((busy | 1) + 1)).bit_length() - 1
            return digit if digit < len(space.digits) else 0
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
        """Add to `chosen` digits that make the blocks more like the target's.

        Once the blocks are the same, one permute finishes the job, whichever factor holds which.
        Toward [(1,1,2) R], y takes the digit that x wants: [(0,1,2) R] -> [(0,1,2) (1,1,2)]
        """
        space = self.space
        chosen = dict(chosen or {})
        busy = mask_of(state) | mask_of(chosen.values())
        for factor in factors:
            if factor in chosen:
                continue
            if digit := self._missing(space.radices[factor], busy, state, chosen):
                chosen[factor] = digit
                busy |= 1 << digit
        return chosen

    def _missing(self, radix: int, busy: int, state: State, chosen: Choice) -> int:
        """Return a free digit of the target's, or one on a dim that has too few blocks, or 0."""
        space = self.space
        for want in self._wanted:
            _, lo, hi = space.digits[want]
            if hi == lo * radix and not space.clashes[want] & busy:
                return want
        if space.is_model:  # each digit has a dim of its own
            return 0
        blocks = self._blocks_of([chosen.get(factor, held) for factor, held in enumerate(state)])
        for dim, (want, have) in enumerate(zip(self._blocks, blocks)):
            if want // math.gcd(want, have) % radix == 0:
                top = math.lcm(*[hi for other, _, hi in space.digits_in(busy) if other == dim])
                if space.has_room(dim, top * radix):
                    return space.number(dim, top, top * radix)
        return 0

    def surplus(self, state: State) -> list[int]:
        """Return the factors, finest digit first, that add nothing to the target's blocks."""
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

    def permuted(self, state: State, carried: Choice | None = None) -> State:
        """Return the state with the same blocks in which most factors have their targets.

        A permute can hand the digits to other factors, and can cut a run into primes in another
        order. On x=2,y=3, toward [R (0,1,3)]: [(0,1,2) (0,2,6)] -> [(0,3,6) (0,1,3)]

        `carried` names factors that are to take some of the state's ops in place of their targets.
        """
        space, target = self.space, self.goal.target
        runs = covered(space.digits_in(mask_of(state)))
        result: list[int | None] = list(map((carried or {}).get, range(len(state))))
        for factor, want in enumerate(target):
            if want > 0 and result[factor] is None and _carve(runs, space.digits[want]):
                result[factor] = want
        slots = self._leftover_digits(runs)
        mixed = has_mixed_ops(state)
        for factor, held in enumerate(state):
            if held < 0 and mixed:  # moving them could change the order of the ops
                if result[factor] is not None:
                    return state
                result[factor] = held
            elif held <= 0:
                slots[space.radices[factor]].append(held)
        for factor, op in (carried or {}).items():
            slots[space.radices[factor]].remove(op)
        self._hand_out(slots, state, result)
        return tuple([REPLICATED if held is None else held for held in result])

    def _leftover_digits(self, runs: list[Digit]) -> dict[int, list[int]]:
        """Cut runs into digits, by radix. Primes that the target has no use for come finest."""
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
        """Fill the gaps in `result` with the roles in `slots`, so that the least is left to do.

        A role is a digit, an op or REPLICATED. Each preference is offered to all the factors before
        the next one is.
        """
        target, radices = self.goal.target, self.space.radices
        is_blocked_by = self.goal.is_blocked_by
        preferences: list[Callable[[int, int, int], bool]] = [
            lambda role, held, want: role == want < 0,  # it is already the target's Partial
            lambda role, held, want: role == REPLICATED and want > 0,  # a free slice finishes it
            lambda role, held, want: role < 0 < want,  # a reduce_scatter finishes it
            lambda role, held, want: role > 0 and want > 0 and not is_blocked_by(role),
            lambda role, held, want: role == REPLICATED == want,
            lambda role, held, want: role == held,
            lambda role, held, want: True,
        ]
        waiting = [factor for factor, held in enumerate(result) if held is None]
        for prefers in preferences:
            for factor in waiting.copy():
                roles, held, want = slots[radices[factor]], state[factor], target[factor]
                for role in dict.fromkeys(roles):
                    if prefers(role, held, want):
                        result[factor] = role
                        roles.remove(role)
                        waiting.remove(factor)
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
    """Take a digit out of the run that contains it, and tell whether one did.

    Taking (0,2,4) out of the run (0,1,8) leaves the runs (0,1,2) and (0,4,8).
    """
    for at, run in enumerate(runs):
        if not nest(run, digit) and digit.lo % run.lo == 0 and run.hi % digit.hi == 0:
            rest = (Digit(run.dim, run.lo, digit.lo), Digit(run.dim, digit.hi, run.hi))
            runs[at : at + 1] = [part for part in rest if part.lo < part.hi]
            return True
    return False
