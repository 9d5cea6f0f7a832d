"""Before any data moves, the ranks of a plan agree on it, or all raise one error.

A rank that is ready passes a *ticket*, the plan's digest, to the others: directly in a small
group, and in a few stages in a large one. It passes tickets on only while all that it has seen
are equal to its own. A rank that has a complaint, or sees anything else, sends a *report* to all,
and reads each one's messages up to its report. So every rank ends with the same reports, and no
message is left over. Reports name their plan's ranks, which draws in those that only some know of.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from planner.backends.wire import Wire, rank_runs, ranks_text
from planner.errors import PlanError
from planner.plan import Plan

TAG = 0
RADIX = 32  # a stage has at most this many ranks, less one, to tell and to hear from
GRACE_S = 5.0  # for reports, once it is known that the plans do not even name the same ranks

_TICKET, _REPORT = b"T", b"R"
_MOST_SHOWN = 3


def digest(plan: Plan) -> bytes:
    """Return a digest of all that decides a plan's messages. It is the same in every process."""
    parts = [
        plan.src.shape,
        plan.src.dtype.name,
        [(str(layout.mesh), str(layout)) for layout in plan._layouts],
        [(step.kind, step._tiers, step.custom) for step in plan.steps],
        plan._rounds,
    ]
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).digest()


class Subject(NamedTuple):
    """Something other than one Plan to agree on: its digest, and its name in errors."""

    digest: bytes
    text: str


class _Report(NamedTuple):
    ticket: str
    ranks: list[list[int]]
    plan: str
    complaint: str | None


class Agreement:
    """One rank's side of the agreement on one plan. `ranks` is sorted, and includes this one."""

    def __init__(self, wire: Wire, plan: Plan | Subject, ranks: Sequence[int]) -> None:
        self._wire, self._plan, self._ranks = wire, plan, ranks
        self.digest = plan.digest if isinstance(plan, Subject) else digest(plan)
        self._stages = []
        me, count, distance = ranks.index(wire.rank), len(ranks), 1
        while distance < count:
            hops = range(distance, min(count, distance * RADIX), distance)
            self._stages.append(
                ([ranks[(me + hop) % count] for hop in hops], [ranks[me - hop] for hop in hops])
            )
            distance *= RADIX

    def reach(self, complaint: str | None, option: str = "") -> None:
        """Return if all ranks have this plan and `option` and no complaint. Else all raise."""
        wire, ticket = self._wire, _TICKET + self.digest + option.encode()
        talk = _Talk(wire)
        try:
            agreed = complaint is None and all(talk.swap(ticket, *peers) for peers in self._stages)
            if not agreed:
                plan = f"{_plan_text(self._plan)} [{self.digest[:3].hex()}]{option}"
                talk.confer(_Report(ticket.hex(), rank_runs(self._ranks), plan, complaint))
            if not wire.wait(talk.sent):
                raise wire.timed_out(self._ranks, "to agree on a plan")
        except BaseException:
            wire.abandon(talk.sent)
            raise
        if not agreed:
            raise PlanError(_verdict(talk.reports))


class _Talk:
    """The messages of one agreement."""

    def __init__(self, wire: Wire) -> None:
        self._wire, self._status = wire, wire.mpi.Status()
        self._began = time.monotonic()
        self.sent: list[Any] = []
        self.reports: dict[int, _Report] = {}

    def _send(self, message: bytes, peers: Sequence[int]) -> None:
        self.sent += [self._wire.comm.Isend(message, peer, TAG) for peer in peers]

    def _read(self, peer: int) -> bytearray | None:
        """Return a peer's next message if it has come. A report is also put on record."""
        comm = self._wire.comm
        if not comm.Iprobe(peer, TAG, self._status):
            return None
        message = bytearray(self._status.Get_count())
        comm.Recv(message, peer, TAG)
        if message.startswith(_REPORT):
            self.reports[peer] = _Report(*json.loads(message[1:]))
        return message

    def swap(self, ticket: bytes, to: list[int], expected: list[int]) -> bool:
        """Send tickets, and tell whether those that arrive are equal to them."""
        self._send(ticket, to)
        while True:
            late = []
            for peer in expected:
                if (message := self._read(peer)) is None:
                    late.append(peer)
                elif message != ticket:
                    return False
            if not (expected := late):
                return True
            if self._wire.pause(self._began) > self._wire.timeout:
                raise self._wire.timed_out(late, "to start a plan")

    def confer(self, own: _Report) -> None:
        """Collect a report from every rank that any report names."""
        wire, message = self._wire, _REPORT + json.dumps(own).encode()
        self.reports[wire.rank] = own
        told, meshes, patience = {wire.rank}, [], wire.timeout
        while True:
            for report in self.reports.values():
                if report.ranks not in meshes:
                    meshes.append(report.ranks)
                    new = {r for first, last in report.ranks for r in range(first, last + 1)} - told
                    self._send(message, sorted(new))
                    told |= new
                    if len(meshes) > 1:
                        patience = min(wire.timeout, time.monotonic() - self._began + GRACE_S)
            if not (late := told - self.reports.keys()):
                return
            heard = [peer for peer in late if self._read(peer)]
            if not heard and wire.pause(self._began) > patience:
                if own.complaint or len({r.ticket for r in self.reports.values()}) > 1:
                    raise PlanError(f"{_verdict(self.reports)}; no word from {ranks_text(late)}")
                raise wire.timed_out(late, "to say why a plan cannot start")


def _plan_text(plan: Plan | Subject) -> str:
    if isinstance(plan, Subject):
        return plan.text
    src, dst = plan.src, plan.dst
    ends = [_clipped(f"{layout} on {layout.mesh}") for layout in (src, dst)]
    kinds = ", ".join(step.kind for step in plan.steps) or "no steps"
    rounds = f" in {plan.rounds} rounds" if plan.rounds > 1 else ""
    return f"{src.dtype.name}{list(src.shape)} from {ends[0]} to {ends[1]} by {kinds}{rounds}"


def _clipped(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:97]}..."


def _verdict(reports: dict[int, _Report]) -> str:
    """Return the error's text, which depends on nothing but the reports."""
    ordered = sorted(reports.items())
    camps: dict[str, list[int]] = {}
    for rank, report in ordered:
        camps.setdefault(report.ticket, []).append(rank)
    if len(camps) > 1:
        shown = [f"{ranks_text(ranks)}: {reports[ranks[0]].plan}" for ranks in camps.values()]
        more = [f"and {len(shown) - _MOST_SHOWN} more"] * (len(shown) > _MOST_SHOWN)
        listed = "; ".join(shown[:_MOST_SHOWN] + more)
        return f"the ranks brought different plans, and must all bring the same: {listed}"
    complaints = {rank: report.complaint for rank, report in ordered if report.complaint}
    first = next(iter(complaints.values()), "the ranks ran their plans in different orders")
    others = [rank for rank, complaint in complaints.items() if complaint != first]
    return f"{first} ({ranks_text(others)} also had a fault)" if others else first
