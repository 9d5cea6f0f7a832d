"""The ways to run one op: a role for each mesh axis, as `planner.ops.factors` lists them."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from planner.graph.cuts import Axes, Cut, ranks_along
from planner.ops.factors import Dims, OpFactors


class Strategy(NamedTuple):
    """The Cuts in which an op reads and writes, and how many ways its work is split.

    Only sums stay Partial between ops. Where a maximum or the like is cut, the op ends with an
    all-reduce of its results along the axes in `finish`.
    """

    operands: tuple[Cut, ...]
    results: tuple[Cut, ...]
    split: int = 1
    finish: Axes = ()
    scratch: int = 0  # the elements of the op's scratch on one rank


class Send(NamedTuple):
    """A collective that is part of an op, such as a halo's. `shape` is what a rank gives to it."""

    kind: str
    axes: Axes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    times: int = 1


@lru_cache(maxsize=1024)
def strategies_of(
    op: OpFactors, sizes: tuple[int, ...], allowed: tuple[Axes, ...]
) -> tuple[Strategy, ...]:
    """Return every strategy in which each factor is cut only by the axes `allowed` for it."""
    count = len(op.factors)
    groups = [group.operands for group in op.linear if "sum" in group.ops]
    # The axes that each role has: first the factors, then the linear groups.
    found: list[tuple[Axes, ...]] = [((),) * (count + len(groups))]
    for axis in [axis for axis, size in enumerate(sizes) if size > 1]:
        grown = []
        for roles in found:
            grown.append(roles)
            for at, own in enumerate(roles):
                places = range(len(own), len(own) + 1)
                if at < count:
                    factor, tiles = op.factors[at], ranks_along((*own, axis), sizes)
                    fits = factor.length and not factor.length % tiles
                    if factor.whole or not fits or axis not in allowed[at]:
                        continue
                    places = range(len(own) + 1)
                for place in places:
                    more = (*own[:place], axis, *own[place:])
                    grown.append((*roles[:at], more, *roles[at + 1 :]))
        found = grown

    shared = {dim for dims in (*op.operands, *op.results) for dim in dims if len(dim) > 1}
    in_results = {at for dims in op.results for dim in dims for at in dim}

    def gives_ranges(roles: tuple[Axes, ...]) -> bool:
        """Tell whether a factor is cut only after those before it in its dim are used up."""
        return all(
            ranks_along(roles[before], sizes) == op.factors[before].length
            for dim in shared
            for place, at in enumerate(dim)
            if roles[at]
            for before in dim[:place]
        )

    def sums_missing_from(dims: Dims) -> list[int]:
        own = {at for dim in dims for at in dim}
        return [at for at in range(count) if op.factors[at].reduced == "sum" and at not in own]

    # For each operand and result, the roles whose axes make it Partial.
    partial_in = [
        [count + at for at, group in enumerate(groups) if slot in group]
        + (sums_missing_from(dims) if slot in op.added else [])
        for slot, dims in enumerate(op.operands)
    ]
    partial_out = [
        [*range(count, count + len(groups)), *sums_missing_from(dims)] for dims in op.results
    ]
    finished = [
        at for at in range(count) if op.factors[at].reduced != "sum" and at not in in_results
    ]

    def scratch(roles: tuple[Axes, ...]) -> int:
        lengths = [op.factors[at].length // ranks_along(roles[at], sizes) for at in op.scratch]
        return math.prod(lengths) if lengths else 0

    def cut(dims: Dims, partial: list[int], roles: tuple[Axes, ...]) -> Cut:
        axes = [roles[d[0]] if len(d) == 1 else sum([roles[at] for at in d], ()) for d in dims]
        return Cut(tuple(axes), tuple(sorted([axis for at in partial for axis in roles[at]])))

    return tuple(
        Strategy(
            tuple([cut(*pair, roles) for pair in zip(op.operands, partial_in)]),
            tuple([cut(*pair, roles) for pair in zip(op.results, partial_out)]),
            ranks_along(sum(roles[:count], ()), sizes),
            tuple(sorted([axis for at in finished for axis in roles[at]])),
            scratch(roles),
        )
        for roles in found
        if not shared or gives_ranges(roles)
    )
