"""Waypoints: layouts that a route may pass through, besides those of the stand-in's route.

They are only proposals, so one that is of no use does no harm. To make the search find a new sort
of route for uneven pairs, propose its layouts here.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from placements import Layout
from placements.holdings import addend_total
from placements.reductions import has_short_range
from placements.spans import Span, edges_of, group_size, shared_spans
from placements.split import Cut, DimSplit
from planner.search.even.states import factors_at
from planner.search.uneven.recutting import replicated, scattered
from planner.steps.inference import roles
from planner.steps.seating import seating_of

MOST_PLAIN = 64  # plain layouts for one pair
_FEW_SPANS = 3  # up to this many Partial spans may also be scattered one at a time
_LINEAR = ("avg", "sum")  # the ops that commute with each other
# The role of a whole axis: the dim that it cuts, its op, or None if it is replicated.
Role = int | str | None
Roles = tuple[Role, ...]


class _Factors:
    """The prime factors of a layout's mesh that cut no dim: the replicated and the Partial."""

    def __init__(self, layout: Layout, other: Layout, tiers: tuple[int, ...]) -> None:
        shared = shared_spans(layout.mesh, other.mesh)
        edges = edges_of(layout.mesh) + (edges_of(other.mesh) if shared else ())
        spans = list(factors_at(frozenset(edges), layout.mesh.rank_ids, tiers) or ())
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


def _prime_by_prime(src: Layout, replicas: list[Span], addends: list[Span]) -> list[Layout]:
    """Return a way to reduce one factor at a time, which cuts the shards while they shrink.

    That suits a tiny tensor. To sum one element over 12 ranks takes 11 messages from one rank in
    one step, and 1 + 1 + 2 in three.
    """
    layouts = _scatter_in_turn([src], [replicas], [None])
    for span in addends:
        cut = scattered(last := layouts[-1], [span], None)
        shrinks = cut and cut.largest_size * group_size([span]) < 2 * last.largest_size
        layouts.append(cut if cut and shrinks else replicated(last, [span]))
    return layouts


@lru_cache(maxsize=1)  # the searches without exchanges and with them ask in turn
def chains_at_ends(src: Layout, dst: Layout, tiers: tuple[int, ...]) -> tuple[list[Layout], ...]:
    """Return the ways to start from the source, and those to finish at the target."""
    return *_from_source(src, dst, tiers), *_to_target(src, dst, tiers)


def _from_source(src: Layout, dst: Layout, tiers: tuple[int, ...]) -> Iterator[list[Layout]]:
    """Yield ways to reduce the source on its own mesh, each starting with the source.

    S(0),P(sum) leads to S(0),R by an all_reduce, and to S(0),S(0) or S(0),S(1) by a
    reduce_scatter. On a topology, a way may reduce inside the nodes first.
    """
    factors = _Factors(src, dst, tiers)
    choices, short_range = _dims_to_try(src), has_short_range(src.dtype)
    ways = [[dim] for dim in choices]
    if src.mesh.size != dst.mesh.size:  # no stand-in will line the cuts up with the target's
        ways += map(list, itertools.permutations(choices[1:], 2))
    if tiers:  # an exchange waits for each replica that sends a share, so fewer may be quicker
        yield _scatter_in_turn([src], [[span] for span in factors.replicas[::-1]], [None])
    for keep in factors.keeps if src.partial_axes else ():
        runs = [spans for _, spans in factors.op_runs(keep)]
        if short_range:
            runs = factors.averages_first(runs)
        yield list(itertools.accumulate(runs, replicated, initial=src))
        if not short_range:
            yield _prime_by_prime(src, factors.replicas, list(itertools.chain(*runs)))
        orders = [[group for spans in runs for group in factors.by_level(spans)]]
        if tiers and short_range:  # a sum is then one step, whatever links it crosses
            orders.append(runs)
        if tiers and len(factors.ops) <= _FEW_SPANS:  # nodes may not line up with any span
            orders.append([[span] for spans in runs for span in reversed(spans)])
        for groups, dims in itertools.product(orders, ways):
            yield _scatter_in_turn([src], groups, dims)
            if factors.replicas:
                yield _scatter_in_turn([src], [factors.replicas, *groups], dims)


