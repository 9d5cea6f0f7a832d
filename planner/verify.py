"""Check a plan by running it on the emulator, against plain slices of a whole array."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from placements import Layout
from placements.dtypes import float_limits, is_float
from placements.regions import region_index
from placements.split import DimSplit, containing, merged
from planner.backends.emulator.backend import Emulator, memory_bytes
from planner.backends.numpy_arrays import Array
from planner.cost.rounds import DimRounds
from planner.errors import PlanError
from planner.plan.value import Plan
from planner.program.chunks import in_chunks
from planner.units import bytes_text

MAX_BYTES = 2**30  # in the shards of all ranks together
MAX_RANKS = 62_500
MAX_MESSAGES = 120_000  # other work counts too, as the messages that would take as long

_REDUCERS: dict[str, Any] = {
    "sum": np.sum,
    "avg": np.mean,
    "max": np.max,
    "min": np.min,
    "prod": np.prod,
    "any": np.any,
    "all": np.all,
}


class Sample:
    """Seeded data for a layout, with addends that differ from rank to rank."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        shape, dtype = (*addend_shape(layout), *layout.shape), layout.dtype
        ops = set(layout.partial_status.values())
        random = np.random.default_rng(0)
        if dtype.kind == "b":
            rare = random.integers(0, math.prod(shape[: len(layout.partial_axes)]) + 1, shape) == 0
            values = ~rare if ops & {"all", "min", "prod"} else rare
        elif "prod" in ops:
            values = random.integers(0, 2, shape, np.int8) * 2 - 1
        elif ops:
            high = largest_addend(dtype)
            values = random.integers(-high, high, shape, np.int8, endpoint=True)
        else:
            values = random.integers(1, 127, shape, np.int8, endpoint=True)
        self._addends = np.asarray(values).astype(dtype)
        self.whole = reduced(layout, self._addends)

    def shard(self, rank: int) -> Array:
        """Return a rank's array."""
        return np.array(self._addends[_index(self.layout, rank)])

    def fault(self, dst: Layout, shards: Mapping[int, Array], steps: int) -> str | None:
        """Say what is wrong with the result of a reshard in `steps` steps, if anything is."""
        addends = np.zeros((*addend_shape(dst), *dst.shape), dst.dtype)
        for rank, shard in shards.items():
            if shard.shape != dst.local_shape(rank) or shard.dtype != dst.dtype:
                return f"rank {rank} has {shard.dtype}{list(shard.shape)}"
            addends[_index(dst, rank)] = shard
        for rank, shard in shards.items():
            if not are_close(shard, addends[_index(dst, rank)], 0):
                return f"rank {rank} differs from its replicas"
        allowed = rounding_error(self.layout, steps, self.whole)
        if not are_close(reduced(dst, addends), self.whole, allowed):
            return "the values differ from plain slices of the whole tensor"
        return None


def largest_addend(dtype: np.dtype[Any]) -> int:
    """Return a bound on test values, small enough that their sums stay in a dtype's range."""
    return 2 if dtype.itemsize == 1 else 9


def rounding_error(src: Layout, steps: int, expected: Array) -> float:
    """Return how far a right result may be from `expected`.

    Only a float reduction rounds, and then once in each step.
    """
    dtype = src.dtype
    if not src.partial_axes or not (is_float(dtype) or dtype.kind == "c"):
        return 0
    largest = max(float(np.abs(expected).max(initial=0)), largest_addend(dtype))
    return float(float_limits(dtype).eps) * (steps + 1) * largest


def are_close(a: Array, b: Array, tolerance: float) -> bool:
    """Tell whether two arrays differ by no more than `tolerance`. A NaN equals a NaN."""
    same = (a == b) | ((a != a) & (b != b))
    return bool(same.all() or (tolerance and (same | (abs(a - b) <= tolerance)).all()))


def addend_shape(layout: Layout) -> tuple[int, ...]:
    """Return the sizes of the Partial axes."""
    return tuple(layout.mesh.shape[axis] for axis in layout.partial_status)


def _index(layout: Layout, rank: int) -> tuple[Any, ...]:
    coords = layout.mesh.coords(rank)
    return (*[coords[axis] for axis in layout.partial_status], *region_index(layout.owned(rank)))


def reduced(layout: Layout, addends: Array) -> Array:
    """Reduce an array whose first dims are `addend_shape(layout)` over those dims."""
    narrow = is_float(layout.dtype) and layout.dtype.itemsize < 4
    total = addends.astype(np.float32) if narrow else addends
    for op in layout.partial_status.values():
        total = np.asarray(_REDUCERS[op](total, axis=0)).astype(total.dtype, copy=False)
    return total


def _held_bytes(plan: Plan) -> int:
    """Return about how much memory all the ranks need together."""
    itemsize = max(plan.src.dtype.itemsize, 4)
    return max(end.mesh.size * end.largest_size * itemsize for end in plan.layouts) * 2


