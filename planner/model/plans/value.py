"""`ModelPlan`: the messages that move every tensor of a model, and what they cost."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from placements import Layout
from placements.errors import brief, whole
from placements.mesh import Ints
from placements.regions import Region, intersect, region_size
from placements.split import merged
from planner.backends import Emulator, MPIBackend, TorchBackend
from planner.cost.estimate import TICKS_PER_SECOND
from planner.cost.topology import Topology
from planner.errors import PlanError, within
from planner.model.plans.ends import Ends
from planner.model.plans.lists import write_lists
from planner.model.plans.lowering import ModelJob, run_model
from planner.model.plans.report import model_text
from planner.model.sync.best_schedule import Schedule, best_schedule
from planner.model.sync.bounds import Baseline, gather_then_broadcast, held_bytes, model_floor
from planner.model.sync.flows import Flows, Problem
from planner.model.sync.phases import Links, Message
from planner.model.sync.reductions import Stack, stacks

MAX_MODEL_RANKS = 2**17


class TensorCost(NamedTuple):
    """A tensor's two layouts, and the bytes of it that pass between ranks."""

    src: Layout
    dst: Layout
    moved_bytes: int


class LinkLoad(NamedTuple):
    """The bytes that one rank sends to another."""

    sender: int
    receiver: int
    nbytes: int


