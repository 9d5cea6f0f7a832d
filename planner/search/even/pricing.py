"""The cost of a move, and a lower bound on the cost that remains: in bytes, or in time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from planner.cost.algorithms import Loads
from planner.cost.estimate import rates, step_ticks, ticks
from planner.cost.topology import Topology
from planner.search.even.bounds import Goal, exchange_traffic
from planner.search.even.class_moves import Move
from planner.search.even.digit_loads import DigitLoads
from planner.search.even.link_hints import LinkHints, link_hints
from planner.search.even.partial_moves import AVG
from planner.search.even.situations import summary_toward
from planner.search.even.states import Space, State
from planner.search.even.time_bounds import TimeBounds
from planner.search.memory import WeighedCache
from planner.steps.kinds import KINDS, LOCAL_KINDS
from planner.steps.seating import Seating, seating_of
from planner.steps.step import Step

# A move's cost, and whether that is final. If not, it is a lower bound, and the step must be built.
Price = tuple[int, bool]
_FREE = 0, True
MOST_KNOWN = 30_000  # bounds and prices that are kept between calls, which is about 10 MiB


class _Known(NamedTuple):
    """What is slow to work out for tensors of one size on one network, by summary."""

    bounds: dict[Hashable, tuple[int, int]]
    counted: dict[Hashable, int]  # the times of moves that have no closed form


_known = WeighedCache(
    lambda *what: _Known({}, {}),
    lambda known: len(known.bounds) + len(known.counted),
    MOST_KNOWN,
)


class ByTraffic:
    """Prices in bytes, worked out from the states alone, with no loop over the ranks."""

    is_symmetric = True  # whether prices stay the same when factors of one level change places
    is_exact = True  # whether prices are those of the real steps, and not estimates
    effort = 1  # the work that trying one move counts as
    hints = LinkHints()

    def __init__(self, space: Space) -> None:
        self.space, self.itemsize = space, space.dtype.itemsize
        self.levels: Sequence[int] = [0] * len(space.spans)

    def traffic(self, before: State, move: Move) -> Price:
        """Return a move's traffic in bytes."""
        if move.kind in LOCAL_KINDS:
            return _FREE
        if (kind := KINDS[move.kind]).even_traffic is None:
            elements, final = exchange_traffic(self.space, before, move.state)
            return elements * self.itemsize, final
        shard, members = self.space.shard(before), self.space.group_size(move.factors)
        return kind.even_traffic(shard, members) * self.itemsize, True

    price = traffic

    def counted(self, before: State, move: Move, step: Callable[[], Step]) -> int:
        """Return the cost of a move whose price is not final, given how to build its step."""
        return step().traffic_bytes

    def bounds_toward(self, goal: Goal) -> Callable[[State], tuple[int, int]]:
        """Return what gives lower bounds on a state's cost, and on the collectives at that cost."""
        return partial(self._remaining, goal)

    def _remaining(self, goal: Goal, state: State) -> tuple[int, int]:
        gap = goal.gap(state)
        least = goal.least_traffic(gap)
        return least * self.itemsize, max(least > 0, goal.least_steps(state, gap))


