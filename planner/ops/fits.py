"""The ways to lay out an op so that each rank can work on its own shards.

Every mesh axis takes one role, as `factors` explains. For 'ij,jk->ik':

    role                   operands       result
    None                   R       R      R
    0, which is i          S(0)    R      S(0)
    1, which is j          S(1)    S(0)   P(sum)
    Carry((0,), "avg")     P(avg)  R      P(avg)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from placements import Layout, PlacementError, ProcessMesh
from placements.limits import MAX_BLOCKS
from placements.reading import Partials
from placements.reductions import OPS, check_op
from placements.split import Cut, DimSplit
from planner.ops import splits
from planner.ops.factors import Dims, OpFactors

_ADDITIONS = {"sum", "avg", "any"}  # they commute with each other; `any` is the sum of booleans


class Problem(NamedTuple):
    """An op, its operands' layouts, and each result's dtype and wanted layout, if any."""

    op: OpFactors
    operands: tuple[Layout, ...]
    dtypes: tuple[np.dtype[Any], ...]
    dsts: tuple[Layout | None, ...]


class Carry(NamedTuple):
    """These operands are Partial along the axis, and so the results are."""

    operands: tuple[int, ...]
    op: str
    passes_any: bool  # the op only moves elements, so Partials of different kinds may mix


Role = int | Carry | None  # an int is the factor that the axis cuts


class Fit(NamedTuple):
    """Layouts for the operands, and those of the results which the ranks then compute."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    work: int  # how often the busiest rank goes round the op's loops


def work_of(op: OpFactors, lengths: Sequence[int]) -> int:
    """Return the product of the lengths of those factors that are loops of their own."""
    return math.prod([n for n, factor in zip(lengths, op.factors) if not factor.within])


def _can_hold(op: str, dtype: np.dtype[Any]) -> bool:
    try:
        check_op(op, dtype)
    except PlacementError:
        return False
    return True


