"""Plan to move every tensor of a model, and print, write or run that plan."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from planner.backends import Emulator, MPIBackend, TorchBackend
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.model.base_plan import BaseModelPlan
from planner.model.ends import Ends
from planner.model.from_config import specs_of
from planner.model.lists import write_lists
from planner.model.lowering import ModelJob, run_model
from planner.model.report import model_text
from planner.model.rules import Placing, Rules, layouts_of
from planner.model.stored import StoredModel, stored_model
from planner.search.reshard import checked_limit, checked_request

DEFAULT_SCRATCH = 2**30


def plan_model(
    model: Any,
    src: Placing,
    dst: Placing,
    *,
    topology: Topology | None = None,
    max_scratch: int | str = DEFAULT_SCRATCH,
    allow_partial: bool = False,
) -> ModelPlan:
    """Plan to move a model: a dict from name to an array or to a (shape, dtype) pair, or a config.

    `src` and `dst` are each Rules, or a dict from name to Layout. The plan keeps the busiest rank's
    bytes least, or with a topology the estimated time. `allow_partial` is as in `Rules.layouts`.
    Where rules give stored forms, the names and shapes in `model` are the logical ones.
    """
    limit = scratch_limit(topology, max_scratch)
    if not (specs := specs_of(model)):
        raise PlanError("the model has no tensors")
    old, new = (
        StoredModel(specs, layouts_of(specs, placing, what))
        if not isinstance(placing, Rules)
        else stored_model(specs, placing, allow_partial=allow_partial)
        for placing, what in ((src, "src"), (dst, "dst"))
    )
    return ModelPlan(Ends(old, new, (src, dst)), topology, limit)


def scratch_limit(topology: Topology | None, max_scratch: int | str) -> int:
    """Check a model plan's two options, and return the limit in bytes."""
    checked_request("any", topology)
    limit = checked_limit(max_scratch)
    return 2**62 if limit is None else min(limit, 2**62)


class ModelPlan(BaseModelPlan):
    """What every rank sends and receives to move a model. Get one from `plan_model`.

    Figures for each rank are dicts by rank id, over all the ranks of both sides.
    """

    def __getstate__(self) -> dict[str, Any]:
        """Leave out of a pickle the index work of past runs, which belongs to this process."""
        return {name: value for name, value in vars(self).items() if name != "_job"}

    @cached_property
    def _job(self) -> ModelJob:
        """The job is kept, so that a second run does not repeat its index work."""
        return ModelJob(self)

    def write_lists(self, folder: str | os.PathLike[str]) -> None:
        """Write each rank's sends and receives as JSON into a new or empty folder."""
        write_lists(self, folder)

    def run(
        self,
        backend: Emulator | MPIBackend | TorchBackend,
        shards: Mapping[Any, Any] | None,
        *,
        out: Mapping[Any, Any] | None = None,
    ) -> dict[Any, Any]:
        """Return the target shards, in `out` if that is given.

        On real ranks, shards are this rank's {name: array}. On the emulator they are {rank: that}.
        They are the arrays as the rules store them: fused, stacked, padded with zeros or cast.
        """
        return run_model(self._job, backend, shards, out)

    def __str__(self) -> str:
        return model_text(self)

    def __repr__(self) -> str:
        return (
            f"<ModelPlan {len(self.tensors)} tensors on {len(self.ranks)} ranks: "
            f"{self.busiest_bytes} bytes through the busiest>"
        )
