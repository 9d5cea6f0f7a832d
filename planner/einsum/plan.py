"""An einsum's plan: reshard the operands, compute on each rank, reshard the result."""

from __future__ import annotations

import json
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from placements import Layout
from placements.reductions import working_dtype
from placements.regions import Region, run_indices
from planner.backends.numpy_arrays import Array, checked_shard
from planner.errors import PlanError
from planner.ops.equation import BROADCAST, Equation, read_equation
from planner.plan.json_format import layout_table, plan_table
from planner.plan.printout import steps_text, tensor_text
from planner.plan.value import Plan
from planner.units import bytes_text, seconds_text, table_text

FORMAT_VERSION = 1


def _squared(array: Array, term: str, region: Region) -> Array:
    """Cut the whole dims of a repeated index as its cut dim is, which lines up the diagonal."""
    for dim, index in enumerate(term):
        places = [at for at, other in enumerate(term) if other == index]
        cut = min(places, key=lambda at: array.shape[at])
        if array.shape[cut] < array.shape[dim]:
            array = array.take(run_indices(region[cut]), dim)
            region = (*region[:dim], region[cut], *region[dim + 1 :])
    return array


@dataclass(frozen=True, repr=False)
class EinsumPlan:
    """A plan for each operand, and one from the computed result to the wanted one.

    `stopped_early` is true if the search was not exhaustive, so a cheaper choice may exist.
    """

    equation: str
    inputs: tuple[Plan, ...]
    output: Plan
    _: KW_ONLY
    stopped_early: bool = False

    @property
    def layout(self) -> Layout:
        """The layout in which the result ends."""
        return self.output.dst

    @property
    def traffic_bytes(self) -> int:
        """The traffic of all the reshards."""
        return sum(plan.traffic_bytes for plan in (*self.inputs, self.output))

    @property
    def estimated_seconds(self) -> float | None:
        """The time of the reshards, one after another, or None without a topology."""
        if self.output.topology is None:
            return None
        return sum(plan.estimated_seconds or 0.0 for plan in (*self.inputs, self.output))

    @cached_property
    def _read(self) -> Equation:
        return read_equation(self.equation, [plan.src.shape for plan in self.inputs])

    def compute(self, rank: int, *shards: Array) -> Array:
        """Return a rank's shard of `output.src`, as a new array, from its resharded operands."""
        if len(shards) != len(self.inputs):
            raise PlanError(f"the einsum needs {len(self.inputs)} shard(s), not {len(shards)}")
        dtype = self.layout.dtype
        wide = working_dtype(dtype)
        arrays = []
        for plan, term, shard in zip(self.inputs, self._read.terms, shards):
            stretched = tuple(dim for dim, index in enumerate(term) if index == BROADCAST)
            array = _squared(checked_shard(plan.dst, rank, shard), term, plan.dst.owned(rank))
            arrays.append(array.squeeze(stretched).astype(wide, copy=False))
        subscripts = f"{','.join(self._read.terms).replace(BROADCAST, '')}->{self._read.result}"
        result = np.asarray(np.einsum(subscripts, *arrays, optimize=len(arrays) > 1))
        view = any(np.may_share_memory(result, array) for array in arrays)
        return result.astype(dtype, order="C", copy=view)

    def to_json(self) -> str:
        """Return versioned JSON, in which each reshard is as `Plan.to_json` writes it."""
        table: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "equation": self.equation,
            "shape": list(self.layout.shape),
            "dtype": self.layout.dtype.name,
            **layout_table(self.layout),
            "inputs": [plan_table(plan) for plan in self.inputs],
            "output": plan_table(self.output),
            "traffic_bytes": self.traffic_bytes,
            "estimated_seconds": self.estimated_seconds,
            "stopped_early": self.stopped_early,
        }
        return json.dumps(table, indent=2)

    def __str__(self) -> str:
        mesh = self.output.src.mesh
        named = {f"operand {number}": plan for number, plan in enumerate(self.inputs)}
        named["result"] = self.output
        rows = [["", "tensor", "from", "to", "traffic"]]
        for name, plan in named.items():
            ends = [
                str(end) if end.mesh == mesh else f"{end} on mesh {end.mesh}"
                for end in (plan.src, plan.dst)
            ]
            rows.append([name, tensor_text(plan.src), *ends, bytes_text(plan.traffic_bytes)])
        figures = [["traffic", f"{bytes_text(self.traffic_bytes)} a rank"]]
        if self.estimated_seconds is not None:
            figures.append(["estimated time", seconds_text(self.estimated_seconds)])
        if self.stopped_early:
            figures.append(["search", "stopped early, so a cheaper choice may exist"])
        parts = [f"{self.equation} on mesh {mesh}", table_text(rows, right=[4])]
        parts += [f"{name}\n{steps_text(plan)}" for name, plan in named.items() if plan.steps]
        return "\n\n".join([*parts, table_text(figures)])

    def __repr__(self) -> str:
        return f"<EinsumPlan {self.equation} as {self.layout}; {self.traffic_bytes} bytes>"