class ByTime(ByTraffic):
    """Prices in ticks on a topology, worked out from the digits.

    They are exact if the mesh lines up with the nodes. On x=2,y=2 with two ranks in a node it does,
    as a node is one value of x. On x=6,y=4 with eight in a node it does not, as some groups along
    each factor of x leave a node. Prices are then estimates, for nodes of four that hold y alone.
    """

    def __init__(self, space: Space, topology: Topology) -> None:
        super().__init__(space)
        self._topology, self.effort = topology, 2 + len(space.spans) * 2 // 3
        seating = seating_of(space.mesh.rank_ids, topology.units)
        self.levels = levels = seating.levels(space.spans)
        units = [
            space.group_size(f for f, own in enumerate(levels) if own <= tier)
            for tier in range(len(seating.crossed))
        ]
        counts = [seating.unit_count(unit) for unit in seating.crossed]
        self.is_exact = all(count * ranks == seating.size for count, ranks in zip(counts, units))
        # Only ranks that come in order make runs of neighbours that are longer than those units.
        has_longer_runs = isinstance(seating.rank_ids, range) and not self.is_exact
        real = seating.crossed if has_longer_runs else units
        self._digits = DigitLoads(space, levels, real)
        self.bounds = TimeBounds(space, topology, levels, units, real[0] if real else 0)
        self.known = _known(seating.rank_ids, space.spans, space.elements, self.itemsize, topology)
        # For a bound, factors are alike if they have one level and one size.
        sorts = list(zip(levels, space.radices))
        if (border := self.bounds.border) is not None:
            sorts[border] = 0, 0  # which is like no other
        self._alike = [sorts.index(sort) for sort in sorts]
        self.hints = link_hints(topology)
        self.is_symmetric = self.is_exact and all(_pairing_is_free(topology, seating))
        self._times: dict[Hashable, int] = {}
        self._collectives: dict[tuple[str, int, tuple[int, ...]], Price] = {}

    def price(self, before: State, move: Move) -> Price:
        """Return a move's time, or a lower bound if that depends on which ranks send to which."""
        if move.kind in LOCAL_KINDS:
            return _FREE
        if not move.factors:
            return self._free_move(before, move)
        key = move.kind, self.space.shard(before), move.factors
        if (found := self._collectives.get(key)) is None:
            found = self._collectives[key] = self._collective(*key)
        return found

    def counted(self, before: State, move: Move, step: Callable[[], Step]) -> int:
        """Return the time of a move's `step`, which is built only if none like it has been."""
        summary = summary_toward(self.space, move.state, range(len(before)))(before)
        if summary is None or (found := self.known.counted.get((move.kind, summary))) is None:
            found = self.known.counted[move.kind, summary] = step_ticks(step(), self._topology)
        return found

    def _collective(self, name: str, shard: int, factors: tuple[int, ...]) -> Price:
        pairs, spread = self._digits.collective(factors)
        kind, peers = KINDS[name], spread.members - 1
        piece = shard // spread.members if kind.scatters or kind.returns else shard
        piece *= self.itemsize * kind.passes
        final = not kind.returns or shard % spread.members == 0  # else its shares differ in size
        time = ticks(self._topology, name, pairs.times(piece), peers, 1, spread, piece * peers)
        return time, final or not self.is_exact

    def _free_move(self, before: State, move: Move) -> Price:
        """Price a permute or an exchange."""
        kind, after, _ = move
        if KINDS[kind].even_traffic:
            least, most = (self._time(kind, at, 1) for at in self._digits.permute(before, after))
            return (least, least == most) if self.is_exact else (most, True)
        loads, peers, final = self._digits.exchange(before, after)
        return self._time(kind, loads, peers), final or not self.is_exact

    def _time(self, kind: str, loads: Loads, peers: int) -> int:
        if (found := self._times.get(key := (kind, peers, *loads.links, *loads.ranks))) is None:
            found = self._times[key] = ticks(
                self._topology, kind, loads.times(self.itemsize), peers
            )
        return found

    def bounds_toward(self, goal: Goal) -> Callable[[State], tuple[int, int]]:
        if AVG in goal.target:  # the bound then depends on the start too; see `Goal.as_replicas`
            return partial(self._remaining, goal)
        summary, known = self.summary_toward(goal.target), self.known.bounds

        def remaining(state: State) -> tuple[int, int]:
            if (key := summary(state)) is None:
                return self._remaining(goal, state)
            if (found := known.get(key)) is None:
                found = known[key] = self._remaining(goal, state)
            return found

        return remaining

    def summary_toward(self, target: State) -> Callable[[State], Hashable]:
        """Return what gives the key of a state's bound in `known.bounds`."""
        return summary_toward(self.space, target, self._alike)

    def _remaining(self, goal: Goal, state: State) -> tuple[int, int]:
        least = self.bounds.remaining(goal, state)
        return least, int(least > 0)


def _pairing_is_free(topology: Topology, seating: Seating) -> Iterator[bool]:
    """Tell, for each way across nodes, whether a permute's time ignores how many ranks take it.

    It does if a rank's own share of the way is its slowest part, as with one card for each GPU.
    """
    levels = rates(topology, "permute")
    for inner, outer, unit in zip(levels, levels[1:], seating.crossed):
        slowest = max(inner.per_byte, inner.per_rank_byte, outer.per_byte * unit)
        yield outer.per_rank_byte >= slowest and outer.latency >= inner.latency
