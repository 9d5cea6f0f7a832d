"""Choose the fit that is cheapest to reach and compute. This serves einsum and all other ops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from placements import Layout
from planner.cost.estimate import TICKS_PER_SECOND
from planner.errors import PlanError
from planner.ops.bounds import least_cost
from planner.ops.factors import OpFactors
from planner.ops.fits import Fit, Fits, Problem, work_of
from planner.plan.value import Plan
from planner.search.request import Request
from planner.search.reshard import cached_plan
from planner.units import bytes_text

MAX_FITS = 5000  # listed on each mesh
MAX_RESHARDS = 250  # planned in all
MANY_RANKS = 64  # on a topology, pricing a reshard loops over ranks, so past this fewer are planned
Pair = tuple[Layout, Layout]


class Choice(NamedTuple):
    """A plan for each operand, and one for each result from where it is computed."""

    inputs: tuple[Plan, ...]
    outputs: tuple[Plan, ...]
    flops: int  # on the busiest rank
    compute_seconds: float | None  # None if the topology, or its absence, gives no rate
    stopped_early: bool


@lru_cache(maxsize=256)
def choose(problem: Problem, request: Request, max_memory: int | None) -> Choice:
    """Return the cheapest choice that needs at most `max_memory` bytes on a rank."""
    fits: list[Fit] = []
    cut_short = False
    for mesh in dict.fromkeys(end.mesh for end in (*problem.operands, *problem.dsts) if end):
        listed = list(itertools.islice(Fits(problem, mesh), MAX_FITS + 1))
        cut_short |= len(listed) > MAX_FITS
        fits += dict.fromkeys(listed)
    if max_memory is not None:
        fits = _within(problem, fits, max_memory)
    choice = _Search(problem, request, max_memory).cheapest(fits)
    return choice._replace(stopped_early=choice.stopped_early or cut_short)


def held_bytes(layouts: Iterable[Layout]) -> int:
    """Return the size of the largest shard of each of these tensors, added up."""
    return sum(layout.largest_size * layout.dtype.itemsize for layout in layouts)


def _within(problem: Problem, fits: list[Fit], limit: int) -> list[Fit]:
    """Return the fits whose shards stay within a limit, or say what the least limit is."""
    ends = max(held_bytes([end]) for end in (*problem.operands, *problem.dsts) if end)
    needs = [max(ends, held_bytes(fit.operands + fit.results)) for fit in fits]
    if (least := min(needs)) > limit:
        raise PlanError(
            f"max_memory is {bytes_text(limit)}, and the op's operands and results need at least "
            f"{bytes_text(least)} on a rank ({least} bytes)"
        )
    return [fit for fit, need in zip(fits, needs) if need <= limit]


def _is_mostly_arithmetic(op: OpFactors) -> bool:
    """Tell a matmul from an op like `a + b`, whose time goes to memory and is not estimated."""
    return op.flops > sum(map(math.prod, op.operand_shapes + op.result_shapes))


class _Search:
    """Price fits in the order of their floors, until no floor is below the best price."""

    def __init__(self, problem: Problem, request: Request, max_memory: int | None) -> None:
        self._op, self._operands, dtypes, self._dsts = problem
        self._request, self._max_memory = request, max_memory
        self._floor = cache(lambda pair: least_cost(pair[0], pair[1], request))
        self._plans: dict[Pair, Plan | None] = {}
        self._costs: dict[Pair, int] = {}
        self._refusal = PlanError("found no layouts in which the operands fit")
        self._axes_in_use = set().union(*map(_axes_in_use, self._operands))
        self._whole_work = work_of(self._op, [factor.length for factor in self._op.factors])
        self._rate = request.topology.flops_for(dtypes[0]) if request.topology else None
        counts = self._rate and _is_mostly_arithmetic(self._op)
        self._ticks_a_flop = round(TICKS_PER_SECOND / self._rate) if self._rate and counts else 0

    def cheapest(self, fits: list[Fit]) -> Choice:
        """Return the best of the fits."""
        ranked = sorted(
            (self._arithmetic(fit), self._tie_break(fit), number) for number, fit in enumerate(fits)
        )
        # Most ops need no traffic. Then the first such fit wins, and few floors are worked out.
        for arithmetic, _, number in ranked:
            if arithmetic > ranked[0][0]:
                break
            pairs = self._pairs(fits[number])
            if not any(map(self._floor, pairs)) and self._price(pairs, 0) == 0:
                return self._choice(fits[number], early=False)
        ranked = sorted(
            (arithmetic + sum(map(self._floor, self._pairs(fits[number]))), tie_break, number)
            for arithmetic, tie_break, number in ranked
        )
        ranks = max(layout.mesh.size for layout in self._operands) if self._request.topology else 1
        budget = MAX_RESHARDS * MANY_RANKS // max(ranks, MANY_RANKS)
        best, chosen, early = None, fits[0], False
        for floor, tie_break, number in ranked:
            if best and (floor, tie_break) >= best:
                break
            if best and len(self._plans) >= budget:
                early = True
                break
            fit = fits[number]
            arithmetic = self._arithmetic(fit)
            cost = self._price(self._pairs(fit), best[0] - arithmetic if best else None)
            if cost is not None and (not best or (arithmetic + cost, tie_break) < best):
                best, chosen = (arithmetic + cost, tie_break), fit
        if not best:
            raise self._refusal
        early |= any(plan.stopped_early for plan in self._plans.values() if plan)
        return self._choice(chosen, early)

    def _choice(self, fit: Fit, early: bool) -> Choice:
        plans = tuple([plan for pair in self._pairs(fit) if (plan := self._plans[pair])])
        seconds = self._arithmetic(fit) / TICKS_PER_SECOND if self._rate else None
        count = len(fit.operands)
        return Choice(plans[:count], plans[count:], self._flops(fit), seconds, early)

    def _flops(self, fit: Fit) -> int:
        return self._op.flops * fit.work // max(self._whole_work, 1)

    def _arithmetic(self, fit: Fit) -> int:
        return self._flops(fit) * self._ticks_a_flop

    def _pairs(self, fit: Fit) -> list[Pair]:
        outputs = [(result, dst or result) for result, dst in zip(fit.results, self._dsts)]
        return [*zip(self._operands, fit.operands), *outputs]

    def _tie_break(self, fit: Fit) -> tuple[int, ...]:
        """Order fits of equal cost. Unless the results' layouts are given, change little."""
        changed = sum(old != new for old, new in self._pairs(fit))
        if any(self._dsts):
            return fit.work, changed
        fresh = len(set().union(*map(_axes_in_use, fit.results)) - self._axes_in_use)
        return sum(len(result.partial_axes) for result in fit.results), fresh, changed, fit.work

    def _price(self, pairs: list[Pair], most: int | None) -> int | None:
        """Return the cost of these reshards, or None if it is over `most` or one has no plan."""
        for pair in pairs:
            least = sum(self._costs.get(each, self._floor(each)) for each in pairs)
            if (most is not None and least > most) or not self._plan(pair):
                return None
        return sum(self._costs[pair] for pair in pairs)

    def _plan(self, pair: Pair) -> Plan | None:
        if pair not in self._plans:
            try:
                plan = self._plans[pair] = self._checked(cached_plan(*pair, self._request, None))
                self._costs[pair] = self._request.cost_of(plan.steps)
            except PlanError as error:  # regular collectives do not join every pair
                self._plans[pair], self._refusal = None, error
        return self._plans[pair]

    def _checked(self, plan: Plan) -> Plan:
        if self._max_memory is not None and plan.largest_shard_bytes > self._max_memory:
            raise PlanError(
                f"max_memory is {bytes_text(self._max_memory)}, and the reshard from {plan.src} to "
                f"{plan.dst} passes through a shard of {bytes_text(plan.largest_shard_bytes)}"
            )
        return plan


def _axes_in_use(layout: Layout) -> set[int]:
    return {cut.axis for dim in layout.dim_splits for cut in dim.cuts} | set(layout.partial_status)
