"""A pipeline: its chunks, how heavy its stages are, and the reshards between them."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from placements import Layout
from placements.errors import brief, is_number, listed, whole
from planner.errors import PlanError
from planner.pipeline.balance import balanced, stage_loads
from planner.pipeline.chunks import Chunk, check_layers, checked_order, chunks_of, dealt_segments

if TYPE_CHECKING:
    from planner.cost.topology import Topology
    from planner.plan.value import Plan


class Boundary(NamedTuple):
    """The reshard of the activations that enter `layer`, from one stage's mesh to the next's."""

    layer: int
    src_stage: int
    dst_stage: int
    plan: Plan


@dataclass(frozen=True)
class Pipeline:
    """Chunks in layer order. Get one from `plan_pipeline`.

    With costs, no choice of segments makes the heaviest stage lighter than `floor_cost`, and
    `optimal` says whether this one is proven to be the best. Without, the last three are None.
    """

    pp: int
    vpp: int
    chunks: tuple[Chunk, ...]
    stage_costs: tuple[float, ...] | None = None
    floor_cost: float | None = None
    optimal: bool | None = None

    def boundaries(
        self,
        outputs: Sequence[Layout],
        inputs: Sequence[Layout] | None = None,
        *,
        topology: Topology | None = None,
    ) -> tuple[Boundary, ...]:
        """Return the reshard after each chunk but the last.

        Where a V turns the activations stay on their stage, so there is one only if layouts differ.
        `outputs` has, for each stage, the layout of the activations that leave its chunks, and
        `inputs` that of those that enter them, if it differs.
        """
        from planner.search.reshard import plan_reshard

        leaving = listed(outputs, "outputs")
        entering = leaving if inputs is None else listed(inputs, "inputs")
        for what, layouts in (("outputs", leaving), ("inputs", entering)):
            if len(layouts) != self.pp:
                raise PlanError(f"{what} needs {self.pp} Layouts, one a stage, not {len(layouts)}")
        return tuple(
            Boundary(
                after.layers[0],
                before.stage,
                after.stage,
                plan_reshard(leaving[before.stage], entering[after.stage], topology=topology),
            )
            for before, after in itertools.pairwise(self.chunks)
            if before.stage != after.stage
            or self.pp == 1
            or leaving[before.stage] != entering[after.stage]
        )


def plan_pipeline(
    layers: Sequence[int] | None = None,
    *,
    vpp: int = 1,
    costs: Sequence[float] | None = None,
    pp: int | None = None,
    order: str = "loop",
) -> Pipeline:
    """Assign layers to chunks, given the `layers` of each stage, or each layer's cost and `pp`.

    With `order="v"`, the chunks go down the stages and then back up, as the ZBV schedule needs.

    >>> [chunk.layers for chunk in plan_pipeline([4, 3], vpp=2).chunks]
    [(0, 2), (2, 4), (4, 6), (6, 7)]
    >>> plan_pipeline(costs=[5, 1, 1, 1, 2], pp=2).stage_costs
    (5, 5)
    """
    vpp, order = whole(vpp, "vpp", 1), checked_order(order)
    if layers is not None:
        segments = dealt_segments(layers, vpp, order)
        stages = len(segments) // vpp
        if pp is not None and whole(pp, "pp", 1) != stages:
            raise PlanError(
                f"pp is {brief(pp)}, and layers lists {stages}; give one number a stage"
            )
        if costs is None:
            return Pipeline(stages, vpp, chunks_of(segments, stages, order))
        pp = stages
    if costs is None or pp is None:
        raise PlanError("give the layers of each stage, or each layer's cost and pp")
    exact = list(map(_exact, listed(costs, "costs")))
    if layers is not None and sum(segments) != len(exact):
        raise PlanError(f"the stages hold {sum(segments)} layers, and there are {len(exact)} costs")
    return _by_cost(exact, whole(pp, "pp", 1), vpp, order)


def _exact(cost: Any) -> Fraction:
    """Return a cost as it is written, so that 0.1 and 0.2 weigh as much as 0.3."""
    if is_number(cost) and not isinstance(cost, numbers.Rational):
        cost = float(cost)  # in a narrower type, the limit below would be infinite
    if not (is_number(cost) and 0 <= cost <= 10**100):
        raise PlanError(f"a layer's cost is a number from 0 to 1e100, not {brief(cost)}")
    return Fraction(int(cost) if isinstance(cost, numbers.Integral) else repr(float(cost)))


def _by_cost(costs: list[Fraction], pp: int, vpp: int, order: str) -> Pipeline:
    if check_layers(len(costs)) < pp * vpp:
        raise PlanError(
            f"pp={brief(pp)} and vpp={brief(vpp)} need at least {brief(pp * vpp)} layers, one a "
            f"chunk, and there are {len(costs)} costs"
        )
    scale = math.lcm(*{cost.denominator for cost in costs})
    scaled = [cost.numerator * (scale // cost.denominator) for cost in costs]
    grain = math.gcd(*scaled) or 1
    grains = [cost // grain for cost in scaled]
    edges, floor = balanced(grains, pp, vpp, order)
    loads = stage_loads(list(itertools.accumulate(grains, initial=0)), edges, pp, order)
    least, *stages = (n * grain if scale == 1 else n * grain / scale for n in (floor, *loads))
    chunks = chunks_of([stop - start for start, stop in itertools.pairwise(edges)], pp, order)
    return Pipeline(pp, vpp, chunks, tuple(stages), least, max(loads) == floor)
