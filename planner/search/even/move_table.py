"""What searches keep and share: a tensor's states and prices, and the moves toward each target.

Nothing here depends on where a search starts. So the searches of one `cost_matrix`, or the legs of
one detour, get the answers that they would alone, and only get them sooner.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from placements import Layout
from planner.search.even.bounds import Goal
from planner.search.even.class_moves import ClassMoves, Move
from planner.search.even.partial_moves import AVG, may_overflow
from planner.search.even.pricing import ByTime, ByTraffic
from planner.search.even.states import REPLICATED, Space, State
from planner.search.even.subset_moves import SubsetMoves
from planner.search.request import EXCHANGES, Request
from planner.steps.kinds import KINDS, LOCAL_KINDS

MOST_MOVES = 4_000  # from one state
_GROWING = {name for name, kind in KINDS.items() if kind.gathers and not kind.scatters}


class Offer(NamedTuple):
    """A safe move from some state, with what the search needs to know of it."""

    move: Move
    cost: int
    final: bool  # if not, the cost is a lower bound
    is_exchange: bool
    is_collective: bool
    grown: int  # the elements in a shard after a move that makes it larger, and else 0


class MoveTable:
    """One set of moves toward one goal, priced, and the bound on what remains from each state."""

    def __init__(self, market: Market, goal: Goal, *, subsets: bool = False) -> None:
        self.goal, self._market = goal, market
        self._subsets = subsets
        self._moves: tuple[ClassMoves, ClassMoves | SubsetMoves] | None = None
        self._offers: dict[tuple[State, bool], tuple[list[Offer], bool]] = {}
        self.bounds: dict[State, tuple[int, int]] = {}

    def remaining(self, state: State) -> tuple[int, int]:
        """Return lower bounds on the cost to the goal, and on the collectives at that cost."""
        if (found := self.bounds.get(state)) is None:
            found = self.bounds[state] = self._market.pricing.remaining(self.goal, state)
        return found

    def offers(self, state: State, exchange: bool) -> tuple[list[Offer], bool]:
        """Return the moves from a state, and whether the tensor was too small for a spare."""
        if (found := self._offers.get((state, exchange))) is None:
            if self._moves is None:
                levels = self._market.pricing.levels
                classes = ClassMoves(self.goal, levels)
                subsets = self._subsets and SubsetMoves(self.goal, links_differ=any(levels))
                self._moves = classes, subsets or classes
            classes, regular = self._moves
            classes.choose.cramped = False
            moves: Iterable[Move] = itertools.islice(regular.regular(state), MOST_MOVES)
            if exchange:
                moves = itertools.chain(moves, classes.exchanges(state))
            found = self._offers[state, exchange] = (
                self._priced(state, moves),
                classes.choose.cramped,
            )
        return found

    def _priced(self, state: State, moves: Iterable[Move]) -> list[Offer]:
        space, price = self.goal.space, self._market.pricing.price
        offers = []
        for move in moves:
            kind = move.kind
            if not (space.short_range and may_overflow(state, kind, move.state)):
                cost, final = price(state, move)
                grown = space.shard(move.state) if kind in _GROWING else 0
                offers.append(
                    Offer(move, cost, final, kind in EXCHANGES, kind not in LOCAL_KINDS, grown)
                )
        return offers


class Market:
    """One space, the prices of its moves under one request, and its tables of moves."""

    def __init__(self, space: Space, request: Request) -> None:
        self.space, self.request = space, request
        self.pricing = ByTime(space, request.topology) if request.topology else ByTraffic(space)
        self.exact: dict[tuple[State, Move], int] = {}  # the moves whose steps were built to know
        self.states: dict[Layout, State] = {}
        self._tables: dict[tuple[State, bool, bool], MoveTable] = {}

    def table(self, start: State, target: State, *, subsets: bool = False) -> MoveTable:
        """Return the table for a pair. Subset moves are of the regular kinds only."""
        key = target, AVG in start, subsets
        if (found := self._tables.get(key)) is None:
            goal = Goal.of(
                self.space,
                target,
                regular_only=subsets or not self.request.exchange,
                as_replicas=REPLICATED if AVG in start else AVG,
            )
            found = self._tables[key] = MoveTable(self, goal, subsets=subsets)
        return found
