"""The ranks of some rules: their mesh at the user's sizes, its stages and its groups of experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from placements import ProcessMesh, parse_mesh
from planner.errors import within
from planner.model.rules.experts import Experts
from planner.model.rules.resizing import given_sizes, numbered, resized
from planner.model.rules.sizes import Sizes, read_flag
from planner.model.rules.stages import Stages, stage_mesh


class Grid:
    """Reads `mesh`, [stages] and [experts], and sets the user's `sizes` in `named`.

    `given` has those sizes by name, and `given_axes` the ones that are for axes of the mesh.
    """

    def __init__(
        self, table: Mapping[str, Any], named: Sizes, sizes: Mapping[str, int] | str | None
    ) -> None:
        with within("mesh"):
            written = table["mesh"]
            written = written if isinstance(written, ProcessMesh) else parse_mesh(written)
        self.given, rank_ids = given_sizes({} if sizes is None else sizes)
        self.given_axes = self.given.keys() & {axis.lower() for axis in written.dim_names}
        self.stages: Stages | None = None
        self.experts: Experts | None = None
        stage = whole = resized(written, named, self.given)
        if "stages" in table:
            with within("[stages]"):
                self.stages = Stages(table["stages"], whole, named)
            stage = stage_mesh(whole, self.stages.axis, (0,))
        shape = dict(zip(whole.dim_names, whole.shape))
        if "experts" in table:
            with within("[experts]"):
                self.experts = Experts(table["experts"], stage, named)
            shape |= self.experts.axis_sizes
        fixed_order = read_flag(table.get("fixed_order", False), "fixed_order")
        order = () if fixed_order else self.given
        self.mesh = numbered(written, list(shape.values()), order, rank_ids)
        self._meshes: dict[tuple[tuple[int, ...] | None, int | None], ProcessMesh] = {}

    def ranks(self, stages: tuple[int, ...] | None, group: int | None) -> ProcessMesh:
        """Return the mesh of some stages or else the first, or of one group of ranks in them."""
        if (stages, group) not in self._meshes:
            if group is not None and self.experts is not None:
                mesh = self.experts.mesh_of(self.ranks(stages, None), group)
            elif self.stages is not None:
                mesh = stage_mesh(self.mesh, self.stages.axis, stages or (0,))
            else:
                mesh = self.mesh
            self._meshes[stages, group] = mesh
        return self._meshes[stages, group]
