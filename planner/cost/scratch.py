"""The memory that a plan needs beyond its two ends, and the rounds that bring it under a limit."""

import bisect
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from placements import Layout
from placements.reductions import working_dtype
from placements.spans import group_size
from planner.cost.rounds import DimRounds, Rounds, dim_tiles
from planner.errors import PlanError
from planner.steps.staging import Need, Sizes
from planner.steps.step import Step

_UFUNC_BUFFER = 8192  # elements of each operand that numpy copies to cast it or make it contiguous


class Home(NamedTuple):
    """Where the data lies between two steps: in `buffer`, which is shaped as layout `stage`.

    The buffer is the caller's "source" or "target", or scratch: "even" and "odd" take turns.
    """

    buffer: str
    stage: int


def homes(steps: Sequence[Step]) -> list[Home]:
    """Return a home for the source and for the result of each step.

    A slice is a view of its input, and an all_gather fills in around its input, so neither needs
    a buffer of its own. Here the reduce_scatter writes its result straight into its place in the
    target, and the all_gather fills in the rest:

        the data after    (start)  slice    all_to_all  reduce_scatter  all_gather
        lies in           source   source   even        target          target
        shaped as stage   0        0        2           4               4
    """
    found = [Home("source", 0)]
    for stage, step in enumerate(steps, 1):
        in_place = step.traits.is_view or found[-1].stage >= stage
        if in_place and (stage < len(steps) or found[-1].buffer == "target"):
            found.append(found[-1])
            continue
        last = stage
        while last < len(steps) and steps[last].traits.grows_in_place:
            last += 1
        spare = "odd" if found[-1].buffer == "even" else "even"
        found.append(Home("target" if last == len(steps) else spare, last))
    return found


class _Memory:
    """Scratch as a function of the rounds. It holds for inputs in any memory order."""

    def __init__(self, src: Layout, steps: Sequence[Step]) -> None:
        self._steps = steps
        self.layouts = [src, *(step.layout for step in steps)]
        self._shards = [layout.largest_size for layout in self.layouts]

    def whole(self) -> int:
        return self._bytes(self._shards)

    def tiled(self, rounds: Rounds) -> int:
        dims = dim_tiles(self.layouts)
        return self._bytes(
            [
                math.prod(
                    d.longest(split, r) for d, split, r in zip(dims, layout.dim_splits, rounds)
                )
                for layout in self.layouts
            ]
        )

    def _bytes(self, shards: list[int]) -> int:
        """Return the scratch of one round, given the most elements that a rank has at each stage.

        The steps take turns with each buffer, so it is as large as the largest use of it.
        """
        dtype = self.layouts[0].dtype
        need = Counter[str]()
        for home in homes(self._steps):
            need[home.buffer] = max(need[home.buffer], shards[home.stage])
        reduced = 0
        for index, step in enumerate(self._steps):
            staged, computed = _need(step, shards[index], shards[index + 1], self._shards[index])
            need["staging"] = max(need["staging"], staged)
            reduced = max(reduced, computed)
        total = (need["even"] + need["odd"] + need["staging"]) * dtype.itemsize
        # Narrow floats are combined in a float32 copy, and numpy buffers a ufunc's three arrays.
        working = working_dtype(dtype)
        if working != dtype:
            total += reduced * working.itemsize
        return total + 3 * min(reduced, _UFUNC_BUFFER) * working.itemsize


def _need(step: Step, before: int, after: int, shard: int) -> Need:
    """Return what a step stages and computes in one round. `Sizes` explains the arguments."""
    if step.custom:
        return Need(before + after)
    members = 1 if step.is_local else group_size(step.action.over)
    traffic = step.traffic_bytes // step.layout.dtype.itemsize
    return step.traits.scratch(Sizes(before, after, shard, traffic, members, bool(step.reduce)))


def scratch_bytes(src: Layout, steps: Sequence[Step], rounds: Rounds) -> int:
    """Return the most scratch that any rank needs, apart from what a custom function takes."""
    memory = _Memory(src, steps)
    return memory.tiled(rounds) if rounds else memory.whole()


def rounds_within(src: Layout, steps: Sequence[Step], limit: int) -> Rounds:
    """Return few rounds that keep scratch within `limit`. Leading dims are cut first.

    Each dim in turn gets the fewest parts that fit, or the most that it can have if none does. For
    a 4 x 1000 tensor that is 40 times too large, dim 0 is cut into single rows, and dim 1 makes up
    the rest. Only when all dims are in their smallest parts are segments put in batches.
    """
    memory = _Memory(src, steps)
    if memory.whole() <= limit:
        return ()
    finest = [dim.finest for dim in dim_tiles(memory.layouts)]
    if (least := memory.tiled(tuple(finest))) > limit:
        raise PlanError(
            f"max_scratch of {limit} bytes cannot be met; the least that can is {least} bytes"
        )
    rounds = [DimRounds()] * src.ndim
    for field in DimRounds._fields:
        for index in range(src.ndim):

            def fits(count: int, index: int = index, field: str = field) -> bool:
                rounds[index] = rounds[index]._replace(**{field: count})
                return memory.tiled(tuple(rounds)) <= limit

            most = getattr(finest[index], field)
            if fits(1 + bisect.bisect_left(range(1, most), True, key=fits)):
                return tuple(rounds)
    raise AssertionError("the finest rounds fit, and the loop ends on them")
