"""Cut layers into pp * vpp segments so that the heaviest stage is lightest.

Segments visit the stages in a loop or in a V. Costs are exact integers. With one chunk a stage,
bisection solves it. With more, annealing finds a good answer, and then a depth-first search finds
better ones until it proves that there are none or runs out of steps. Budgets count steps, so
results repeat.
"""

from __future__ import annotations

import bisect
import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from planner.pipeline.chunks import even_shares, stage_of_segment

ANNEALING_STEPS = 400_000
SEARCH_STEPS = 1_500_000
_QUICK_SEARCH_STEPS = 20_000


class Balanced(NamedTuple):
    """The segments' edges, from 0 to the number of layers, and a floor for the heaviest stage."""

    edges: list[int]
    floor: int


def stage_loads(prefix: list[int], edges: list[int], pp: int, order: str = "loop") -> list[int]:
    """Return each stage's cost, given the running totals of the layers' costs."""
    loads = [0] * pp
    for j, (start, stop) in enumerate(itertools.pairwise(edges)):
        loads[stage_of_segment(j, pp, order)] += prefix[stop] - prefix[start]
    return loads


def balanced(costs: list[int], pp: int, vpp: int, order: str = "loop") -> Balanced:
    """Return the best segments found. They are proven best if they meet the floor."""
    search = _Search(costs, pp, vpp, order)
    prefix, count = search.prefix, pp * vpp

    def heaviest(edges: list[int]) -> int:
        return max(stage_loads(prefix, edges, pp, order))

    best = _least_segment(prefix, count)
    if vpp == 1 or pp == 1:
        return Balanced(best, heaviest(best))
    dealt = list(itertools.accumulate(even_shares(len(costs), count), initial=0))
    best, floor = min(best, dealt, key=heaviest), search.floor()
    for steps in (_QUICK_SEARCH_STEPS, SEARCH_STEPS):
        if steps == SEARCH_STEPS and floor < heaviest(best):
            best = _annealed(prefix, best, pp, order, floor)
        search.steps = steps
        while floor < heaviest(best) and search.steps > 0:
            if better := search.within(heaviest(best) - 1):
                best = better
            elif search.steps > 0:
                floor = heaviest(best)
    return Balanced(best, floor)


