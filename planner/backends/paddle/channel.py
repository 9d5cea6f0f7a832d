"""One job's line to its other ranks, over Paddle's process groups."""

from __future__ import annotations

import hashlib

import numpy as np

from planner.backends.interpreter import Batch, Traffic
from planner.backends.numpy_arrays import Array
from planner.backends.paddle.wire import LABEL_BYTES, Wire
from planner.backends.replay import Action
from planner.backends.transport import Messages, doubling_hops
from planner.backends.verdict import Report, short_ticket, verdict
from planner.errors import PlanError
from planner.program.instructions import BYTE, Call, Style
from planner.program.jobs import Subject

_AGREEMENT = bytes(LABEL_BYTES)  # one label for all plans, so that they can be compared


class PaddleChannel:
    """One job's messages. Paddle's gloo has no all-to-all, so a program has no collectives."""

    style = Style(gathers=True)

    def __init__(self, wire: Wire, subject: Subject) -> None:
        self.wire, self._subject = wire, subject
        self._label = hashlib.blake2b(subject.digest, digest_size=LABEL_BYTES).digest()

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        """Pass tickets round the ring of ranks. Reports follow only if something is wrong."""
        digest, text, ranks = self._subject
        ticket, agreed = short_ticket(digest, option), complaint is None
        try:
            for above, below in doubling_hops(ranks, self.wire.rank):
                told = np.array([agreed, wish, *ticket], BYTE)
                heard = np.empty_like(told)
                self.wire.mover(_AGREEMENT, [(above, told)], [(below, heard)])()
                agreed = agreed and bool(heard[0]) and heard[2:].tobytes() == ticket
                wish = wish and bool(heard[1])
            if agreed:
                return wish
            reports = self._reports(Report(ticket.hex(), text + option, complaint))
        except BaseException:
            self.abandon()
            raise
        raise PlanError(verdict(reports))

    def _reports(self, own: Report) -> dict[int, Report]:
        """Swap a report with every other rank."""
        told = np.frombuffer(bytearray(own.packed()), BYTE)
        heard = {it: np.empty_like(told) for it in self._subject.ranks if it != self.wire.rank}
        self.wire.mover(_AGREEMENT, [(peer, told) for peer in heard], list(heard.items()))()
        reports = {peer: Report.unpacked(data.tobytes()) for peer, data in heard.items()}
        return reports | {self.wire.rank: Report.unpacked(own.packed())}

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        if exactly:
            self.wire.move_freely(sends, receives)
        else:
            self.wire.mover(self._label, sends, receives)()

    def carrier(self, traffic: Traffic) -> Action:
        """Return what does `move` for a batch, any number of times."""
        assert isinstance(traffic, Batch)
        return self.wire.mover(self._label, traffic.sends, traffic.receives)

    def call(self, call: Call, send: Array, receive: Array) -> None:
        raise AssertionError("this style asks for no collectives")

    def abandon(self) -> None:
        self.wire.abandon(self._subject.ranks)
