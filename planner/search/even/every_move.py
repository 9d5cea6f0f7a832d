"""Every regular move from a state. A plan is "cheapest" among the paths made of these moves.

The search itself tries fewer: see class_moves.py and subset_moves.py. `reshard_graph` uses all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from placements.limits import MAX_BLOCKS
from placements.spans import prime_factors
from planner.search.even.class_moves import Move, applied
from planner.search.even.digit_choice import Choice, covered
from planner.search.even.partial_moves import (
    SUM,
    can_become,
    may_overflow,
    one_fill,
    reducible,
    scalable,
)
from planner.search.even.states import REPLICATED, Digit, Space, State, has_mixed_ops, mask_of


def _subsets(factors: Sequence[int]) -> Iterator[tuple[int, ...]]:
    for size in range(1, len(factors) + 1):
        yield from itertools.combinations(factors, size)


def _arrangements(roles: list[tuple[int, int]]) -> Iterator[tuple[int, ...]]:
    """Yield each different order of sorted (radix, role) pairs, moving roles only within a radix.

    >>> list(_arrangements([(2, 0), (2, 5), (3, 7)]))
    [(0, 5, 7), (5, 0, 7)]
    """
    if not roles:
        yield ()
    for at, (radix, role) in enumerate(roles):
        if radix == roles[0][0] and (at == 0 or role != roles[at - 1][1]):
            for rest in _arrangements(roles[:at] + roles[at + 1 :]):
                yield (role, *rest)


def _divisors(number: int, most: int) -> list[int]:
    """Return the divisors of `number` up to `most`.

    Factoring a huge number is slow, so past 2**40 only the primes up to 13 are tried.
    """
    found = {1}
    for prime in prime_factors(number if number <= 2**40 else math.gcd(number, 30030**4)):
        found |= {divisor * prime for divisor in found if divisor * prime <= most}
    return sorted(found)


class EveryMove:
    """The moves of a space. `ops` has, for each factor, the ops that it may be made Partial in."""

    def __init__(
        self, space: Space, ops: Sequence[Collection[int]], finest: int = MAX_BLOCKS
    ) -> None:
        self.space, self._ops, self._finest = space, ops, finest
        self._digits: dict[int, list[int]] = {}

    def _all_digits(self, radix: int) -> list[int]:
        if radix not in self._digits:
            self._digits[radix] = [
                self.space.number(dim, hi // radix, hi)
                for dim, length in enumerate(self.space.shape)
                for hi in _divisors(length, self._finest)
                if hi % radix == 0 and self.space.has_room(dim, hi)
            ]
        return self._digits[radix]

    def most_states(self) -> int:
        """Return an upper bound on the number of states."""
        factors = zip(self.space.radices, self._ops)
        return math.prod(len(self._all_digits(radix)) + 1 + len(ops) for radix, ops in factors)

    def _free(self, radix: int, busy: int) -> list[int]:
        return [digit for digit in self._all_digits(radix) if not self.space.clashes[digit] & busy]

    def _placings(self, factors: Sequence[int], busy: int) -> Iterator[Choice]:
        """Yield each way to give all of `factors` digits that nest with `busy` and one another."""
        if not factors:
            yield {}
            return
        for digit in self._free(self.space.radices[factors[0]], busy):
            for rest in self._placings(factors[1:], busy | 1 << digit):
                yield {factors[0]: digit, **rest}

    def regular(self, state: State) -> Iterator[Move]:
        """Yield every move but exchange."""
        for kind, choice in self._choices(state):
            yield Move(kind, applied(state, choice), tuple(choice))
        for after in self._same_blocks(state):
            if after != state:
                yield Move("permute", after, ())

    def _choices(self, state: State) -> Iterator[tuple[str, Choice]]:
        """Yield each kind of step but permute and exchange, on each subset that it can act on."""
        busy = mask_of(state)
        for some in _subsets([f for f, held in enumerate(state) if held == REPLICATED]):
            yield from (("slice", choice) for choice in self._placings(some, busy))
        for some in _subsets([f for f, held in enumerate(state) if held > 0]):
            yield "all_gather", dict.fromkeys(some, REPLICATED)
            yield from (("all_to_all", choice) for choice in self._placings(some, busy))
        for some in itertools.chain(*map(_subsets, reducible(state, self.space.headroom))):
            whole = dict.fromkeys(some, REPLICATED)
            if self.space.short_range and may_overflow(state, "all_reduce", applied(state, whole)):
                continue
            yield "all_reduce", whole
            yield from (("reduce_scatter", choice) for choice in self._placings(some, busy))
        ops = sorted({op for own in self._ops for op in own})
        for op in ops:
            able = [
                f for f, held in enumerate(state) if op in self._ops[f] and can_become(held, op)
            ]
            for some in _subsets(able):
                if len(one_fill(state, some, [op] * len(state))) == len(some):
                    yield "to_partial", dict.fromkeys(some, op)
        if SUM in ops and self.space.headroom:
            yield from (("scale", dict.fromkeys(some, SUM)) for some in _subsets(scalable(state)))

    def _same_blocks(self, state: State) -> Iterator[State]:
        """Yield the states that a permute can reach: those with the same blocks on other ranks.

        On x=2,y=3, [(0,1,2) (0,2,6)] and [(0,3,6) (0,1,3)] both cut dim 0 into six. Partials of
        mixed ops stay where they are, since moving them could change the order of the ops.
        """
        space = self.space
        mixed = has_mixed_ops(state)
        movable = [f for f, held in enumerate(state) if held >= 0 or not mixed]
        others = sorted([(space.radices[f], state[f]) for f in movable if state[f] <= 0])
        order = sorted(movable, key=space.radices.__getitem__)
        runs = covered(space.digits_in(mask_of(state)))
        for parts in itertools.product(*map(self._factorings, runs)):
            # A digit's number depends on what was searched before, so it must not set the order.
            roles = sorted(itertools.chain(others, *parts), key=lambda role: role[0])
            for dealt in _arrangements(roles):
                yield applied(state, dict(zip(order, dealt)))

    def _factorings(self, run: Digit) -> list[list[tuple[int, int]]]:
        """Return each way to cut a run into prime digits, as (radix, digit) pairs."""
        dim, lo, hi = run
        if lo == hi:
            return [[]]
        return [
            [(prime, self.space.number(dim, lo, lo * prime)), *rest]
            for prime in sorted(set(prime_factors(hi // lo)))
            for rest in self._factorings(Digit(dim, lo * prime, hi))
        ]
