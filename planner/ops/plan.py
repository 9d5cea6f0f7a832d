"""An op's plan: reshard the operands, compute on each rank, reshard the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from placements import Layout
from planner.backends.numpy_arrays import Array, checked_shard
from planner.errors import PlanError
from planner.ops.addends import AddendError, addend_axes, are_finite, without_harmless_values
from planner.ops.choose import held_bytes
from planner.ops.rule import Place
from planner.plan.printout import steps_text, tensor_text
from planner.plan.value import Plan
from planner.units import bytes_text, seconds_text, table_text

Compute = Callable[..., Sequence[Any]]  # from a Place and the operands' shards to the results'
Results = tuple[Array, ...]


class BaseOpPlan:
    """The costs, the printout and the local computation that OpPlan and EinsumPlan share."""

    inputs: tuple[Plan, ...]
    compute_seconds: float | None
    stopped_early: bool

    @property
    def _outputs(self) -> tuple[Plan, ...]:
        raise NotImplementedError

    @property
    def traffic_bytes(self) -> int:
        """The traffic of all the reshards."""
        return sum(plan.traffic_bytes for plan in self.inputs + self._outputs)

    @property
    def estimated_seconds(self) -> float | None:
        """The time of the reshards, one after another, or None without a topology."""
        if self._outputs[0].topology is None:
            return None
        return sum(plan.estimated_seconds or 0.0 for plan in self.inputs + self._outputs)

    @property
    def memory_bytes(self) -> int:
        """What `max_memory` limits: the op's shards together, or a larger one in a reshard."""
        held = held_bytes([*(p.dst for p in self.inputs), *(p.src for p in self._outputs)])
        return max(held, *(plan.largest_shard_bytes for plan in self.inputs + self._outputs))

    def _text(self, title: str) -> str:
        mesh, several = self._outputs[0].src.mesh, len(self._outputs) > 1
        named = {f"operand {number}": plan for number, plan in enumerate(self.inputs)}
        for number, plan in enumerate(self._outputs):
            named[f"result {number}" if several else "result"] = plan
        rows = [["", "tensor", "from", "to", "traffic"]]
        for name, plan in named.items():
            ends = [
                str(end) if end.mesh == mesh else f"{end} on mesh {end.mesh}"
                for end in (plan.src, plan.dst)
            ]
            rows.append([name, tensor_text(plan.src), *ends, bytes_text(plan.traffic_bytes)])
        figures = [["traffic", f"{bytes_text(self.traffic_bytes)} a rank"]]
        figures.append(["memory", f"{bytes_text(self.memory_bytes)} a rank"])
        if self.estimated_seconds is not None:
            figures.append(["estimated time", seconds_text(self.estimated_seconds)])
        if self.compute_seconds:
            figures.append(["arithmetic", f"{seconds_text(self.compute_seconds)} more"])
        if self.stopped_early:
            figures.append(["search", "stopped early, so a cheaper choice may exist"])
        parts = [f"{title} on mesh {mesh}", table_text(rows, right=[4])]
        parts += [f"{name}\n{steps_text(plan)}" for name, plan in named.items() if plan.steps]
        return "\n\n".join([*parts, table_text(figures)])

    def _checked(self, function: Compute, rank: int, shards: Sequence[Array]) -> Results:
        """Return `_computed`, unless its results are addends that may have the wrong total."""
        if not (axes := addend_axes(plan.src for plan in self._outputs)):
            return self._computed(function, rank, shards)
        with np.errstate(all="ignore"):  # what happens to an addend need not happen to the total
            results = self._computed(function, rank, shards)
            if are_finite(results):
                return results
            cleaned = without_harmless_values([plan.dst for plan in self.inputs], shards, axes)
            if are_finite(self._computed(function, rank, cleaned)):
                return results
        raise AddendError(
            f"on rank {rank} the op makes an addend of its Partial result inf or NaN, so the "
            "addends may not add up to the result; plan it from replicated operands, with no dst"
        )

    def _computed(self, function: Compute, rank: int, shards: Sequence[Array]) -> Results:
        """Run an op on a rank's resharded operands, and return its results as new arrays."""
        if len(shards) != len(self.inputs):
            raise PlanError(f"the op needs {len(self.inputs)} shard(s), not {len(shards)}")
        place = Place(rank, [p.dst for p in self.inputs], [p.src for p in self._outputs])
        arrays = [
            checked_shard(layout, rank, shard) for layout, shard in zip(place.operands, shards)
        ]
        found = []
        for layout, result in zip(place.results, function(place, *arrays), strict=True):
            array = np.asarray(result)
            view = not array.flags.writeable or any(np.may_share_memory(array, a) for a in arrays)
            found.append(
                checked_shard(layout, rank, array.astype(layout.dtype, order="C", copy=view))
            )
        return tuple(found)


@dataclass(frozen=True, repr=False, eq=False)
class OpPlan(BaseOpPlan):
    """A plan for each operand, and one for each result from where it is computed to `dst`.

    `flops` and `compute_seconds` are the busiest rank's arithmetic. `stopped_early` is true if the
    search was not exhaustive, so a cheaper choice may exist.
    """

    op: str
    inputs: tuple[Plan, ...]
    outputs: tuple[Plan, ...]
    _: KW_ONLY
    flops: int
    compute_seconds: float | None
    stopped_early: bool
    _function: Compute

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """The layout in which each result ends."""
        return tuple([plan.dst for plan in self.outputs])

    @property
    def _outputs(self) -> tuple[Plan, ...]:
        return self.outputs

    def compute(self, rank: int, *shards: Array) -> tuple[Array, ...]:
        """Return a rank's shard of the source of each of `outputs`, from its resharded operands."""
        return self._checked(self._function, rank, shards)

    def __str__(self) -> str:
        return self._text(self.op)

    def __repr__(self) -> str:
        layouts = " and ".join(map(str, self.layouts))
        return f"<OpPlan {self.op} as {layouts}; {self.traffic_bytes} bytes>"
