"""One pass of A* over the states of a space, with one table of moves."""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from planner.search.even.class_moves import Move, finishing
from planner.search.even.move_table import MoveTable
from planner.search.even.states import State
from planner.steps.kinds import KINDS

# These limits count the work of one pass, in which trying a move in bytes is 1.
BUDGET = 5_000  # past this, a pass hurries toward the goal, and the plan says so
HURRY = 600  # each time that it has done this much more, it hurries more
BRIEF_BUDGET = 4_000  # the patience of a later pass that has little to gain
GIVE_UP = 16_000  # past this, a pass finds nothing, and the caller goes by way of simpler layouts

Standing = tuple[int, bool, int]  # what paths compare by: cost, any exchange, then collectives
# A path in the queue: its standing, its length, its last move, whether that move's price is exact
# and not only a lower bound, and the path before that move. Plain tuples are the quickest to make.
_Node = tuple[Standing, int, Move, bool, "_Node | None"]


class Path(NamedTuple):
    """The moves from a start to the goal."""

    standing: Standing
    moves: tuple[Move, ...]

    @property
    def steps(self) -> list[Move]:
        """The moves, in which slices that follow one another are one."""
        after = [move.kind for move in self.moves[1:]] + [""]
        return [
            m for m, kind in zip(self.moves, after) if m.kind != kind or not KINDS[kind].is_view
        ]


