"""The ways to lay out an einsum so that each rank can work on its own shards.

Every mesh axis takes one role. For 'ij,jk->ik':

    role               operands       result
    None               R     R        R
    "i"                S(0)  R        S(0)
    "j"                S(1)  S(0)     P(sum)
    Carry(0, "avg")    P(avg)  R      P(avg)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from placements import Layout, ProcessMesh
from placements.limits import MAX_BLOCKS
from placements.split import Cut, DimSplit
from planner.ops.equation import BROADCAST, Equation


class Carry(NamedTuple):
    """An operand stays Partial along the axis, and so the result is."""

    operand: int
    op: str


Role = str | Carry | None


class Fit(NamedTuple):
    """Layouts for the operands, and that of the result which the ranks then compute."""

    operands: tuple[Layout, ...]
    result: Layout
    work: int  # the busiest rank's count of products


def _dims_of(term: str, old: Layout, splits: dict[str, DimSplit]) -> list[DimSplit]:
    """An axis cuts one dim, so of a repeated index's dims only that with most blocks is cut."""
    dims = [DimSplit(length) for length in old.shape]
    for index in set(term):
        places = [at for at, other in enumerate(term) if other == index]
        dims[max(places, key=lambda at: old.dim_splits[at].blocks)] = splits[index]
    return dims


class Fits:
    """The fits on one mesh. Iteration starts with those nearest to the given layouts."""

    def __init__(
        self,
        equation: Equation,
        operands: Sequence[Layout],
        dst: Layout | None,
        dtype: np.dtype[Any],
        mesh: ProcessMesh,
    ) -> None:
        self._equation, self._operands, self._dtype, self._mesh = equation, operands, dtype, mesh
        given = list(zip(equation.terms, operands))
        given += [] if dst is None else [(equation.result, dst)]
        self._rules = list(dict.fromkeys(layout.split for _, layout in given))
        self._result_rule = (dst or operands[0]).split
        self._given: dict[str, list[DimSplit]] = {index: [] for index in equation.lengths}
        for term, layout in given:
            for index, dim in zip(term, layout.dim_splits):
                if index in self._given and layout.mesh == mesh:
                    self._given[index].append(dim)

    def __iter__(self) -> Iterator[Fit]:
        """Yield every fit, some more than once."""
        usual = [self._usual_roles(axis) for axis in range(self._mesh.ndim)]
        every = [
            roles + [index for index in self._given if size > 1 and index not in roles]
            for roles, size in zip(usual, self._mesh.shape)
        ]
        yield from self._with_roles([None] * len(usual), 1)  # this one can always be reached
        for choices, most in ((usual, 2), (every, 1), (every, None)):
            for roles in itertools.product(*choices):
                yield from self._with_roles(roles, most)

    def _usual_roles(self, axis: int) -> list[Role]:
        """Return the roles that the axis has in a given layout, and None."""
        roles: list[Role] = [index for index in self._given if self._given_cuts(index, axis)]
        for number, layout in enumerate(self._operands):
            op = layout.partial_status.get(axis) if layout.mesh == self._mesh else None
            if op and self._passes(op, layout.dtype):
                roles.append(Carry(number, op))
        return [*roles, None]

    def _passes(self, op: str, dtype: np.dtype[Any]) -> bool:
        """Tell whether reducing after the einsum equals reducing before it.

        `any` is the sum of booleans. A sum that wraps or rounds does not survive a wider dtype.
        """
        linear = op in ("sum", "avg", "any") and dtype == self._dtype
        return linear or self._equation.only_rearranges

    def _given_cuts(self, index: str, axis: int) -> list[Cut]:
        return [cut for dim in self._given[index] for cut in dim.cuts if cut.axis == axis]

    def _splits(self, index: str, axes: list[int]) -> Iterator[DimSplit]:
        """Yield the ways for exactly these axes to cut an index, the given ones first."""
        for dim in self._given[index]:
            if sorted(cut.axis for cut in dim.cuts) == axes:
                yield dim
        forms = [
            dict.fromkeys([*self._given_cuts(index, axis), Cut(axis, self._mesh.shape[axis])])
            for axis in axes
        ]
        for order in itertools.permutations(forms):
            for cuts in itertools.product(*order):
                dim = DimSplit(self._equation.lengths[index], cuts)
                if math.prod(cut.size * cut.factor for cut in cuts) <= MAX_BLOCKS:
                    rules = self._rules[:1] if dim.is_even else self._rules
                    yield from (dim._replace(rule=rule) for rule in rules)

    def _with_roles(self, roles: Sequence[Role], most: int | None) -> Iterator[Fit]:
        """Yield the fits in which the axes have these roles, with `most` splits of each index."""
        cut = [index for index in self._given if index in roles]

        def extend(dims: dict[str, DimSplit], rest: list[str]) -> Iterator[Fit]:
            if rest:
                axes = [axis for axis, role in enumerate(roles) if role == rest[0]]
                for dim in itertools.islice(self._splits(rest[0], axes), most):
                    yield from extend(dims | {rest[0]: dim}, rest[1:])
            elif fit := self._fit(roles, dims):
                yield fit

        lengths = self._equation.lengths | {BROADCAST: 1}
        return extend({index: DimSplit(length) for index, length in lengths.items()}, cut)

    def _fit(self, roles: Sequence[Role], dims: dict[str, DimSplit]) -> Fit | None:
        equation, operands = self._equation, []
        carried = [(axis, role) for axis, role in enumerate(roles) if isinstance(role, Carry)]
        for number, (term, old) in enumerate(zip(equation.terms, self._operands)):
            partials = [(axis, role.op) for axis, role in carried if role.operand == number]
            if not (new := self._layout(_dims_of(term, old, dims), partials, old.dtype, old.split)):
                return None
            operands.append(new)
        partials = [(axis, role.op) for axis, role in carried]
        for axis, role in enumerate(roles):
            if isinstance(role, str) and role not in equation.result and self._mesh.shape[axis] > 1:
                partials.append((axis, "any" if self._dtype.kind == "b" else "sum"))
        kept = [dims[index] for index in equation.result]
        result = self._layout(kept, sorted(partials), self._dtype, self._result_rule)
        work = math.prod([dim.largest for dim in dims.values()])
        return None if result is None else Fit(tuple(operands), result, work)

    def _layout(
        self, dims: list[DimSplit], partials: list[tuple[int, str]], dtype: np.dtype[Any], rule: str
    ) -> Layout | None:
        """A layout has one split rule, so a dim that follows another gets explicit sizes."""
        ruled = [dim for dim in dims if dim.sizes is None and not dim.is_even]
        if ruled and all(dim.rule != rule for dim in ruled):
            rule = ruled[0].rule
        settled = []
        for dim in dims:
            if dim in ruled and dim.rule != rule:
                if (bounds := dim.cell_bounds()) is None:
                    return None
                dim = dim.with_sizes(np.diff(bounds).tolist())
            settled.append(dim._replace(rule=rule))
        return Layout.from_splits(self._mesh, dtype, tuple(settled), tuple(partials))
