"""PaddleBackend, and the Transport that it runs on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from planner.backends.custom import misfit
from planner.backends.numpy_arrays import Array
from planner.backends.paddle.arrays import PaddleArrays, Run
from planner.backends.paddle.wire import Wire
from planner.backends.running import Backend, Prepared
from planner.backends.transport import Arrays, Messages
from planner.backends.verdict import Report, verdict
from planner.cost.custom import CustomCollective, declared
from planner.errors import PlanError
from planner.program.instructions import BYTE, Call, Style
from planner.program.jobs import Job, Subject


class PaddleBackend(Backend):
    """Runs plans on Paddle's tensors, among the ranks of a group, by default the world.

    Mesh rank ids are ranks of the group, and results have the emulator's bits. Messages go by
    gloo, so a tensor on an accelerator passes through the host. That has never run on a GPU.
    """

    def __init__(self, group: Any = None, *, collectives: Iterable[CustomCollective] = ()) -> None:
        super().__init__(PaddleTransport(Wire(group)), declared(collectives))

    def prepared(self, job: Job, check: bool, order: str = "C") -> Prepared:
        self.transport.check_open()
        return PaddlePrepared(self.transport, job, self._collectives, check, order)


class PaddlePrepared(Prepared):
    """A prepared job that keeps track of the tensors of each call."""

    def __call__(self, local: Any, *, out: Any = None) -> Any:
        arrays = self._part.arrays
        assert isinstance(arrays, PaddleArrays)
        outer, arrays.run = arrays.run, Run()  # a custom function may run a plan inside another
        try:
            result = super().__call__(local, out=out)
            arrays.run.finish()
            return result
        finally:
            arrays.run = outer


class PaddleTransport:
    """Tensors over Paddle's process groups."""

    on_host = False  # on gloo, an agreement takes as long as a step

    def __init__(self, wire: Wire) -> None:
        self._wire, self._closed = wire, False
        self.rank, self.size = wire.rank, wire.size
        self.arrays: Arrays = PaddleArrays()

    def channel(self, subject: Subject) -> PaddleChannel:
        return PaddleChannel(self._wire, subject)

    def check_open(self) -> None:
        if self._closed:
            raise PlanError("this PaddleBackend is closed")

    def close(self) -> None:
        self._closed = True


class PaddleChannel:
    """One job's messages. Paddle's gloo has no all-to-all, so a program has no collectives."""

    style = Style(gathers=True)

    def __init__(self, wire: Wire, subject: Subject) -> None:
        self._wire, self._subject = wire, subject

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        """Pass on what is known 1, 2, 4, ... places, after which each rank has heard of all."""
        (digest, text, ranks), rank = self._subject, self._wire.rank
        ticket = hashlib.blake2b(digest + option.encode(), digest_size=16).digest()
        me, is_well = ranks.index(rank), complaint is None
        try:
            for hop in [2**power for power in range((len(ranks) - 1).bit_length())]:
                told = np.array([is_well, wish, *ticket], BYTE)
                heard = np.empty_like(told)
                self.move([(ranks[(me + hop) % len(ranks)], told)], [(ranks[me - hop], heard)])
                is_well = is_well and bool(heard[0]) and heard[2:].tobytes() == ticket
                wish = wish and bool(heard[1])
            if is_well:
                return wish
            reports = self._reports(Report(ticket.hex(), text + option, complaint))
        except BaseException:
            self.abandon()
            raise
        raise PlanError(verdict(reports))

    def _reports(self, own: Report) -> dict[int, Report]:
        """Swap a report with every other rank."""
        told = np.frombuffer(bytearray(own.packed()), BYTE)
        heard = {it: np.empty_like(told) for it in self._subject.ranks if it != self._wire.rank}
        self.move([(peer, told) for peer in heard], list(heard.items()))
        reports = {peer: Report.unpacked(data.tobytes()) for peer, data in heard.items()}
        return reports | {self._wire.rank: Report.unpacked(own.packed())}

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        if exactly:
            sends, receives = (
                [(peer, data.view(BYTE)) for peer, data in side if data.size]
                for side in (sends, receives)
            )
            self._compare_sizes(sends, receives)
        self._wire.move(sends, receives)

    def _compare_sizes(self, sends: Messages, receives: Messages) -> None:
        """gloo lets a short message pass in silence."""
        told, heard = (
            [(peer, np.array([len(data)], np.int64).view(BYTE)) for peer, data in side]
            for side in (sends, receives)
        )
        self._wire.move(told, heard)
        for (peer, data), (_, size) in zip(receives, heard):
            if (sent := int(size.view(np.int64)[0])) != len(data):
                raise misfit(self._wire.rank, peer, str(sent), len(data))

    def call(self, call: Call, send: Array, receive: Array) -> None:
        raise AssertionError("this style asks for no collectives")

    def abandon(self) -> None:
        self._wire.abandon(self._subject.ranks)
