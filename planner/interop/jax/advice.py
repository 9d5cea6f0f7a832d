"""Find a few constraints that make XLA move less, by compiling them.

The plan says which layout a value should have, but XLA may answer a constraint by doing something
worse elsewhere. So the plan only proposes, and a constraint is kept if the compiled bytes fall.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from planner.graph import GraphPlan
from planner.graph.cuts import Axes
from planner.graph.description import Value
from planner.graph.structure import reach
from planner.interop.jax.hlo_traffic import Traffic
from planner.interop.jax.places import Place
from planner.interop.jax.sites import Site

Dims = tuple[Axes, ...]
Line = tuple[Place, Dims]
Advice = dict[Place, Dims]

LINES_FOR_A_LAYER = 5
WORTHWHILE = 0.01  # the least share of the remaining bytes that a line must save


def proposals(
    plan: GraphPlan, values: Mapping[Any, Value], sites: Mapping[Place, Site]
) -> dict[Place, list[Dims]]:
    """Return the layouts to try at each site: those that the plan gives it, and the usual one."""
    readers, (_, reached) = plan.graph.readers(), reach(plan.graph)

    def settled(value: Value) -> Iterator[Dims]:
        """Yield the layouts in which a value is read or made, once its addends are summed."""
        cuts = [plan.strategies[op].operands[slot] for op, slot in readers[value.index]]
        whole = [cut.dims for cut in (*cuts, plan.cut_of(value)) if not cut.partial]
        yield from whole
        if not whole and readers[value.index]:
            first_reader, _ = readers[value.index][0]
            for result in plan.graph.ops[first_reader].results[:1]:
                if result.shape == value.shape:
                    yield from settled(result)

    def propagated(value: Value) -> Dims:
        """Give each axis to the first dim that it reaches, as people do: the batch comes first."""
        dims: list[Axes] = []
        for axes in reached[value.index]:
            dims.append(tuple(axis for axis in axes if not any(axis in own for own in dims)))
        return tuple(dims)

    found = {}
    for place, site in sites.items():
        own = [values[var] for var in site.results if var in values]
        if own and own[0].shape:
            votes = Counter(dims for value in own for dims in settled(value))
            planned = [dims for dims, _ in votes.most_common(2)]
            usual = [] if site.is_weight else [propagated(own[0])]
            found[place] = list(dict.fromkeys([*planned[:1], *usual, *planned[1:]]))
    return found


class Search:
    """Looks for advice in two ways: by adding lines one at a time, and by thinning out many."""

    def __init__(
        self,
        compile_with: Callable[[Advice], Traffic],
        unadvised: Traffic,
        sites: Mapping[Place, Site],
        proposed: Mapping[Place, list[Dims]],
        needed: int,
    ) -> None:
        self._compile, self._sites, self._proposed = compile_with, sites, proposed
        self._needed = needed
        # Repeated layers share their lines. An embedding with its loss is a layer of another kind.
        has_lookup = any(site.is_lookup for site in sites.values())
        self._most_lines = LINES_FOR_A_LAYER * (2 if has_lookup else 1)
        self.advice: Advice = {}
        self.unadvised = self.best = unadvised
        self._known: dict[frozenset[Line], Traffic] = {frozenset(): self.best}
        self._failures: Counter[Line] = Counter()

    def run(self, compiles: int) -> None:
        """Improve `advice` until XLA moves about what is needed, or for so many compiles."""
        self._add_lines(compiles * 0.35, 0.15)  # there is room for few lines, so large gains first
        # Some lines help only together, so all of the plan's are tried at once, if enough compiles
        # are left to thin them out.
        every = {at: own[0] for at, own in self._proposed.items() if self._sites[at].is_anchor}
        enough = self.best.nbytes * (1 - WORTHWHILE)
        if not self._is_done(compiles - len(every) - 1) and self._nbytes(every) < enough:
            self._offer(self._thinned(every, compiles), 1 - WORTHWHILE)
        self._add_lines(compiles * 0.7, 0.15)
        self._failures.clear()
        self._add_lines(compiles * 0.9, 0)
        self._offer(self._thinned(self.advice, compiles), 1 + WORTHWHILE)

    def _is_done(self, compiles: float) -> bool:
        return len(self._known) > compiles or self.best.nbytes * (1 - WORTHWHILE) <= self._needed

    def _nbytes(self, advice: Advice) -> float:
        """Return what XLA moves. Repeating a matmul also saves traffic, and counts as no help."""
        if (key := frozenset(advice.items())) not in self._known:
            self._known[key] = self._compile(advice)
        found = self._known[key]
        is_lean = found.matmul_flops <= self.unadvised.matmul_flops * 1.001
        return found.nbytes if is_lean else math.inf

    def _offer(self, advice: Advice, share: float) -> bool:
        """Take some advice if it leaves less than a share of the present bytes."""
        below = min(self.best.nbytes * share, self.unadvised.nbytes)
        if self._nbytes(advice) >= below:
            return False
        self.advice, self.best = advice, self._known[frozenset(advice.items())]
        return True

    def _add_lines(self, compiles: float, least_share: float) -> None:
        """Add each line that saves at least a share of what is still wasted."""
        tried: set[Line] = set()  # on top of the present advice
        while not self._is_done(compiles):
            lines = [
                (place, dims)
                for place, own in self._proposed.items()
                if place in self.advice or len(self.advice) < self._most_lines
                for dims in own
                if (place, dims) not in tried and self.advice.get(place) != dims
            ]
            if not lines:
                return
            place, dims = line = self._most_promising(lines, tried)
            saving = max(least_share * (1 - self._needed / self.best.nbytes), WORTHWHILE)
            if self._offer(self.advice | {place: dims}, 1 - saving):
                tried.clear()
            else:
                tried.add(line)
                self._failures[line] += 1

    def _thinned(self, advice: Advice, compiles: int) -> Advice:
        """Drop the lines that do nothing, several at a time, and then the weakest of too many."""

        def without(places: Collection[Place]) -> Advice:
            return {at: dims for at, dims in advice.items() if at not in places}

        worth: dict[Place, float] = {}  # how many times more XLA moves without the line
        for count in [n for n in (8, 3) if 2 * n < len(advice)] + [1]:
            places = sorted(advice, key=lambda at: not self._sites[at].is_weight)
            for start in range(0, len(places), count):
                if len(self._known) >= compiles:
                    break
                group = places[start : start + count]
                growth = self._nbytes(without(group)) / max(self._nbytes(advice), 1)
                worth |= dict.fromkeys(group, growth)
                if growth <= 1 + WORTHWHILE / 5:
                    advice = without(group)
        return without(sorted(advice, key=lambda at: -worth.get(at, 1))[self._most_lines :])

    def _most_promising(self, lines: list[Line], failed: Collection[Line]) -> Line:
        alike = Counter(tuple(filter(None, dims)) for _, dims in failed)
        sent: dict[Place | None, float] = defaultdict(float)
        for collective in self.best.collectives:
            sent[collective.place] += collective.nbytes

        def promise(line: Line) -> float:
            """Much is sent at or beside the line's place, and its like has not failed."""
            place, dims = line
            site = self._sites[place]
            near = sent[place] + sum(sent[other] for other in sorted(site.neighbours)) / 2
            doubt = 6 ** self._failures[line] * 1.5 ** self._proposed[place].index(dims)
            doubt *= 1.5 ** alike[tuple(filter(None, dims))]
            if site.is_lookup:  # its layout spreads through a whole model
                near += self.best.nbytes
            return float((near + self.best.nbytes / 20) / doubt / (1 if site.is_anchor else 20))

        return max(lines, key=promise)
