"""The moves that the search tries first from a state.

There are far too many possible moves, and most differ only in the choice of a spare digit. So each
move here acts on a whole class of factors at once, such as all that are idle (replicated), all that
are astray (holding a digit that is not their target), or all that block the target's digits.
`every_move` has the full set, and the tests check on small meshes that both reach the same costs.

In the examples, "toward" gives the target. states.py explains how a state is written.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from planner.search.even.bounds import Goal
from planner.search.even.carriers import Carriers
from planner.search.even.digit_choice import Choice, DigitChooser, Option
from planner.search.even.link_hints import LinkHints
from planner.search.even.partial_moves import SUM, can_become, one_fill, reducible, scalable
from planner.search.even.states import REPLICATED, State, mask_of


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


def finishing(goal: Goal, state: State) -> Move | None:
    """Return the one collective that leads from a state to the goal, if there is one.

    Toward [(1,1,2) R], it is an all_to_all from [(0,1,2) R], and an all_reduce from [(1,1,2) sum].
    """
    target, clashes, busy = goal.target, goal.space.clashes, mask_of(state)
    left = [factor for factor, held in enumerate(state) if held != target[factor]]
    changes = {(min(state[factor], 1), min(target[factor], 1)) for factor in left}
    if len(changes) != 1 or goal.is_partial:
        return None
    [(held, want)] = changes
    if held == REPLICATED or (want and any(clashes[target[factor]] & busy for factor in left)):
        return None
    kinds = ("all_gather", "all_to_all") if held > 0 else ("all_reduce", "reduce_scatter")
    return Move(kinds[want], target, tuple(left))


def _part(choice: Choice, factors: set[int]) -> Choice:
    return {factor: held for factor, held in choice.items() if factor in factors}


def _new_moves(
    state: State, options: Iterable[Option], parts: Sequence[set[int]], seen: set[State]
) -> Iterator[Move]:
    """Yield each option, and each of its `parts`, that leads to a state not yet `seen`."""
    for kind, whole in options:
        if whole and (after := applied(state, whole)) not in seen:
            seen.add(after)
            yield Move(kind, after, tuple(whole))
            for some in parts:
                if some.isdisjoint(whole) or some.issuperset(whole):
                    continue
                if (after := applied(state, choice := _part(whole, some))) not in seen:
                    seen.add(after)
                    yield Move(kind, after, tuple(choice))


class ClassMoves:
    """The moves toward one goal. `levels` has the outermost link that each factor crosses."""

    def __init__(self, goal: Goal, levels: Sequence[int], hints: LinkHints) -> None:
        self._hints = hints
        self._across = {factor for factor, level in enumerate(levels) if level}
        self.goal, self.space, self.target = goal, goal.space, goal.target
        self.choose = DigitChooser(goal)
        # Moves are also tried on a part of their factors: on those that stay inside a unit, on
        # those that leave it, and on those of one prime. Digits of 2 and of 3 can be in each
        # other's way, so their factors may have to take turns.
        self._by_level = [
            {f for f, level in enumerate(levels) if (level < cut) == inside}
            for cut in sorted(set(levels))[1:]
            for inside in (True, False)
        ]
        radices, self._parts = self.space.radices, self._by_level.copy()
        self._has_primes = len(set(radices)) > 1
        for prime in sorted(set(radices)) if self._has_primes else ():
            self._parts.append({f for f, radix in enumerate(radices) if radix == prime})
        self._carriers = [Carriers(self.choose, inside) for inside in self._by_level[::2]]

    def regular(self, state: State) -> Iterator[Move]:
        """Yield moves of every kind but exchange."""
        busy, seen = mask_of(state), {state}
        idle = [factor for factor, held in enumerate(state) if held == REPLICATED]
        ready = self.choose.own(idle, busy)
        for carriers in self._carriers if self._across.isdisjoint(ready) else ():
            if (after := carriers.with_addends_inside(state)) not in seen:
                seen.add(after)
                yield Move("permute", after, ())
        # Slicing to a target digit is free and makes later steps smaller, so try nothing else,
        # unless those factors might carry another's digits or addends.
        if ready:
            slices = [ready]
            for carriers in self._carriers:
                slices += carriers.slices(state, busy, ready)
            yield from _new_moves(state, [("slice", choice) for choice in slices], (), seen)
            return
        astray = [f for f, held in enumerate(state) if 0 < held != self.target[f]]
        blockers = [factor for factor in astray if self.goal.is_blocked_by(state[factor])]
        options: list[Option] = []
        if idle:
            options += self._slices(state, busy, idle)
        if min(state, default=0) < 0:
            options += self._reductions(state, busy)
        if astray:
            options += self._all_to_alls(state, busy, astray, blockers)
            options += self._gathers(astray, blockers)
        if self.goal.is_partial:
            options += self._new_partials(state)
        yield from _new_moves(state, options, self._parts, seen)
        for carriers in self._carriers:
            yield from _new_moves(state, carriers.loadings(state, busy), (), seen)
            if (ring_bytes := self._hints.ring_bytes) is not None:
                rings = carriers.rings(state, busy, ring_bytes // self.space.dtype.itemsize)
                yield from _new_moves(state, rings, (), seen)
        # A permute only helps a factor that wants what another has.
        may_help = blockers or self._may_trade_places(state)
        if may_help and (after := self.choose.permuted(state)) != state:
            yield Move("permute", after, ())

    def _may_trade_places(self, state: State) -> bool:
        """Tell whether there are roles of several sorts: digits, replicas or ops.

        Where links are all alike, a factor that is done has no reason to trade its own.
        """
        roles = [h for h, want in zip(state, self.target) if h != want or self._carriers]
        return len({min(held, 1) for held in roles}) > 1 or self._has_primes

    def _slices(self, state: State, busy: int, idle: list[int]) -> Iterator[Option]:
        """Give digits to idle factors. That is free, and every later step moves smaller shards.

        Toward [R (0,1,2)], y's own digit is taken, so it gets a spare:
        [(0,1,2) R] -> [(0,1,2) (0,2,4)]
        """
        choose, target = self.choose, self.target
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
                    filled = choose.filling(some, state, own)
                    yield "reduce_scatter", choose.spare(some, busy, filled)
                    yield "all_reduce", {f: REPLICATED for f in some if target[f] <= 0}
                    yield "all_reduce", {f: REPLICATED for f in some if f not in own}
                    yield "all_reduce", dict.fromkeys(some, REPLICATED)

    def _all_to_alls(
        self, state: State, busy: int, astray: list[int], blockers: list[int]
    ) -> Iterator[Option]:
        """Change digits: to the target's, out of another factor's way, or ready for a permute.

        Toward [(1,1,2) R], x takes its own digit, or y makes room for it to do so:
        [(0,1,2) R] -> [(1,1,2) R]
        [(0,1,2) (1,1,2)] -> [(0,1,2) (0,2,4)]
        """
        choose, target = self.choose, self.target
        own = choose.own(astray, busy)
        yield "all_to_all", own
        if blockers:
            leaving = {factor: own[factor] for factor in blockers if factor in own}
            yield "all_to_all", leaving
            yield "all_to_all", choose.spare(blockers, busy, own)
            yield "all_to_all", choose.spare(blockers, busy, leaving)
            yield "all_to_all", choose.spare([f for f in blockers if target[f] <= 0], busy, own)
            yield "all_to_all", choose.filling(choose.surplus(state), state)

    def _gathers(self, astray: list[int], blockers: list[int]) -> Iterator[Option]:
        """Give up digits, either because the target is replicated there or to clear the way.

        Toward [(1,1,2) R]: [(0,1,2) (1,1,2)] -> [(0,1,2) R]
        """
        target = self.target
        leaving = [factor for factor in astray if target[factor] <= 0]
        sets = [leaving, [factor for factor in leaving if factor in blockers], blockers, astray]
        if self.goal.is_partial:
            sets.append([f for f in leaving if not target[f] < 0 or not can_become(1, target[f])])
        for factors in sets:
            yield "all_gather", dict.fromkeys(factors, REPLICATED)

    def _new_partials(self, state: State) -> Iterator[Option]:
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

    def exchanges(self, state: State, regular: list[Move]) -> list[Move]:
        """Return exchanges to the target, or to the target with its replicas cut into shards.

        In the second case each replica reduces only its share, and an all_gather follows. Toward
        [(1,1,2) R]: [(0,1,2) sum] -> [(1,1,2) R] or [(1,1,2) (0,2,4)]

        On a topology, one may also do the work of a `regular` move, where that may be quicker.
        """
        target = self.target
        addends = [factor for factor, held in enumerate(state) if held < 0]
        due = [factor for factor in addends if state[factor] != target[factor]]
        _, inside, across = self._hints
        found = [
            after
            for kind, after, factors in (regular if inside or across else ())
            if kind in inside or (kind in across and self._across.issuperset(factors))
        ]
        for reduced in (due, addends) if len(due) < len(addends) else (due,):
            if reduced and not any(
                set(reduced) <= set(some) for some in reducible(state, self.space.headroom)
            ):
                continue
            kept = set(addends) - set(reduced)
            plain = tuple([want if want > 0 or f in kept else 0 for f, want in enumerate(target)])
            options: list[Choice] = [{}]
            if reduced or self._by_level or self.goal.is_partial:
                free = [f for f, held in enumerate(plain) if not held]
                scatter = self._scatter(state, free)
                options += [scatter, *[_part(scatter, some) for some in self._by_level]]
                options.append({f: held for f, held in scatter.items() if target[f] < 0})
            for carriers in self._carriers:
                options += carriers.unloadings(state, plain)
            found += [applied(plain, choice) for choice in options]
        return [Move("exchange", after, ()) for after in dict.fromkeys(found) if after != state]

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
