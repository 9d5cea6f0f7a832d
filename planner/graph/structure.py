"""Facts about a whole graph: how far its pinned axes reach, and which ops are repeats."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from planner.graph.cuts import Axes, Cut
from planner.graph.description import Graph, Op, Value

# Two ops are repeats if they look alike for this many ops in every direction.
NEIGHBOURHOOD = 3

DimPair = tuple[Value, int, Value, int]  # a dim of one value, and a dim of another


def reach(
    graph: Graph, links: Iterable[DimPair] = ()
) -> tuple[list[tuple[Axes, ...]], list[tuple[Axes, ...]]]:
    """Return the axes that reach each factor of each op, and each dim of each value.

    Dims that share a factor of some op are one family, and an axis reaches a family if a pinned
    layout cuts any of it by that axis. In `x @ w` with the rows of x pinned to dp, dp reaches the
    rows of the product. A compiler that propagates layouts cuts nothing beyond this. `links`
    name further dims that are of one family.
    """
    counts = [len(value.shape) for value in graph.values]
    counts += [len(op.factors.factors) for op in graph.ops]
    starts = [0, *itertools.accumulate(counts)]
    op_starts = starts[len(graph.values) :]
    parent = list(range(starts[-1]))

    def root(at: int) -> int:
        while parent[at] != at:
            parent[at] = parent[parent[at]]
            at = parent[at]
        return at

    for op, start in zip(graph.ops, op_starts):
        factors = op.factors
        for value, dims in zip(op.operands + op.results, factors.operands + factors.results):
            for at, dim in enumerate(dims, starts[value.index]):
                if dim and not factors.factors[dim[0]].whole:
                    parent[root(start + dim[0])] = root(at)
        if op.like is not None:
            for at in range(len(factors.factors)):
                parent[root(start + at)] = root(op_starts[op.like] + at)
    for first, first_dim, second, second_dim in links:
        parent[root(starts[first.index] + first_dim)] = root(starts[second.index] + second_dim)
    reached: dict[int, Axes] = {}
    for op in graph.ops:
        for value, pin in zip(op.operands + op.results, _pinned_cuts(op)):
            for at, axes in enumerate(pin.dims, starts[value.index]):
                reached[root(at)] = tuple(sorted({*reached.get(root(at), ()), *axes}))
    flat = [reached.get(root(at), ()) for at in range(len(parent))]
    parts = [tuple(flat[start:stop]) for start, stop in itertools.pairwise(starts)]
    return parts[len(graph.values) :], parts[: len(graph.values)]


def _pinned_cuts(op: Op) -> tuple[Cut, ...]:
    """Return the Cuts of an op's operands and results, if they are not ours to choose."""
    if op.only is not None:
        return op.only.operands + op.only.results
    return () if op.pin is None else (op.pin,)


def wanted_split(graph: Graph) -> tuple[int, int] | None:
    """Return an axis that should be split in two, and the size of its major part, or None.

    Take features that are cut 8 ways and then reshaped into 2 heads. No layout of whole axes keeps
    them in place, but as 2 x 4 the axis can cut the heads by one part and the rest by the other.
    A third axis makes planning much slower, and a fourth narrows the space, so none is made.
    """
    sizes = graph.mesh.shape
    if sum(size > 1 for size in sizes) > 2:
        return None
    found = Counter(
        (axis, common)
        for op, reached in zip(graph.ops, reach(graph)[0])
        for dims in op.factors.operands
        for dim in dims
        if len(dim) > 1
        for axis in reached[dim[0]]
        if 1 < (common := math.gcd(op.factors.factors[dim[0]].length, sizes[axis])) < sizes[axis]
    )
    return found.most_common(1)[0][0] if found else None


def numbered(keys: Iterable[Hashable]) -> list[int]:
    """Give equal keys one number, counting from 0 in order of appearance."""
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, len(seen)) for key in keys]


def alike_across_layers(graph: Graph, looks: Sequence[Hashable]) -> list[int]:
    """Return a number for each op, which it shares with its like in other layers.

    Ops start out alike if their `looks` are equal. Each round then tells apart those whose
    neighbours differ, so the first and last layers keep their own numbers where they meet the rest.
    """
    readers, numbers = graph.readers(), numbered(looks)
    for _ in range(NEIGHBOURHOOD):
        numbers = numbered(
            [
                (
                    own,
                    tuple([numbers[graph.makers[value.index]] for value in op.operands]),
                    frozenset([(numbers[at], n) for v in op.results for at, n in readers[v.index]]),
                )
                for own, op in zip(numbers, graph.ops)
            ]
        )
    return numbers
