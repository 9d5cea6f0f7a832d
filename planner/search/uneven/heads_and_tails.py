"""Heads and tails: layouts that lead away from a source, or up to a target, by regular steps.

These are only proposals. The bridge search checks each step, and keeps what is valid.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from placements import Layout
from placements.reductions import has_short_range
from placements.spans import Span, common_spans, edges_of, prime_spans, shared_spans
from planner.search.uneven.recutting import replicated, scattered
from planner.steps.inference import roles
from planner.steps.seating import seating_of

_FEW_SPANS = 3  # up to this many Partial spans, a head may also reduce them one at a time
_LINEAR = ("avg", "sum")  # the ops that commute with each other


class _Factors:
    """The prime factors of a layout's mesh that cut no dim: the replicated and the Partial."""

    def __init__(self, layout: Layout, other: Layout, tiers: tuple[int, ...]) -> None:
        shared = shared_spans(layout.mesh, other.mesh)
        spans = prime_spans(shared or common_spans(edges_of(layout.mesh)) or [])
        own = roles(layout, spans)
        theirs = roles(other, spans) if shared else [None] * len(spans)
        self.replicas = [span for span, role in zip(spans, own) if role.letter == "R"]
        self.ops = {span: role.op for span, role in zip(spans, own) if role.op}
        self.in_both = {s for s, role, same in zip(spans, own, theirs) if role.op and role == same}
        levels = seating_of(layout.mesh.rank_ids, tiers).levels(tuple(spans)) if tiers else None
        self._levels = dict(zip(spans, levels or itertools.repeat(0)))

    def by_level(self, spans: list[Span]) -> list[list[Span]]:
        """Group spans by the links that they cross, innermost first."""
        level = self._levels.__getitem__
        return [list(same) for _, same in itertools.groupby(sorted(spans, key=level), key=level)]

    def op_runs(self, keep: bool) -> Iterator[tuple[str, list[Span]]]:
        """Yield the Partial spans op by op. With `keep`, leave out those that both ends share."""
        for op, run in itertools.groupby(self.ops, key=self.ops.__getitem__):
            if spans := [span for span in run if not (keep and span in self.in_both)]:
                yield op, spans

    def averages_first(self, runs: list[list[Span]]) -> list[list[Span]]:
        """Reorder neighbouring sums and averages so that all the averages come first.

        The ops sum, avg, sum, max become avg, both sums together, max. In float16 a sum must be
        one step, so that it cannot overflow on the way.
        """
        found = []
        for linear, group in itertools.groupby(runs, lambda run: self.ops[run[0]] in _LINEAR):
            if linear:
                spans = list(itertools.chain(*group))
                found += [[span for span in spans if self.ops[span] == op] for op in _LINEAR]
            else:
                found += group
        return [run for run in found if run]

    @property
    def keeps(self) -> tuple[bool, ...]:
        """The values of `keep` worth trying. It matters only if both ends share a Partial."""
        return (True, False) if self.in_both else (False,)


def shared_partials(layout: Layout, other: Layout) -> frozenset[Span]:
    """Return the prime factors that have the same Partial op in both layouts."""
    both = layout.partial_axes and other.partial_axes
    return frozenset(_Factors(layout, other, ()).in_both if both else ())


def _dims_to_try(layout: Layout) -> list[int | None]:
    """Return the two longest dims of a shard, after None, which lets `scattered` choose."""
    lengths = layout.largest_shape
    return [None, *sorted(range(layout.ndim), key=lambda dim: -lengths[dim])[:2]]


def _scatter_in_turn(
    layouts: list[Layout], groups: list[list[Span]], dims: Sequence[int | None]
) -> list[Layout]:
    """Extend `layouts` by cutting with each group of spans, on `dims` in rotation."""
    layouts = list(layouts)
    for spans, dim in zip(filter(None, groups), itertools.cycle(dims)):
        if (after := scattered(layouts[-1], spans, dim)) is None:
            break
        layouts.append(after)
    return layouts


def heads(src: Layout, dst: Layout, tiers: tuple[int, ...]) -> Iterator[list[Layout]]:
    """Yield ways to reduce the source on its own mesh, each starting with the source.

    S(0),P(sum) leads to S(0),R by an all_reduce, and to S(0),S(0) or S(0),S(1) by a
    reduce_scatter. On a topology, a head may reduce inside the nodes first.
    """
    factors = _Factors(src, dst, tiers)
    choices, short_range = _dims_to_try(src), has_short_range(src.dtype)
    ways = [[dim] for dim in choices]
    if src.mesh.size != dst.mesh.size:  # no stand-in will line the cuts up with the target's
        ways += map(list, itertools.permutations(choices[1:], 2))
    for keep in factors.keeps if src.partial_axes else ():
        runs = [spans for _, spans in factors.op_runs(keep)]
        if short_range:
            runs = factors.averages_first(runs)
        yield list(itertools.accumulate(runs, replicated, initial=src))
        orders = [[group for spans in runs for group in factors.by_level(spans)]]
        if tiers and short_range:  # a sum is then one step, whatever links it crosses
            orders.append(runs)
        if tiers and len(factors.ops) <= _FEW_SPANS:  # nodes may not line up with any span
            orders.append([[span] for spans in runs for span in reversed(spans)])
        for groups, dims in itertools.product(orders, ways):
            yield _scatter_in_turn([src], groups, dims)
            if factors.replicas:
                yield _scatter_in_turn([src], [factors.replicas, *groups], dims)


def tails(src: Layout, dst: Layout, tiers: tuple[int, ...]) -> Iterator[list[Layout]]:
    """Yield ways to finish by gathers and new Partials, each listed backwards from the target.

    S(1),R is reached by an all_gather from S(1),S(0) or S(1),S(1), so the bridge need bring each
    replica only a share. On a topology the last gathers stay inside the nodes, so that a node takes
    in each byte once.
    """
    factors = _Factors(dst, src, tiers)
    for keep in factors.keeps:
        runs = list(factors.op_runs(keep))
        yield list(itertools.accumulate([spans for _, spans in runs], replicated, initial=dst))
        averaged = [spans for op, spans in runs if op == "avg"]
        filled = [spans for op, spans in runs if op != "avg"]
        last = list(itertools.accumulate(averaged, replicated, initial=dst))
        copies = sorted(itertools.chain(factors.replicas, *averaged))
        for dim in _dims_to_try(dst):
            yield _scatter_in_turn(last, [*filled, *factors.by_level(copies)], [dim])
            if tiers:
                yield _scatter_in_turn(last, [*filled, copies], [dim])
