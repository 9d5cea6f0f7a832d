"""Before any data moves, the ranks of a plan agree on it, or all raise one error.

A rank that is ready passes a *ticket*, the plan's digest, to the others: directly in a small
group, and in a few stages in a large one. It passes tickets on only while all that it has seen
are equal to its own. A rank that has a complaint, or sees anything else, sends a *report* to all,
and reads each one's messages up to its report. So every rank ends with the same reports, and no
message is left over. Reports name their plan's ranks, which draws in those that only some know of.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Any

from placements.ranks import rank_runs, ranks_text
from planner.backends.mpi.wire import Wire
from planner.backends.verdict import Report, verdict
from planner.errors import PlanError
from planner.program.jobs import Subject

TAG = 0
RADIX = 32  # in one stage, a rank tells up to RADIX - 1 others, and hears from as many
GRACE_S = 5.0  # for reports, once it is known that the plans do not even name the same ranks

_TICKET, _REPORT = b"T", b"R"


class Agreement:
    """One rank's side of the agreement on one subject, whose sorted ranks include this one."""

    def __init__(self, wire: Wire, subject: Subject) -> None:
        self._wire, self._subject, ranks = wire, subject, subject.ranks
        self._stages = []
        me, count, distance = ranks.index(wire.rank), len(ranks), 1
        while distance < count:
            hops = range(distance, min(count, distance * RADIX), distance)
            self._stages.append(
                ([ranks[(me + hop) % count] for hop in hops], [ranks[me - hop] for hop in hops])
            )
            distance *= RADIX

    def reach(self, complaint: str | None, option: str, wish: bool) -> bool:
        """Do `Channel.agree`."""
        wire, (digest, text, ranks) = self._wire, self._subject
        messages, ticket = _Messages(wire, wish), _TICKET + digest + option.encode()
        try:
            agreed = complaint is None
            for to, expected in self._stages:
                agreed = agreed and messages.swap(ticket, to, expected)
            if not agreed:
                plan = f"{text} [{digest[:3].hex()}]{option}"
                messages.confer(Report(ticket.hex(), plan, complaint), rank_runs(ranks))
            if not wire.wait(messages.sent):
                raise wire.timed_out(ranks, "to agree on a plan")
        except BaseException:
            wire.abandon(messages.sent)
            raise
        if not agreed:
            raise PlanError(verdict(messages.reports))
        return messages.wish


class _Messages:
    """The messages of one agreement."""

    def __init__(self, wire: Wire, wish: bool) -> None:
        self.wish = wish  # whether all the ranks heard of so far have it; it rides on the tickets
        self._wire, self._status = wire, wire.mpi.Status()
        self._began = time.monotonic()
        self.sent: list[Any] = []
        self.reports: dict[int, Report] = {}
        self._meshes: list[list[list[int]]] = []  # the ranks that each report names, as runs

    def _send(self, message: bytes, peers: Sequence[int]) -> None:
        for peer in peers:
            self.sent.append(self._wire.comm.Isend(message, peer, TAG))

    def _read(self, peer: int) -> bytearray | None:
        """Return a peer's next message if it has come. A report is also put on record."""
        comm = self._wire.comm
        if not comm.Iprobe(peer, TAG, self._status):
            return None
        message = bytearray(self._status.Get_count())
        comm.Recv(message, peer, TAG)
        if message.startswith(_REPORT):
            report, ranks = json.loads(message[1:])
            self.reports[peer] = Report(*report)
            self._meshes.append(ranks)
        return message

    def swap(self, ticket: bytes, to: list[int], expected: list[int]) -> bool:
        """Send tickets, and tell whether those that arrive are equal to them."""
        self._send(ticket + bytes([self.wish]), to)
        while True:
            late = []
            for peer in expected:
                if (message := self._read(peer)) is None:
                    late.append(peer)
                elif message[:-1] != ticket:
                    return False
                elif not message[-1]:
                    self.wish = False
            if not (expected := late):
                return True
            if self._wire.pause(self._began) > self._wire.timeout:
                raise self._wire.timed_out(late, "to start a plan")

    def confer(self, own: Report, ranks: list[list[int]]) -> None:
        """Collect a report from every rank that any report names."""
        wire, message = self._wire, _REPORT + json.dumps([own, ranks]).encode()
        self.reports[wire.rank] = own
        self._meshes.append(ranks)
        told, meshes, patience = {wire.rank}, [], wire.timeout
        while True:
            for named in self._meshes:
                if named not in meshes:
                    meshes.append(named)
                    new = {r for first, last in named for r in range(first, last + 1)} - told
                    self._send(message, sorted(new))
                    told |= new
                    if len(meshes) > 1:
                        patience = min(wire.timeout, time.monotonic() - self._began + GRACE_S)
            if not (late := told - self.reports.keys()):
                return
            heard = [peer for peer in late if self._read(peer)]
            if not heard and wire.pause(self._began) > patience:
                if own.complaint or len({r.ticket for r in self.reports.values()}) > 1:
                    raise PlanError(f"{verdict(self.reports)}; no word from {ranks_text(late)}")
                raise wire.timed_out(late, "to say why a plan cannot start")
