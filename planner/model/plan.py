"""A plan that moves every tensor of a model, and what it costs."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from placements import Layout
from placements.errors import brief, whole
from placements.mesh import Ints
from placements.split import merged
from planner.cost.estimate import TICKS_PER_SECOND
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.model.rules import Placing, layouts_of
from planner.model.shapes import model_specs
from planner.model.sizes import within
from planner.model.sync.bounds import Baseline, gather_then_broadcast, held_bytes, model_floor
from planner.model.sync.choosing import Schedule, best_schedule
from planner.model.sync.flows import Flows, Problem
from planner.model.sync.reductions import Stack, stacks
from planner.model.sync.schedule import Links, Message
from planner.search.reshard import checked_limit, checked_request

if TYPE_CHECKING:
    from planner.backends import Emulator, MPIBackend, TorchBackend
    from planner.model.lowering import ModelJob

DEFAULT_SCRATCH = 2**30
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


def plan_model(
    model: Mapping[str, Any],
    src: Placing,
    dst: Placing,
    *,
    topology: Topology | None = None,
    max_scratch: int | str = DEFAULT_SCRATCH,
) -> ModelPlan:
    """Plan to move a model: a dict from name to an array, or to a (shape, dtype) pair.

    `src` and `dst` are each Rules, or a dict from name to Layout. The plan keeps the busiest rank's
    bytes least, or with a topology the estimated time.
    """
    checked_request("any", topology)
    limit = checked_limit(max_scratch)
    if not (specs := model_specs(model)):
        raise PlanError("the model has no tensors")
    old, new = layouts_of(specs, src, "src"), layouts_of(specs, dst, "dst")
    # Sorted, so that ranks whose dicts are in different orders still make the same plan.
    same: dict[tuple[int, int], list[str]] = {}
    for name in sorted(specs):
        same.setdefault((id(old[name]), id(new[name])), []).append(name)
    equal: dict[tuple[Layout, Layout], list[str]] = {}
    for names in same.values():
        equal.setdefault((old[names[0]], new[names[0]]), []).extend(names)
    problems = [Problem(*pair, tuple(sorted(names))) for pair, names in equal.items()]
    return ModelPlan(problems, topology, 2**62 if limit is None else min(limit, 2**62))


class ModelPlan:
    """What every rank sends and receives to move a model. Get one from `plan_model`.

    Figures for each rank are dicts by rank id, over all the ranks of both sides.
    """

    def __init__(self, problems: list[Problem], topology: Topology | None, limit: int) -> None:
        self.topology = topology
        self._problems, self._limit = problems, limit
        ranks = self.rank_ids = _ranks_of(problems)
        reductions = [p for p in problems if _reduces(p)]
        flows = self._flows = Flows([p for p in problems if not _reduces(p)], ranks)
        self._moved = dict(zip((p.names[0] for p in flows.problems), flows.moved.tolist()))
        self._stacks: list[Stack] = []
        loads = np.zeros((2, len(ranks)), np.int64)
        for problem in reductions:
            with within(f"tensor {brief(problem.names[0])}"):
                self._stacks += (found := list(stacks(problem, topology, limit)))
            both = np.sum([stack.loads(ranks) for stack in found], axis=0)
            self._moved[problem.names[0]] = int(both[0].sum()) // len(problem.names)
            loads += both
        self.floor_bytes = model_floor(flows, reductions)
        schedule = best_schedule(flows, Schedule([], *loads), self.floor_bytes, topology, limit)
        self._phases = schedule.phases
        self.ranks: tuple[int, ...] = tuple(ranks.tolist())
        self.sent_bytes = self._by_rank(schedule.sent)
        self.received_bytes = self._by_rank(schedule.received)
        self.total_bytes = int(schedule.sent.sum())
        self.busiest_bytes = schedule.busiest
        self.busiest_rank = self.ranks[int(np.maximum(schedule.sent, schedule.received).argmax())]
        self._job: ModelJob | None = None  # it keeps the index work from one run to the next

    def _by_rank(self, values: Ints) -> dict[int, int]:
        return dict(zip(self.ranks, values.tolist()))

    @cached_property
    def tensors(self) -> dict[str, TensorCost]:
        """Every tensor's layouts and cost, the costliest first."""
        found: dict[str, TensorCost] = {}
        for src, dst, names in sorted(self._problems, key=lambda p: -self._moved[p.names[0]]):
            found.update(dict.fromkeys(names, TensorCost(src, dst, self._moved[names[0]])))
        return found

    @property
    def model_bytes(self) -> int:
        """The size of one copy of the model."""
        return sum(src.nbytes * len(names) for src, _, names in self._problems)

    @property
    def relayed_bytes(self) -> int:
        """The part of `total_bytes` that targets pass on to their replicas."""
        return sum(int(phase.sent.sum()) for phase in self._phases if phase.relayed)

    @property
    def rounds(self) -> int:
        """The number of rounds in `messages`."""
        return sum(phase.rounds for phase in self._phases)

    def _held(self, end: int) -> dict[int, int]:
        ranks, total = self.rank_ids, np.zeros(len(self.ranks), np.int64)
        for problem in self._problems:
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
        for phase in self._phases:
            most = np.maximum(most, phase.scratch)
        for stack in self._stacks:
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
        reducing = sum((s.plan.estimated_seconds or 0) * len(s.batches) for s in self._stacks)
        return reducing + sum(phase.ticks(topology) for phase in self._phases) / TICKS_PER_SECOND

    @cached_property
    def _links(self) -> Links:
        reducing = [links for stack in self._stacks for links in stack.links(self.rank_ids)]
        return Links.added([*(phase.links for phase in self._phases), *reducing])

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
        return tuple(self._links.by_level(self.rank_ids, self.topology.units))

    @cached_property
    def gather_then_broadcast(self) -> Baseline:
        """The cost of gathering each tensor that moves on one rank, and broadcasting it whole."""
        moving = [problem for problem in self._problems if self._moved[problem.names[0]]]
        return gather_then_broadcast(moving, self.rank_ids)

    @cached_property
    def _digest(self) -> bytes:
        """A digest of all that decides the messages. It is the same in every process."""
        digest = hashlib.blake2b(ascii((self._limit, self.topology)).encode(), digest_size=16)
        for src, dst, names in self._problems:
            ends = [(str(end.mesh), str(end)) for end in (src, dst)]
            digest.update(ascii((src.shape, src.dtype.name, ends, names)).encode())
        return digest.digest()

    def _rounds_of(self, rank: int) -> Iterator[list[Message]]:
        seat, first = self.ranks.index(rank), 0
        for phase in self._phases:
            yield from phase.messages(seat, first)
            first += phase.rounds

    def _check_listable(self) -> None:
        if self._stacks:
            raise PlanError(
                f"tensor {brief(self._stacks[0].batches[0][0])} has a Partial, and lists of "
                "messages only copy; reduce it first, or use plan_reshard(...).transfers() for it"
            )

    def messages(self, rank: int) -> Iterator[Message]:
        """Yield what a rank sends and receives, round by round."""
        self._check_listable()
        if whole(rank, "a rank") not in self.sent_bytes:
            raise PlanError(f"rank {brief(rank)} is not one of the plan's, {brief(self.ranks)}")
        return (message for batch in self._rounds_of(rank) for message in batch)

    def write_lists(self, folder: str | os.PathLike[str]) -> None:
        """Write each rank's sends and receives as JSON into a new or empty folder."""
        from planner.model.lists import write_lists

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
        """
        from planner.model.lowering import ModelJob, run_model

        self._job = self._job or ModelJob(self)
        return run_model(self._job, backend, shards, out)

    def __str__(self) -> str:
        from planner.model.report import model_text

        return model_text(self)

    def __repr__(self) -> str:
        return (
            f"<ModelPlan {len(self.tensors)} tensors on {len(self.ranks)} ranks: "
            f"{self.busiest_bytes} bytes through the busiest>"
        )


def _reduces(problem: Problem) -> bool:
    src, dst, _ = problem
    return bool(src.partial_axes or dst.partial_axes) and src != dst and src.nbytes > 0


def _ranks_of(problems: list[Problem]) -> Ints:
    """Return all the ranks in order, once it is known that their byte counts fit in int64."""
    meshes = {end.mesh for problem in problems for end in (problem.src, problem.dst)}
    ranks = np.zeros(0, np.int64)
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