@dataclass
class Pass:
    """One run of A* from `start`. It owns its queue and its budget."""

    table: MoveTable
    start: State
    rival: Standing | None = None  # what a path must beat
    stopped_early: bool = False  # whether it ran out of budget, so that a cheaper path may exist
    patience: float = math.inf  # past this much work, a later pass stops trying to beat its rival
    # Whether custom collectives count. They may cost less than any bound, so the cost that remains
    # is then taken as 0, as in Dijkstra's search.
    custom: bool = False
    visits: int = 1  # how many paths may go on from one state
    growth: int = 1  # how many times the larger end's shard a shard on the way may be
    lacks_spares: bool = False  # whether it wanted to cut the tensor finer than its shape allows

    def __post_init__(self) -> None:
        goal, space = self.table.goal, self.table.goal.space
        ends = space.shard(self.start), space.shard(goal.target)
        self._largest = space.elements if goal.is_partial else max(ends) * self.growth
        # The cost of the best way known, so that dearer paths are dropped.
        self._enough = self.rival[0] if self.rival else math.inf
        self._queue: list[tuple[tuple[int, ...], int, _Node]] = []
        # The standings of the paths that went on from each state or summary, best first.
        self._seen: dict[Hashable, list[Standing]] = {}
        summaries = self.table.summaries
        self._key_of = tuple if summaries is None else summaries.__getitem__
        self._is_plain = self.visits == 1 and self.table.priced.request.topology is None
        self._order, self._work = itertools.count(), 0
        # The bound on what remains counts for `1 + haste / 4` times its size. With no haste the
        # first path to arrive is the cheapest, and with much the pass heads straight for the goal.
        self._haste = 0

    def solutions(self) -> Iterator[Path]:
        """Yield the paths that reach the goal, best first.

        A path whose last move has only a lower bound for its price waits in the queue at that
        bound. It is priced exactly, which is slow, only if it gets to the front.
        """
        queue, target = self._queue, self.table.goal.target
        self._push(((0, False, 0), 0, Move("", self.start, ()), True, None))
        while queue:
            standing, _, move, final, _ = node = heapq.heappop(queue)[2]
            if self._is_outdone(move.state, standing):
                continue
            if not final:
                self._push(self._priced(node))
            elif move.state == target:
                yield Path(standing, _moves(node)[1:])
            else:
                bisect.insort(self._seen.setdefault(self._key_of(move.state), []), standing)
                self._extend(node)
            if self._work >= min(self.patience, GIVE_UP):
                self.stopped_early = True
                return
            if self._work >= BUDGET + HURRY * self._haste.bit_length() and self._haste < 128:
                self.stopped_early, self._haste = True, self._haste * 2 or 1
                waiting, queue[:] = sorted(queue), []
                for _, _, node in waiting:
                    self._push(node)

    def _is_outdone(self, state: State, standing: Standing) -> bool:
        """Tell whether enough paths that are no worse have already gone on from a state."""
        earlier = self._seen.get(self._key_of(state), ())
        return len(earlier) >= self.visits and earlier[self.visits - 1] <= standing

    def _push(self, node: _Node) -> None:
        """Queue a path by the best standing that it could reach, then by how far it has come."""
        (spent, exchanged, collectives), depth, move, _, _ = node
        cost, steps = (0, 0) if self.custom else self.table.remaining[move.state]
        hope = spent + cost, exchanged, collectives + (1 if exchanged and steps else steps)
        if hope[0] <= self._enough and (self.rival is None or hope < self.rival):
            key = hope[0] + cost * self._haste // 4, exchanged, hope[2], -spent, depth
            heapq.heappush(self._queue, (key, next(self._order), node))

    def _may_exchange(self, exchanged: bool, depth: int) -> bool:
        """Tell whether an exchange is worth trying next."""
        goal = self.table.goal
        if goal.regular_only:
            return False
        if self.table.priced.request.topology:  # two exchanges may each have far fewer peers
            return True
        # With nothing to reduce, one exchange straight from the source has the least possible
        # traffic. A later one matters only as a runner-up.
        reduces = goal.is_partial or min(self.start, default=0) < 0
        return not exchanged and (not depth or reduces or self.visits > 1)

    def _extend(self, node: _Node) -> None:
        """Queue the path with each further move that keeps within the largest shard."""
        (spent, exchanged, collectives), depth, last, _, _ = node
        table = self.table
        # In bytes, the one collective that finishes the job often meets the bound.
        if self._is_plain and (finishing_move := finishing(table.goal, last.state)):
            cost, final = table.priced.pricing.price(last.state, finishing_move)
            if final and cost == table.remaining[last.state][0]:
                standing = spent + cost, exchanged, collectives + 1
                self._enough = min(self._enough, spent + cost)
                self._push((standing, depth + 1, finishing_move, True, node))
                return
        exchange = self._may_exchange(exchanged, depth)
        moves, lacks_spares, finish = table.moves_from(last.state, exchange)
        self.lacks_spares |= lacks_spares
        self._work += (5 + len(moves)) * table.priced.pricing.effort
        passed = {move.state for move in _moves(node)} if self.visits > 1 else ()
        customs = {own.kind for own in table.priced.request.collectives} if self.custom else ()
        if self.visits == 1 and not self.custom:
            self._enough = min(self._enough, spent + finish)
        room, largest = self._enough - spent, self._largest
        for move, cost, final, is_exchange, is_collective, grown in moves:
            if customs and move.kind in customs:
                cost, final = 0, False
            if cost <= room and grown <= largest and not (passed and move.state in passed):
                standing = spent + cost, exchanged or is_exchange, collectives + is_collective
                if not self._is_outdone(move.state, standing):
                    self._push((standing, depth + 1, move, final, node))

    def _priced(self, node: _Node) -> _Node:
        """Return a path with the exact cost of its last move in place of the lower bound."""
        (_, exchanged, collectives), depth, move, _, parent = node
        assert parent is not None
        (spent, _, _), _, last, _, _ = parent
        priced = self.table.priced
        self._work += 50 + priced.space.mesh.size // 16  # this takes arrays over all the ranks
        standing = spent + priced.exact_cost(last.state, move, self.custom), exchanged, collectives
        return standing, depth, move, True, parent


def _moves(node: _Node | None) -> tuple[Move, ...]:
    """Return the moves of a path. The first is no real move, and has the start as its state."""
    moves = []
    while node is not None:
        _, _, move, _, node = node
        moves.append(move)
    return tuple(reversed(moves))
