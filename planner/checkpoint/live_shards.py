"""The layouts under which torch ranks save a state dict, as its DTensors give them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from placements import Layout, ProcessMesh
from placements.regions import region_size
from planner.checkpoint.errors import tensor_named
from planner.checkpoint.output.targets import checked_layouts
from planner.errors import PlanError, within
from planner.extras import load
from planner.interop.torch.objects import layout_of
from planner.model.rules.rule import moved_to


def has_dtensors(shards: object) -> bool:
    """Tell whether a state dict has a DTensor, without importing torch."""
    return isinstance(shards, Mapping) and any(hasattr(it, "to_local") for it in shards.values())


class LiveShards:
    """One rank's plain `shards`, and the `layouts` of all the ranks' tensors."""

    def __init__(self, group: Any) -> None:
        dist = load("torch.distributed")
        self._rank = dist.get_rank(group)
        members = dist.get_process_group_ranks(group)
        self._ranks = {member: dist.get_group_rank(group, member) for member in members}
        self.shards: dict[str, Any] = {}
        self.layouts: dict[str, Layout] = {}

    def describe(self, shards: Any, layouts: Any) -> dict[str, Layout]:
        """Take this rank's arguments, and return the layouts that the other ranks must be told."""
        if not isinstance(shards, Mapping):
            raise PlanError("shards must be {name: array} with comm")
        self.layouts, found = {} if layouts is None else checked_layouts(layouts), {}
        for name, value in shards.items():
            if hasattr(value, "to_local"):
                if value.device_mesh.get_coordinate() is None:
                    continue
                with within(tensor_named(name)):
                    own = self._in_group(layout_of(value, value.device_mesh))
                    self._check_against(self.layouts.get(name, own), own)
                found[name] = own
                value = value.to_local().reshape(own.local_shape(self._rank))
            elif hasattr(value, "dtype") and (layouts is None or has_dtensors(shards)):
                found[name] = Layout(
                    ProcessMesh([self._rank]), shape=value.shape, dtype=value.dtype
                )
            self.shards[name] = value
        return {name: layout for name, layout in found.items() if name not in self.layouts}

    def _in_group(self, layout: Layout) -> Layout:
        """Number a DTensor's ranks as the group does."""
        mesh = layout.mesh
        if strays := [rank for rank in mesh.rank_ids if rank not in self._ranks]:
            raise PlanError(f"its mesh has rank {strays[0]}, which is not in comm")
        ranks = np.reshape([self._ranks[rank] for rank in mesh.rank_ids], mesh.shape)
        return moved_to(layout, ProcessMesh(ranks, mesh.dim_names))

    def _check_against(self, given: Layout, own: Layout) -> None:
        if self._rank in given.mesh:
            ours, theirs = given.owned(self._rank), own.owned(self._rank)
            is_same = ours == theirs or region_size(ours) == region_size(theirs) == 0
            ops = [sorted(op for _, op in it.partial_axes) for it in (given, own)]
            if is_same and given.shape == own.shape and ops[0] == ops[1]:
                return
        raise PlanError(
            f"it is a DTensor under {own} on mesh {own.mesh}, and its layout is {given} on mesh "
            f"{given.mesh}; leave it out of layouts"
        )

    def settle(self, described: list[dict[str, Layout]]) -> None:
        """Add what all ranks described. One name on several slices of a mesh is replicated."""
        seen: dict[str, dict[Layout, None]] = {}
        for layouts in described:
            for name, layout in layouts.items():
                seen.setdefault(name, {})[layout] = None
        for name, (first, *others) in seen.items():
            for other in others:
                if other.mesh.shape != first.mesh.shape or moved_to(first, other.mesh) != other:
                    raise PlanError(
                        f"{tensor_named(name)} is {first!r} on some ranks and {other!r} on others; "
                        "a plain shard needs a layout"
                    )
            ranks = np.array([it.mesh.mesh for it in (first, *others)])
            stacked = ProcessMesh(ranks, ["slices", *first.mesh.dim_names])
            self.layouts.setdefault(name, moved_to(first, stacked) if others else first)