def _least_segment(prefix: list[int], count: int) -> list[int]:
    """Return the edges of `count` segments of which the heaviest is lightest."""
    layers = len(prefix) - 1

    def greedy(limit: int) -> list[int]:
        edges = [0]
        for left in reversed(range(count)):
            reach = bisect.bisect_right(prefix, prefix[edges[-1]] + limit) - 1
            edges.append(min(reach, layers - left))
        return edges

    low, high = max(b - a for a, b in itertools.pairwise(prefix)), prefix[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if greedy(middle)[-1] == layers else (middle + 1, high)
    return _levelled(prefix, greedy(low))


def _levelled(prefix: list[int], edges: list[int]) -> list[int]:
    """Even out neighbours, since the greedy cut leaves the last segments nearly empty."""
    for _ in range(ANNEALING_STEPS // len(edges) + 1):
        before = list(edges)
        for j in reversed(range(1, len(edges) - 1)):
            start, stop = edges[j - 1], edges[j + 1]
            both = prefix[start] + prefix[stop]
            near = bisect.bisect_left(prefix, both // 2, start + 1, stop - 1)
            choices = [edges[j], near, max(near - 1, start + 1), min(near + 1, stop - 1)]
            edges[j] = min(choices, key=lambda edge: abs(2 * prefix[edge] - both))
        if edges == before:
            break
    return edges


def _annealed(prefix: list[int], start: list[int], pp: int, order: str, floor: int) -> list[int]:
    """Shift runs of edges by one layer, which moves a layer's worth from one segment to another."""
    rng = random.Random(0)
    layers, count = len(prefix) - 1, len(start) - 1
    typical = max(prefix[-1] // layers, 1)
    edges, best = list(start), start
    loads = stage_loads(prefix, edges, pp, order)
    stages = [stage_of_segment(j, pp, order) for j in range(count)]
    least = max(loads)

    def energy(load: int) -> float:
        over = (load - floor) / typical
        return over * over + 2 * over if over > 0 else 0.0

    steps = 0
    while steps < ANNEALING_STEPS and least > floor:
        first = rng.randrange(1, count)
        last = min(count - 1, first + int(rng.random() ** 3 * min(2 * pp, 64)))
        shift = rng.choice((-1, 1))
        steps += 2 + (last - first) // 2
        if edges[first] + shift <= edges[first - 1] or edges[last] + shift >= edges[last + 1]:
            continue
        changed: dict[int, int] = {}
        for j in range(first, last + 1):
            gain = prefix[edges[j] + shift] - prefix[edges[j]]
            before, after = stages[j - 1], stages[j]
            changed[before] = changed.get(before, loads[before]) + gain
            changed[after] = changed.get(after, loads[after]) - gain
        rise = sum(energy(load) - energy(loads[stage]) for stage, load in changed.items())
        heat = 0.6 * (1 - steps * 4 / ANNEALING_STEPS % 1) ** 2 + 0.01  # four coolings
        if rise <= 0 or rng.random() < math.exp(-rise / heat):
            edges[first : last + 1] = [edge + shift for edge in edges[first : last + 1]]
            for stage, load in changed.items():
                loads[stage] = load
            if max(changed.values()) < least and max(loads) < least:
                best, least = list(edges), max(loads)
    return best


class _Search:
    """Finds segments that keep every stage within a limit. Limits must only ever fall."""

    def __init__(self, costs: list[int], pp: int, vpp: int, order: str) -> None:
        self.prefix = list(itertools.accumulate(costs, initial=0))
        self._costs, self._pp, self._vpp = costs, pp, vpp
        self._stages = [stage_of_segment(j, pp, order) for j in range(pp * vpp)]
        self._lightest = list(itertools.accumulate(reversed(costs), min))[::-1]
        self._dead: set[tuple[int, ...]] = set()
        self.steps = 0

    def floor(self) -> int:
        """Return a cost that some stage must reach."""
        pp, ordered = self._pp, sorted(self._costs, reverse=True)
        prefix = list(itertools.accumulate(ordered, initial=0))
        found = -(-prefix[-1] // pp)
        # Of the k * pp + 1 heaviest layers, some stage has k + 1. It also has vpp layers in all.
        for k in range(-(-len(ordered) // pp)):
            crowded = prefix[k * pp + 1] - prefix[k * pp - k]
            others = prefix[-1] - prefix[len(ordered) - max(self._vpp - k - 1, 0)]
            found = max(found, crowded + others)
        return found

    def within(self, limit: int) -> list[int] | None:
        """Return edges, or None if there are none or `steps` ran out."""
        pp, count = self._pp, self._pp * self._vpp
        edges, loads = [0], [0] * pp
        trail = [self._choices(0, 0, loads, limit)]
        while trail and self.steps > 0:
            del edges[len(trail) :]
            if (stop := next(trail[-1], None)) is None:
                trail.pop()
                continue
            edges.append(stop)
            if len(edges) > count:
                return edges
            trail.append(self._choices(len(trail), stop, loads, limit))
        return None

    def _choices(self, j: int, start: int, loads: list[int], limit: int) -> Iterator[int]:
        """Yield where segment j could stop. While it waits, `loads` includes that segment."""
        pp, prefix, left = self._pp, self.prefix, self._pp * self._vpp - j
        layers, stage = len(prefix) - 1, self._stages[j]
        self.steps -= 4 + pp // 2
        state = (j, start, *(loads if left >= pp else [loads[to] for to in self._stages[j:]]))
        if state in self._dead or not self._has_room(j, start, loads, limit):
            return
        before = loads[stage]
        reach = bisect.bisect_right(prefix, prefix[start] + limit - before) - 1
        stops = range(start + 1 if left > 1 else layers, min(reach, layers - left + 1) + 1)
        fair = prefix[start] + (limit - before) // -(-left // pp)
        self.steps -= len(stops)
        for stop in sorted(stops, key=lambda stop: (abs(prefix[stop] - fair), -stop)):
            loads[stage] = before + prefix[stop] - prefix[start]
            yield stop
        loads[stage] = before
        self._dead.add(state)

    def _has_room(self, j: int, start: int, loads: list[int], limit: int) -> bool:
        """Tell whether the stages could take the rest: its cost, its count, and a layer a chunk."""
        pp, lightest = self._pp, self._lightest[start]
        laps = self._vpp - j // pp
        room = layers = 0
        last, lap = self._stages[-1], j - j % pp
        for place, stage in enumerate(self._stages[lap : lap + pp]):
            chunks = laps - 1 if place < j % pp else laps  # those that it has yet to fill
            if chunks:
                load = loads[stage]
                spare = limit - load
                if stage == last:  # it is sure to get the last layer, which is often the heaviest
                    spare -= self._costs[-1] - lightest
                if spare < chunks * lightest:
                    return False
                room += limit - load
                layers += spare // lightest if lightest else len(self._costs)
        return room >= self.prefix[-1] - self.prefix[start] and layers >= len(self._costs) - start
