"""The moves that the search tries first from a state.

There are far too many possible moves, and most differ only in the choice of a spare digit. So each
move here acts on a whole class of factors at once, such as all that are idle (replicated), all that
are astray (holding a digit that is not their target), or all that block the target's digits.
`every_move` has the full set, and the tests check on small meshes that both reach the same costs.

In the examples, "toward" gives the target. states.py explains how a state is written.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.search.even.bounds import Goal
from planner.search.even.digit_choice import Choice, DigitChooser
from planner.search.even.partial_moves import SUM, can_become, one_fill, reducible, scalable
from planner.search.even.states import REPLICATED, State, mask_of

Option = tuple[str, Choice]  # a kind of step, and what it changes


class Move(NamedTuple):
    """A step to `state` that acts on `factors`."""

    kind: str
    state: State
    factors: tuple[int, ...]


def applied(state: State, choice: Choice) -> State:
    """Return a state with some entries replaced."""
    after = list(state)
    for factor, held in choice.items():
        after[factor] = held
    return tuple(after)


class ClassMoves:
    """The moves toward one goal. `levels` has the outermost link that each factor crosses."""

    def __init__(self, goal: Goal, levels: Sequence[int]) -> None:
        self.goal, self.space, self.target = goal, goal.space, goal.target
        self.choose = DigitChooser(goal)
        self._levels = levels
        self._cuts = sorted(set(levels))[1:]  # the levels at which a move may be split in two
        primes = sorted(set(self.space.radices))
        self._primes = primes if len(primes) > 1 else []

    def regular(self, state: State) -> Iterator[Move]:
        """Yield moves of every kind but exchange."""
        busy = mask_of(state)
        idle = [factor for factor, held in enumerate(state) if held == REPLICATED]
        # Slicing to a target digit is free and makes later steps smaller, so try nothing else.
        if ready := self.choose.own(idle, busy):
            yield Move("slice", applied(state, ready), tuple(ready))
            return
        generators = [self._slices, self._reductions, self._all_to_alls, self._gathers]
        if self.goal.is_partial:
            generators.append(self._new_partials)
        seen = {state}
        for generate in generators:
            for kind, whole in generate(state, busy):
                for choice in self._parts(whole) if self._cuts or self._primes else (whole,):
                    after = applied(state, choice)
                    if after not in seen:
                        seen.add(after)
                        yield Move(kind, after, tuple(choice))
        if (after := self.choose.permuted(state)) != state:
            yield Move("permute", after, ())

    def _by_level(self, choice: Choice) -> Iterator[Choice]:
        """Yield a choice, then the part of it that stays inside each unit, and the part across."""
        yield choice
        for cut in self._cuts:
            yield {f: held for f, held in choice.items() if self._levels[f] < cut}
            yield {f: held for f, held in choice.items() if self._levels[f] >= cut}

    def _parts(self, choice: Choice) -> Iterator[Choice]:
        """Yield a choice, and its parts by level of link and by prime.

        Digits of 2 and of 3 can be in each other's way, so their factors may have to take turns.
        """
        yield from self._by_level(choice)
        for prime in self._primes:
            yield {f: held for f, held in choice.items() if self.space.radices[f] == prime}

    def _slices(self, state: State, busy: int) -> Iterator[Option]:
        """Give digits to idle factors. That is free, and every later step moves smaller shards.

        Toward [R (0,1,2)], y's own digit is taken, so it gets a spare:
        [(0,1,2) R] -> [(0,1,2) (0,2,4)]
        """
        choose, target = self.choose, self.target
        if not (idle := [factor for factor, held in enumerate(state) if held == REPLICATED]):
            return
        waiting = [factor for factor in idle if target[factor] > 0]
        free = [factor for factor in idle if target[factor] <= 0]
        filled = choose.filling(waiting + free, state)
        yield "slice", choose.spare(idle, busy, filled)
        yield "slice", filled
        yield "slice", choose.spare(idle, busy)
        if waiting and free:
            yield "slice", choose.spare(free, busy)
            yield "slice", choose.spare(waiting, busy)
            yield "slice", {factor: filled[factor] for factor in waiting if factor in filled}
        if self.goal.is_partial:
            yield "slice", choose.spare([f for f in free if target[f] < 0], busy)

    def _reductions(self, state: State, busy: int) -> Iterator[Option]:
        """Reduce Partial factors onto their own digits, or else onto spares or replicas.

        Toward [(1,1,2) R]:
        [(0,1,2) sum] -> [(0,1,2) (0,2,4)] by reduce_scatter, or [(0,1,2) R] by all_reduce
        """
        choose, target = self.choose, self.target
        for factors in reducible(state, self.space.headroom):
            due = [factor for factor in factors if target[factor] != state[factor]]
            for some in (due, factors) if len(due) < len(factors) else (due,):
                own = choose.own(some, busy)
                yield "reduce_scatter", own
                if len(own) < len(some):
                    unblocked = [f for f in some if f in own or target[f] <= 0]
                    yield "reduce_scatter", choose.spare(some, busy, own)
                    yield "reduce_scatter", choose.spare(unblocked, busy, own)
                    yield (
                        "reduce_scatter",
                        choose.spare(some, busy, choose.filling(some, state, own)),
                    )
                    yield "all_reduce", {f: REPLICATED for f in some if target[f] <= 0}
                    yield "all_reduce", {f: REPLICATED for f in some if f not in own}
                    yield "all_reduce", dict.fromkeys(some, REPLICATED)

    def _all_to_alls(self, state: State, busy: int) -> Iterator[Option]:
        """Change digits: to the target's, out of another factor's way, or ready for a permute.

        Toward [(1,1,2) R], x takes its own digit, or y makes room for it to do so:
        [(0,1,2) R] -> [(1,1,2) R]
        [(0,1,2) (1,1,2)] -> [(0,1,2) (0,2,4)]
        """
        choose, target = self.choose, self.target
        if not (astray := [f for f, held in enumerate(state) if 0 < held != target[f]]):
            return
        own = choose.own(astray, busy)
        yield "all_to_all", own
        blockers = [factor for factor in astray if self.goal.is_blocked_by(state[factor])]
        if blockers:
            leaving = {factor: own[factor] for factor in blockers if factor in own}
            yield "all_to_all", leaving
            yield "all_to_all", choose.spare(blockers, busy, own)
            yield "all_to_all", choose.spare(blockers, busy, leaving)
            yield "all_to_all", choose.spare([f for f in blockers if target[f] <= 0], busy, own)
            yield "all_to_all", choose.filling(choose.surplus(state), state)

    def _gathers(self, state: State, busy: int) -> Iterator[Option]:
        """Give up digits, either because the target is replicated there or to clear the way.

        Toward [(1,1,2) R]: [(0,1,2) (1,1,2)] -> [(0,1,2) R]
        """
        target = self.target
        astray = [f for f, held in enumerate(state) if 0 < held != target[f]]
        leaving = [factor for factor in astray if target[factor] <= 0]
        blockers = [factor for factor in astray if self.goal.is_blocked_by(state[factor])]
        sets = [leaving, [factor for factor in leaving if factor in blockers], blockers, astray]
        if self.goal.is_partial:
            sets.append([f for f in leaving if not target[f] < 0 or not can_become(1, target[f])])
        for factors in sets:
            yield "all_gather", dict.fromkeys(factors, REPLICATED)

    def _new_partials(self, state: State, busy: int) -> Iterator[Option]:
        """Make the target's Partials locally, from replicas, from shards, or from averages.

        Toward [(0,1,2) sum]: [(0,1,2) (1,1,2)] -> [(0,1,2) sum] by to_partial, and
        [(0,1,2) avg] -> [(0,1,2) sum] by scale
        """
        target = self.target
        ready = [f for f, want in enumerate(target) if want < 0 and can_become(state[f], want)]
        blockers = [factor for factor in ready if self.goal.is_blocked_by(state[factor])]
        for factors in (ready, blockers):
            yield "to_partial", {f: target[f] for f in one_fill(state, factors, target)}
        if SUM in target and self.space.headroom:
            averaged = scalable(state)
            yield "scale", {factor: SUM for factor in averaged if target[factor] == SUM}
            yield "scale", dict.fromkeys(averaged, SUM)

    def exchanges(self, state: State) -> Iterator[Move]:
        """Yield exchanges to the target, or to the target with its replicas cut into shards.

        In the second case each replica reduces only its share, and an all_gather follows. Toward
        [(1,1,2) R]: [(0,1,2) sum] -> [(1,1,2) R] or [(1,1,2) (0,2,4)]
        """
        target = self.target
        addends = [factor for factor, held in enumerate(state) if held < 0]
        due = [factor for factor in addends if state[factor] != target[factor]]
        seen = {state}
        for reduced in (due, addends) if len(due) < len(addends) else (due,):
            if reduced and not any(
                set(reduced) <= set(some) for some in reducible(state, self.space.headroom)
            ):
                continue
            kept = set(addends) - set(reduced)
            plain = tuple([want if want > 0 or f in kept else 0 for f, want in enumerate(target)])
            options: list[Choice] = [{}]
            if reduced or self._cuts or self.goal.is_partial:
                scatter = self._scatter(state, [f for f, held in enumerate(plain) if not held])
                options += self._by_level(scatter)
                options.append({f: held for f, held in scatter.items() if target[f] < 0})
            for choice in options:
                if (after := applied(plain, choice)) not in seen:
                    seen.add(after)
                    yield Move("exchange", after, ())

    def _scatter(self, state: State, free: list[int]) -> Choice:
        """Give `free` factors digits that nest with the target's, keeping their own if they do."""
        in_the_way = self.goal.is_blocked_by
        chosen = {f: state[f] for f in free if state[f] > 0 and not in_the_way(state[f])}
        taken = self.goal.mask | mask_of(chosen.values())
        for factor in free:
            if factor not in chosen:
                radix = self.space.radices[factor]
                digit = self.choose.free_digit(radix, taken | mask_of(state))
                if digit := digit or self.choose.free_digit(radix, taken):
                    chosen[factor] = digit
                    taken |= 1 << digit
        return chosen
