"""Moves in which the factors inside a node carry digits for those across nodes.

A step across nodes waits for each of its peers. So it is often quicker to cut the tensor inside
each node by the digits that the nodes want, and then to hand those over with few peers. With x
across nodes and y inside them, toward [(1,1,2) (1,2,4)]:

    [(0,1,2) (0,2,4)]   an all_to_all inside the nodes loads y with x's digit
    [(0,1,2) (1,1,2)]   a permute unloads it, and y gets the digit that x had
    [(1,1,2) (0,1,2)]   an all_to_all inside the nodes gives y its own
    [(1,1,2) (1,2,4)]
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from planner.search.even.digit_choice import Choice, DigitChooser, Option
from planner.search.even.partial_moves import reducible
from planner.search.even.states import REPLICATED, State, has_mixed_ops, mask_of


class Carriers:
    """The factors `inside` a node or a rack, on the way to the chooser's goal."""

    def __init__(self, choose: DigitChooser, inside: set[int]) -> None:
        self._choose, self._space, self._target = choose, choose.space, choose.goal.target
        self._inside = sorted(inside)
        self._outside = [f for f in range(len(self._target)) if f not in inside]
        self._cargo = [self._target[f] for f in self._outside if self._target[f] > 0]
        self._mask = mask_of(self._cargo)

    def _dealt(self, digits: Iterable[int], factors: list[int], busy: int) -> Choice:
        """Give those of `digits` that are free to the first of `factors` that they fit."""
        space, chosen = self._space, Choice()
        for digit in digits:
            if not space.clashes[digit] & busy:
                _, lo, hi = space.digits[digit]
                for factor in factors:
                    if factor not in chosen and space.radices[factor] * lo == hi:
                        chosen[factor] = digit
                        break
        return chosen

    def _loaded(self, factors: list[int], busy: int, also: list[int]) -> Choice:
        """Load `factors` with outer digits. Those of `also` that are left take their own."""
        if chosen := self._dealt(self._cargo, factors, busy):
            left = [factor for factor in also if factor not in chosen]
            chosen |= self._choose.own(left, busy | mask_of(chosen.values()))
        return chosen

    def _due(self, state: State) -> list[int]:
        """Return the outer factors whose addends are still to be reduced, if all have one op."""
        if min(state) >= 0 or has_mixed_ops(state):
            return []
        return [f for f in self._outside if self._target[f] != state[f] < 0]

    def slices(self, state: State, busy: int, ready: Choice) -> Iterator[Choice]:
        """Yield the slice `ready`, with idle inner factors loaded in place of their own digits."""
        outer = {factor: held for factor, held in ready.items() if factor not in self._inside}
        idle = [factor for factor in self._inside if state[factor] == REPLICATED]
        idle.sort(key=ready.__contains__)
        busy |= mask_of(outer.values())
        if ready.keys() & (chosen := self._loaded(idle, busy, idle)).keys():
            yield outer | chosen
        if self._due(state):  # the rest stay idle, to change places with the addends
            yield outer | self._loaded(idle, busy, [])

    def with_addends_inside(self, state: State) -> State:
        """Return the result of a permute that brings addends inside, to be reduced there.

        Toward [R (0,1,2)]: [sum R] -> [R sum]
        """
        radices, carried = self._space.radices, Choice()
        if not (due := self._due(state)):
            return state
        free = [factor for factor in self._inside if state[factor] >= 0]
        # Factors that could get their own digit from this permute are the last to be asked.
        free.sort(key=lambda f: self._target[f] > 0 and self._target[f] in state)
        for giver in due:
            fitting = (f for f in free if f not in carried and radices[f] == radices[giver])
            if (taker := next(fitting, None)) is not None:
                carried[taker] = state[giver]
        staying = {factor: state[factor] for factor in self._inside if state[factor] < 0}
        return self._choose.permuted(state, staying | carried) if carried else state

    def loadings(self, state: State, busy: int) -> Iterator[Option]:
        """Yield the steps inside a unit that get it ready for a step across."""
        target, clashes, inside = self._target, self._space.clashes, self._inside
        holding = [factor for factor in inside if state[factor] > 0]
        if self._mask & ~busy:
            empty = [factor for factor in holding if not clashes[state[factor]] & self._mask]
            astray = [factor for factor in empty if state[factor] != target[factor]]
            placed = [factor for factor in empty if factor not in astray]
            yield "all_to_all", self._loaded(astray + placed, busy, astray)
            for factors in reducible(state, self._space.headroom) if min(state) < 0 else ():
                some = [factor for factor in factors if factor in inside]
                if chosen := self._loaded(some, busy, some):
                    yield "reduce_scatter", self._choose.spare(some, busy, chosen)
        # Replicas can be carried too: they are made inside, and change places with outer digits.
        if lacking := sum([1 for f in self._outside if state[f] and target[f] == REPLICATED]):
            yield "all_gather", dict.fromkeys(holding, REPLICATED)
            for factors in reducible(state, self._space.headroom) if min(state) < 0 else ():
                some = [factor for factor in factors if factor in inside]
                yield "all_reduce", dict.fromkeys(some[-lacking:], REPLICATED)

    def rings(self, state: State, busy: int, least_shard: int) -> Iterator[Option]:
        """Yield steps that make for a ring over all the ranks of a few units.

        A ring uses every card of a node at once, but waits for each member. So a large tensor may
        be reduced in a ring over some outer factors first, or gathered in one over some last.
        """
        space, target, outside = self._space, self._target, self._outside
        if min(state) < 0 and space.shard(state) >= least_shard:
            for factors in reducible(state, space.headroom):
                inner = [factor for factor in factors if factor not in outside]
                outer = sorted(set(factors) - set(inner), key=lambda factor: target[factor] <= 0)
                for count in range(1, len(outer)) if inner else ():
                    own = self._choose.own(some := inner + outer[:count], busy)
                    yield "reduce_scatter", self._choose.spare(some, busy, own)
        if space.shard(target) >= least_shard:
            leaving = [f for f, held in enumerate(state) if held > 0 and target[f] == REPLICATED]
            outer = [factor for factor in leaving if factor in outside]
            for count in range(1, len(outer)) if len(outer) < len(leaving) else ():
                yield "all_gather", dict.fromkeys(outer[:count], REPLICATED)

    def unloadings(self, state: State, goal: State) -> Iterator[Choice]:
        """Yield what factors may hold, in place of their part of `goal`, after an exchange.

        Each digit that an exchange drops multiplies its peers. So those that the outer factors have
        no use for are kept: by the inner factors, or by any that are to end as Partial.
        """
        clashes, target = self._space.clashes, self._target
        left = [held for held in state if held > 0 and not clashes[held] & self._mask]
        inner = [factor for factor in self._inside if goal[factor] >= 0]
        chosen = self._keeping(state, left, inner)
        free = [factor for factor in inner if factor not in chosen]
        own = self._choose.own(free, self._mask | mask_of(chosen.values()))
        yield dict.fromkeys(free, REPLICATED) | own | chosen
        if filling := [f for f, want in enumerate(target) if want < 0 and not goal[f]]:
            unwanted = [held for held in left if not clashes[held] & self._choose.goal.mask]
            yield self._keeping(state, unwanted, filling)

    def _keeping(self, state: State, digits: list[int], factors: list[int]) -> Choice:
        """Give `digits` to `factors`: to the one that wants each, or has it, or else to any."""
        chosen = {
            factor: self._target[factor] for factor in factors if self._target[factor] in digits
        }
        for factor in factors:
            held = state[factor]
            if factor not in chosen and held in digits and held not in chosen.values():
                chosen[factor] = held
        free = [factor for factor in factors if factor not in chosen]
        return chosen | self._dealt(digits, free, mask_of(chosen.values()))
