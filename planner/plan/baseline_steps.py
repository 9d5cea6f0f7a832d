"""The steps that frameworks take today. `baselines` makes plans of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from placements import Layout
from placements.holdings import op_runs
from placements.split import DimSplit
from planner.cost.topology import Topology
from planner.plan.pair import check_pair
from planner.steps.kinds import group_action
from planner.steps.step import Step, regular_step

if TYPE_CHECKING:
    from planner.plan.value import Plan

LABELS = {"replicate_then_slice": "replicate, then slice", "paddle": "Paddle's n-d rule"}


def _changed(layout: Layout, dims: Iterable[DimSplit], partials: dict[int, str]) -> Layout:
    return Layout.from_splits(
        layout.mesh, layout.dtype, tuple(dims), tuple(sorted(partials.items()))
    )


def _major_cuts(dim: DimSplit, count: int) -> DimSplit:
    """Return a dim as its first `count` cuts alone leave it."""
    if count == len(dim.cuts):
        return dim
    fewer = DimSplit(dim.length, dim.cuts[:count], dim.rule)
    if any(blocks := dim.block_sizes[:count]):
        last = max(index for index, block in enumerate(blocks) if block)
        return fewer._replace(block_sizes=blocks[: last + 1])
    if not count or dim.cuts_in_turn:
        return fewer
    bounds = dim.cell_bounds()
    assert bounds is not None
    return fewer._replace(sizes=tuple(np.diff(bounds[:: dim.cells // fewer.cells]).tolist()))


def _reducing(layout: Layout) -> Iterator[Layout]:
    """Yield a layout, and then what is left as each op in turn is reduced."""
    yield layout
    partials = layout.partial_status
    for _, axes in op_runs(layout):
        partials = {axis: op for axis, op in partials.items() if axis not in axes}
        yield _changed(layout, layout.dim_splits, partials)


def replicating_steps(src: Layout, dst: Layout, topology: Topology | None) -> tuple[Step, ...]:
    """Return the steps that build the whole tensor on every source rank, and then cut it."""
    check_pair(src, dst)
    tiers = topology.units if topology else ()
    whole = _changed(src, (_major_cuts(dim, 0) for dim in src.dim_splits), {})
    layouts = [*_reducing(src), whole, *reversed(list(_reducing(dst)))]
    steps = [
        regular_step(before, after, tiers) or Step("exchange", before, after, tiers)
        for before, after in itertools.pairwise(layouts)
        if before != after
    ]
    return tuple(steps)


def paddle_layouts(src: Layout, dst: Layout) -> Iterator[Layout]:
    """Yield the layouts that Paddle 3.3's rule passes through, one axis at a time."""
    yield src
    # Only on a mesh of one axis does Paddle go from one shard to another without gathering.
    direct = group_action(src, dst) if src.mesh.ndim == 1 else None
    if direct and direct[0].name == "all_to_all":
        yield dst
        return
    dims, partials = list(src.dim_splits), src.partial_status
    wanted = dst.partial_status
    for axis, op in src.partial_axes:
        if wanted.get(axis) != op and not dst.placements[axis].is_shard():
            del partials[axis]
            yield _changed(src, dims, partials)
    differing = [
        index
        for index, (old, new) in enumerate(zip(src.dim_splits, dst.dim_splits))
        if old != new and (old.cuts != new.cuts or not (old.is_even and new.is_even))
    ][::-1]
    for index in differing:
        for count in reversed(range(len(dims[index].cuts))):
            dims[index] = _major_cuts(src.dim_splits[index], count)
            yield _changed(src, dims, partials)
    for axis, op in dst.partial_axes:
        if axis not in partials:
            partials[axis] = op
            yield _changed(src, dims, partials)
    for index in differing:
        for count, cut in enumerate(dst.dim_splits[index].cuts, 1):
            partials.pop(cut.axis, None)
            dims[index] = _major_cuts(dst.dim_splits[index], count)
            yield _changed(src, dims, partials)


def paddle_steps(src: Layout, dst: Layout, topology: Topology | None) -> tuple[Step, ...] | None:
    """Return the steps of Paddle's n-d rule.

    There are none between two meshes, or where the rule would reorder ops that do not commute.
    """
    check_pair(src, dst)
    if src.mesh != dst.mesh:
        return None
    steps = []
    for before, after in itertools.pairwise([*paddle_layouts(src, dst), dst]):
        if before != after:
            if (found := group_action(before, after)) is None:
                return None
            steps.append(Step(found[0].name, before, after, topology.units if topology else ()))
    return tuple(steps)


def baselines_of(plan: Plan) -> dict[str, Plan | None]:
    """Return each baseline for a plan's own problem, by its key in LABELS, or None for no plan."""
    src, dst, topology = plan.src, plan.dst, plan.topology
    found = (rule(src, dst, topology) for rule in (replicating_steps, paddle_steps))
    return {
        name: None if steps is None else type(plan)(src, dst, steps, topology=topology)
        for name, steps in zip(LABELS, found)
    }
