"""The [experts] table of a rules file: which ranks of a stage hold each expert."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from placements import ProcessMesh
from placements.errors import brief
from planner.errors import PlanError
from planner.files import check_keys
from planner.model.rules.patterns import NumberPattern
from planner.model.rules.sizes import Sizes, as_list
from planner.model.rules.stages import axis_named
from planner.pipeline.chunks import even_shares

MAX_EXPERTS = 1_000_000
_KEYS = ("pattern", "count", "groups", "shards", "when")


class Experts:
    """Divides the ranks along some axes into groups, and deals whole experts to the groups.

    A group keeps all the axes of the mesh, so an expert's rule is written like any other. On
    dp=2,tp=4, four groups along both axes are each dp=1,tp=2, and "R,S(0)" cuts an expert in two.

    With `shards`, a group has that many ranks along the last axis, whatever that axis's size, and
    the axis before it shrinks to the fewest ranks that hold all the groups. With shards = 1:

        ep=4,tp=2 becomes ep=2,tp=2, whose ranks are in groups 0, 1, 2, 3
        ep=2,tp=4 becomes ep=1,tp=4, whose ranks are in groups 0, 1, 0, 1
    """

    def __init__(self, table: object, mesh: ProcessMesh, sizes: Sizes) -> None:
        fields = check_keys(table, "the table", ["axis"], _KEYS)
        axes = as_list(fields["axis"])
        self._axes = [mesh.dim_names[axis_named(mesh, axis)] for axis in axes]
        if not axes or len(set(self._axes)) < len(axes):
            raise PlanError(f"axis needs one or more different axes, not {brief(axes)}")
        self.pattern: str = fields.get("pattern", "*experts.{expert}.*")
        self._pattern = NumberPattern(self.pattern, "expert")
        self._sizes = sizes
        self._total = sizes.count(fields["count"], "count") if "count" in fields else None
        shape = [mesh.get_dim_size(axis) for axis in self._axes]
        self.groups = sizes.get(sizes.count(fields.get("groups", math.prod(shape)), "groups"))
        self.shards = sizes.get(sizes.count(fields.get("shards", 0), "shards", 0), 0)
        if not sizes.holds(fields.get("when", 1)):
            self.groups, self.shards = 1, 0
        self._group_shape = self._divided(shape)
        # The sizes of the axes that `shards` changes.
        self.axis_sizes: dict[str, int] = {}
        self._cut_axis, width = mesh.dim_names[-1], mesh.shape[-1]
        if self.shards in (0, width):
            self.shards = 0
        elif self._axes == list(mesh.dim_names[-2:-1]) and "groups" not in fields:
            self.axis_sizes[self._axes[0]] = math.lcm(self.groups * self.shards, width) // width
        else:
            raise PlanError("shards needs the axis before the last as the only axis, and no groups")

    @property
    def are_apart(self) -> bool:
        """Whether an expert lies on other ranks, or on another mesh, than the rest of its layer."""
        return self.groups > 1 or self.shards > 0

    def _divided(self, shape: list[int]) -> list[int]:
        """Return the sizes of the axes in one group. The major ones shrink first.

        Axes of [2, 4] in 4 groups are [1, 2] in each, and in 2 groups they are [1, 4].
        """
        left, found = self.groups, []
        for size in shape:
            taken = size if left % size == 0 else left if size % left == 0 else 1
            found.append(size // taken)
            left //= taken
            if left > 1 and taken < size:
                break
        if left > 1:
            axes = ",".join(f"{axis}={size}" for axis, size in zip(self._axes, shape))
            raise PlanError(
                f"the ranks of {axes} cannot make {self.groups} equal groups for the experts; "
                "use a divisor of the first axis, or that axis times a divisor of the next"
            )
        return found

    def expert_of(self, name: str) -> int | None:
        """Return the number of the expert that a tensor belongs to."""
        return self._pattern.number_in(name)

    def stated_count(self) -> int | None:
        """Return the number of experts in a layer, if the rules, the user or the config give it."""
        return None if self._total is None else self._sizes.find(self._total, 0) or None

    def group_of_expert(self, names: Iterable[str]) -> list[int]:
        """Return each expert's group. If no total is known, count the experts in `names`."""
        if (total := self.stated_count()) is None:
            seen = {self.expert_of(name) for name in names} - {None}
            total = len(seen)
            if not seen or seen != set(range(total)):
                raise PlanError(
                    "the number of experts is not known, and only a model with experts from 0 up "
                    "shows it; set count in [experts], or add experts=N after shipped rules' name"
                )
        return self.dealt(total)

    def dealt(self, total: int) -> list[int]:
        """Return the group of each of `total` experts: consecutive runs, the longer ones first."""
        if total > MAX_EXPERTS:
            raise PlanError(f"{brief(total)} experts are past the limit, {MAX_EXPERTS}")
        if total < self.groups:
            raise PlanError(f"{total} experts cannot be dealt to {self.groups} groups of ranks")
        return [group for group, n in enumerate(even_shares(total, self.groups)) for _ in range(n)]

    def mesh_of(self, mesh: ProcessMesh, group: int) -> ProcessMesh:
        """Return one group's part of a mesh."""
        if self.shards:
            ids = mesh.mesh.reshape(*mesh.shape[:-2], -1, self.groups, self.shards)
            return ProcessMesh(ids[..., group, :], mesh.dim_names)
        axes, front = [mesh.axis_index(axis) for axis in self._axes], range(len(self._axes))
        ids = np.moveaxis(mesh.mesh, axes, front)
        ids = ids.reshape(self.groups, *self._group_shape, *ids.shape[len(axes) :])[group]
        return ProcessMesh(np.moveaxis(ids, front, axes), mesh.dim_names)

    def group_of_rank(self, mesh: ProcessMesh, rank: int) -> int:
        """Return the group that a rank of `mesh` is in."""
        coords, place = mesh.coords(rank), 0
        axes = [*self._axes, self._cut_axis] if self.shards else self._axes
        for axis in map(mesh.axis_index, axes):
            place = place * mesh.shape[axis] + coords[axis]
        return place // (self.shards or math.prod(self._group_shape)) % self.groups
