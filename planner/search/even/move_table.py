"""What searches keep and share: a tensor's states and prices, and the moves toward each target.

Nothing here depends on who asked first. So the searches of one `cost_matrix` get the answers that
they would alone, and only get them sooner.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from placements import Layout
from placements.kept import kept
from planner.cost.estimate import step_cost
from planner.search.even.bounds import Goal
from planner.search.even.class_moves import ClassMoves, Move
from planner.search.even.partial_moves import AVG, may_overflow
from planner.search.even.pricing import ByTime, ByTraffic
from planner.search.even.states import REPLICATED, Space, State
from planner.search.even.subset_moves import SubsetMoves
from planner.search.memory import OnDemand
from planner.search.request import EXCHANGES, Request
from planner.steps.kinds import KINDS, LOCAL_KINDS
from planner.steps.step import Step, priced_step

FEW_FACTORS = 3  # across nodes, a mesh of more prime factors gets a narrower search
MOST_MOVES = 4_000  # from one state
_GROWING = {name for name, kind in KINDS.items() if kind.gathers and not kind.scatters}

# A safe move from some state; its cost; whether that is exact, and not only a lower bound; whether
# it is an exchange; whether it communicates; and the elements in a shard after it, if it grows.
PricedMove = tuple[Move, int, bool, bool, bool, int]


class PricedMoves(NamedTuple):
    """The moves from one state."""

    each: list[PricedMove]
    lacks_spares: bool  # whether the tensor was too small for a spare
    finish: float  # the least exact cost of a move to the target, or infinity


class PricedSpace:
    """One space, and the prices of its moves, which are the same with exchanges and without."""

    def __init__(self, space: Space, request: Request) -> None:
        self.space, self.request = space, request
        self.pricing = ByTime(space, request.topology) if request.topology else ByTraffic(space)
        self.crosses_nodes = any(self.pricing.levels)
        self.lock = threading.Lock()  # for the one flag that threads could confuse: `lacks_spares`
        self.weight = 0  # about how many moves its tables hold

    def step(self, before: State, move: Move, ends: tuple[Layout, Layout]) -> Step:
        """Return a move as a step between the layouts that its two states stand for."""
        traffic, final = self.pricing.traffic(before, move)
        tiers = self.request.tiers
        # Replicas share their sending node by node, which the closed form does not follow.
        by_node = self.crosses_nodes and KINDS[move.kind].shares_sending and REPLICATED in before
        if final and not by_node:
            return self.request.best_form(priced_step(move.kind, *ends, tiers, traffic))
        return Step(move.kind, *ends, tiers)

    def exact_cost(self, before: State, move: Move, custom: bool) -> int:
        """Return the cost of a move that has no closed form, by building its step."""
        layout, tiers = self.space.layout, self.request.tiers
        if custom:
            step = self.step(before, move, (layout(before), layout(move.state)))
            return step_cost(step, self.request.topology)
        return self.pricing.counted(
            before, move, lambda: Step(move.kind, layout(before), layout(move.state), tiers)
        )


class MoveTable:
    """One set of moves toward one goal, priced, and the bound on what remains from each state."""

    def __init__(self, priced: PricedSpace, goal: Goal, *, subsets: bool = False) -> None:
        self.goal, self.priced, self._subsets = goal, priced, subsets
        self._by_state: dict[tuple[State, bool], PricedMoves] = {}
        # Lower bounds on the cost to the goal, and on the collectives at that cost.
        self.remaining = OnDemand(priced.pricing.bounds_toward(goal))
        # On a large mesh, many states differ only in which spare, or which of some like factors,
        # plays a part. They have one summary, and a pass goes on from only one of them.
        self.summaries: OnDemand[State, Hashable] | None = None
        pricing, is_large = priced.pricing, len(goal.target) > FEW_FACTORS
        if isinstance(pricing, ByTime) and is_large and not (subsets or priced.request.collectives):
            summary = pricing.summary_toward(goal.target)
            self.summaries = OnDemand(lambda state: summary(state) or state)
        self.answers: dict[Any, Any] = {}  # what searches have found, for `EvenSearch` to keep

    @kept
    def _moves(self) -> tuple[ClassMoves, ClassMoves | SubsetMoves]:
        classes = ClassMoves(self.goal, self.priced.pricing.levels, self.priced.pricing.hints)
        if self._subsets:
            return classes, SubsetMoves(self.goal, links_differ=self.priced.crosses_nodes)
        return classes, classes

    @kept
    def regular(self) -> MoveTable:
        """The table for a search with no exchanges. It shares the moves that this one has built."""
        table = MoveTable(self.priced, self.goal._replace(regular_only=True))
        table._by_state, table._moves = self._by_state, self._moves
        if self.priced.request.topology:  # only a bound in bytes is higher without exchanges
            table.remaining, table.summaries = self.remaining, self.summaries
        return table

    def moves_from(self, state: State, exchange: bool) -> PricedMoves:
        """Return the moves from a state, with the exchanges if `exchange`."""
        if (found := self._by_state.get((state, exchange))) is None:
            work_out = self._with_exchanges if exchange else self._without_exchanges
            found = self._by_state[state, exchange] = work_out(state)
        return found

    def _without_exchanges(self, state: State) -> PricedMoves:
        with self.priced.lock:
            classes, regular = self._moves
            classes.choose.lacks_spares = False
            moves = list(itertools.islice(regular.regular(state), MOST_MOVES))
            lacks_spares = classes.choose.lacks_spares
        each, finish = self._priced(state, moves)
        return PricedMoves(each, lacks_spares, finish)

    def _with_exchanges(self, state: State) -> PricedMoves:
        regular, lacks_spares, least = self.moves_from(state, False)
        exchanges = self._moves[0].exchanges(state, [priced[0] for priced in regular])
        each, finish = self._priced(state, exchanges)
        return PricedMoves(regular + each, lacks_spares, min(least, finish))

    def _priced(self, state: State, moves: Iterable[Move]) -> tuple[list[PricedMove], float]:
        space, target, price = self.goal.space, self.goal.target, self.priced.pricing.price
        each: list[PricedMove] = []
        finish = math.inf
        for move in moves:
            kind, after, _ = move
            if kind in LOCAL_KINDS:
                cost, final = 0, True
                each.append((move, cost, final, False, False, 0))
            elif space.short_range and may_overflow(state, kind, after):
                continue
            else:
                cost, final = price(state, move)
                grown = space.shard(after) if kind in _GROWING else 0
                each.append((move, cost, final, kind in EXCHANGES, True, grown))
            if final and cost < finish and after == target:
                finish = cost
        self.priced.weight += len(each)
        return each, finish


class Tables:
    """A priced space's tables of moves, each made when it is first needed."""

    def __init__(self, priced: PricedSpace) -> None:
        self.priced = priced
        self._tables: dict[tuple[State, bool, bool], MoveTable] = {}

    def of(self, start: State, target: State, *, subsets: bool = False) -> MoveTable:
        """Return the table for a pair. Subset moves are of the regular kinds only."""
        key = target, AVG in start, subsets
        if (found := self._tables.get(key)) is None:
            as_replicas = REPLICATED if AVG in start else AVG
            goal = Goal.of(self.priced.space, target, regular_only=subsets, as_replicas=as_replicas)
            found = self._tables[key] = MoveTable(self.priced, goal, subsets=subsets)
        return found
