"""Plan one move of a DTensor, and keep the plan ready to run on its local tensor."""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import Any, NamedTuple

from placements import Layout
from planner.backends.running import Prepared
from planner.backends.torch.agreement import swap
from planner.backends.torch.arrays import Tensor
from planner.backends.torch.backend import TorchTransport
from planner.backends.torch.collectives import can_reduce
from planner.backends.torch.values import checksum, varies
from planner.backends.torch.wire import Wire
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.interop.dialects import for_torch
from planner.interop.torch.internals import Reading, outside_any_trace, real_mesh
from planner.interop.torch.objects import read_layout, slice_of
from planner.interop.torch.slices import Slice, common_mesh, replicated
from planner.plan.value import Plan
from planner.program.instructions import Style
from planner.program.jobs import PlanJob
from planner.search.reshard import plan_reshard
from planner.steps.step import regular_step

CACHE_SIZE = 1024

Placements = tuple[Any, ...]


class Options(NamedTuple):
    """What `redistribute` passes on to the planner."""

    topology: Topology | None = None
    max_scratch: int | None = None


class KnownMesh:
    """What we have read from a DeviceMesh: its ranks, and this rank's group along each axis."""

    def __init__(self, mesh: Any) -> None:
        with outside_any_trace():
            self.slice: Slice = slice_of(mesh)
            groups = [] if mesh.get_coordinate() is None else mesh.get_all_groups()
        members = load("torch.distributed").get_process_group_ranks
        self.groups = weakref.WeakValueDictionary({tuple(members(g)): g for g in groups})


class End(NamedTuple):
    """Where a tensor starts or arrives."""

    mesh: KnownMesh
    placements: Placements
    kinds: tuple[type, ...]  # torch 2.6 finds a _StridedShard equal to a Shard
    reading: Reading


class Route:
    """All that a move needs and that does not depend on the data.

    `compared` has the digests of the moves whose source slices have been found equal.
    """

    def __init__(
        self,
        wire: Wire,
        compared: set[bytes],
        start: End,
        end: End,
        shape: tuple[int, ...],
        dtype: Any,
        options: Options,
    ) -> None:
        before, after = start.mesh.slice, end.mesh.slice
        src = read_layout(before.own, start.placements, shape, dtype, start.reading)
        dst = read_layout(after.own, end.placements, shape, dtype, end.reading)
        # Refuse mixed Partial ops, on which DTensor's next operation would fail.
        for_torch(dst, ordered=not dst.split_factors)
        # The ranks of each slice, if the plan takes several for replicas of the source.
        self.slices: list[list[int]] = []
        if (common := common_mesh(before, after)) is not None:
            if common.size > before.own.size:
                self.slices = [ranks for ranks in before.copies() if ranks[0] in common]
            src, dst = replicated(src, before, common), replicated(dst, after, common)
        self.plan = plan = _planned(src, dst, options)
        # This rank's two shards, or None if it is outside that mesh.
        self.source_shape, self.target_shape = (
            layout.local_shape(wire.rank) if wire.rank in layout.mesh else None
            for layout in (src, dst)
        )
        # Whether every rank holds its target shard already, and this rank has one.
        self.in_place = wire.rank in src.mesh and not plan.traffic_bytes and src.equivalent(dst)
        self.stride: tuple[int, ...] = load("torch").empty(shape, device="meta").stride()
        self._wire, self._job, self._compared = wire, PlanJob(plan), compared
        self._groups = weakref.WeakValueDictionary({**end.mesh.groups, **start.mesh.groups})
        # An exchange may need more scratch as one all-to-all than as a batch of messages.
        self._style = Style(free_steps_too=options.max_scratch is None, library_reduces=can_reduce)
        self._prepared: dict[Any, Prepared] = {}

    def run(self, local: Tensor) -> Tensor:
        """Return this rank's target shard, or None if it has none."""
        self.compare_slices(local)
        if (prepared := self._prepared.get(device := local.device)) is None:
            if not self._style.free_steps_too and len(self.plan.rank_ids) == self._wire.size:
                self._wire.connect(device)
            transport = TorchTransport(self._wire, device, self._style, self._groups)
            prepared = self._prepared[device] = Prepared(transport, self._job, (), False, "C")
        return prepared(None if self.source_shape is None else local)

    def compare_slices(self, local: Tensor) -> None:
        """Refuse slices of a mesh that differ, until this move has once found them equal.

        A constant tensor, such as a new norm's weight, is equal by chance, and so does not count.
        """
        if not self.slices or local.is_meta or self._job.subject.digest in self._compared:
            return
        ranks, device = tuple(self.plan.rank_ids), self._wire.agreeing_device(local.device)
        own = checksum(local)
        # One more byte, at the end, says whether this rank's shard is not constant.
        checksums = swap(self._wire, ranks, device, own + bytes([varies(local, own)]))
        for first, *others in zip(*self.slices):
            if odd := [rank for rank in others if checksums[rank] != checksums[first]]:
                raise self._not_replicas(first, odd[0])
        if any(found[-1] for found in checksums.values()):
            self._compared.add(self._job.subject.digest)

    def _not_replicas(self, one: int, other: int) -> PlanError:
        if self.plan.src.partial_axes:
            advice = "These are addends, so reduce it within its own slice first"
        else:
            advice = "Move it within its own slice"
        return PlanError(
            f"the tensor is on a slice of a mesh, and differs between ranks {one} and {other}, so "
            f"the slices are not replicas. {advice}, or say what the other axes hold: "
            "DTensor.from_local(x.to_local(), parent, placements), with a Shard or a Partial for "
            "them. If it is a gradient, keep the forward on the parent, and give to_local its "
            "grad_placements"
        )


def _planned(src: Layout, dst: Layout, options: Options) -> Plan:
    """Return the cheapest plan, unless one collective on one axis would do and that takes more.

    `P,R` to `R,R` moves fewer bytes if each replica reduces a part and they then gather. But that
    is two calls where DTensor makes one, and only a topology can say whether it is quicker.
    """
    plan = plan_reshard(src, dst, topology=options.topology, max_scratch=options.max_scratch)
    if (
        options == Options()
        and sum(not step.is_local for step in plan.steps) > 1
        and src.mesh == dst.mesh
        and sum(a != b for a, b in zip(src.placements, dst.placements)) == 1
        and (step := regular_step(src, dst, ())) is not None
    ):
        return Plan(src, dst, (step,))
    return plan


class Routes:
    """The meshes and routes that we know. They hold until the default group is destroyed."""

    _current: Routes | None = None

    def __init__(self) -> None:
        wire = self._wire = Wire()
        self._meshes = weakref.WeakKeyDictionary[Any, KnownMesh]()
        # Ranks drop routes at different times, and must still agree on which call is the first.
        compared: set[bytes] = set()
        self.route = lru_cache(maxsize=CACHE_SIZE)(lambda *move: Route(wire, compared, *move))

    @classmethod
    def get(cls) -> Routes:
        """Return those of the present default group."""
        world, found = load("torch.distributed").group.WORLD, cls._current
        if found is None or world is None or not found.is_for(world):
            found = cls._current = cls()
        return found

    def is_for(self, group: Any) -> bool:
        """Tell whether these routes run on that group."""
        return self._wire.group() is group

    def mesh(self, mesh: Any) -> KnownMesh:
        """Return what we know of a DeviceMesh."""
        if (found := self._meshes.get(mesh := real_mesh(mesh))) is None:
            found = self._meshes[mesh] = KnownMesh(mesh)
        return found
