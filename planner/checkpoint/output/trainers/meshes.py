"""Make a pickled DeviceMesh into the one that a rank of a new run will have.

torch takes two DTensors for alike only if their meshes are equal, and pickles a mesh as its private
attributes, which change between versions. So each attribute of the old mesh is given its new value,
and a mesh with any other attribute is refused.
"""

from __future__ import annotations

import math
import struct
from typing import Any

from placements.regions import Shape, c_strides
from planner.checkpoint.formats.dtensors import axis_names
from planner.checkpoint.formats.unpickling.values import Record, described, fields, sequence
from planner.checkpoint.output.torch_files.pickling import instance
from planner.checkpoint.output.torch_files.zips import Storage, tensor_in
from planner.errors import PlanError

_AXES = {1: ("fsdp",), 2: ("ddp", "fsdp")}  # verl's names
_ONE_RANK = {"shape": (), "stride": ()}
_KEPT = ("device_type", "_device_type", "_thread_id", "_flatten_mapping")


class NewMesh:
    """A mesh of all ranks in order: one axis of shards, or one of replicas and then that.

    `first` has the attributes of old rank 0's mesh, whose axes have the lengths `old`.
    """

    def __init__(self, shape: Shape, first: dict[Any, Any], old: Shape, what: str) -> None:
        self.shape, self._done = shape, dict[int, Record]()
        names = axis_names(first)
        old_groups = sequence(first.get("_dim_group_names", first.get("_dim_group_infos")), what, 1)
        is_alike = len(old_groups) == len(shape)
        if not is_alike and names != _AXES.get(len(old_groups)):
            raise PlanError(f"{what} has other axes than ddp and fsdp, which --as verl writes for")
        self._names = names if is_alike else _AXES[len(shape)]
        group = old_groups[0][-1] if type(old_groups[0]) is tuple else old_groups[0]
        # FSDP1 gathers what it loads over the groups that a mesh names. torch names its groups by
        # counting them, from 0 for that of all ranks.
        self._first_group = group if is_alike else str(len(shape) - 1)
        if len(shape) == 2 and not (type(group) is str and group.isdecimal() and len(group) < 9):
            raise PlanError(f"{what} has process groups whose names in a new run are not known")
        if len(shape) == 2 == len(old):
            # A process makes a mesh for each of its roles, and how many groups those take depends
            # on the ranks. The first role's groups have the same members, so they serve for all.
            self._first_group = str(1 + (int(group) - 1) % max(sum(old), 1))

    def _groups(self, rank: int) -> list[tuple[list[int], Any]]:
        """Return the ranks and the name of a rank's process group along each axis."""
        ranks, shards = math.prod(self.shape), self.shape[-1]
        if len(self.shape) == 1:
            return [(list(range(ranks)), self._first_group)]
        (row, column), first = divmod(rank, shards), int(self._first_group)
        return [
            (list(range(column, ranks, shards)), str(first + column)),
            (list(range(row * shards, (row + 1) * shards)), str(first + shards + row)),
        ]

    def replace(self, mesh: Record, rank: int, what: str) -> None:
        """Change a mesh in place. Most DTensors of a file share one."""
        if id(mesh) in self._done:
            return
        self._done = {id(mesh): mesh}
        state, ranks = fields(mesh, what), tuple(range(math.prod(self.shape)))
        place = divmod(rank, self.shape[-1])[-len(self.shape) :]
        numbers = Storage("I32", len(ranks), struct.pack(f"<{len(ranks)}i", *ranks))
        groups, has_list = self._groups(rank), type(state.get("_coordinate_on_dim")) is list
        new = {
            "mesh": tensor_in(numbers, self.shape),
            "_rank_map": tensor_in(numbers, (len(ranks),)),
            "_coordinate_on_dim": list(place) if has_list else place,
            "_dim_group_names": [name for _, name in groups],
            "_dim_group_infos": [(f"ptd:{name}", members, name) for members, name in groups],
            "_rank": rank,
            **dict.fromkeys(("mesh_dim_names", "_mesh_dim_names"), self._names),
            **dict.fromkeys(("_flatten_mesh_list", "_flatten_rank_map"), ranks),
            **dict.fromkeys(("_hash", "_root_mesh"), None),
        }
        for key, value in state.items():
            if key == "_layout":
                state[key] = self._layout(value, what)
            elif key in new:
                state[key] = new[key]
            elif key not in _KEPT:
                raise PlanError(
                    f"the mesh of {what} has {described(key)}, so it is from a version of torch "
                    "that --as verl cannot write for; 2.6 and 2.13 were tried"
                )

    def _layout(self, old: Record, what: str) -> Record:
        """Return the lengths and the strides of the axes, in the form that the old mesh has."""
        state, strides = fields(old, what), c_strides(self.shape)
        if state.keys() == {"shape", "stride"}:
            return instance(old.name, {"shape": self.shape, "stride": strides})
        if state.keys() != {"axes"}:
            raise PlanError(f"the mesh of {what} is from a version of torch that is not known")
        kind = sequence(state["axes"], what, 1)[0].name
        axes = [  # an axis of one rank has no length and no stride
            instance(kind, {"shape": (length,), "stride": (stride,)} if length > 1 else _ONE_RANK)
            for length, stride in zip(self.shape, strides)
        ]
        return instance(old.name, {"axes": tuple(axes)})
