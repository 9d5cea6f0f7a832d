"""What the ranks of a sync do together as they set it up. They tell each other only JSON."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from placements import PlacementError
from planner.backends.torch.agreement import swap_any
from planner.backends.torch.arrays import Tensor, torch_dtype
from planner.backends.torch.values import checksum
from planner.backends.torch.wire import Wire
from planner.errors import PlanError
from planner.extras import load
from planner.interop.torch.weights.state import piece_of
from planner.model.live.copies import Cell, Checksum
from planner.model.live.messages import decoded, encoded


class Alone:
    """Stands for the Wire of a trainer that is one process, without torch.distributed."""

    rank, size = 0, 1

    def world_ranks(self) -> dict[int, int]:
        """It has no DTensors, whose meshes would need these."""
        return {}


def wire_or_alone(group: Any) -> Wire | Alone:
    """Return a trainer's ranks. One of several that has not joined the others is an error."""
    is_launched = os.environ.get("WORLD_SIZE", "1") != "1"
    is_alone = group is None and not is_launched and not load("torch.distributed").is_initialized()
    return Alone() if is_alone else Wire(group)


def on_every_rank(
    wire: Wire | Alone, work: Callable[[], Any], timeout: float | None = None
) -> list[Any]:
    """Return each rank's result. If any fails, all raise one error, and none is left waiting."""
    failure = None
    try:
        outcome = encoded((work(), ""))
    except Exception as error:
        is_ours = isinstance(error, PlanError | PlacementError)
        failure = None if is_ours else error
        outcome = encoded((None, str(error) if is_ours else repr(error)))
    outcomes = [outcome] if isinstance(wire, Alone) else swap_any(wire, outcome, timeout)
    results, complaints = zip(*map(decoded, outcomes))
    for rank, complaint in enumerate(complaints):
        if complaint:
            is_shared = complaints.count(complaint) == len(complaints)
            raise PlanError(complaint if is_shared else f"on rank {rank}: {complaint}") from failure
    return list(results)


def checksums(cells: Sequence[Cell], tensors: Mapping[str, Tensor]) -> list[Checksum]:
    """Return a checksum of each of these parts of this rank's source."""
    found = []
    for cell in cells:
        values = piece_of(tensors[cell.array].detach(), cell.piece)[cell.index]
        digest = checksum(values, torch_dtype(cell.dtype))
        found.append(Checksum(cell.tensor, cell.box, cell.array, digest))
    return found