class Fits:
    """The fits on one mesh. Iteration starts with those nearest to the given layouts."""

    def __init__(self, problem: Problem, mesh: ProcessMesh) -> None:
        self._op, self._operands, self._dtypes, self._dsts = problem
        self._mesh, op = mesh, problem.op
        given = list(zip(op.operands, self._operands))
        given += [(dims, dst) for dims, dst in zip(op.results, self._dsts) if dst]
        self._rules = list(dict.fromkeys(layout.split for _, layout in given))
        # For each factor that may be cut, the ways in which the given layouts cut it.
        self._given: dict[int, list[DimSplit]] = {
            at: [] for at in range(len(op.factors)) if self._may_cut(at)
        }
        # A given dim of several factors, by their splits. It is the best spelling of those.
        self._spelling: dict[tuple[DimSplit, ...], DimSplit] = {}
        for dims, layout in given:
            for dim, split in zip(dims, layout.dim_splits) if layout.mesh == mesh else ():
                parts = splits.parted(split, [op.factors[at].length for at in dim])
                if parts and len(parts) > 1:
                    self._spelling.setdefault(tuple(parts), split)
                for at, part in zip(dim, parts or ()):
                    self._given.get(at, []).append(part)

    def _may_cut(self, at: int) -> bool:
        factor = self._op.factors[at]
        if factor.whole or factor.within:
            return False
        return not factor.reduced or all(_can_hold(factor.reduced, kind) for kind in self._dtypes)

    def __iter__(self) -> Iterator[Fit]:
        """Yield every fit, some more than once."""
        usual = [self._usual_roles(axis) for axis in range(self._mesh.ndim)]
        every = [
            roles + [at for at in self._given if size > 1 and at not in roles]
            for roles, size in zip(usual, self._mesh.shape)
        ]
        yield from self._with_roles([None] * len(usual), 1)  # this one can always be reached
        for choices, most in ((usual, 2), (every, 1), (every, None)):
            for roles in itertools.product(*choices):
                yield from self._with_roles(roles, most)

    def _usual_roles(self, axis: int) -> list[Role]:
        """Return the roles that the axis has in a given layout, and None."""
        roles: list[Role] = [at for at in self._given if self._given_cuts(at, axis)]
        for group, ops in self._op.linear:
            members = [self._operands[number] for number in group]
            # A sum that wraps or rounds does not survive a wider dtype.
            if len({*(member.dtype for member in members), *self._dtypes}) == 1:
                held = [m.partial_status.get(axis) for m in members if m.mesh == self._mesh]
                passes_any = set(ops) == set(OPS)
                roles += [Carry(group, op, passes_any) for op in ops if op in held]
        return [*roles, None]

    def _given_cuts(self, factor: int, axis: int) -> list[Cut]:
        return [cut for dim in self._given[factor] for cut in dim.cuts if cut.axis == axis]

    def _splits(self, factor: int, axes: list[int]) -> Iterator[DimSplit]:
        """Yield the ways for exactly these axes to cut a factor, the given ones first."""
        for dim in self._given[factor]:
            if sorted(cut.axis for cut in dim.cuts) == axes:
                yield dim
        forms = [
            dict.fromkeys([*self._given_cuts(factor, axis), Cut(axis, self._mesh.shape[axis])])
            for axis in axes
        ]
        for order in itertools.permutations(forms):
            for cuts in itertools.product(*order):
                dim = DimSplit(self._op.factors[factor].length, cuts)
                if math.prod(cut.size * cut.factor for cut in cuts) <= MAX_BLOCKS:
                    rules = self._rules[:1] if dim.is_even else self._rules
                    yield from (dim._replace(rule=rule) for rule in rules)

    def _with_roles(self, roles: Sequence[Role], most: int | None) -> Iterator[Fit]:
        """Yield the fits in which the axes have these roles, with `most` splits of each factor."""
        if (partials := self._partials(roles)) is None:
            return
        cut = [at for at in self._given if at in roles]

        def extend(chosen: dict[int, DimSplit], rest: list[int]) -> Iterator[Fit]:
            if rest:
                axes = [axis for axis, role in enumerate(roles) if role == rest[0]]
                for split in itertools.islice(self._splits(rest[0], axes), most):
                    yield from extend(chosen | {rest[0]: split}, rest[1:])
            elif fit := self._fit(chosen, partials):
                yield fit

        yield from extend({}, cut)

    def _partials(self, roles: Sequence[Role]) -> list[Partials] | None:
        """Return the Partial axes of each operand and then each result, or None if they clash."""
        op = self._op
        tensors = range(len(op.operands) + len(op.results))
        found: list[Partials] = [() for _ in tensors]
        results, kinds = tensors[len(op.operands) :], set()
        for axis, role in enumerate(roles):
            if isinstance(role, Carry):
                kind, holders = role.op, [*role.operands, *results]
            elif role is not None and (reduced := op.factors[role].reduced):
                kind = "any" if reduced == "sum" and self._dtypes[0].kind == "b" else reduced
                holders = [*op.added]
                holders += [n for n, dims in zip(results, op.results) if role not in sum(dims, ())]
            else:
                continue
            if self._mesh.shape[axis] > 1:
                mixes = isinstance(role, Carry) and role.passes_any
                kinds.add(role.operands if isinstance(role, Carry) and mixes else kind)
                for number in holders:
                    found[number] += ((axis, kind),)
        # The maximum of sums is not the sum of maxima, so an op can rely on only one of the two.
        return found if len(kinds) < 2 or kinds <= _ADDITIONS else None

    def _fit(self, cut: dict[int, DimSplit], partials: list[Partials]) -> Fit | None:
        op, factors = self._op, []
        for at, factor in enumerate(self._op.factors):
            split: DimSplit | None = cut.get(at) or DimSplit(factor.length)
            if factor.within and factor.within[0] in cut:
                split = splits.narrowed(cut[factor.within[0]], factor.within[1])
            if split is None:
                return None
            factors.append(split)
        layouts = []
        models = [*self._operands, *(dst or self._operands[0] for dst in self._dsts)]
        dtypes = [*(operand.dtype for operand in self._operands), *self._dtypes]
        for dims, model, dtype, held in zip(op.operands + op.results, models, dtypes, partials):
            found = self._dim_splits(dims, factors, model)
            if found is None:
                return None
            if (layout := splits.layout_of(self._mesh, found, held, dtype, model.split)) is None:
                return None
            layouts.append(layout)
        count, work = len(op.operands), work_of(op, [split.largest for split in factors])
        return Fit(tuple(layouts[:count]), tuple(layouts[count:]), work)

    def _dim_splits(
        self, dims: Dims, factors: list[DimSplit], old: Layout
    ) -> list[DimSplit] | None:
        found = []
        for at, dim in enumerate(dims):
            parts = tuple([factors[factor] for factor in dim])
            if not (split := self._spelling.get(parts) or splits.joined(parts)):
                return None
            if dim and dims.count(dim) > 1:
                # An axis cuts one dim, so of a diagonal's dims only that with most blocks is cut.
                places = [place for place, other in enumerate(dims) if other == dim]
                if at != max(places, key=lambda place: old.dim_splits[place].blocks):
                    split = DimSplit(split.length)
            found.append(split)
        return found