class ModelPlan:
    """What every rank sends and receives to move a model. Get one from `plan_model`.

    Figures for each rank are dicts by rank id, over all the ranks of both sides.

    These attributes are internal. `problems` has each distinct pair of layouts with the names of
    its tensors, and `moved_each`, by a problem's first name, the bytes that one of them moves.
    Tensors with a Partial take the ordinary plans in `stacks`. The rest are only copied: their
    bytes are joined into `flows`, and sent in `phases`. `planner.model.sync` explains those two.
    """

    def __init__(self, ends: Ends, topology: Topology | None, limit: int) -> None:
        self.ends, self.topology, self._limit = ends, topology, limit
        problems = self.problems = ends.problems()
        if not problems:
            raise PlanError("the target has no tensors to fill")
        ranks = self.rank_ids = _ranks_of(problems, ends)
        reductions = [p for p in problems if _reduces(p)]
        flows = self.flows = Flows([p for p in problems if not _reduces(p)], ranks)
        self.moved_each = dict(zip((p.names[0] for p in flows.problems), flows.moved.tolist()))
        self.stacks: list[Stack] = []
        loads = np.zeros((2, len(ranks)), np.int64)
        for problem in reductions:
            with within(f"tensor {brief(problem.names[0])}"):
                self.stacks += (found := list(stacks(problem, topology, limit, not ends.is_plain)))
            both = np.sum([stack.loads(ranks) for stack in found], axis=0)
            self.moved_each[problem.names[0]] = int(both[0].sum()) // len(problem.names)
            loads += both
        self.floor_bytes = model_floor(flows, reductions)
        schedule = best_schedule(flows, Schedule([], *loads), self.floor_bytes, topology, limit)
        self.phases = schedule.phases
        self.ranks: tuple[int, ...] = tuple(ranks.tolist())
        self.sent_bytes = self._by_rank(schedule.sent)
        self.received_bytes = self._by_rank(schedule.received)
        self.total_bytes = int(schedule.sent.sum())
        self.busiest_bytes = schedule.busiest
        self.busiest_rank = self.ranks[int(np.maximum(schedule.sent, schedule.received).argmax())]

    def _by_rank(self, values: Ints) -> dict[int, int]:
        return dict(zip(self.ranks, values.tolist()))

    @cached_property
    def tensors(self) -> dict[str, TensorCost]:
        """Every tensor's layouts and cost, the costliest first."""
        found: dict[str, TensorCost] = {}
        for src, dst, names in sorted(self.problems, key=lambda p: -self.moved_each[p.names[0]]):
            found.update(dict.fromkeys(names, TensorCost(src, dst, self.moved_each[names[0]])))
        return found

    @property
    def model_bytes(self) -> int:
        """The size of one copy of the model, in the types in which its tensors travel."""
        return sum(src.nbytes * len(names) for src, _, names in self.problems)

    @property
    def relayed_bytes(self) -> int:
        """The part of `total_bytes` that targets pass on to their replicas."""
        return sum(int(phase.sent.sum()) for phase in self.phases if phase.relayed)

    @property
    def rounds(self) -> int:
        """The number of rounds in `messages`."""
        return sum(phase.rounds for phase in self.phases)

    def _held(self, end: int) -> dict[int, int]:
        if not self.ends.is_plain:
            held = (self.ends.src, self.ends.dst)[end].bytes_by_rank()
            return {rank: held.get(rank, 0) for rank in self.ranks}
        ranks, total = self.rank_ids, np.zeros(len(self.ranks), np.int64)
        for problem in self.problems:
            total += held_bytes((problem.src, problem.dst)[end], ranks) * len(problem.names)
        return self._by_rank(total)

    @cached_property
    def source_bytes(self) -> dict[int, int]:
        """The size of each rank's shards before."""
        return self._held(0)

    @cached_property
    def target_bytes(self) -> dict[int, int]:
        """The size of each rank's shards after."""
        return self._held(1)

    @cached_property
    def scratch_bytes(self) -> dict[int, int]:
        """The most memory that each rank needs beyond its shards."""
        most = np.zeros(len(self.ranks), np.int64)
        for phase in self.phases:
            most = np.maximum(most, phase.scratch)
        for stack in self.stacks:
            for end in (stack.plan.src, stack.plan.dst):
                seats = np.searchsorted(self.rank_ids, end.mesh.mesh.ravel())
                most[seats] = np.maximum(most[seats], stack.scratch_bytes)
        return self._by_rank(most)

    @property
    def peak_bytes(self) -> int:
        """The most that any rank holds: its shards before and after, and its scratch."""
        parts = (self.source_bytes, self.target_bytes, self.scratch_bytes)
        return max(sum(part[rank] for part in parts) for rank in self.ranks)

    @cached_property
    def estimated_seconds(self) -> float | None:
        """An estimate of the time on the plan's topology, or None without one."""
        if (topology := self.topology) is None:
            return None
        reducing = sum((s.plan.estimated_seconds or 0) * len(s.batches) for s in self.stacks)
        return reducing + sum(phase.ticks(topology) for phase in self.phases) / TICKS_PER_SECOND

    @cached_property
    def _links(self) -> Links:
        reducing = [links for stack in self.stacks for links in stack.links(self.rank_ids)]
        return Links.added([*(phase.links for phase in self.phases), *reducing])

    @property
    def busiest_link(self) -> LinkLoad | None:
        """The pair of ranks with the most bytes from one to the other, or None if none move."""
        sender, receiver, nbytes = self._links
        if not len(nbytes):
            return None
        at = int(nbytes.argmax())
        return LinkLoad(self.ranks[sender[at]], self.ranks[receiver[at]], int(nbytes[at]))

    @property
    def link_bytes(self) -> tuple[int, ...]:
        """The most bytes, either way, on one link at each level of the topology, if any."""
        if self.topology is None:
            return ()
        return tuple(self._links.by_level(self.rank_ids, self.topology.units).links)

    @cached_property
    def gather_then_broadcast(self) -> Baseline:
        """The cost of gathering each tensor that moves on one rank, and broadcasting it whole."""
        moving = [problem for problem in self.problems if self.moved_each[problem.names[0]]]
        return gather_then_broadcast(moving, self.rank_ids)

    @cached_property
    def digest(self) -> bytes:
        """A digest of all that decides the messages. It is the same in every process."""
        digest = hashlib.blake2b(ascii((self._limit, self.topology)).encode(), digest_size=16)
        for src, dst, names in self.problems:
            ends = [(str(end.mesh), str(end)) for end in (src, dst)]
            digest.update(ascii((src.shape, src.dtype.name, ends, names)).encode())
        return digest.digest()

    def rounds_of(self, rank: int) -> Iterator[list[Message]]:
        """Yield a rank's messages, as one list for each round."""
        seat, first = self.ranks.index(rank), 0
        for phase in self.phases:
            yield from phase.messages(seat, first)
            first += phase.rounds

    def check_listable(self) -> None:
        """Refuse a plan with reductions, which lists of messages cannot express."""
        if self.stacks:
            raise PlanError(
                f"tensor {brief(self.stacks[0].batches[0][0])} has a Partial, and lists of "
                "messages only copy; reduce it first, or use plan_reshard(...).transfers() for it"
            )

    def messages(self, rank: int) -> Iterator[Message]:
        """Yield what a rank sends and receives, round by round."""
        self.check_listable()
        if whole(rank, "a rank") not in self.sent_bytes:
            raise PlanError(f"rank {brief(rank)} is not one of the plan's, {brief(self.ranks)}")
        return (message for batch in self.rounds_of(rank) for message in batch)

    def kept_pieces(self, rank: int) -> Iterator[tuple[tuple[str, ...], Layout, Layout, Region]]:
        """Yield the tensors, the two layouts and the region of all that a rank holds and wants."""
        for src, dst, names in self.flows.problems:
            if rank in src.mesh and rank in dst.mesh:
                piece = intersect(src.owned(rank), dst.owned(rank))
                if region_size(piece):
                    yield names, src, dst, piece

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


def _reduces(problem: Problem) -> bool:
    src, dst, _ = problem
    return bool(src.partial_axes or dst.partial_axes) and src != dst and src.nbytes > 0


def _ranks_of(problems: list[Problem], ends: Ends) -> Ints:
    """Return all the ranks in order, once it is known that their byte counts fit in int64."""
    meshes = {end.mesh for problem in problems for end in (problem.src, problem.dst)}
    # A rank whose arrays are only padding, or that no target needs, is in no problem's mesh.
    ranks = np.array([] if ends.is_plain else sorted({*ends.src.ranks, *ends.dst.ranks}), np.int64)
    for mesh in meshes:
        if len(ranks := merged(ranks, mesh.mesh.ravel())) > MAX_MODEL_RANKS:
            raise PlanError(f"a model on more than {MAX_MODEL_RANKS} ranks is past the limit")
    size = sum(src.nbytes * len(names) for src, _, names in problems)
    if size * len(ranks) >= 2**60:
        raise PlanError(
            f"a model of {size} bytes on {len(ranks)} ranks is past the limit: "
            "the two must multiply to less than 2**60"
        )
    return ranks