def _shrunk_dim(splits: Sequence[DimSplit], longest: int) -> list[DimSplit]:
    """Shorten a dim in all the ways that it is cut, keeping the order of their cut points."""
    length, cells = splits[0].length, math.lcm(*(split.cells for split in splits))
    bounds = [points for split in splits if (points := split.cell_bounds()) is not None]
    if all(split.is_even for split in splits) or len(bounds) < len(splits):
        if any(split.sizes and not split.is_even for split in splits):
            return list(splits)
        if any(split.block_sizes and not split.is_even for split in splits):
            return list(splits)
        shorter = min(length, length % cells + cells * longest)
        return [DimSplit(shorter, split.cuts, split.rule) for split in splits]
    old = merged(*bounds)
    new = np.append(0, np.cumsum(np.minimum(np.diff(old), longest)))
    sizes = [tuple(np.diff(new[containing(old, points)]).tolist()) for points in bounds]
    return [
        split.with_sizes(own) if split.cuts else split._replace(length=int(new[-1]))
        for split, own in zip(splits, sizes)
    ]


def shrunk(plan: Plan, longest: int) -> Plan:
    """Return the same steps on a tensor with at most `longest` between any two cut points."""
    dims = [_shrunk_dim(splits, longest) for splits in zip(*(x.dim_splits for x in plan.layouts))]
    layouts = [
        Layout.from_splits(
            layout.mesh, layout.dtype, tuple(dim[index] for dim in dims), layout.partial_axes
        )
        for index, layout in enumerate(plan.layouts)
    ]
    tiling = [DimRounds(min(parts, 2), min(batches, 2)) for parts, batches in plan.tiling]
    return plan.with_layouts(layouts, tuple(tiling))


def _messages(plan: Plan) -> int:
    """Return about how many messages a round takes. A rank's set-up for a step counts as some."""
    ranks = (plan.src.mesh.size + plan.dst.mesh.size) // 2
    each = sum(1 if step.is_local else 4 + step.routing.peers() for step in plan.steps)
    return ranks * max(each, 1)


def _split_factor_work(plan: Plan) -> int:
    """Return the cost, in messages, of the many small boxes that split factors cut shards into."""
    blocks = [math.prod(dim.blocks for dim in layout.dim_splits) for layout in plan.layouts]
    copies = max(layout.mesh.size // count for layout, count in zip(plan.layouts, blocks))
    work = 0
    for layout, count in zip(plan.layouts, blocks):
        work += max(math.prod(dim.most_runs for dim in layout.dim_splits) - count, 0) // 8
        # Runs of unequal lengths cannot be copied as one strided view.
        work += sum(
            max(dim.most_runs - dim.blocks, 0) for dim in layout.dim_splits if not dim.is_even
        )
    return work * copies


def _too_large(cause: str, smaller: str) -> PlanError:
    return PlanError(
        f"this plan is too large to emulate, as {cause}; leave out --verify, or verify the same "
        f"layouts with {smaller}"
    )


def runnable(plan: Plan) -> Plan:
    """Return the plan, on a smaller tensor if that is needed to emulate it in a few seconds."""
    if plan.src.mesh.size + plan.dst.mesh.size > 2 * MAX_RANKS:
        raise _too_large(f"the limit is {MAX_RANKS} ranks", "a mesh of at most 128 ranks")
    if (boxes := _split_factor_work(plan)) > MAX_MESSAGES:
        raise _too_large("its split factors make too many pieces", "smaller factors")
    if (messages := _messages(plan)) + boxes > MAX_MESSAGES:
        raise _too_large(
            f"it is the work of {messages + boxes} messages, and the limit is {MAX_MESSAGES}",
            "a mesh of at most 128 ranks",
        )
    limit = min(MAX_BYTES, (memory_bytes() or 2**62) // 8)
    chunked = in_chunks(plan)  # as it runs, so that a smaller tensor has chunks too
    if _held_bytes(plan) <= limit and chunked.rounds * messages <= MAX_MESSAGES // 3 + messages:
        return plan
    for longest in (8, 2, 1):
        if _held_bytes(smaller := shrunk(chunked, longest)) <= limit:
            return smaller
    raise PlanError(
        f"even the smallest tensor with this structure needs {bytes_text(_held_bytes(smaller))} "
        "to emulate; verify the same layouts on a smaller mesh"
    )


def emulation_fault(plan: Plan) -> str | None:
    """Run a plan on the emulator. Say what was wrong with its values or its bytes, if anything."""
    sample, emulator = Sample(plan.src), Emulator()
    results = emulator.run(plan, {rank: sample.shard(rank) for rank in plan.src.mesh.rank_ids})
    if emulator.traffic_bytes != plan.traffic_bytes:
        return f"the traffic was {emulator.traffic_bytes} bytes, not {plan.traffic_bytes}"
    return sample.fault(plan.dst, results, len(plan.steps))