def _to_target(src: Layout, dst: Layout, tiers: tuple[int, ...]) -> Iterator[list[Layout]]:
    """Yield ways to finish by gathers and new Partials, each ending with the target.

    S(1),R is reached by an all_gather from S(1),S(0) or S(1),S(1), so an exchange need bring each
    replica only a share. On a topology the last gathers stay inside the nodes, so that a node takes
    in each byte once.
    """
    factors = _Factors(dst, src, tiers)
    for keep in factors.keeps:
        runs = list(factors.op_runs(keep))
        unmade = itertools.accumulate([spans for _, spans in runs], replicated, initial=dst)
        yield list(unmade)[::-1]
        averaged = [spans for op, spans in runs if op == "avg"]
        filled = [spans for op, spans in runs if op != "avg"]
        last = list(itertools.accumulate(averaged, replicated, initial=dst))
        copies = sorted(itertools.chain(factors.replicas, *averaged))
        for dim in _dims_to_try(dst):
            yield _scatter_in_turn(last, [*filled, *factors.by_level(copies)], [dim])[::-1]
            if tiers:
                yield _scatter_in_turn(last, [*filled, copies], [dim])[::-1]


def plain_layouts(src: Layout, dst: Layout) -> Iterator[Layout]:
    """Yield layouts in which each whole axis is replicated, Partial, or cuts a dim in mesh order.

    A step to one may lead away from the target and still pay, if it leaves the next step fewer
    peers or keeps it inside the nodes. Those that are most like an end come first. One that is
    larger than both ends must be like one of them on all axes but one.
    """
    if (mesh := src.mesh) != dst.mesh:
        return
    axes = [axis for axis, size in enumerate(mesh.shape) if size > 1]
    ends: list[Roles] = []
    for end in (src, dst):
        cuts = {cut.axis: index for index, dim in enumerate(end.dim_splits) for cut in dim.cuts}
        ends.append(tuple([cuts.get(axis, end.partial_status.get(axis)) for axis in axes]))
    # Dims that neither end cuts are all alike, so the longest stands for them.
    used = {role for roles in ends for role in roles if isinstance(role, int)}
    unused = sorted(set(range(src.ndim)) - used, key=lambda dim: -src.shape[dim])
    dims = sorted(used.union(unused[: max(1, 2 - len(used))]))
    choices = [None, *dims, *[op for _, op in src.partial_axes + dst.partial_axes][:1]]
    largest = max(src.largest_size, dst.largest_size)
    addends = math.lcm(addend_total(src), addend_total(dst))
    for changes, chosen in itertools.islice(_nearest_first(ends, choices), 8 * MOST_PLAIN):
        partials = tuple([(a, role) for a, role in zip(axes, chosen) if isinstance(role, str)])
        if addends % math.prod([mesh.shape[axis] for axis, _ in partials]):
            continue
        cutting: list[list[Cut]] = [[] for _ in src.shape]
        for axis, role in zip(axes, chosen):
            if isinstance(role, int):
                cutting[role].append(Cut(axis, mesh.shape[axis]))
        splits = tuple([DimSplit(n, tuple(own), src.split) for n, own in zip(src.shape, cutting)])
        layout = Layout.from_splits(mesh, src.dtype, splits, partials)
        if changes <= 1 or layout.largest_size <= largest:
            yield layout


def _nearest_first(ends: list[Roles], choices: list[Role]) -> Iterator[tuple[int, Roles]]:
    """Yield the roles of the ends, then all that differ from one on one axis, on two, and so on."""
    seen, ring = set(ends), ends
    yield from ((0, end) for end in ends)
    for changes in range(1, len(ends[0]) + 1):
        last, ring = ring, []
        for near, at, role in itertools.product(last, range(len(ends[0])), choices):
            if (other := (*near[:at], role, *near[at + 1 :])) not in seen:
                seen.add(other)
                ring.append(other)
                yield changes, other
