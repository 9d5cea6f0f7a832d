"""Choose the fit that is cheapest to reach."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from placements import Layout, Placement, parse_layout
from placements.errors import brief
from placements.reductions import check_op
from planner.cost.estimate import step_cost
from planner.cost.topology import Topology
from planner.einsum.fits import Fit, Fits
from planner.einsum.plan import EinsumPlan
from planner.errors import PlanError
from planner.ops.bounds import least_cost
from planner.ops.equation import read_equation
from planner.plan.value import Plan
from planner.search.request import Request
from planner.search.reshard import Ops, cached_plan, checked_request

MAX_FITS = 5000  # listed on each mesh
MAX_RESHARDS = 250  # planned in all
MANY_RANKS = 64  # on a topology, pricing a reshard loops over ranks, so past this fewer are planned
Pair = tuple[Layout, Layout]


def plan_einsum(
    equation: str,
    *operands: Layout,
    dst: Layout | Sequence[Placement] | str | None = None,
    ops: Ops = "any",
    topology: Topology | None = None,
) -> EinsumPlan:
    """Return the cheapest reshards after which each rank can run the einsum on its own shards.

    `dst` is the layout wanted for the result; placements or text are read on the first operand's
    mesh. Without it the result stays as it is computed, which may be Partial.
    """
    whole = whole_result(equation, operands)
    if isinstance(dst, str):
        dst = parse_layout(dst, mesh=whole.mesh, shape=whole.shape, dtype=whole.dtype)
    elif dst is not None and not isinstance(dst, Layout):
        dst = Layout(whole.mesh, dst, shape=whole.shape, dtype=whole.dtype)
    if dst is not None and (dst.shape, dst.dtype) != (whole.shape, whole.dtype):
        raise PlanError(
            f"the result is {whole.dtype}{list(whole.shape)}, "
            f"and the layout wanted for it is of {dst.dtype}{list(dst.shape)}"
        )
    return _cached(equation, operands, dst, whole.dtype, checked_request(ops, topology))


def whole_result(equation: str, operands: Sequence[Layout]) -> Layout:
    """Check an einsum, and return its result's layout if replicated on the first operand's mesh."""
    if not isinstance(equation, str):
        raise PlanError(f"the equation must be text such as 'ij,jk->ik', not {brief(equation)}")
    for operand in operands:
        if not isinstance(operand, Layout):
            raise PlanError(f"each operand must be a Layout, not {brief(operand)}")
    read = read_equation(equation, [operand.shape for operand in operands])
    try:
        dtype = np.result_type(*[operand.dtype for operand in operands])
    except TypeError:
        names = ", ".join(dict.fromkeys(operand.dtype.name for operand in operands))
        raise PlanError(f"numpy has no common dtype for {names}; cast them to one") from None
    if len(read.result) < len(read.lengths):
        check_op("sum", dtype)
    return Layout(operands[0].mesh, shape=read.shape, dtype=dtype)


@lru_cache(maxsize=256)
def _cached(
    text: str,
    operands: tuple[Layout, ...],
    dst: Layout | None,
    dtype: np.dtype[Any],
    request: Request,
) -> EinsumPlan:
    equation = read_equation(text, [operand.shape for operand in operands])
    fits: list[Fit] = []
    cut_short = False
    for mesh in dict.fromkeys(layout.mesh for layout in (*operands, dst) if layout):
        listed = list(itertools.islice(Fits(equation, operands, dst, dtype, mesh), MAX_FITS + 1))
        cut_short |= len(listed) > MAX_FITS
        fits += dict.fromkeys(listed)
    (*inputs, output), early = _Search(operands, dst, request).cheapest(fits)
    return EinsumPlan(text, tuple(inputs), output, stopped_early=cut_short or early)


class _Search:
    """Price fits in the order of their floors, until no floor is below the best price."""

    def __init__(self, operands: Sequence[Layout], dst: Layout | None, request: Request) -> None:
        self._operands, self._dst, self._request = operands, dst, request
        self._floor = cache(lambda pair: least_cost(pair[0], pair[1], request))
        self._plans: dict[Pair, Plan | None] = {}
        self._costs: dict[Pair, int] = {}
        self._refusal = PlanError("found no layouts in which the operands fit")

    def cheapest(self, fits: list[Fit]) -> tuple[list[Plan], bool]:
        """Return the best fit's plans, and whether a cheaper one may have been missed."""
        ranked = sorted(
            (sum(map(self._floor, self._pairs(fit))), self._taste(fit), number)
            for number, fit in enumerate(fits)
        )
        ranks = max(layout.mesh.size for layout in self._operands) if self._request.topology else 1
        budget = MAX_RESHARDS * MANY_RANKS // max(ranks, MANY_RANKS)
        best, chosen, early = None, [], False
        for floor, taste, number in ranked:
            if best and (floor, taste) >= best:
                break
            if best and len(self._plans) >= budget:
                early = True
                break
            pairs = self._pairs(fits[number])
            cost = self._price(pairs, best[0] if best else None)
            if cost is not None and (not best or (cost, taste) < best):
                best, chosen = (cost, taste), [p for pair in pairs if (p := self._plans[pair])]
        if not best:
            raise self._refusal
        return chosen, early or any(plan.stopped_early for plan in self._plans.values() if plan)

    def _pairs(self, fit: Fit) -> list[Pair]:
        return [*zip(self._operands, fit.operands), (fit.result, self._dst or fit.result)]

    def _taste(self, fit: Fit) -> tuple[int, ...]:
        """Order fits of equal cost. Unless the result's layout is given, change little."""
        changed = sum(old != new for old, new in self._pairs(fit))
        if self._dst:
            return fit.work, changed
        used = set().union(*map(_axes_in_use, self._operands))
        fresh = len(_axes_in_use(fit.result) - used)
        return len(fit.result.partial_axes), fresh, changed, fit.work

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
                plan = self._plans[pair] = cached_plan(*pair, self._request, None)
                self._costs[pair] = sum(step_cost(s, self._request.topology) for s in plan.steps)
            except PlanError as error:  # regular collectives do not join every pair
                self._plans[pair], self._refusal = None, error
        return self._plans[pair]


def _axes_in_use(layout: Layout) -> set[int]:
    return {cut.axis for dim in layout.dim_splits for cut in dim.cuts} | set(layout.partial_status)
