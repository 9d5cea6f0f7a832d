"""Run a plan that names custom collectives: built-in stages, with the user's functions between."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from placements.errors import brief
from placements.split import Region
from planner.backends.views import Array, aligned
from planner.cost.custom import CustomCollective
from planner.cost.scratch import Buffer, stages
from planner.errors import PlanError
from planner.plan import Plan
from planner.steps.regions import intersect, region_size
from planner.steps.step import Step

Messages = list[tuple[int, Any]]
Move = Callable[[Messages, Messages], None]
Empty = Callable[[tuple[int, ...]], Any]


def functions_for(plan: Plan, collectives: Sequence[CustomCollective]) -> dict[str, Any]:
    """Return the function of each custom collective that a plan names, or refuse the plan."""
    known = {(custom.name, custom.kind): custom.function for custom in collectives}
    for step in plan.steps:
        if step.custom is not None and (step.custom, step.kind) not in known:
            raise PlanError(
                f"the plan needs the custom {step.kind} {brief(step.custom)}, and this backend has "
                f"{brief([name for name, kind in known if kind == step.kind])}; pass its "
                "CustomCollective in collectives= when you make the backend"
            )
    return {name: function for (name, _), function in known.items()}


def parts_of(plan: Plan) -> list[Plan | Step]:
    """Return each custom step, and a plan for each stretch of built-in steps."""
    return [
        steps[0]
        if steps[0].custom
        else dataclasses.replace(plan, src=steps[0].before, dst=steps[-1].layout, steps=steps)
        for steps in stages(plan.steps)
    ]


class Group:
    """What a custom function is told: `ranks` in coordinate order, its own `index`, and `op`."""

    def __init__(self, step: Step, rank: int, move: Move) -> None:
        self.ranks = next(group for group in step.groups() if rank in group)
        self.index = self.ranks.index(rank)
        self.op = step.reduce
        self._move = move

    def exchange(self, sends: Mapping[int, Any], receives: Mapping[int, Any]) -> None:
        """Send and receive contiguous arrays, keyed by other members' indices, and wait."""
        self._move(self._messages(sends), self._messages(receives))

    def _messages(self, arrays: Mapping[int, Any]) -> Messages:
        for index, array in arrays.items():
            if index not in range(len(self.ranks)) or index == self.index:
                raise PlanError(
                    f"{brief(index)} is not the index of another member: this is member "
                    f"{self.index} of {len(self.ranks)}"
                )
            is_numpy = isinstance(array, np.ndarray)
            if not (array.flags.c_contiguous if is_numpy else array.is_contiguous()):
                raise PlanError(f"the array for member {index} must be contiguous")
        return [(self.ranks[index], array.reshape(-1)) for index, array in arrays.items()]


def run_custom(step: Step, rank: int, local: Any, function: Any, empty: Empty, move: Move) -> Any:
    """Pack a rank's pieces side by side, call the function, and unpack its result."""
    group = Group(step, rank, move)
    had, has = step.before.owned(rank), step.layout.owned(rank)
    sent, received = [had], [has]
    if step.kind in ("reduce_scatter", "all_to_all"):
        sent = [intersect(had, step.layout.owned(member)) for member in group.ranks]
    if step.kind in ("all_gather", "all_to_all"):
        received = [intersect(step.before.owned(member), has) for member in group.ranks]
    size = region_size(sent[0])
    send, out = (empty((len(p), size) if p[1:] else (size,)) for p in (sent, received))
    for packed, shard in _boxes(send, sent, local, had):
        packed[...] = shard
    if _is_another_array(function(send, out, group), out):
        raise PlanError(
            f"the function of the custom {step.kind} {brief(step.custom)} returned a new array; "
            "it must write its result into out, as in out[...] = result"
        )
    result = empty(step.layout.local_shape(rank))
    for packed, shard in _boxes(out, received, result, has):
        shard[...] = packed
    return result


def _is_another_array(returned: Any, out: Any) -> bool:
    """Tell whether a function returned an array or tensor that is no view of `out`."""
    if not isinstance(returned, type(out)) or 0 in out.shape:
        return False
    if isinstance(out, np.ndarray):
        return not np.may_share_memory(returned, out)
    return bool(returned.untyped_storage().data_ptr() != out.untyped_storage().data_ptr())


def _boxes(flat: Any, pieces: list[Region], shard: Any, held: Region) -> list[tuple[Any, Any]]:
    """Return matching views of pieces that lie side by side, and of the shard that holds them."""
    if not held:
        return [(flat, shard.reshape(1))]
    buffers = {Buffer.SOURCE: shard, Buffer.STAGING: flat.reshape(-1)}
    return [
        (packed.of(buffers), placed.of(buffers))
        for index, piece in enumerate(pieces)
        for _, (packed, placed) in aligned(
            piece,
            [Array(Buffer.STAGING, piece, index * region_size(piece)), Array(Buffer.SOURCE, held)],
        )
    ]


def run_parts(plan: Plan, backend: Any, local: Any, out: Any, empty: Empty, move: Move) -> Any:
    """Run a plan on one rank of a backend, once the ranks have agreed on it."""
    functions = functions_for(plan, backend._collectives)
    for part in parts_of(plan):
        if isinstance(part, Plan):
            local = backend.run(part, local)
        elif backend.rank in part.layout.mesh:
            local = run_custom(part, backend.rank, local, functions[part.custom or ""], empty, move)
    if out is None or local is None:
        return local
    out[...] = local
    return out
