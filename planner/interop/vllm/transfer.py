"""Run one rank's share of a model plan over the links of a meeting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from planner.backends.running import Prepared
from planner.backends.torch.arrays import Tensor
from planner.backends.transport import Arrays, Messages
from planner.errors import PlanError
from planner.extras import load
from planner.interop.torch.weights.adapters import MergingArrays
from planner.interop.torch.weights.repeated import RepeatedJob
from planner.interop.vllm.links import exchange
from planner.interop.vllm.meeting import Member
from planner.model.live.shares import Share
from planner.model.plans.value import ModelPlan
from planner.program.instructions import Call, Style
from planner.program.jobs import Overflows, Port, Subject


class Transfer:
    """One rank's part in moving one batch of tensors. It is kept from update to update."""

    def __init__(self, share: Share, rank: int, size: int, max_scratch: int) -> None:
        self.plan = plan = ModelPlan(share.ends(rank), None, max_scratch)
        self.targets, self._rank = share.targets, rank
        self._job, self._transport = _Job(plan), _LinkTransport(rank, size)
        messages = plan.messages(rank) if rank in plan.ranks else ()
        self.peers = {end for it in messages for end in (it.sender, it.receiver)} - {rank}

    def check_casts(self, sources: Mapping[str, Tensor]) -> None:
        """Refuse finite values that would arrive as infinite ones, before any batch moves."""
        self._job.check_casts(self._rank, sources, self._transport.arrays.overflows)

    def run(self, member: Member, tensors: Mapping[str, Tensor]) -> None:
        """Send a trainer rank's `tensors`, or fill a worker's."""
        self._transport.link_channel.member = member
        try:
            Prepared(self._transport, self._job, (), False, "C")(tensors, out=tensors)
        finally:
            self._transport.link_channel.member = None
        self._job.has_run = True


def transfers_of(plan: Mapping[str, Any], rank: int) -> list[Transfer]:
    """Return a rank's Transfer for each batch, from the plan that the leader sent it."""
    return [Transfer(share, rank, plan["size"], plan["max_scratch"]) for share in plan["shares"]]


def peers_of(transfers: Sequence[Transfer]) -> set[int]:
    """Return the ranks that a rank sends to or receives from in any of its transfers."""
    return {peer for transfer in transfers for peer in transfer.peers}


class _Job(RepeatedJob):
    """A model plan that picks its arrays out of all that a rank has."""

    def arrays(
        self, ports: tuple[list[Port], list[Port]], rank: int, given: Any, out: Any
    ) -> tuple[Sequence[Any], Sequence[Any] | None]:
        return [given[it.tensor] for it in ports[0]], [out[it.tensor] for it in ports[1]]

    def check_casts(self, rank: int, sources: Mapping[str, Any], overflows: Overflows) -> None:
        """Do the check with which a run would begin."""
        super().check_values(rank, sources, overflows)

    def check_values(self, rank: int, sources: Mapping[str, Any], overflows: Overflows) -> None:
        """`check_casts` has done that, for all batches before the first one moved."""


class _LinkChannel:
    """Plain messages over a member's links. Those of a GPU go through the host's memory."""

    style = Style()

    def __init__(self) -> None:
        self.member: Member | None = None

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        """The members have agreed by way of their leader."""
        if complaint:
            raise PlanError(complaint)
        return False

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        assert self.member is not None
        links = self.member.data_links
        outgoing = [(links[peer], memoryview(data.cpu().numpy())) for peer, data in sends]
        incoming = [(links[peer], memoryview(data.numpy())) for peer, data in receives]
        exchange(outgoing, incoming, self.member.data_deadline())

    def call(self, call: Call, send: Any, receive: Any) -> None:
        raise AssertionError("this style has no collectives")

    def abandon(self) -> None:
        """The links end with the update, and any message with them."""


class _LinkTransport:
    on_host = False  # so that the scratch is freed after each run

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.link_channel = rank, size, _LinkChannel()
        self.arrays: Arrays = MergingArrays(load("torch").device("cpu"))

    def channel(self, subject: Subject) -> _LinkChannel:
        return self.link_channel

    def check_open(self) -> None:
        """It has nothing to close."""

    def close(self) -> None:
        """The links are the member's."""
